"""The verdict on a thing that was seen several times. Answers are averaged, but the worst view decides a verdict."""

from collections.abc import Sequence
from dataclasses import replace

from edge_cil_runtime.classify.classifier import Answer
from edge_cil_runtime.found import Box, placed
from edge_cil_runtime.inspecting import reconciled
from edge_cil_runtime.inspection.verdict import Verdict
from edge_cil_runtime.items.item import View


def score_of(view: View) -> float:
    return view.answer.inspection.score if isinstance(view.answer.inspection, Verdict) else 0.0


def with_verdict(pooled: Answer, views: Sequence[View], box: Box) -> Answer:
    """Give a pooled answer the verdict of these views, the worst of which is first, for a thing that is at `box`."""
    if not views:
        return pooled
    if pooled.label and any(one.answer.inspection == "class" and one.answer.label == pooled.label for one in views):
        return replace(pooled, inspection="class")
    # That it passes as another product says nothing of this one.
    for view in views:
        verdict = view.answer.inspection
        if isinstance(verdict, Verdict) and (verdict.is_defect or pooled.label in (None, verdict.product)):
            shift = [(sum(box[axis::2]) - sum(view.box[axis::2])) // 2 for axis in (0, 1)]
            return placed(reconciled(pooled, verdict), shift)
    reasons = (one.answer.inspection for one in views if one.answer.inspection in ("budget", "no_references"))
    return replace(pooled, inspection=next(reasons, "cut_off"))
