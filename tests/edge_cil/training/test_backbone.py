import numpy as np
import pytest
import timm
import torch

import edge_cil
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.network.vit import ViT
from tests.conftest import import_backbone, save_backbone

SMALL = {"depth": 2, "embed_dim": 48, "num_heads": 3}
STYLES = {
    "plain": "vit_tiny_patch16_224.augreg_in21k",
    "dino": "vit_small_patch8_224.dino",
    "mae": "vit_base_patch16_224.mae",
    "clip": "vit_base_patch32_clip_224.laion2b",
    "clip with quick gelu": "vit_base_patch16_clip_quickgelu_224.openai",
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
    "dinov2 with registers": "vit_small_patch14_reg4_dinov2.lvd142m",
    "deit3": "deit3_small_patch16_224.fb_in1k",
}


def random_backbone(folder, name, **model_args):
    """Every parameter is random, so that no bias of 0 or layer scale of 1e-5 hides a mistake."""
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0, **model_args).eval()
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network, save_backbone(network, folder, **model_args)


@pytest.mark.parametrize("style", STYLES)
@torch.no_grad()
def test_forward_pass_equals_timms(tmp_path, style):
    source, folder = random_backbone(tmp_path, STYLES[style], **SMALL, img_size=224)
    network, weights, norms = import_backbone(TrainSettings(backbone=folder))
    config = source.pretrained_cfg
    pixels = torch.randint(256, (2, 224, 224, 3), dtype=torch.uint8)
    images = (pixels / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    ours = ViT(network, weights)(pixels, torch.tensor(norms))
    np.testing.assert_allclose(ours, source(images.permute(0, 3, 1, 2)), atol=2e-4)
    assert network.backbone.name == STYLES[style]


@pytest.mark.parametrize(
    ("name", "model_args", "cause"),
    [
        ("test_resnet", {}, "not a plain class-token ViT; try"),
        ("vit_base_patch16_siglip_224", SMALL, "not a plain class-token ViT; try"),
        ("vit_tiny_patch16_224", {**SMALL, "qk_norm": True}, "differs from timm's"),
        ("vit_tiny_patch16_224", {**SMALL, "global_pool": "avg", "fc_norm": False}, "differs from timm's"),
        ("vit_tiny_patch16_224", {**SMALL, "global_pool": "avg"}, "built differently"),
        ("vit_tiny_patch16_224", {**SMALL, "img_size": [224, 112]}, "built differently"),
        ("vit_tiny_patch16_224", {**SMALL, "pos_embed": "none"}, "built differently"),
        ("vit_tiny_patch16_224", {**SMALL, "in_chans": 1}, "built differently|cannot load"),
        ("deit_tiny_distilled_patch16_224", SMALL, "built differently"),
        ("vit_giant_patch14_dinov2", SMALL, "built differently"),
    ],
)
def test_another_kind_of_backbone_is_refused_and_leaves_no_model(tmp_path, photos, name, model_args, cause):
    _, folder = random_backbone(tmp_path / "backbone", name, **model_args)
    with pytest.raises(edge_cil.EdgeCilError, match=cause) as refusal:
        edge_cil.train(tmp_path / "model", photos / "first", backbone=folder)
    assert folder in str(refusal.value)
    assert not (tmp_path / "model").exists()


def test_a_folder_that_holds_no_backbone_is_named_in_one_line(tmp_path):
    with pytest.raises(edge_cil.EdgeCilError, match=rf"^cannot load backbone {tmp_path}: [^\n]+$"):
        import_backbone(TrainSettings(backbone=str(tmp_path)))


def test_tunings_that_the_backbone_cannot_hold_are_refused(tmp_path):
    _, folder = random_backbone(tmp_path, "vit_tiny_patch16_224", **SMALL, mlp_ratio=5)
    with pytest.raises(edge_cil.EdgeCilError, match="at most the backbone's width, 48"):
        import_backbone(TrainSettings(backbone=folder, rank=49))
    with pytest.raises(edge_cil.EdgeCilError, match="ssf needs an MLP of at most 4 times"):
        import_backbone(TrainSettings(backbone=folder, tuning="ssf"))
