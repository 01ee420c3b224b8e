import copy
import math
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import edge_cil
from edge_cil import EdgeCilError
from edge_cil.doctor.model import check_model
from edge_cil_export.exporter import Exporter
from edge_cil_export.quantisation import float_products
from edge_cil_export.targets import TARGETS
from edge_cil_runtime.backends import named_exports
from edge_cil_runtime.backends.cpu import CpuEncoder
from edge_cil_runtime.model.scratch import scratch_folder
from edge_cil_runtime.model.store import Store
from tests.runtime.backends.encoding import opened, read_network

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")


def contents(folder):
    return {path.name: path.read_bytes() for path in (folder / "exports").iterdir()}


def graphs(folder):
    return {name for name in contents(folder) if not name.endswith(".json")}


def spoil(monkeypatch, target, precisions):
    """Make the target export a network with a wrong bias, at these precisions."""
    build = TARGETS[target].build

    def wrong(source, precision):
        traced = copy.deepcopy(source.traced)
        [bias] = (weight for weight in traced.graph.initializer if weight.name.endswith("blocks.0.reduce.bias"))
        values = onnx.numpy_helper.to_array(bias).copy()
        values[::2] += 3 * (precision in precisions)
        bias.CopyFrom(onnx.numpy_helper.from_array(values, bias.name))
        return build(replace(source, traced=traced), precision)

    monkeypatch.setitem(TARGETS, target, replace(TARGETS[target], build=wrong))


def change_network(folder, **changes):
    store = Store(folder)
    with store.locked():
        manifest = store.manifest()
        if "weights" in changes:
            backbone = manifest.network.backbone.model_copy(update={"weights": store.put(changes["weights"])})
            changes = {"backbone": backbone}
        store.commit(manifest.model_copy(update={"network": manifest.network.model_copy(update=changes)}), "test")


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_int8_keeps_torchs_answers(model, photos, target):
    [export] = edge_cil.export(model, target=target, precision="int8")
    assert export.precision == "int8" and export.probe_error > 0 and export.pass_ms > 0
    with edge_cil.load(model, backend=target) as ours, edge_cil.load(model, backend="torch") as reference:
        paths = sorted((photos / "first").glob("*/*"))
        assert np.mean([ours.predict(one).top[0].label == reference.predict(one).top[0].label for one in paths]) > 0.9


@pytest.mark.parametrize(("fast", "slow"), [("onnxruntime", "openvino"), ("openvino", "onnxruntime")])
def test_a_busy_spell_does_not_make_the_slower_engine_the_default(model, monkeypatch, fast, slow):
    """On a simulated clock, the machine is busy while the fast engine is exported, and for the first timed passes."""
    encode, check, clock = CpuEncoder.encode, Exporter.check, SimpleNamespace(now=0.0, busy_passes=math.inf)

    def timed(encoder, *call):
        clock.busy_passes -= 1
        clock.now += (0.01 if encoder.name == fast else 0.02) * (50 if clock.busy_passes >= 0 else 1)
        return encode(encoder, *call)

    def busy_a_little_longer(*call):
        checked, clock.busy_passes = check(*call), 15
        return checked

    monkeypatch.setattr(CpuEncoder, "encode", timed)
    monkeypatch.setattr(Exporter, "check", busy_a_little_longer)
    for module in ("edge_cil_runtime.inference", "edge_cil_export.timing"):
        monkeypatch.setattr(f"{module}.perf_counter", lambda: clock.now)
    [export] = edge_cil.export(model, target=fast, precision="fp32")
    assert export.pass_ms == pytest.approx(10)
    ranking = named_exports(*read_network(model)[:2], "auto")
    assert [(one.target, round(one.pass_ms)) for one in ranking] == [(fast, 10), (slow, 20)]


def test_int8_is_chosen_by_structure_and_onnxruntime_fuses_the_graph(model, tmp_path):
    graph = onnx.load(next(model.glob("exports/*.onnx"))).graph
    for node in graph.node:
        node.name = ""
    # Each block has two adapter products, and the last has six on its class token.
    assert len(float_products(graph)) == 2 * 2 + 6
    [export] = edge_cil.export(model, target="onnxruntime", precision="int8")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(export.path(model / "exports", ".onnx"), options)
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node)
    # In int8: the first block's six linear layers, and the last block's keys and values.
    assert counts["DynamicQuantizeMatMul"] + counts["MatMulIntegerToFloat"] == 6 + 2
    assert (counts["Gelu"] + counts["BiasGelu"], counts["LayerNormalization"]) == (2, 8)


