"""The number formats, and what their bytes mean."""

import functools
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
    if data.numel() == 0:
        return data.new_empty((*data.shape[:-1], 2 * data.shape[-1]), dtype=torch.float32)
    data = data.contiguous()
    pairs_of_bytes = (data.clone() if data.storage_offset() % 2 else data).view(-1).view(torch.uint16)
    values = _e2m1_quads(data.device).index_select(0, pairs_of_bytes.to(torch.int32))
    return values.view(torch.float32).view(*data.shape[:-1], -1)


@functools.cache
def _e2m1_quads(device: torch.device) -> torch.Tensor:
    """The four values of every 16 bits, each four as one wide element: lookups bound a CPU's decode."""
    values = torch.tensor([*E2M1_MAGNITUDES, *(-magnitude for magnitude in E2M1_MAGNITUDES)], device="cpu")
    codes = torch.arange(1 << 16, device="cpu")[:, None] >> torch.arange(0, 16, 4, device="cpu") & 15
    return values.float()[codes].view(torch.complex128).flatten().to(device)


def decode_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """The powers of two that scale bytes stand for, in fp32. Byte 0 is 2^-127 and 255 is NaN."""
    exponents = scales.to(torch.int32)
    # The top mantissa bit makes a subnormal 2^-127 of byte 0, and a NaN of byte 255.
    top_mantissa_bit = ((exponents == 0) | (exponents == E8M0_NAN)).to(torch.int32) << 22
    return (exponents << 23 | top_mantissa_bit).view(torch.float32)
