"""RMSNorm with the residual add. A program holds one row."""

import torch
import triton
import triton.language as tl

from moeyard.runtime.arithmetic import next_power_of_two
from moeyard.runtime.plan import Plan

_COLUMNS_PER_WARP, _MOST_WARPS = 512, 16


@triton.jit
def rms_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    summed: tl.tensor,
    x_stride: int,
    residual_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.load(x + token * x_stride + columns, mask=inside, other=0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + token * residual_stride + columns, mask=inside, other=0).to(tl.float32)
        rounded = row.to(summed.dtype.element_ty)
        tl.store(summed + token * WIDTH + columns, rounded, mask=inside)
        row = rounded.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, axis=0) / WIDTH + eps)
    row *= tl.load(weight + columns, mask=inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, row.to(out.dtype.element_ty), mask=inside)


def launch(
    plan: Plan,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    out: torch.Tensor,
    summed: torch.Tensor | None,
) -> None:
    tokens, width = x.shape
    block = next_power_of_two(width)
    strides = x.stride(0), 0 if residual is None else residual.stride(0)
    warps = min(max(block // _COLUMNS_PER_WARP, 1), _MOST_WARPS)
    tensors = x, residual, weight, out, summed
    plan.launch_triton(rms_norm_kernel, (tokens,), *tensors, *strides, eps, width, block, num_warps=warps)
