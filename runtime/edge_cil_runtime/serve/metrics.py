"""Metrics for Prometheus, which are gathered when it asks for them."""

from collections.abc import Iterator

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_cil_runtime.serve.service import Service

FRAMES = {
    "answered": "Frames answered.",
    "reused": "Frames that repeated the last answer.",
    "dropped": "Frames skipped for a newer one.",
    "missed": "Frames that overran the budget.",
}


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service, self._process = service, ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        model, monitor = self._service.model, self._service.monitor
        yield from self._process.collect()
        yield GaugeMetricFamily("edge_cil_classes", "Classes in the model.", len(model.classifier.names))
        yield GaugeMetricFamily("edge_cil_revision", "The model's revision.", model.classifier.manifest.revision)
        yield CounterMetricFamily("edge_cil_uploads", "Uploaded images answered.", self._service.uploads)
        if model.budget:
            yield GaugeMetricFamily("edge_cil_budget_seconds", "The bound on a frame's latency.", model.budget)
        if monitor is None:
            return
        pipeline = monitor.pipeline
        yield GaugeMetricFamily("edge_cil_camera_up", "1 while frames are answered.", monitor.camera == "live")
        yield GaugeMetricFamily(
            "edge_cil_drift", "The fraction of recent frames that drifted.", pipeline.adaptation.drift
        )
        for name, meaning in FRAMES.items():
            yield CounterMetricFamily(f"edge_cil_frames_{name}", meaning, pipeline.counts[name])
        yield from monitor.latency.collect()
        labels = dict(monitor.labels)
        yield CounterMetricFamily("edge_cil_frames_unknown", "Frames answered as unknown.", labels.get(None, 0))
        answers = CounterMetricFamily("edge_cil_answers", "Frames answered with each class.", labels=["label"])
        for label, frames in labels.items():
            if label is not None:
                answers.add_metric([label], frames)
        yield answers
        adaptation = GaugeMetricFamily("edge_cil_adaptation", "1 for the state that it is in.", labels=["state"])
        adaptation.add_metric([pipeline.adaptation.state], 1)
        yield adaptation
