"""A drawn conveyor belt with parts on it: photos to learn from, and a video to run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from edge_cil_runtime.sinks.video_writer import VideoWriter

WIDTH, HEIGHT = 480, 360
FPS = 15
FRAMES_PER_PART = 24
SLIDING, TURNING = 6, 8 * FPS  # frames, on the endless belt
SMALL_SIDE, SPACING, LANES, SPEED = 130, 90, (105, 255), 14  # pixels, and pixels a frame, on the crowded belt
EMPTY = "empty belt"
DAMAGED = "damaged "  # before a part's name
CANVAS = 400  # parts are drawn large, and scaled down to smooth their edges
HOLE = (0, 0, 0, 0)

Draw = ImageDraw.ImageDraw


def _star(points: int, radii: Sequence[float]) -> list[tuple[float, float]]:
    angles = np.linspace(0, 2 * np.pi, points * len(radii), endpoint=False)
    return [(200 + r * np.cos(a), 200 + r * np.sin(a)) for a, r in zip(angles, [*radii] * points, strict=True)]


def _gear(draw: Draw) -> None:
    draw.polygon(_star(12, (145, 145, 185, 185)), "#c8a24a", "#6e5620", 5)
    draw.circle((200, 200), 95, "#b08c38", "#6e5620", 4)
    draw.circle((200, 200), 40, HOLE)


def _washer(draw: Draw) -> None:
    draw.circle((200, 200), 160, "#c3c9d0", "#737b85", 6)
    draw.circle((200, 200), 75, HOLE, "#737b85", 6)


def _nut(draw: Draw) -> None:
    draw.polygon(_star(6, (165,)), "#8f98a3", "#4b525a", 7)
    draw.circle((200, 200), 125, "#a5aeb8")
    draw.circle((200, 200), 72, HOLE, "#4b525a", 12)


def _bolt(draw: Draw) -> None:
    draw.rectangle((95, 160, 375, 240), "#aab2bb")
    for x in range(170, 372, 18):
        draw.line((x, 156, x + 8, 244), "#545b63", 6)
    draw.rounded_rectangle((35, 125, 105, 275), 10, "#8f98a3", "#4b525a", 5)


def _spring(draw: Draw) -> None:
    for x in range(45, 310, 34):
        draw.ellipse((x, 125, x + 60, 275), None, "#cf7d4e", 11)


def _bracket(draw: Draw) -> None:
    draw.polygon([(80, 70), (175, 70), (175, 230), (330, 230), (330, 325), (80, 325)], "#4f86c6", "#28486e", 6)
    for hole in ((127, 115), (127, 278), (285, 278)):
        draw.circle(hole, 21, HOLE)


def _fuse(draw: Draw) -> None:
    draw.rounded_rectangle((40, 150, 360, 250), 14, "#d5dae0")
    draw.rectangle((110, 146, 290, 254), "#c8453c")
    draw.line((120, 200, 280, 200), "#f7e9c8", 7)


def _key(draw: Draw) -> None:
    draw.circle((105, 200), 80, "#4fae7b")
    draw.polygon(
        [(170, 175), (380, 175), (380, 255), (345, 255), (335, 222), (305, 255), (275, 222), (170, 222)], "#4fae7b"
    )
    draw.circle((85, 200), 28, HOLE)


def _knob(draw: Draw) -> None:
    for x, y in _star(5, (105,)):
        draw.circle((x, y), 68, "#9a6fd8")
    draw.circle((200, 200), 85, "#7a4fc0", "#4c2d86", 6)
    draw.line((200, 200, 270, 200), "#f4efff", 16)


def _damage(draw: Draw) -> None:
    """A piece is broken off the rim, and a crack runs inwards from it."""
    draw.line([(330, 215), (285, 240), (270, 205), (235, 225)], "#1c1a18", 10, "curve")
    draw.polygon([(400, 130), (325, 175), (345, 205), (305, 225), (340, 255), (400, 290)], HOLE)


PARTS: dict[str, Callable[[Draw], None]] = {
    "gear": _gear,
    "washer": _washer,
    "nut": _nut,
    "bolt": _bolt,
    "spring": _spring,
    "bracket": _bracket,
    "fuse": _fuse,
    "key": _key,
    "knob": _knob,
}


@dataclass(frozen=True)
class BeltFrame:
    picture: np.ndarray
    truth: str | None  # None while a part is only partly in view


def write_photos(folder: Path, names: Sequence[str], count: int, seed: int = 0) -> None:
    for name in names:
        random = np.random.default_rng([seed, *name.encode()])
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            part = None if name == EMPTY else _sprite(name, random)
            picture = _scene(
                part, WIDTH / 2 + random.uniform(-130, 130), random.uniform(0, WIDTH), random.uniform(0.85, 1.1), random
            )
            Image.fromarray(picture).save(folder / name / f"{index:03}.jpg", quality=90)


def belt_frames(
    names: Sequence[str], light: Callable[[int], float] = lambda _: 1, seed: int = 1
) -> Iterator[BeltFrame]:
    """Each part slides in, pauses under the camera and slides out. `light` gives a frame's brightness."""
    random = np.random.default_rng(seed)
    progress = np.linspace(-1, 1, FRAMES_PER_PART, endpoint=False)
    offsets = (WIDTH / 2 + 130) * (0.25 * progress + 0.75 * progress**7)
    for number, name in enumerate(names):
        part = None if name == EMPTY else _sprite(name, random)
        for step, offset in enumerate(offsets):
            picture = _scene(part, WIDTH / 2 + offset, offset, light(number * FRAMES_PER_PART + step), random)
            # The first frames in view are left out too: a label may take three frames to follow.
            yield BeltFrame(picture, name if abs(offset) < 120 and step >= 6 else None)


