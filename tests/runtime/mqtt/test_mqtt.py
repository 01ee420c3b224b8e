import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

import edge_cil
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.mqtt import sink as mqtt
from edge_cil_runtime.mqtt.broker import Broker
from edge_cil_runtime.mqtt.sink import Mqtt
from edge_cil_runtime.running import outputs_attached
from edge_cil_runtime.settings import OutputSettings
from edge_cil_runtime.sinks import outbox
from tests.rig import MOSQUITTO, Command, Mosquitto, StandInCamera, payloads, running, until

needs_mosquitto = pytest.mark.skipif(not MOSQUITTO, reason="mosquitto is not installed")
NAME, PASSWORD = "Äpfel/りんご #+", "p@ss/w#rd?"


@contextmanager
def publishing(folder, photo, url, ca_file=None):
    with edge_cil.load(folder) as model:
        camera = StandInCamera(photo)
        stream = model.stream(camera.source, adapt="off")
        stream.sinks.append(Mqtt(url, stream, ca_file))
        with running(stream) as predictions:
            yield camera, predictions


def last(messages, leaf):
    return (payloads(messages, leaf) or [{}])[-1]


@needs_mosquitto
def test_each_change_is_published_once_and_the_state_is_retained(tmp_path, good_model, photos):
    with edge_cil.load(good_model) as model:
        model.rename("fuse", NAME)
    with Mosquitto(tmp_path) as broker, broker.subscribed() as messages:
        with publishing(good_model, photos / "test/gear/000.jpg", f"{broker.url}/line/1") as (camera, predictions):
            until(lambda: len(predictions) > 5)
            camera.show(photos / "test/fuse/000.jpg")
            until(lambda: last(messages, "state").get("label") == NAME)
            with broker.subscribed() as retained:
                until(lambda: len(retained) >= 6)
            assert last(retained, "state")["label"] == NAME and payloads(retained, "status") == ["online"]
            for config in payloads(retained, "config"):
                assert (config["state_topic"], config["availability_topic"]) == ("line/1/state", "line/1/status")
                assert config["value_template"].split("'")[1] in last(retained, "state")
            camera.show(None)
            until(lambda: last(messages, "state")["camera"] == "lost")
            assert last(messages, "state")["label"] is None
        until(lambda: last(messages, "status") == "offline")
    assert [record["label"] for record in payloads(messages, "label")] == ["gear", NAME]
    assert [record["event"] for record in payloads(messages, "event")] == ["camera_lost"]
    ours = {message.topic for message in messages if not message.topic.startswith("homeassistant/sensor/")}
    assert ours == {f"line/1/{leaf}" for leaf in ("label", "state", "status", "event")}


@needs_mosquitto
def test_run_outlives_its_broker_and_leaves_a_will(tmp_path, model, video):
    broker = Mosquitto(tmp_path)
    arguments = "--source", video, "--loop", "--realtime", "--adapt", "off", "--jsonl", "-", "--mqtt", broker.url

    def events():
        return [record["event"] for record in run.records() if "event" in record]

    with Command("run", model, *arguments, env=os.environ | {"LC_ALL": "C"}) as run:
        for outage in (1, 2):  # it starts before the broker does, and then the broker is killed
            run.until(lambda: events().count("broker_lost") == outage)  # noqa: B023
            answered = len(run.output)
            run.until(lambda: len(run.output) > answered + 10)  # noqa: B023
            with broker, broker.subscribed() as messages:
                run.until(lambda: last(messages, "status") == "online" and last(messages, "state")["camera"] == "live")
                run.until(lambda: events().count("broker_back") == outage)  # noqa: B023
                if outage == 2:
                    run.stop(signal.SIGKILL)
                    until(lambda: last(messages, "status") == "offline")


