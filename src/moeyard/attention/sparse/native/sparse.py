"""Launches the Hopper kernel, and the join of split lists that overlaps its end."""

import functools
from pathlib import Path
from typing import Any

import torch

from moeyard.attention.arguments import MOST_INDEX
from moeyard.attention.decode.space import is_query_major
from moeyard.attention.native_operands import cache_constants, element_code, indices, strided
from moeyard.attention.registry import HALF
from moeyard.attention.sparse.arguments import KeyList, SparseArguments
from moeyard.attention.sparse.space import (
    PLANAR_STAGE_BYTES,
    Config,
    Problem,
    dense_shared_bytes,
    shared_bytes,
)
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two, round_up
from moeyard.runtime.cpp.params import EVICT_FIRST, EVICT_NORMAL
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.device import DeviceInfo
from moeyard.runtime.plan import Geometry, Plan

_FOLDER = Path(__file__).parent
_JOIN_THREADS = 256
_JOIN_PIECES = 8  # the most of one thread
_MOST_SPREAD_BLOCKS = 8  # of the join, on one SM


def launch(plan: Plan, call: SparseArguments, problem: Problem, config: Config) -> None:
    tokens, heads, latent = call.out.shape
    pieces = tokens * config.splits * heads if config.splits > 1 else 0
    shared = {
        **strided("out", call.out),
        "lse": call.lse,
        "partials": plan.empty((pieces, latent), torch.float16),
        "partial_stats": plan.empty((pieces, latent // 256, 2), torch.float32),
        "sinks": call.sinks,
        "heads": heads,
        "splits": config.splits,
        "out_is_fp16": call.out.dtype == torch.float16,
    }
    row_tiles = ceil_div(heads, config.rows)
    pieces_a_turn = min(tokens * config.splits, max(plan.info.sm_count // row_tiles, 1))
    by_list = [*map(_list_fields, call.lists)]
    params = {
        **shared,
        **{name: [fields[name] for fields in by_list] for name in by_list[0]},
        **strided("q_latent", call.q.latent),
        **strided("q_rope", call.q.rope),
        **indices("request_ids", call.request_ids),
        "max_logits": call.max_logits,
        "q_scale": call.q_scale,
        "kv_scale": call.kv_scale,
        "cache_policy": EVICT_FIRST if config.evict_first else EVICT_NORMAL,
        "tokens": tokens,
        "pieces_a_turn": pieces_a_turn,
        "requests": call.requests or 0,
        "request_tokens": call.request_tokens,
        "log2_scale": call.log2_scale,
    }
    geometry = Geometry(
        grid=(row_tiles, pieces_a_turn),
        threads=384 if is_query_major(problem.case, config.rows) else 512,
        shared_bytes=shared_bytes(problem.case, config.rows, config.stages),
        overlap=True,
    )
    page_sizes = tuple(each.page_size for each in call.lists)
    plan.launch(sparse_source(problem, config, page_sizes, call.requests is not None), params, geometry)
    if config.splits > 1:
        ways = next_power_of_two(ceil_div(config.splits, _JOIN_PIECES))
        source = join_source(latent, ways, next_power_of_two(ceil_div(config.splits, ways)))
        blocks = ceil_div(tokens * heads * latent // 8 * ways, _JOIN_THREADS)
        geometry = Geometry((blocks,), _JOIN_THREADS, _spreading_bytes(blocks, plan.info), overlap=True)
        plan.launch(source, shared | {"rows": tokens * heads}, geometry)


def sparse_source(
    problem: Problem, config: Config, page_sizes: tuple[int, ...], has_tables: bool
) -> KernelSource:
    case = problem.case
    is_planar = case.cache == "fp8_584"
    return KernelSource.of(
        _FOLDER / "sparse.cuh",
        "sparse_mla",
        LATENT=case.widths[0],
        ROPE=case.widths[1],
        **cache_constants("fp8_656" if is_planar else case.cache),
        PLANAR=is_planar,
        PLANAR_STAGE_BYTES=PLANAR_STAGE_BYTES,
        QUERY=element_code(case.q),
        BYTE_CACHE=case.cache not in HALF,
        QUERY_MAJOR=is_query_major(case, config.rows),
        ROWS=config.rows,
        STAGES=config.stages,
        SHARED_BYTES=dense_shared_bytes(case, config.rows, config.stages),
        PAGE_SIZE=page_sizes[0],
        EXTRA_PAGE_SIZE=sum(page_sizes[1:]),
        HAS_TABLES=has_tables,
        MAX_LOGITS=problem.max_logits,
        # The dense kernel's headers also ask for these.
        GATHER=True,
        CLUSTER=1,
        IN_FLIGHT=config.stages,
        PREFETCH=0,
        EVEN_SPLIT=False,
    )


@functools.cache
def join_source(latent: int, ways: int, each: int) -> KernelSource:
    return KernelSource.of(
        _FOLDER / "join.cuh", "sparse_join", LATENT=latent, WAYS=ways, EACH=each, THREADS=_JOIN_THREADS
    )


def _spreading_bytes(blocks: int, info: DeviceInfo) -> int:
    """Shared memory that the join only holds, or its early blocks would crowd onto the few idle SMs."""
    in_one_sm = ceil_div(blocks, info.sm_count)
    return round_up(info.shared_memory // (in_one_sm + 1), 1024) if in_one_sm < _MOST_SPREAD_BLOCKS else 0


def _list_fields(keys: KeyList) -> dict[str, Any]:
    kv, table = keys.kv, keys.block_table
    fields: dict[str, Any] = {
        "scales": kv.scales,
        "pages": len(kv.latent),
        "index_strides": keys.indices.stride(0),
        "widths": keys.indices.shape[1],
        "index_ends": min(keys.index_end, MOST_INDEX + 1),
        "table_strides": 0 if table is None else table.stride(0),
    }
    for name, part in (("latent", kv.latent), ("rope", kv.rope)):
        page_stride, row_stride = strided(name, part)[f"{name}_strides"]
        fields |= {f"{name}s": part, f"{name}_page_strides": page_stride, f"{name}_row_strides": row_stride}
    for name, tensor in (("indices", keys.indices), ("lengths", keys.lengths), ("tables", table)):
        fields |= {name: tensor, f"{name}_are_int64": tensor is not None and tensor.dtype == torch.int64}
    return fields
