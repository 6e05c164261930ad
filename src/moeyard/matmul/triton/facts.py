"""What the GEMM kernel asks about a format, beyond `formats.triton_facts`."""

import triton

from moeyard.formats import numbers


@triton.constexpr_function
def scale_name(format: str) -> str:
    scale = numbers.ALL_FORMATS[format].scale
    return scale.name if scale else ""


@triton.constexpr_function
def scale_bits(format: str) -> int:
    scale = numbers.ALL_FORMATS[format].scale
    return scale.bits if scale else 0


@triton.constexpr_function
def block_rows(format: str) -> int:
    return numbers.ALL_FORMATS[format].block_rows


@triton.constexpr_function
def has_fp32_block_scales(format: str) -> bool:
    return numbers.ALL_FORMATS[format].has_fp32_block_scales


@triton.constexpr_function
def has_global_scale(format: str) -> bool:
    return numbers.ALL_FORMATS[format].has_global_scale


@triton.constexpr_function
def half_name(format: str) -> str:
    """The one 16-bit type that holds the format's values, or "" if they fit either."""
    record = numbers.ALL_FORMATS[format]
    holder = record.scale if record.is_rounded_to_scale else record.element
    return holder.name if holder and holder.bits == 16 else ""
