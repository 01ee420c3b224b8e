"""Fit a detector by ridge regression. It depends on nothing but the photos and boxes, so forgetting is exact."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edge_cil_runtime.detect.boxes import centres, sizes
from edge_cil_runtime.detect.detector import BIAS, Detector, patch_centres, surroundings, with_neighbours
from edge_cil_runtime.detect.grid import blur

COMPONENTS = 320
SAMPLED_PATCHES = 6000  # from which the components are estimated
SPREAD = 0.2  # of the Gaussian bump at an object's centre, as a fraction of its size
OUTLINE_SPREAD = 0.35  # of a bump that covers the whole object
INDICATOR_SPREADS = (OUTLINE_SPREAD, 0.15)  # of the two channels that indicate objects
INDICATOR_GAIN = 2.0  # their standard deviation; that of every other channel is 1
LEAST_SPREAD = 0.6  # in patches
HEAT_RIDGE, REFINEMENT_RIDGE, RIDGE = 0.15, 0.3, 0.05  # penalties; the last is that of the other regressions
BACKGROUND = 0.05  # a patch is background where the bump is lower than this
BACKGROUND_STEP = 3  # only one background patch in this many is used, with as many times the weight
CENTRE_WEIGHT = 6.0
NEAR_CENTRE = 0.25  # boxes are regressed only from patches where the bump is higher than this
SIZE_BALANCE = 0.75  # at 1, a small object would weigh as much as a large one
CLASS_BALANCE = 0.5  # the same for a rare class, when boxes are regressed
JITTERED_BOXES, JITTER = 3000, 0.15  # the refinement learns from displaced boxes; by about this much of their size
LOOKALIKE = 0.3  # the centre of a class's own object has a likeness of about 1, and the background 0
OUTLINE = 0.15  # the height of the covering bump at a little beyond the box

Examples = tuple[np.ndarray, np.ndarray, np.ndarray]  # inputs, targets and weights, with a row for each patch


@dataclass(frozen=True)
class Scene:
    """A photo with its boxes."""

    grids: Callable[[], np.ndarray]  # loads [2, rows, columns, width]: the photo's patch features, and its mirror's
    boxes: np.ndarray  # [boxes, 4] in fractions of the photo
    labels: np.ndarray  # [boxes]


@dataclass(frozen=True)
class _View:
    """One orientation of a scene."""

    grid: np.ndarray  # [rows, columns, channels]
    boxes: np.ndarray  # in patches
    labels: np.ndarray

    def turned(self) -> "_View":
        """Turn it by a quarter. Moving the patches is not the same as turning the photo, but it costs no pass."""
        left, top, right, bottom = self.boxes.T
        boxes = np.column_stack([len(self.grid) - bottom, left, len(self.grid) - top, right])
        return _View(np.rot90(self.grid, -1), boxes, self.labels)

    def bumps(self, spread: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the height of the highest bump at each patch, and the box that it belongs to."""
        offsets = centres(self.boxes) - patch_centres(len(self.grid))[:, None]
        distances = ((offsets / np.maximum(spread * sizes(self.boxes), LEAST_SPREAD)) ** 2).sum(-1)
        heights = np.exp((distances.min(0) - distances) / 2)
        if not len(self.boxes):
            return np.zeros(len(heights), np.float32), np.zeros(len(heights), int)
        return heights.max(1), heights.argmax(1)

    @property
    def inputs(self) -> np.ndarray:
        """The [patches, channels + 1] features, with a constant."""
        return np.pad(self.grid.reshape(-1, self.grid.shape[-1]), ((0, 0), (0, 1)), constant_values=BIAS)


