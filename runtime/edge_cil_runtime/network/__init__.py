"""The backbones in torch: the one definition that training, export and adaptation share."""

from collections.abc import Mapping

import numpy as np

from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network.base import FrozenBackbone
from edge_cil_runtime.network.baselines import SsfViT, VptViT
from edge_cil_runtime.network.device import best_device
from edge_cil_runtime.network.timm_models import AnyTimmModel, ConvNeXt
from edge_cil_runtime.network.vit import ViT


def create_backbone(network: Network, weights: Mapping[str, np.ndarray]) -> FrozenBackbone:
    """Build the backbone for the network's architecture and tuning method, on the CPU."""
    if network.backbone.timm:
        return (ConvNeXt if network.backbone.is_tunable else AnyTimmModel)(network, weights)
    return {"adapter": ViT, "vpt": VptViT, "ssf": SsfViT}[network.tuning](network, weights)


def load_backbone(store: Store, network: Network) -> FrozenBackbone:
    """Build a model's backbone from its stored weights, on the GPU if there is one."""
    return create_backbone(network, store.get(network.backbone.weights)).to(best_device())
