"""A cache of embeddings and adapters. Each is keyed on everything that it depends on, so processes can share it."""

import ast
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, lru_cache, partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np
import safetensors.numpy

from edge_cil.benchmark.protocol import FileKeys
from edge_cil.corruptions import corrupted_picture, parse_corruption
from edge_cil.training.loader import pixel_batches
from edge_cil.training.settings import TrainSettings
from edge_cil.training.trial import Trial
from edge_cil.training.worker import Advance, Identity, Worker
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import ImageLike
from edge_cil_runtime.model.files import Damaged, read_by_digest, write_by_digest
from edge_cil_runtime.model.manifest import Network, Preprocessing, digest_of
from edge_cil_runtime.model.photos import as_keys
from edge_cil_runtime.model.store import Arrays, Store, serialise
from edge_cil_runtime.threads import batched

SHARD = 4096  # images in one cache file; a stopped run loses at most this many
KEPT_PICTURES = 10_000  # decoded test pictures that are kept for the next adapter, which is 1.5 GB at 224 px
EMBEDDING_MODULES = ("edge_cil.corruptions", "edge_cil.training.worker")  # together with what they import
HEAD_MODULES = {
    "edge_cil_runtime.classify.classifier",
    "edge_cil_runtime.classify.fitting",
    "edge_cil_runtime.classify.heads",
    "edge_cil_runtime.snapshot",
}
NOT_OF_AN_ADAPTER = {
    "tasks",
    "method",
    "backbone",
    "first_adapter",
    "blocks",
    "trial",
}  # the network's key covers blocks


def key_of(*parts: object) -> str:
    """Key an embedding or an adapter. It outlasts a change to a head, but not to the code that computes it."""
    return digest_of(json.dumps([source_digest(*embedding_modules()), *parts], sort_keys=True).encode())


@cache
def embedding_modules() -> list[str]:
    """Follow the imports of EMBEDDING_MODULES through this project, but not into the heads."""
    found, waiting = set[str](), list(EMBEDDING_MODULES)
    while waiting:
        if (name := waiting.pop()) not in found | HEAD_MODULES:
            found.add(name)
            for node in ast.walk(ast.parse(Path(cast(str, import_module(name).__file__)).read_bytes())):
                if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("edge_cil"):
                    waiting.append(node.module)
    return sorted(found)


@cache
def source_digest(*names: str) -> str:
    """Return a digest of the source of these modules and packages."""
    origins = [Path(cast(str, import_module(name).__file__)) for name in names]
    files = [sorted(one.parent.rglob("*.py")) if one.stem == "__init__" else [one] for one in origins]
    return digest_of(b"".join(path.read_bytes() for path in chain(*files)))


def shown_picture(path: Path, preprocessing: Preprocessing, corruption: str | None) -> ImageLike:
    """Return a test image, corrupted as `eval` corrupts it."""
    return path if corruption is None else corrupted_picture(path, preprocessing, parse_corruption(corruption))


