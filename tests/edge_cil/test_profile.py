import json
import re
import shutil
import sys
from html.parser import HTMLParser
from time import monotonic

import pytest

import edge_cil
from edge_cil.jetson import Jetson, Reading
from edge_cil.profiling import measure
from edge_cil.profiling import profile as profiling
from edge_cil.profiling.measure import FLAT_OUT, PACED, Measurement, Run, Span
from edge_cil.profiling.page import page
from edge_cil.profiling.settings import ProfileSettings
from edge_cil.profiling.tables import tables
from edge_cil.profiling.trace import trace
from tests.boards import write_board
from tests.conftest import cli
from tests.scenes import scene

STAGES = {
    "preprocess",
    "first pass",
    "scoring",
    "frame",
    "adapter passes, K=1",
    "adapter passes, K=2",
    "refit and pass",
    "4 zones: frame",
    "items: frame",
    "items: finding",
    "items: tracking",
    "output: record",
    "output: saved video",
}


def tags_of(html):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html)
    return tags


def test_the_command_compares_every_backend_in_every_form(exported, video, tmp_path):
    model = shutil.copytree(exported, tmp_path / "<script>café")
    html, events = tmp_path / "report.html", tmp_path / "trace.json"
    result = cli("profile", model, "--source", video, "--seconds", 0.1, "--json", "--html", html, "--trace", events)
    report = json.loads(result.stdout)
    assert {one["backend"].split()[0] for one in report["backends"]} == {"onnxruntime", "openvino", "torch"}
    assert (report["fps"], report["budget_ms"], report["failures"]) == (15, 66.667, {})
    assert report["adaptation"]["stages"]["adaptation step"]["samples"] >= 3
    for backend in report["backends"]:
        assert backend["start_up_s"] > 0 and backend["peak_memory_mb"] > 20
        assert backend["paces"][PACED]["frames_per_second"] <= 15
        for pace in backend["paces"].values():
            assert set(pace["stages"]) >= {"capture", *STAGES}
            assert all(0 < one["p50"] <= one["p95"] <= one["p99"] for one in pace["stages"].values())
    memory = {one["backend"].split()[0]: one["peak_memory_mb"] for one in report["backends"]}
    assert memory["onnxruntime"] < memory["torch"]

    tags = tags_of(html.read_text("utf-8"))
    assert sum(tag == "svg" for tag, _ in tags) == 2 and "&lt;script&gt;café" in html.read_text("utf-8")
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & set(attributes)]

    slices = [event for event in json.loads(events.read_text())["traceEvents"] if event["ph"] == "X"]
    stages = [x for one in report["backends"] for pace in one["paces"].values() for x in pace["stages"].values()]
    assert len(slices) == sum(x["samples"] for x in [*stages, *report["adaptation"]["stages"].values()])
    open_until = {}  # Perfetto drops slices that overlap without nesting
    for one in slices:
        ends = open_until[one["tid"]] = [end for end in open_until.get(one["tid"], []) if end > one["ts"]]
        assert all(one["ts"] + one["dur"] <= end for end in ends)
        ends.append(one["ts"] + one["dur"])


def test_the_table_says_when_nothing_fits(exported):
    options = ("--backend", "onnxruntime", "--seconds", 0.01, "--no-adaptation", "--budget-ms", 0.1)
    text = cli("profile", exported, *options).stdout
    assert re.search(r"onnxruntime fp32 .* nothing: a frame without adapters is [\d.]+ ms over", text)
    assert all(stage in text for stage in STAGES) and "capture" not in text  # drawn frames are not captured


