"""One camera's labels, items and totals, published to a broker."""

import json
import socket
import ssl
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.mqtt.broker import Broker
from edge_cil_runtime.mqtt.discovery import PREFIX, Config, node_of, sensors, topics_of
from edge_cil_runtime.mqtt.topics import claim_topic, digest, zone_topic
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.results import ItemEvent, Result
from edge_cil_runtime.sinks.base import Sink
from edge_cil_runtime.sinks.outbox import Outbox

KEEPALIVE = 10  # seconds
LONGEST_RETRY = 2
PATIENCE = 2.0  # seconds for a connection, and for each of the last messages
POLL = 0.1  # seconds between checks for a connection, while messages wait
NO_LABEL = {"label": None, "confidence": None}


class Mqtt(Sink):
    """paho's own thread does all the networking, so a broker that is slow or away never holds up a frame."""

    def __init__(
        self,
        url: str,
        pipeline: Pipeline,
        ca_file: str | None = None,
        subtopic: bool = False,
        outbox: Path | None = None,
    ) -> None:
        """It waits for a broker that is away, but raises an error if one refuses the first connection.

        The labels and events that wait are kept in the file `outbox` for the next run.
        """
        self._pipeline, self._emit, broker = pipeline, pipeline.emit, Broker.of(url)
        self.topic, self._claim = claim_topic(broker, pipeline, subtopic)
        self._name = broker.name
        self._lock = threading.RLock()  # keeps an older message from being published after a newer
        # By zone. None is the camera's own, which has the label too if there are no zones.
        self._states: dict[str | None, dict[str, Any]] = self._blank_states("starting")
        self._revisions: dict[str | None, int] = {}
        self._counted: dict[str | None, set[str]] = {}  # the labels in each zone's totals
        self._announced: dict[str, Config] = {}
        self._refusal = self._trouble = ""
        self._outbox = Outbox(self._name, self._emit, outbox)
        self._tried, self._closed = threading.Event(), False
        # The id is the same at every start, so the broker drops a dead connection before its last will can come late.
        identity = "edgecil" + digest(f"{socket.gethostname()} {self.topic} {pipeline.source.key}")
        client = self._client = broker.client(identity, ca_file)
        client.will_set(f"{self.topic}/status", "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, LONGEST_RETRY)
        client.connect_timeout = PATIENCE
        client.on_connect, client.on_connect_fail = self._connected, self._not_connected
        client.on_message = self._remove_if_stale
        client.on_disconnect = lambda *_: self._report("the connection was lost")
        client.connect_async(broker.host, broker.port, KEEPALIVE)
        client.loop_start()
        self._tried.wait(PATIENCE)
        if self._refusal:
            self._disconnect()
            raise EdgeCilError(f"{self._name}: {self._refusal}")
        self._outbox.start(self._publish, POLL, POLL)

    def on_frame(self, results: Sequence[Result]) -> None:
        camera = self._states[None]
        news = {} if camera["camera"] == "live" else {"camera": "live"}
        for result in results:
            state = self._states[result.zone]
            if not result.totals and (news or (result.label, result.defect) != (state["label"], state.get("defect"))):
                self._outbox.put(result.to_dict())
                self._show(result, **({} if result.zone else news | {"adaptation": result.adaptation}))
            if self._revisions.get(result.zone) != result.revision:
                self._revisions[result.zone] = result.revision
                self._announce()
                if result.totals:  # a rename has moved its counts
                    self._publish_totals(result.zone)
        if (camera := self._states[None])["camera"] != "live" or camera["adaptation"] != results[0].adaptation:
            self._update(None, camera="live", adaptation=results[0].adaptation)

    def on_event(self, event: Event) -> None:
        if event.kind == "camera_lost":
            self._blank("lost")
        if event.kind == "zones_changed":
            self._follow_zones()
        self._outbox.put(event.to_dict())
        if isinstance(event, ItemEvent):
            self._show(event)
        if event.kind in ("item", "totals"):
            self._publish_totals(event.zone)

    def close(self) -> None:
        self._outbox.flush(PATIENCE)
        self._disconnect()
        self._outbox.close(self._trouble)

    def _disconnect(self) -> None:
        client, self._closed = self._client, True
        client.on_disconnect = None
        self._blank("stopped")
        # Acknowledged only after all that was queued before it.
        farewell = client.publish(f"{self.topic}/status", "offline", qos=1, retain=True)
        if farewell.rc == MQTTErrorCode.MQTT_ERR_SUCCESS:
            farewell.wait_for_publish(PATIENCE)
        client.disconnect()
        stopping = threading.Thread(target=client.loop_stop, daemon=True)  # it has no time limit of its own
        stopping.start()
        stopping.join(PATIENCE)
        if self._claim:
            self._claim.release()

    def _publish(self, records: Sequence[bytes]) -> int:
        """Return when the broker has acknowledged them. paho sends them again after a reconnection."""
        if self._closed or not self._client.is_connected():
            return 0
        for record in records:
            leaf = {None: "label", "item": "item"}.get(json.loads(record).get("event"), "event")
            last = self._client.publish(f"{self.topic}/{leaf}", record, qos=1)
        # paho also keeps a message whose connection has just been lost, but would refuse to wait for it.
        last.rc = MQTTErrorCode.MQTT_ERR_SUCCESS
        while not (last.is_published() or self._closed):
            last.wait_for_publish(PATIENCE)
        return len(records) if last.is_published() else 0

    def _retain(self, topic: str, record: dict[str, Any] | None) -> None:
        """None deletes. Nothing retained is queued, because each connection starts by publishing what holds then."""
        if self._client.is_connected():
            self._client.publish(topic, None if record is None else json.dumps(record), retain=True)

    def _update(self, zone: str | None, **changes: Any) -> None:
        with self._lock:
            self._states[zone] = self._states[zone] | changes
            self._retain(f"{zone_topic(self.topic, zone)}/state", self._states[zone])

    def _show(self, seen: Result | ItemEvent, **changes: Any) -> None:
        confidence = None if seen.label is None else round(seen.confidence, 3)
        if seen.defects is not None or "defect" in self._states[seen.zone]:
            changes |= {"defect": seen.defect, "anomaly_score": seen.anomaly_score}
        self._update(seen.zone, label=seen.label, confidence=confidence, **changes)

    def _blank_states(self, camera: str) -> dict[str | None, dict[str, Any]]:
        states: dict[str | None, dict[str, Any]] = {zone.name: dict(NO_LABEL) for zone in self._pipeline.zones}
        return states | {None: states.get(None, {}) | {"camera": camera, "adaptation": None}}

    def _follow_zones(self) -> None:
        with self._lock:
            before, self._states = self._states, self._blank_states(self._states[None]["camera"])
            for zone in before.keys() - self._states.keys():
                self._retain(f"{zone_topic(self.topic, zone)}/state", None)
            for zone in self._counted.keys() - set(self._pipeline.totals.zones):
                self._retain(f"{zone_topic(self.topic, zone)}/totals", None)
                del self._counted[zone]
            self._publish_all()

    def _publish_all(self) -> None:
        self._announce()
        for zone in self._states:
            self._update(zone)
        for zone in self._pipeline.totals.zones:
            self._publish_totals(zone)

    def _blank(self, camera: str) -> None:
        for zone, state in list(self._states.items()):
            blank = dict.fromkeys(state.keys() - {"camera", "adaptation"})  # an old verdict must not look current
            self._update(zone, **blank, **({} if zone else {"camera": camera}))

    def _publish_totals(self, zone: str | None) -> None:
        with self._lock:
            totals = self._pipeline.totals.of(zone)
            if self._counted.get(zone) != totals.counts.keys():
                self._counted[zone] = set(totals.counts)
                self._announce()
            self._retain(f"{zone_topic(self.topic, zone)}/totals", totals.to_dict())

    def _announce(self) -> None:
        """Announce the sensors that are new, and remove those that have gone, such as a forgotten class's."""
        with self._lock:
            before, self._announced = self._announced, sensors(self.topic, self._pipeline)
            for topic in before.keys() ^ self._announced.keys():
                self._retain(topic, self._announced.get(topic))

    def _remove_if_stale(self, _client: Client, _data: Any, message: MQTTMessage) -> None:
        """Remove a sensor that an earlier run announced, for a zone or a count that is no more."""
        with self._lock:
            if message.retain and message.topic not in self._announced and (topics := topics_of(message.payload)):
                self._retain(message.topic, None)
                if all(config["state_topic"] != topics[1] for config in self._announced.values()):
                    self._retain(topics[1], None)

    def _connected(self, client: Client, _data: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        if reason.is_failure:
            self._refusal = "" if reason == "Server unavailable" else f"it refused the connection ({reason})"
            return self._report(f"it refused the connection ({reason})")
        with self._lock:
            self._announced = {}
            self._publish_all()
        client.subscribe(f"{PREFIX}/{node_of(self.topic)}/+/config")
        client.publish(f"{self.topic}/status", "online", retain=True)
        if self._trouble:
            self._emit(Event("broker_back", f"{self._name} is back"))
        self._trouble = ""
        self._tried.set()

    def _not_connected(self, _client: Client, _data: Any) -> None:
        error = sys.exc_info()[1]  # paho calls this while it handles the error
        if isinstance(error, ssl.SSLCertVerificationError):
            self._refusal = (
                f"its certificate is not trusted ({error.verify_message}); name its authority with --mqtt-ca"
            )
        self._report(getattr(error, "strerror", None) or str(error))

    def _report(self, trouble: str) -> None:
        if not self._trouble:
            self._trouble = trouble
            self._emit(Event("broker_lost", f"{self._name}: {trouble}; reconnecting"))
        self._tried.set()
