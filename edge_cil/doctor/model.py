"""Proving a model on each backend that is here."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import numpy as np

from edge_cil.doctor import Finding
from edge_cil_runtime.backends import forms, is_installed, open_encoder, open_graph
from edge_cil_runtime.backends.base import Encoder, Graph
from edge_cil_runtime.backends.proof import CASES, allowed_error, failed_cases, probe_errors, run_probes
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.exports import Export, read_exports
from edge_cil_runtime.model.store import Store

SAME = 1e-3  # of an embedding's length


def check_model(folder: str | os.PathLike[str]) -> Iterator[Finding]:
    store = Store(folder)
    try:
        manifest = store.manifest()
        for digest in manifest.blobs():
            store.get(digest)
        exports = read_exports(store, manifest.network)
    except EdgeCilError as error:
        yield Finding("fail", "model", str(error))
        return
    yield Finding("ok", "model", f"revision {manifest.revision}, {len(manifest.classes)} classes; its files are whole")
    network, norms = manifest.network, Classifier(manifest, store.get).norms
    for export in exports.values():
        if not is_installed(export.target):
            yield Finding("note", export.label, f"not proved, since {export.target} is not installed")
            continue
        for form in forms(export):
            finding = _prove(form.label, partial(_open, Graph(network, form, store.exports, store.cache)), norms, form)
            if finding.status == "fail" and form.layernorm == "refit":
                cure = f"if the input form passes, run: edge-cil export {folder} --target tensorrt --layernorm input"
                finding = Finding("fail", finding.subject, f"{finding.detail}; {cure}")
            yield finding
    if is_installed("torch"):
        # Any export holds torch's outputs, but an int8 one also widens the tolerance.
        stored = next((one.model_copy(update={"probe_error": 0.0}) for one in exports.values()), None)
        yield _prove("torch", partial(open_encoder, store, network, norms, "torch"), norms, stored)
    elif not any(map(is_installed, exports)):
        yield Finding("fail", "model", "no export of it runs here; where it was trained, run: edge-cil export")
    if is_installed("tensorrt") and "tensorrt" not in exports and network.tuning == "adapter":
        yield Finding("note", "model", f"TensorRT goes unused; run: edge-cil export {folder} --target tensorrt")


def _open(graph: Graph) -> Encoder:
    for suffix in graph.export.files:  # a cached engine would hide a damaged graph
        graph.path(suffix)
    return open_graph(graph)


def _prove(subject: str, open_it: Callable[[], Encoder], norms: np.ndarray, export: Export | None) -> Finding:
    try:
        with closing(open_it()) as backend:
            outputs, again = run_probes(backend, norms), run_probes(backend, norms)
    except (EdgeCilError, ImportError) as error:
        return Finding("fail", subject, str(error))
    faults = [f"it differs from torch on {case}" for case in failed_cases(outputs, export)] if export else []
    least = SAME * np.linalg.norm(outputs[0])
    for change, output in zip((*CASES[1:3], "another picture"), outputs[1:], strict=True):
        if not np.linalg.norm(output - outputs[0]) > least:
            faults.append(f"{change} has no effect")
    if not np.linalg.norm(again - outputs, axis=1).max() <= least:
        faults.append("a change is not undone")
    if faults:
        return Finding("fail", subject, "; ".join(faults))
    held = "pictures differ; a change of LayerNorm and an adapter switch take effect, and are undone"
    if export is None:
        return Finding("ok", subject, f"{held} (only an export stores outputs to compare with)")
    error_found, allowed = probe_errors(outputs, export).max(), allowed_error(export)
    return Finding("ok", subject, f"within {error_found:.2%} of the stored outputs, of {allowed:.0%} allowed; {held}")
