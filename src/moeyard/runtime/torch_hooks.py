"""torch's private shortcuts, each with the public call that serves a release without it.

They save microseconds on every eager call.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

Sizes = tuple[int, ...]


def _private(path: str, public: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return public


current_device: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
is_capturing: Callable[[], bool] = _private(
    "_C._cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)
# What torch's compiled graphs call. It skips the dispatcher.
_empty_on_current_gpu = _private("_C._dynamo.guards._empty_strided_cuda", None)


def allocator(device: torch.device) -> Callable[[Sizes, Sizes, torch.dtype], torch.Tensor]:
    """A function of a shape, strides and a dtype. It holds until the current device changes."""
    if _empty_on_current_gpu and (index := _gpu_index(device)) is not None and index == current_device():
        return _empty_on_current_gpu
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


@functools.cache  # a device makes its `type` anew each time, which is slower
def _gpu_index(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None


def mark_static_address(tensor: torch.Tensor) -> None:
    """Lets torch.compile's CUDA graphs write the tensor in place. It imports the compiler."""
    _private("_dynamo.mark_static_address", lambda _: None)(tensor)
