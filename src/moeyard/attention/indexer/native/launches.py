"""Adds the indexer's C++ kernels to a plan."""

from pathlib import Path

import torch

from moeyard.attention.indexer.arguments import SLOT_BYTES, WIDTH, IndexCache, ScoreArguments, Window
from moeyard.attention.indexer.groups import group_numbers, group_size, padded_heads
from moeyard.attention.native_operands import indices
from moeyard.formats.elements import DTYPE_CODES
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two
from moeyard.runtime.checks import has_aligned_rows
from moeyard.runtime.cpp.params import EVICT_FIRST, EVICT_NORMAL, TensorMap
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan

_FOLDER = Path(__file__).parent
_APPEND_THREADS, _LANES_A_KEY = 128, 16

_SCORES_THREADS = 384
_TILE, _STAGES = 64, 8
_QUERY_BYTES = 256 * WIDTH  # of a group: as many logits and weights as a thread's registers hold
_SMALL_FIELDS_BYTES = 512

_TOP_K_THREADS = 512
_CHUNK, _MARKS_BYTES, _BINS_BYTES = 1024, 264, 25 * 1024
_MOST_BLOCKS = 8  # in a cluster
_QUICKER_ALONE = 16384  # such a row fits in one block's registers, and a cluster's barriers would slow it
_LONGEST_SLICE = 32768  # beyond this, the slices of all resident blocks would not stay in L2


def append(
    plan: Plan, cache: IndexCache, keys: torch.Tensor, slots: torch.Tensor, power_of_two_scales: bool
) -> None:
    params = {
        **indices("slots", slots),
        "cache": cache.keys,
        "page_stride": cache.keys.stride(0),
        "keys": keys,
        "key_stride": keys.stride(0) * keys.element_size(),
        "slot_count": cache.scales.numel(),
        "tokens": len(keys),
        "page_size": cache.page_size,
        "power_of_two_scales": power_of_two_scales,
    }
    source = KernelSource.of(
        _FOLDER / "append.cuh", "index_append", KEY=DTYPE_CODES[keys.dtype], THREADS=_APPEND_THREADS
    )
    blocks = ceil_div(len(keys) * _LANES_A_KEY, _APPEND_THREADS)
    plan.launch(source, params, Geometry((blocks,), _APPEND_THREADS, overlap=True))


def scores(plan: Plan, call: ScoreArguments, window: Window) -> None:
    cache, heads, column_bytes = call.cache, padded_heads(call), WIDTH * call.q.element_size()
    size = group_size(call, _QUERY_BYTES // column_bytes)
    numbers = group_numbers(call, window, size)
    is_aligned = has_aligned_rows(cache.keys)
    has_whole_tiles = is_aligned and cache.pages > 0 and cache.page_size % _TILE == 0
    tile_maps: dict[str, TensorMap | None] = {"keys_map": None, "scales_map": None}
    if has_whole_tiles:
        tile_maps["keys_map"] = TensorMap(cache.keys, (1, _TILE, WIDTH), swizzle=128)
        tile_maps["scales_map"] = TensorMap(cache.scales.unflatten(1, (-1, _TILE)), (1, 1, _TILE))
    params = {
        **tile_maps,
        **indices("table", call.block_table),
        **indices("seq_lens", call.seq_lens),
        **indices("qo_indptr", call.qo_indptr),
        **indices("lengths", call.lengths),
        "q_map": TensorMap(call.q.view(torch.uint8), (size, heads, WIDTH), swizzle=128),
        "cache": cache.keys,
        "page_stride": cache.keys.stride(0),
        "weights": call.weights,
        "weights_strides": call.weights.stride(),
        "table_stride": call.block_table.stride(0),
        "scores": window.scores,
        "scores_stride": window.scores.stride(0),
        "visible": window.visible,
        # Keys that no other group will read should not push the scores out of L2.
        "cache_policy": EVICT_FIRST if call.max_queries <= size else EVICT_NORMAL,
        "pages": cache.pages,
        "page_size": cache.page_size,
        "capacity": call.capacity,
        "columns": call.columns,
        "tokens": call.tokens,
        "heads": call.heads,
        "batch": call.batch,
        "max_queries": call.max_queries,
        "first_token": window.first_token,
        "end_token": window.end_token,
        "first_group": numbers.start,
        "groups": len(numbers),
        "causal": call.causal,
    }
    shared_bytes = _STAGES * _TILE * SLOT_BYTES + 2 * size * heads * (column_bytes + 4) + _SMALL_FIELDS_BYTES
    source = KernelSource.of(
        _FOLDER / "scores.cuh",
        "index_scores",
        QUERY=DTYPE_CODES[call.q.dtype],
        HEADS=heads,
        GROUP_TOKENS=size,
        STAGES=_STAGES,
        COPY_BYTES=0 if has_whole_tiles else 16 if is_aligned else 4,
        SHARED_BYTES=shared_bytes,
    )
    plan.launch(source, params, Geometry((plan.info.sm_count,), _SCORES_THREADS, shared_bytes, overlap=True))


def top_k(plan: Plan, scores: torch.Tensor, lengths: torch.Tensor | None, out: torch.Tensor) -> None:
    rows, columns = scores.shape
    spare_sms = next_power_of_two(plan.info.sm_count // rows + 1) // 2  # for each row, rounded down
    most_alone = _QUICKER_ALONE if spare_sms > 1 else _LONGEST_SLICE
    wanted = max(spare_sms, next_power_of_two(ceil_div(columns, _LONGEST_SLICE)))
    blocks = min(wanted, _MOST_BLOCKS) if columns > most_alone else 1
    params = {
        **indices("lengths", lengths),
        "scores": scores,
        "scores_stride": scores.stride(0),
        "out": out,
        "out_stride": out.stride(0),
        "columns": columns,
        "k": out.shape[1],
        "blocks": blocks,
        "most_alone": most_alone,
    }
    fixed_bytes = _TOP_K_THREADS // 32 * _CHUNK * 4 + _BINS_BYTES
    chunks = ceil_div(max(ceil_div(columns, blocks), min(columns, most_alone)), _CHUNK)
    source = KernelSource.of(
        _FOLDER / "top_k.cuh",
        "top_k",
        THREADS=_TOP_K_THREADS,
        FIXED_BYTES=fixed_bytes,
        CHUNK_BYTES=_MARKS_BYTES,
    )
    shared_bytes = fixed_bytes + chunks * _MARKS_BYTES
    plan.launch(
        source, params, Geometry((rows * blocks,), _TOP_K_THREADS, shared_bytes, (blocks,), overlap=True)
    )
