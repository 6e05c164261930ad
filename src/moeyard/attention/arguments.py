"""Argument checks that the attention ops share."""

import torch

from moeyard.runtime.checks import INDEX_DTYPES, check_tensor
from moeyard.runtime.plan import Plan

MOST_INDEX = (1 << 31) - 1  # kernels count pages, tokens and rows in 32 bits


def check_indices(plan: Plan, name: str, indices: object, shape: tuple[int | str, ...]) -> torch.Tensor:
    """`indices`, copied if its last axis is not dense."""
    tensor = check_tensor(name, indices, shape=shape, dtypes=INDEX_DTYPES)
    return tensor if tensor.stride(-1) == 1 else plan.contiguous(tensor)


def check_sinks(plan: Plan, sinks: torch.Tensor | None, heads: int) -> torch.Tensor | None:
    if sinks is None:
        return None
    return plan.contiguous(check_tensor("sinks", sinks, shape=(heads,), dtypes=[torch.float32]))


def scale_for_each(
    plan: Plan, name: str, scale: torch.Tensor | None, count: int, owner: str
) -> torch.Tensor | None:
    """`scale` as a view of `count` values."""
    if scale is None:
        return None
    check_tensor(name, scale, dtypes=[torch.float32])
    if scale.numel() not in (1, count):
        raise ValueError(f"{name} has {scale.numel()} values; expected 1, or {count}: one for each {owner}")
    return plan.reshaped(scale, scale.numel()).expand(count)
