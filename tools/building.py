"""The models, videos and site files that the tools measure."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import edge_cil
from edge_cil_runtime.classify.looks import LOOK_SIZE
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.sinks.video_writer import VideoWriter
from edge_cil_runtime.teach.editor import Editor
from edge_cil_runtime.teach.intake import jpeg_of_file

SMALL_BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@contextmanager
def work_folder(kept: Path | None = None) -> Iterator[Path]:
    """Give the folder that the user wants to keep for the next run, or else a temporary one."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = (kept or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Make a file or a folder unless it exists. An interrupted run leaves nothing half made under its name."""
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        shutil.rmtree(partial, ignore_errors=True)
        make(partial)
        partial.rename(path)
    return path


def exported_model(folder: Path, data: Any, target: str = "auto", **options: Any) -> Path:
    """Train a model with no adapters and export it, unless the folder exists. `options` are those of `train`."""

    def build(partial: Path) -> None:
        edge_cil.train(partial, data, epochs=0, **options)
        edge_cil.export(partial, target=target)

    return made_once(folder, build)


@contextmanager
def copy_of(model: Path | str) -> Iterator[Path]:
    with work_folder() as folder:
        yield shutil.copytree(model, folder / "model")


def remove_classes(model: Path) -> None:
    with Editor(Store(model)).write() as draft:
        for entry in draft.entries():
            draft.remove(entry.name)
        draft.commit("remove all classes")


def random_classes(model: Path, names: Iterable[str], photos: int) -> dict[str, np.ndarray]:
    """Return [photos, width] embeddings for each name, scattered around a centre of its own."""
    random, width = np.random.default_rng(0), Store(model).manifest().network.embedding_width
    return {name: random.normal(random.normal(size=width), 1, (photos, width)) for name in names}


def add_classes(model: Path, embeddings: Mapping[str, np.ndarray], files: Sequence[Path] = ()) -> None:
    """Add classes without running the backbone. With `files`, each photo is kept as a copy of one of them."""
    with Editor(Store(model)).write() as draft:
        random = np.random.default_rng(draft.manifest.revision)
        jpegs = [jpeg_of_file(file, draft.manifest.network.preprocessing) for file in files]
        draft.configure(keep_photos=bool(files) or None)
        for name, raw in embeddings.items():
            ids = [random.bytes(8).hex() for _ in raw]
            draft.add(name, Photos.of(ids, random.normal(size=(len(ids), LOOK_SIZE)), raw.astype(np.float32)))
            draft.keep(ids if jpegs else (), lambda id_: jpegs[int(id_, 16) % len(jpegs)])
        draft.commit("add synthetic classes")


def write_video(path: Path, pictures: Iterable[np.ndarray], fps: float) -> Path:
    with closing(VideoWriter(path, fps)) as writer:
        for number, picture in enumerate(pictures):
            writer.write(picture, number / fps)
    return path


def write_site(path: Path, cameras: Mapping[str, Mapping[str, Any]], **defaults: Any) -> Path:
    """Write a site file, from each camera's options and those that hold for all. None leaves an option out."""
    own = {f"cameras.{name}.{key}": value for name, camera in cameras.items() for key, value in camera.items()}
    options = {key: value for key, value in (defaults | own).items() if value is not None}
    path.write_text("".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in options.items()))
    return path
