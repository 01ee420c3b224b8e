"""Check a model's files, and run the parity check on each backend that is installed."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import numpy as np

from edge_cil.doctor import Finding
from edge_cil_runtime.backends import forms, is_installed, open_encoder, open_graph
from edge_cil_runtime.backends.base import Encoder, Graph
from edge_cil_runtime.backends.parity import CASES, compare_outputs, failed_cases, run_probes
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.exports import Export, damaged_exports, read_exports
from edge_cil_runtime.model.store import Store

NO_CHANGE = 1e-3  # embeddings that differ by less than this fraction of their length count as equal


def check_model(folder: str | os.PathLike[str]) -> Iterator[Finding]:
    store, export_command = Store(folder), f"edge-cil export {shlex.quote(str(folder))}"
    try:
        manifest = store.manifest()
        for digest in manifest.blobs():
            store.get(digest)
        for shard, digest in manifest.log.items():
            store.get_shard(shard, digest)
    except EdgeCilError as error:
        yield Finding("fail", "model", str(error))
        return
    yield Finding("ok", "model", f"revision {manifest.revision}, {len(manifest.classes)} classes; its files are intact")
    network = manifest.network
    norms, exports = store.get(network.backbone.norms)["norms"], read_exports(store, network)
    for target, damage in damaged_exports(store, network).items():
        yield Finding("fail", target, str(damage))
    for export in exports.values():
        if not is_installed(export.target):
            yield Finding("note", export.label, f"not checked, since {export.target} is not installed")
            continue
        for form in forms(export):
            graph = Graph(network, form, store.exports, store.cache)
            finding = _check_encoder(form.label, partial(_open, graph), norms, form)
            if finding.status == "fail" and form.layernorm == "refit":
                remedy = f"if the input form passes, run: {export_command} --target tensorrt --layernorm input"
                finding = Finding("fail", finding.subject, f"{finding.detail}; {remedy}")
            yield finding
    if is_installed("torch"):
        any_export = next(iter(exports.values()), None)  # each one stores torch's outputs
        yield _check_encoder("torch", partial(open_encoder, store, network, norms, "torch"), norms, any_export)
    elif not any(map(is_installed, exports)):
        yield Finding("fail", "model", f"no export of it runs here; where it was trained, run: {export_command}")
    if is_installed("tensorrt") and "tensorrt" not in exports and network.tuning == "adapter":
        yield Finding("note", "model", f"it has no TensorRT export; run: {export_command} --target tensorrt")


def _open(graph: Graph) -> Encoder:
    for suffix in graph.export.files:  # verify the files, since a cached engine would hide a damaged graph
        graph.path(suffix)
    return open_graph(graph)


def _check_encoder(subject: str, opener: Callable[[], Encoder], norms: np.ndarray, export: Export | None) -> Finding:
    try:
        with closing(opener()) as encoder:
            outputs, repeated = run_probes(encoder, norms), run_probes(encoder, norms)
    except (EdgeCilError, ImportError) as error:
        return Finding("fail", subject, str(error))
    if export and encoder.name == "torch":  # its own precision sets the tolerance, whatever the export's is
        export = export.model_copy(update={"precision": encoder.precision, "own_outputs": None})
    failed = failed_cases(outputs, export) if export else []
    faults = [f"it differs from the stored outputs on {case}" for case in failed]
    threshold = NO_CHANGE * np.linalg.norm(outputs[0])
    for change, output in zip((*CASES[1:3], "another picture"), outputs[1:], strict=True):
        if not np.linalg.norm(output - outputs[0]) > threshold:
            faults.append(f"{change} has no effect")
    if not np.linalg.norm(repeated - outputs, axis=1).max() <= threshold:
        faults.append("a change is not undone")
    if faults:
        return Finding("fail", subject, "; ".join(faults))
    passed = "pictures differ; a change of LayerNorm and an adapter switch take effect, and are undone"
    if export is None:
        return Finding("ok", subject, f"{passed} (only an export stores outputs to compare with)")
    errors, tolerance = compare_outputs(outputs, export)
    distance = f"within {errors.max():.2%} of the stored outputs, of {tolerance:.0%} allowed"
    return Finding("ok", subject, f"{distance}; {passed}")
