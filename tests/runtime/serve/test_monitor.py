import weakref

from edge_cil_runtime.events import Event
from edge_cil_runtime.serve import monitor


def test_the_feed_holds_only_what_a_reader_has_yet_to_take(monkeypatch):
    monkeypatch.setattr(monitor, "KEPT_EVENTS", 2)
    feed = monitor.EventFeed(zones=1)
    with feed.reading(lambda event: event.message != "d") as news:
        for message in "abcd":
            feed.on_event(Event("synced", message))
    feed.on_event(unread := Event("synced", "e"))
    unread = weakref.ref(unread)
    assert [event.message for event in news] == ["b", "c"] and unread() is None
