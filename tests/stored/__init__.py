"""A tiny model as a release stored it, and the pictures that it knows. `python -m tests.stored` made it."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

STORED = Path(__file__).parent / "format-1"
TRAINED, TAUGHT, PACKED = ["green", "red"], "blue", "yellow"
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
    """Blotches about one colour, at the network's own size, so that no decoder or resize has a say."""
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


def copy_stored(folder):
    return Path(shutil.copytree(STORED / "model", folder))


def scores(model):
    """All that a loaded model says of the questions, but for time and revision."""
    answers = {name: model.predict(image).to_dict() for name, image in questions().items()}
    kept = ("label", "top", "familiarity", "passes")
    return {name: {field: answer[field] for field in kept} for name, answer in answers.items()}
