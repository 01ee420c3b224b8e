"""Where a photo was cut from: a camera's region, or a box in a larger photo."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from edge_cil_runtime.model.names import name_some
from edge_cil_runtime.sources.frames import Region

MAX_TEXT = 200
DIGITS = 5  # of a fraction of the frame
SAME_VIEW = 0.7  # two regions with a higher IoU than this show nearly the same picture
LEAST_STATES = 2  # a zone with fewer classes of its own may rely on another zone for its other state

Id = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]  # of a photo or a class
Text = Annotated[str, StringConstraints(max_length=MAX_TEXT, pattern=r"^\P{Cc}*$")]
Fraction = Annotated[float, Field(ge=0, le=1)]
Mark = Literal["empty", "inspect"]  # what a class can be marked as


class View(BaseModel):
    """The part of the frame in which a photo was taken."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    region: tuple[Fraction, Fraction, Fraction, Fraction] = (0, 0, 1, 1)  # x, y, width and height
    zone: Text = ""

    @classmethod
    def of(cls, region: Region | None, zone: str = "") -> "View":
        values = astuple(region) if region else (0, 0, 1, 1)
        return cls.model_validate({"region": [min(1, round(one, DIGITS)) for one in values], "zone": zone})

    def resembles(self, other: "View") -> bool:
        (x, y, width, height), (other_x, other_y, other_width, other_height) = self.region, other.region
        across = max(0, min(x + width, other_x + other_width) - max(x, other_x))
        shared = across * max(0, min(y + height, other_y + other_height) - max(y, other_y))
        return shared > SAME_VIEW * (width * height + other_width * other_height - shared)

    @property
    def numbers(self) -> str:
        return ",".join(f"{round(one, 3):g}" for one in self.region)

    def __str__(self) -> str:
        """Give the option that selects it."""
        return f"--zone {self.zone}={self.numbers}" if self.zone else f"--roi {self.numbers}"


class Cutout(BaseModel):
    """The box that a photo fills in a scene, which is a whole photo with several objects."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    scene: Id
    box: tuple[Fraction, Fraction, Fraction, Fraction]  # left, top, right and bottom

    @model_validator(mode="after")
    def _check_area(self) -> "Cutout":
        if self.box[0] >= self.box[2] or self.box[1] >= self.box[3]:
            raise ValueError("a box must have an area")
        return self


Origin = View | Cutout


def foreign_classes(taught: Mapping[str, Collection[Origin | None]], zones: Collection[View], own: View) -> set[str]:
    """Return the classes that belong to a camera's other zones. `taught` holds the origins of each class's photos.

    Zones that share a class, such as two doors, form a group and share all of their classes. A class belongs to a
    group if all of its photos were taken there, and the group has at least LEAST_STATES such classes.
    """
    groups, confined = [{zone} for zone in zones], {}
    for name, origins in taught.items():
        matches = [{zone for zone in zones if isinstance(one, View) and zone.resembles(one)} for one in set(origins)]
        if seen_in := set[View]().union(*matches):
            joined = seen_in.union(*(group for group in groups if group & seen_in))
            groups = [joined, *(group for group in groups if not group & seen_in)]
            if all(matches):
                confined[name] = seen_in
    foreign: set[str] = set()
    for group in groups:
        states = {name for name, seen_in in confined.items() if seen_in <= group}
        if len(states) < LEAST_STATES and own in group:
            return set()
        if len(states) >= LEAST_STATES and own not in group:
            foreign |= states
    return foreign


def mismatch_hint(taught: Mapping[str, Sequence[View]], view: View) -> str | None:
    """Explain unknown answers in a view that no class was taught in. `taught` holds each class's views by its name."""
    elsewhere = {name: views[0] for name, views in taught.items() if views}
    if not elsewhere or any(view.resembles(one) for views in taught.values() for one in views):
        return None
    first = next(iter(elsewhere.values()))
    names = [name for name, one in elsewhere.items() if one.resembles(first)]
    here = "the whole frame" if view == View() else str(view)
    return (
        f"{name_some(names)} {'was' if len(names) == 1 else 'were'} taught with {first}, but the model now sees "
        f"{here}; give the same region, or teach again in this one"
    )
