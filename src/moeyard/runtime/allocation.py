"""Uninitialized tensors, in half the host time that `torch.empty` takes."""

from collections.abc import Callable

import torch

from moeyard.runtime import watch

Sizes = tuple[int, ...]
# What torch's compiled graphs call. It skips the dispatcher, and so any watch.
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def allocator(device: torch.device) -> Callable[[Sizes, Sizes, torch.dtype], torch.Tensor]:
    """A function of a shape, strides and a dtype. It holds until the current device changes."""
    if (
        (index := device.index) is not None
        and index == torch._C._cuda_getDevice()
        and not watch.current.get()
    ):
        return _empty_on_current_gpu
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
