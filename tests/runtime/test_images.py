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
from edge_cil_runtime import bit_depth, images
from edge_cil_runtime.classify.preprocess import decode, load_pixels
from edge_cil_runtime.images import expand_folders, find_images, open_image
from edge_cil_runtime.limits import MAX_IMAGE_BYTES
from edge_cil_runtime.model.manifest import Preprocessing
from edge_cil_runtime.probes import probe_pictures
from tests.rig import prepared_samples
from tests.stored import copy_stored
from tests.videos import ffmpeg

MAGICK = os.environ.get("EDGE_CIL_TEST_MAGICK") or shutil.which("magick")
WHOLE = Preprocessing(size=224, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
UPRIGHT = probe_pictures(96)[2][:64]
UNCLEAR_DEPTH = {"12in16bit.tif", "16bit.cropped.tif", "16bit.MM.cropped.tif", "16bit.deflate.tif"}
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
    paths = [path for path in find_images(shared_data / "formats") if path.name not in UNCLEAR_DEPTH]
    assert len(paths) > 200
    for path in paths:
        no_gamma = ["-set", "colorspace", "sRGB"] if path.suffix == ".png" else []
        command = [MAGICK, f"{path}[0]", "-auto-orient", *no_gamma, *shown, "-depth", "8", "ppm:-"]
        reference = Image.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
        assert difference(open_image(path), reference) < 1.5, path


def test_every_sample_is_one_picture_by_every_route(shared_data):
    paths = [path for path in (shared_data / "formats").glob("*/*") if path.suffix not in ("", ".txt")]
    assert sorted(paths) == sorted(find_images(shared_data / "formats"))
    for path in paths:
        if path.name in UNCLEAR_DEPTH:
            with pytest.raises(EdgeCilError, match="16-bit values reach only"):
                open_image(path)
            continue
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


@pytest.mark.workstation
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
    Image.fromarray(frame).save(tmp_path / "stripes.png")
    ffmpeg(f"-i {tmp_path / 'stripes.png'} -c:v ffv1", tmp_path / "stripes.avi")
    with edge_cil.load(exported if size == 224 else copy_stored(tmp_path / "model")) as model:
        [sample] = prepared_samples(model.stream(tmp_path / "stripes.avi", adapt="off"))
        from_file = load_pixels(encoded(frame, "PNG"), model.classifier.manifest.network.preprocessing)
    assert from_file.shape == (size, size, 3) and np.abs(sample.pixels - from_file.astype(int)).mean() <= rounding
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


def deep_png(values, bits=None):
    """A 16-bit PNG, which Pillow cannot write in colour. `bits` goes in its sBIT chunk."""
    height, width, channels = np.atleast_3d(values).shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0),
        **({b"sBIT": bytes([bits] * channels)} if bits else {}),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND": b"",
    }
    framed = (
        struct.pack(">I", len(x)) + kind + x + struct.pack(">I", zlib.crc32(kind + x)) for kind, x in chunks.items()
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def in_bits(pixels, bits):
    return (pixels * ((2**bits - 1) / 255)).round().astype(np.uint16)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_the_depth_that_a_file_states_is_used(bits):
    grey, colour = in_bits(UPRIGHT[..., 0], bits), in_bits(UPRIGHT, bits)
    for content in (
        deep_png(grey, bits),
        deep_png(grey << 16 - bits, bits),
        encoded(grey, "TIFF", tiffinfo={281: 2**bits - 1}),
        encoded(grey.astype(np.float32), "TIFF", tiffinfo={341: 2.0**bits - 1}),
        f"P5 96 64 {2**bits - 1}\n".encode() + grey.astype(">u2").tobytes(),
    ):
        assert difference(open_image(content), UPRIGHT[..., [0, 0, 0]]) < 0.1
    for values in (colour, np.dstack([colour, np.full_like(grey, 65535)])):
        assert difference(open_image(deep_png(values, bits)), UPRIGHT) == 0


def test_a_dark_picture_stays_dark_where_its_range_is_clear():
    dark = UPRIGHT // 20
    assert difference(open_image(deep_png(in_bits(dark, 16))), dark) == 0
    for content in (deep_png(in_bits(dark[..., 0], 16)), encoded(dark[..., 0] / np.float32(255), "TIFF")):
        assert difference(open_image(content), dark[..., [0, 0, 0]]) == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (deep_png(in_bits(UPRIGHT[..., 0], 12)), "16-bit values reach only .* -evaluate multiply 16"),
        (deep_png(in_bits(UPRIGHT, 12)), "16-bit values reach only"),
        (deep_png(in_bits(UPRIGHT[..., :2], 12)), "16-bit values stay below"),
        (deep_png(in_bits(UPRIGHT[..., 0], 8) << 4, 12), "16-bit values reach only"),  # dark, or not shifted
        (b"P6 96 64 65535\n" + in_bits(UPRIGHT, 12).astype(">u2").tobytes(), "16-bit values stay below"),
        (in_bits(UPRIGHT[..., 0], 14), "16-bit values reach only"),
        (encoded(np.float32([[0, 255, np.nan]]), "TIFF"), "floats run from 0 to 255, not from 0 to 1"),
        (encoded(np.float32([[-1, 1]]), "TIFF"), "floats run from -1 to 1"),
        (encoded(np.int32([[0, 10**6]]), "TIFF"), "values run from 0 to 1000000"),
    ],
    ids=range(9),
)
def test_an_unclear_depth_is_never_guessed(source, cause):
    with pytest.raises(EdgeCilError, match=f"cannot read image: its {cause}"):
        open_image(source)


