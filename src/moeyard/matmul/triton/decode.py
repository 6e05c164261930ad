"""Turns element codes into 16-bit floats, two at a time.

A "pair" is an int32 that holds an even K in its low half and the next K in its high half. A code has its
sign at bit 7 of its half, and the bits around it may hold anything. Moving a code's sign and magnitude to
their places in a 16-bit float gives its value, subnormals included, times the power of two that the
exponent biases differ by. An INT4 code lies in the low four bits of its half instead.

Triton decodes in the tensor cores' own register layout only if every step from the loads is elementwise,
a view or a join, on loaded values and constants. A single `arange` here sends it through shared memory.
"""

import triton
import triton.language as tl

from moeyard.formats import elements, numbers
from moeyard.formats.triton_facts import element_bits, element_name, exponent_bits, has_e8m0_scales

# Adding -0 changes nothing, and sm_80 has no plain bf16 product.
_BF16_PRODUCT = tl.constexpr("{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }")
# Each sets four bits into the mantissa of 128 or 1024, and takes away that number plus 8.
_BF16_INTEGERS = tl.constexpr(
    "{ .reg .b32 v, one, zero; lop3.b32 v, $1, 0x000F000F, 0x43004300, 0xEA; "
    "mov.b32 one, 0x3F803F80; mov.b32 zero, 0xC308C308; fma.rn.bf16x2 $0, v, one, zero; }"
)
_FP16_INTEGERS = tl.constexpr(
    "{ .reg .b32 v, zero; lop3.b32 v, $1, 0x000F000F, 0x64006400, 0xEA; "
    "mov.b32 zero, 0x64086408; sub.rn.f16x2 $0, v, zero; }"
)
_FP32_SIGN = tl.constexpr(-(1 << 31))
_INT4_ZERO = tl.constexpr(elements.INT4_ZERO)
# With this much less, one finite factor holds an E4M3 scale and E2M1's change of exponent bias.
E4M3_SCALE_SHIFT = tl.constexpr(7)


@triton.constexpr_function
def bf16_bias_gap(format: str) -> int:
    return 128 - (1 << (exponent_bits(format) - 1))


@triton.constexpr_function
def fold_exponent(format: str) -> int:
    """A folded row holds its elements times 2 ** (this + scale byte - the row's top scale byte)."""
    element = numbers.ALL_FORMATS[format].element
    # Both the largest element and the factor that `fold` multiplies by must stay finite in fp16.
    headroom = min(elements.FP16.top_exponent - element.top_exponent, element.bias)
    return headroom if has_e8m0_scales(format) else 0


@triton.constexpr_function
def _both_halves(bits: int) -> int:
    both = bits * 0x10001
    return both - (both >> 31 << 32)


@triton.constexpr_function
def _e4m3_code(exponent: int, is_bf16: bool) -> str:
    """PTX from four bytes to two pairs. A byte fills its half with its sign, and is shifted into place."""
    if is_bf16:  # which has no one factor as large as both of these
        name, shift, factors = "bf16", 4, [(127 + each) << 7 for each in (120, exponent) if each]
    else:
        name, shift, factors = "f16", 7, [(15 + 8 + exponent) << 10]
    lines = [".reg .b32 low, high, factor, zero", "mov.b32 zero, 0x80008000"]
    for pair, choice in (("low", 0x9180), ("high", 0xB3A2)):
        lines += [f"prmt.b32 {pair}, $2, 0, {choice}", f"shl.b32 {pair}, {pair}, {shift}"]
        lines += [f"and.b32 {pair}, {pair}, {(0x8000 | 0x7F << shift) * 0x10001}"]
        for bits in factors:
            lines += [f"mov.b32 factor, {bits * 0x10001}", f"fma.rn.{name}x2 {pair}, {pair}, factor, zero"]
    return "{ " + "; ".join([*lines, "mov.b32 $0, low", "mov.b32 $1, high"]) + "; }"


