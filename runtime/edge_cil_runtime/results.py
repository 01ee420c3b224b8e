"""What users and sinks get for a photo or a frame."""

from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Annotated, Any

import numpy as np
from pydantic import GetPydanticSchema

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.errors import EdgeCilError, pip_command
from edge_cil_runtime.events import Event, TotalsEvent
from edge_cil_runtime.found import Box, FoundObject
from edge_cil_runtime.images import ImageLike, open_image
from edge_cil_runtime.inspection.verdict import Defect, Uninspected, Verdict, VerdictFields, heat_map, verdict_fields
from edge_cil_runtime.limits import MAX_PIXELS, MAX_SIDE
from edge_cil_runtime.sources.frames import Region

ITEM_TOP = 3  # the classes that an item lists

# The HTTP API describes objects as they are written, without their answers.
Objects = Annotated[list[FoundObject], GetPydanticSchema(lambda _, handler: handler(list[dict[str, Any]]))]


@dataclass(frozen=True)
class Candidate:
    label: str
    confidence: float


@dataclass(frozen=True)
class Record:
    """The fields that are written as JSON."""

    source: str
    label: str | None  # None means unknown
    confidence: float  # the probability that the first of `top` is right, given that the thing is known
    top: list[Candidate]
    familiarity: float  # 1 is like the class's own photos, and below 0.5 is unknown
    passes: int  # of the backbone; 0 means that the previous frame's answer was reused
    latency_ms: float
    revision: int
    missed: bool | None = None  # whether it overran the budget, if there is one
    objects: Objects | None = None  # if the model or the stream finds objects
    # A model that inspects has the next four. The first two are None where nothing was inspected.
    defect: bool | None = None
    anomaly_score: float | None = None  # above 1 is a defect
    defects: list[Defect] | None = None  # the worst first
    uninspected: Uninspected | None = None  # why there is no verdict
    # Only a stream's records have the rest.
    timestamp: str | None = None
    camera: str | None = None
    zone: str | None = None  # if the stream has zones
    frame: int | None = None
    time: float | None = None
    age_ms: float | None = None
    drift: float | None = None
    adaptation: str | None = None
    corrected: bool | None = None

    def to_dict(self, stream_fields: bool = True) -> dict[str, Any]:
        """Give the record as plain values, without the fields that do not apply.

        Args:
            stream_fields: False leaves out the fields that only a stream has, such as `frame`.

        Returns:
            What `--json` and `--jsonl` write.

        Example:
            >>> json.dumps(model.predict("apple.jpg").to_dict())
        """
        names = [spec.name for spec in fields(Record)]
        values = {name: getattr(self, name) for name in (names if stream_fields else names[: names.index("timestamp")])}
        values["top"] = [dict(vars(candidate)) for candidate in self.top]
        values["objects"] = self.objects and [one.to_dict() for one in self.objects]
        inspected = self.inspected.to_dict()
        return {
            name: value
            for name, value in (values | inspected).items()
            if value is not None or name in ("label", *inspected)
        }

    @property
    def inspected(self) -> VerdictFields:
        return VerdictFields(self.defect, self.anomaly_score, self.defects, self.uninspected)

    def describe(self) -> str:
        """Give the answer as `edge-cil predict` prints it.

        Returns:
            The label and its confidence, and any verdict, with tabs between them.

        Example:
            >>> print(model.predict("apple.jpg").describe())
        """
        nearest = f"\t(nearest: {self.top[0].label})" if self.top else ""
        named = f"unknown{nearest}" if self.label is None else f"{self.label}\t{self.confidence:.0%}"
        return "\t".join(filter(None, [named, self.inspected.describe()]))


