"""Uninitialized tensors, in half the host time that `torch.empty` takes."""

import torch

from moeyard.runtime import watch

# What torch's compiled graphs call, with a shape, strides and a dtype. It skips the dispatcher.
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def is_current_gpu(device: torch.device) -> bool:
    return (index := device.index) is not None and index == torch._C._cuda_getDevice()


def empty_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if is_current_gpu(device) and not watch.current.get():
        return empty_on_current_gpu((rows, columns), (columns, 1), dtype)
    return torch.empty(rows, columns, dtype=dtype, device=device)
