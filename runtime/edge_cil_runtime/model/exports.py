"""The exported graphs in a model folder. They stay valid across revisions, since no class is part of a graph."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import Damaged, read_by_digest, write_atomically, write_by_digest
from edge_cil_runtime.model.manifest import Digest, Network, Record
from edge_cil_runtime.model.store import Store

Precision = Literal["int8", "fp16", "fp32"]
LayerNorm = Literal["refit", "input"]  # how LayerNorm values reach the engine

GRAPH_FILES = {"onnxruntime": {".onnx"}, "openvino": {".xml", ".bin"}, "tensorrt": {".onnx"}}  # by target
BIAS = ".bias"
PARITY_CASES = 4  # the rows of each stored output; see backends/parity.py


class DamagedExport(EdgeCilError):
    """One target's record or graph cannot be read. The other targets are not affected."""

    def __init__(self, damage: Damaged, model: Path, target: str) -> None:
        super().__init__(f"{damage}; to repair it, run: edge-cil export {shlex.quote(str(model))} --target {target}")


class Export(Record):
    """One exported graph, as `edge_cil.export` returns it and as `exports/TARGET.json` stores it.

    Example:
        >>> [(one.target, one.precision) for one in edge_cil.export("shop")]
        [('onnxruntime', 'int8'), ('openvino', 'int8')]
    """

    target: str
    precision: Precision
    layernorm: LayerNorm = "input"
    network: Digest
    files: dict[str, Digest]  # by suffix
    references: list[list[float]]  # torch's embeddings of the parity check's test inputs
    probe_error: float = 0.0  # this graph's largest relative error against them, measured at export
    own_outputs: list[list[float]] | None = None  # an int8 graph's embeddings of the same inputs
    own_tolerance: float = 0.0  # how far from those its rounding may take it on another machine
    bias: Digest | None = None  # the file with an int8 graph's systematic error; see backends/bias.py
    cpu: str = ""
    pass_ms: float = 0.0  # measured on that CPU

    @property
    def label(self) -> str:
        return f"{self.target} {self.precision}" + (f" {self.layernorm}" if self.target == "tensorrt" else "")

    def with_layernorm(self, layernorm: LayerNorm) -> "Export":
        return self.model_copy(update={"layernorm": layernorm})

    @property
    def all_files(self) -> dict[str, str]:
        return self.files | ({BIAS: self.bias} if self.bias else {})

    def path(self, folder: Path, suffix: str) -> Path:
        """Return the path of one of the graph's files, after verifying its checksum."""
        path = folder / f"{self.all_files[suffix]}{suffix}"
        try:
            read_by_digest(path)
        except Damaged as damage:
            raise DamagedExport(damage, folder.parent, self.target) from damage
        return path


def read_exports(store: Store, network: Network) -> dict[str, Export]:
    """Return the network's exports by target. Damaged records are left out; `damaged_exports` lists them."""
    return {target: record for target, record in _records(store, network) if isinstance(record, Export)}


def damaged_exports(store: Store, network: Network) -> dict[str, DamagedExport]:
    """Return the error to show for each target that has a damaged record and no intact one."""
    intact = read_exports(store, network)
    return {
        target: DamagedExport(record, store.folder, target)
        for target, record in _records(store, network)
        if isinstance(record, Damaged) and target not in intact
    }


def _records(store: Store, network: Network) -> Iterator[tuple[str, Export | Damaged]]:
    """Read each record that is, or might have been, for this network."""
    for path in sorted(store.exports.glob("[!.]*.json")):
        target = path.name.partition(".")[0]
        if target not in GRAPH_FILES:
            continue
        try:
            export = Export.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            yield target, Damaged(path, getattr(error, "strerror", None) or "it is not an export record")
            continue
        if export.network == network.digest():
            complete = _is_complete(export, target, network.embedding_width)
            yield target, export if complete else Damaged(path, "parts of the record are missing or wrong")


def _is_complete(export: Export, target: str, width: int) -> bool:
    stored = (outputs for outputs in (export.references, export.own_outputs) if outputs is not None)
    shapes_fit = all([len(row) for row in outputs] == [width] * PARITY_CASES for outputs in stored)
    return shapes_fit and export.target == target and set(export.files) == GRAPH_FILES[target]


def publish_export(store: Store, export: Export, source: Path) -> None:
    """Copy a checked graph from `source` into the model. One atomic step replaces the target's old graph."""
    with store.locked():
        for suffix in export.all_files:
            write_by_digest(store.exports, suffix, export.path(source, suffix).read_bytes())
        _keep_for_undo(store, export)
        write_atomically(store.exports / f"{export.target}.json", export.model_dump_json().encode())
        (store.exports / f"{export.target}.{export.network}.json").unlink(missing_ok=True)
        # Records are searched as text, so that a damaged one still protects the files that it names.
        files = [path for path in store.exports.iterdir() if path.is_file()]
        records = "".join(path.read_text("ascii", "ignore") for path in files if path.suffix == ".json")
        for path in files:
            if path.suffix != ".json" and path.stem not in records:
                path.unlink()


def _keep_for_undo(store: Store, export: Export) -> None:
    """Copy the record that `export` replaces if it is for another network, and drop copies that no revision needs."""
    with suppress(OSError, ValidationError):
        content = (store.exports / f"{export.target}.json").read_bytes()
        if (network := Export.model_validate_json(content).network) != export.network:
            write_atomically(store.exports / f"{export.target}.{network}.json", content)
    needed = store.networks() | {export.network}
    for path in store.exports.glob(f"{export.target}.{'[0-9a-f]' * 32}.json"):
        if path.name.split(".")[1] not in needed:
            path.unlink()
