import sys

import numpy as np
import pytest
from PIL import Image

from edge_cil import EdgeCilError, corruptions
from edge_cil.corruptions import NAMES, parse_corruption
from edge_cil_runtime.probes import probe_pictures

GREY = np.full((96, 128, 3), 128, np.uint8)


@pytest.fixture(autouse=True)
def textures(tmp_path, monkeypatch):
    """A package with one texture, which fails if it is imported."""
    (tmp_path / "imagecorruptions/frost").mkdir(parents=True)
    (tmp_path / "imagecorruptions/__init__.py").write_text("raise ImportError")
    Image.new("RGB", (50, 40), (200, 220, 240)).save(tmp_path / "imagecorruptions/frost/frost1.png")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    parse_corruption.cache_clear()
    corruptions._frost_textures.cache_clear()


@pytest.mark.parametrize("name", NAMES)
def test_a_corruption_repeats_and_grows_with_its_severity(name):
    pixels = probe_pictures(64)[2][:50]
    mild, again, harsh = (parse_corruption(f"{name}:{severity}")(pixels, 7) for severity in (1, 1, 5))
    assert (mild.shape, mild.dtype) == (pixels.shape, np.uint8)
    assert np.array_equal(mild, again)
    assert 0 < np.abs(mild - pixels.astype(int)).mean() < np.abs(harsh - pixels.astype(int)).mean()


def test_corruptions_have_the_strength_that_their_definitions_give():
    def corrupt(text, pixels=GREY):
        return parse_corruption(text)(pixels, 0)

    assert corrupt("gaussian_noise:1").std() == pytest.approx(0.08 * 255, rel=0.02)
    assert corrupt("shot_noise:1").std() == pytest.approx(np.sqrt(128 * 255 / 60), rel=0.02)
    assert [np.mean(corrupt("impulse_noise:5") == end) for end in (0, 255)] == pytest.approx([0.135] * 2, abs=0.01)
    assert corrupt("brightness:2", np.uint8([[[102, 50, 0], [0, 0, 0]]])).tolist() == [[[153, 75, 0], [51, 51, 51]]]
    assert corrupt("contrast:1", np.uint8([[[0] * 3, [100] * 3]]))[0, :, 0].tolist() == [30, 70]
    assert (corrupt("frost:1") == [208, 216, 224]).all()
    assert corrupt("uneven_light:2")[[0, -1], [0, -1], 0].tolist() == [128, 26]
    for blur in ("glass_blur", "motion_blur", "zoom_blur", "defocus_blur", "elastic_transform"):
        assert (corrupt(blur) == 128).all()


def test_a_mix_applies_its_parts_in_order_with_independent_noise():
    cast, uneven = parse_corruption("colour_cast:5"), parse_corruption("uneven_light")
    assert np.array_equal(parse_corruption("color-cast:5 + uneven_light:3")(GREY, 1), uneven(cast(GREY, 1), 1))
    assert parse_corruption("noise:1+noise:1")(GREY, 1).std() == pytest.approx(np.sqrt(2) * 0.08 * 255, rel=0.02)
    with pytest.raises(EdgeCilError, match="no corruption ''"):
        parse_corruption("dark+")


def test_frost_without_its_textures_prints_the_command_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(EdgeCilError, match="pip install --no-deps imagecorruptions-imaug"):
        parse_corruption("dark+frost")
