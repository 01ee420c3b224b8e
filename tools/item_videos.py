"""Videos with known counts: photos moved over a texture, on a belt or onto a scale."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image

Photo = tuple[str, np.ndarray]  # a label, and an RGB or RGBA array


@dataclass(frozen=True)
class Scene:
    """Lengths are fractions of the frame's height, and speeds are frame widths a second."""

    seed: int = 0
    fps: float = 15
    size: tuple[int, int] = (480, 360)
    count: int = 30
    in_view: int = 6  # the most at a time
    side: float = 0.2  # of a typical thing
    speed: float = 0.3
    heading: float = 0  # degrees clockwise from rightwards
    contrast: float = 1  # of the things against the texture's mean colour
    moving: bool = True  # whether the texture moves with the things
    stops: bool = False  # the belt stands still at the start, and then for 3 s in every 9
    exposure: bool = False  # it jumps about every 3 s, between 0.55 and 1.35
    shadows: bool = False  # each thing casts one, and a large one drifts over the scene
    crowded: bool = False  # things are in view from the first frame
    rails: bool = False  # the belt runs between two fixed borders


@dataclass(frozen=True)
class Thing:
    label: str
    sprite: np.ndarray  # RGBA
    along: float  # pixels ahead of the frame's centre, before the belt has moved
    across: float


def read_textures(folder: Path) -> list[np.ndarray]:
    """Cut the largest object-free strip out of each photo of a COCO folder."""
    notes = json.loads((folder / "_annotations.coco.json").read_text())
    textures = []
    for image in sorted(notes["images"], key=lambda image: image["file_name"]):
        pixels = np.asarray(Image.open(folder / image["file_name"]).convert("RGB"))
        boxes = np.array([one["bbox"] for one in notes["annotations"] if one["image_id"] == image["id"]], int)
        (left, top), (right, bottom) = (boxes[:, :2].min(0) - 8).clip(0), (boxes[:, :2] + boxes[:, 2:]).max(0) + 8
        textures.append(max(pixels[:top], pixels[bottom:], pixels[:, :left], pixels[:, right:], key=np.size))
    return textures


