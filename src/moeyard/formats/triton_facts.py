"""What a Triton kernel may ask about a format, whose name it has as a constant.

Triton's cache sees the name and not the record, so the facts under a released name never change.
"""

import triton

from moeyard.formats import elements, numbers


@triton.constexpr_function
def element_name(format: str) -> str:
    """As `tl.dot_scaled` spells it."""
    return numbers.ALL_FORMATS[format].element.name


@triton.constexpr_function
def element_bits(format: str) -> int:
    return numbers.ALL_FORMATS[format].element.bits


@triton.constexpr_function
def exponent_bits(format: str) -> int:
    return numbers.ALL_FORMATS[format].element.exponent_bits


@triton.constexpr_function
def mantissa_bits(format: str) -> int:
    return numbers.ALL_FORMATS[format].element.mantissa_bits


@triton.constexpr_function
def largest_element(format: str) -> float:
    return numbers.ALL_FORMATS[format].element.largest


@triton.constexpr_function
def block_size(format: str) -> int | None:
    return numbers.ALL_FORMATS[format].block


@triton.constexpr_function
def has_e8m0_scales(format: str) -> bool:
    return numbers.ALL_FORMATS[format].scale is elements.E8M0


@triton.constexpr_function
def has_row_scale(format: str) -> bool:
    return numbers.ALL_FORMATS[format].has_row_scale


@triton.constexpr_function
def has_fp32_scales(format: str) -> bool:
    return numbers.ALL_FORMATS[format].scale is elements.FP32
