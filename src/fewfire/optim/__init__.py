"""Optimisers for gradients that arrive late."""

from fewfire.optim._delayed import DelayedSGD, scale_to_batch

__all__ = ["DelayedSGD", "scale_to_batch"]