def endless_belt(names: Sequence[str]) -> Iterator[np.ndarray]:
    """Each part slides in, turns under the camera for long enough to be taught by hand, and slides out."""
    random = np.random.default_rng(3)
    slide = (WIDTH / 2 + 130) * np.linspace(0, 1, SLIDING + 1)[1:] ** 2
    for name in cycle(names):
        side, angle = int(random.uniform(200, 235)), random.uniform(0, 360)
        for step, offset in enumerate([*-slide[::-1], *[0] * TURNING, *slide]):
            part = _posed(name, angle + 3 * step, side, Image.Resampling.NEAREST)
            yield _scene(part, WIDTH / 2 + offset, offset, 1, random)


def crowded_belt(names: Sequence[str], seed: int = 4) -> Iterator[BeltFrame]:
    """Small parts ride past on two lanes, up to six at once. The belt is empty at the start and at the end."""
    random = np.random.default_rng(seed)
    parts = [_posed(name, random.uniform(0, 360), SMALL_SIDE, Image.Resampling.BILINEAR) for name in names]
    for travel in range(-FPS * SPEED, WIDTH + SMALL_SIDE + len(parts) * SPACING, SPEED):
        scene = Image.fromarray(np.roll(_rubber(), travel, axis=1))
        for number, part in enumerate(parts):
            scene.paste(part, (travel - SMALL_SIDE - number * SPACING, LANES[number % 2] - SMALL_SIDE // 2), part)
        yield BeltFrame(_exposed(scene, 1, random), None)


def write_video(path: Path, frames: Iterator[BeltFrame]) -> list[str | None]:
    """Write the frames, and return the class that each one shows."""
    truth = []
    with closing(VideoWriter(path, FPS)) as writer:
        for index, frame in enumerate(frames):
            writer.write(frame.picture, index / FPS)
            truth.append(frame.truth)
    return truth


def _sprite(name: str, random: np.random.Generator) -> Image.Image:
    side = int(random.uniform(190, 240))
    return _posed(name, random.uniform(0, 360), side, Image.Resampling.BILINEAR)


def _posed(name: str, angle: float, side: int, resampling: Image.Resampling) -> Image.Image:
    sprite = Image.new("RGBA", (CANVAS, CANVAS))
    PARTS[name.removeprefix(DAMAGED)](ImageDraw.Draw(sprite))
    if name.startswith(DAMAGED):
        _damage(ImageDraw.Draw(sprite))
    sprite = sprite.rotate(angle, resampling).resize((side, side))
    shadow = Image.new("RGBA", sprite.size)
    shadow.putalpha(sprite.getchannel("A").point(lambda alpha: alpha // 2).filter(ImageFilter.GaussianBlur(4)))
    return Image.alpha_composite(shadow.rotate(0, translate=(5, 6)), sprite)


@cache
def _rubber() -> np.ndarray:
    rubber = np.random.default_rng(0).normal(0, 3, (HEIGHT, WIDTH, 1)) + np.array([66, 72, 78])
    rubber[:, np.arange(WIDTH) % 60 < 3] -= 14
    rubber[:22] = rubber[-22:] = (150, 156, 164)
    return rubber.astype(np.uint8)


def _scene(part: Image.Image | None, x: float, travel: float, light: float, random: np.random.Generator) -> np.ndarray:
    scene = Image.fromarray(np.roll(_rubber(), round(travel), axis=1))
    if part:
        scene.paste(part, (round(x - part.width / 2), (HEIGHT - part.height) // 2), part)
    return _exposed(scene, light, random)


def _exposed(scene: Image.Image, light: float, random: np.random.Generator) -> np.ndarray:
    sensor_noise = 1.5 * random.standard_normal((HEIGHT, WIDTH, 1), np.float32)
    return (np.asarray(scene) * np.float32(light) + sensor_noise).clip(0, 255).astype(np.uint8)
