"""A product for each head. A program takes a tile of one head's result."""

import torch
import triton
import triton.language as tl

from moeyard.matmul.weight import Weight
from moeyard.moe.spec import data_and_scales
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.plan import Plan

_TOKENS, _COLUMNS, _K_STEP = 16, 64, 64  # so a step's weights share one scale
_SCALE_BLOCK = tl.constexpr(128)


@triton.jit
def _e4m3_values(codes: tl.tensor) -> tl.tensor:
    """Moved into an fp16, a byte spells its value over 256. Not every GPU has the type."""
    wide = codes.to(tl.uint16)
    bits = tl.where(wide & 0x7F == 0x7F, 0x7FFF, (wide & 0x80) << 8 | (wide & 0x7F) << 7)
    return 256 * bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def gemm_by_head_kernel(
    a: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor | None,
    out: tl.tensor,
    tokens: int,
    a_token_stride: int,
    a_head_stride: int,
    out_token_stride: int,
    out_head_stride: int,
    N: tl.constexpr,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K_STEP: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(N, COLUMNS)
    rows = (tl.program_id(0) // column_tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    first_column = tl.program_id(0) % column_tiles * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    head = tl.program_id(1).to(tl.int64)
    a += rows * a_token_stride + head * a_head_stride
    w += (head * N + columns) * K
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for first in range(0, K, K_STEP):
        k = first + tl.arange(0, K_STEP)
        left = tl.load(a + k[None, :], mask=(rows < tokens) & (k[None, :] < K), other=0)
        right = tl.load(w + k[:, None], mask=(columns < N) & (k[:, None] < K), other=0)
        if scales is not None:
            scale_row = head * tl.cdiv(N, _SCALE_BLOCK) + first_column // _SCALE_BLOCK
            scale = tl.load(scales + scale_row * tl.cdiv(K, _SCALE_BLOCK) + first // _SCALE_BLOCK)
            right = (_e4m3_values(right) * scale).to(left.dtype)
        total = tl.dot(left, right, total)
    out += rows * out_token_stride + head * out_head_stride
    tl.store(out + columns, total.to(out.dtype.element_ty), mask=(rows < tokens) & (columns < N))


def launch(plan: Plan, a: torch.Tensor, w: Weight, out: torch.Tensor) -> None:
    tokens, (heads, n, k) = len(a), w.shape
    grid = ceil_div(tokens, _TOKENS) * ceil_div(n, _COLUMNS), heads
    sizes = tokens, *a.stride()[:2], *out.stride()[:2], n, k
    data, scales = data_and_scales(w)
    if scales is not None:
        data, scales = data.view(torch.uint8), plan.contiguous(scales)
    operands = a, plan.contiguous(data), scales, out
    plan.launch_triton(gemm_by_head_kernel, grid, *operands, *sizes, _TOKENS, _COLUMNS, _K_STEP)