@triton.jit
def pairs_of_bytes(data: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """Row-major bytes as pairs."""
    if element_name(format) == "int4":
        pairs = data.to(tl.int32) * 0x1001
    elif element_bits(format) == 4:
        pairs = data.to(tl.int32) * 0x10010
    else:
        even, odd = tl.split(tl.reshape(data, [data.shape[0], data.shape[1] // 2, 2]))
        pairs = even.to(tl.int32) | odd.to(tl.int32) << 16
    return pairs


@triton.jit
def pairs_of_words(words: tl.tensor, ptx: tl.constexpr) -> tl.tensor:
    """A pair from the two low bytes of each word and one from the two high bytes, along a new axis."""
    if ptx:
        low = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x4140;", "=r,r", [words], tl.int32, True, 1)
        high = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x4342;", "=r,r", [words], tl.int32, True, 1)
    else:
        low = (words & 0xFF) | (words << 8 & 0xFF0000)
        high = (words >> 16 & 0xFF) | (words >> 8 & 0xFF0000)
    return tl.join(low, high)


@triton.jit
def bytes_of(pairs: tl.tensor, high: tl.constexpr, dtype: tl.constexpr, ptx: tl.constexpr) -> tl.tensor:
    """The low or the `high` byte of each half."""
    halves = halves_of(pairs, tl.int16)
    if ptx:
        code: tl.constexpr = "prmt.b32 $0, $1, $2, 0x7531;" if high else "prmt.b32 $0, $1, $2, 0x6420;"
        data = tl.inline_asm_elementwise(code, "=r,r,r", [halves], tl.int8, True, 4)
    else:
        data = (halves >> (8 if high else 0)).to(tl.int8)
    return data.to(dtype, bitcast=True)


@triton.jit
def power_of_two(scales: tl.tensor) -> tl.tensor:
    """What E8M0 bytes stand for, in fp32."""
    exponents = scales.to(tl.int32)
    is_special = (exponents == 0) | (exponents == 255)
    return (exponents << 23 | tl.where(is_special, 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def widen(
    pairs: tl.tensor,
    scales: tl.tensor,
    format: tl.constexpr,
    finite: tl.constexpr,
    small_scales: tl.constexpr,
    ptx: tl.constexpr,
) -> tl.tensor:
    """Pairs of bf16: elements times their scales, exactly. Unless `finite`, NaN and infinity are kept."""
    values = _placed(pairs, format, 8)
    if not finite and element_name(format) != "e2m1":
        # Only the special magnitudes carry into the sign's place. They get an exponent of all ones.
        step: tl.constexpr = 4 if element_name(format) == "e5m2" else 1
        values |= (((pairs & _both_halves(0x7F)) + _both_halves(step)) & _both_halves(0x80)) * 0xFF
    if has_e8m0_scales(format) and small_scales:
        values = _times(values, (scales.to(tl.int32) + bf16_bias_gap(format)) << 7, tl.bfloat16, ptx)
    else:
        gap = tl.full(scales.shape, (127 + bf16_bias_gap(format)) << 7, tl.int32)
        values = _times(values, gap, tl.bfloat16, ptx)
        if has_e8m0_scales(format):
            values = _times(values, power_of_two(scales).to(tl.int32, bitcast=True) >> 16, tl.bfloat16, ptx)
    return values


@triton.jit
def fold(
    pairs: tl.tensor, scales: tl.tensor, row_tops: tl.tensor, format: tl.constexpr, ptx: tl.constexpr
) -> tl.tensor:
    """Pairs of fp16: elements scaled relative to the top of their row. The caller has proved that exact."""
    top_exponent: tl.constexpr = 31 + fold_exponent(format) - (1 << (exponent_bits(format) - 1))
    exponents = tl.full(scales.shape, top_exponent, tl.int32)
    if has_e8m0_scales(format):
        exponents = tl.maximum(scales.to(tl.int32) + (top_exponent - row_tops[:, None]), 0)
    return _times(_placed(pairs, format, 5), exponents << 10, tl.float16, ptx)


@triton.jit
def widen_e4m3(data: tl.tensor, exponent: tl.constexpr, dtype: tl.constexpr, ptx: tl.constexpr) -> tl.tensor:
    """Finite E4M3 as `dtype`, times 2 ** exponent. `data` is row-major, in bytes or in units of two."""
    code: tl.constexpr = _e4m3_code(exponent, dtype == tl.bfloat16)
    if ptx and data.dtype == tl.int16:
        values = halves_of(tl.inline_asm_elementwise(code, "=r,=r,r", [data], tl.int32, True, 2), dtype)
    elif ptx:
        values = tl.inline_asm_elementwise(code, "=r,=r,r", [data], tl.int16, True, 4).to(dtype, bitcast=True)
    else:
        if data.dtype == tl.int16:
            data = tl.interleave(data, data >> 8)
        codes = data.to(tl.int32)
        placed = (codes << 24 & _FP32_SIGN) | (codes & 0x7F) << 20
        values = (placed.to(tl.float32, bitcast=True) * 2.0**120 * 2.0**exponent).to(dtype)
    return values


@triton.jit
def scale_by_e4m3(
    pairs: tl.tensor, scales: tl.tensor, format: tl.constexpr, dtype: tl.constexpr, ptx: tl.constexpr
) -> tl.tensor:
    """Pairs of `dtype`: E2M1 elements times their finite scales, over 2 ** E4M3_SCALE_SHIFT, exactly."""
    bias_gap: tl.constexpr = 126 if dtype == tl.bfloat16 else 14
    factors = widen_e4m3(scales, bias_gap - E4M3_SCALE_SHIFT, dtype, ptx).to(tl.uint16, bitcast=True)
    return _times(_placed(pairs, format, 8 if dtype == tl.bfloat16 else 5), factors.to(tl.int32), dtype, ptx)


@triton.jit
def scale_integers(pairs: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, ptx: tl.constexpr) -> tl.tensor:
    """Pairs of the scales' `dtype`: INT4 elements times their scales, rounded once."""
    if ptx:
        code: tl.constexpr = _BF16_INTEGERS if dtype == tl.bfloat16 else _FP16_INTEGERS
        values = tl.inline_asm_elementwise(code, "=r,r", [pairs], tl.int32, True, 1)
    else:
        low, high = (pairs & 15) - _INT4_ZERO, (pairs >> 16 & 15) - _INT4_ZERO
        values = _pairs_of(low.to(tl.float32).to(dtype), high.to(tl.float32).to(dtype))
    return _times(values, scales.to(tl.int32) & 0xFFFF, dtype, ptx)


@triton.jit
def halves_of(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _placed(pairs: tl.tensor, format: tl.constexpr, target_exponent_bits: tl.constexpr) -> tl.tensor:
    shift: tl.constexpr = 8 - (target_exponent_bits - exponent_bits(format))
    magnitudes: tl.constexpr = (0x70 if element_bits(format) == 4 else 0x7F) << shift
    if element_bits(format) == 4 and shift <= 4:
        # The two shifted copies do not overlap, so one product makes both.
        placed = (pairs & _both_halves(0xF0)) * (0x100 + (1 << shift)) & _both_halves(0x8000 + magnitudes)
    else:
        placed = (pairs << 8 & _both_halves(0x8000)) | (pairs << shift & _both_halves(magnitudes))
    return placed


@triton.jit
def _pairs_of(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return low.to(tl.uint16, bitcast=True).to(tl.int32) | high.to(tl.int16, bitcast=True).to(tl.int32) << 16


@triton.jit
def _times(pairs: tl.tensor, factors: tl.tensor, dtype: tl.constexpr, ptx: tl.constexpr) -> tl.tensor:
    """Multiplies each block's pairs by the bits of one factor."""
    blocks = tl.reshape(pairs, [factors.shape[0], factors.shape[1], pairs.shape[1] // factors.shape[1]])
    if ptx:
        code: tl.constexpr = _BF16_PRODUCT if dtype == tl.bfloat16 else "mul.rn.f16x2 $0, $1, $2;"
        both = (factors * 0x10001)[:, :, None]
        blocks = tl.inline_asm_elementwise(code, "=r,r,r", [blocks, both], tl.int32, True, 1)
    else:
        factor = factors.to(tl.int16).to(dtype, bitcast=True)[:, :, None]
        low = blocks.to(tl.int16).to(dtype, bitcast=True) * factor
        high = (blocks >> 16).to(tl.int16).to(dtype, bitcast=True) * factor
        blocks = _pairs_of(low, high)
    return tl.reshape(blocks, pairs.shape)
