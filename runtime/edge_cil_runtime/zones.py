"""A named part of a camera's frame, as users describe it."""

import math
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import ItemMode, StreamSettings

MAX_ZONES = 32  # of one camera
MAX_NAME_LENGTH = 64

FourNumbers = tuple[float, float, float, float]  # in pixels, or in fractions of the frame if none is above 1


@dataclass(frozen=True)
class Zone:
    """A zone with settings of its own. One that sets none of `dwell`, `items` and `line` takes the stream's.

    Args:
        roi: Its x, y, width and height: in pixels, or in fractions of the frame if none is above 1.
        model: Another model from `edge_cil.load`, to answer this zone.
        dwell, items, line: As for `model.stream`.

    Example:
        >>> zones = {"door": edge_cil.Zone((0, 0, 0.3, 1), dwell=2), "bin": (0.6, 0.5, 0.4, 0.5)}
        >>> for result in model.stream("yard.mp4", zones=zones):
        ...     print(result.zone, result.label)
    """

    roi: FourNumbers | None = None
    model: Any = None
    dwell: float | None = None
    items: ItemMode | None = None
    line: FourNumbers | None = None

    def __post_init__(self) -> None:
        StreamSettings(dwell=self.dwell, items=self.items)  # it checks them
        if self.roi is not None:
            object.__setattr__(self, "roi", _checked_roi(self.roi))
        if self.line is not None:
            object.__setattr__(self, "line", _checked_line(self.line))
            object.__setattr__(self, "items", self.items or "many")
        if self.line and self.items == "one":
            raise EdgeCilError("a line counts objects that are followed, so it needs items to be many, not one")
        if self.items and self.dwell is not None:
            raise EdgeCilError("dwell holds a state and items counts things; give each a zone of its own")


def all_zones(zones: Mapping[str, Zone | FourNumbers] | None, whole: Zone) -> dict[str | None, Zone]:
    """Return a stream's zones with its settings filled in. A stream without zones has one that has no name."""
    if not isinstance(zones, Mapping | None):
        raise EdgeCilError(f"zones must be a dict of names and regions, not {zones!r}")
    if not zones:
        return {None: whole}
    if whole.roi:
        raise EdgeCilError("give either roi or zones, not both; to keep that region, make it a zone")
    if len(zones) > MAX_ZONES:
        raise EdgeCilError(f"a camera may have at most {MAX_ZONES} zones, not {len(zones)}")
    filled: dict[str | None, Zone] = {}
    for name, given in zip(checked_names(zones, "zone"), zones.values(), strict=True):
        try:
            zone = given if isinstance(given, Zone) else Zone(given)
        except EdgeCilError as error:
            raise EdgeCilError(f"zone {name}: {error}") from error
        has_own = zone.items or zone.dwell is not None
        filled[name] = zone if has_own else replace(whole, roi=zone.roi, model=zone.model)
    return filled


def checked_names(names: Iterable[str], kind: str) -> list[str]:
    """Return the names of zones or cameras with their accents composed. Refuse two that differ only in case."""
    checked: dict[str, str] = {}
    for given in names:
        name = unicodedata.normalize("NFC", given).strip() if isinstance(given, str) else ""
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise EdgeCilError(f"a {kind}'s name must be 1 to {MAX_NAME_LENGTH} printable characters, not {given!r}")
        if name.casefold() in checked:
            raise EdgeCilError(f"two {kind}s are named {name!r}; give each a name of its own")
        checked[name.casefold()] = name
    return list(checked.values())


def _checked_roi(roi: Any) -> FourNumbers:
    x, y, width, height = _four_numbers(roi, "roi", "x, y, width, height")
    sticks_out = max(x, y, width, height) <= 1 and max(x + width, y + height) > 1.0001
    if min(x, y) < 0 or min(width, height) <= 0 or sticks_out:
        numbers = f"{x:g},{y:g},{width:g},{height:g}"
        raise EdgeCilError(f"the region of interest must have an area, and lie inside the frame: {numbers} (X,Y,W,H)")
    return x, y, width, height


def _checked_line(line: Any) -> FourNumbers:
    ends = _four_numbers(line, "line", "x1, y1, x2, y2")
    if ends[:2] == ends[2:] or min(ends) < 0:
        raise EdgeCilError(f"a line needs two different ends inside the frame, not {list(ends)}")
    return ends


def _four_numbers(given: Any, name: str, meaning: str) -> FourNumbers:
    values = tuple(given) if isinstance(given, Iterable) else ()
    if len(values) != 4 or not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise EdgeCilError(f"{name} must be four numbers ({meaning}), not {given!r}")
    first, second, third, fourth = map(float, values)
    return first, second, third, fourth
