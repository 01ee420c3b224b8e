"""The self-check of an engine against torch's stored outputs, so that a silently wrong one never serves."""

import numpy as np

from edge_cil_runtime.backends.base import Encoder, EngineFailed
from edge_cil_runtime.model.exports import Export
from edge_cil_runtime.probes import probe_pictures

CASES = ("a picture", "a change of LayerNorm", "an adapter switch", "the return to the stored values")
TOLERANCE = 0.1  # of an embedding's length: well above what 16-bit floats lose


class ProofFailed(EngineFailed):
    pass


def run_probes(backend: Encoder, norms: np.ndarray) -> np.ndarray:
    """[CASES, width]. The last case shows another picture, so that a constant output fails."""
    random = np.random.RandomState(0)
    first, second = probe_pictures(backend.network.preprocessing.size)[1:3]
    nudged = (norms * random.uniform(0.7, 1.3, norms.shape)).astype(np.float32)
    adapter = random.normal(
        0, (backend.network.backbone.width * backend.network.rank) ** -0.25, backend.no_adapter.shape
    )
    calls = (
        (first, norms, None),
        (first, nudged, None),
        (first, norms, adapter.astype(np.float32)),
        (second, norms, None),
    )
    return np.concatenate([backend.encode([pixels], values, [tuned])["embedding"] for pixels, values, tuned in calls])


def probe_errors(outputs: np.ndarray, export: Export) -> np.ndarray:
    references = np.array(export.references)
    return np.linalg.norm(outputs - references, axis=1) / np.linalg.norm(references, axis=1)


def allowed_error(export: Export) -> float:
    return max(TOLERANCE, 2 * export.probe_error)


def failed_cases(outputs: np.ndarray, export: Export) -> list[str]:
    """A case passes when it is close to its reference, and differs from the first case as the reference does."""
    close = probe_errors(outputs, export) <= allowed_error(export)
    moved, expected = (array - array[0] for array in (outputs, np.array(export.references)))
    follows = (moved * expected).sum(1) >= 0.3 * (expected * expected).sum(1)
    return [case for case, passed in zip(CASES, close & follows, strict=True) if not passed]


def prove(backend: Encoder, norms: np.ndarray, export: Export) -> None:
    if failed := failed_cases(run_probes(backend, norms), export):
        raise ProofFailed(f"the {backend.name} {backend.precision} engine differs from torch on {', '.join(failed)}")
