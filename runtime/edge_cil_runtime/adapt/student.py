"""PLASTIC's phase II. The equation numbers are the paper's."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn

from edge_cil_runtime.adapt.augment import augment
from edge_cil_runtime.adapt.sidepath import SidePath, entropy, publish
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.classify.heads import Head, unit
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import PlasticSettings

SAR_MARGIN = 0.4  # of the greatest entropy; an image above it is unreliable
SAR_RADIUS = 0.05
SAR_COLLAPSE = 0.2 / math.log(1000)  # of the greatest entropy; the paper's 0.2 is for 1,000 classes


class Student:
    def __init__(self, side: SidePath, settings: PlasticSettings) -> None:
        self._side, self._settings = side, settings
        self._teacher, self._teacher_norms = side, side.stored.clone()
        self.norms = side.stored.clone()
        if settings.parameters != "norms":
            self._teacher = copy.copy(side)
            self._teacher.vit, self._teacher.adapter = copy.deepcopy((side.vit, side.adapter))
        self._trained = self._group(side, self.norms)
        self._followers = self._group(self._teacher, self._teacher_norms)
        self._stored = [values.detach().clone() for values in self._trained]
        for values in self._trained:
            values.requires_grad_()
        self._batches = 0
        self.reset()

    def start_afresh(self) -> None:
        """The teacher too."""
        self.reset()
        for follower, stored in zip(self._followers, self._stored, strict=True):
            follower.copy_(stored)

    def reset(self) -> None:
        """The student and its optimiser, but not the teacher."""
        with torch.no_grad():
            for values, stored in zip(self._trained, self._stored, strict=True):
                values.copy_(stored)
        self._optimizer = torch.optim.SGD(self._trained, self._settings.lr, momentum=0.9)
        self._recent_loss: float | None = None

    def adapt(self, pictures: np.ndarray, classifier: Classifier) -> tuple[np.ndarray, np.ndarray | None]:
        """This batch's LayerNorm values, and its embeddings where those values alone cannot give them."""
        settings, side = self._settings, self._side
        with side.working():
            if settings.reset:
                self.reset()
            head, embeddings = side.head(classifier), None
            for _ in range(settings.steps):
                (self._sharpness_aware if settings.sar else self.accumulate)(self.views(pictures), head)
                self._optimizer.step()
            with torch.no_grad():
                for follower, values in zip(self._followers, self._trained, strict=True):
                    follower.lerp_(values, 1 - settings.momentum)  # equation 5
                if not settings.steps:
                    views = self.views(pictures)
                    embeddings = unit(side.embed(views.flatten(0, 1), self.norms)).unflatten(0, views.shape[:2]).mean(1)
                elif settings.parameters != "norms":
                    embeddings = side.embed(side.tensor(pictures), self.norms)
            return publish(self.norms), None if embeddings is None else publish(embeddings)

    def views(self, pictures: np.ndarray) -> Tensor:
        """[images, views, size, size, 3], from MEMO's augmentation."""
        if self._settings.views == 1:
            return self._side.tensor(pictures[:, None])
        self._batches += 1
        random = np.random.default_rng(self._batches)
        views = [[augment(picture, random) for _ in range(self._settings.views)] for picture in pictures]
        return self._side.tensor(np.array(views))

    def accumulate(self, views: Tensor, head: Head, margin: float = math.inf) -> float:
        """Set the gradient of the batch's mean loss, over the images whose entropy is below `margin`."""
        settings, total, reliable = self._settings, 0.0, 0
        self._optimizer.zero_grad()

        def log_probabilities(side: SidePath, norms: Tensor, group: Tensor) -> Tensor:
            logits = head.logits(side.embed(group.flatten(0, 1), norms)) / settings.temperature
            return logits.log_softmax(1).unflatten(0, group.shape[:2])

        for group in views.split(max(1, self._side.micro_batch // views.shape[1])):
            student = log_probabilities(self._side, self.norms, group)
            marginal = student.logsumexp(1) - math.log(views.shape[1])  # equation 1
            loss = entropy(marginal)  # equation 2
            kept = loss.detach() < margin
            if settings.kl_weight:
                with torch.no_grad():
                    teacher = log_probabilities(self._teacher, self._teacher_norms, group)
                loss = loss + settings.kl_weight * (student.exp() * (student - teacher)).sum(2).mean(1)  # 3 and 4
            (loss * kept).sum().backward()
            total, reliable = total + float((loss.detach() * kept).sum()), reliable + int(kept.sum())
        for gradient in self._gradients():
            gradient /= max(1, reliable)
        return total / reliable if reliable else math.nan

    def _sharpness_aware(self, views: Tensor, head: Head) -> None:
        """SAR: the gradient at the worst nearby point, from reliable images, and a reset on signs of collapse."""
        greatest = math.log(len(head.prototypes))
        top_quarter = 4 * (3 * self._side.vit.network.backbone.depth // 4)

        def gradient() -> float:
            loss = self.accumulate(views, head, SAR_MARGIN * greatest)
            if self.norms.grad is not None:
                self.norms.grad[top_quarter:] = 0
            return loss

        gradient()
        length = torch.stack([one.norm() for one in self._gradients()]).norm() + 1e-12
        climbs = [SAR_RADIUS * one / length for one in self._gradients()]
        self._move(climbs, 1)
        loss = gradient()
        self._move(climbs, -1)
        if not math.isnan(loss):
            self._recent_loss = loss if self._recent_loss is None else 0.9 * self._recent_loss + 0.1 * loss
            if self._recent_loss < SAR_COLLAPSE * greatest:
                self._optimizer.zero_grad()
                self.reset()

    @torch.no_grad()
    def _move(self, moves: list[Tensor], sign: int) -> None:
        for values, move in zip(self._trained, moves, strict=True):
            values.add_(move, alpha=sign)

    def _gradients(self) -> list[Tensor]:
        return [values.grad for values in self._trained if values.grad is not None]

    def _group(self, side: SidePath, norms: Tensor) -> list[Tensor]:
        group = self._settings.parameters
        if group == "adapter" and side.adapter is None:
            raise EdgeCilError("this model's first pass has no adapter to adapt; train it with --method plastic")
        adapter = [] if side.adapter is None else [side.adapter]
        weights: dict[str, nn.Parameter] = dict(side.vit.named_parameters())
        biases = [values for name, values in weights.items() if name.endswith(".bias")]
        groups: dict[str, list[Tensor]] = {
            "norms": [norms],
            "adapter": adapter,
            "biases": [*biases],
            "all": [norms, *adapter, *weights.values()],
        }
        return groups[group]