def test_a_large_image_is_converted_in_strips_to_the_same_picture(monkeypatch):
    alpha = encoded(np.dstack([UPRIGHT, UPRIGHT[::-1, :, 0]]), "PNG")
    palette = encoded(Image.fromarray(UPRIGHT).quantize(), "GIF", transparency=3)
    contents = [alpha, palette, oriented(6, "PNG"), deep_png(in_bits(UPRIGHT, 12), 12), encoded(UPRIGHT, "JPEG")]
    whole = [open_image(content) for content in contents]
    monkeypatch.setattr(images, "LARGE_PIXELS", 2000)
    monkeypatch.setattr(bit_depth, "STRIP_PIXELS", 700)
    for content, picture in zip(contents, whole, strict=True):
        assert difference(open_image(content), picture) == 0
        assert difference(open_image(content, shrink_large=True), picture.reduce(2)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_large_images_that_arrive_together_take_the_memory_of_one(tmp_path):
    Image.new("RGBA", (7100, 7100), (200, 0, 0, 128)).save(tmp_path / "large.png", compress_level=1)
    script = """
import sys
from edge_cil.profiling.memory import peak_mb
from edge_cil_runtime.images import open_image
from edge_cil_runtime.threads import ordered_map
before = peak_mb()
colours = ordered_map(lambda path: open_image(path, 336).getpixel((9, 9)), sys.argv[1:] * 2, 2, 2)
assert set(colours) == {(227, 127, 127)}
print(peak_mb() - before)
"""
    grown = float(subprocess.check_output([sys.executable, "-c", script, tmp_path / "large.png"]))
    assert grown < 1.6 * 4 * 7100**2 / 2**20


def test_frames_come_in_natural_order(tmp_path):
    names = ["1.png", "2.png", "010.png", "12.png", "1700000000.25.png", "1700000000.5.png"]
    names += ["day 2/f.png", "day 2/f9.png", "day 2/f10.png", "day 10/f1.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / name for name in names]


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


def test_the_limits_on_a_side_and_on_costly_formats(monkeypatch):
    with pytest.raises(EdgeCilError, match="more than 65,535 pixels on one side"):
        open_image(encoded(np.zeros((70_000, 1), np.uint8), "PNG"))
    monkeypatch.setitem(images.MAX_PIXELS_BY_FORMAT, "WEBP", 1000)
    with pytest.raises(EdgeCilError, match="the limit for WEBP"):
        open_image(encoded(UPRIGHT, "WEBP"))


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
