import json

import pytest

from edge_cil_runtime.model.store import Store
from edge_cil_runtime.pipeline.regions import keep_region, kept_region
from edge_cil_runtime.sources.frames import Region, Source
from edge_cil_runtime.sources.redaction import fingerprint, redact

LEFT, RIGHT = Region(0, 0, 0.5, 1), Region(0.5, 0, 0.5, 1)


def camera(url):
    return Source(redact(url), "camera", 30, None, identity=fingerprint(url))


def test_cameras_that_differ_only_in_a_secret_have_their_own_regions(model):
    store, (first, second) = Store(model), (camera(f"rtsp://hub/live?token=s3cret{n}") for n in (1, 2))
    keep_region(store, first, LEFT)
    assert (kept_region(store, first), kept_region(store, second)) == (LEFT, None)
    assert "s3cret" not in store.regions.read_text()


@pytest.mark.parametrize(
    ("url", "stored"),
    [("rtsp://admin:x@hub/1", "rtsp://***@hub/1"), ("http://hub/1?token=x&pw=y", "http://hub/1?token=***&pw=y")],
)
def test_a_region_stored_by_name_applies_until_it_is_set_or_cleared(model, url, stored):
    store, first, second = Store(model), camera(url), camera(url.replace("x", "z"))
    store.regions.write_text(json.dumps({stored: vars(LEFT)}))
    assert kept_region(store, first) == LEFT
    for region in (RIGHT, None):
        keep_region(store, first, region)
        assert (kept_region(store, first), kept_region(store, second)) == (region, LEFT)


def test_a_usb_cameras_old_region_applies_with_a_warning_about_the_size(model, caplog):
    store, usb = Store(model), Source("0", "camera", 30, None, identity="usb:/dev/video0")
    store.regions.write_text(json.dumps({"/dev/video0": vars(LEFT)}))
    assert kept_region(store, usb) == LEFT and "--camera 0:640x480" in caplog.text
    keep_region(store, usb, RIGHT)
    caplog.clear()
    assert kept_region(store, usb) == RIGHT and "640x480" not in caplog.text
