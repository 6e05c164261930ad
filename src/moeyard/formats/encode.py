"""Rounding to the number formats, in plain torch. Every kernel that quantizes gives these bits."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from moeyard.formats.elements import BF16, E2M1, E4M3, E8M0, FP16, FP32, INT4, INT4_ZERO, Element
from moeyard.formats.numbers import ALL_FORMATS, E4M3_NAN, E8M0_BIAS, E8M0_NAN, Format, format_named
from moeyard.formats.tensor import QuantizedTensor

SCALE_RULES = ("floor", "rceil", "even", "ceil")
SMALLEST_ROW_SCALE = 2.0**-126
SMALLEST_GLOBAL_SCALE = 2.0**-117  # times the least E4M3 scale, still a normal number

_MANTISSA_BITS = 23  # of fp32
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1
# Elements encoded at a time: a CPU's temporaries stay in its cache, and a GPU's stay bounded.
_CPU_CHUNK = 1 << 18
_GPU_CHUNK = 1 << 25


def encode(x: torch.Tensor, format: str, rule: str = "floor") -> QuantizedTensor:
    """`quantize` on the torch backend, without its argument checks. `format` is a record's key."""
    result = empty_quantized(x.shape, format, x.device)
    if result.global_scale is not None:
        find_global_scale(result, x)
    return encode_into(result, x, rule)


def find_global_scale(result: QuantizedTensor, x: torch.Tensor) -> None:
    """Writes the factor at which each matrix's largest finite magnitude takes the largest block scale."""
    format, factors = result.record, result.global_scale
    assert factors is not None
    largest = torch.zeros_like(factors)
    if x.numel():
        chunks = x.detach().reshape(-1, x.shape[-1]).split(_rows_at_once(x, 1))
        of_rows = torch.cat([rows.abs().nan_to_num_(0, 0).amax(-1) for rows in chunks])
        largest = of_rows.view(factors.numel(), -1).amax(-1).float()
    scales = _divided(largest, largest_product(format))
    factors.copy_(scales.clamp_(min=SMALLEST_GLOBAL_SCALE).view_as(factors))


def largest_product(format: Format) -> float:
    """Of an element and a block's scale."""
    assert format.scale is not None
    return format.element.largest * format.scale.largest


def half_scale_range(format: Format) -> tuple[float, float]:
    """The bounds of an INT4 scale. Above the second, the lowest code would stand for an infinity."""
    assert format.scale is not None
    return max(2.0**format.scale.least_exponent, SMALLEST_ROW_SCALE), format.scale.largest / INT4_ZERO


def encode_into(result: QuantizedTensor, x: torch.Tensor, rule: str) -> QuantizedTensor:
    """A global scale must be in `result` already."""
    target = result.record
    if x.numel() == 0:
        result.scales.fill_(SMALLEST_ROW_SCALE if target.has_row_scale else 0)
        return result
    columns = x.shape[-1]
    # Blocks of several rows must not straddle two matrices.
    height = x.shape[-2] if target.block_rows > 1 else x.numel() // columns
    matrices = x.detach().reshape(-1, height, columns)
    data = result.data.view(torch.uint8).view(len(matrices), height, -1)
    scales = result.scales.view(len(matrices), -1, result.scales.shape[-1])
    factors = None
    if result.global_scale is not None:
        factors = result.global_scale.expand(*x.shape[:-1], 1).reshape(len(matrices), height, 1)
    step = _rows_at_once(x, target.block_rows)
    for index, first in itertools.product(range(len(matrices)), range(0, scales.shape[1], step)):
        rows = index, slice(first * target.block_rows, (first + step) * target.block_rows)
        factor = None if factors is None else factors[rows]
        data[rows], scales[index, first : first + step] = _encode_rows(matrices[rows], target, rule, factor)
    return result


def empty_quantized(
    shape: Sequence[int], format: str, device: torch.device, global_shape: Sequence[int] | None = None
) -> QuantizedTensor:
    """A dense QuantizedTensor of `shape` elements, with nothing written to it."""
    return allocate_quantized(
        shape, format, lambda size, dtype: torch.empty(size, dtype=dtype, device=device), global_shape
    )


def allocate_quantized(
    shape: Sequence[int],
    format: str,
    empty: Callable[[Sequence[int], torch.dtype], torch.Tensor],
    global_shape: Sequence[int] | None = None,
) -> QuantizedTensor:
    """`format` is a record's key. If it has global scales, by default each matrix gets one."""
    target = ALL_FORMATS.get(format) or format_named(format)
    *leading, columns = shape
    data = empty((*leading, target.data_width(columns)), target.data_dtype)
    scales = empty(target.scale_shape(shape), target.scale_dtype)
    if global_shape is None:
        global_shape = (*shape[:-2], 1, 1)[-len(shape) :]
    factors = empty(global_shape, torch.float32) if target.has_global_scale else None
    return QuantizedTensor(data, scales, target.name, global_scale=factors)