def test_auto_steps_up_from_a_precision_that_fails_its_check(model, monkeypatch, caplog):
    spoil(monkeypatch, "onnxruntime", {"int8"})
    assert [one.precision for one in edge_cil.export(model, target="onnxruntime")] == ["fp32"]
    assert "onnxruntime int8 failed its check" in caplog.text


def test_a_network_that_overflows_fp16_is_exported_in_fp32(model):
    store = Store(model)
    weights = store.get(store.manifest().network.backbone.weights)
    for name in ("blocks.0.reduce.bias", "blocks.0.project.bias"):  # each fits fp16, and their sum does not
        weights[name] = np.where(np.arange(len(weights[name])) == 5, np.float32(40000), weights[name])
    change_network(model, weights=weights)
    with pytest.raises(EdgeCilError, match="failed its check"):
        edge_cil.export(model, target="tensorrt", precision="fp16")
    [export] = edge_cil.export(model, target="tensorrt")
    assert export.precision == "fp32"
    assert onnx.load(export.path(store.exports, ".onnx")).graph.input[1].type.tensor_type.elem_type == 1


def test_a_failed_export_never_replaces_a_good_one(model, monkeypatch, tmp_path):
    before = contents(model)
    spoil(monkeypatch, "onnxruntime", {"int8", "fp32"})
    with pytest.raises(EdgeCilError, match=r"failed its check .* was not kept"):
        edge_cil.export(model, target="onnxruntime")
    with pytest.raises(EdgeCilError, match="failed its check"):
        edge_cil.export(model, out=tmp_path / "copy", target="onnxruntime", precision="fp32")
    assert contents(model) == before and not (tmp_path / "copy").exists()


def test_a_new_task_leaves_every_graph_as_it_was(model, portable, photos):
    shutil.copytree(portable / "exports", model / "exports", dirs_exist_ok=True)
    before = contents(model)
    edge_cil.train(model, photos / "extra", epochs=1)
    assert len(Store(model).manifest().tasks) == 3 and contents(model) == before
    names = graphs(model)  # which are their checksums
    edge_cil.export(model, target="onnxruntime", precision="fp32")
    edge_cil.export(model, target="tensorrt")
    assert graphs(model) == names


def test_out_twice_gives_one_complete_copy_and_leaves_the_model(trained, photos, tmp_path):
    source, out = shutil.copytree(trained, tmp_path / "source"), tmp_path / "for the device"
    (source / "regions.json").write_text(regions := '{"csi:0": {"x": 0, "y": 0, "width": 0.5, "height": 1}}')
    edge_cil.export(source, out=out, target="onnxruntime", precision="int8")
    with edge_cil.load(source) as loaded:
        loaded.teach("key", photos / "extra" / "key")
    edge_cil.export(source, out=out, target="onnxruntime", precision="fp32")
    assert not (source / "exports").exists() and len(graphs(out)) == 1
    shutil.rmtree(source)
    with edge_cil.load(out) as loaded:
        assert loaded.snapshot.encoder.precision == "fp32" and "key" in loaded.classifier.names
    assert (out / "regions.json").read_text() == regions
    assert str(photos) not in (out / "model.json").read_text()


