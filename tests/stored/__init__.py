"""Tiny models in each stored format, and the pictures that they know. `python -m tests.stored` made them."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from edge_cil_runtime.model.photos import photo_id
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach.boxed import BoxedPhoto
from edge_cil_runtime.teach.editor import Editor

STORED = Path(__file__).parent / "format-1"
TRAINED, TAUGHT, PACKED = ["green", "red"], "blue", "yellow"
MISNAMED = "navy"  # from format 2 on, TAUGHT had this name first, and a pink photo
BOXED, INSPECTED = "cyan", "orange"  # in the models format-N-boxes and format-N-inspection
SIZE = 32
BLENDS = range(25, 40, 3)

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 200, 40),
    "blue": (30, 40, 220),
    "yellow": (230, 220, 30),
    "pink": (230, 40, 220),
    "cyan": (30, 220, 220),
    "orange": (240, 130, 20),
}


def picture(colour, number):
    """Blotches around one colour, at the network's own size, so that decoding and resizing change nothing."""
    random = np.random.RandomState([number, *colour.encode()])
    blotches = random.normal(COLOURS[colour], 25, (4, 4, 3)) + random.normal(0, 12, 3)
    return blotches.clip(0, 255).astype(np.uint8).repeat(SIZE // 4, 0).repeat(SIZE // 4, 1)


def pictures(colour, count=5, start=0):
    return [picture(colour, number) for number in range(start, start + count)]


def write_pictures(folder, colour, count=5, start=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(start, start + count):
        Image.fromarray(picture(colour, number)).save(folder / f"{number}.png")
    return folder


def questions():
    """By name: a new picture of each colour, and blends of the task's two classes, some of which need its adapter."""
    red, green = picture("red", 100), picture("green", 100)
    blends = {f"{share}% red": (share / 100 * red + (1 - share / 100) * green).astype(np.uint8) for share in BLENDS}
    return {colour: picture(colour, 100) for colour in COLOURS} | blends


def tray(number):
    """Two cyan squares on grey, with their boxes."""
    random = np.random.RandomState(number)
    pixels, boxes = np.full((96, 96, 3), 128, np.uint8), []
    for left, top in random.randint(2, 14, (2, 2)) + np.array([[0, 0], [48, 48]]):
        pixels[top : top + SIZE, left : left + SIZE] = picture(BOXED, number)
        boxes.append((BOXED, (left, top, left + SIZE, top + SIZE)))
    return BoxedPhoto(pixels, boxes)


def part(number, stained=False):
    pixels = picture(INSPECTED, number)
    if stained:
        pixels[8:16, 16:24] = COLOURS["blue"]
    return pixels


def copy_stored(folder, version=1):
    return Path(shutil.copytree(STORED.with_name(f"format-{version}") / "model", folder))


def copy_migrated(folder, keep_photos=True, empty=False):
    """The format-1 model after its first change. All such copies have the same network."""
    editor = Editor(Store(copy_stored(folder)))
    editor.configure(keep_photos)
    for entry in editor.classes() if empty else ():
        editor.forget(entry["name"])
    editor.purge()
    return Path(folder)


def id_of(pixels):
    return photo_id(Image.fromarray(pixels))


def held(model):
    """The ids of each class's photos, for a loaded model or an editor."""
    return {entry["name"]: set(entry["photos"]) for entry in model.classes(photos=True)}


def counts(model):
    return {entry["name"]: entry["images"] for entry in model.classes()}


def scores(model):
    """All that a loaded model says of the questions, but for time and revision."""
    answers = {name: model.predict(image).to_dict() for name, image in questions().items()}
    kept = ("label", "top", "familiarity", "passes")
    return {name: {field: answer[field] for field in kept} for name, answer in answers.items()}
