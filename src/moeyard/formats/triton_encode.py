"""Rounding to the number formats inside a Triton kernel, with the bits of `encode`.

Only kernel modules import this. It rounds by arithmetic, since fp8 conversions differ between GPUs.
"""

import triton
import triton.language as tl

from moeyard.formats import triton_facts as facts
from moeyard.formats.encode import SMALLEST_GLOBAL_SCALE

_INFINITY_BITS = tl.constexpr(0x7F800000)
_SMALLEST_GLOBAL_SCALE = tl.constexpr(SMALLEST_GLOBAL_SCALE)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order as the magnitudes of fp32 `x` do, with NaN above everything."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def encode_mx(x: tl.tensor, scale_offset: tl.tensor, format: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The data bytes and the scale bytes of fp32 `x` [rows, columns], each as uint8 [rows, ...].

    `scale_offset` comes from the function of that name in `encode`.
    """
    tl.static_assert(facts.has_e8m0_scales(format) and facts.block_size(format) == 32)
    rows: tl.constexpr = x.shape[0]
    columns: tl.constexpr = x.shape[1]
    blocks = tl.reshape(x, [rows, columns // 32, 32])
    largest = tl.max(magnitude_bits(blocks), axis=2)
    is_finite = largest < _INFINITY_BITS
    exponents = tl.maximum(largest + scale_offset, 0) >> 23
    scaled = blocks * ((254 - exponents) << 23).to(tl.float32, bitcast=True)[:, :, None]
    codes = _round(
        scaled, facts.exponent_bits(format), facts.mantissa_bits(format), facts.largest_element(format)
    )
    if facts.element_bits(format) == 4:
        low, high = tl.split(tl.reshape(codes, [rows, columns // 32, 16, 2]))
        codes = low + high * 16
    data = tl.where(is_finite[:, :, None], codes, 0).to(tl.uint8)
    scales = tl.where(is_finite, exponents, 255).to(tl.uint8)
    return tl.reshape(data, [rows, columns // 32 * data.shape[2]]), scales


@triton.jit
def row_scale(largest: tl.tensor) -> tl.tensor:
    """The fp32 scale of E4M3 rows, groups or blocks with these largest `magnitude_bits`."""
    quotient = tl.div_rn(largest.to(tl.float32, bitcast=True), 448.0)
    normal = tl.maximum(quotient.to(tl.int32, bitcast=True), 1 << 23)
    return tl.where(largest < _INFINITY_BITS, normal, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def encode_row(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The E4M3 bytes of fp32 `x`, as uint8. `scale` broadcasts against it."""
    # One correction by the exact remainder gives the correctly rounded quotient. Dividing by the
    # scale's exponent first keeps that remainder from underflowing.
    exponent = scale.to(tl.int32, bitcast=True) & _INFINITY_BITS
    inverse_power = ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    mantissa, size = scale * inverse_power, tl.abs(x) * inverse_power
    inverse = tl.div_rn(1.0, mantissa)
    estimate = size * inverse
    quotient = tl.fma(tl.fma(estimate, -mantissa, size), inverse, estimate)
    codes = _round_magnitude(quotient, 4, 3, 448.0) | _sign(x, 7)
    return tl.where(scale == scale, codes, 0).to(tl.uint8)


