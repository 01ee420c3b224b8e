"""The ViT in torch: the one definition that training, export and adaptation share."""

from collections.abc import Mapping

import numpy as np

from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network.baselines import SsfViT, VptViT
from edge_cil_runtime.network.device import best_device
from edge_cil_runtime.network.vit import ViT


def create_vit(network: Network, weights: Mapping[str, np.ndarray]) -> ViT:
    """Build the ViT for the network's tuning method, on the CPU."""
    return {"adapter": ViT, "vpt": VptViT, "ssf": SsfViT}[network.tuning](network, weights)


def load_vit(store: Store, network: Network) -> ViT:
    """Build a model's ViT from its stored weights, on the GPU if there is one."""
    return create_vit(network, store.get(network.backbone.weights)).to(best_device())
