"""Each form of the adapter array, against the same change made to timm's own modules."""

import numpy as np
import pytest
import timm
import torch

from edge_cil.training.settings import TrainSettings
from edge_cil_runtime.network import create_backbone
from tests.conftest import import_backbone, save_backbone

RANK = 3


def with_adapters(source, array):
    for block, rows in zip(source.blocks[-len(array) :], array, strict=True):
        seen = []
        block.norm2.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0]))

        def beside(_module, _inputs, output, rows=rows, seen=seen):
            hidden = torch.relu(seen.pop() @ rows[:RANK].T + rows[-1, :RANK])
            return output + 0.1 * (hidden @ rows[RANK : 2 * RANK] + rows[-2])

        block.mlp.register_forward_hook(beside)


def with_prompts(source, array):
    for block, prompts in zip(source.blocks[-len(array) :], array, strict=True):
        block.register_forward_pre_hook(lambda _, x, p=prompts: torch.cat([x[0], p.expand(len(x[0]), -1, -1)], 1))
        block.register_forward_hook(lambda _module, _inputs, output: output[:, :-RANK])


def with_ssf(source, array):
    def hook(module, rows, start, end):
        scale, shift = 1 + rows[start:end].flatten(), rows[13 + start : 13 + end].flatten()
        module.register_forward_hook(lambda _module, _inputs, output: output * scale + shift)

    if len(array) == len(source.blocks):
        hook(source.patch_embed, array[0], 0, 1)
    hook(source.norm, array[-1], 8, 9)
    for block, rows in zip(source.blocks[-len(array) :], array, strict=True):
        places = {"norm1": (1, 2), "attn.qkv": (2, 5), "attn.proj": (5, 6), "norm2": (6, 7), "mlp.fc2": (7, 8)}
        for name, bounds in {**places, "mlp.fc1": (9, 13)}.items():
            hook(block.get_submodule(name), rows, *bounds)


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize(("tuning", "tune"), [("adapter", with_adapters), ("vpt", with_prompts), ("ssf", with_ssf)])
@torch.no_grad()
def test_each_picture_gets_its_own_tuning_and_zeros_are_none(backbone, tuning, tune, blocks):
    network, weights, norms = import_backbone(
        TrainSettings(method="dpta", backbone=backbone, tuning=tuning, rank=RANK, blocks=blocks)
    )
    vit, norms = create_backbone(network, weights), torch.tensor(norms)
    torch.manual_seed(0)
    pixels, array = torch.randint(256, (2, 224, 224, 3)), 0.3 * torch.randn(network.adapter_shape)
    source = timm.create_model(f"local-dir:{backbone}", pretrained=True).eval()
    tune(source, array)
    expected, plain = source(pixels.permute(0, 3, 1, 2) / 127.5 - 1), vit(pixels, norms)
    assert (expected - plain).abs().max() > 0.05
    np.testing.assert_allclose(vit(pixels, norms, array[None]), expected, atol=1e-3)
    mixed = vit(pixels, norms, torch.stack([array, torch.zeros_like(array)]))
    np.testing.assert_allclose(mixed, torch.stack([expected[0], plain[1]]), atol=1e-3)


@pytest.mark.parametrize("depth", [1, 2, 5])
@torch.no_grad()
def test_patches_are_a_middle_blocks_tokens_and_are_computed_only_when_asked_for(tmp_path, depth):
    torch.manual_seed(0)
    shape = {"depth": depth, "embed_dim": 24, "num_heads": 2, "reg_tokens": 2}
    source = timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape).eval()
    network, weights, norms = import_backbone(
        TrainSettings(method="dpta", backbone=save_backbone(source, tmp_path, **shape))
    )
    vit, norms, pixels = create_backbone(network, weights), torch.tensor(norms), torch.randint(256, (2, 224, 224, 3))
    block = {1: 0, 2: 0, 5: 2}[depth]
    images = pixels.permute(0, 3, 1, 2) / 127.5 - 1
    [expected] = source.forward_intermediates(images, [block], norm=True, output_fmt="NLC", intermediates_only=True)
    both = vit.encode(pixels, norms, outputs=("embedding", "patches"))
    np.testing.assert_allclose(both["patches"], expected, atol=1e-4)
    assert torch.equal(both["embedding"], vit(pixels, norms))
    assert [list(vit.encode(pixels, norms, outputs=[name])) for name in both] == [["embedding"], ["patches"]]
