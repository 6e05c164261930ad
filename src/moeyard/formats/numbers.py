"""The number formats, and what their bytes mean."""

from dataclasses import dataclass

import torch

from moeyard.runtime.checks import check_choice

MX_BLOCK = 32  # elements that share one E8M0 scale
E8M0_BIAS = 127
E8M0_NAN = 255
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Format:
    name: str
    exponent_bits: int
    mantissa_bits: int
    largest: float
    data_dtype: torch.dtype
    is_mx: bool  # one E8M0 scale a block; otherwise one fp32 scale a row

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.is_mx else torch.float32

    def data_width(self, columns: int) -> int:
        return columns * self.bits // 8

    def scale_width(self, columns: int) -> int:
        return columns // MX_BLOCK if self.is_mx else 1


FORMATS = {
    each.name: each
    for each in (
        Format("mxfp4", 2, 1, 6.0, torch.uint8, is_mx=True),
        Format("mxfp8", 4, 3, 448.0, torch.float8_e4m3fn, is_mx=True),
        Format("mxfp8_e5m2", 5, 2, 57344.0, torch.float8_e5m2, is_mx=True),
        Format("fp8_row", 4, 3, 448.0, torch.float8_e4m3fn, is_mx=False),
    )
}


def format_named(name: str, argument: str = "format") -> Format:
    check_choice(argument, name, FORMATS)
    return FORMATS[name]


def decode_elements(data: torch.Tensor, format: Format) -> torch.Tensor:
    """The unscaled elements, in fp32."""
    if format.bits == 8:
        return data.view(format.data_dtype).float()
    codes = torch.stack((data & 15, data >> 4), dim=-1).flatten(-2).to(torch.int32)
    # Placed in an fp32, the three magnitude bits spell their value, but for the one subnormal.
    magnitude = codes & 7
    bits = torch.where(magnitude < 2, magnitude * (126 << 23), (magnitude + 252) << 22)
    return (bits | (codes >> 3 << 31)).view(torch.float32)


def decode_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """The powers of two that scale bytes stand for, in fp32. Byte 0 is 2^-127 and 255 is NaN."""
    exponents = scales.to(torch.int32)
    # The top mantissa bit makes a subnormal 2^-127 of byte 0, and a NaN of byte 255.
    top_mantissa_bit = ((exponents == 0) | (exponents == E8M0_NAN)).to(torch.int32) << 22
    return (exponents << 23 | top_mantissa_bit).view(torch.float32)
