"""The ViT in torch: the one definition that training, export and the side-path share."""