def scale_offset(format: Format, rule: str) -> int:
    """A whole scale rule as one number, which kernels take as an argument.

    The scale byte of a finite block is `max(bits + offset, 0) >> 23`, where `bits` are those of its
    largest magnitude as an fp32. The offset carries into the exponent just where the rule rounds up,
    and takes away the exponent of the format's largest element.
    """
    fraction, exponent = math.frexp(format.element.largest)
    largest_mantissa = int((2 * fraction - 1) * (1 << _MANTISSA_BITS))
    carry = {
        "floor": 0,
        "rceil": _MANTISSA_MASK - largest_mantissa,
        "even": 1 << (_MANTISSA_BITS - format.element.mantissa_bits - 1),
        "ceil": _MANTISSA_MASK,
    }[rule]
    return carry - ((exponent - 1) << _MANTISSA_BITS)


def encode_elements(values: torch.Tensor, element: Element) -> torch.Tensor:
    """The bytes of fp32 `values` rounded to nearest, with ties to even, and saturated."""
    if element is INT4:
        return _pack_nibbles(values.round().clamp_(-INT4_ZERO, element.largest).add_(INT4_ZERO))
    if element is not E2M1:
        return values.clamp(-element.largest, element.largest).to(element.dtype).view(torch.uint8)
    # E2M1 steps by 1/2, then 1, then 2. So its code is the lowest of three lines, each rounded.
    magnitude = values.abs()
    codes = (magnitude * 2).round_()
    torch.minimum(codes, magnitude.round().add_(2), out=codes)
    torch.minimum(codes, magnitude.mul_(0.5).round_().add_(4).clamp_(max=7), out=codes)
    signs = (values.view(torch.int32) >> 28).bitwise_and_(8)
    return _pack_nibbles(signs.bitwise_or_(codes.to(torch.int32)))


def _rows_at_once(x: torch.Tensor, block_rows: int) -> int:
    """In rows of blocks."""
    return max((_CPU_CHUNK if x.is_cpu else _GPU_CHUNK) // (x.shape[-1] * block_rows), 1)


def _pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    pairs = codes.to(torch.uint8).contiguous().view(torch.int16)
    return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)


def _encode_rows(
    rows: torch.Tensor, format: Format, rule: str, factors: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes and the scales of a matrix. `factors` are its rows' global scales."""
    assert format.scale is not None
    (height, columns), block = rows.shape, format.block or rows.shape[1]
    values = rows.float()
    if height % format.block_rows or columns % block:
        values = F.pad(values, (0, -columns % block, 0, -height % format.block_rows))
    blocks = values.reshape(-1, format.block_rows, values.shape[1] // block, block)
    largest = blocks.abs().amax(dim=(1, 3), keepdim=True)
    is_finite = largest < math.inf
    if factors is not None:
        factors = factors[..., None, None]
        is_finite &= (factors >= SMALLEST_GLOBAL_SCALE) & (factors < math.inf)
    scaled, scales = _SCALERS[format.scale](_Blocks(blocks, largest, is_finite, factors), format, rule)
    codes = encode_elements(scaled.where(is_finite, 0), format.element)
    return codes.reshape(len(values), -1)[:height, : format.data_width(columns)], scales[:, 0, :, 0]


class _Blocks(NamedTuple):
    values: torch.Tensor
    largest: torch.Tensor  # magnitude of each
    is_finite: torch.Tensor
    global_scales: torch.Tensor | None


def _divided(values: torch.Tensor, divisor: float) -> torch.Tensor:
    # On a GPU, torch would multiply by the reciprocal of a plain number, which rounds differently.
    return values / torch.full_like(values, divisor)


def _scale_by_e8m0(blocks: _Blocks, format: Format, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    bits = blocks.largest.view(torch.int32) + scale_offset(format, rule)
    exponents = bits.clamp_(min=0) >> _MANTISSA_BITS
    scaled = blocks.values * ((2 * E8M0_BIAS - exponents) << _MANTISSA_BITS).view(torch.float32)
    return scaled, torch.where(blocks.is_finite, exponents, E8M0_NAN)


def _scale_by_fp32(blocks: _Blocks, format: Format, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    scales = _divided(blocks.largest, format.element.largest).clamp_(min=SMALLEST_ROW_SCALE)
    return blocks.values / scales, torch.where(blocks.is_finite, scales, math.nan)


def _scale_by_half(blocks: _Blocks, format: Format, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The 16 codes span from minus to plus the largest magnitude, as in compressed-tensors."""
    scales = _divided(blocks.largest, format.element.largest + 0.5).clamp_(*half_scale_range(format))
    scales = scales.to(format.scale_dtype)
    return blocks.values / scales.float(), torch.where(blocks.is_finite, scales, math.nan)


def _scale_by_e4m3(blocks: _Blocks, format: Format, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    assert blocks.global_scales is not None
    wanted = _divided(blocks.largest, format.element.largest) / blocks.global_scales
    codes = encode_elements(wanted.clamp_(min=2.0**E4M3.least_exponent), E4M3)
    scaled = blocks.values / (codes.view(E4M3.dtype).float() * blocks.global_scales)
    return scaled, codes.masked_fill_(~blocks.is_finite, E4M3_NAN).view(E4M3.dtype)


# For each type of scale: the blocks divided by their scales, and those scales.
_SCALERS = {
    E8M0: _scale_by_e8m0,
    FP32: _scale_by_fp32,
    BF16: _scale_by_half,
    FP16: _scale_by_half,
    E4M3: _scale_by_e4m3,
}
