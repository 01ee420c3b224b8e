import pytest

from edge_cil_runtime.sources.redaction import redact


@pytest.mark.parametrize("password", ["hunter2", "hun@ter2", "hun/ter2#?", "hun ter2", "hun:key=ter2"])
@pytest.mark.parametrize(
    "url", ["rtsp://admin:{}@camera/1", "admin:{}@camera/1", "rtspsrc location=rtsp://a:{}@camera"]
)
def test_no_part_of_a_password_is_left(url, password):
    shown = redact(url.format(password))
    assert "hun" not in shown and "ter2" not in shown


@pytest.mark.parametrize(
    "given, shown",
    [
        ("rtsp://admin:x@camera:554/1", "rtsp://***@camera:554/1"),
        ("http://camera/video?user=a&password=x&size=2", "http://camera/video?user=a&password=***&size=2"),
        ('rtspsrc user-pw="x y" ! decodebin', "rtspsrc user-pw=*** ! decodebin"),
        ("clips/me@home.mp4", "clips/me@home.mp4"),
        ("csi:0", "csi:0"),
    ],
)
def test_the_rest_stays_readable(given, shown):
    assert redact(given) == shown
