"""Train one task's adapter."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from edge_cil.training import ranks
from edge_cil.training.loader import Step, augmented_steps
from edge_cil.training.losses import CentreAdaptLoss, Loss, PrototypeLoss
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.backends import cpu_name
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.network.base import FrozenBackbone

log = logging.getLogger("edge_cil")

WARM_UP = 0.1  # the fraction of the steps in which AdamW's learning rate rises
DOWN_RATE = 0.1
# DPTA's RAdam only gathers statistics until it can estimate their variance. torch's would take plain gradient steps.
RADAM_IDLE_STEPS = 5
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
    means: np.ndarray | None,
    settings: TrainSettings,
    seed: int,
    advance: Callable[[int], None],
) -> np.ndarray:
    """Return an adapter that is trained on random crops of the images. The other arguments are `optimise`'s."""
    stored = torch.tensor(norms, device=backbone.mean.device)
    steps = augmented_steps(paths, labels, backbone.network.preprocessing, settings, seed)
    return optimise(
        backbone,
        lambda pixels, adapter: backbone(pixels, stored, adapter),
        steps,
        labels,
        means,
        settings,
        seed,
        advance,
    )


def optimise(
    backbone: FrozenBackbone,
    embed: Callable[[Tensor, Tensor], Tensor],
    steps: Iterable[Step],
    labels: Sequence[int],
    means: np.ndarray | None,
    settings: TrainSettings,
    seed: int,
    advance: Callable[[int], None],
) -> np.ndarray:
    """Return a trained adapter.

    `embed` takes a step's inputs and an adapter. `means` are the frozen backbone's class means, which only the
    head "prototypes" needs. `advance` is called with the number of images in each finished step.
    """
    device, network = backbone.mean.device, backbone.network
    torch.manual_seed(seed)
    rates = _relative_rates(network, settings).to(device)
    unscaled = nn.Parameter(new_adapter(network).to(device) / rates)
    loss: Loss = (
        CentreAdaptLoss(max(labels) + 1, network.embedding_width, settings, device)
        if means is None
        else PrototypeLoss(means, device)
    )
    optimizers = [_optimizer([unscaled, *loss.head], settings)]
    optimizers += [torch.optim.RAdam([centres], settings.centre_lr) for centres in loss.centres]
    gradients = []
    for parameter in (unscaled, *loss.centres, *loss.head):
        parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    total = settings.epochs * math.ceil(len(labels) / settings.batch_size)
    if settings.optimizer == "radam" and total <= RADAM_IDLE_STEPS:
        message = "RAdam first updates in step %d, and this task has only %d steps, so its adapter learns nothing; %s"
        log.warning(message, RADAM_IDLE_STEPS + 1, total, "raise --epochs, or lower --batch-size")

    torch.manual_seed(seed + ranks.RANK + 1)  # all ranks have the same initial weights, but their own dropout
    backbone.train()
    try:
        for number, step in enumerate(steps):
            rates_now = _learning_rate(settings, step.epoch, number, total), settings.centre_lr
            for optimizer, rate in zip(optimizers, rates_now, strict=False):
                is_idle = isinstance(optimizer, torch.optim.RAdam) and number < RADAM_IDLE_STEPS
                optimizer.param_groups[0]["lr"] = 0 if is_idle else rate
            features = torch.zeros(0, network.embedding_width, device=device, requires_grad=True)
            if len(step.targets):
                with mixed_precision(device):
                    features = embed(step.inputs.to(device), (rates * unscaled)[None]).float()
            loss.backward(features, step.targets.to(device), step.size)
            ranks.add_up(gradients)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            advance(step.size)
    finally:
        backbone.eval()
    if not unscaled.isfinite().all():
        raise EdgeCilError(f"training diverged; try a learning rate below {settings.lr}")
    return (rates * unscaled).detach().cpu().numpy()


def _learning_rate(settings: TrainSettings, epoch: int, step: int, steps: int) -> float:
    """The papers lower the rate once in each epoch. The default recipe lowers it in each step, after a warm-up."""
    done, warm = epoch / settings.epochs, 1.0
    if settings.optimizer == "adamw":
        done, warm = step / steps, min(1, (step + 1) / (WARM_UP * steps))
    return settings.lr * warm * (1 + math.cos(math.pi * done)) / 2


def _relative_rates(network: Network, settings: TrainSettings) -> Tensor:
    """Return the learning rate of each of an adapter's rows. At AdamW's full rate, the down projection's ReLUs die."""
    rates = torch.ones(network.adapter_shape[1], 1)
    if (settings.optimizer, network.tuning) == ("adamw", "adapter"):
        rates[: network.rank] = rates[-1] = DOWN_RATE
    return rates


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
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(parameters, settings.lr, weight_decay=settings.weight_decay)
    return torch.optim.RAdam(parameters, settings.lr, weight_decay=settings.weight_decay, decoupled_weight_decay=True)
