"""The network itself, in eager torch: the reference that every export is checked against."""

from collections.abc import Sequence

import numpy as np
import torch

from edge_cil_runtime.backends.base import Backend
from edge_cil_runtime.model.manifest import Network
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network.vit import ViT


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, vit: ViT) -> None:
        super().__init__(vit.network, "fp32")
        self.vit = vit

    @torch.inference_mode()
    def embed(self, pixels: np.ndarray, norms: np.ndarray, adapters: Sequence[np.ndarray | None]) -> np.ndarray:
        device = self.vit.mean.device
        stacked = None
        if any(adapter is not None for adapter in adapters):
            stacked = torch.tensor(
                np.stack([self.no_adapter if one is None else one for one in adapters]), device=device
            )
        pictures = torch.tensor(pixels, device=device).expand(len(adapters), -1, -1, -1)
        return self.vit(pictures, torch.tensor(norms, device=device), stacked).cpu().numpy()


def open_network(store: Store, network: Network) -> Backend:
    return TorchBackend(ViT.load(store, network))
