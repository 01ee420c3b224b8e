"""Photos of several coloured shapes on a mottled table, with their boxes."""

import numpy as np
from PIL import Image, ImageDraw

from edge_cil_runtime.teach.boxed import BoxedPhoto

SIZE = (400, 300)
COLOURS = {"ball": "#d23c32", "block": "#2f62c8", "cone": "#38b04a"}


def scene(seed, names=tuple(COLOURS), marked=None):
    """Each name appears twice, in a random cell of a grid. Only the `marked` classes get boxes; by default all."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(130, 190, (30, 40), np.uint8)).resize(SIZE).convert("RGB")
    draw, boxes = ImageDraw.Draw(image), []
    for name, cell in zip(2 * list(names), random.permutation(12).tolist(), strict=False):
        x, y, side = cell % 4 * 100 + 50, cell // 4 * 100 + 50, int(random.integers(26, 36))
        x, y = x + int(random.integers(-12, 13)), y + int(random.integers(-12, 13))
        box = (x - side, y - side, x + side, y + side)
        if name == "cone":
            draw.polygon([(x, y - side), (x + side, y + side), (x - side, y + side)], COLOURS[name])
        else:
            (draw.ellipse if name == "ball" else draw.rectangle)(box, COLOURS[name])
        if name in (marked or names):
            boxes.append((name, box))
    return BoxedPhoto(image, boxes)
