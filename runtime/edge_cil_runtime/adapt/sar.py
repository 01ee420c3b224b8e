"""SAR (Niu et al., 2023), for comparison with PLASTIC. Only `--plastic-sar` imports this."""

import math

import torch
from torch import Tensor

from edge_cil_runtime.adapt.student import Student
from edge_cil_runtime.classify.heads import Head

# Both are fractions of the greatest possible entropy.
RELIABLE = 0.4  # an image with more entropy is left out
COLLAPSED = 0.2 / math.log(1000)  # the paper's 0.2 is for 1,000 classes
RADIUS = 0.05


class SharpnessAwareStudent(Student):
    """Takes the gradient at the worst nearby point, from reliable images only, and resets on signs of collapse."""

    def reset(self) -> None:
        super().reset()
        self._recent_loss: float | None = None

    def _set_gradient(self, views: Tensor, head: Head) -> None:
        greatest = math.log(len(head.prototypes))
        top_quarter = 2 * (3 * len(self.norms) // 8)  # each LayerNorm has two rows

        def gradient() -> float:
            loss = self.accumulate(views, head, RELIABLE * greatest)
            if self.norms.grad is not None:
                self.norms.grad[top_quarter:] = 0
            return loss

        gradient()
        length = torch.stack([one.norm() for one in self._gradients()]).norm() + 1e-12
        ascent = [RADIUS * one / length for one in self._gradients()]
        self._move(ascent, 1)
        loss = gradient()
        self._move(ascent, -1)
        if not math.isnan(loss):
            self._recent_loss = loss if self._recent_loss is None else 0.9 * self._recent_loss + 0.1 * loss
            if self._recent_loss < COLLAPSED * greatest:
                self._optimizer.zero_grad()
                self.reset()

    @torch.no_grad()
    def _move(self, moves: list[Tensor], sign: int) -> None:
        for values, move in zip(self._trained, moves, strict=True):
            values.add_(move, alpha=sign)
