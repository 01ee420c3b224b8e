import numpy as np
import pytest
import timm
import torch

import edge_cil
from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.network import create_backbone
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
    network, weights, norms = import_backbone(TrainSettings(backbone=folder, method="simplecil"))
    assert network.backbone.timm is None
    config = source.pretrained_cfg
    pixels = torch.randint(256, (2, 224, 224, 3), dtype=torch.uint8)
    images = (pixels / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    ours = create_backbone(network, weights)(pixels, torch.tensor(norms))
    np.testing.assert_allclose(ours, source(images.permute(0, 3, 1, 2)), atol=2e-4)
    assert network.backbone.name == STYLES[style]


@pytest.mark.parametrize(
    ("name", "model_args", "tunable"),
    [
        ("test_convnext", {}, True),
        ("convnextv2_atto", {"depths": [1, 1, 2, 1]}, True),  # its MLPs are convolutions
        ("test_resnet", {}, False),
        ("test_efficientnet", {}, False),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [1, 1, 1, 1], "num_heads": [1] * 4}, False),
        ("vit_base_patch16_siglip_224", SMALL, False),
        ("vit_tiny_patch16_224", {**SMALL, "qk_norm": True}, False),
        ("vit_tiny_patch16_224", {**SMALL, "global_pool": "avg"}, False),
        ("deit_tiny_distilled_patch16_224", SMALL, False),
        ("vit_giant_patch14_dinov2", {**SMALL, "img_size": 56}, False),
        ("vit_tiny_patch16_224", SMALL, True),
    ],
)
@torch.no_grad()
def test_any_backbone_at_any_size_embeds_as_timm_does(tmp_path, name, model_args, tunable):
    _, folder = random_backbone(tmp_path, name, **model_args)
    network, weights, norms = import_backbone(TrainSettings(backbone=folder, size=112))
    assert (network.backbone.is_tunable, network.blocks > 0) == (tunable, tunable)
    assert network == Network.model_validate_json(network.model_dump_json())

    resized = {"img_size": 112} if "_patch" in name else {}
    source = timm.create_model(f"local-dir:{folder}", pretrained=True, **resized).eval()
    pixels, config = torch.randint(256, (2, 112, 112, 3), dtype=torch.uint8), source.pretrained_cfg
    images = ((pixels / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])).permute(0, 3, 1, 2)
    last = source.forward_features(images)
    if "convnext" in name:  # its three by three positions count by their distance from the middle
        along = torch.tensor([0.4111, 1, 0.4111])
        last = last * torch.outer(along, along) / along.mean() ** 2
    expected = source.forward_head(last, pre_logits=True)
    found = create_backbone(network, weights).encode(pixels, torch.tensor(norms), None, ("embedding", "patches"))
    assert found["embedding"].shape == (2, network.embedding_width)
    assert found["patches"].shape in [(2, side**2, network.patch_width) for side in (7, 8)]
    last = found["embedding"][:, : network.backbone.width]
    np.testing.assert_allclose(last, torch.layer_norm(expected, expected.shape[1:]), atol=1e-3)


def test_a_vit_can_be_cut_short_and_give_the_patches_of_several_blocks(tmp_path):
    _, folder = random_backbone(tmp_path, "vit_tiny_patch16_224", **{**SMALL, "depth": 4})
    network, weights, norms = import_backbone(TrainSettings(backbone=folder, size=64, depth=3, patch_blocks="1, 3"))
    found = create_backbone(network, weights).encode(torch.zeros(1, 64, 64, 3), torch.tensor(norms), None, ["patches"])
    assert (network.backbone.depth, found["patches"].shape) == (3, (1, 16, 96))
    with pytest.raises(edge_cil.EdgeCilError, match="patch blocks must be from 1 to 4"):
        import_backbone(TrainSettings(backbone=folder, patch_blocks="5"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "dpta"}, "has no adapters and no LayerNorm step, .* --method dpta needs an adapter"),
        ({"tuning": "vpt"}, "vpt needs a ViT with a class token"),
        ({"depth": 2}, "only for a ViT with a class token"),
    ],
)
def test_what_a_backbone_lacks_is_named_and_leaves_no_model(tmp_path, photos, options, cause):
    _, folder = random_backbone(tmp_path / "backbone", "test_resnet")
    with pytest.raises(edge_cil.EdgeCilError, match=cause):
        edge_cil.train(tmp_path / "model", photos / "first", backbone=folder, **options)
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