class Belt:
    """Things ride through the frame at random places, never touching."""

    def __init__(self, scene: Scene, photos: Sequence[Photo], texture: np.ndarray) -> None:
        self.scene, self._texture = scene, texture
        random, (width, height) = np.random.default_rng(scene.seed), scene.size
        self.forward = np.array([np.cos(np.radians(scene.heading)), np.sin(np.radians(scene.heading))])
        self.sideways = self.forward[::-1] * (-1, 1)
        self.length = float(np.abs(self.forward) @ scene.size)
        self._breadth = min(np.divide(scene.size, np.abs(self.sideways) + 1e-9)) * (0.75 if scene.rails else 1)
        self.things: list[Thing] = []
        along = self.length / 4 if scene.crowded else -self.length / 2 - scene.side * height - scene.speed * width
        while len(self.things) < scene.count:
            label, photo = photos[int(random.integers(len(photos)))]
            sprite = _sprite(photo, scene.side * height * random.uniform(0.8, 1.2), random.uniform(-20, 20), random)
            mean = texture.mean((0, 1))
            sprite[..., :3] = mean + scene.contrast * (sprite[..., :3] - mean)
            reach = max(0, 0.46 * self._breadth - 0.6 * len(sprite))
            while True:
                along -= random.exponential(0.25 * self.length / scene.in_view)
                thing = Thing(label, sprite, along, random.uniform(-reach, reach))
                if self._has_room(thing):
                    break
            self.things.append(thing)
        self.ride(self.things)

    def ride(self, things: list[Thing]) -> None:
        """Put these things on the belt, and run it until the last has left."""
        scene, (width, height), self.things = self.scene, self.scene.size, things
        times = np.arange(0, 3600, 1 / scene.fps)
        running = np.clip(4 * (3 - np.abs((times - 0.5) % 9 - 4.5)), 0, 1) if scene.stops else np.ones(len(times))
        travel = np.cumsum(running * scene.speed * width / scene.fps)
        self.travel = travel[travel < self.length / 2 - things[-1].along + scene.side * height + scene.speed * width]

    @property
    def line(self) -> tuple[float, ...]:
        """It crosses the belt in the middle of the frame."""
        middle, reach = np.divide(self.scene.size, 2), self.sideways * self._breadth / 2
        return (*(middle - reach).tolist(), *(middle + reach).tolist())

    def centre(self, thing: Thing, frame: int) -> np.ndarray:
        ahead = (thing.along + self.travel[frame]) * self.forward
        return np.divide(self.scene.size, 2) + ahead + thing.across * self.sideways

    def frames(self) -> Iterator[np.ndarray]:
        scene, camera = self.scene, Camera(self.scene)
        x, y = np.meshgrid(*(np.arange(side) - side / 2 for side in scene.size))
        outside = np.abs(x * self.sideways[0] + y * self.sideways[1]) > self._breadth / 2
        border = _tiled(self._texture[::-1, :, ::-1] // 2 + 100, scene.size, np.zeros(2))
        for index, travel in enumerate(self.travel):
            picture = _tiled(self._texture, scene.size, travel * self.forward * scene.moving)
            if scene.rails:
                cv2.copyTo(border, outside.view(np.uint8), picture)
            for thing in self.things:
                if abs(thing.along + travel) < self.length / 2 + len(thing.sprite):
                    _paste(picture, thing.sprite, self.centre(thing, index), scene.shadows)
            yield camera.shoot(picture, index / scene.fps)

    def score(self, sightings: Iterable[tuple[float, Sequence[int]]], with_line: bool) -> dict[str, int]:
        """Compare the time and box of each reported item with the truth."""
        counts: Counter[int | None] = Counter(self.thing_at(time, box) for time, box in sightings)
        # A thing that is past the line in the first frame never crosses it.
        due = [n for n, thing in enumerate(self.things) if not with_line or thing.along + self.travel[0] < 0]
        once, missed = (sum(counts[n] == times for n in due) for times in (1, 0))
        return {"things": len(due), "once": once, "missed": missed, "extra": counts.total() - len(due) + missed}

    def thing_at(self, time: float, box: Sequence[int]) -> int | None:
        middle, frame = np.add(box[:2], box[2:]) / 2, min(round(time * self.scene.fps), len(self.travel) - 1)
        distances = [np.abs(self.centre(one, frame) - middle).max() / len(one.sprite) for one in self.things]
        return int(np.argmin(distances)) if min(distances) < 0.6 else None

    def _has_room(self, thing: Thing) -> bool:
        earlier = self.things[-self.scene.in_view :]
        if len(earlier) == self.scene.in_view and earlier[0].along - thing.along < self.length + len(thing.sprite):
            return False
        return all(
            max(abs(one.along - thing.along), abs(one.across - thing.across))
            > (len(one.sprite) + len(thing.sprite)) / 2 + 0.03 * self.scene.size[1]
            for one in earlier
        )


class Scale:
    """Each photo slides in, with an arm on half of them, rests for 1 to 2 s, and slides out."""

    SLIDE = 0.4  # seconds

    def __init__(self, scene: Scene, photos: Sequence[Photo], texture: np.ndarray) -> None:
        self.scene, self._photos, self._texture = scene, photos, texture
        random = np.random.default_rng(scene.seed)
        stays = 2 * self.SLIDE + random.uniform(1, 2, len(photos))
        ends = np.cumsum(stays + random.uniform(0.5, 1, len(photos)))
        self.visits = list(zip(ends - stays, ends, strict=True))

    def frames(self) -> Iterator[np.ndarray]:
        scene, camera, random = self.scene, Camera(self.scene), np.random.default_rng(self.scene.seed)
        empty, index = _tiled(self._texture, scene.size, np.zeros(2)), 0
        for (start, end), (_, photo) in zip(self.visits, self._photos, strict=True):
            sprite = _sprite(photo, scene.side * scene.size[1] * random.uniform(0.85, 1.1), 0)
            rest = np.multiply(scene.size, random.uniform(0.44, 0.56, 2))
            angle, with_arm = random.uniform(0, 2 * np.pi), random.random() < 0.5
            away = np.array([np.cos(angle), np.sin(angle)]) * scene.size[0]
            while (time := index / scene.fps) < end + (1 if end == self.visits[-1][1] else 0):
                picture, inside = empty.copy(), min(time - start, end - time) / self.SLIDE
                if inside > 0:
                    place = rest + away * max(0, 1 - inside) ** 2
                    _paste(picture, sprite, place, scene.shadows)
                    if with_arm and inside < 1.7:
                        hand = place + away * (0.1 + max(0, inside - 1.2))
                        wrist, elbow = (point.astype(int).tolist() for point in (hand, hand + away))
                        cv2.line(picture, wrist, elbow, (205, 150, 120), scene.size[1] // 5)
                yield camera.shoot(picture, time)
                index += 1


class Camera:
    """Adds the light, a vignette and sensor noise."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._random = scene, np.random.default_rng(scene.seed)
        self._gains = self._random.uniform(0.55, 1.35, 64) if scene.exposure else np.ones(64)
        self._x, self._y = np.meshgrid(np.linspace(-1, 1, 64), np.linspace(-1, 1, 48))
        self._noise = self._random.normal(0, 2, (scene.size[1] + 64, scene.size[0], 3)).astype(np.int8)

    def shoot(self, picture: np.ndarray, time: float) -> np.ndarray:
        light = 1 - 0.1 * (self._x**2 + self._y**2)
        if self._scene.shadows:
            distance = np.hypot(self._x - 2 * np.cos(0.6 * time), 0.6 * (self._y - np.sin(0.37 * time)))
            light *= 1 - 0.4 * np.clip((0.7 - distance) / 0.25, 0, 1)
        levels = cv2.resize((255 * light).astype(np.uint8), self._scene.size)
        lit = cv2.multiply(picture, cv2.merge([levels] * 3), scale=self._gains[int(time / 3.1) % 64] / 255)
        return cv2.add(lit, self._noise[self._random.integers(64) :][: len(lit)], dtype=cv2.CV_8U)


def write_video(path: Path, frames: Iterable[np.ndarray], scene: Scene) -> None:
    with av.open(str(path), "w") as container:
        options = {"crf": "23", "preset": "superfast", "threads": "1"}
        stream = container.add_stream("libx264", Fraction(scene.fps).limit_denominator(100), options=options)
        stream.codec_context.width, stream.codec_context.height = scene.size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def read_video(path: Path) -> Iterator[np.ndarray]:
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24")


def _sprite(photo: np.ndarray, side: float, angle: float, random: np.random.Generator | None = None) -> np.ndarray:
    """Scale and turn a photo. With `random`, half of those with no outline of their own are cut to an ellipse."""
    image = Image.fromarray(photo).convert("RGBA")
    image = image.resize([round(side * length / max(image.size)) for length in image.size], reducing_gap=2)
    if random and photo.shape[2] == 3 and random.random() < 0.5:
        x, y = np.meshgrid(*(np.linspace(-1, 1, length) for length in image.size))
        image.putalpha(Image.fromarray(x**2 + y**2 < 1).convert("L"))
    image = image.rotate(angle, Image.Resampling.BILINEAR, expand=True)
    image = image.crop(image.getbbox())
    square = Image.new("RGBA", (max(image.size),) * 2)
    square.paste(image, ((square.width - image.width) // 2, (square.height - image.height) // 2))
    return np.array(square)


def _tiled(texture: np.ndarray, size: tuple[int, int], shift: np.ndarray) -> np.ndarray:
    x, y = (-shift % (2 * np.array(texture.shape[1::-1]))).round().astype(int)
    height, width = texture.shape[:2]
    padded = cv2.copyMakeBorder(
        texture, 0, max(0, y + size[1] - height), 0, max(0, x + size[0] - width), cv2.BORDER_REFLECT
    )
    return padded[y : y + size[1], x : x + size[0]].copy()


def _paste(picture: np.ndarray, sprite: np.ndarray, centre: np.ndarray, shadow: bool) -> None:
    if shadow:
        dark = cv2.copyMakeBorder(sprite * np.array([0, 0, 0, 1], np.uint8), 8, 8, 8, 8, cv2.BORDER_CONSTANT)
        _paste(picture, cv2.blur(dark, (9, 9)) // 5 * 2, centre + 0.1 * len(sprite), False)
    left, top = (centre - len(sprite) / 2).round().astype(int)
    part = sprite[max(0, -top) : max(0, len(picture) - top), max(0, -left) : max(0, picture.shape[1] - left)]
    if part.size:
        under = picture[max(0, top) :, max(0, left) :][: len(part), : part.shape[1]]
        alpha = part[..., 3] / np.float32(255)
        under[:] = cv2.blendLinear(cv2.cvtColor(part, cv2.COLOR_RGBA2RGB), under, alpha, 1 - alpha)


def random_scene(seed: int, count: int) -> Scene:
    """Draw a belt's conditions. Faster cameras get faster belts."""
    random = np.random.default_rng(seed)
    fps = (2, 15, 5, 30, 10, 2, 15)[seed % 7]
    return Scene(
        seed,
        fps,
        count=count,
        side=random.uniform(0.1, 0.28),
        speed=random.uniform(*{2: (0.12, 0.4), 5: (0.15, 0.6), 10: (0.15, 0.8), 15: (0.2, 1), 30: (0.4, 1.5)}[fps]),
        heading=float(random.choice([0, 180, 90, 270, 0, 180, 15, 200])),
        contrast=float(random.choice([1, 1, 1, 0.6])),
        moving=random.random() < 0.85,
        stops=random.random() < 0.3,
        exposure=random.random() < 0.5,
        shadows=random.random() < 0.5,
        crowded=random.random() < 0.25,
        rails=random.random() < 0.4,
    )