@needs_mosquitto
def test_messages_wait_for_the_broker_in_a_bounded_queue(tmp_path, exported, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUED", 5)
    with edge_cil.load(exported) as model, Mosquitto(tmp_path) as broker, broker.subscribed() as messages:
        stream, emitted = model.stream(StandInCamera(None).source, adapt="off"), []
        stream.emit = emitted.append
        sink = Mqtt(broker.url, stream)
        until(lambda: payloads(messages, "status"))
        broker.processes[0].send_signal(signal.SIGSTOP)
        for number in range(50):
            sink.on_event(Event(number, ""))
        assert [event.kind for event in emitted] == ["sink_behind"]
        broker.processes[0].send_signal(signal.SIGCONT)
        until(lambda: len(payloads(messages, "event")) >= 5)
        with pytest.raises(EdgeCilError, match="did not take 45 of the events"):
            sink.close()
        until(lambda: last(messages, "status") == "offline")
    assert [record["event"] for record in payloads(messages, "event")] == [0, 1, 2, 3, 4]


@needs_mosquitto
def test_a_message_does_not_overtake_the_waiting_ones_while_the_broker_is_slow_to_accept(tmp_path, exported):
    broker = Mosquitto(tmp_path)
    with edge_cil.load(exported) as model:
        sink = Mqtt(broker.url, model.stream(StandInCamera(None).source, adapt="off"))
    sink.on_event(Event("older", ""))
    sink._client.loop_stop()  # or it could connect before the subscriber does
    with broker, broker.subscribed() as messages:
        broker.processes[0].send_signal(signal.SIGSTOP)
        sink._client.loop_start()
        until(lambda: sink._client.socket())
        sink.on_event(Event("newer", ""))
        broker.processes[0].send_signal(signal.SIGCONT)
        until(lambda: len(payloads(messages, "event")) == 2)
        sink.close()
    assert [record["event"] for record in payloads(messages, "event")] == ["older", "newer"]


@needs_mosquitto
@pytest.mark.parametrize("end", ["kill", "stop"])
def test_what_the_broker_has_not_acknowledged_is_sent_by_the_next_run(tmp_path, model, monkeypatch, end):
    monkeypatch.setattr(mqtt, "PATIENCE", 0.2)
    broker = Mosquitto(tmp_path)
    outputs, events = OutputSettings(mqtt=f"{broker.url}/line"), [Event("uninspected", str(n)) for n in range(30)]

    @contextmanager
    def run():
        with edge_cil.load(model) as loaded:
            stream = loaded.stream(StandInCamera(None).source, adapt="off")
            with outputs_attached({stream: outputs}, outputs, print_labels=False):
                yield stream.sinks[-1], stream.state_file("mqtt.jsonl")

    with broker, broker.subscribed() as messages, run() as (sink, file):
        until(lambda: last(messages, "status") == "online")
        broker.processes[0].send_signal(signal.SIGSTOP)  # it still takes bytes, but acknowledges nothing
        for event in events:
            sink.on_event(event)
        after_kill = until(lambda: file.exists() and (text := file.read_text()).count("\n") == len(events) and text)
    if end == "kill":
        file.write_text(after_kill + '{"event": "ite')
    with broker, broker.subscribed() as messages, run():
        until(lambda: len(payloads(messages, "event")) == len(events) and not file.exists())
    assert payloads(messages, "event") == [event.to_dict() for event in events]


@needs_mosquitto
def test_tls_and_credentials(tmp_path, exported, photos):
    key, certificate, users = (str(tmp_path / name) for name in ("key.pem", "certificate.pem", "users"))
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    subprocess.run(["mosquitto_passwd", "-b", "-c", users, "scale", PASSWORD], check=True)

    def log_in(client):
        client.tls_set(certificate)
        client.username_pw_set("scale", PASSWORD)

    settings, photo = f"certfile {certificate}\nkeyfile {key}\npassword_file {users}", photos / "test/gear/000.jpg"
    with Mosquitto(tmp_path, settings) as broker, broker.subscribed(log_in) as messages:
        url = f"mqtts://scale:{PASSWORD}@127.0.0.1:{broker.port}"
        for wrong, authority, words in ((url, None, "--mqtt-ca"), (url.replace("p@", "x@"), certificate, "refused")):
            with pytest.raises(EdgeCilError, match=words) as error, publishing(exported, photo, wrong, authority):
                pass
            assert "w#rd" not in str(error.value)
        with publishing(exported, photo, url, certificate):
            until(lambda: payloads(messages, "label"))
    assert "w#rd" not in json.dumps([[message.topic, message.payload.decode()] for message in messages])


def test_urls_as_people_type_them():
    assert Broker.of("mqtt://hub") == Broker("hub", 1883, False, "", "", "")
    assert Broker.of("MQTTS://me:a%40b@[::1]/shop/1/") == Broker("::1", 8883, True, "shop/1", "me", "a@b")
    assert Broker.of(f"mqtt://me:{PASSWORD}@hub.test:9").password == PASSWORD


@pytest.mark.parametrize(
    "url", ["me:hunter2@hub", "http://me:hunter2@hub", "mqtt://me:hunter2@hub:99999", "mqtt://me:hunter2@hub/a/#"]
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(EdgeCilError, match="hub") as error:
        Broker.of(url)
    assert "hunter2" not in str(error.value)
