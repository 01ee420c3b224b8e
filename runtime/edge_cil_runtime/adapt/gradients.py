"""A torch copy of the network, on which adaptation computes gradients while the engine answers frames."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from threading import Event
from time import perf_counter

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from edge_cil_runtime.classify.classifier import Classifier
from edge_cil_runtime.classify.heads import Head
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network import load_backbone
from edge_cil_runtime.probes import probe_pictures

ACTIVATION_BYTES = 75e6  # what one micro-batch may hold for its backward pass; a GPU allows a twentieth of its memory
CONTINUAL_LR = 0.005
CONTINUAL_SCALE = 30.0
MAX_GRADIENT = 5.0


class TrainableNetwork:
    """It always runs in fp32. Its values reach the engine only through `publish`."""

    def __init__(self, store: Store, classifier: Classifier, stop: Event | None = None) -> None:
        self.embedding_key, self._stop = classifier.manifest.embedding_key, stop or Event()
        self.backbone = load_backbone(store, classifier.manifest.network)
        self.device = self.backbone.mean.device
        self.stored = self.tensor(classifier.norms)
        self.adapter = None if classifier.first_adapter is None else self.tensor(classifier.first_adapter[None])
        network, on_gpu = classifier.manifest.network, self.device.type == "cuda"
        allowed = torch.cuda.get_device_properties(self.device).total_memory / 20 if on_gpu else ACTIVATION_BYTES
        # A block keeps about ten float32 copies of its features. Most blocks have a token for each 16 x 16 px.
        features = (network.preprocessing.size // 16) ** 2 * network.backbone.width
        self.micro_batch = max(1, int(allowed / (40 * network.backbone.depth * features)))
        # 0 is CUDA's lowest priority, so the engine's kernels go first.
        self._stream = torch.cuda.Stream(priority=0) if on_gpu else None

    @contextmanager
    def working(self) -> Iterator[None]:
        if self._stream:
            self._stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(self._stream), torch.inference_mode(False):
            yield

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)

    def head(self, classifier: Classifier) -> Head:
        tensors = {name: self.tensor(array) for name, array in classifier.head.to_arrays().items()}
        return type(classifier.head)(**tensors)

    def learner(self) -> "Learner":
        return Learner(self)

    def embed(self, pixels: Tensor, norms: Tensor) -> Tensor:
        """Only one micro-batch's activations are held; the others are computed again in the backward pass."""
        if self._stop.is_set():
            raise CancelledError
        *earlier, last = pixels.split(self.micro_batch)
        parts = [checkpoint(self.backbone, part, norms, self.adapter, use_reentrant=False) for part in earlier]
        return torch.cat([*parts, self.backbone(last, norms, self.adapter)])


def publish(values: Tensor) -> np.ndarray:
    """Return a copy, so that the engine never reads values that are still being changed."""
    if not values.isfinite().all():
        raise FloatingPointError("a step gave values that are not finite")
    return values.detach().cpu().numpy().copy()


def entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


class Learner:
    """The continual mode's step: each frame's entropy, minus the entropy of the batch's mean prediction."""

    def __init__(self, network: TrainableNetwork) -> None:
        self._network = network
        self._norms = nn.Parameter(network.stored.clone())
        self._optimizer = torch.optim.SGD([self._norms], CONTINUAL_LR, momentum=0.9)

    def step(self, pictures: np.ndarray, classifier: Classifier) -> np.ndarray:
        network = self._network
        with network.working():
            cosines = network.head(classifier).cosines(network.embed(network.tensor(pictures), self._norms))
            each = (CONTINUAL_SCALE * cosines).log_softmax(1)
            mean = each.logsumexp(0) - np.log(len(each))
            self._optimizer.zero_grad()
            (entropy(each).mean() - entropy(mean)).backward()
            nn.utils.clip_grad_norm_(self._norms, MAX_GRADIENT)
            self._optimizer.step()
            return publish(self._norms)


def time_step(store: Store, classifier: Classifier, batch: int = 16) -> float:
    """Return the seconds that one continual step takes, after one to warm up."""
    learner = TrainableNetwork(store, classifier).learner()
    probes = probe_pictures(classifier.manifest.network.preprocessing.size)
    learner.step(probes[:1], classifier)
    started = perf_counter()
    learner.step(np.resize(probes, (batch, *probes.shape[1:])), classifier)
    return perf_counter() - started
