import pytest

from edge_cil_runtime.sources.redaction import fingerprint, redact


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
        ("rtsps://nvr:7441/aB3dE5gH7jK9mN1p?enableSrtp", "rtsps://nvr:7441/aB3***?enableSrtp"),
        ("rtsp://camera0123456789abc/Streaming/Channels/101", "rtsp://camera0123456789abc/Streaming/Channels/101"),
        ("clips/aB3dE5gH7jK9mN1p/1.mp4", "clips/aB3dE5gH7jK9mN1p/1.mp4"),
        ("csi:0", "csi:0"),
        ("csi:0:1920x1080@30", "csi:0:1920x1080@30"),
        ("https://store/a.mp4?X-Amz-Signature=x&sig=y", "https://store/a.mp4?X-Amz-Signature=***&sig=***"),
    ],
)
def test_the_rest_stays_readable(given, shown):
    assert redact(given) == shown


def test_a_fingerprint_tells_secrets_apart_and_stays_the_same():
    first, second = (fingerprint(f"rtsp://hub/live?token={token}") for token in ("left", "right"))
    assert first != second and "right" not in second
    assert first == "rtsp://hub/live?token=***#a59f85a0334e"  # regions are stored under it
    assert all(fingerprint(url) == url for url in ("rtsp://hub/live", "rtsp://hub/aB3dE5gH7jK9mN1p"))
