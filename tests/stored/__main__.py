"""Store the models that today's format lacks. Keep those of older formats, because they must still load."""

import json
import shutil
import socket
import tempfile
from pathlib import Path

import timm
import torch

import edge_cil
from edge_cil.training import adapting
from edge_cil_runtime.model.manifest import FORMAT
from tests.conftest import TINY, save_backbone
from tests.stored import (
    INSPECTED,
    MISNAMED,
    PACKED,
    SIZE,
    TAUGHT,
    TRAINED,
    copy_stored,
    part,
    picture,
    pictures,
    scores,
    tray,
    write_pictures,
)

adapting.loss_ratio = lambda *_: 0.9  # these colours are too easy for an adapter to be worth running
socket.gethostname = lambda: "workstation"


def store_classes(out):
    with tempfile.TemporaryDirectory() as temporary:
        work, shape = Path(temporary), {"img_size": SIZE, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}
        torch.manual_seed(0)
        network = timm.create_model(TINY, num_classes=0, **shape)
        network.pretrained_cfg["tag"] = "random"
        for weight in network.parameters():
            if weight.ndim == 2:  # timm's own start is so small that the class token would hardly see the picture
                torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        for colour in TRAINED:
            write_pictures(work / "data" / colour, colour, 8)
        backbone = save_backbone(network, work / "backbone", **shape)
        edge_cil.train(work / "model", work / "data", backbone=backbone, epochs=3, rank=2)
        edge_cil.export(work / "model", out=out / "model", target="onnxruntime", precision="fp32", with_photos=True)
        with edge_cil.load(out / "model") as model:
            model.teach(MISNAMED, [*pictures(TAUGHT), picture("pink", 0)])
            model.rename(MISNAMED, TAUGHT)
            model.forget(TAUGHT, picture("pink", 0))
            expected = {"stored": scores(model)}
        with edge_cil.load(shutil.copytree(out / "model", work / "copy")) as model:
            model.teach(PACKED, pictures(PACKED))
            model.pack(out / "classes.pack", [PACKED], with_photos=True)
            expected["merged"] = scores(model)
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def store_boxes(out):
    with edge_cil.load(copy_stored(out / "model", FORMAT)) as model:
        model.teach_boxes([tray(0)])
        model.purge()


def store_inspection(out):
    with edge_cil.load(copy_stored(out / "model", FORMAT)) as model:
        model.teach(INSPECTED, [part(number) for number in range(6)], inspect=True)
        model.teach(INSPECTED, part(6, stained=True), defective=True)
        model.pack(out / "classes.pack", [INSPECTED])
        model.purge()


for suffix, store in {"": store_classes, "-boxes": store_boxes, "-inspection": store_inspection}.items():
    if not (folder := Path(__file__).parent / f"format-{FORMAT}{suffix}").exists():
        folder.mkdir()
        store(folder)
        (folder / "model" / ".lock").unlink(missing_ok=True)
