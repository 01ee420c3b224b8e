"""Changing what a model knows, without training."""
