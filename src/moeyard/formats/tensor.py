"""A tensor of low-precision elements together with its scales."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from moeyard.formats.numbers import (
    ALL_FORMATS,
    HALF_FORMATS,
    Format,
    decode_elements,
    format_named,
    variants_of,
)
from moeyard.runtime.checks import FLOAT_DTYPES, check_choice, check_tensor


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """Elements and scales along the last axis, as checkpoints store them.

    | format       | data                                           | scales                                 |
    |--------------|------------------------------------------------|----------------------------------------|
    | "mxfp4"      | uint8 [..., K/2], even element in the low bits | uint8 [..., K/32]                      |
    | "mxfp8"      | float8_e4m3fn [..., K]                         | uint8 [..., K/32]                      |
    | "mxfp8_e5m2" | float8_e5m2 [..., K]                           | uint8 [..., K/32]                      |
    | "fp8_row"    | float8_e4m3fn [..., K]                         | fp32 [..., 1]                          |
    | "fp8_group"  | float8_e4m3fn [..., K]                         | fp32 [..., ceil(K/128)]                |
    | "fp8_block"  | float8_e4m3fn [..., N, K]                      | fp32 [..., ceil(N/128), ceil(K/128)]   |
    | "nvfp4"      | as "mxfp4"                                     | float8_e4m3fn [..., K/16]              |
    | "int4"       | as "mxfp4", each code being its value plus 8   | bf16 or fp16 [..., K/32, 64 or 128]    |

    "nvfp4" also has a `global_scale`: an fp32 factor that broadcasts to [..., N, 1]. In "int4", element
    times scale is rounded to the scale's dtype.

    Raw bytes (uint8 or int8) and torch's own fp4 and E8M0 dtypes are accepted, and viewed as these.
    """

    data: torch.Tensor
    scales: torch.Tensor
    format: str
    global_scale: torch.Tensor | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        named = format_named(self.format)
        check_tensor(
            "data", self.data, dtypes=dict.fromkeys((named.element.torch_dtype, torch.uint8, torch.int8))
        )
        if self.data.dim() == 0:
            raise ValueError("data has no axes; expected at least one")
        check_fits("data", self.shape, named)
        scale_types = [each.scale for each in variants_of(named.name) if each.scale]
        dtypes = [dtype for each in scale_types for dtype in (each.dtype, each.torch_dtype)]
        dtypes += [torch.uint8] * (named.scale_dtype.itemsize == 1)
        check_tensor("scales", self.scales, dtypes=dict.fromkeys(dtypes), device=self.data.device)
        format = self.record
        check_tensor("scales", self.scales, shape=format.scale_shape(self.shape))
        check_global_scale(self.global_scale, format, self.shape, self.data.device)
        object.__setattr__(self, "data", self.data.view(format.data_dtype))
        object.__setattr__(self, "scales", self.scales.view(format.scale_dtype))

    @property
    def record(self) -> Format:
        """Of the records that have this format's name, the one that the scales fit."""
        if len(variants := variants_of(self.format)) == 1:
            return variants[0]
        columns, width = self.shape[-1], self.scales.shape[-1] if self.scales.dim() else -1
        for each in variants:
            if each.scale_dtype == self.scales.dtype and each.column_step * width == columns:
                return each
        blocks = ", ".join(dict.fromkeys(str(each.block) for each in variants))
        raise ValueError(
            f"scales has shape {list(self.scales.shape)} for rows of {columns} elements; "
            f"{self.format} has one scale for each {blocks} of them"
        )

    @property
    def shape(self) -> torch.Size:
        """The shape in elements."""
        *leading, width = self.data.shape
        return torch.Size((*leading, width * 8 // format_named(self.format).element.bits))

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Each element times its scale. In float64 the result is always exact."""
        check_choice("dtype", dtype, (*FLOAT_DTYPES, torch.float64))
        format = self.record
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        assert format.scale is not None
        values = decode_elements(self.data, format.element).to(wide)
        scales = decode_elements(self.scales, format.scale).to(wide)
        if format.block_rows > 1:
            scales = scales.repeat_interleave(format.block_rows, dim=-2)[..., : values.shape[-2], :]
        if format.block is None:
            values = values * scales
        else:
            whole = values.shape[-1] // format.block
            blocks = values[..., : whole * format.block].unflatten(-1, (whole, format.block))
            blocks.mul_(scales[..., :whole, None])
            if whole < scales.shape[-1]:
                values[..., whole * format.block :].mul_(scales[..., whole:])
        if format.is_rounded_to_scale:
            values = values.to(format.scale_dtype)
        if self.global_scale is not None:
            values.mul_(self.global_scale)
        return values.to(dtype)

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        target = torch.device(device)  # refuses a dtype, which would garble the bytes
        factor = None if self.global_scale is None else self.global_scale.to(target)
        return QuantizedTensor(self.data.to(target), self.scales.to(target), self.format, global_scale=factor)

    def as_arguments(self) -> tuple[torch.Tensor, torch.Tensor, str, torch.Tensor | None]:
        return self.data, self.scales, self.format, self.global_scale

    @classmethod
    def from_arguments(
        cls, data: torch.Tensor, scales: torch.Tensor, format: str, global_scale: torch.Tensor | None = None
    ) -> "QuantizedTensor":
        """The inverse of `as_arguments`. It checks nothing."""
        tensor = object.__new__(cls)
        vars(tensor).update(data=data, scales=scales, format=format, global_scale=global_scale)
        return tensor

    def __reduce__(self) -> tuple[Any, ...]:
        # As bytes: torch pickles fp8 tensors, but cannot load them again.
        scales = self.scales.view(torch.uint8) if self.scales.itemsize == 1 else self.scales
        parts = self.data.view(torch.uint8), scales, self.format
        if self.global_scale is None:
            return QuantizedTensor, parts
        return functools.partial(QuantizedTensor, global_scale=self.global_scale), parts

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format!r}, shape={list(self.shape)}, device='{self.device}')"


def record_of(x: torch.Tensor | QuantizedTensor) -> Format:
    """A plain tensor must be bf16 or fp16."""
    return x.record if isinstance(x, QuantizedTensor) else ALL_FORMATS[HALF_FORMATS[x.dtype]]


def values_of(x: torch.Tensor | QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    return x.dequantize(dtype) if isinstance(x, QuantizedTensor) else x.to(dtype)


def check_fits(argument: str, shape: Sequence[int], format: Format) -> None:
    """Refuses a shape, in elements, that the format's blocks cannot cover."""
    if format.block_rows > 1 and len(shape) < 2:
        raise ValueError(f"{argument} has one axis; {format.name} needs at least two")
    if shape[-1] % format.column_step:
        raise ValueError(
            f"{argument} has rows of {shape[-1]} elements; "
            f"{format.name} needs a multiple of {format.column_step}"
        )


def check_global_scale(factor: object, format: Format, shape: Sequence[int], device: torch.device) -> None:
    if not format.has_global_scale:
        if factor is not None:
            raise ValueError(f"global_scale is given, but {format.name} has none")
        return
    sizes = check_tensor("global_scale", factor, dtypes=(torch.float32,), device=device).shape
    rows = (*shape[:-1], 1)
    if len(sizes) > len(rows) or any(
        size not in (1, most) for size, most in zip(sizes[::-1], rows[::-1], strict=False)
    ):
        raise ValueError(
            f"global_scale has shape {list(sizes)}; expected one that broadcasts to {list(rows)}"
        )
