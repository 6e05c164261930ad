"""Registers the ops as `torch.ops.moeyard.*`, which is what torch.compile puts in its graphs."""

from moeyard.library import layer, matmul, mla, moe, quant

__all__ = ["layer", "matmul", "mla", "moe", "quant"]
