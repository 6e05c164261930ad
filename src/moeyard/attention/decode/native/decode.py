"""Launches the Hopper decode kernel and the merge that overlaps its end, over requests or query groups."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moeyard.attention.cache.layouts import DTYPES, LatentViews
from moeyard.attention.decode.arguments import DecodeArguments
from moeyard.attention.decode.groups import GroupList
from moeyard.attention.decode.space import Config, Problem, hopper_shared_bytes, is_query_major, request_cost
from moeyard.attention.decode.splits import TILE, aligned_parts
from moeyard.attention.native_operands import cache_constants, element_code, indices, scales, strided
from moeyard.attention.registry import HALF, Case
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two, round_up
from moeyard.runtime.cpp.params import EVICT_FIRST, EVICT_NORMAL, TensorMap
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan

_FOLDER = Path(__file__).parent
_MERGE_THREADS = 256
_MERGE_BLOCKS_PER_SM = 4
_PIECES_IN_FLIGHT = {1: 8, 2: 4}  # in one thread of the merge, by the units that it takes of each
_MOST_WAYS = 32
_LISTING_THREADS = 256
_ROWS_PER_LISTING_BLOCK = 32  # of the output, all of which it may have to clear


class _Groups(NamedTuple):
    """A list of query groups on the device."""

    entries: torch.Tensor
    length: torch.Tensor
    shares_keys: bool


def launch_groups(plan: Plan, call: DecodeArguments, lists: Sequence[GroupList]) -> None:
    """One kernel writes the lists, and then each has a decode kernel and a merge."""
    on_device = [
        _Groups(plan.empty((each.capacity, 4), torch.int32), plan.empty((1,), torch.int32), each.shares_keys)
        for each in lists
    ]
    wide, narrow, *_ = *(each.problem.case.queries for each in lists), 0
    params = {
        **strided("out", call.out),
        **indices("qo_indptr", call.qo_indptr),
        "lists": [each.entries for each in on_device],
        "counts": [each.length for each in on_device],
        "capacities": [each.capacity for each in lists],
        "lse": call.lse,
        "wide": wide,
        "narrow": narrow,
        "batch": call.batch,
        "tokens": len(call.out),
        "heads": call.heads,
        "max_queries": call.max_queries,
        "row_units": call.out.shape[2] // 8,
    }
    call = dataclasses.replace(call, q=_readable_queries(plan, call, lists[0].problem.case))  # once for both
    blocks = min(ceil_div(call.lse.numel(), _ROWS_PER_LISTING_BLOCK), plan.info.sm_count)
    plan.launch(listing_source(), params, Geometry((blocks, len(lists)), _LISTING_THREADS, overlap=True))
    for each, groups in zip(lists, on_device, strict=True):
        launch(plan, call, each.problem, each.config, groups)


def launch(
    plan: Plan, call: DecodeArguments, problem: Problem, config: Config, groups: _Groups | None = None
) -> None:
    case, rule, grouped = problem.case, problem.rule, groups is not None
    row_tiles = ceil_div(problem.rows, config.rows)
    gather = not (problem.has_whole_tiles and len(call.kv.latent))
    shared = _scratch(plan, problem, config, len(groups.entries) if groups else problem.batch) | {
        **strided("out", call.out),
        **indices("qo_indptr", call.qo_indptr),
        "lse": call.lse,
        "batch": problem.batch,
        "tokens": len(call.out),
        "heads": case.heads,
        "head_reciprocal": ceil_div(1 << 20, case.heads),
        "max_queries": case.queries,
        "out_is_fp16": call.out.dtype == torch.float16,
        "groups": groups.entries if groups else None,
        "group_count": groups.length if groups else None,
    }
    q = _readable_queries(plan, call, case)
    is_read_once = row_tiles == config.cluster and not (groups and groups.shares_keys)
    params = {
        **shared,
        **_tensor_maps(call.kv, gather),
        **strided("q_latent", q.latent),
        **strided("q_rope", q.rope),
        **strided("kv_latent", call.kv.latent),
        **strided("kv_rope", call.kv.rope),
        **indices("table", call.block_table),
        **indices("table_indptr", call.table_indptr),
        **indices("seq_lens", call.seq_lens),
        **scales("q_scale", call.q_scale),
        **scales("kv_scale", call.kv_scale),
        "table_stride": call.block_table.stride(0) if call.table_indptr is None else 0,
        "table_length": call.block_table.shape[-1],
        # Keys that no other block will read should not push the pieces' results out of L2.
        "cache_policy": EVICT_FIRST if is_read_once else EVICT_NORMAL,
        "pages": len(call.kv.latent),
        "parts": config.parts,
        "equal_parts": aligned_parts(problem.batch, config.parts),
        "request_cost": 0 if rule.most_pieces else request_cost(case, config.rows),
        "most_pieces": rule.most_pieces,
        "least_span": rule.least_span,
        "log2_scale": call.log2_scale,
        "causal": call.causal,
    }
    geometry = Geometry(
        grid=(row_tiles, config.parts),
        threads=384 if is_query_major(case, config.rows) else 512,
        shared_bytes=hopper_shared_bytes(case, config.rows, config.stages),
        cluster=(config.cluster,),
        overlap=True,
    )
    source = decode_source(case, config, problem.page_size, gather, not rule.most_pieces, grouped)
    plan.launch(source, params, geometry)
    if rule.most_pieces != 1 or (call.qo_indptr is not None and not grouped):
        _launch_merge(plan, shared, problem, config, grouped)


@functools.lru_cache(maxsize=1024)
def decode_source(
    case: Case, config: Config, page_size: int, gather: bool, even_split: bool, grouped: bool = False
) -> KernelSource:
    return KernelSource.of(
        _FOLDER / "decode.cuh",
        "mla_decode",
        LATENT=case.widths[0],
        ROPE=case.widths[1],
        **cache_constants(case.cache),
        QUERY=element_code(_query_kind(case)),
        BYTE_CACHE=case.cache not in HALF,
        QUERY_MAJOR=is_query_major(case, config.rows),
        ROWS=config.rows,
        STAGES=config.stages,
        CLUSTER=config.cluster,
        PAGE_SIZE=page_size,
        GATHER=gather,
        EVEN_SPLIT=even_split,
        QUERY_GROUPS=grouped,
        SHARED_BYTES=hopper_shared_bytes(case, config.rows, config.stages),
        PREFETCH=config.prefetch,
        IN_FLIGHT=config.in_flight or config.stages,
    )


@functools.cache
def merge_source(latent: int, ways: int, units: int, grouped: bool = False) -> KernelSource:
    return KernelSource.of(
        _FOLDER / "merge.cuh",
        "mla_merge",
        LATENT=latent,
        WAYS=ways,
        UNITS=units,
        IN_FLIGHT=_PIECES_IN_FLIGHT[units],
        THREADS=_MERGE_THREADS,
        QUERY_GROUPS=grouped,
    )


def listing_source() -> KernelSource:
    return KernelSource.of(_FOLDER / "query_groups.cuh", "mla_query_groups", THREADS=_LISTING_THREADS)


def _readable_queries(plan: Plan, call: DecodeArguments, case: Case) -> LatentViews:
    dtype = DTYPES[_query_kind(case)]
    return dataclasses.replace(
        call.q, latent=plan.aligned(call.q.latent, dtype), rope=plan.aligned(call.q.rope, dtype)
    )


def _query_kind(case: Case) -> str:
    """fp8 queries stay so only over plain fp8. Elsewhere they are widened first, which is exact."""
    if case.q != "fp8" or case.cache == "fp8":
        return case.q
    return "fp16" if case.cache == "fp16" else "bf16"


def _scratch(plan: Plan, problem: Problem, config: Config, requests: int) -> dict[str, Any]:
    rows = problem.rule.slots(requests, config.parts) * problem.rows
    values, stats = rows * 2 * problem.case.widths[0], rows * 16
    memory = plan.empty((values + stats + 8 * requests,), torch.uint8)
    return {"partials": memory, "partial_stats": memory[values:], "pieces": memory[values + stats :]}


def _tensor_maps(kv: LatentViews, gather: bool) -> dict[str, TensorMap | None]:
    def map_of(part: torch.Tensor | None, box_bytes: int, swizzle: int) -> TensorMap | None:
        if gather or part is None or not part.shape[2]:
            return None
        return TensorMap(part.view(torch.uint8), (1, TILE, box_bytes), swizzle)

    return {
        "latent_map": map_of(kv.latent, 128, 128),
        "rope_map": map_of(kv.rope, 128, 128),
        "scales_map": map_of(kv.scales, 16, 0),
    }


def _launch_merge(
    plan: Plan, shared: dict[str, Any], problem: Problem, config: Config, grouped: bool
) -> None:
    """A thread takes `units` runs of 8 columns, and `ways` threads share those runs' pieces between them."""
    rule, latent, sms = problem.rule, problem.case.widths[0], plan.info.sm_count
    length = rule.merge_length(problem.batch, aligned_parts(problem.batch, config.parts), problem.context)
    requests = problem.batch if rule.most_pieces else min(problem.batch, config.parts)  # that can be split

    def chunks(ways: int, units: int = 1) -> int:
        """The blocks that one request needs."""
        return ceil_div(problem.rows * latent // (8 * units) * ways, _MERGE_THREADS)

    most_blocks, in_flight = _MERGE_BLOCKS_PER_SM * sms, _PIECES_IN_FLIGHT[1]
    ways, units = min(next_power_of_two(ceil_div(length, in_flight)), _MOST_WAYS), 1
    if not rule.most_pieces:  # fixed splits ignore the batch
        # Twice the ways, if the blocks still fit beside the decode kernel's.
        if 2 * length > ways * in_flight and requests * chunks(2 * ways) <= sms:
            ways = min(2 * ways, _MOST_WAYS)
        # With work for more blocks than fit, two units share the cost of their addresses and weights.
        if length <= _PIECES_IN_FLIGHT[2] and requests * chunks(1) > most_blocks:
            units = 2
    # Rounded up to fill the SMs: the spare blocks help with the requests that have the most pieces.
    blocks = min(round_up(requests * chunks(ways, units), sms), most_blocks)
    params = shared | {
        "opening_slots": 0 if rule.most_pieces else config.parts,
        "chunks": chunks(ways, units),
    }
    source = merge_source(latent, ways, units, grouped)
    plan.launch(source, params, Geometry((blocks,), _MERGE_THREADS, overlap=True))
