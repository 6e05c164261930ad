"""Launches `sorting.cuh`."""

import functools
from pathlib import Path

import torch

from moeyard.matmul.api import Activations
from moeyard.matmul.weight import MAX_EXPERTS
from moeyard.moe.native.rows import VECTOR_BYTES, block_for_row, float_type, is_int64, quantizing
from moeyard.moe.spec import SortedRows, data_and_scales
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan

BLOCKS_PER_SM = 2  # each block counts every id, so more of them cost more than they hide
LEAST_THREADS = 256  # for that count


@functools.cache
def source(vectors: int, quantize: int, type: int, mapped: bool = False) -> KernelSource:
    path = Path(__file__).with_suffix(".cuh")
    return KernelSource.of(
        path,
        "moe_sort",
        VECTORS=vectors,
        QUANTIZE=quantize,
        TYPE=type,
        MAPPED=mapped,
        MAX_EXPERTS=MAX_EXPERTS,
    )


def sort_by_expert(
    plan: Plan,
    x: Activations,
    topk_ids: torch.Tensor,
    count: torch.Tensor | None,
    first_expert: int,
    expert_map: torch.Tensor | None,
    result: SortedRows,
) -> None:
    tokens, top_k = topk_ids.shape
    data, scales = data_and_scales(x)
    rows, row_scales = data_and_scales(result.rows)
    quantize = quantizing(x, result.rows)
    row_vectors = data.shape[1] * data.element_size() // VECTOR_BYTES
    threads, vectors = block_for_row(row_vectors)
    if result.rows is x:
        scales, row_vectors, threads, vectors = None, 0, 0, 1
    params = {
        "x": data,
        "x_scales": scales,
        "ids": topk_ids,
        "count": count,
        "expert_map": expert_map,
        "rows": rows,
        "row_scales": row_scales,
        "offsets": result.offsets,
        "positions": result.positions,
        "sources": result.sources,
        "x_stride": data.stride(0) * data.element_size() // VECTOR_BYTES,
        "row_vectors": row_vectors,
        "scale_bytes": 0 if scales is None else scales.shape[1] * scales.element_size(),
        "tokens": tokens,
        "top_k": top_k,
        "first_expert": first_expert,
        "experts": len(result.offsets) - 1,
        "mapped_ids": 0 if expert_map is None else len(expert_map),
        "ids_are_int64": is_int64(topk_ids),
        "map_is_int64": is_int64(expert_map),
        "count_is_int64": is_int64(count),
    }
    quantized_type = float_type(data) if quantize else 0
    kernel = source(vectors, quantize, quantized_type, expert_map is not None)
    sms = plan.info.sm_count
    grid = (
        min(tokens, BLOCKS_PER_SM * sms),
        min(top_k, max(sms // tokens, 1)) if result.sources is None else 1,
    )
    plan.launch(kernel, params, Geometry(grid, max(threads, LEAST_THREADS), overlap=True))
