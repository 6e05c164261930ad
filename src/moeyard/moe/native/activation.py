"""Launches `activation.cuh`."""

import functools
from pathlib import Path

import torch

from moeyard.matmul.api import Activations
from moeyard.matmul.space import Gate
from moeyard.moe.native.rows import (
    VECTOR_ELEMENTS,
    block_for_row,
    float_type,
    is_int64,
    quantizing,
    row_blocks,
)
from moeyard.moe.spec import data_and_scales
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan


@functools.cache
def source(vectors: int, quantize: int, type: int) -> KernelSource:
    path = Path(__file__).with_suffix(".cuh")
    return KernelSource.of(path, "moe_swiglu", VECTORS=vectors, QUANTIZE=quantize, TYPE=type)


def swiglu(
    plan: Plan, h: torch.Tensor, counts: torch.Tensor | None, activation: Gate, out: Activations
) -> None:
    groups, capacity, both_halves = h.shape
    row_vectors = both_halves // 2 // VECTOR_ELEMENTS
    threads, vectors = block_for_row(row_vectors)
    data, scales = data_and_scales(out)
    params = {
        "h": h,
        "counts": counts,
        "out": data,
        "out_scales": scales,
        "group_stride": h.stride(0) // VECTOR_ELEMENTS,
        "row_stride": h.stride(1) // VECTOR_ELEMENTS,
        "row_vectors": row_vectors,
        "capacity": capacity,
        "alpha": activation.alpha,
        "up_offset": activation.up_offset,
        "limit": activation.limit,
        "counts_are_int64": is_int64(counts),
    }
    # Groups are uneven, so each gets enough blocks to fill a good part of the device alone.
    blocks = row_blocks(capacity, threads * min(groups, 4), plan.info)
    geometry = Geometry((blocks, groups), threads, overlap=True)
    plan.launch(source(vectors, quantizing(h, out), float_type(h)), params, geometry)
