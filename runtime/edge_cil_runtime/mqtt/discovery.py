"""The sensors that Home Assistant makes for a camera."""

import json
from collections.abc import Iterator
from typing import Any

from edge_cil_runtime.mqtt.topics import digest, zone_topic
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.pipeline.zone import ZoneStage

Config = dict[str, Any]

PREFIX, MODEL = "homeassistant/sensor", "edge-cil"
MAX_WAITING_COUNTS = 100  # with more classes than this, a class gets its sensor with its first item
CAMERA = {
    "camera": {"name": "Camera", "icon": "mdi:cctv", "entity_category": "diagnostic"},
    "adaptation": {"name": "Adaptation", "entity_category": "diagnostic"},
}
STATE: dict[str, Config] = {
    "label": {"name": "Label", "icon": "mdi:tag"},
    "confidence": {"name": "Confidence", "state_class": "measurement", "suggested_display_precision": 2},
}
VERDICT: dict[str, Config] = {
    "defect": {"name": "Defect", "icon": "mdi:alert-decagram"},
    "anomaly_score": {"name": "Anomaly score", "state_class": "measurement", "suggested_display_precision": 2},
}
COUNT = {"icon": "mdi:counter", "state_class": "total_increasing"}  # a fall is then understood as a reset


def node_of(topic: str) -> str:
    return f"edge_cil_{digest(topic)}"


def sensors(topic: str, pipeline: Pipeline) -> dict[str, Config]:
    """Return each sensor's configuration, by the topic that announces it."""
    node = node_of(topic)
    shared = {
        "availability_topic": f"{topic}/status",
        "device": {"identifiers": [node], "name": topic, "model": MODEL},
    }
    own = {key: _reading(sensor, f"{topic}/state", f"value_json.get('{key}')") for key, sensor in CAMERA.items()}
    for zone in pipeline.zones:
        for key, sensor in _zone_sensors(zone_topic(topic, zone.name), zone, pipeline):
            if zone.name:
                key, sensor = f"{digest(zone.name)}_{key}", sensor | {"name": f"{zone.name}: {sensor['name']}"}
            own[key] = sensor
    return {f"{PREFIX}/{node}/{key}/config": shared | one | {"unique_id": f"{node}_{key}"} for key, one in own.items()}


def _zone_sensors(topic: str, zone: ZoneStage, pipeline: Pipeline) -> Iterator[tuple[str, Config]]:
    for key, sensor in (STATE | VERDICT if zone.inspects else STATE).items():
        yield key, _reading(sensor, f"{topic}/state", f"value_json.get('{key}')")  # no verdict comes at first
    if zone.name not in pipeline.totals.zones:
        return
    yield "unknown", _reading(COUNT | {"name": "Unknown items"}, f"{topic}/totals", "value_json.unknown")
    for key in ("defective", "uninspected") if zone.inspects else ():
        yield key, _reading(COUNT | {"name": f"{key.title()} items"}, f"{topic}/totals", f"value_json.get('{key}', 0)")
    names = zone.countable_classes
    for label in {*(names if len(names) <= MAX_WAITING_COUNTS else ()), *pipeline.totals.of(zone.name).counts}:
        value = f"value_json.counts.get({json.dumps(label, ensure_ascii=False)}, 0)"  # a JSON string is a Jinja one
        yield f"count_{digest(label)}", _reading(COUNT | {"name": f"{label} count"}, f"{topic}/totals", value)


def _reading(sensor: Config, topic: str, value: str) -> Config:
    """Deleting a retained topic sends it an empty message, for which Home Assistant defines no `value_json`."""
    return sensor | {"state_topic": topic, "value_template": f"{{{{ {value} if value_json is defined else None }}}}"}


def topics_of(payload: bytes | bytearray) -> tuple[str, str] | None:
    """Return the device's topic and the sensor's, if this is the configuration of one of our sensors."""
    try:
        config = json.loads(payload)
        device, state = config["device"]["name"], config["state_topic"]
        is_ours = config["device"]["identifiers"] == [node_of(device)] and state.startswith(f"{device}/")
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return (device, state) if is_ours and not {"#", "+"} & set(state) else None
