"""Build a target's graph, check it, and only then let it replace the old one."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

import numpy as np

from edge_cil_export.check import IMAGES_PER_ADAPTER, Outputs, collect, compare
from edge_cil_export.portable import PortableEncoder
from edge_cil_export.targets import TARGETS, Feed
from edge_cil_runtime.backends import cpu_name, is_installed, open_proven
from edge_cil_runtime.backends.base import Encoder, EngineFailed, Graph, Unavailable
from edge_cil_runtime.backends.proof import failed_cases, probe_errors, run_probes
from edge_cil_runtime.backends.torch import TorchEncoder
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.exports import Export, LayerNorm, Precision, publish_export
from edge_cil_runtime.model.files import write_by_digest
from edge_cil_runtime.model.names import name_key
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network.vit import ViT
from edge_cil_runtime.probes import probe_pictures

log = logging.getLogger("edge_cil")

MAX_INT8_PROBE_ERROR = 0.45  # the probes are drawings, far from what int8 was calibrated on

Sample = tuple[str, np.ndarray]  # a class name, and an image's pixels


class Exporter:
    def __init__(self, store: Store, samples: Sequence[Sample]) -> None:
        self.store, self.samples = store, samples
        self.classifier = Classifier(store.manifest(), store.get)
        self.network = self.classifier.manifest.network
        self._torch = TorchEncoder(ViT(self.network, store.get(self.network.backbone.weights)))

    def export(self, target: str, precision: str, layernorm: LayerNorm, destination: Store) -> Export:
        """With "auto", the lowest precision that passes."""
        for attempt in self._ladder(target, precision):
            log.info("exporting for %s in %s", target, attempt)
            with tempfile.TemporaryDirectory() as temporary:
                folder = Path(temporary)
                # An engine takes minutes to build, so the one that was checked is kept.
                cache = destination.cache if target == "tensorrt" else folder / "cache"
                graph = Graph(self.network, self._build(target, attempt, layernorm, folder), folder, cache)
                try:
                    export = self.check(graph)
                except EngineFailed as error:
                    failure = str(error)
                    log.warning("%s %s failed its check: %s", target, attempt, failure)
                    continue
                publish_export(destination, export, folder)
                return export
        raise EdgeCilError(f"the {target} export failed its check ({failure}), and was not kept")

    def check(self, graph: Graph) -> Export:
        """The export with what was measured of it, or `EngineFailed`."""
        export = graph.export
        with closing(self._open(graph)) as backend:
            if backend.precision != export.precision:
                raise EngineFailed(f"its engine works only in {backend.precision}")
            probed = run_probes(backend, self.classifier.norms)
            if failed := failed_cases(probed, export):
                raise EngineFailed(f"it differs from torch on {', '.join(failed)}")
            try:
                found = self._collect(backend)
            except EdgeCilError as overflow:
                raise EngineFailed(str(overflow)) from overflow
        agreement = compare(self._expected, found)
        if not agreement.passed:
            raise EngineFailed(str(agreement))
        log.info("%s: %s", export.label, agreement)
        pass_ms = 0.0 if isinstance(backend, PortableEncoder) else found.pass_ms
        return export.model_copy(update={"probe_error": float(probe_errors(probed, export).max()), "pass_ms": pass_ms})

    def _open(self, graph: Graph) -> Encoder:
        try:
            return open_proven(graph, self.classifier.norms, retry=True)
        except Unavailable as reason:
            if is_installed(graph.export.target):
                log.warning("%s", reason)
            log.info("checking the graph with ONNX Runtime; the device builds the engine, and checks it again")
            return PortableEncoder(graph)

    def _ladder(self, target: str, precision: str) -> list[Precision]:
        offered = TARGETS[target].precisions
        if precision not in ("auto", *offered):
            raise EdgeCilError(f"{target} has no {precision} export; choose from {', '.join(offered)}")
        if not self.samples and "int8" in offered:
            reason = "int8 must be checked on real images, and the training images are not where they were; give --data"
            if precision == "int8":
                raise EdgeCilError(reason)
            if precision == "auto":
                log.warning("%s stays in float: %s", target, reason)
        return [one for one in offered if precision in ("auto", one) and (self.samples or one != "int8")]

    def _build(self, target: str, precision: Precision, layernorm: LayerNorm, folder: Path) -> Export:
        files = TARGETS[target].build(self._torch.vit, self.classifier.norms, precision, self._feeds())
        return Export(
            target=target,
            precision=precision,
            layernorm=layernorm if target == "tensorrt" else "input",
            network=self.network.digest(),
            files={suffix: write_by_digest(folder, suffix, content).stem for suffix, content in files.items()},
            references=self._references.tolist(),
            probe_error=MAX_INT8_PROBE_ERROR / 2 if precision == "int8" else 0,
            cpu=cpu_name(),
        )

    def _feeds(self) -> list[Feed]:
        """Every other picture passes through its class's adapter, so that the ranges suit both kinds of pass.

        The probes are among them, which widens the ranges beyond the look of the training photos.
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

    def _collect(self, backend: Encoder) -> Outputs:
        held_out = self.samples[1::2] or self.samples
        pictures = np.stack([x for _, x in held_out]) if held_out else probe_pictures(self.network.preprocessing.size)
        for_adapters = {}
        for digest in sorted(self.classifier.adapters):
            own = [pixels for name, pixels in self.samples if self._adapter_of.get(name_key(name)) == digest]
            for_adapters[digest] = np.stack([*own, *pictures][:IMAGES_PER_ADAPTER])
        return collect(backend, self.classifier, pictures, for_adapters)

    @cached_property
    def _adapter_of(self) -> dict[str, str | None]:
        return {name_key(entry.name): entry.adapter for entry in self.classifier.manifest.classes}

    @cached_property
    def _references(self) -> np.ndarray:
        return run_probes(self._torch, self.classifier.norms)

    @cached_property
    def _expected(self) -> Outputs:
        return self._collect(self._torch)
