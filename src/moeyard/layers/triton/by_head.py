"""A product for each head. A program takes a tile of one head's result."""

import torch
import triton
import triton.language as tl

from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.plan import Plan

_TOKENS, _COLUMNS, _K_STEP = 16, 64, 64


@triton.jit(do_not_specialize=["tokens"])
def gemm_by_head_kernel(
    a: tl.tensor,
    w: tl.tensor,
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
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    head = tl.program_id(1).to(tl.int64)
    a += rows * a_token_stride + head * a_head_stride
    w += (head * N + columns) * K
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for first in range(0, K, K_STEP):
        k = first + tl.arange(0, K_STEP)
        left = tl.load(a + k[None, :], mask=(rows < tokens) & (k[None, :] < K), other=0)
        right = tl.load(w + k[:, None], mask=(columns < N) & (k[:, None] < K), other=0)
        total = tl.dot(left, right, total)
    out += rows * out_token_stride + head * out_head_stride
    tl.store(out + columns, total.to(out.dtype.element_ty), mask=(rows < tokens) & (columns < N))


def launch(plan: Plan, a: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> None:
    tokens, (heads, n, k) = len(a), w.shape
    grid = ceil_div(tokens, _TOKENS) * ceil_div(n, _COLUMNS), heads
    sizes = tokens, *a.stride()[:2], *out.stride()[:2], n, k
    plan.launch_triton(gemm_by_head_kernel, grid, a, w, out, *sizes, _TOKENS, _COLUMNS, _K_STEP)
