"""A profile in the Trace Event format, which Perfetto opens: a process for each backend, a track for each pace."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from edge_cil.profiling.measure import Measurement


def trace(measurements: Sequence[Measurement]) -> dict[str, Any]:
    events = [event for number, one in enumerate(measurements, 1) for event in _events(one, 10 * number)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(measurement: Measurement, pid: int) -> Iterator[dict[str, Any]]:
    origin = min(span.start for run in measurement.runs.values() for span in run.spans)

    def microseconds(time: float) -> int:
        return max(0, round(1e6 * (time - origin)))

    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": measurement.label}}
    for tid, (pace, run) in enumerate(measurement.runs.items(), pid + 1):
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": pace}}
        for span in sorted(run.spans, key=lambda span: span.start):
            start, end = microseconds(span.start), microseconds(span.start + span.seconds)
            yield {"ph": "X", "name": span.stage, "pid": pid, "tid": tid, "ts": start, "dur": end - start}
        for time, reading in run.readings:
            values = {name: float(value) for name, value in asdict(reading).items() if value is not None}
            for name, value in values.items():
                yield {"ph": "C", "name": name, "pid": pid, "ts": microseconds(time), "args": {"value": value}}
