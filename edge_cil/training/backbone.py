"""Load a timm model as a backbone, and check that our network computes the same embeddings from its weights."""

import inspect
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edge_cil.training.settings import DEFAULT_BACKBONE, DEFAULT_SIZE, TrainSettings
from edge_cil.training.vit_weights import convert_vit, describe_vit
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.model.manifest import SSF_ROWS, Backbone, Network, Preprocessing, TimmModel
from edge_cil_runtime.model.store import Arrays, Store
from edge_cil_runtime.network import create_backbone
from edge_cil_runtime.network.baselines import EXPAND
from edge_cil_runtime.network.timm_models import features_of, layer_norms
from edge_cil_runtime.probes import probe_pictures

TOLERANCE = 1e-3  # the largest error allowed, as a fraction of the embedding's length
POOLING_SPREAD = 0.25  # what a picture is of tends to be near its middle; the mean patch still covers all of it
PATCH_STRIDE = 16  # the patch features of a backbone with several scales are those of this one
# What goes wrong when a model is built differently from what a converter expects.
MISFITS = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, StopIteration, TypeError, ValueError)


@dataclass(frozen=True)
class Pretrained:
    backbone: Backbone
    preprocessing: Preprocessing  # as timm gives it
    weights: Arrays
    norms: np.ndarray
    patch_blocks: tuple[int, ...] = ()

    def network(self, settings: TrainSettings) -> Network:
        backbone, preprocessing, cascade = self.backbone, self.preprocessing, settings.method == "cascade"
        self._check_it_can_hold(settings)
        if settings.preprocessing == "papers":
            preprocessing = Preprocessing(size=preprocessing.size, mean=(0, 0, 0), std=(1, 1, 1), crop=0.875)
        # A ConvNeXt's early blocks have so many positions that their adapters would slow down every pass.
        blocks = settings.blocks or (math.ceil(2 * backbone.depth / 3) if cascade and backbone.timm else backbone.depth)
        return Network(
            backbone=backbone,
            preprocessing=preprocessing,
            tuning=settings.tuning,
            rank=settings.rank,
            blocks=min(blocks, backbone.depth) if backbone.is_tunable else 0,
            patch_blocks=self.patch_blocks,
            # The published methods use the last features alone, and several patch blocks would be too wide to add.
            # Small convolutional networks gain most from their middle.
            mean_patch=(1 if backbone.is_tunable else 2) if cascade and len(self.patch_blocks) < 2 else 0,
            pooling_spread=POOLING_SPREAD if cascade and backbone.timm and backbone.is_tunable else 0,
        )

    def _check_it_can_hold(self, settings: TrainSettings) -> None:
        backbone = self.backbone
        if not backbone.is_tunable and (settings.first_adapter or settings.method == "dpta"):
            needs = "--first-adapter" if settings.method in ("cascade", "simplecil") else f"--method {settings.method}"
            raise EdgeCilError(f"{backbone.limitation}; {needs} needs an adapter, so try {DEFAULT_BACKBONE}")
        if backbone.timm and settings.tuning != "adapter":
            raise EdgeCilError(f"{settings.tuning} needs a ViT with a class token, and {backbone.name} is not one")
        if settings.rank > backbone.width:
            raise EdgeCilError(f"rank must be at most the backbone's width, {backbone.width}, not {settings.rank}")
        most = SSF_ROWS - EXPAND
        if settings.tuning == "ssf" and len(self.weights["blocks.0.expand.bias"]) > most * backbone.width:
            raise EdgeCilError(f"ssf needs an MLP of at most {most} times the backbone's width")


