"""`eval` on good and defective parts: how well the scores rank them, and what the threshold then rejects."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from edge_cil.console import progress
from edge_cil.data.mvtec import Part
from edge_cil.predicting import predict_each
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.results import Result

log = logging.getLogger("edge_cil")

MASK_SIZE = (256, 256)  # at which heat maps are compared with masks
PIXEL_BINS = np.geomspace(0.01, 100, 8192)  # pixels are counted in bins of score, so that memory stays flat


def evaluate_parts(model: Model, parts: Sequence[Part]) -> tuple[dict[str, Any], list[Result]]:
    """Return the report, and the results. With several products, `inspection` is the mean of theirs."""
    results: dict[Part, Result] = {}
    pixels: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, len(PIXEL_BINS) + 1)))  # by product
    unreadable, masked = [], {part.product for part in parts if part.masks}
    with progress("evaluating", len(parts)) as advance:
        for part, result in zip(parts, predict_each(model, [str(one.path) for one in parts]), strict=True):
            try:
                if isinstance(result, EdgeCilError):
                    raise result
                if part.product in masked and (part.masks or part.defect is None):
                    # A photo whose mask cannot be read is left out too.
                    pixels[part.product] += _count_pixels(result, part.mask(MASK_SIZE))
                results[part] = result
            except EdgeCilError as error:
                log.warning("%s", error)
                unreadable.append(str(part.path))
            advance(1)
    if not results:
        raise EdgeCilError("none of the images can be read")
    by_product: dict[str, dict[Part, Result]] = defaultdict(dict)
    for part, result in results.items():
        by_product[part.product][part] = result
    products = {name: _score(own, pixels[name]) for name, own in by_product.items()}
    inspection = {
        name: _mean([one[name] for one in products.values()])
        for name in ("auroc", "good_rejected", "defects_caught", "pixel_auroc")
    }
    inspection |= {name: sum(one[name] for one in products.values()) for name in ("good", "defective", "uninspected")}
    if inspection["uninspected"]:
        log.warning(
            "%d images were not inspected: none of them counts as passed or as caught", inspection["uninspected"]
        )
    report = {"images": len(results), "inspection": inspection, "products": products, "unreadable": unreadable}
    return report, list(results.values())


def auroc(lower: np.ndarray, higher: np.ndarray) -> float | None:
    """Return the chance that a value of `higher` is above one of `lower`. A tie counts half."""
    if not len(lower) or not len(higher):
        return None
    below = sum(np.searchsorted(np.sort(lower), higher, side) for side in ("left", "right"))
    return float(np.mean(below)) / (2 * len(lower))


def _score(results: dict[Part, Result], pixels: np.ndarray) -> dict[str, Any]:
    """What was not inspected counts as a mistake, whether it is good or defective."""
    good = [result for part, result in results.items() if part.defect is None]
    kinds = defaultdict(list)
    for part, result in results.items():
        if part.defect is not None:
            kinds[part.defect].append(result)
    defective = [result for own in kinds.values() for result in own]
    good_scores = np.array([np.inf if one.anomaly_score is None else one.anomaly_score for one in good])
    return {
        "auroc": _percent(auroc(good_scores, np.array([one.anomaly_score or 0 for one in defective]))),
        "good_rejected": _mean([100 * (one.defect is not False) for one in good]),
        "defects_caught": _caught(defective),
        "pixel_auroc": _percent(_pixel_auroc(pixels)),
        "good": len(good),
        "defective": len(defective),
        "uninspected": sum(one.defect is None for one in results.values()),
        "kinds": {kind: {"images": len(own), "caught": _caught(own)} for kind, own in kinds.items()},
    }


def _count_pixels(result: Result, mask: np.ndarray) -> np.ndarray:
    """Return how many sound and defective pixels fall in each bin of score, as [2, bins]."""
    heat = result.heat_map(MASK_SIZE)
    bins = np.searchsorted(PIXEL_BINS, np.zeros(mask.shape) if heat is None else heat)
    return np.stack([np.bincount(bins[chosen], minlength=len(PIXEL_BINS) + 1) for chosen in (~mask, mask)])


def _pixel_auroc(counts: np.ndarray) -> float | None:
    """Rank the pixels of the good photos, and of the defective ones that have a mask."""
    sound, defective = counts
    return (
        float(defective @ (sound.cumsum() - sound / 2) / (sound.sum() * defective.sum()))
        if counts.sum(1).all()
        else None
    )


def _caught(defective: Sequence[Result]) -> float | None:
    return _mean([100 * bool(one.defect) for one in defective])


def _mean(values: Sequence[float | None]) -> float | None:
    known = [one for one in values if one is not None]
    return round(sum(known) / len(known), 2) if known else None


def _percent(fraction: float | None) -> float | None:
    return None if fraction is None else round(100 * fraction, 2)