def test_the_detector_and_inspection_are_stages_and_count_against_the_budget(model, photos, monkeypatch):
    monkeypatch.setattr(profiling, "in_new_process", lambda job: job.measure(monotonic()))
    monkeypatch.setattr(measure, "_ticks", lambda *_: [None])  # one sample of each stage is enough
    monkeypatch.setattr(measure, "WARM_UP_FRAMES", 1)
    with edge_cil.load(model) as loaded:
        loaded.teach("gear", photos / "first/gear", inspect=True)
        loaded.teach_boxes([scene(0)])
    settings = ProfileSettings("onnxruntime", budget_ms=1000, zones=1, adaptation=False)
    [backend] = profiling.profile(model, str(photos / "test/gear"), settings, None).report["backends"]
    stages = backend["paces"][PACED]["stages"]
    needed = sum(stages[name]["p99"] for name in ("preprocess", "first pass", "scoring", "inspection", "detector"))
    assert backend["fits"]["spare_ms"] == pytest.approx(1000 - needed, abs=0.01) and "items: detector" in stages


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--html", "nowhere/report.html"], "there is no folder nowhere"),
        (["--backend", "tensorrt"], "is not exported for tensorrt"),
        (["--backend", "onnxruntime", "--source", "missing.mp4"], "missing.mp4: no such file"),
    ],
)
def test_bad_input_is_named(exported, options, cause):
    assert cause in cli("profile", exported, *options, status=1).stderr.splitlines()[-1]


def test_on_a_jetson_it_compares_refit_with_input_and_reads_the_sensors(doubles, jetson_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(profiling, "in_new_process", lambda job: job.measure(monotonic()))  # where the doubles are
    jetson, settings = Jetson.find(write_board(tmp_path / "board", "Orin Nano")), ProfileSettings(seconds=0.01, top_k=1)
    result = profiling.profile(jetson_model, None, settings, jetson)
    report = result.report
    assert [one["backend"] for one in report["backends"]] == ["tensorrt fp16 refit", "tensorrt fp16 input"]
    assert report["machine"]["power_mode"] == "MAXN_SUPER" and report["adaptation"] is None
    pace = report["backends"][0]["paces"][PACED]
    assert pace["sensors"]["joules_per_frame"] == pytest.approx(8 / pace["frames_per_second"], rel=0.01)
    assert "Power, W" in page(result) and any("joules per frame" in table.headings for table in tables(report))
    assert {"watts", "celsius"} <= {
        one["name"] for one in trace(result.measurements)["traceEvents"] if one["ph"] == "C"
    }

    doubles.trt._faults.add("refits ignored")
    report = profiling.profile(jetson_model, None, settings, jetson).report
    assert [one["backend"] for one in report["backends"]] == ["tensorrt fp16 input"]
    assert "differs from the stored outputs" in report["failures"]["tensorrt fp16 refit"]


@pytest.mark.parametrize(
    ("budget", "first_pass", "adapters"), [(12.9, False, 0), (14, True, 0), (24, True, 1), (99, True, 2)]
)
def test_the_figures_follow_from_the_samples(budget, first_pass, adapters):
    milliseconds = {"preprocess": 2, "first pass": 10, "adapter passes, K=1": 10, "adapter passes, K=2": 15}
    spans = [Span(stage, 0, ms / 1000) for stage, ms in milliseconds.items()]
    spans += [Span("scoring", 0, 0.001), *(Span("frame", 0, ms / 1000) for ms in range(101))]
    readings = [(0, Reading(watts, 50, None, None, None, False, events)) for watts, events in ((6, 3), (10, 4))]
    runs = {FLAT_OUT: Run(spans[:1], [], 1, 1), PACED: Run(spans, readings, frames=60, seconds=3)}
    summary = profiling.summarise(Measurement("some", runs, 1), budget)
    paced = summary["paces"][PACED]
    assert paced["stages"]["frame"] == {"samples": 101, "p50": 50, "p95": 95, "p99": 99}
    assert (paced["frames_per_second"], paced["sensors"]["joules_per_frame"]) == (20, 0.4)
    assert paced["sensors"]["throttled"] and summary["paces"][FLAT_OUT]["sensors"] is None
    assert summary["fits"] == {"first_pass": first_pass, "adapter_passes": adapters, "spare_ms": round(budget - 13, 3)}
