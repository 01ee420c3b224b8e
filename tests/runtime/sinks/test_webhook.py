import threading

import pytest

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.sinks import outbox, webhook
from edge_cil_runtime.sinks.folder import slug
from edge_cil_runtime.sinks.webhook import Webhook
from tests.rig import WebhookReceiver, until


def test_a_refused_event_is_passed_over_and_reported_without_the_urls_secrets():
    notices = []
    with WebhookReceiver([404]) as receiver:
        sink = Webhook(receiver.url.replace("//", "//me:p%40ss@") + "/hook/s3cret ä?to=1", notices.append)
        for message in "ab":
            sink.on_event(Event("camera_lost", message))
        sink.on_event(Event("synced", "this kind is not sent"))
        with pytest.raises(EdgeCilError, match="did not take 1 of the events"):
            sink.close()
    path, headers, _ = receiver.requests[0]
    assert [record["message"] for record in receiver.records()] == ["a", "b"]
    assert (path, headers["Authorization"]) == ("/hook/s3cret%20%C3%A4?to=1", "Basic bWU6cEBzcw==")
    [notice] = notices
    assert "status 404" in notice.message and "s3cret" not in notice.message and "p%40" not in notice.message


def test_a_receiver_that_stays_away_costs_a_bounded_queue_and_an_error_at_the_end(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUED", 3)
    monkeypatch.setattr(webhook, "CLOSE_WAIT", 0.05)
    notices = []
    with WebhookReceiver([503] * 1000) as receiver:
        sink = Webhook(receiver.url, notices.append)
        for _ in range(5):
            sink.on_event(Event("camera_lost", ""))
        until(lambda: len(notices) == 2)
        with pytest.raises(EdgeCilError, match=r"did not take 5 of the events \(status 503\)"):
            sink.close()
    assert {notice.kind for notice in notices} == {"sink_behind", "webhook_lost"}


def test_each_backlog_that_overflows_is_reported(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUED", 2)
    notices, gate = [], threading.Semaphore(0)
    box = outbox.Outbox("the receiver", notices.append)
    box.start(lambda records: int(gate.acquire()), 0, 0)
    for _ in range(2):
        for number in range(5):
            box.put({"number": number})
        gate.release(2)
        box.flush(60)
    with pytest.raises(EdgeCilError, match="did not take 6 of the events"):
        box.close()
    assert [notice.kind for notice in notices] == ["sink_behind"] * 2


def test_events_that_wait_outlast_a_kill_and_a_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(webhook, "CLOSE_WAIT", 0.05)
    monkeypatch.setattr(outbox, "SAVE_INTERVAL", 0.01)
    after_stop, after_kill = tmp_path / "outbox", tmp_path / "copy"
    with WebhookReceiver([401] * 1000) as away:
        sink = Webhook(away.url, print, after_stop)
        for count, message in enumerate("ab", 1):
            sink.on_event(Event("camera_lost", message))
            until(lambda count=count: after_stop.exists() and after_stop.read_text().count("\n") == count)
        after_kill.write_text(after_stop.read_text() + '{"event": "ite')
        sink.on_event(Event("camera_lost", "c"))
        sink.close()
    for path, expected in ((after_kill, "abd"), (after_stop, "abcd")):
        with WebhookReceiver() as receiver:
            sink = Webhook(receiver.url, print, path)
            sink.on_event(Event("camera_lost", "d"))
            until(lambda: len(receiver.requests) == len(expected))  # noqa: B023
            monkeypatch.setattr(webhook, "CLOSE_WAIT", 90)
            sink.close()
        assert [record["message"] for record in receiver.records()] == list(expected) and not path.exists()


@pytest.mark.parametrize("url", ["hub/s3cret", "ftp://hub/s3cret", "http://", "http://hub:x/s3cret", "http://a b/"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(EdgeCilError, match=r"must be http\[s\]") as error:
        Webhook(url, print)
    assert "s3cret" not in str(error.value)


def test_names_stay_apart_and_harmless_in_paths_and_topics():
    names = ["a/b", "a+b", "a-b", "..", "../up", "#", "りんご" * 60, "4011 banana", " "]
    assert len(set(map(slug, names))) == len(names) and slug("4011 banana") == "4011 banana"
    assert not any(set("/.#+") & set(slug(name)) or len(slug(name).encode()) > 255 for name in names)
