"""Reads good and defective parts in MVTec AD's layout: `test/good`, `test/DEFECT` and `ground_truth/DEFECT`."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from edge_cil_runtime.images import JPEG_SUFFIXES, find_images, is_hidden, open_image
from edge_cil_runtime.teach.grades import GOOD_FOLDERS

TEST, MASKS = "test", "ground_truth"


@dataclass(frozen=True)
class Part:
    path: Path
    product: str  # the name of the folder that holds `test`
    defect: str | None  # the name of its folder; None for a good part
    masks: tuple[Path, ...] = ()  # where the defect is; MVTec LOCO has several for one photo

    def mask(self, size: tuple[int, int]) -> np.ndarray:
        """Return which pixels are defective, as [height, width] at this size."""
        defective = np.zeros(size[::-1], bool)
        for path in self.masks:
            levels = np.asarray(open_image(path).resize(size, Image.Resampling.NEAREST)).max(2)
            # Labels may be as low as 1, but a JPEG has noise around its edges.
            defective |= levels > (127 if path.suffix.lower() in JPEG_SUFFIXES else 0)
        return defective


def read_parts(data: str | os.PathLike[str]) -> list[Part]:
    """Return the test photos of one product's folder, of its `test` folder, or of a folder of products.

    The list is empty if the data has another layout.
    """
    root = Path(os.path.abspath(data))
    return _read_product(root) or [part for folder in _folders(root).values() for part in _read_product(folder)]


def _folders(parent: Path | None) -> dict[str, Path]:
    """Return the subfolders by their name in lower case."""
    paths = sorted(parent.iterdir()) if parent and parent.is_dir() else []
    return {path.name.casefold(): path for path in paths if path.is_dir() and not is_hidden(path.name)}


def _read_product(folder: Path) -> list[Part]:
    root = folder.parent if folder.name.casefold() == TEST else folder
    inside = _folders(root)
    kinds = _folders(inside.get(TEST, folder))
    if GOOD_FOLDERS.isdisjoint(kinds):
        return []
    parts, mask_folders = [], _folders(inside.get(MASKS))
    for kind, kind_folder in kinds.items():
        masks = _masks(mask_folders[kind]) if kind in mask_folders and kind not in GOOD_FOLDERS else {}
        defect = None if kind in GOOD_FOLDERS else kind_folder.name
        if kind != MASKS:
            parts += [
                Part(path, root.name, defect, masks.get(path.stem.casefold(), ())) for path in find_images(kind_folder)
            ]
    return parts


def _masks(folder: Path) -> dict[str, tuple[Path, ...]]:
    """Return the masks by their photo's name. A mask is NAME_mask.png, NAME.png, or any file in a folder NAME."""
    masks: dict[str, tuple[Path, ...]] = {}
    for path in find_images(folder):
        name = path.stem.casefold().removesuffix("_mask") if path.parent == folder else path.parent.name.casefold()
        masks[name] = (*masks.get(name, ()), path)
    return masks
