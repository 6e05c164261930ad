"""One weight matrix, in whichever way its checkpoint stores it. The tensors tell; the config is not needed.

| writer             | elements                           | scales               |
|--------------------|------------------------------------|----------------------|
| gpt-oss            | `*_blocks` [..., K/32, 16]         | `*_scales`           |
| compressed-tensors | `.weight_packed`, or fp8 `.weight` | `.weight_scale`      |
| Quark              | `.weight` in uint8                 | `.weight_scale`      |
| DeepSeek-V4        | `.weight` in int8                  | `.scale`             |
| DeepSeek-V3        | `.weight` in fp8                   | `.weight_scale_inv`  |
"""

import math
from dataclasses import dataclass

import torch

from moeyard.checkpoints.files import Checkpoint
from moeyard.formats.numbers import MX_BLOCK, decode_e8m0
from moeyard.formats.tensor import QuantizedTensor
from moeyard.quant.api import quantize
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import FLOAT_DTYPES

FP8_BLOCK = 128
DATA_SUFFIXES = (".weight_packed", "_blocks", ".weight", "")
SCALE_SUFFIXES = (".weight_scale", "_scales", ".scale", ".weight_scale_inv", "_scale", "_scale_inv")

_E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_MX_FORMATS = {
    torch.uint8: "mxfp4",
    torch.int8: "mxfp4",
    torch.float4_e2m1fn_x2: "mxfp4",
    torch.float8_e4m3fn: "mxfp8",
    torch.float8_e5m2: "mxfp8_e5m2",
}


@dataclass(frozen=True)
class ScaledFp8:
    """fp8 with a scale for each 128 x 128 block, each row or the whole. It must be converted."""

    data: torch.Tensor
    scales: torch.Tensor  # fp32, with two axes

    def dequantize(self) -> torch.Tensor:
        scales = self.scales
        for axis, size in enumerate(self.data.shape):
            if scales.shape[axis] not in (1, size):
                scales = scales.repeat_interleave(FP8_BLOCK, dim=axis).narrow(axis, 0, size)
        return self.data.float() * scales


Matrix = torch.Tensor | QuantizedTensor | ScaledFp8


@dataclass
class RoundingError:
    """Adds up the relative L2 error of the matrices that were rounded."""

    squared_error: float = 0.0
    squared_norm: float = 0.0

    def add(self, rounded: torch.Tensor, original: torch.Tensor) -> None:
        self.squared_error += (rounded.float() - original).square_().sum().item()
        self.squared_norm += original.float().square().sum().item()

    @property
    def relative(self) -> float:
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0


def find(checkpoint: Checkpoint, stem: str, suffixes: tuple[str, ...]) -> str | None:
    return next((stem + suffix for suffix in suffixes if stem + suffix in checkpoint.names), None)


def data_name(checkpoint: Checkpoint, stem: str) -> str:
    """The tensor that holds the elements, or the name to report as missing."""
    return find(checkpoint, stem, DATA_SUFFIXES) or f"{stem}.weight"


def read_matrix(checkpoint: Checkpoint, stem: str, index: int | None = None) -> Matrix:
    """The weight whose tensors' names begin with `stem`, or one entry of a stack of them."""
    name = data_name(checkpoint, stem)
    data = checkpoint.read(name, index)
    if data.dtype in FLOAT_DTYPES:
        return data
    if data.dtype not in _MX_FORMATS:
        raise checkpoint.fault(name, f"has dtype {data.dtype}; expected 16 or 32-bit floats, MXFP4 or fp8")
    scales_name = find(checkpoint, stem, SCALE_SUFFIXES)
    if scales_name is None:
        usual = stem + ("_scales" if name.endswith("_blocks") else ".weight_scale")
        raise checkpoint.fault(name, f"is quantized, but its scale tensor, such as {usual!r}, is missing")
    scales = checkpoint.read(scales_name, index)
    if name.endswith("_blocks") and data.dim() == 3:
        data = data.flatten(1)
    if data.dim() != 2:
        raise checkpoint.fault(name, f"has shape {list(checkpoint.shape(name))}, which holds no matrix")

    format = _MX_FORMATS[data.dtype]
    rows, columns = len(data), data.shape[1] * (2 if format == "mxfp4" else 1)
    if scales.dtype in _E8M0_DTYPES and scales.shape == (rows, columns / MX_BLOCK):
        return QuantizedTensor(data, scales, format)
    blocks = (ceil_div(rows, FP8_BLOCK), ceil_div(columns, FP8_BLOCK))
    if format != "mxfp4" and scales.shape in (blocks, (rows, 1), (rows,), (1,), ()):
        wide = decode_e8m0(scales.view(torch.uint8)) if scales.dtype in _E8M0_DTYPES else scales.float()
        return ScaledFp8(data, wide if wide.dim() == 2 else wide.view(-1, 1))
    raise checkpoint.fault(
        scales_name,
        f"is {scales.dtype} {list(scales.shape)}; {format} needs E8M0 bytes [{rows}, {columns // MX_BLOCK}]",
    )


def values_of(matrix: Matrix) -> torch.Tensor:
    return matrix if isinstance(matrix, torch.Tensor) else matrix.dequantize()


def in_format(
    matrix: Matrix, format: str, device: torch.device, error: RoundingError | None = None
) -> QuantizedTensor:
    """The very bytes if `matrix` has that format, and else its values rounded to it."""
    if isinstance(matrix, QuantizedTensor) and matrix.format == format:
        return matrix.to(device)
    values = values_of(matrix).to(device).contiguous()
    rounded = quantize(values, format)
    if error is not None:
        error.add(rounded.dequantize(), values)
    return rounded
