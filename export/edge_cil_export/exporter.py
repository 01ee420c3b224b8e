"""Build a target's graph, check it against torch, and only then let it replace the old one."""

import functools
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

import numpy as np

from edge_cil_export.check import IMAGES_PER_ADAPTER, Outputs, collect, compare
from edge_cil_export.graph import trace_once
from edge_cil_export.quantisation import Feed
from edge_cil_export.simulation import SimulatedEncoder
from edge_cil_export.targets import TARGETS, BuildInputs
from edge_cil_export.timing import best_pass_ms
from edge_cil_runtime.backends import cpu_name, is_installed, open_proven
from edge_cil_runtime.backends.base import Encoder, EngineFailed, Graph, Unavailable
from edge_cil_runtime.backends.bias import Bias
from edge_cil_runtime.backends.parity import TOLERANCE, check_parity, relative_errors, run_probes
from edge_cil_runtime.backends.torch import TorchEncoder
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.exports import (
    BIAS,
    DamagedExport,
    Export,
    LayerNorm,
    Precision,
    publish_export,
    read_exports,
)
from edge_cil_runtime.model.files import write_by_digest
from edge_cil_runtime.model.names import name_key
from edge_cil_runtime.model.scratch import scratch_folder
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network import create_backbone
from edge_cil_runtime.probes import probe_pictures
from edge_cil_runtime.teach.draft import load_classifier

log = logging.getLogger("edge_cil")

MAX_INT8_ERROR = 0.45  # on the test inputs, which are drawings, unlike the photos that int8 was calibrated on
JITTER = 1e-3  # a relative change that float hardly notices, but that makes int8 round differently
NOISE_MARGIN = 2  # an int8 engine may differ from its stored outputs by this many times its rounding noise

Sample = tuple[str, np.ndarray]  # a class name, and an image's pixels


