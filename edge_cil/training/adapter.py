"""Train one task's adapter with DPTA's centre-adapt loss."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edge_cil.training import ranks
from edge_cil.training.loader import augmented_steps
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.backends import cpu_name
from edge_cil_runtime.classify.heads import unit
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.network.base import FrozenBackbone

COSINE_SCALE = 16
SSF_DEVIATION = 0.02


def new_adapter(network: Network) -> Tensor:
    """Initialise an adapter as the identity: only its down projection is random. VPT and SSF get small values."""
    adapter = torch.zeros(network.adapter_shape)
    if network.tuning == "ssf":
        return adapter.normal_(0, SSF_DEVIATION)
    bound = network.backbone.width**-0.5
    adapter[:, : network.rank].uniform_(-bound, bound)
    return adapter


def train_adapter(
    backbone: FrozenBackbone,
    norms: np.ndarray,
    paths: Sequence[Path],
    labels: Sequence[int],
    settings: TrainSettings,
    seed: int,
    advance: Callable[[int], None],
) -> np.ndarray:
    """Return the trained adapter. `advance` is called with the number of images in each finished step."""
    device, width, classes = backbone.mean.device, backbone.network.embedding_width, max(labels) + 1
    torch.manual_seed(seed)
    adapter = nn.Parameter(new_adapter(backbone.network).to(device))
    head = nn.Linear(width, classes).to(device)
    # The centres are random codes that move slowly, not the class means. They and the head are not kept.
    centres = nn.Parameter(torch.randn(classes, width).to(device))
    optimizer = _optimizer([adapter, *head.parameters()], settings)
    centre_optimizer = torch.optim.RAdam([centres], settings.centre_lr)
    stored = torch.tensor(norms, device=device)
    gradients = []
    for parameter in (adapter, centres, *head.parameters()):
        parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)

    def summed_loss(pixels: Tensor, targets: Tensor) -> Tensor:
        with mixed_precision(device):
            features = backbone(pixels, stored, adapter[None]).float()
        # The two halves of the centre loss: one moves the features, and the other moves the centres.
        feature_loss = (features - centres.detach()[targets]).square().sum()
        centre_loss = (features.detach() - centres[targets]).square().sum()
        loss = settings.centre_weight * feature_loss + centre_loss
        if settings.head == "none":
            return loss
        logits = head(features) if settings.head == "linear" else COSINE_SCALE * unit(features) @ unit(head.weight).T
        return loss + F.cross_entropy(logits, targets, reduction="sum")

    torch.manual_seed(seed + ranks.RANK + 1)  # all ranks have the same initial weights, but their own dropout
    backbone.train()
    try:
        for step in augmented_steps(paths, labels, backbone.network.preprocessing, settings, seed):
            optimizer.param_groups[0]["lr"] = settings.lr * (1 + math.cos(math.pi * step.epoch / settings.epochs)) / 2
            if len(step.targets):
                (summed_loss(step.pixels.to(device), step.targets.to(device)) / step.size).backward()
            ranks.add_up(gradients)
            for one in (optimizer, centre_optimizer):
                one.step()
                one.zero_grad(set_to_none=False)
            advance(step.size)
    finally:
        backbone.eval()
    if not adapter.isfinite().all():
        raise EdgeCilError(f"training diverged; try a learning rate below {settings.lr}")
    return adapter.detach().cpu().numpy()


@torch.inference_mode()
def embed_batches(
    backbone: FrozenBackbone, norms: np.ndarray, batches: Iterable[np.ndarray], adapter: np.ndarray | None
) -> Iterator[np.ndarray]:
    device = backbone.mean.device
    stored, tuned = (
        torch.tensor(norms, device=device),
        None if adapter is None else torch.tensor(adapter[None], device=device),
    )
    for pixels in batches:
        with mixed_precision(device):
            embeddings = backbone(torch.from_numpy(pixels).to(device), stored, tuned)
        yield embeddings.float().cpu().numpy()


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """Compute in bf16 where the hardware has it. It has FP32's range, so it needs no loss scaling."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device.type))


@cache
def has_bf16(device: str) -> bool:
    """Tell whether the hardware has bf16. A timing test would make training depend on how busy the machine is."""
    return torch.cuda.is_bf16_supported(including_emulation=False) if device == "cuda" else "bf16" in cpu_name()


def _optimizer(parameters: list[nn.Parameter], settings: TrainSettings) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, settings.lr, momentum=0.9, weight_decay=settings.weight_decay)
    return torch.optim.RAdam(parameters, settings.lr, weight_decay=settings.weight_decay, decoupled_weight_decay=True)
