"""The indexer's scores. A program takes one group of tokens (groups.py), and every n-th tile of its keys."""

import torch
import triton
import triton.language as tl

from moeyard.attention.cache.layouts import FP8
from moeyard.attention.decode.triton.attend import widened
from moeyard.attention.decode.triton.requests import queries_of
from moeyard.attention.indexer.arguments import WIDTH, ScoreArguments, Window
from moeyard.attention.indexer.groups import group_numbers, group_size, padded_heads
from moeyard.attention.triton_operands import readable
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.plan import Plan

_WIDTH = tl.constexpr(WIDTH)
_TILE = 64
_PROGRAMS_PER_SM = 8
_COUNTS = ["tokens", "batch", "max_queries", "capacity", "columns", "first_token", "end_token", "first_group"]
_INDICES = ["table", "seq_lens", "qo_indptr", "lengths"]


@triton.jit
def _find_group(
    number: tl.tensor,
    qo_indptr: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    max_queries: tl.tensor,
    size: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its request, its first token, and the end of the request's tokens."""
    if qo_indptr is None:
        request = number // tl.cdiv(max_queries, size)
        start, count = queries_of(qo_indptr, request, tokens, max_queries)
        in_request = number % tl.cdiv(max_queries, size)
    else:
        request, beyond = number * 0, batch
        while beyond - request > 1:
            middle = (request + beyond) // 2
            is_reached = middle + queries_of(qo_indptr, middle, tokens, max_queries)[0] // size <= number
            request, beyond = tl.where(is_reached, middle, request), tl.where(is_reached, beyond, middle)
        start, count = queries_of(qo_indptr, request, tokens, max_queries)
        in_request = number - request - start // size
    end = (start + count).to(tl.int32)
    return request, tl.where(in_request < 0, end, start + in_request * size).to(tl.int32), end


@triton.jit(
    do_not_specialize=[*_COUNTS, "pages", "table_stride", "scores_stride"],
    do_not_specialize_on_alignment=[*_INDICES, "weights", "scores", "visible_out"],
)
def index_scores_kernel(
    q: tl.tensor,
    q_strides: tl.tuple,
    weights: tl.tensor,
    weights_strides: tl.tuple,
    cache_keys: tl.tensor,
    cache_scales: tl.tensor,
    page_stride: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    seq_lens: tl.tensor,
    qo_indptr: tl.tensor,
    lengths: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    visible_out: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    max_queries: tl.tensor,
    capacity: tl.tensor,
    columns: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    first_group: tl.tensor,
    causal: tl.constexpr,
    heads: tl.constexpr,
    head_block: tl.constexpr,
    size: tl.constexpr,
    page_size: tl.constexpr,
    tile: tl.constexpr,
    fp8_product: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    # ---- The group's tokens, and how many keys each sees
    number = first_group + tl.program_id(0)
    request, first, end = _find_group(number, qo_indptr, tokens, batch, max_queries, size)
    token = first + tl.arange(0, size)
    is_live = (token >= first_token) & (token < tl.minimum(end, end_token))
    context = tl.minimum(tl.maximum(tl.load(seq_lens + request).to(tl.int64), 0), capacity)
    seen = context - (end - 1 - token) * causal
    if lengths is not None:
        seen = tl.minimum(seen, tl.load(lengths + token, mask=is_live, other=0))
    visible = tl.where(is_live, tl.minimum(tl.maximum(seen, 0), columns), 0).to(tl.int32)
    if visible_out is not None:
        tl.store(visible_out + (token - first_token), visible, mask=is_live & (tl.program_id(1) == 0))
    most_visible = tl.max(visible)
    if tl.program_id(1) * tile >= most_visible:
        return

    # ---- Its queries: a column of the product for each head of each token
    column, channel = tl.arange(0, size * head_block), tl.arange(0, _WIDTH)
    owner, head = (first + column // head_block).to(tl.int64), (column % head_block).to(tl.int64)
    is_real = (owner < end) & (head < heads)
    q_rows = q + owner * q_strides[0] + head * q_strides[1]
    queries = tl.load(q_rows[None, :] + channel[:, None], mask=is_real[None, :], other=0.0)
    if not fp8_product:
        queries = widened(queries)
    weight = tl.load(
        weights + owner * weights_strides[0] + head * weights_strides[1], mask=is_real, other=0.0
    )

    # ---- Its keys
    table += request.to(tl.int64) * table_stride
    page_words = page_stride // 4  # exact; it lets Triton copy unaligned pages in words, not bytes
    out_rows = scores + (token - first_token).to(tl.int64) * scores_stride
    for start in tl.range(
        tl.program_id(1) * tile, most_visible, tl.num_programs(1) * tile, num_stages=stages
    ):
        position = start + tl.arange(0, tile)
        if page_size % tile == 0:
            page = tl.load(table + start // page_size).to(tl.int64)
            row = start % page_size + tl.arange(0, tile)
        else:
            page = tl.load(table + position // page_size, mask=position < most_visible, other=0).to(tl.int64)
            row = position % page_size
        is_present = (position < most_visible) & (page >= 0) & (page < pages)
        key_rows = cache_keys + page * page_words * 4 + row.to(tl.int64) * _WIDTH
        keys = tl.load(key_rows[:, None] + channel[None, :], mask=is_present[:, None], other=0.0)
        scale = tl.load(cache_scales + page * page_words + row, mask=is_present, other=0.0)
        if not fp8_product:
            keys = widened(keys).to(queries.dtype)
        logits = tl.dot(keys, queries)
        terms = (logits + tl.abs(logits)) * weight[None, :]  # twice the relu, and it keeps a NaN
        sums = tl.sum(tl.reshape(terms, [tile, size, head_block]), 2) * (0.5 * scale)[:, None]
        tl.store(out_rows[None, :] + position[:, None], sums, mask=position[:, None] < visible[None, :])


def launch(plan: Plan, call: ScoreArguments, window: Window) -> None:
    info = plan.info
    q, keys = readable(call.q, info.arch), readable(call.cache.keys.view(FP8), info.arch)
    size = group_size(call, 128 if info.arch == "sm_90" else 64)
    numbers = group_numbers(call, window, size)
    ways = min(ceil_div(_PROGRAMS_PER_SM * info.sm_count, len(numbers)), ceil_div(call.columns, _TILE))
    if call.qo_indptr is not None and window.visible is not None:
        plan.compute(torch.Tensor.zero_, window.visible)  # for the tokens of no request
    plan.launch_triton(
        index_scores_kernel,
        (len(numbers), ways),
        q,
        q.stride()[:2],
        call.weights,
        call.weights.stride(),
        keys,
        call.cache.scales,
        keys.stride(0),
        call.cache.pages,
        call.block_table,
        call.block_table.stride(0),
        call.seq_lens,
        call.qo_indptr,
        call.lengths,
        window.scores,
        window.scores.stride(0),
        window.visible,
        call.tokens,
        call.batch,
        call.max_queries,
        call.capacity,
        call.columns,
        window.first_token,
        window.end_token,
        numbers.start,
        causal=int(call.causal),
        heads=call.heads,
        head_block=padded_heads(call),
        size=size,
        page_size=call.cache.page_size,
        tile=_TILE,
        fp8_product=q.dtype == FP8 and info.is_nvidia,
        stages=5 if info.is_nvidia else 1,  # two for the table, and two for the keys
    )
