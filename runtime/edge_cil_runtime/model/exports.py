"""The exported graphs in a model folder. They outlast revisions: no class or task is part of a graph."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import Damaged, read_by_digest, write_atomically, write_by_digest
from edge_cil_runtime.model.manifest import Digest, Network, Record
from edge_cil_runtime.model.store import Store

Precision = Literal["int8", "fp16", "fp32"]
LayerNorm = Literal["refit", "input"]  # how LayerNorm values reach the engine


class Export(Record):
    target: str
    precision: Precision
    layernorm: LayerNorm = "input"
    network: Digest
    files: dict[str, Digest]  # by suffix
    references: list[list[float]]  # torch's embeddings of the probes
    probe_error: float = 0.0  # how far this graph was from them when it passed its check
    cpu: str = ""
    pass_ms: float = 0.0  # measured on that CPU

    @property
    def label(self) -> str:
        return f"{self.target} {self.precision}" + (f" {self.layernorm}" if self.target == "tensorrt" else "")

    def with_layernorm(self, layernorm: LayerNorm) -> "Export":
        return self.model_copy(update={"layernorm": layernorm})

    def path(self, folder: Path, suffix: str) -> Path:
        """One of the graph's files, verified."""
        path = folder / f"{self.files[suffix]}{suffix}"
        try:
            read_by_digest(path)
        except Damaged as damage:
            raise EdgeCilError(f"{damage}; export the model for {self.target} again") from damage
        return path


def read_exports(store: Store, network: Network) -> dict[str, Export]:
    """By target. A graph made for another network is passed over."""
    exports = {}
    for path in sorted(store.exports.glob("[!.]*.json")):
        try:
            export = Export.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise Damaged(
                path, f"it is not an export record; delete it, and run: edge-cil export {store.folder}"
            ) from error
        if export.network == network.digest():
            exports[export.target] = export
    return exports


def publish_export(store: Store, export: Export, source: Path) -> None:
    """Copy a checked graph in from `source`. It replaces the target's old one at the last step, or not at all."""
    with store.locked():
        for suffix in export.files:
            write_by_digest(store.exports, suffix, export.path(source, suffix).read_bytes())
        write_atomically(store.exports / f"{export.target}.json", export.model_dump_json().encode())
        records = "".join(path.read_text("ascii", "ignore") for path in store.exports.glob("*.json"))
        for path in store.exports.iterdir():
            if path.suffix != ".json" and path.stem not in records:
                path.unlink()
