"""Joins partial results by their lse. Decode's merge of split requests uses the same functions."""

import torch
import triton
import triton.language as tl

from moeyard.attention.triton_operands import LN2, LOWEST, block_of
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.plan import Plan


@triton.jit
def merge_row(
    values: tl.tensor,
    lses: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    opening_slots: tl.tensor,
    slot_rows: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    ways: tl.constexpr,
    are_states: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first piece is stored `opening_slots` further on. An empty piece's values may be anything.

    The lses of pieces are in base 2. Those of a caller's states are natural, and +inf marks an empty one too.
    """
    largest, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    sums = tl.zeros(columns.shape, tl.float32)
    for start in range(first, last + 1, ways):
        piece = start + tl.arange(0, ways)
        at = (piece + tl.where(piece == first, opening_slots, 0)).to(tl.int64) * slot_rows
        lse = tl.load(lses + at, mask=piece <= last, other=-float("inf"))
        if are_states:
            lse = tl.where(lse == float("inf"), -float("inf"), lse * (1 / LN2))
        mask = (piece <= last)[:, None] & (columns < width)[None, :]
        parts = tl.load(values + at[:, None] * width + columns[None, :], mask=mask, other=0.0).to(tl.float32)
        parts = tl.where((lse == -float("inf"))[:, None], 0.0, parts)
        raised = tl.maximum(largest, tl.max(lse))
        rescale, weights = tl.exp2(largest - raised), tl.exp2(lse - raised)
        largest, total = raised, total * rescale + tl.sum(weights)
        sums = sums * rescale + tl.sum(parts * weights[:, None], 0)
    return sums * tl.where(total == 0, 0.0, 1 / total), (largest + tl.log2(total)) * LN2


@triton.jit
def share_beside_sink(lse: tl.tensor, sink: tl.tensor) -> tl.tensor:
    """What is left of the softmax to the keys. A sink of -inf takes nothing, even from an empty row."""
    return tl.where(sink == -float("inf"), 1.0, 1 / (1 + tl.exp(sink - lse)))


@triton.jit
def store_row(
    results: tl.tuple,
    strides: tl.tuple,
    row: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
) -> None:
    tl.store(
        results[0] + row // heads * strides[0] + row % heads * strides[1] + columns,
        values,
        mask=columns < width,
    )
    tl.store(results[1] + row, lse, mask=tl.program_id(2) == 0)


@triton.jit(do_not_specialize=["count", "heads"], do_not_specialize_on_alignment=["sinks"])
def merge_states_kernel(
    out: tl.tensor,
    lse: tl.tensor,
    outs: tl.tensor,
    lses: tl.tensor,
    sinks: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(2) * block + tl.arange(0, block)
    merged, merged_lse = merge_row(
        outs + row * width, lses + row, 0, count - 1, 0, tl.num_programs(0), columns, width, 2, True
    )
    if sinks is not None:
        merged *= share_beside_sink(merged_lse, tl.load(sinks + row % heads))
    store_row((out, lse), (width, 0), row, columns, merged, merged_lse, 1, width)


def launch(
    plan: Plan,
    out: torch.Tensor,
    lse: torch.Tensor,
    outs: torch.Tensor,
    lses: torch.Tensor,
    sinks: torch.Tensor | None,
) -> None:
    width = outs.shape[-1]
    block = min(block_of(width), 512)
    grid, states = (lse.numel(), 1, ceil_div(width, block)), map(plan.contiguous, (outs, lses))
    plan.launch_triton(
        merge_states_kernel, grid, out, lse, *states, sinks, len(outs), lse.shape[1], width, block
    )
