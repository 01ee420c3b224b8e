import json

import pytest

import edge_cil
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.pipeline.regions import keep_region, kept_region
from edge_cil_runtime.sources.frames import Region, Source
from edge_cil_runtime.sources.patient import patient_camera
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


@pytest.mark.parametrize("url", ["rtsp://ann:{}@camera.invalid/1", "http://camera.invalid/1?token=ann&pwd={}"])
def test_a_new_password_keeps_what_a_camera_stored(model, url):
    """The cameras are never read. The first has the key that earlier versions used."""
    store, earlier = Store(model), camera(url.format("old"))
    old, new, other = (
        patient_camera(one, 30) for one in (url.format("old"), url.format("n3w"), url.replace("ann", "bo"))
    )
    keep_region(store, earlier, LEFT)
    assert [kept_region(store, one) for one in (old, new, other)] == [LEFT, LEFT, None]
    with edge_cil.load(model) as loaded:
        path = loaded.stream(earlier).state_file("totals.json")
        path.parent.mkdir(exist_ok=True)
        path.touch()
        kept = [loaded.stream(one).state_file("totals.json").exists() for one in (old, new, other)]
    assert kept == [True, True, False]
