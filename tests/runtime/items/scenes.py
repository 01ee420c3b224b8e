"""Small drawn scenes, and a classifier that names a crop by its colour, so that counts can be checked exactly."""

import cv2
import numpy as np

from edge_cil_runtime.classify.classifier import Answer

SIZE = WIDTH, HEIGHT = 160, 120
COLOURS = {"red": (200, 40, 40), "blue": (40, 60, 210), "empty": (120, 120, 120)}
FOREIGN = (40, 190, 60)


def by_colour(crops):
    answers = []
    for crop in crops:
        middle = crop[len(crop) // 3 : -len(crop) // 3 or None, crop.shape[1] // 3 : -crop.shape[1] // 3 or None]
        colour = middle.mean((0, 1)) + 1
        known = np.array(list(COLOURS.values()))
        distances = np.abs(known / known.sum(1, keepdims=True) - colour / colour.sum()).sum(1)
        probabilities = np.exp(-20 * distances) / np.exp(-20 * distances).sum()
        answers.append(Answer(list(COLOURS), 1, probabilities, float(distances.min() < 0.2), colour, 1))
    return answers


def texture(seed=0, roughness=25):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(HEIGHT, 4 * WIDTH)), (0, 0), 1)
    return np.dstack([120 + roughness * noise / noise.std()] * 3).clip(0, 255).astype(np.uint8)


def drawn(ground, things=(), travel=0, light=1.0):
    """`things` are x, y, radius and colour. `light` is a number, or an array that broadcasts over the picture."""
    picture = np.roll(ground, round(travel), axis=1)[:, :WIDTH].copy()
    for x, y, radius, colour in things:
        cv2.circle(picture, (round(x), round(y)), radius, COLOURS.get(colour, colour), cv2.FILLED)
    return (picture * np.float32(light)).clip(0, 255).astype(np.uint8)


ROUGH = texture()


def belt(colours, travels, light=lambda index: 1.0, ground=ROUGH, first=-30):
    """Things 35 px apart on two lanes, on a belt that has moved by each of `travels`."""
    for index, travel in enumerate(travels):
        things = [(first + travel - 35 * n, 35 + 50 * (n % 2), 12, colour) for n, colour in enumerate(colours)]
        yield drawn(ground, things, travel, light(index))


def steps(counter, frames, fps, empty=None):
    results = [counter.update(frame, index / fps, by_colour, empty) for index, frame in enumerate(frames)]
    return [*results, counter.finish(by_colour, empty)]


def items(counter, frames, fps, empty=None):
    return [item for step in steps(counter, frames, fps, empty) for item in step.items]


def labels(counter, frames, fps, empty=None):
    return [item.label for item in items(counter, frames, fps, empty)]
