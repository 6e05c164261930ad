"""One step's product by each method, from the operands as they were loaded."""

import triton
import triton.language as tl

from moeyard.formats.triton_facts import element_bits, element_name, has_e8m0_scales
from moeyard.matmul.triton.decode import (
    bytes_of,
    fold,
    halves_of,
    pairs_of_bytes,
    scale_by_e4m3,
    scale_integers,
    widen,
    widen_e4m3,
)
from moeyard.matmul.triton.facts import half_name, has_fp32_block_scales, scale_name
from moeyard.matmul.triton.panels import pairs_of_panels, rows_of_panels


@triton.jit
def add_product(
    product: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    tops: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tensor:
    """Leaves out the fp32 scales, and any factor that holds for a whole row."""
    if tiling.method == "scaled":
        product = tl.dot_scaled(
            data, scales, element_name(tiling.w_format), x.T, x_scales, element_name(tiling.a_format), product
        )
    elif tiling.method == "fp8":
        weights = _fp8_weights(data, scales, tops, tiling)
        # Hopper's fp8 accumulator is short, so it is added into a true fp32 every 128 K.
        product = tl.dot(weights, x.to(tl.float8e4nv, bitcast=True).T, product, max_num_imprecise_acc=128)
    else:
        weights = _half_weights(data, scales, tops, tiling)
        if element_bits(tiling.a_format) < 16:
            pairs = pairs_of_bytes(x, tiling.a_format)
            x = halves_of(widen(pairs, x_scales, tiling.a_format, False, False, tiling.ptx), tl.bfloat16)
        # An fp16 beside a bf16 is split. Summed apart, its parts do not double the accumulator's roundings.
        if weights.dtype == x.dtype:
            product = tl.dot(weights, x.T, product)
        elif x.dtype == tl.float16:
            high, low = _rounded_parts(x)
            product += tl.dot(weights, high.T, tl.dot(weights, low.T))
        else:
            high, low = _truncated_parts(weights)
            product += tl.dot(high, x.T, tl.dot(low, x.T))
    return product


@triton.jit
def finished(product: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """Makes the step wait for its products, by using them in a way that Triton cannot see through.

    Otherwise it leaves them running into the next step, which overwrites the registers that they read.
    """
    if tiling.waits_each_step:
        product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [product], tl.float32, True, 1)
    return product


@triton.jit
def _fp8_weights(data: tl.tensor, scales: tl.tensor, tops: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    if has_fp32_block_scales(tiling.w_format):
        weights = _rows(data, tiling).to(tl.float8e4nv, bitcast=True)
    elif has_e8m0_scales(tiling.w_format):
        # E5M2 is the top byte of fp16.
        folded = fold(_pairs(data, tiling), scales, tops, tiling.w_format, tiling.ptx)
        weights = bytes_of(folded, True, tl.float8e5, tiling.ptx)
    else:
        weights = bytes_of(_pairs(data, tiling), False, tl.float8e4nv, tiling.ptx)
    return weights


@triton.jit
def _half_weights(data: tl.tensor, scales: tl.tensor, tops: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """In the method's type, unless only the other one holds them."""
    format: tl.constexpr = tiling.w_format
    dtype: tl.constexpr = tl.float16 if (half_name(format) or tiling.method) == "fp16" else tl.bfloat16
    if element_bits(format) == 16:
        weights = _rows(data, tiling)
    elif has_fp32_block_scales(format):
        weights = widen_e4m3(_rows(data, tiling), 0, dtype, tiling.ptx)
    else:
        pairs = _pairs(data, tiling)
        if element_name(format) == "int4":
            pairs = scale_integers(pairs, scales, dtype, tiling.ptx)
        elif scale_name(format) == "e4m3":
            pairs = scale_by_e4m3(pairs, scales, format, dtype, tiling.ptx)
        elif dtype == tl.float16:
            pairs = fold(pairs, scales, tops, format, tiling.ptx)
        else:
            # Rows of the weight that are not finite are known from their tops.
            pairs = widen(pairs, scales, format, True, tiling.small_scales, tiling.ptx)
        weights = halves_of(pairs, dtype)
    return weights


@triton.jit
def _rows(data: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    return rows_of_panels(data, tiling) if tiling.layout == "hopper" else data


@triton.jit
def _pairs(data: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    if tiling.layout == "hopper":
        pairs = pairs_of_panels(data, tiling)
    else:
        pairs = pairs_of_bytes(data, tiling.w_format)
    return pairs


@triton.jit
def _rounded_parts(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two bf16 whose sum is exactly the fp16, even an infinite one."""
    wide = values.to(tl.float32)
    high = wide.to(tl.bfloat16)
    return high, tl.where(wide == high, 0.0, wide - high).to(tl.bfloat16)


@triton.jit
def _truncated_parts(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The same in half the instructions, but an infinity becomes NaN."""
    wide = values.to(tl.float32)
    high = (wide.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (wide - high).to(tl.bfloat16)