@dataclass(frozen=True)
class LoadedModel:
    """A model as timm has loaded it."""

    model: Any
    name: str
    architecture: str
    arguments: dict[str, Any]  # what `timm.create_model` needs to build it again
    preprocessing: Preprocessing

    def test_pictures(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two pictures as our network takes them, and as timm's does."""
        pixels = torch.from_numpy(probe_pictures(self.preprocessing.size)[1:3])
        images = (pixels / 255 - torch.tensor(self.preprocessing.mean)) / torch.tensor(self.preprocessing.std)
        return pixels, images.permute(0, 3, 1, 2)


@torch.no_grad()
def load_pretrained(
    name: str, size: int | None = None, depth: int | None = None, patch_blocks: Sequence[int] | None = None
) -> Pretrained:
    """Load a backbone by its timm name, or from a folder in timm's format.

    `size` is the input's side in pixels. The other two are for a ViT: `depth` keeps only its first blocks, and
    `patch_blocks` are the blocks that give the patch features, counted from 1.
    """
    source = _load(name, size)
    if depth and hasattr(source.model, "blocks"):
        source.model.blocks = source.model.blocks[:depth]
    pixels, images = source.test_pictures()
    try:
        expected = source.model.forward_head(source.model.forward_features(images), pre_logits=True)
    except MISFITS as error:
        raise EdgeCilError(
            f"backbone {name} cannot take pictures of {len(pixels[0])} px: {_first_line(error)}"
        ) from error
    converters: list[Callable[[LoadedModel, int], Pretrained]] = [
        _as_vit,
        _as_convnext,
        _with_middle_patches,
        _as_it_is,
    ]
    for convert in converters:  # from the one that offers the most
        with suppress(*MISFITS):
            pretrained = convert(source, expected.shape[1])
            network = pretrained.network(TrainSettings(method="simplecil", rank=1))
            found = create_backbone(network, pretrained.weights)(pixels, torch.from_numpy(pretrained.norms))
            if (found - expected).norm() < TOLERANCE * expected.norm():
                break
    else:
        raise EdgeCilError(f"backbone {name} cannot be used: it does not turn a picture into one embedding")
    if not depth and not patch_blocks:
        return pretrained
    if pretrained.backbone.timm:
        raise EdgeCilError(f"depth and patch blocks are only for a ViT with a class token, and {name} is not one")
    if not set(patch_blocks or ()) <= set(range(1, pretrained.backbone.depth + 1)):
        raise EdgeCilError(f"patch blocks must be from 1 to {pretrained.backbone.depth}, not {patch_blocks}")
    return replace(pretrained, patch_blocks=tuple(sorted(set(patch_blocks or ()))))


def _load(backbone: str, size: int | None) -> LoadedModel:
    timm, local = require("timm", "train"), Path(backbone).is_dir()
    try:
        model = timm.create_model(f"local-dir:{backbone}" if local else backbone, pretrained=True, num_classes=0)
        config = model.pretrained_cfg
        name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
        arguments = json.loads(Path(backbone, "config.json").read_bytes()).get("model_args", {}) if local else {}
        own_size = arguments.get("img_size", config["input_size"][-1])
        size = size or (DEFAULT_SIZE if name == DEFAULT_BACKBONE else int(np.max(own_size)))
        takes_size = any("img_size" in inspect.signature(kind).parameters for kind in type(model).__mro__[:-1])
        if size != own_size and takes_size:
            arguments = {**arguments, "img_size": size}  # timm then resamples the position embeddings
            model = timm.create_model(
                f"local-dir:{backbone}" if local else backbone, pretrained=True, num_classes=0, img_size=size
            )
    except Exception as error:  # timm passes on whatever the hub client or a file reader raises
        raise EdgeCilError(f"cannot load backbone {backbone}: {_first_line(error)}") from error
    preprocessing = Preprocessing(size=size, mean=config["mean"], std=config["std"])
    return LoadedModel(model.eval(), name, config["architecture"], arguments, preprocessing)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _pretrained(source: LoadedModel, weights: Arrays, norms: np.ndarray, **fields: Any) -> Pretrained:
    digests: dict[str, Any] = {"weights": Store.name_of(weights), "norms": Store.name_of({"norms": norms})}
    return Pretrained(Backbone(name=source.name, **digests, **fields), source.preprocessing, weights, norms)


def _as_vit(source: LoadedModel, width: int) -> Pretrained:
    model = source.model
    return _pretrained(source, *convert_vit(model), width=width, depth=len(model.blocks), **describe_vit(model))


def _as_convnext(source: LoadedModel, width: int) -> Pretrained:
    model = source.model
    rows = [row.numpy() for norm in layer_norms(model).values() for row in (norm.weight, norm.bias)]
    if type(model).__name__ != "ConvNeXt" or not rows:
        raise TypeError
    depths = [len(stage.blocks) for stage in model.stages]
    described = TimmModel(
        architecture=source.architecture,
        arguments=source.arguments,
        norm_widths=tuple(map(len, rows)),
        patch_width=model.feature_info[-2]["num_chs"],
    )
    norms = np.stack([np.pad(row, (0, width - len(row))) for row in rows])
    pretrained = _pretrained(source, _weights_of(model), norms, width=width, depth=sum(depths), timm=described)
    return replace(pretrained, patch_blocks=(sum(depths[:-1]),))


def _with_middle_patches(source: LoadedModel, width: int) -> Pretrained:
    _, maps = source.model.forward_intermediates(source.test_pictures()[1][:1])
    wanted = source.preprocessing.size / PATCH_STRIDE

    def distance(level: int) -> tuple[float, float]:
        """Of several maps with the same stride, the best is two thirds of the way through the network."""
        return abs(math.log(maps[level].shape[-1] / wanted)), abs(level + 1 - 2 * len(maps) / 3)

    return _as_it_is(source, width, min(range(len(maps)), key=distance))


def _as_it_is(source: LoadedModel, width: int, level: int | None = None) -> Pretrained:
    _, patches = features_of(source.model, source.test_pictures()[1][:1], level)
    described = TimmModel(
        architecture=source.architecture, arguments=source.arguments, patch_level=level, patch_width=patches.shape[2]
    )
    unused_norms = np.zeros((1, width), np.float32)
    return _pretrained(source, _weights_of(source.model), unused_norms, width=width, depth=1, timm=described)


def _weights_of(model: torch.nn.Module) -> Arrays:
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}
