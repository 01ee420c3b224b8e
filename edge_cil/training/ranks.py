"""Communication between the processes (ranks) of a `torchrun` job. A lone process never uses torch.distributed."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.network.device import best_device

Item = TypeVar("Item")

# Not dist.is_torchelastic_launched(): NVIDIA's torch for Jetson has an empty torch.distributed.
RANK, COUNT = (
    (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "TORCHELASTIC_RUN_ID" in os.environ else (0, 1)
)
_alone = ContextVar("alone", default=False)


@cache
def connect() -> None:
    if COUNT == 1:
        return
    if not dist.is_available():
        raise EdgeCilError("this build of torch has no torch.distributed; run edge-cil without torchrun")
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)  # before best_device tries a kernel on it
    on_gpu = best_device() == "cuda"
    if on_gpu and int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        raise EdgeCilError(f"each rank needs a GPU of its own; give torchrun --nproc-per-node {gpus} at most")
    with _reporting_lost_ranks():
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu and dist.is_nccl_available() else "gloo")
    atexit.register(dist.destroy_process_group)
    if len(set(gather([on_gpu]))) > 1:
        raise EdgeCilError("only some ranks have a GPU that works; choose working GPUs with CUDA_VISIBLE_DEVICES")
    if RANK == 0:
        atexit.register(_stop_other_ranks)


@contextmanager
def ordering(order: object) -> Iterator[None]:
    """On rank 0, send a job to the other ranks, which run it while rank 0 runs the body of the `with`."""
    if RANK == 0 and COUNT > 1:
        atexit.unregister(_stop_other_ranks)  # if the job fails midway, they will not be listening
        _broadcast(order)
    yield
    if RANK == 0 and COUNT > 1:
        atexit.register(_stop_other_ranks)


@contextmanager
def alone() -> Iterator[None]:
    """Train on this rank only: `add_up` waits for no other."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def orders() -> Iterator[Any]:
    """On the other ranks, yield each job that rank 0 sends, until it exits."""
    return iter(lambda: _broadcast(None), None)


def share(items: Sequence[Item]) -> Sequence[Item]:
    """This rank's contiguous part of the items."""
    return items[len(items) * RANK // COUNT : len(items) * (RANK + 1) // COUNT]


def gather(results: list[Item]) -> list[Item]:
    """Concatenate the results of all ranks, in rank order."""
    if COUNT == 1:
        return results
    shares: list[Any] = [None] * COUNT
    with _reporting_lost_ranks():
        dist.all_gather_object(shares, results)
    return [result for one in shares for result in one]


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor with its sum over the ranks, in one message."""
    if COUNT == 1 or _alone.get():
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    with _reporting_lost_ranks():
        dist.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def _broadcast(order: object) -> Any:
    message = [order]
    with _reporting_lost_ranks():
        dist.broadcast_object_list(message)
    return message[0]


def _stop_other_ranks() -> None:
    with suppress(EdgeCilError):
        _broadcast(None)


@contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise EdgeCilError(
            f"rank {RANK} lost contact with the others; finished tasks are kept, so run it again"
        ) from error
