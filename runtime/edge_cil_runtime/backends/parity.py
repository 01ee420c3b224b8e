"""The parity check: compare an engine's outputs with stored ones at each load, so that a wrong engine never answers."""

import numpy as np

from edge_cil_runtime.backends.base import Encoder, EngineFailed
from edge_cil_runtime.model.exports import Export
from edge_cil_runtime.probes import probe_pictures

CASES = ("a picture", "a change of LayerNorm", "an adapter switch", "the return to the stored values")

# Errors and tolerances are fractions of the expected embedding's length.
TOLERANCE = 0.1  # for anything narrower than FP32; it leaves room for CPUs that compute in bf16
FP32_TOLERANCE = 0.02  # it leaves room for TF32 on a GPU, and for weights that were stored in FP16
# An early int8 export stored only its distance from torch. Another CPU or library version may add this much to it.
EARLY_INT8_MARGIN = 1.3
MIN_RESPONSE = 0.3  # the fraction of the expected change that new LayerNorm values or an adapter must bring


def run_probes(encoder: Encoder, norms: np.ndarray) -> np.ndarray:
    """Return the embedding of each case, as [cases, width]. Stored exports depend on these inputs staying the same.

    The last case uses another picture, so that an engine with a constant output fails.
    """
    network, random = encoder.network, np.random.RandomState(0)
    first, second = probe_pictures(network.preprocessing.size)[1:3]
    changed_norms = (norms * random.uniform(0.7, 1.3, norms.shape)).astype(np.float32)
    adapter = random.normal(0, (network.backbone.width * network.rank) ** -0.25, network.adapter_shape)
    calls = (
        (first, norms, None),
        (first, changed_norms, None),
        (first, norms, adapter.astype(np.float32)),
        (second, norms, None),
    )
    return np.concatenate([encoder.encode([pixels], values, [tuned])["embedding"] for pixels, values, tuned in calls])


def relative_errors(outputs: np.ndarray, expected: np.ndarray | list[list[float]]) -> np.ndarray:
    return np.linalg.norm(outputs - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def compare_outputs(outputs: np.ndarray, export: Export) -> tuple[np.ndarray, float]:
    """Return each case's error and the tolerance. Float is compared with torch, and int8 with the graph's own run."""
    if export.own_outputs is not None:
        return relative_errors(outputs, export.own_outputs), export.own_tolerance
    tolerances = {
        "fp32": FP32_TOLERANCE,
        "fp16": TOLERANCE,
        "int8": max(TOLERANCE, EARLY_INT8_MARGIN * export.probe_error),
    }
    return relative_errors(outputs, export.references), tolerances[export.precision]


def failed_cases(outputs: np.ndarray, export: Export) -> list[str]:
    """A case passes if it is close to its stored output, and differs from the first case in the way that torch does."""
    errors, tolerance = compare_outputs(outputs, export)
    close = errors <= tolerance
    if export.own_outputs is not None:
        # Some CPUs have more exact int8 kernels than the one that exported the graph. Better results are no fault.
        close |= relative_errors(outputs, export.references) <= export.probe_error
    change, expected = (array - array[0] for array in (outputs, np.array(export.references)))
    responds = (change * expected).sum(1) >= MIN_RESPONSE * (expected * expected).sum(1)
    return [case for case, passed in zip(CASES, close & responds, strict=True) if not passed]


def check_parity(encoder: Encoder, norms: np.ndarray, export: Export) -> np.ndarray:
    """Return the encoder's outputs on the test inputs, or raise `EngineFailed` if they are wrong."""
    outputs = run_probes(encoder, norms)
    if failed := failed_cases(outputs, export):
        engine = f"{encoder.name} {encoder.precision}"
        raise EngineFailed(f"the {engine} engine differs from the stored outputs on {', '.join(failed)}")
    return outputs
