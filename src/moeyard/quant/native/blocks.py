"""Launches blocks.cuh."""

import functools
from pathlib import Path
from typing import Any

import torch

from moeyard.formats.elements import DTYPE_CODES
from moeyard.formats.numbers import Format
from moeyard.formats.tensor import QuantizedTensor
from moeyard.quant.native.pieces import row_params
from moeyard.quant.rows import PIECE, Rows, height_of
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.device import sm_number
from moeyard.runtime.plan import Geometry, Plan

THREADS = 256
THREAD_ELEMENTS = 2 * PIECE


@functools.cache
def kernel_source(dtype: torch.dtype, format: Format, entry: str = "quantize_blocks") -> KernelSource:
    return KernelSource.of(
        Path(__file__).with_suffix(".cuh"),
        entry,
        INPUT=DTYPE_CODES[dtype],
        **format.constants("OUT"),
        BLOCK_ROWS=format.block_rows,
        THREADS=_threads(format),
    )


def launch(
    plan: Plan, x: torch.Tensor, rows: Rows, row_factors: torch.Tensor | None, out: QuantizedTensor
) -> None:
    format, threads = out.record, _threads(out.record)
    grid = (ceil_div(out.scales.numel(), threads // _threads_for_a_scale(format)),)
    geometry = Geometry(grid, threads, overlap=sm_number(plan.info.arch) >= 90)
    plan.launch(kernel_source(x.dtype, format), _params(x, rows, row_factors, out), geometry)


def raise_global_scale(plan: Plan, x: torch.Tensor, rows: Rows, out: QuantizedTensor) -> None:
    source = kernel_source(x.dtype, out.record, "raise_global_scale")
    geometry = Geometry((ceil_div(rows.count, THREADS // 32),), THREADS)
    plan.launch(source, _params(x, rows, out.global_scale, out), geometry)


def _threads_for_a_scale(format: Format) -> int:
    assert format.block is not None
    return format.block * format.block_rows // THREAD_ELEMENTS


def _threads(format: Format) -> int:
    return max(THREADS, _threads_for_a_scale(format))


def _params(
    x: torch.Tensor, rows: Rows, factors: torch.Tensor | None, out: QuantizedTensor
) -> dict[str, Any]:
    return row_params(x, rows) | {
        "data": out.data,
        "scales": out.scales,
        "global_scales": factors,
        "rows": rows.count,
        "height": height_of(x),
        "segments_per_row": out.record.scale_width(rows.columns),
    }
