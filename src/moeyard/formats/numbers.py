"""The number formats, and what their bytes mean."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from moeyard.formats.elements import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    FP32,
    INT4,
    INT4_ZERO,
    NO_ELEMENT,
    Element,
)
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import check_choice

MX_BLOCK = 32  # elements that share one E8M0 scale
E8M0_BIAS = 127
E8M0_NAN = 255
E4M3_NAN = 0x7F
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

Role = Literal["weights", "activations", "dispatch"]  # a GEMM's two operands, and tokens between ranks
_ANY_ROLE: tuple[Role, ...] = ("weights", "activations", "dispatch")


@dataclass(frozen=True, eq=False)
class Format:
    """A value is an element times its scale. Code asks for these facts, and never compares the name."""

    name: str
    element: Element
    scale: Element | None
    block: int | None  # neighbours along the last axis that share a scale; None for the whole row
    roles: tuple[Role, ...]
    block_rows: int = 1  # neighbouring rows that share their scales
    has_partial_blocks: bool = False  # a last block may be short
    has_global_scale: bool = False  # a second factor, in fp32, of which each row has at most one
    is_rounded_to_scale: bool = False  # element times scale is then rounded to the scale's type
    partners: tuple[str, ...] | None = None  # the activations that such weights take; None for all
    variant: str = ""  # tells apart the records of one name, which differ in their scales

    @property
    def key(self) -> str:
        """Its place in ALL_FORMATS. For the first record of a name, that is the name."""
        return self.name + self.variant

    @property
    def has_row_scale(self) -> bool:
        return self.scale is not None and self.block is None

    @property
    def has_fp32_block_scales(self) -> bool:
        """No tensor-core operand can hold such a scale, so it multiplies the sum over its block."""
        return self.scale is FP32 and self.block is not None

    @property
    def column_step(self) -> int:
        """The length of a row is a multiple of this."""
        return 1 if self.has_partial_blocks else self.block or 1

    @property
    def data_dtype(self) -> torch.dtype:
        return self.element.dtype

    @property
    def scale_dtype(self) -> torch.dtype:
        assert self.scale is not None
        return self.scale.dtype

    def data_width(self, columns: int) -> int:
        """In bytes."""
        return columns * self.element.bits // 8

    def scale_width(self, columns: int) -> int:
        return ceil_div(columns, self.block) if self.block else int(self.has_row_scale)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        *leading, columns = shape
        if self.block_rows > 1:
            leading[-1] = ceil_div(leading[-1], self.block_rows)
        return (*leading, self.scale_width(columns))

    def scale_bytes(self, columns: int) -> int:
        """A row's share of them."""
        return self.scale_width(columns) * self.scale.bits // (8 * self.block_rows) if self.scale else 0

    def constants(self, prefix: str) -> dict[str, int]:
        """The macros from which a C++ kernel makes its `elements::Format`."""
        return {
            f"{prefix}_ELEMENT": self.element.code,
            f"{prefix}_SCALE": self.scale.code if self.scale else NO_ELEMENT,
            f"{prefix}_BLOCK": self.block or 0,
        }


_HALVES = ("bf16", "fp16")
_HALVES_AND_FP8 = (*_HALVES, "fp8_group", "fp8_row")
_FP8_GROUP = Format(
    "fp8_group", E4M3, FP32, 128, _ANY_ROLE, has_partial_blocks=True, partners=_HALVES_AND_FP8
)
_INT4 = Format("int4", INT4, BF16, 32, ("weights",), is_rounded_to_scale=True, partners=_HALVES)

ALL_FORMATS = {
    each.key: each
    for each in (
        Format("bf16", BF16, None, None, ("weights", "activations"), partners=_HALVES),
        Format("fp16", FP16, None, None, ("weights", "activations"), partners=_HALVES),
        Format("mxfp4", E2M1, E8M0, MX_BLOCK, _ANY_ROLE),
        Format("mxfp8", E4M3, E8M0, MX_BLOCK, _ANY_ROLE),
        Format("mxfp8_e5m2", E5M2, E8M0, MX_BLOCK, _ANY_ROLE),
        Format("fp8_row", E4M3, FP32, None, _ANY_ROLE),
        _FP8_GROUP,
        replace(_FP8_GROUP, name="fp8_block", roles=("weights",), block_rows=128),
        Format("nvfp4", E2M1, E4M3, 16, ("weights",), has_global_scale=True, partners=_HALVES),
        _INT4,
        *(
            replace(_INT4, scale=scale, block=block, variant=f"_{scale.name}_{block}")
            for scale, block in ((BF16, 64), (BF16, 128), (FP16, 32), (FP16, 64), (FP16, 128))
        ),
    )
}
# Those of a QuantizedTensor, by name.
FORMATS = {name: each for name, each in ALL_FORMATS.items() if each.scale and not each.variant}
HALF_FORMATS = {each.data_dtype: name for name, each in ALL_FORMATS.items() if each.scale is None}
# A table, since torch.compile warns of a cached function and then runs it anyway.
_VARIANTS = {name: tuple(each for each in ALL_FORMATS.values() if each.name == name) for name in ALL_FORMATS}


def formats_for(role: Role) -> tuple[str, ...]:
    return tuple(name for name, each in ALL_FORMATS.items() if role in each.roles and not each.variant)


def variants_of(name: str) -> tuple[Format, ...]:
    return _VARIANTS[name]


def partners_of(weights: Format) -> tuple[str, ...]:
    """The formats of the activations that these weights may multiply."""
    return weights.partners or formats_for("activations")


def check_pair(a_format: str, weights: Format, argument: str = "a") -> None:
    if a_format not in (partners := partners_of(weights)):
        raise ValueError(
            f"{argument} is {a_format}, which {weights.name} weights do not take; "
            f"expected one of {', '.join(partners)}"
        )


def format_named(name: str, argument: str = "format", role: Role | None = None) -> Format:
    """The quantized format that a caller's `argument` names, if it may play `role`."""
    check_choice(argument, name, FORMATS)
    format = FORMATS[name]
    if role is not None and role not in format.roles:
        fitting = (repr(each) for each in formats_for(role) if each in FORMATS)
        raise ValueError(
            f"{argument} is {name!r}, which is for {' and '.join(format.roles)} only; "
            f"for {role}, expected one of {', '.join(fitting)}"
        )
    return format


def decode_elements(data: torch.Tensor, element: Element) -> torch.Tensor:
    """The unscaled elements, or the values of scales, in fp32."""
    if element is E8M0:
        return decode_e8m0(data)
    if element is E2M1:
        return _decode_e2m1(data)
    if element is INT4:
        return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2).float().sub_(INT4_ZERO)
    return data.float()


def _decode_e2m1(data: torch.Tensor) -> torch.Tensor:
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
