"""CIFAR-100, from torchvision's download into class folders."""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from PIL import Image
from torchvision.datasets import CIFAR100

from edge_cil.console import progress
from edge_cil_runtime.errors import EdgeCilError


def download_cifar100(folder: Path) -> None:
    """The folder appears only once it is complete. An existing folder is left as it is."""
    if folder.exists() and any(folder.iterdir()):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
        try:
            with redirect_stdout(sys.stderr):
                splits = {name: CIFAR100(scratch, train=name == "train", download=True) for name in ("train", "test")}
        except (OSError, RuntimeError) as error:
            raise EdgeCilError(f"cannot download CIFAR-100: {error}") from error
        images = Path(scratch, "images")
        with progress("unpacking", sum(map(len, splits.values()))) as advance:
            for name, split in splits.items():
                for index, (pixels, label) in enumerate(zip(split.data, split.targets, strict=True)):
                    path = images / name / split.classes[label] / f"{index:05}.png"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(pixels).save(path)
                    advance(1)
        images.replace(folder)
