"""Files as users bring them give the picture that a viewer shows, by every route."""

import io
import os
import random
import shutil
import struct
import subprocess
import sys
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

import edge_cil
from edge_cil import EdgeCilError
from edge_cil_runtime import images
from edge_cil_runtime.classify.preprocess import decode, load_pixels
from edge_cil_runtime.images import expand_folders, find_images, open_image
from edge_cil_runtime.limits import MAX_IMAGE_BYTES
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.stream.opencv import opencv
from tests.stored import copy_stored

MAGICK = os.environ.get("EDGE_CIL_TEST_MAGICK") or shutil.which("magick")
WHOLE = Preprocessing(size=224, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
UPRIGHT = probe_pictures(96)[2][:64]
# How the picture is stored for each EXIF orientation.
STORED_AS = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def encoded(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def oriented(orientation, kind, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encoded(STORED_AS[orientation], kind, exif=exif, **options)


def difference(one, other):
    assert np.shape(one) == np.shape(other)
    return np.abs(np.asarray(one, float) - np.asarray(other)).mean()


@pytest.mark.skipif(not MAGICK, reason="ImageMagick 7 is not installed")
def test_every_sample_is_the_picture_that_imagemagick_shows(shared_data, tmp_path):
    (tmp_path / "srgb.icc").write_bytes(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    shown = ["-profile", tmp_path / "srgb.icc", "-colorspace", "sRGB", "-background", "white", "-alpha", "remove"]
    paths = find_images(shared_data / "formats")
    assert len(paths) > 200
    for path in paths:
        no_gamma = ["-set", "colorspace", "sRGB"] if path.suffix == ".png" else []
        command = [MAGICK, f"{path}[0]", "-auto-orient", *no_gamma, *shown, "-depth", "8", "ppm:-"]
        reference = Image.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
        assert difference(open_image(path), reference) < 1.5, path


def test_every_sample_is_one_picture_by_every_route(shared_data):
    paths = [path for path in (shared_data / "formats").glob("*/*") if path.suffix not in ("", ".txt")]
    assert sorted(paths) == find_images(shared_data / "formats")
    for path in paths:
        shown = open_image(path)
        with Image.open(path) as opened:
            for route in (path.read_bytes(), opened, shown):
                again = open_image(route)
                assert (again.mode, again.size, again.tobytes()) == ("RGB", shown.size, shown.tobytes()), path


@pytest.mark.parametrize("scene", ["Landscape", "Portrait"])
def test_the_eight_sample_orientations_give_one_input(shared_data, scene):
    first, *others = (load_pixels(shared_data / f"formats/exif_orientation/{scene}_{n}.jpg", WHOLE) for n in STORED_AS)
    assert max(difference(first, other) for other in others) < 1.5  # each has its own digit drawn on it


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_exif_rotation_is_applied_once_by_every_route(tmp_path, orientation, kind):
    content = oriented(orientation, kind, **{"JPEG": {"quality": 100, "subsampling": 0}}.get(kind, {"lossless": True}))
    (tmp_path / "photo").write_bytes(content)
    opened = Image.open(io.BytesIO(content))
    for route in (tmp_path / "photo", content, opened, opened, open_image(content)):
        assert difference(open_image(route), UPRIGHT) < 1


def test_a_rotated_jpeg_and_its_upright_twin_are_one_photo_to_train_teach_and_predict(tmp_path):
    rotated = tmp_path / "data" / "discs" / "rotated.jpg"
    rotated.parent.mkdir(parents=True)
    rotated.write_bytes(oriented(6, "JPEG"))
    twin = np.rot90(np.array(Image.open(rotated)), -1)
    edge_cil.train(copy_stored(tmp_path / "model"), tmp_path / "data", epochs=0)
    with edge_cil.load(tmp_path / "model") as model:
        routes = [rotated, rotated.read_bytes(), Image.open(rotated), twin]
        assert model.teach("discs", routes).added == 0
        assert [model.predict(route).top for route in routes] == [model.predict(twin).top] * 4


@pytest.mark.parametrize(("size", "rounding"), [(224, 0), (32, 1)])  # for the latter, the frame is halved first
def test_a_file_and_a_camera_frame_give_the_same_input(tmp_path, exported, size, rounding):
    frame = np.zeros((360, 640, 3), np.uint8)
    frame[:, ::2] = 255
    frame[:, 320:, 1:] = 0
    cv2 = opencv()
    video = cv2.VideoWriter(str(tmp_path / "stripes.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 10, (640, 360))
    video.write(frame[..., ::-1].copy())
    video.release()
    with edge_cil.load(exported if size == 224 else copy_stored(tmp_path / "model")) as model:
        [(shot, _)] = model.stream(tmp_path / "stripes.avi", adapt="off").results()
        from_file = load_pixels(encoded(frame, "PNG"), model.classifier.manifest.network.preprocessing)
    assert from_file.shape == (size, size, 3) and np.abs(shot.pixels - from_file.astype(int)).mean() <= rounding
    pixels = load_pixels(frame, WHOLE)
    assert np.abs(pixels[:, 5:105] - 127.5).max() < 8 and np.abs(pixels[:, 119:219] - [127.5, 0, 0]).max() < 8


def test_classes_that_differ_only_at_the_edge_are_told_apart(real, tmp_path):
    def strip(colour, seed):
        picture = np.random.default_rng(seed).normal(128, 4, (100, 600, 3)).astype(np.uint8)
        picture[:, :50] = colour
        return picture

    colours = {"red end": (220, 20, 20), "blue end": (20, 20, 220)}
    with edge_cil.load(shutil.copytree(real, tmp_path / "model")) as model:
        for name, colour in colours.items():
            model.teach(name, [strip(colour, seed) for seed in range(3)])
        assert [model.predict(strip(colour, 9)).label for colour in colours.values()] == list(colours)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_deep_grey_is_scaled_not_clipped(kind):
    grey = np.arange(256, dtype=np.uint16).reshape(16, 16)
    for route in (encoded(grey * 257, kind), grey * 257, grey.astype(np.uint8)[..., None]):
        assert np.array_equal(open_image(route), np.dstack([grey] * 3))


def test_transparency_shows_white_and_cmyk_its_colour():
    pixels = np.array([[(0, 0, 0, 0), (200, 0, 0, 255), (0, 0, 0, 128)]], np.uint8)
    assert np.array(open_image(encoded(pixels, "PNG"))).tolist() == [[[255] * 3, [200, 0, 0], [127] * 3]]
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert difference(open_image(encoded(red, "JPEG")), np.full((8, 8, 3), (255, 0, 0))) < 2


def test_heic_is_read_whatever_its_name_or_asks_for_its_extra(tmp_path, monkeypatch):
    import pillow_heif

    path = tmp_path / "from a phone.jpg"
    pillow_heif.from_pillow(Image.fromarray(UPRIGHT)).save(path, quality=-1, chroma=444)
    assert difference(open_image(path), UPRIGHT) < 2
    images._enable_heic.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(EdgeCilError, match=r"from a phone.jpg: this needs the heic extra"):
        open_image(path)


def test_a_large_jpeg_is_decoded_small_and_gives_nearly_the_same_input():
    content = encoded(Image.fromarray(UPRIGHT).resize((4000, 3000), Image.Resampling.NEAREST), "JPEG")
    assert decode(content, WHOLE).size == (500, 375)
    assert difference(load_pixels(content, WHOLE), load_pixels(open_image(content), WHOLE)) < 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_too_many_pixels_are_refused_before_decoding(side):
    content = bytearray(encoded(UPRIGHT, "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(EdgeCilError, match="more than 120 megapixels"):
        open_image(bytes(content))


def test_too_large_a_file_is_refused_before_reading(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.write(encoded(UPRIGHT, "PNG"))
        file.truncate(MAX_IMAGE_BYTES + 1)
    with pytest.raises(EdgeCilError, match=r"huge\.png: it is larger than 256 MiB"):
        open_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty, or not an image"),
        (encoded(UPRIGHT, "JPEG")[:-400], "truncated"),
        (encoded(UPRIGHT, "PCX"), "not an image"),
        ("no such.jpg", "no such.jpg: No such file"),
        (None, "not NoneType"),
        (UPRIGHT / 255, "must be uint8 RGB"),
        (UPRIGHT.transpose(2, 0, 1), r"not uint8 \(3, 64, 96\)"),
        (Image.new("RGB", (0, 0)), "empty"),
    ],
    ids=range(8),
)
def test_what_is_no_picture_is_refused_with_its_cause(source, cause):
    with pytest.raises(EdgeCilError, match=f"cannot read .*{cause}"):
        open_image(source)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_a_picture_or_our_error():
    chooser, read = random.Random(0), 0
    samples = [oriented(6, kind) for kind in ("JPEG", "PNG", "WEBP", "TIFF")]
    for _ in range(1000):
        content = bytearray(chooser.choice(samples))
        for _ in range(2):
            content[chooser.randrange(-60, 120)] = chooser.randrange(256)
        with suppress(EdgeCilError):
            read += open_image(bytes(content)).mode == "RGB"
    assert 0 < read < 1000


def test_damaged_metadata_does_not_hide_the_picture():
    assert difference(open_image(encoded(UPRIGHT, "PNG", exif=b"Exif\0\0not TIFF")), UPRIGHT) == 0


def test_folders_give_their_images_and_no_stray_files(tmp_path):
    wanted = ["A.JPG", "b.Png", "deep/er/りんご [1].jpeg"]
    for name in [*wanted, "._A.JPG", ".DS_Store", "Thumbs.db", "__MACOSX/a.jpg", ".trash/a.jpg", "notes/a.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    assert expand_folders(tmp_path) == expand_folders([f"{tmp_path}/"]) == [tmp_path / name for name in wanted]
    with pytest.raises(EdgeCilError, match=r"no images in .*notes"):
        expand_folders(tmp_path / "notes")
