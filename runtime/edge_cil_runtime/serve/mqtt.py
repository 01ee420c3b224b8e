"""The label over MQTT, with Home Assistant's discovery."""

import hashlib
import json
import re
import socket
import ssl
import sys
import threading
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.results import Result
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sources.redaction import redact

MAX_QUEUED = 1000  # messages kept for a broker that is away
KEEPALIVE = 10  # seconds
LONGEST_RETRY = 2
PATIENCE = 2.0  # seconds for a connection, and for the last messages
DISCOVERY = "homeassistant"
SENSORS = {
    "label": {"name": "Label", "icon": "mdi:tag"},
    "confidence": {"name": "Confidence"},
    "camera": {"name": "Camera", "icon": "mdi:cctv", "entity_category": "diagnostic"},
    "adaptation": {"name": "Adaptation", "entity_category": "diagnostic"},
}
# Not urlsplit: people type passwords with / ? # and @ in them, and its errors would quote a part.
URL = re.compile(
    r"(?P<scheme>mqtts?)://(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?"
    r"(?P<host>\[[0-9a-f:]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*)(?::(?P<port>\d{1,5}))?(?:/(?P<topic>.*))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Broker:
    host: str
    port: int
    tls: bool
    topic: str
    user: str
    password: str = field(repr=False)

    @classmethod
    def of(cls, url: str) -> "Broker":
        match = URL.fullmatch(url) if url.isprintable() else None
        if not match or not 0 < int(match["port"] or 1) < 2**16:
            raise EdgeCilError(f"{redact(url)!r} is not mqtt[s]://[USER:PASSWORD@]HOST[:PORT][/TOPIC]")
        topic, user, password = (unquote(match[name] or "") for name in ("topic", "user", "password"))
        if re.search(r"[+#?]|^\$", topic) or not topic.isprintable() or len(topic) > 200:
            raise EdgeCilError(f"the topic in {redact(url)!r} must be short, with no + # ? or leading $")
        tls = match["scheme"].lower() == "mqtts"
        port = int(match["port"] or (8883 if tls else 1883))
        return cls(match["host"].strip("[]"), port, tls, topic.strip("/"), user, password)


class Mqtt(Sink):
    """paho's own thread does all the networking, so a broker that is slow or away never holds up a frame."""

    def __init__(self, url: str, pipeline: Pipeline, ca_file: str | None = None) -> None:
        """It waits for a broker that is away, but raises an error if one refuses the first connection."""
        self._emit = pipeline.emit
        broker, model = Broker.of(url), pipeline.model.store.folder.resolve().name
        self.topic = broker.topic or f"edge-cil/{_slug(socket.gethostname())}/{_slug(model)}"
        self._name = f"MQTT broker {broker.host}:{broker.port}"
        self._lock = threading.RLock()  # keeps an older message from being published after a newer
        self._state: dict[str, Any] = {"label": None, "confidence": None, "camera": "starting", "adaptation": None}
        self._refusal = self._trouble = ""
        self._dropping = self._caught_up = False
        self._waiting: list[tuple[str, dict[str, Any]]] = []
        self._tried = threading.Event()
        # The id is the same at every start, so the broker drops a dead connection before its last will can come late.
        identity = "edgecil" + _digest(f"{socket.gethostname()} {self.topic} {pipeline.source.key}")
        client = self._client = Client(CallbackAPIVersion.VERSION2, identity)
        if broker.user:
            client.username_pw_set(broker.user, broker.password or None)
        if broker.tls:
            try:
                client.tls_set_context(ssl.create_default_context(cafile=ca_file))
            except OSError as error:
                raise EdgeCilError(f"cannot read {ca_file} as a PEM certificate: {error.strerror}") from error
        elif ca_file:
            raise EdgeCilError("a certificate authority is of use only with an mqtts:// URL")
        client.will_set(f"{self.topic}/status", "offline", qos=1, retain=True)
        client.max_queued_messages_set(MAX_QUEUED)
        client.reconnect_delay_set(1, LONGEST_RETRY)
        client.connect_timeout = PATIENCE
        client.on_connect, client.on_connect_fail = self._connected, self._not_connected
        client.on_unsubscribe = lambda *_: self._catch_up()
        client.on_disconnect = lambda *_: self._report("the connection was lost")
        client.connect_async(broker.host, broker.port, KEEPALIVE)
        client.loop_start()
        self._tried.wait(PATIENCE)
        if self._refusal:
            self.close()
            raise EdgeCilError(f"{self._name}: {self._refusal}")

    def on_result(self, result: Result) -> None:
        state = self._state
        changed = result.label != state["label"] or state["camera"] != "live"
        if changed:
            self._queue("label", result.to_dict())
        if changed or result.adaptation != state["adaptation"]:
            confidence = None if result.label is None else round(result.confidence, 3)
            self._update(label=result.label, confidence=confidence, camera="live", adaptation=result.adaptation)

    def on_event(self, event: Event) -> None:
        if event.kind == "camera_lost":
            self._update(label=None, confidence=None, camera="lost")
        self._queue("event", event.to_dict())

    def close(self) -> None:
        client = self._client
        client.on_disconnect = None
        self._catch_up()
        self._update(label=None, confidence=None, camera="stopped")
        # Acknowledged only after all that was queued before it.
        farewell = client.publish(f"{self.topic}/status", "offline", qos=1, retain=True)
        if farewell.rc == MQTTErrorCode.MQTT_ERR_SUCCESS:
            farewell.wait_for_publish(PATIENCE)
        else:
            client.publish(f"{self.topic}/status", "offline", retain=True)
        client.disconnect()
        stopping = threading.Thread(target=client.loop_stop, daemon=True)  # it has no time limit of its own
        stopping.start()
        stopping.join(PATIENCE)

    def _queue(self, leaf: str, record: dict[str, Any]) -> None:
        """Messages wait here during a reconnection, when paho would send new ones ahead of older ones."""
        with self._lock:
            if self._caught_up:
                sent = self._client.publish(f"{self.topic}/{leaf}", json.dumps(record), qos=1)
                full = sent.rc == MQTTErrorCode.MQTT_ERR_QUEUE_SIZE
            elif not (full := len(self._waiting) >= MAX_QUEUED):
                self._waiting.append((leaf, record))
        if full and not self._dropping:
            self._dropping = True
            self._emit(Event("sink_behind", f"{self._name} is behind; messages are dropped"))

    def _catch_up(self) -> None:
        with self._lock:
            self._caught_up = True
            while self._caught_up and self._waiting:
                self._queue(*self._waiting.pop(0))

    def _update(self, **changes: Any) -> None:
        """The state is never queued, because each connection starts by publishing the current one."""
        with self._lock:
            self._state = self._state | changes
            if self._client.is_connected():
                self._client.publish(f"{self.topic}/state", json.dumps(self._state), retain=True)

    def _connected(self, client: Client, _data: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        if reason.is_failure:
            self._refusal = "" if reason == "Server unavailable" else f"it refused the connection ({reason})"
            return self._report(f"it refused the connection ({reason})")
        for topic, config in _discovery(self.topic).items():
            client.publish(topic, json.dumps(config), retain=True)
        self._update()
        client.publish(f"{self.topic}/status", "online", retain=True)
        client.unsubscribe(f"{self.topic}/status")  # changes nothing, but is answered after paho has resent its own
        if self._trouble:
            self._emit(Event("broker_back", f"{self._name} is back"))
        self._trouble, self._dropping = "", False
        self._tried.set()

    def _not_connected(self, _client: Client, _data: Any) -> None:
        error = sys.exc_info()[1]  # paho calls this while it handles the error
        if isinstance(error, ssl.SSLCertVerificationError):
            self._refusal = (
                f"its certificate is not trusted ({error.verify_message}); name its authority with --mqtt-ca"
            )
        self._report(getattr(error, "strerror", None) or str(error))

    def _report(self, trouble: str) -> None:
        self._caught_up = False
        if not self._trouble:
            self._trouble = trouble
            self._emit(Event("broker_lost", f"{self._name}: {trouble}; reconnecting"))
        self._tried.set()


def _discovery(topic: str) -> dict[str, dict[str, Any]]:
    node = f"edge_cil_{_digest(topic)}"
    shared = {
        "state_topic": f"{topic}/state",
        "availability_topic": f"{topic}/status",
        "device": {"identifiers": [node], "name": topic, "model": "edge-cil"},
    }
    return {
        f"{DISCOVERY}/sensor/{node}/{key}/config": {
            **shared,
            **sensor,
            "unique_id": f"{node}_{key}",
            "value_template": f"{{{{ value_json.{key} }}}}",
        }
        for key, sensor in SENSORS.items()
    }


def _slug(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
