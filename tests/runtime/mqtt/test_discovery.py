import json
from contextlib import closing
from dataclasses import replace

import pytest

import edge_cil
from edge_cil import Zone
from edge_cil_runtime.mqtt import clearing
from edge_cil_runtime.mqtt.sink import Mqtt
from tests.rig import MOSQUITTO, Mosquitto, crowded_pictures, payloads, played, until

pytestmark = pytest.mark.skipif(not MOSQUITTO, reason="mosquitto is not installed")

NAME = '}} {{ 1/0 }} "Ä\\🍎'


def retained(messages):
    """What a broker holds after these messages."""
    return {topic: payload for topic, payload in {one.topic: one.payload for one in messages}.items() if payload}


def sensors(messages):
    configs = [json.loads(payload) for topic, payload in retained(messages).items() if topic.endswith("/config")]
    return {config["name"]: config for config in configs}


def publish(model, broker, pictures, **options):
    stream = model.stream(played(pictures, 7.5), adapt="off", **options)
    stream.sinks.append(Mqtt(f"{broker.url}/line", stream))
    list(stream)


def test_each_zone_and_count_has_a_sensor_that_reads_its_value(tmp_path, good_model):
    jinja2 = pytest.importorskip("jinja2")  # Home Assistant's template language
    with edge_cil.load(good_model) as model, Mosquitto(tmp_path) as broker, broker.subscribed() as messages:
        model.rename("gear", NAME)
        publish(model, broker, crowded_pictures(), zones={"belt #1": Zone((0, 0, 1, 1), line=(0.5, 0, 0.5, 1))})
        until(lambda: "offline" in payloads(messages, "status"))

    def value(name):
        config = sensors(messages)[f"belt #1: {name}"]
        state = json.loads(retained(messages)[config["state_topic"]])
        return jinja2.Template(config["value_template"]).render(value_json=state), config["state_class"]

    counts = [value(name) for name in (f"{NAME} count", "fuse count", "bolt count", "Unknown items")]
    assert counts == [(count, "total_increasing") for count in "2101"] and value("Confidence")[1] == "measurement"
    assert [one["item"]["label"] for one in payloads(messages, "item")] == [NAME, "fuse", None, NAME]
    for config in sensors(messages).values():  # a topic that is being deleted has no JSON
        assert jinja2.Template(config["value_template"]).render() == "None"


def test_a_class_that_is_renamed_during_a_run_has_one_counter(tmp_path, good_model):
    with edge_cil.load(good_model) as model, Mosquitto(tmp_path) as broker, broker.subscribed() as messages:
        stream = model.stream(played(crowded_pictures(), 7.5), adapt="off", line=(0.5, 0, 0.5, 1))
        stream.sinks.append(Mqtt(f"{broker.url}/line", stream))
        for result in stream:
            if "gear" in result.totals.counts:
                model.rename("gear", "cog")
                model.refresh()
        until(lambda: "offline" in payloads(messages, "status"))
    assert {"cog": 1} in [one["counts"] for one in payloads(messages, "totals")], "it is sent before the next item"
    assert payloads(messages, "totals")[-1]["counts"] == {"cog": 2, "fuse": 1}
    assert "cog count" in sensors(messages) and "gear count" not in sensors(messages)


def test_zones_and_cameras_that_have_gone_are_cleared(tmp_path, exported, monkeypatch):
    monkeypatch.setattr(clearing, "QUIET", 0.2)
    with edge_cil.load(exported) as model, Mosquitto(tmp_path) as broker, broker.subscribed() as messages:
        publish(model, broker, crowded_pictures()[:1], zones=dict.fromkeys(("door", "bin"), (0, 0, 1, 1)))
        until(lambda: "line/zones/bin/state" in retained(messages))
        with closing(Mqtt(f"{broker.url}/line", model.stream(played([]), zones={"door": (0, 0, 1, 1)}))):
            until(lambda: sensors(messages).keys() == {"Camera", "Adaptation", "door: Label", "door: Confidence"})
            until(lambda: "line/zones/bin/state" not in retained(messages))
            assert clearing.clear_offline(broker.url) == []
        assert clearing.clear_offline(f"{broker.url}/li") == [] and clearing.clear_offline(broker.url) == ["line"]
        until(lambda: retained(messages).keys() == {"line/label", "line/event"})  # these two are never retained


def test_two_runs_never_share_the_default_topic_and_each_keeps_its_own(tmp_path, model):
    def sink(camera):
        return closing(Mqtt(broker.url, loaded.stream(replace(played([]), name=camera), adapt="off")))

    with edge_cil.load(model) as loaded, Mosquitto(tmp_path) as broker:
        with sink("front") as front, sink("back") as back:
            topics = front.topic, back.topic
        with sink("back") as back, sink("front") as front:
            assert topics == (front.topic, back.topic)
    assert front.topic.endswith("/model") and back.topic == f"{front.topic}/back"
