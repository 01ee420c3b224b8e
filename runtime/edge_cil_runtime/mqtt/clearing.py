"""Removing cameras that have gone for good from a broker, and so from Home Assistant."""

import time
from collections import defaultdict
from queue import Empty, SimpleQueue

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.mqtt.broker import Broker
from edge_cil_runtime.mqtt.discovery import PREFIX, topics_of

PATIENCE = 10.0  # seconds for each of the broker's answers
QUIET = 0.5  # seconds without a message, after which all the retained ones have come


def clear_offline(url: str, ca_file: str | None = None) -> list[str]:
    """Delete what the broker retains of each camera under the URL's topic that is not online. Return their topics."""
    broker = Broker.of(url)
    client, answers = broker.client("", ca_file), SimpleQueue[ReasonCode]()
    client.on_connect = lambda _client, _data, _flags, reason, _properties: answers.put(reason)
    try:
        client.connect(broker.host, broker.port)
    except OSError as error:
        raise EdgeCilError(f"{broker.name}: {error.strerror or error}") from error
    client.loop_start()
    try:
        if (reason := answers.get(timeout=PATIENCE)).is_failure:
            raise EdgeCilError(f"{broker.name}: it refused the connection ({reason})")
        return _clear(client, broker)
    except Empty:
        raise EdgeCilError(f"{broker.name}: it does not answer") from None
    finally:
        client.disconnect()
        client.loop_stop()


def _clear(client: Client, broker: Broker) -> list[str]:
    cameras: defaultdict[str, set[str]] = defaultdict(set)  # the retained topics of each
    for announced, payload in _retained(client, [f"{PREFIX}/+/+/config"]).items():
        if (topics := topics_of(payload)) and (not broker.topic or f"{topics[0]}/".startswith(f"{broker.topic}/")):
            cameras[topics[0]] |= {announced, topics[1], f"{topics[0]}/status"}
    statuses = _retained(client, [f"{topic}/status" for topic in cameras]) if cameras else {}
    offline = sorted(topic for topic in cameras if statuses.get(f"{topic}/status") != b"online")
    for message in [client.publish(topic, qos=1, retain=True) for camera in offline for topic in cameras[camera]]:
        message.wait_for_publish(PATIENCE)
    return offline


def _retained(client: Client, filters: list[str]) -> dict[str, bytes]:
    messages: list[MQTTMessage] = []
    subscribed, count = SimpleQueue[None](), -1
    client.on_message = lambda _client, _data, message: messages.append(message) if message.retain else None
    client.on_subscribe = lambda *_: subscribed.put(None)
    client.subscribe([(one, 0) for one in filters])
    subscribed.get(timeout=PATIENCE)
    while count != (count := len(messages)):
        time.sleep(QUIET)
    return {message.topic: bytes(message.payload) for message in messages}
