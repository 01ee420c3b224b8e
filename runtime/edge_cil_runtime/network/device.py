"""Chooses where torch computes."""

import logging
from functools import cache

import torch

log = logging.getLogger("edge_cil")


def best_device() -> str:
    """Return "cuda" if torch can run kernels on a GPU, and otherwise "cpu"."""
    return "cuda" if torch.cuda.is_available() and cuda_failure() is None else "cpu"


@cache
def cuda_failure() -> str | None:
    """Why a kernel fails on the GPU, or None. CUDA also counts as available on a GPU too old for this torch."""
    try:
        matrix = torch.ones(2, 2, device="cuda")
        (matrix @ matrix).sum().item()  # torch's own kernels and cuBLAS's; `item` waits for their errors
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        log.warning("torch cannot run on this GPU (%s), so it uses the CPU. For the fix, run: edge-cil doctor", cause)
        return cause
    return None