class Exporter:
    """Exports one model. Half of the samples calibrate int8, and each graph is checked on the other half."""

    def __init__(self, store: Store, samples: Sequence[Sample], typical: Sequence[Sample] = ()) -> None:
        """An int8 graph's bias is measured on `typical`, which should cover every class, or else on the samples."""
        self.store, self.samples = store, samples
        self._typical = typical or samples
        self._held_out = samples[1::2] or samples
        self.classifier = load_classifier(store)
        self.network = self.classifier.manifest.network
        self._torch = TorchEncoder(create_backbone(self.network, store.get(self.network.backbone.weights)))

    def export(self, target: str, precision: str, layernorm: LayerNorm, destination: Store) -> Export:
        """Export for one target. The precision "auto" is the lowest one that passes its check and gains speed."""
        with ExitStack() as folders:

            @functools.cache
            def build(attempt: Precision) -> Graph:
                log.info("exporting for %s in %s", target, attempt)
                folder = folders.enter_context(scratch_folder(destination.folder))
                # A TensorRT engine takes minutes to build, so the one that was checked is kept.
                cache = destination.cache if target == "tensorrt" else folder / "cache"
                return Graph(self.network, self._build(target, attempt, layernorm, folder), folder, cache)

            precisions = self._precisions_to_try(target, precision)
            for current, following in zip_longest(precisions, precisions[1:]):
                try:
                    graph = build(current)
                    # int8 is known to gain with our own ViT. Some of timm's models are slower in it.
                    may_be_slower = current == "int8" and following and self.network.backbone.timm
                    if may_be_slower and not self._is_faster(graph, build(following)):
                        log.info("%s is no faster in int8 on this machine, so it is exported in %s", target, following)
                        continue
                    export = self.check(graph)
                except EngineFailed as error:
                    failure = str(error)
                    log.warning("%s %s failed its check: %s", target, current, failure)
                    continue
                publish_export(destination, export, graph.folder)
                return export
        raise EdgeCilError(f"the {target} export failed its check ({failure}), and was not kept")

    def _is_faster(self, graph: Graph, rival: Graph) -> bool:
        ours, theirs = best_pass_ms([graph, rival], [self.classifier.norms] * 2)
        return ours < theirs

    def rank_cpu_exports(self, store: Store) -> dict[str, Export]:
        """Time the CPU exports side by side, and store the times, by which `--backend auto` chooses among them.

        Each one's check timed it at another moment, when the machine may have been busier. Return the new records.
        """
        exports = read_exports(store, self.network)
        rivals = [one for target, one in exports.items() if target != "tensorrt" and is_installed(target)]
        if len(rivals) < 2:
            return {}
        try:
            with scratch_folder(store.folder) as cache:
                graphs = [Graph(self.network, one, store.exports, cache) for one in rivals]
                times = best_pass_ms(graphs, [self.classifier.norms] * len(graphs))
        except (DamagedExport, EngineFailed) as failure:
            log.warning("%s", failure)
            return {}
        for one, pass_ms in zip(rivals, times, strict=True):
            exports[one.target] = one.model_copy(update={"pass_ms": pass_ms, "cpu": cpu_name()})
            publish_export(store, exports[one.target], store.exports)
        return exports

    def check(self, graph: Graph) -> Export:
        """Return the graph's record with its measurements filled in, or raise `EngineFailed`."""
        export = graph.export
        with closing(self._open(graph)) as encoder:
            if encoder.precision != export.precision:
                raise EngineFailed(f"its engine works only in {encoder.precision}")
            measured = self._measure_parity(encoder, export)
            if export.precision == "int8" and self.samples:
                # The check measures corrected embeddings, as users get them, with a bias that has not seen its images.
                encoder.bias, bias = self._fit_biases(encoder, self.samples[::2], self._typical)
                measured["bias"] = write_by_digest(graph.folder, BIAS, bias.to_bytes()).stem
            try:
                found = self._collect(encoder)
            except EdgeCilError as overflow:
                raise EngineFailed(str(overflow)) from overflow
        agreement = compare(self._expected, found)
        if not agreement.passed:
            raise EngineFailed(str(agreement))
        log.info("%s: %s", export.label, agreement)
        pass_ms = 0.0 if isinstance(encoder, SimulatedEncoder) else found.pass_ms
        return export.model_copy(update={**measured, "pass_ms": pass_ms})

    def _measure_parity(self, encoder: Encoder, export: Export) -> dict[str, object]:
        """Return the record's fields that the parity check reads at each load.

        The smallest difference between two CPUs or library versions changes how int8 rounds all later values.
        Jittered LayerNorm values have the same effect, so they show how far a correct engine can be from this one.
        """
        norms = self.classifier.norms
        outputs = check_parity(encoder, norms, export)
        measured: dict[str, object] = {"probe_error": float(relative_errors(outputs, export.references).max())}
        if export.precision == "int8":
            jittered = norms * np.random.RandomState(0).normal(1, JITTER, norms.shape).astype(np.float32)
            noise = float(relative_errors(run_probes(encoder, jittered), outputs).max())
            measured["own_outputs"] = outputs.tolist()
            measured["own_tolerance"] = min(max(NOISE_MARGIN * noise, TOLERANCE), MAX_INT8_ERROR)
        return measured

    def _open(self, graph: Graph) -> Encoder:
        try:
            return open_proven(graph, self.classifier.norms, retry=True)
        except Unavailable as reason:
            if is_installed(graph.export.target):
                log.warning("%s", reason)
            log.info("checking the graph with ONNX Runtime; the device builds the engine, and checks it again")
            return SimulatedEncoder(graph)

    def _precisions_to_try(self, target: str, precision: str) -> list[Precision]:
        offered = TARGETS[target].precisions
        if precision not in ("auto", *offered):
            raise EdgeCilError(f"{target} has no {precision} export; choose from {', '.join(offered)}")
        if not self.samples and "int8" in offered:
            reason = "int8 must be checked on real images, and none were found; give --data with a folder of them"
            if precision == "int8":
                raise EdgeCilError(reason)
            if precision == "auto":
                log.warning("%s stays in float: %s", target, reason)
        return [one for one in offered if precision in ("auto", one) and (self.samples or one != "int8")]

    def _build(self, target: str, precision: Precision, layernorm: LayerNorm, folder: Path) -> Export:
        try:
            traced = trace_once(self._torch.backbone)
            source = BuildInputs(traced, self.network, self.classifier.norms, self._calibration(), folder)
            files = TARGETS[target].build(source, precision)
        except (EdgeCilError, OSError):
            raise
        except Exception as error:  # each library has errors of its own, and not every timm model suits them all
            cause = str(error).strip().partition("\n")[0]
            raise EngineFailed(f"{self.network.backbone.name} cannot be converted: {cause}") from error
        references = self._references.tolist()
        export = Export(
            target=target,
            precision=precision,
            layernorm=layernorm if target == "tensorrt" else "input",
            network=self.network.digest(),
            files={suffix: write_by_digest(folder, suffix, content).stem for suffix, content in files.items()},
            references=references,
            cpu=cpu_name(),
        )
        # Until `check` has stored an int8 graph's own outputs, it can only be compared with torch's.
        unmeasured = {"own_outputs": references, "own_tolerance": MAX_INT8_ERROR}
        return export.model_copy(update=unmeasured) if precision == "int8" else export

    def _calibration(self) -> list[Feed]:
        """Send every second picture through its class's adapter, so that the ranges suit both kinds of pass.

        The test inputs are included, which widens the ranges beyond those of the training photos.
        """
        feeds = []
        digests = [self._adapter_of.get(name_key(name)) for name, _ in self.samples[::2]]
        pictures = [*(pixels for _, pixels in self.samples[::2]), *probe_pictures(self.network.preprocessing.size)]
        for index, (digest, pixels) in enumerate(zip_longest(digests, pictures)):
            own = self.classifier.adapters.get(digest or "")
            adapter = self.classifier.first_adapter if own is None or index % 2 else own
            adapter = self._torch.no_adapter if adapter is None else adapter
            feeds.append({"pixels": pixels[None], "norms": self.classifier.norms, "adapter": adapter[None]})
        return feeds

    def _collect(self, encoder: Encoder) -> Outputs:
        held_out = self._held_out
        pictures = np.stack([x for _, x in held_out]) if held_out else probe_pictures(self.network.preprocessing.size)
        for_adapters = {}
        for digest in sorted(self.classifier.adapters):
            own = [pixels for name, pixels in self.samples if self._adapter_of.get(name_key(name)) == digest]
            for_adapters[digest] = np.stack([*own, *pictures][:IMAGES_PER_ADAPTER])
        return collect(encoder, self.classifier, pictures, for_adapters)

    def _fit_biases(self, encoder: Encoder, *groups: Sequence[Sample]) -> list[Bias]:
        """Fit a bias to each group. A sample that is in several is embedded once."""
        in_engine: dict[int, np.ndarray] = {}
        return [
            Bias.fit(self._embed(encoder, group, in_engine), self._embed(self._torch, group, self._in_torch))
            for group in groups
        ]

    def _embed(self, encoder: Encoder, samples: Sequence[Sample], done: dict[int, np.ndarray]) -> np.ndarray:
        norms, adapters = self.classifier.norms, [self.classifier.first_adapter]
        for _, pixels in samples:
            if id(pixels) not in done:
                done[id(pixels)] = encoder.encode([pixels], norms, adapters)["embedding"][0]
        return np.stack([done[id(pixels)] for _, pixels in samples])

    @cached_property
    def _in_torch(self) -> dict[int, np.ndarray]:
        """First-pass embeddings, by the identity of a sample's pixels. The check already has the held-out ones."""
        pairs = zip(self._held_out, self._expected.answers, strict=True)
        return {id(pixels): answer.embedding for (_, pixels), answer in pairs}

    @cached_property
    def _adapter_of(self) -> dict[str, str | None]:
        return {name_key(entry.name): entry.adapter for entry in self.classifier.manifest.classes}

    @cached_property
    def _references(self) -> np.ndarray:
        return run_probes(self._torch, self.classifier.norms)

    @cached_property
    def _expected(self) -> Outputs:
        return self._collect(self._torch)
