"""Quantizes in one pass for the MX formats, and in two for "fp8_row", the second from cache."""

import torch
import triton
import triton.language as tl

from moeyard.formats.encode import scale_offset
from moeyard.formats.numbers import format_named
from moeyard.formats.tensor import QuantizedTensor
from moeyard.formats.triton_encode import encode_mx, encode_row, magnitude_bits, row_scale
from moeyard.formats.triton_facts import element_bits
from moeyard.quant.rows import Rows
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two
from moeyard.runtime.plan import Plan

MX_TILE, ROW_TILE = 8192, 2048  # elements that a program holds at a time
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


@triton.jit
def row_starts(row: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    start = tl.zeros_like(row)
    for axis in tl.static_range(len(sizes) - 1):
        start += row % sizes[axis] * strides[axis]
        row //= sizes[axis]
    return start + row * strides[len(sizes) - 1]


@triton.jit(do_not_specialize=["rows", "offset"])
def quantize_mx_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    offset: tl.tensor,
    format: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    spans = tl.cdiv(columns, tile_columns)
    row = (tl.program_id(0) // spans).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    first = (tl.program_id(0) % spans).to(tl.int64) * tile_columns
    width = tl.where(row < rows, tl.minimum(columns - first, tile_columns), 0).to(tl.int32)
    column = tl.arange(0, tile_columns)[None, :]
    values = tl.load(x + row_starts(row, sizes, strides) + first + column, column < width, other=0.0)

    codes, exponents = encode_mx(values.to(tl.float32), offset, format)

    # Counting in blocks shows the compiler that whole vectors are stored.
    block_bytes: tl.constexpr = 32 * element_bits(format) // 8
    first_block, blocks = (row * columns + first) // 32, width // 32
    byte = tl.arange(0, codes.shape[1])[None, :]
    tl.store(data + first_block * block_bytes + byte, codes, byte < blocks * block_bytes)
    block = tl.arange(0, tile_columns // 32)[None, :]
    tl.store(scales + first_block + block, exponents, block < blocks)


@triton.jit(do_not_specialize=["rows"])
def quantize_row_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    x += row_starts(row, sizes, strides)
    span = tl.arange(0, tile_columns)[None, :]

    largest = tl.zeros([tile_rows, tile_columns], tl.int32)
    for first in range(0, columns, tile_columns):
        values = tl.load(x + first + span, (row < rows) & (first + span < columns), other=0.0)
        largest = tl.maximum(largest, magnitude_bits(values.to(tl.float32)))
    scale = row_scale(tl.max(largest, axis=1, keep_dims=True))
    tl.store(scales + row, scale, row < rows)

    for first in range(0, columns, tile_columns):
        inside = (row < rows) & (first + span < columns)
        values = tl.load(x + first + span, inside, other=0.0)
        tl.store(data + row * columns + first + span, encode_row(values.to(tl.float32), scale), inside)


def launch(plan: Plan, x: torch.Tensor, rows: Rows, out: QuantizedTensor, rule: str) -> None:
    format = format_named(out.format)
    # The width of the rows picks the tile, and their number does not: a new batch size compiles nothing.
    tile = MX_TILE if format.block else ROW_TILE
    tile_columns = min(next_power_of_two(x.shape[-1]), tile)
    if format.block and rows.count == 1:
        tile_columns = tile
    tile_rows = tile // tile_columns
    programs = ceil_div(rows.count, tile_rows)
    shape = (rows.count, *rows.triton_arguments)
    tensors = (x, out.data.view(torch.uint8), out.scales)
    if format.block:
        grid = (programs * ceil_div(rows.columns, tile_columns),)
        sizes = scale_offset(format, rule), format.name, tile_rows, tile_columns
        plan.launch_triton(quantize_mx_kernel, grid, *tensors, *shape, *sizes, **OPTIONS)
    else:
        plan.launch_triton(
            quantize_row_kernel, (programs,), *tensors, *shape, tile_rows, tile_columns, **OPTIONS
        )
