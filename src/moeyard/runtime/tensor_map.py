"""Descriptors for Hopper's tensor copy engine (TMA)."""

import ctypes
import functools

import torch

from moeyard.runtime.driver import checked, cu

TENSOR_MAP_BYTES = 128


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
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # binds the context to a thread that has not used CUDA yet
        descriptor = checked(
            cu.cuTensorMapEncodeTiled(
                cu.CUtensorMapDataType[f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"],
                len(shape),
                address,
                [cu.cuuint64_t(size) for size in reversed(shape)],
                [cu.cuuint64_t(step) for step in reversed(byte_strides[:-1])],
                [cu.cuuint32_t(size) for size in reversed(box)],
                [cu.cuuint32_t(1)] * len(shape),
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle[f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"],
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(descriptor.getPtr(), TENSOR_MAP_BYTES)