@triton.jit
def encode_groups(x: tl.tensor, format: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The "fp8_group" bytes and scales of fp32 `x` [rows, columns], which may be narrower than a group."""
    rows: tl.constexpr = x.shape[0]
    columns: tl.constexpr = x.shape[1]
    count: tl.constexpr = (columns + facts.block_size(format) - 1) // facts.block_size(format)
    groups = tl.reshape(x, [rows, count, columns // count])
    scales = row_scale(tl.max(magnitude_bits(groups), axis=2))
    return tl.reshape(encode_row(groups, scales[:, :, None]), [rows, columns]), scales


@triton.jit
def encode_nvfp4(x: tl.tensor, global_scales: tl.tensor, format: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The data bytes and the scale bytes of fp32 `x` [rows, columns], under `global_scales` [rows, 1]."""
    blocks = tl.reshape(x, [x.shape[0], x.shape[1] // facts.block_size(format), facts.block_size(format)])
    largest = tl.max(magnitude_bits(blocks), axis=2)
    is_usable = (global_scales >= _SMALLEST_GLOBAL_SCALE) & (magnitude_bits(global_scales) < _INFINITY_BITS)
    is_finite = (largest < _INFINITY_BITS) & is_usable
    wanted = tl.div_rn(tl.div_rn(largest.to(tl.float32, bitcast=True), 6.0), global_scales)
    scales = tl.maximum(_round_magnitude(wanted, 4, 3, 448.0), 1)
    normal = ((scales << 20) + ((127 - 7) << 23)).to(tl.float32, bitcast=True)
    divisors = tl.where(scales < 8, scales.to(tl.float32) * (1 / 512), normal) * global_scales
    codes = _round(tl.div_rn(blocks, divisors[:, :, None]), 2, 1, 6.0)
    data = _pack_nibbles(tl.where(is_finite[:, :, None], codes, 0))
    return data, tl.where(is_finite, scales, 0x7F).to(tl.uint8)


@triton.jit
def encode_int4(
    x: tl.tensor, least: tl.tensor, most: tl.tensor, scale_dtype: tl.constexpr, format: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The data bytes and the scales of fp32 `x` [rows, columns]. `half_scale_range` gives their bounds."""
    groups = tl.reshape(x, [x.shape[0], x.shape[1] // facts.block_size(format), facts.block_size(format)])
    largest = tl.max(magnitude_bits(groups), axis=2)
    is_finite = largest < _INFINITY_BITS
    wanted = tl.div_rn(largest.to(tl.float32, bitcast=True), 7.5)
    scales = tl.minimum(tl.maximum(wanted, least), most).to(scale_dtype)
    quotients = tl.where(is_finite[:, :, None], tl.div_rn(groups, scales.to(tl.float32)[:, :, None]), 0.0)
    # Adding 2^23 rounds to a whole number, and leaves that in the low bits.
    codes = (tl.minimum(tl.maximum(quotients, -8.0), 7.0) + (2.0**23 + 8)).to(tl.int32, bitcast=True) & 15
    nan: tl.constexpr = 0x7E00 if scale_dtype == tl.float16 else 0x7FC0
    bits = tl.where(is_finite, scales.to(tl.int16, bitcast=True), nan).to(tl.int16)
    return _pack_nibbles(codes), bits.to(scale_dtype, bitcast=True)


@triton.jit
def _pack_nibbles(codes: tl.tensor) -> tl.tensor:
    """[rows, blocks, codes] to uint8 [rows, bytes]."""
    low, high = tl.split(tl.reshape(codes, [codes.shape[0], codes.shape[1] * codes.shape[2] // 2, 2]))
    return (low + high * 16).to(tl.uint8)


@triton.jit
def _round(
    x: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr, largest: tl.constexpr
) -> tl.tensor:
    codes = _round_magnitude(tl.abs(x), exponent_bits, mantissa_bits, largest)
    return codes | _sign(x, exponent_bits + mantissa_bits)


@triton.jit
def _round_magnitude(
    size: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr, largest: tl.constexpr
) -> tl.tensor:
    """Adds a number whose last place is the element's step, and whose low bits are its binade's code."""
    least_normal: tl.constexpr = 129 - (1 << (exponent_bits - 1))
    size = tl.minimum(size, largest)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, least_normal)
    base: tl.constexpr = ((23 - mantissa_bits) << 23) - (least_normal << mantissa_bits)
    shift = exponent * ((1 << 23) + (1 << mantissa_bits)) + base
    return (size + shift.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) & 0x7F


@triton.jit
def _sign(x: tl.tensor, position: tl.constexpr) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) >> (31 - position)) & (1 << position)
