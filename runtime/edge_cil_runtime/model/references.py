"""Which photos of an inspected class are its references. Only they have patch features, which bounds the model."""

from collections import Counter
from collections.abc import Container, Mapping

from edge_cil_runtime.model.records import PhotoRecord

MAX_GOOD, MAX_DEFECTIVE = 64, 32
SAMPLE = 24  # this many of the good references are a random sample of all good photos
CORRECTION = MAX_GOOD - SAMPLE  # up to this many photos that are taught together are all references at once


def ranked(photos: Mapping[str, PhotoRecord], defective: bool) -> list[str]:
    """Order the good or the defective photos by priority as references. Every device gets the same order.

    A random sample comes first. Photos that were taught in small batches follow, the newest first, because those
    correct false rejects.
    """
    ids = sorted(id_ for id_, record in photos.items() if record.defective == defective)  # an id is a hash
    batch_sizes = Counter(photos[id_].added for id_ in ids)

    def priority(id_: str) -> tuple[bool, str]:
        added = photos[id_].added
        return (True, added) if batch_sizes[added] <= CORRECTION else (False, "")

    return ids[:SAMPLE] + sorted(ids[SAMPLE:], key=priority, reverse=True)


def references(
    photos: Mapping[str, PhotoRecord], defective: bool, available: Container[str] | None = None
) -> list[str]:
    """Return the references, sorted. With `available`, others stand in for those whose features the model lacks."""
    ids = [id_ for id_ in ranked(photos, defective) if available is None or id_ in available]
    return sorted(ids[: MAX_DEFECTIVE if defective else MAX_GOOD])
