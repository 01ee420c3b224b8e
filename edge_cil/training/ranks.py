"""The processes of a `torchrun` job. A process on its own is the only rank, and all of this is then the identity."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from edge_cil_runtime.errors import EdgeCilError

Item = TypeVar("Item")

RANK, COUNT = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if dist.is_torchelastic_launched() else (0, 1)


@cache
def connect() -> None:
    if COUNT == 1:
        return
    if gpus := torch.cuda.device_count():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
            raise EdgeCilError(f"each rank needs a GPU of its own; give torchrun --nproc-per-node {gpus} at most")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    with _in_contact():
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
    atexit.register(dist.destroy_process_group)
    if RANK == 0:
        atexit.register(_dismiss)


@contextmanager
def ordering(order: object) -> Iterator[None]:
    """Rank 0 has the others do what it is about to do."""
    if RANK == 0 and COUNT > 1:
        atexit.unregister(_dismiss)  # should it fail midway, they will not be listening
        _broadcast(order)
    yield
    if RANK == 0 and COUNT > 1:
        atexit.register(_dismiss)


def orders() -> Iterator[Any]:
    """What rank 0 asks of another rank, until it exits."""
    return iter(lambda: _broadcast(None), None)


def share(items: Sequence[Item]) -> Sequence[Item]:
    return items[len(items) * RANK // COUNT : len(items) * (RANK + 1) // COUNT]


def gather(results: list[Item]) -> list[Item]:
    """The results of every rank's `share`, in order."""
    if COUNT == 1:
        return results
    shares: list[Any] = [None] * COUNT
    with _in_contact():
        dist.all_gather_object(shares, results)
    return [result for one in shares for result in one]


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each by its sum over the ranks, in one message."""
    if COUNT == 1:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    with _in_contact():
        dist.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def _broadcast(order: object) -> Any:
    message = [order]
    with _in_contact():
        dist.broadcast_object_list(message)
    return message[0]


def _dismiss() -> None:
    with suppress(EdgeCilError):
        _broadcast(None)


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise EdgeCilError(
            f"rank {RANK} lost contact with the others; finished tasks are kept, so run it again"
        ) from error
