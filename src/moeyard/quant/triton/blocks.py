"""Quantizes to the formats whose block scales are not powers of two. Square blocks take two passes."""

import torch
import triton
import triton.language as tl

from moeyard.formats.elements import INT4
from moeyard.formats.encode import half_scale_range, largest_product
from moeyard.formats.tensor import QuantizedTensor
from moeyard.formats.triton_encode import (
    encode_groups,
    encode_int4,
    encode_nvfp4,
    encode_row,
    magnitude_bits,
    row_scale,
)
from moeyard.formats.triton_facts import block_size, element_bits, has_fp32_scales
from moeyard.quant.rows import Rows, height_of, may_join_rows
from moeyard.quant.triton.streaming import OPTIONS, row_starts
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two
from moeyard.runtime.plan import Plan

TILE = 2048  # elements that a program holds at a time


@triton.jit(do_not_specialize=["rows"])
def quantize_groups_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    row_factors: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    least_scale: tl.tensor,
    most_scale: tl.tensor,
    format: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    spans = tl.cdiv(columns, tile_columns)
    row = (tl.program_id(0) // spans).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    span = (tl.program_id(0) % spans).to(tl.int64)
    column = span * tile_columns + tl.arange(0, tile_columns)[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(x + row_starts(row, sizes, strides) + column, inside, other=0.0).to(tl.float32)

    if has_fp32_scales(format):
        codes, found = encode_groups(values, format)
    elif row_factors is not None:
        codes, found = encode_nvfp4(values, tl.load(row_factors + row, row < rows, other=1.0), format)
    else:
        codes, found = encode_int4(values, least_scale, most_scale, scales.dtype.element_ty, format)

    _store_span(data, codes, row, rows, span, columns // (8 // element_bits(format)))
    _store_span(scales, found, row, rows, span, tl.cdiv(columns, block_size(format)))


@triton.jit
def _store_span(
    target: tl.tensor, tile: tl.tensor, row: tl.tensor, rows: tl.tensor, span: tl.tensor, width: tl.tensor
) -> None:
    column = span * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(target + row * width + column, tile, (row < rows) & (column < width))


@triton.jit(do_not_specialize=["height"])
def quantize_square_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    height: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    side: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    """A program takes one block. A band is a row of blocks."""
    bands, blocks_in_band = tl.cdiv(height, side), tl.cdiv(columns, side)
    band = (tl.program_id(0) // blocks_in_band).to(tl.int64)
    first_row = band // bands * height + band % bands * side + tl.arange(0, tile_rows)[:, None]
    end_row = (band // bands + 1) * height
    column = tl.program_id(0) % blocks_in_band * side + tl.arange(0, side)[None, :]

    largest = tl.zeros([tile_rows, side], tl.int32)
    for step in range(0, side, tile_rows):
        inside = (first_row + step < end_row) & (column < columns)
        values = tl.load(x + row_starts(first_row + step, sizes, strides) + column, inside, other=0.0)
        largest = tl.maximum(largest, magnitude_bits(values.to(tl.float32)))
    scale = row_scale(tl.max(largest))
    tl.store(scales + tl.program_id(0), scale)

    for step in range(0, side, tile_rows):
        inside = (first_row + step < end_row) & (column < columns)
        values = tl.load(x + row_starts(first_row + step, sizes, strides) + column, inside, other=0.0)
        tl.store(
            data + (first_row + step) * columns + column, encode_row(values.to(tl.float32), scale), inside
        )


@triton.jit(do_not_specialize=["rows", "height"])
def raise_global_scale_kernel(
    x: tl.tensor,
    factor_bits: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    height: tl.tensor,
    divisor: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """Positive floats order as their bits do, and an integer maximum is the same in any order."""
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    x += row_starts(row, sizes, strides)
    span = tl.arange(0, tile_columns)[None, :]
    largest = tl.zeros([tile_rows, tile_columns], tl.int32)
    for first in range(0, columns, tile_columns):
        values = tl.load(x + first + span, (row < rows) & (first + span < columns), other=0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.where(tl.abs(values) < float("inf"), magnitude_bits(values), 0))
    needed = tl.div_rn(tl.max(largest, axis=1, keep_dims=True).to(tl.float32, bitcast=True), divisor)
    tl.atomic_max(factor_bits + row // height, needed.to(tl.int32, bitcast=True), row < rows, sem="relaxed")


def launch(
    plan: Plan, x: torch.Tensor, rows: Rows, row_factors: torch.Tensor | None, out: QuantizedTensor
) -> None:
    format = out.record
    assert format.block is not None
    scales = out.scales.view(torch.uint8) if out.scales.itemsize == 1 else out.scales
    tensors = x, out.data.view(torch.uint8), scales
    if format.block_rows > 1:
        sizes = height_of(x), *rows.triton_arguments, format.block, TILE // format.block
        plan.launch_triton(quantize_square_kernel, (scales.numel(),), *tensors, *sizes, **OPTIONS)
        return
    # The width of the rows picks the tile, and their number does not: a new batch size compiles nothing.
    tile_columns = min(max(next_power_of_two(x.shape[-1]), format.block), TILE)
    if rows.count == 1 and may_join_rows(format, x.shape[-1]):
        tile_columns = TILE
    tile_rows = TILE // tile_columns
    plan.launch_triton(
        quantize_groups_kernel,
        (ceil_div(rows.count, tile_rows) * ceil_div(rows.columns, tile_columns),),
        *tensors,
        row_factors,
        rows.count,
        *rows.triton_arguments,
        *(half_scale_range(format) if format.element is INT4 else (None, None)),
        format.key,
        tile_rows,
        tile_columns,
        **OPTIONS,
    )


def raise_global_scale(plan: Plan, x: torch.Tensor, rows: Rows, out: QuantizedTensor) -> None:
    assert out.global_scale is not None
    tile_columns = min(next_power_of_two(rows.columns), TILE)
    tile_rows = TILE // tile_columns
    plan.launch_triton(
        raise_global_scale_kernel,
        (ceil_div(rows.count, tile_rows),),
        x,
        out.global_scale.view(torch.int32),
        rows.count,
        *rows.triton_arguments,
        height_of(x),
        largest_product(out.record),
        tile_rows,
        tile_columns,
        **OPTIONS,
    )
