"""Metrics for Prometheus, which are gathered when it asks for them."""

from collections.abc import Iterator

from prometheus_client import ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from edge_cil_runtime.pipeline.zone import ZoneStage
from edge_cil_runtime.serve.monitor import Monitor
from edge_cil_runtime.serve.service import Service, model_name

FAMILIES = {
    "classes": ("gauge", "Classes in the model."),
    "revision": ("gauge", "The model's revision."),
    "uploads": ("counter", "Uploaded images answered."),
    "budget_seconds": ("gauge", "The bound on a frame's latency."),
    "camera_up": ("gauge", "1 while frames are answered."),
    "frames_answered": ("counter", "Frames answered."),
    "frames_reused": ("counter", "Frames that needed no pass."),
    "frames_dropped": ("counter", "Frames skipped for a newer one."),
    "frames_missed": ("counter", "Frames that overran the budget."),
    "latency_seconds": ("histogram", "The latency of frames that were not reused."),
    "drift": ("gauge", "The fraction of recent frames that drifted."),
    "adaptation": ("gauge", "1 for the state that it is in."),
    "frames_unknown": ("counter", "Frames answered as unknown."),
    "answers": ("counter", "Frames answered with each class."),
    "state": ("gauge", "1 for the present label, which is empty for unknown."),
    "items": ("counter", "Items of each class, since the totals were reset."),
    "items_unknown": ("counter", "Unknown items, since the totals were reset."),
    "items_inspected": ("counter", "Items with each verdict, since the totals were reset."),
    "anomaly_score": ("gauge", "The present anomaly score. Above 1 is a defect."),
}
SUFFIXES = {"counter": "_total", "gauge": ""}

Labels = dict[str, str]
Sample = tuple[str, Labels, float]  # the family's name first


class Metrics(Collector):
    """The labels `model`, `camera` and `zone` appear only where there can be several."""

    def __init__(self, service: Service) -> None:
        self._service, self._process = service, ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        families = {name: Metric(f"edge_cil_{name}", meaning, kind) for name, (kind, meaning) in FAMILIES.items()}
        for name, labels, value in self._samples():
            families[name].add_sample(families[name].name + SUFFIXES[families[name].type], labels, value)
        for monitor in self._service.monitors.values():
            for histogram in monitor.latency.collect():
                for one in histogram.samples:
                    families["latency_seconds"].add_sample(one.name, _camera_label(monitor) | one.labels, one.value)
        yield from self._process.collect()
        yield from (family for family in families.values() if family.samples)

    def _samples(self) -> Iterator[Sample]:
        service = self._service
        yield "uploads", {}, service.uploads
        models = {model_name(model): model for model in service.models}
        for name, model in models.items():
            labels = {"model": name} if len(models) > 1 else {}
            yield "classes", labels, len(model.classifier.names)
            yield "revision", labels, model.classifier.manifest.revision
        if not service.monitors and (budget := service.models[0].budget):
            yield "budget_seconds", {}, budget
        for monitor in service.monitors.values():
            pipeline, camera = monitor.pipeline, _camera_label(monitor)
            yield "camera_up", camera, monitor.camera == "live"
            if pipeline.model.budget:
                yield "budget_seconds", camera, pipeline.model.budget
            for name in ("answered", "reused", "dropped", "missed"):
                yield f"frames_{name}", camera, pipeline.counts[name]
            for zone in pipeline.zones:
                yield from _zone_samples(monitor, zone, camera | ({"zone": zone.name} if zone.name else {}))


def _camera_label(monitor: Monitor) -> Labels:
    return {"camera": monitor.pipeline.name} if monitor.pipeline.is_named else {}


def _zone_samples(monitor: Monitor, zone: ZoneStage, place: Labels) -> Iterator[Sample]:
    answers, totals = dict(monitor.labels[zone.name]), monitor.pipeline.totals
    yield "drift", place, zone.adaptation.drift
    yield "adaptation", place | {"state": zone.adaptation.state}, 1
    yield "frames_unknown", place, answers.get(None, 0)
    yield from (("answers", place | {"label": label}, frames) for label, frames in answers.items() if label)
    if zone.name in totals.zones:
        counted = totals.of(zone.name)
        yield from (("items_inspected", place | {"verdict": name}, count) for name, count in counted.verdicts.items())
        for direction, part in (counted.directions or {"": counted.details()}).items():
            way = place | ({"direction": direction} if direction else {})
            yield "items_unknown", way, part["unknown"]
            yield from (("items", way | {"label": label}, count) for label, count in part["counts"].items())
    elif latest := monitor.latest(zone.name):
        yield "state", place | {"label": latest.label or ""}, 1
        if latest.anomaly_score is not None:
            yield "anomaly_score", place, latest.anomaly_score