class _Ridge:
    """Adds up the normal equations, so that memory does not grow with the photos."""

    def __init__(self) -> None:
        self._gram = self._moments = np.zeros((), np.float32)
        self._weight = 0.0

    def add(self, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        roots = np.sqrt(weights, dtype=np.float32)[:, None]
        inputs = inputs * roots
        self._gram = self._gram + inputs.T @ inputs
        self._moments = self._moments + inputs.T @ (targets * roots).astype(np.float32)
        self._weight += float(weights.sum())

    def solve(self, penalty: float) -> np.ndarray:
        identity = np.eye(len(self._gram), dtype=np.float32)
        return np.linalg.solve(self._gram + penalty * max(self._weight, 1) * identity, self._moments)


def fit_detector(scenes: Sequence[Scene], classes: np.ndarray) -> Detector:
    """Fit a detector. `classes` holds the id of each label, and every one must have a box."""
    mean, whitening = _components(scenes)
    views = [view for scene in scenes for view in _views(scene, mean, whitening)]
    usable = _usable_patches(views, len(classes))
    indicators = _fit_indicators(views, usable)
    areas = np.concatenate([sizes(view.boxes).prod(1) for view in views]).clip(min=1)
    labels = np.concatenate([view.labels for view in views])
    counts, typical_area = np.bincount(labels), float(np.median(areas))
    rarity = counts**-CLASS_BALANCE
    rarity *= counts.sum() / (rarity @ counts)
    heat, geometry, refinement, random = _Ridge(), _Ridge(), _Ridge(), np.random.default_rng(0)
    for view, mask in zip(views, usable, strict=True):
        upright = _View(np.concatenate([view.grid @ indicators, view.grid], -1), view.boxes, view.labels)
        for one, allowed in ((upright, mask), (upright.turned(), np.rot90(mask, -1))):
            sampled = allowed.ravel() & (random.random(allowed.size) < 1 / BACKGROUND_STEP)
            heat.add(*_heat_examples(one, sampled, len(classes), typical_area))
            geometry.add(*_box_examples(one, rarity, typical_area))
            refinement.add(*_refinement_examples(one, max(1, JITTERED_BOXES // len(labels)), random))
    projection = np.hstack([whitening @ indicators, whitening])
    log_sizes = (np.bincount(labels, np.log(areas) / 2) / counts).astype(np.float32)
    maps = heat.solve(HEAT_RIDGE), geometry.solve(RIDGE), refinement.solve(REFINEMENT_RIDGE)
    return Detector(mean, projection, *maps, log_sizes, classes)


def _heat_examples(view: _View, background: np.ndarray, classes: int, typical_area: float) -> Examples:
    """Return the patches on objects and these background patches, with the height of the bump as the target."""
    heights, owners = view.bumps(SPREAD)
    rows, used = np.flatnonzero(heights > BACKGROUND), background | (heights > BACKGROUND)
    targets, weights = np.zeros((len(heights), 1 + classes)), np.full(len(heights), float(BACKGROUND_STEP))
    targets[rows, 0] = targets[rows, 1 + view.labels[owners[rows]]] = heights[rows]
    weights[rows] = 1 + CENTRE_WEIGHT * heights[rows] * _smallness(view.boxes[owners[rows]], typical_area)
    return with_neighbours(view.grid)[used], targets[used], weights[used]


def _box_examples(view: _View, rarity: np.ndarray, typical_area: float) -> Examples:
    """Return the patches near centres, with the offset to the centre and the log of the size as the target."""
    heights, owners = view.bumps(SPREAD)
    rows = np.flatnonzero(heights > NEAR_CENTRE)
    boxes = view.boxes[owners[rows]]
    extents = sizes(boxes).clip(min=LEAST_SPREAD)
    offsets = (centres(boxes) - patch_centres(len(view.grid))[rows]) / extents
    weights = heights[rows] * _smallness(boxes, typical_area) * rarity[view.labels[owners[rows]]]
    return with_neighbours(view.grid)[rows], np.hstack([offsets, np.log(extents)]), weights


def _refinement_examples(view: _View, copies: int, random: np.random.Generator) -> Examples:
    """Return the surroundings of displaced boxes, with the move of each side back to the true box as the target."""
    true = np.repeat(view.boxes, copies, 0)
    shift, stretch, zoom = random.normal(0, JITTER, (3, len(true), 2))
    middles = centres(true) + 2 / 3 * shift * sizes(true)
    extents = sizes(true).clip(min=LEAST_SPREAD) * np.exp(stretch + zoom[:, :1])
    boxes = np.hstack([middles - extents / 2, middles + extents / 2])
    return surroundings(view.grid, boxes), (true - boxes) / np.tile(extents, 2), np.ones(len(true))


def _smallness(boxes: np.ndarray, typical_area: float) -> np.ndarray:
    """A small object covers few patches, so each of them gets more weight."""
    return (typical_area / sizes(boxes).prod(1).clip(min=1)) ** SIZE_BALANCE


def _components(scenes: Sequence[Scene]) -> tuple[np.ndarray, np.ndarray]:
    """Return the patches' mean, and the [width, components] matrix that whitens them."""
    random, parts = np.random.default_rng(0), []
    for scene in scenes:
        grids = scene.grids()
        patches = grids.reshape(-1, grids.shape[-1])
        parts.append(patches[random.permutation(len(patches))[: SAMPLED_PATCHES // len(scenes) + 1]])
    sample = np.concatenate(parts)
    mean = sample.mean(0)
    sample -= mean
    variances, directions = np.linalg.eigh(sample.T @ sample / np.float32(len(sample)))
    variances, directions = variances[::-1][:COMPONENTS], directions[:, ::-1][:, :COMPONENTS]
    return mean, directions / np.sqrt(variances.clip(min=1e-5 * variances[0] + 1e-12))


def _views(scene: Scene, mean: np.ndarray, whitening: np.ndarray) -> Iterator[_View]:
    mirrored = scene.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0]
    for grid, boxes in zip(scene.grids(), (scene.boxes, mirrored), strict=True):
        yield _View((grid - mean) @ whitening, (boxes * len(grid)).astype(np.float32), scene.labels)


def _usable_patches(views: Sequence[_View], classes: int) -> list[np.ndarray]:
    """Return a [rows, columns] mask for each view, which leaves out what looks like a class that has no box there.

    A photo may show, unmarked, a class that was taught before or after it. That must not count as background.
    """
    masks = [np.ones(view.grid.shape[:2], bool) for view in views]
    for label in range(classes):
        if all(label in view.labels for view in views):
            continue
        ridge = _Ridge()
        for view in views:
            if label in view.labels:
                heights, owners = view.bumps(OUTLINE_SPREAD)
                ridge.add(view.inputs, (heights * (view.labels[owners] == label))[:, None], np.ones(len(heights)))
        template = ridge.solve(RIDGE)
        for view, mask in zip(views, masks, strict=True):
            if label not in view.labels:
                likeness = blur((view.inputs @ template).reshape(*mask.shape, 1), 1)
                mask &= blur((likeness > LOOKALIKE).astype(np.float32), 1)[..., 0] == 0
    marked = (view.bumps(OUTLINE_SPREAD)[0] > OUTLINE for view in views)
    return [mask | inside.reshape(mask.shape) for mask, inside in zip(masks, marked, strict=True)]


def _fit_indicators(views: Sequence[_View], usable: Sequence[np.ndarray]) -> np.ndarray:
    """Return the [components, 2] directions that best indicate an object, which show its outline to each neighbour."""
    ridge = _Ridge()
    for view, mask in zip(views, usable, strict=True):
        targets = np.column_stack([view.bumps(spread)[0] for spread in INDICATOR_SPREADS])
        ridge.add(view.inputs, targets, mask.ravel().astype(float))
    directions = ridge.solve(RIDGE)[:-1]
    return INDICATOR_GAIN * directions / np.linalg.norm(directions, axis=0).clip(min=1e-12)
