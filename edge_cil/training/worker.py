"""The three heavy jobs of training. Under `torchrun`, rank 0 starts each job, and every rank does a part of it."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge_cil.training import ranks
from edge_cil.training.adapter import embed_batches, train_adapter
from edge_cil.training.loader import WORKERS, plain_batches
from edge_cil.training.settings import TrainSettings
from edge_cil.training.trial import Trial, try_adapter
from edge_cil_runtime.classify.looks import look_of
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.model.store import Arrays
from edge_cil_runtime.network import create_backbone
from edge_cil_runtime.network.device import best_device
from edge_cil_runtime.teach.intake import decode_photo
from edge_cil_runtime.threads import ordered_map

Advance = Callable[[float], None]  # advances a progress bar by a number of images


class Identity(NamedTuple):
    id: str
    format_1_id: str
    look: np.ndarray  # the image's statistics


class Worker:
    def __init__(self, network: Network, weights: Arrays, norms: np.ndarray) -> None:
        with ranks.ordering((None, network, weights, norms)):
            self.network, self.norms = network, norms
            self.backbone = create_backbone(network, weights).to(best_device())

    def identify(self, paths: Sequence[Path], advance: Advance) -> list[Identity | EdgeCilError]:
        """Return each image's ids and statistics, or the reason why it cannot be read."""

        def identify(path: Path) -> Identity | EdgeCilError:
            try:
                photo = decode_photo(path, self.network.preprocessing)
            except EdgeCilError as error:
                return error
            return Identity(photo.id, photo.format_1_id, look_of(photo.pixels))

        with ranks.ordering(("identify", paths)):
            ids = []
            for id_ in ordered_map(identify, ranks.share(paths), WORKERS, 4 * WORKERS):
                ids.append(id_)
                advance(ranks.COUNT)
            return ranks.gather(ids)

    def embed(self, paths: Sequence[Path], adapter: np.ndarray | None, advance: Advance) -> np.ndarray:
        with ranks.ordering(("embed", paths, adapter)):
            batches = plain_batches(ranks.share(paths), self.network.preprocessing)
            own = self.embed_here(batches, adapter, lambda images: advance(ranks.COUNT * images))
            return np.concatenate(ranks.gather(own))

    def train(
        self,
        paths: Sequence[Path],
        labels: Sequence[int],
        means: np.ndarray | None,
        settings: TrainSettings,
        seed: int,
        advance: Advance,
    ) -> np.ndarray:
        with ranks.ordering(("train", paths, labels, means, settings, seed)):
            return train_adapter(self.backbone, self.norms, paths, labels, means, settings, seed, advance)

    def try_adapter(self, paths: Sequence[Path], labels: np.ndarray, seed: int, advance: Advance) -> Trial:
        batches = plain_batches(paths, self.network.preprocessing)
        return try_adapter(self.backbone, self.norms, batches, labels, seed, advance)

    def embed_here(
        self, batches: Iterable[np.ndarray], adapter: np.ndarray | None, advance: Advance
    ) -> list[np.ndarray]:
        """Embed batches of network inputs on this rank alone."""
        embedded = []
        for batch in embed_batches(self.backbone, self.norms, batches, adapter):
            embedded.append(batch)
            advance(len(batch))
        return embedded


def join_ranks() -> None:
    """Return on rank 0 only. The other ranks serve it until it exits, and never read the model or the backbone."""
    ranks.connect()
    if ranks.RANK == 0:
        return
    worker: Any = None
    for job, *arguments in ranks.orders():
        if job is None:
            worker = Worker(*arguments)
        else:
            getattr(worker, job)(*arguments, lambda _: None)
    raise SystemExit
