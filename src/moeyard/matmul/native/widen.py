"""Launches the kernel that rewrites activations as bf16."""

from pathlib import Path

import torch

from moeyard.formats.numbers import ALL_FORMATS
from moeyard.matmul.layouts import PANEL_K
from moeyard.matmul.native.route import route_for
from moeyard.matmul.space import Operands, Problem
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan

_SOURCE = Path(__file__).with_name("widen.cuh")
_THREADS = 128
_CHUNK = 8  # elements of a row that one thread takes
_ROWS_IN_FLIGHT = 4
_MOST_BLOCKS_PER_SM = 64


def kernel_source(a_format: str) -> KernelSource:
    return KernelSource.of(
        _SOURCE,
        "widen",
        **ALL_FORMATS[a_format].constants("INPUT"),
        THREADS=_THREADS,
    )


def widen(plan: Plan, problem: Problem, operands: Operands) -> torch.Tensor:
    """The rows in use, as bf16. E8M0 scales are applied; fp32 ones are left to the GEMM."""
    data, scales, used_rows = operands.a, operands.a_scales, operands.row_index
    if used_rows is not None and problem.grouping == "offsets":
        used_rows = used_rows[-1:]
    planes = route_for(problem).planes
    plane = problem.k if planes == 1 else round_up(problem.k, PANEL_K)  # each plane starts a panel
    groups = len(data)
    out = plan.empty((groups, problem.m, planes * plane), torch.bfloat16)

    scale_strides = (0, 0, 0) if scales is None else scales.stride()
    params = {
        "data": data,
        "scales": scales,
        "used_rows": used_rows,
        "out": out,
        "data_group_stride": data.stride(0) * data.element_size(),
        "data_row_stride": data.stride(1) * data.element_size(),
        "scale_group_stride": scale_strides[0],
        "scale_row_stride": scale_strides[1],
        "scale_stride": scale_strides[2],
        "m": problem.m,
        "chunks": problem.k // _CHUNK,
        "plane_chunks": plane // _CHUNK,
        "index_is_int64": used_rows is not None and used_rows.dtype == torch.int64,
    }
    column_blocks = ceil_div(plane, _CHUNK * _THREADS)
    most_blocks = _MOST_BLOCKS_PER_SM * plan.info.sm_count
    row_blocks = min(ceil_div(problem.m, _ROWS_IN_FLIGHT), ceil_div(most_blocks, column_blocks * groups))
    geometry = Geometry((column_blocks, row_blocks, groups), _THREADS, overlap=True)
    plan.launch(kernel_source(problem.a_format), params, geometry)
    return out
