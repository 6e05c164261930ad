"""Tensors as the Triton kernels take them."""

import contextlib

import torch

from moeyard.mla.layouts import FP8
from moeyard.runtime.arithmetic import next_power_of_two

_ARCHS_WITHOUT_FP8 = ("sm_80", "sm_86", "sm_87")
_LEAST_DOT_WIDTH = 16


def readable(tensor: torch.Tensor, arch: str) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and arch in _ARCHS_WITHOUT_FP8 else tensor


def block_of(width: int) -> int:
    return max(next_power_of_two(width), _LEAST_DOT_WIDTH)


def launching_on(device: torch.device) -> contextlib.AbstractContextManager:
    """Triton launches on the current device, whichever holds the tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
