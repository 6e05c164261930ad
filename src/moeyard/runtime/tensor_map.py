"""Descriptors for Hopper's tensor copy engine (TMA)."""

import ctypes
import functools
from collections.abc import Callable

import torch

from moeyard.runtime.arithmetic import round_up
from moeyard.runtime.driver import checked, cu, in_context
from moeyard.runtime.params import TensorMap

TENSOR_MAP_BYTES = 128
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2 policies of a copy, as in hopper.cuh

# Values of the driver's enums.
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


def tensor_map(tensor: torch.Tensor, box: tuple[int, ...], *, swizzle: int = 0) -> bytes:
    """Describes `tensor` for copies of `box` elements at a time, both in torch's order of axes.

    Kernels give coordinates the other way round, innermost first. The last axis must be dense, and
    the address and other strides multiples of 16 bytes. What lies outside the tensor reads as zero.
    `swizzle` is the span in bytes of the shared-memory swizzle: 0, 32, 64 or 128.
    """
    return encode(
        tensor.device, tensor.data_ptr(), tensor.element_size(), tensor.shape, tensor.stride(), box, swizzle
    )


@functools.lru_cache(maxsize=4096)
def encode(
    device: torch.device,
    address: int,
    element_bytes: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
) -> bytes:
    """`tensor_map` for a view that no tensor object describes. Strides count elements."""
    # An axis of length 1 may have any stride in torch, but the driver checks them all.
    byte_strides = [
        16 if size == 1 else step * element_bytes for size, step in zip(shape, strides, strict=True)
    ]
    buffer = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    descriptor = round_up(ctypes.addressof(buffer), TENSOR_MAP_BYTES)
    rank = len(shape)
    status = in_context(
        device,
        _encode_tiled(),
        ctypes.c_void_p(descriptor),
        _UNSIGNED_TYPES[element_bytes],
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*reversed(shape)),
        (ctypes.c_uint64 * rank)(*reversed(byte_strides[:-1])),
        (ctypes.c_uint32 * rank)(*reversed(box)),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLES[swizzle],
        _PROMOTE_128_BYTES,
        _FILL_WITH_ZEROS,
    )
    checked((cu.CUresult(status),))
    encoded = TensorMap(ctypes.string_at(descriptor, TENSOR_MAP_BYTES))
    encoded.address = address
    encoded.encode_at = lambda other: encode(device, other, element_bytes, shape, strides, box, swizzle)
    return encoded


@functools.cache
def _encode_tiled() -> Callable[..., int]:
    """The driver's own function: its binding returns a descriptor that lacks the alignment it asks for."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
