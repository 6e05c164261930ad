"""Launches streaming.cuh."""

import functools
from pathlib import Path

import torch

from moeyard.formats.elements import DTYPE_CODES
from moeyard.formats.encode import scale_offset
from moeyard.formats.numbers import format_named
from moeyard.formats.tensor import QuantizedTensor
from moeyard.quant.native.pieces import row_params
from moeyard.quant.rows import PIECE, Rows
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.device import sm_number
from moeyard.runtime.plan import Geometry, Plan

PIECES = 4  # that a thread has in flight
MX_THREADS = 128
MOST_ROW_THREADS = 1024


@functools.cache
def kernel_source(dtype: torch.dtype, format: str) -> KernelSource:
    entry = "quantize_row" if format_named(format).has_row_scale else "quantize_mx"
    path = Path(__file__).with_suffix(".cuh")
    return KernelSource.of(
        path, entry, INPUT=DTYPE_CODES[dtype], **format_named(format).constants("OUT"), PIECES=PIECES
    )


def launch(plan: Plan, x: torch.Tensor, rows: Rows, out: QuantizedTensor, rule: str) -> None:
    format = format_named(out.format)
    row_length = rows.columns // PIECE
    threads = min(
        round_up(ceil_div(row_length, PIECES), 32), MX_THREADS if format.block else MOST_ROW_THREADS
    )
    blocks_per_row = ceil_div(row_length, threads * PIECES) if format.block else 1
    params = row_params(x, rows) | {
        "data": out.data,
        "scales": out.scales,
        "blocks_per_row": blocks_per_row,
        "scale_offset": scale_offset(format, rule),
    }
    geometry = Geometry((rows.count * blocks_per_row,), threads, overlap=sm_number(plan.info.arch) >= 90)
    plan.launch(kernel_source(x.dtype, out.format), params, geometry)