@dataclass(frozen=True, kw_only=True)
class Result(Record):
    """The answer to one photo or frame. It has a record's fields, and can give its picture.

    Example:
        >>> result = model.predict("apple.jpg")
        >>> result.label, result.confidence
        ('apple', 0.98)
    """

    answer: Answer = field(compare=False, repr=False)  # this picture's own, before smoothing
    image: ImageLike | None = field(default=None, compare=False, repr=False)  # as it came, if it is kept
    region: Region | None = field(default=None, compare=False, repr=False)  # the part that the model saw
    captured: float = field(default=0.0, compare=False, repr=False)  # on the clock of `perf_counter`
    line: tuple[float, ...] | None = field(default=None, compare=False, repr=False)  # in fractions of the frame
    totals: TotalsEvent | None = field(default=None, compare=False, repr=False)  # so far, if its zone counts items

    @classmethod
    def of(cls, answer: Answer, source: str, top_k: int, seconds: float, budget: float | None, **rest: Any) -> "Result":
        missed = None if budget is None else seconds > budget
        rest |= vars(verdict_fields(_outcomes(answer, rest.get("objects")), late=bool(missed)))
        return cls(
            source=source,
            latency_ms=round(1000 * seconds, 3),
            revision=answer.revision,
            missed=missed,
            answer=answer,
            **{"passes": answer.passes, **_naming(answer, top_k), **rest},
        )

    def saying(self, answer: Answer) -> "Result":
        """Return this frame's result with another answer's label and scores."""
        return replace(self, **_naming(answer, len(self.top)))

    @property
    def verdicts(self) -> list[Verdict]:
        return [one for one in _outcomes(self.answer, self.objects) if isinstance(one, Verdict)]

    def heat_map(self, size: tuple[int, int] | None = None) -> np.ndarray | None:
        """Give the anomaly score of each pixel. Above 1 is a defect, and what was not inspected is 0.

        Args:
            size: Its width and height. By default they are those of the whole picture.

        Returns:
            A float32 array of shape (height, width), or None if nothing was inspected.

        Example:
            >>> defective_pixels = model.predict("cookie.jpg").heat_map() > 1
        """
        if size is not None and not (
            np.shape(size) == (2,)
            and all(isinstance(one, Integral) and 0 < one <= MAX_SIDE for one in size)
            and size[0] * size[1] <= MAX_PIXELS
        ):
            raise EdgeCilError(f"a heat map's size must be a width and a height in pixels, not {size!r}")
        return heat_map(verdicts, size and (size[0], size[1])) if (verdicts := self.verdicts) else None

    def to_supervision(self) -> Any:
        """Give the objects as a `supervision.Detections`, for that library's annotators, zones and trackers.

        Returns:
            Detections with `class_name` in their data. An unknown object has the last `class_id`, which no class has.

        Example:
            >>> frame = supervision.BoxAnnotator().annotate(frame, result.to_supervision())
        """
        if self.objects is None:
            raise EdgeCilError("this result has no objects; teach the model boxes, or stream with items='many'")
        try:
            from supervision import Detections
        except ImportError as error:
            raise EdgeCilError(f"this needs supervision ({error}); run: {pip_command('supervision')}") from error
        objects, numbers = self.objects, {name: number for number, name in enumerate(self.answer.names)}
        return Detections(
            xyxy=np.array([one.box for one in objects], np.float32).reshape(-1, 4),
            confidence=np.array([one.confidence for one in objects], np.float32),
            class_id=np.array([numbers.get(one.label or "", len(numbers)) for one in objects], int),
            tracker_id=np.array([one.id for one in objects], int) if self.totals else None,
            data={"class_name": np.array([one.label or "unknown" for one in objects], str)},
        )

    def picture(self) -> np.ndarray:
        """Give the whole picture that was answered, upright and uncorrected.

        A photo's file is read again. A stream's other frames are kept only with `pictures=True`.

        Returns:
            An RGB array of shape (height, width, 3).

        Example:
            >>> for result in model.stream("belt.mp4", pictures=True):
            ...     if result.label is None:
            ...         Image.fromarray(result.picture()).save(f"{result.frame}.png")
        """
        if self.image is None:
            remedy = "call model.stream(..., pictures=True)" if self.camera else "use the image that you gave"
            raise EdgeCilError(f"this result's picture was not kept; {remedy}")
        return np.asarray(open_image(self.image))


@dataclass(frozen=True, kw_only=True)
class ItemEvent(Event):
    """One thing that a stream has seen, with an answer that is pooled over its best views.

    Example:
        >>> for item in model.stream("belt.mp4", items="many").items():
        ...     if item.label is None:
        ...         model.teach("key", item.picture)
    """

    id: int  # the same as in the frames' `objects`
    started: float  # seconds into the stream
    ended: float
    label: str | None  # None means unknown
    confidence: float
    top: list[Candidate]
    familiarity: float
    box: Box  # of its best view
    direction: str | None = None  # in which it crossed the line, if there is one
    defect: bool | None = None  # this and the next three are as in a result
    anomaly_score: float | None = None
    defects: list[Defect] | None = None
    uninspected: Uninspected | None = None
    answer: Answer = field(compare=False, repr=False)
    picture: np.ndarray | None = field(default=None, compare=False, repr=False)  # its best view, in RGB

    @classmethod
    def of(cls, answer: Answer, **rest: Any) -> "ItemEvent":
        rest |= vars(verdict_fields([answer.inspection]))
        return cls("item", answer.label or "unknown", answer=answer, **_naming(answer, ITEM_TOP), **rest)

    @property
    def inspected(self) -> VerdictFields:
        return VerdictFields(self.defect, self.anomaly_score, self.defects, self.uninspected)

    def without_picture(self) -> Event:
        return replace(self, picture=None)

    def details(self) -> dict[str, Any]:
        top = [dict(vars(candidate)) for candidate in self.top]
        item = {"label": self.label, "confidence": self.confidence, "top": top, "familiarity": self.familiarity}
        item |= self.inspected.to_dict()
        crossing = {"direction": self.direction} if self.direction else {}
        times = {"started": self.started, "ended": self.ended}
        return {"id": self.id, **times, **crossing, "item": {**item, "box": list(self.box), **crossing}}


def _outcomes(answer: Answer, objects: list[FoundObject] | None) -> list[Verdict | Uninspected | None]:
    """Where objects are found, it is they that are inspected, and not the whole picture."""
    if objects is None or answer.inspection is None:
        return [answer.inspection]
    return [(one.answer and one.answer.inspection) or "cut_off" for one in objects] or ["nothing"]


def _naming(answer: Answer, top_k: int) -> dict[str, Any]:
    best = np.argsort(-answer.probabilities, kind="stable")[:top_k]
    top = [Candidate(answer.names[index], float(answer.probabilities[index])) for index in best]
    confidence = top[0].confidence if top else 0.0
    return {"label": answer.label, "confidence": confidence, "top": top, "familiarity": round(answer.familiarity, 4)}