class ArrayCache:
    """Arrays by key, in a folder of files that never change. A damaged file's arrays are computed again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows: dict[str, np.ndarray] = {}
        for path in sorted(folder.glob("*.safetensors")):
            with suppress(Damaged):
                shard = safetensors.numpy.load(read_by_digest(path))
                self.rows.update(zip((key.tobytes().hex() for key in shard["keys"]), shard["rows"], strict=True))

    def put(self, keys: Sequence[str], rows: np.ndarray) -> None:
        packed = np.frombuffer(bytes.fromhex("".join(keys)), np.uint8).reshape(len(keys), -1)
        write_by_digest(self.folder, ".safetensors", serialise({"keys": packed, "rows": rows}))
        self.rows.update(zip(keys, rows, strict=True))


class CachedWorker(Worker):
    def __init__(self, folder: Path, keys: FileKeys, network: Network, weights: Arrays, norms: np.ndarray) -> None:
        super().__init__(network, weights, norms)
        self.keys = keys
        self._cache = lru_cache(None)(lambda kind, key: ArrayCache(folder / kind / key))
        self._test_pixels = lru_cache(KEPT_PICTURES)(partial(_test_pixels, network.preprocessing))

    def identify(self, paths: Sequence[Path], advance: Advance) -> list[Identity | EdgeCilError]:
        ids, looks = (self._cache(kind, key_of(self.network.preprocessing.digest())) for kind in ("keys", "looks"))
        new = [path for path in paths if self.keys[path] not in ids.rows]
        advance(len(paths) - len(new))
        found = dict(zip(new, super().identify(new, advance), strict=True))
        if read := {self.keys[path]: identity for path, identity in found.items() if isinstance(identity, tuple)}:
            looks.put(list(read), np.stack([one.look for one in read.values()]))
            ids.put(list(read), np.stack([as_keys([one.id, one.format_1_id]) for one in read.values()]))

        def cached(key: str) -> Identity:
            id_, format_1_id = ids.rows[key]
            return Identity(f"{id_:016x}", f"{format_1_id:016x}", looks.rows[key])

        return [found.get(path) or cached(self.keys[path]) for path in paths]

    def embed(self, paths: Sequence[Path], adapter: np.ndarray | None, advance: Advance) -> np.ndarray:
        compute = partial(super().embed, adapter=adapter, advance=advance)
        return self._fill(self._embeddings("train", adapter), paths, compute, advance)

    def embed_test(
        self, paths: Sequence[Path], adapter: np.ndarray | None, corruption: str | None, advance: Advance
    ) -> np.ndarray:
        def compute(new: Sequence[Path]) -> np.ndarray:
            batches = pixel_batches(new, partial(self._test_pixels, corruption))
            return np.concatenate(self.embed_here(batches, adapter, advance))

        return self._fill(self._embeddings("test", adapter, corruption), paths, compute, advance)

    def train(
        self,
        paths: Sequence[Path],
        labels: Sequence[int],
        means: np.ndarray | None,
        settings: TrainSettings,
        seed: int,
        advance: Advance,
    ) -> np.ndarray:
        recipe = {name: value for name, value in asdict(settings).items() if name not in NOT_OF_AN_ADAPTER}
        key = key_of(self.network.digest(), recipe, seed, [self.keys[path] for path in paths], labels)
        cache = self._cache("adapters", key)
        if key in cache.rows:
            advance(settings.epochs * len(paths))
        else:
            cache.put([key], super().train(paths, labels, means, settings, seed, advance)[None])
        return cache.rows[key]

    def try_adapter(self, paths: Sequence[Path], labels: np.ndarray, seed: int, advance: Advance) -> Trial:
        key = key_of(self.network.digest(), seed, [self.keys[path] for path in paths], labels.tolist())
        cache = self._cache("trials", key)
        if key not in cache.rows:
            first, is_promising = super().try_adapter(paths, labels, seed, lambda _: None)
            self._embeddings("train", None).put([self.keys[path] for path in paths], first)
            cache.put([key], np.array([[is_promising]]))
        return Trial(self.embed(paths, None, advance), bool(cache.rows[key][0]))

    def _embeddings(self, kind: str, adapter: np.ndarray | None, corruption: str | None = None) -> ArrayCache:
        """The frozen backbone's embeddings do not depend on the adapters, so every method shares them."""
        tuned = None
        if adapter is not None:
            tuned = self.network.tuning, Store.name_of({"adapter": adapter})
        return self._cache(kind, key_of(self.network.embedding_parts, tuned, corruption))

    def _fill(
        self,
        cache: ArrayCache,
        paths: Sequence[Path],
        compute: Callable[[Sequence[Path]], np.ndarray],
        advance: Advance,
    ) -> np.ndarray:
        new = {self.keys[path]: path for path in paths if self.keys[path] not in cache.rows}
        advance(len(paths) - len(new))
        for keys in batched(new, SHARD):
            cache.put(keys, compute([new[key] for key in keys]))
        return np.stack([cache.rows[self.keys[path]] for path in paths])


def _test_pixels(preprocessing: Preprocessing, corruption: str | None, path: Path) -> np.ndarray:
    return load_pixels(shown_picture(path, preprocessing, corruption), preprocessing)
