"""The objectives that an adapter is trained by. Each sets the gradients of one step, as a mean over all ranks."""

from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edge_cil.training import ranks
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.classify.heads import unit

COSINE_SCALE = 16
PROTOTYPE_SCALE = 8  # so low that a photo which is already right is still pulled towards its prototype


class Loss(Protocol):
    head: list[nn.Parameter]  # trained with the adapter
    centres: list[nn.Parameter]  # trained by an optimiser of their own

    def backward(self, features: Tensor, targets: Tensor, batch_size: int) -> None: ...


class CentreAdaptLoss:
    """DPTA's loss: cross-entropy on a temporary head, plus the distance to a centre for each class."""

    def __init__(self, classes: int, width: int, settings: TrainSettings, device: torch.device) -> None:
        self._settings, self._linear = settings, nn.Linear(width, classes).to(device)
        self.head = list(self._linear.parameters())
        # The centres are random codes that move slowly, not the class means.
        self.centres = [nn.Parameter(torch.randn(classes, width).to(device))]

    def backward(self, features: Tensor, targets: Tensor, batch_size: int) -> None:
        settings, linear, own = self._settings, self._linear, self.centres[0][targets]
        # The two halves of the centre loss: one moves the features, and the other moves the centres.
        loss = settings.centre_weight * (features - own.detach()).square().sum()
        loss += (features.detach() - own).square().sum()
        if settings.head != "none":
            cosines = unit(features) @ unit(linear.weight).T
            logits = linear(features) if settings.head == "linear" else COSINE_SCALE * cosines
            loss += F.cross_entropy(logits, targets, reduction="sum")
        (loss / batch_size).backward()


class PrototypeLoss:
    """Cross-entropy on the cosines to the frozen backbone's class means, so that no step is spent on a head.

    A shift that a whole batch has in common is subtracted. It changes no answer, but would dominate the gradient.
    """

    def __init__(self, means: np.ndarray, device: torch.device) -> None:
        self.head: list[nn.Parameter] = []
        self.centres: list[nn.Parameter] = []
        self._means = torch.tensor(means, device=device)

    def backward(self, features: Tensor, targets: Tensor, batch_size: int) -> None:
        def batch_mean(rows: Tensor) -> Tensor:
            total = rows.sum(0)
            ranks.add_up([total])
            return total / batch_size

        centre = self._means.mean(0)
        centred = features.detach() - batch_mean(features.detach() - self._means[targets]) - centre
        logits = PROTOTYPE_SCALE * unit(centred.requires_grad_()) @ unit(self._means - centre).T
        [gradient] = torch.autograd.grad(F.cross_entropy(logits, targets, reduction="sum") / batch_size, centred)
        features.backward(gradient - batch_mean(gradient))
