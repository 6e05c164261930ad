"""RoPE. A program turns some heads of one token."""

import torch
import triton
import triton.language as tl

from moeyard.runtime.arithmetic import ceil_div, next_power_of_two
from moeyard.runtime.plan import Plan

_HEADS = 16


@triton.jit(do_not_specialize=["heads", "table_rows"], do_not_specialize_on_alignment=["positions"])
def rope_kernel(
    rows: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    heads: int,
    table_rows: int,
    token_stride: int,
    head_stride: int,
    out_token_stride: int,
    out_head_stride: int,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + token).to(tl.int64)
    is_known = (position >= 0) & (position < table_rows) & (pair < PAIRS)
    table += position * (2 * PAIRS) + pair
    cos = tl.where(is_known, tl.load(table, mask=is_known).to(tl.float32), float("nan"))
    sin = tl.load(table + PAIRS, mask=is_known, other=0).to(tl.float32)

    first = 2 * pair if INTERLEAVED else pair
    second = first + 1 if INTERLEAVED else first + PAIRS
    inside = (head < heads) & (pair < PAIRS)
    rows += token * token_stride + head * head_stride
    x = tl.load(rows + first, mask=inside).to(tl.float32)
    y = tl.load(rows + second, mask=inside).to(tl.float32)
    out += token * out_token_stride + head * out_head_stride
    tl.store(out + first, (x * cos - y * sin).to(out.dtype.element_ty), mask=inside)
    tl.store(out + second, (y * cos + x * sin).to(out.dtype.element_ty), mask=inside)


def launch(
    plan: Plan,
    rows: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    interleaved: bool,
    out: torch.Tensor,
) -> None:
    tokens, heads, width = rows.shape
    sizes = heads, len(table), *rows.stride()[:2], *out.stride()[:2]
    constants = width // 2, interleaved, _HEADS, next_power_of_two(width // 2)
    grid = tokens, ceil_div(heads, _HEADS)
    plan.launch_triton(rope_kernel, grid, rows, positions, table, out, *sizes, *constants)
