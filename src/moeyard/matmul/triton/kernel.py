"""The GEMM kernel, and the one that adds up its partial results when K is split.

It computes the transpose, weights times activations. Weights are then the operand that tensor cores take
from registers, where they are decoded, and tokens lie on the axis that can be as short as 16.
"""

import triton
import triton.language as tl

from moeyard.formats.triton_facts import has_e8m0_scales, has_row_scale
from moeyard.matmul.triton.arguments import Activations, Output, Tile, Weights
from moeyard.matmul.triton.decode import E4M3_SCALE_SHIFT, fold_exponent, power_of_two
from moeyard.matmul.triton.facts import has_fp32_block_scales, has_global_scale
from moeyard.matmul.triton.loads import activation_data, weight_data
from moeyard.matmul.triton.multiply import add_product, finished
from moeyard.matmul.triton.panels import in_output_order, weight_rows
from moeyard.matmul.triton.scales import (
    activation_scales,
    row_tops,
    token_block_factors,
    token_factors,
    weight_block_factors,
    weight_scales,
)
from moeyard.matmul.triton.schedule import count_tiles, locate_tile, start_after_previous_kernel


@triton.jit(
    do_not_specialize=["experts", "m", "steps_per_split"], do_not_specialize_on_alignment=["row_index"]
)
def gemm_kernel(
    a: Activations,
    w: Weights,
    out: Output,
    a_descriptor: tl.tensor,
    w_descriptor: tl.tensor,
    out_descriptor: tl.tensor,
    bias: tl.tensor,
    row_index: tl.tensor,
    experts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    steps_per_split: tl.tensor,
    tiling: tl.constexpr,
) -> None:
    start_after_previous_kernel(tiling)
    first_step = tl.program_id(1) * steps_per_split
    end_step = tl.minimum(first_step + steps_per_split, tl.cdiv(k, tiling.block_k))
    for index in range(tl.program_id(0), count_tiles(row_index, experts, m, n, tiling), tl.num_programs(0)):
        tile = locate_tile(index, row_index, experts, m, n, tiling)
        tops = row_tops(w, tile, weight_rows(tile, tiling), n)
        product = tl.zeros([tiling.block_n, tiling.block_m], tl.float32)
        next_scales = activation_scales(a, tile, first_step, k, tiling).to(tl.int32)
        for step in tl.range(first_step, end_step, num_stages=tiling.factor_stages):
            x = activation_data(a, a_descriptor, tile, step, k, tiling)
            # These are too narrow for an asynchronous copy, so they are read a step ahead.
            # Triton 3.6 fails on sm_100 if they come straight from the last step, hence the casts.
            x_scales = next_scales.to(tl.uint8)
            next_scales = activation_scales(a, tile, step + 1, k, tiling).to(tl.int32)
            scales = weight_scales(w, tile, step, n, k, tiling)
            data = weight_data(w, w_descriptor, tile, step, n, k, tiling)
            if has_fp32_block_scales(tiling.a_format) or has_fp32_block_scales(tiling.w_format):
                block_sum = add_product(tl.zeros_like(product), data, scales, tops, x, x_scales, tiling)
                product = _add_with_block_scales(product, block_sum, a, w, tile, step, n, k, tiling)
            else:
                product = finished(add_product(product, data, scales, tops, x, x_scales, tiling), tiling)
        product = _with_row_scales(product, a, w, tops, tile, n, tiling)
        _store(in_output_order(product, tiling), out, out_descriptor, bias, tile, n, tiling)


@triton.jit(do_not_specialize=["experts", "m"], do_not_specialize_on_alignment=["row_index"])
def add_splits_kernel(
    parts: Output,
    out: Output,
    bias: tl.tensor,
    row_index: tl.tensor,
    experts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    splits: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """Adds in a fixed order, so the bits never vary."""
    start_after_previous_kernel(tiling)
    for index in range(tl.program_id(0), count_tiles(row_index, experts, m, n, tiling), tl.num_programs(0)):
        tile = locate_tile(index, row_index, experts, m, n, tiling)
        address, inside = _addresses(parts, tile, n, tiling)
        total = tl.load(address, inside)
        for _ in tl.static_range(1, splits):
            address += parts.split_stride
            total += tl.load(address, inside)
        _store(total, out, None, bias, tile, n, tiling)


@triton.jit
def _add_with_block_scales(
    product: tl.tensor,
    block_sum: tl.tensor,
    a: Activations,
    w: Weights,
    tile: Tile,
    step: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tensor:
    """A step is one block. Two scales are applied in turn, since their own product may underflow."""
    if has_fp32_block_scales(tiling.w_format):
        factors = weight_block_factors(w, tile, step, n, k, tiling)[:, None]
        if has_fp32_block_scales(tiling.a_format):
            block_sum *= factors
    if has_fp32_block_scales(tiling.a_format):
        factors = token_block_factors(a, tile, step, tiling)
    return tl.fma(block_sum, factors, product)


@triton.jit
def _with_row_scales(
    product: tl.tensor,
    a: Activations,
    w: Weights,
    tops: tl.tensor,
    tile: Tile,
    n: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tensor:
    """Applies the factors that hold for a whole row of either operand."""
    if has_row_scale(tiling.w_format) or has_global_scale(tiling.w_format):
        rows = weight_rows(tile, tiling)
        source = w.scales if w.global_scales is None else w.global_scales
        factors = tl.load(source + tile.expert.to(tl.int64) * n + rows, rows < n)
        if has_global_scale(tiling.w_format):
            factors *= 2.0**E4M3_SCALE_SHIFT.value
    elif has_e8m0_scales(tiling.w_format) and (tiling.method == "fp16" or tiling.method == "fp8"):
        factors = power_of_two(tops) * (1.0 / (1 << fold_exponent(tiling.w_format)))
    else:
        factors = tl.full([tiling.block_n], 1, tl.float32)
    product *= tl.where(tops == 255, float("nan"), factors)[:, None]
    if has_row_scale(tiling.a_format):
        product *= token_factors(a, tile, tiling)[None, :]
    return product


@triton.jit
def _addresses(out: Output, tile: Tile, n: tl.tensor, tiling: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    row = tile.first_row + tl.arange(0, tiling.block_m)[:, None]
    column = tile.first_column + tl.arange(0, tiling.block_n)[None, :]
    start = (
        out.data
        + tl.program_id(1).to(tl.int64) * out.split_stride
        + tile.group.to(tl.int64) * out.group_stride
    )
    return start + row.to(tl.int64) * out.row_stride + column, (row < tile.end_row) & (column < n)


@triton.jit
def _store(
    result: tl.tensor,
    out: Output,
    descriptor: tl.tensor,
    bias: tl.tensor,
    tile: Tile,
    n: tl.tensor,
    tiling: tl.constexpr,
) -> None:
    if bias is not None:
        column = tile.first_column + tl.arange(0, tiling.block_n)[None, :]
        result += tl.load(bias + tile.expert.to(tl.int64) * n + column, column < n).to(tl.float32)
    result = result.to(out.data.dtype.element_ty)
    address, inside = _addresses(out, tile, n, tiling)
    if descriptor is None:
        tl.store(address, result, inside)
    elif tiling.grouping == "dense" or tile.first_row + tiling.block_m <= tile.end_row:
        descriptor.store([tile.group, tile.first_row, tile.first_column], result[None, :, :])
    else:
        # A descriptor clips at the tensor's edge, and knows nothing of where an expert ends.
        tl.store(address, result, inside)
