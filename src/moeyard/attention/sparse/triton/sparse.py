"""The portable kernel: a program takes a tile of one token's heads, over one piece of its lists."""

from typing import Any

import torch
import triton
import triton.language as tl

from moeyard.attention.merge.triton.states import merge_row, share_beside_sink, store_row
from moeyard.attention.registry import HALF
from moeyard.attention.sparse.arguments import KeyList, SparseArguments
from moeyard.attention.sparse.space import Config, Problem
from moeyard.attention.sparse.triton.attend import attend_list, headroom
from moeyard.attention.sparse.triton.gather import list_length, load_query_parts
from moeyard.attention.triton_operands import LN2, LOWEST, Widths, block_of, readable
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.plan import Plan

_JOIN_WAYS = 8
_LEAST_PART = 16  # columns of the narrowest product
# Triton specializes on all that is in a tuple. These stay outside, so one kernel serves all their values.
_LIST_TENSORS = ("indices", "lengths", "table")
_LIST_SIZES = ("index_stride", "width", "index_end", "table_stride", "pages")


def _of_both_lists(names: tuple[str, ...]) -> list[str]:
    return [prefix + name for prefix in ("", "extra_") for name in names]


@triton.jit(
    do_not_specialize=["requests", "request_tokens", "splits", *_of_both_lists(_LIST_SIZES)],
    do_not_specialize_on_alignment=[
        "request_ids",
        "sinks",
        "q_scale",
        "kv_scale",
        *_of_both_lists(_LIST_TENSORS),
    ],
)
def sparse_kernel(
    q: tl.tuple,
    q_strides: tl.tuple,
    kv: tl.tuple,
    kv_strides: tl.tuple,
    indices: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    index_stride: tl.tensor,
    width: tl.tensor,
    index_end: tl.tensor,
    table_stride: tl.tensor,
    pages: tl.tensor,
    extra_kv: tl.tuple,
    extra_kv_strides: tl.tuple,
    extra_indices: tl.tensor,
    extra_lengths: tl.tensor,
    extra_table: tl.tensor,
    extra_index_stride: tl.tensor,
    extra_width: tl.tensor,
    extra_index_end: tl.tensor,
    extra_table_stride: tl.tensor,
    extra_pages: tl.tensor,
    results: tl.tuple,
    result_strides: tl.tuple,
    max_logits: tl.tensor,
    request_ids: tl.tensor,
    sinks: tl.tensor,
    q_scale: tl.tensor,
    kv_scale: tl.tensor,
    requests: tl.tensor,
    request_tokens: tl.tensor,
    splits: tl.tensor,
    log2_scale: tl.tensor,
    heads: tl.constexpr,
    rows: tl.constexpr,
    step: tl.constexpr,
    stages: tl.constexpr,
    widths: tl.tuple,
    product: tl.constexpr,
    lse_unit: tl.constexpr,
    parts: tl.constexpr,
) -> None:
    """`results` has a row of heads for each piece: the call's own results if lists are not split."""
    row_tiles: tl.constexpr = (heads + rows - 1) // rows
    piece = tl.program_id(0) // row_tiles
    token, head = (piece // splits).to(tl.int64), tl.program_id(0) % row_tiles * rows + tl.arange(0, rows)
    live = head < heads
    block: tl.constexpr = widths.latent_block // parts
    q_latent, q_rope, scale = load_query_parts(
        q[0] + token * q_strides[0] + head.to(tl.int64) * q_strides[1],
        q[1] + token * q_strides[2] + head.to(tl.int64) * q_strides[3],
        live,
        widths,
        parts,
        product,
    )
    value_scale = 1.0 if kv_scale is None else tl.load(kv_scale)
    scale *= log2_scale * value_scale * (1.0 if q_scale is None else tl.load(q_scale))

    request = token // request_tokens if request_ids is None else tl.load(request_ids + token).to(tl.int64)
    is_known = (request >= 0) & (request < requests)
    length = tl.where(is_known, list_length(lengths, token, width), 0)
    extra_length = (
        0 if extra_indices is None else tl.where(is_known, list_length(extra_lengths, token, extra_width), 0)
    )
    extra_start = tl.cdiv(length, step) * step  # the second list follows the first one's last step
    span = tl.cdiv(tl.cdiv(extra_start + extra_length, step), splits) * step
    start = (piece % splits * span).to(tl.int32)

    state = (
        tl.full([rows], LOWEST, tl.float32),
        tl.zeros([rows], tl.float32),
        (tl.zeros([rows, block], tl.float32),) * parts,
    )
    queries, entries = (q_latent, q_rope, scale), (start, tl.minimum(start + span, length))
    own = (indices + token * index_stride, index_end, request * table_stride, pages)
    state = attend_list(state, queries, kv, kv_strides, own, table, entries, widths, step, stages, product)
    if extra_indices is not None:
        entries = (tl.maximum(start - extra_start, 0), tl.minimum(start + span - extra_start, extra_length))
        extra = (
            extra_indices + token * extra_index_stride,
            extra_index_end,
            request * extra_table_stride,
            extra_pages,
        )
        state = attend_list(
            state,
            queries,
            extra_kv,
            extra_kv_strides,
            extra,
            extra_table,
            entries,
            widths,
            step,
            stages,
            product,
        )

    largest, total, sums = state
    log2_lse = largest + (tl.log2(total) - headroom(product))
    factor = tl.where(total == 0, 0.0, value_scale / total)
    if sinks is not None:
        factor *= share_beside_sink(log2_lse * LN2, tl.load(sinks + head, mask=live, other=0.0))
    piece, head = piece.to(tl.int64), head.to(tl.int64)
    for part in tl.static_range(parts):
        columns = part * block + tl.arange(0, block)[None, :]
        tl.store(
            results[0] + (piece * result_strides[0] + head * result_strides[1])[:, None] + columns,
            sums[part] * factor[:, None],
            mask=live[:, None] & (columns < widths.latent),
        )
    tl.store(results[1] + piece * heads + head, log2_lse * lse_unit, mask=live)
    if max_logits is not None:
        tl.store(
            max_logits + piece * heads + head, tl.where(total == 0, -float("inf"), largest * LN2), mask=live
        )


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["sinks"])
def join_kernel(
    results: tl.tuple,
    out_strides: tl.tuple,
    pieces: tl.tuple,
    sinks: tl.tensor,
    splits: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    ways: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    first = row // heads * splits * heads + row % heads
    merged, lse = merge_row(
        pieces[0] + first * width, pieces[1] + first, 0, splits - 1, 0, heads, columns, width, ways, False
    )
    if sinks is not None:
        merged *= share_beside_sink(lse, tl.load(sinks + row % heads))
    store_row(results, out_strides, row, columns, merged, lse, heads, width)


def launch(plan: Plan, call: SparseArguments, problem: Problem, config: Config) -> None:
    case, is_split = problem.case, config.splits > 1
    tokens, heads, width = call.out.shape
    results = final = (call.out, call.lse)
    if is_split:
        shape = (tokens * config.splits, heads)
        results = (plan.empty((*shape, width), torch.float32), plan.empty(shape, torch.float32))
    first = _operands(call.lists[0], case.arch)
    extra = _operands(call.lists[1], case.arch) if len(call.lists) > 1 else dict.fromkeys(first)
    # There the assembler would spill to make room for a second block, which shared memory cannot hold.
    registers = {"maxnreg": 255} if case.arch == "sm_120" else {}
    plan.launch_triton(
        sparse_kernel,
        (tokens * config.splits * ceil_div(heads, config.rows),),
        q=(call.q.latent, call.q.rope),
        q_strides=(*call.q.latent.stride()[:2], *call.q.rope.stride()[:2]),
        **first,
        **{f"extra_{name}": value for name, value in extra.items()},
        results=results,
        result_strides=results[0].stride()[:2],
        max_logits=call.max_logits,
        request_ids=call.request_ids,
        sinks=None if is_split else call.sinks,
        q_scale=call.q_scale,
        kv_scale=call.kv_scale,
        requests=1 if call.requests is None else call.requests,
        request_tokens=call.request_tokens,
        splits=config.splits,
        log2_scale=call.log2_scale,
        heads=heads,
        rows=config.rows,
        step=config.step,
        stages=config.stages,
        widths=Widths.of(case.widths),
        product=tl.float16 if case.cache in ("fp16", "fp8") else tl.bfloat16,
        lse_unit=1.0 if is_split else LN2.value,
        parts=_parts(problem, config),
        num_warps=config.warps,
        num_stages=config.stages,
        **registers,
    )
    if is_split:
        sizes = config.splits, heads, width, block_of(width), _JOIN_WAYS
        plan.launch_triton(
            join_kernel, (tokens * heads,), final, call.out.stride()[:2], results, call.sinks, *sizes
        )


def _parts(problem: Problem, config: Config) -> int:
    """Of the latent columns. Four match the scales of a 656-byte row."""
    # With Hopper's tile of 16-bit keys, the weights are held in registers once for each part.
    most = 2 if config.rows == 64 and problem.case.cache in HALF else 4
    return min(most, block_of(problem.case.widths[0]) // _LEAST_PART)


def _operands(keys: KeyList, arch: str) -> dict[str, Any]:
    kv, table = keys.kv, keys.block_table
    strides = (*kv.latent.stride()[:2], *kv.rope.stride()[:2])
    has_word_scales = kv.kind == "fp8_584" and kv.latent.storage_offset() % 4 == kv.latent.stride(0) % 4 == 0
    return {
        "kv": (readable(kv.latent, arch), readable(kv.rope, arch), kv.scales),
        "kv_strides": tuple(map(tl.constexpr, (*strides, keys.page_size, has_word_scales))),
        "indices": keys.indices,
        "lengths": keys.lengths,
        "table": table,
        "index_stride": keys.indices.stride(0),
        "width": keys.indices.shape[1],
        "index_end": keys.index_end,
        "table_stride": 0 if table is None else table.stride(0),
        "pages": len(kv.latent),
    }
