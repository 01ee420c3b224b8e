"""PLASTIC's phase II. The equation numbers are the paper's."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn

from edge_cil_runtime.adapt.augment import augment
from edge_cil_runtime.adapt.gradients import TrainableNetwork, entropy, publish
from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.classify.heads import Head, unit
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.settings import PlasticSettings


class Student:
    def __init__(self, network: TrainableNetwork, settings: PlasticSettings) -> None:
        self._network, self._settings = network, settings
        self._teacher, self._teacher_norms = network, network.stored.clone()
        self.norms = network.stored.clone()
        if settings.parameters != "norms":
            self._teacher = copy.copy(network)
            self._teacher.backbone, self._teacher.adapter = copy.deepcopy((network.backbone, network.adapter))
        self._trained = self._group(network, self.norms)
        self._teacher_values = self._group(self._teacher, self._teacher_norms)
        self._stored = [values.detach().clone() for values in self._trained]
        for values in self._trained:
            values.requires_grad_()
        self._batches = 0
        self.reset()

    def reset_all(self) -> None:
        """Reset the teacher as well as the student."""
        self.reset()
        for teacher, stored in zip(self._teacher_values, self._stored, strict=True):
            teacher.copy_(stored)

    def reset(self) -> None:
        """Reset the student and its optimiser, but not the teacher."""
        with torch.no_grad():
            for values, stored in zip(self._trained, self._stored, strict=True):
                values.copy_(stored)
        self._optimizer = torch.optim.SGD(self._trained, self._settings.lr, momentum=0.9)

    def adapt(self, pictures: np.ndarray, classifier: Classifier) -> tuple[np.ndarray, np.ndarray | None]:
        """Return this batch's LayerNorm values, and its embeddings where those values alone cannot give them."""
        settings, network = self._settings, self._network
        with network.working():
            if settings.reset:
                self.reset()
            head, embeddings = network.head(classifier), None
            for _ in range(settings.steps):
                self._set_gradient(self.views(pictures), head)
                self._optimizer.step()
            with torch.no_grad():
                for teacher, values in zip(self._teacher_values, self._trained, strict=True):
                    teacher.lerp_(values, 1 - settings.momentum)  # equation 5
                if not settings.steps:
                    views = self.views(pictures)
                    embeddings = (
                        unit(network.embed(views.flatten(0, 1), self.norms)).unflatten(0, views.shape[:2]).mean(1)
                    )
                elif settings.parameters != "norms":
                    embeddings = network.embed(network.tensor(pictures), self.norms)
            return publish(self.norms), None if embeddings is None else publish(embeddings)

    def views(self, pictures: np.ndarray) -> Tensor:
        """Return [images, views, size, size, 3], from MEMO's augmentation."""
        if self._settings.views == 1:
            return self._network.tensor(pictures[:, None])
        self._batches += 1
        random = np.random.default_rng(self._batches)
        views = [[augment(picture, random) for _ in range(self._settings.views)] for picture in pictures]
        return self._network.tensor(np.array(views))

    def accumulate(self, views: Tensor, head: Head, margin: float = math.inf) -> float:
        """Set the gradient of the batch's mean loss, over the images whose entropy is below `margin`."""
        settings, total, reliable = self._settings, 0.0, 0
        self._optimizer.zero_grad()

        def log_probabilities(network: TrainableNetwork, norms: Tensor, group: Tensor) -> Tensor:
            logits = head.logits(network.embed(group.flatten(0, 1), norms)) / settings.temperature
            return logits.log_softmax(1).unflatten(0, group.shape[:2])

        for group in views.split(max(1, self._network.micro_batch // views.shape[1])):
            student = log_probabilities(self._network, self.norms, group)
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

    def _set_gradient(self, views: Tensor, head: Head) -> None:
        self.accumulate(views, head)

    def _gradients(self) -> list[Tensor]:
        return [values.grad for values in self._trained if values.grad is not None]

    def _group(self, network: TrainableNetwork, norms: Tensor) -> list[Tensor]:
        group = self._settings.parameters
        if group == "adapter" and network.adapter is None:
            raise EdgeCilError("this model's first pass has no adapter to adapt; train it with --method plastic")
        adapter = [] if network.adapter is None else [network.adapter]
        weights: dict[str, nn.Parameter] = dict(network.backbone.named_parameters())
        biases = [values for name, values in weights.items() if name.endswith(".bias")]
        groups: dict[str, list[Tensor]] = {
            "norms": [norms],
            "adapter": adapter,
            "biases": [*biases],
            "all": [norms, *adapter, *weights.values()],
        }
        return groups[group]