def test_out_keeps_away_from_other_files(trained, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(EdgeCilError, match="is not a model"):
        edge_cil.export(trained, out=tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize(
    ("target", "pattern", "damage"),
    [
        ("onnxruntime", "*.onnx", lambda content: content[:-9]),
        ("openvino", "*.bin", lambda content: content[:-9]),
        ("onnxruntime", "onnxruntime.json", lambda content: content[:-9]),
        ("openvino", "openvino.json", lambda content: b"\xff" * len(content)),
        ("openvino", "openvino.json", lambda content: content.replace(b"[[", b"[[0,", 1)),
        ("openvino", "openvino.json", lambda content: content.replace(b".bin", b".bim")),
    ],
)
def test_a_damaged_file_blocks_only_its_own_backend_until_an_export_repairs_it(model, target, pattern, damage):
    [path] = (model / "exports").glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    [other] = {"onnxruntime", "openvino"} - {target}
    for backend in ("auto", other):
        with opened(model, backend) as encoder:
            assert encoder.name == other
    with pytest.raises(EdgeCilError) as error, opened(model, target):
        pass
    assert str(error.value).startswith(f"{path} is damaged")
    assert str(error.value).endswith(f"run: edge-cil export {model} --target {target}")
    assert [finding.detail for finding in check_model(model) if finding.status == "fail"] == [str(error.value)]
    edge_cil.export(model, target=target, precision="fp32")
    with opened(model, target) as encoder:
        assert encoder.name == target


@pytest.mark.parametrize("then", ["export", "teach"])
def test_the_next_change_removes_what_a_killed_export_left_but_spares_a_running_one(model, photos, then):
    killed_while_publishing = """
import os, signal, sys
from edge_cil_runtime.model.files import write_by_digest
from edge_cil_runtime.model.scratch import scratch_folder
from edge_cil_runtime.model.store import Store
store = Store(sys.argv[1])
with scratch_folder(store.folder) as folder:
    write_by_digest(folder, ".onnx", b"a graph")
    os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    write_by_digest(store.exports, ".onnx", b"a graph")
"""

    def hidden():
        return {path for path in model.rglob(".*") if path.name != ".lock"}

    with scratch_folder(model):
        running = hidden()
        assert subprocess.run([sys.executable, "-c", killed_while_publishing, model]).returncode == -signal.SIGKILL
        assert len(hidden() - running) == 3
        if then == "export":
            edge_cil.export(model, target="onnxruntime", precision="fp32")
        else:
            with edge_cil.load(model) as loaded:
                loaded.teach("key", photos / "extra" / "key")
        assert hidden() == running
    assert not hidden()


def test_without_images_it_stays_in_float(jetson_model):
    with pytest.raises(EdgeCilError, match="give --data"):
        edge_cil.export(jetson_model, target="onnxruntime", precision="int8")
    assert [one.precision for one in edge_cil.export(jetson_model, target="onnxruntime")] == ["fp32"]


def test_what_cannot_be_exported_is_refused(model):
    with pytest.raises(EdgeCilError, match="int8 is not offered on tensorrt"):
        edge_cil.export(model, target="tensorrt", precision="int8")
    for tuning in ("vpt", "ssf"):
        change_network(model, tuning=tuning)
        with pytest.raises(EdgeCilError, match=f"tuned by {tuning}, which runs on torch only"):
            edge_cil.export(model)


def test_a_workstation_with_tensorrt_checks_and_keeps_the_real_engine(doubles, model):
    [export] = edge_cil.export(model, target="tensorrt")
    with edge_cil.load(model) as loaded:
        assert loaded.snapshot.encoder.name == "tensorrt" and export.pass_ms > 0 and len(doubles.trt._builds) == 1


def test_a_workstation_with_tensorrt_and_no_gpu_still_writes_the_graph(doubles, model, caplog):
    doubles.cuda._machine["gpus"] = 0
    [export] = edge_cil.export(model, target="tensorrt")
    assert export.pass_ms == 0 and "finds no GPU" in caplog.text


def test_exporting_sends_nothing_and_leaves_no_id_behind(model, tmp_path):
    watched = """
import sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        print("network:", event, arguments)
        raise OSError("no network")
sys.addaudithook(watch)
import edge_cil
print([one.precision for one in edge_cil.export(sys.argv[1], precision="int8")])
print([name for name, module in sys.modules.items() if module and name.startswith("openvino_telemetry")])
"""
    home = tmp_path / "home"
    home.mkdir()
    # These libraries keep quiet where they think that they are in CI.
    kept = {name: value for name, value in os.environ.items() if name not in ("CI", "NNCF_CI", "ORT_DISABLE_TELEMETRY")}
    command, environment = [sys.executable, "-W", "always", "-c", watched, model], {**kept, "HOME": str(home)}
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert result.stdout.splitlines() == ["['int8', 'int8']", "[]"], result.stderr
    assert "Warning" not in result.stderr
    assert not [path for path in home.rglob("*") if path.is_file()]
