"""The ways of storing quantized weights that we read. A new one is an entry in ENCODINGS.

An entry's name admits it in a config's settings (`quantization.py`), and the rest of the entry finds and
decodes its tensors (`matrices.py`).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moeyard.formats.numbers import FORMATS, Format, decode_e8m0, variants_of
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.weight import Weight
from moeyard.runtime.arithmetic import ceil_div

FP8_BLOCK = 128

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_FP8_SCALES = (*_E8M0, torch.float32, torch.bfloat16, torch.float16)


class Header(NamedTuple):
    """What is known of a tensor before it is read."""

    dtype: torch.dtype | str  # safetensors' own name, for a type that no weight has
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Encoding:
    name: str
    record: Format | None  # of what `decode` gives; None for floats, where no format holds the values
    dtypes: tuple[torch.dtype, ...]  # of the elements' tensor
    elements_per_entry: int
    scales_fit: Callable[[Header, int, int], bool]  # a matrix of so many rows and columns
    decode: Callable[..., Weight]  # takes the elements, the scales and then any global scale
    global_scale_suffix: str | None = None


def scaled_fp8(data: torch.Tensor, scales: torch.Tensor, format: str) -> QuantizedTensor:
    """An E4M3 matrix with float or E8M0 scales, all of which fp32 holds. One scale may serve all rows."""
    wide = decode_e8m0(scales.view(torch.uint8)) if scales.dtype in _E8M0 else scales.float()
    shape = FORMATS[format].scale_shape(data.shape)
    return QuantizedTensor(data, wide.reshape(-1, shape[-1]).expand(shape).contiguous(), format)


def nvfp4(
    data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor, *, divides: bool
) -> QuantizedTensor:
    """ModelOpt's global scale multiplies. That of compressed-tensors divides, and we keep its reciprocal."""
    factor = global_scale.double().reciprocal() if divides else global_scale
    return QuantizedTensor(data, scales, "nvfp4", global_scale=factor.float().reshape(-1, 1))


def int4(words: torch.Tensor, scales: torch.Tensor) -> QuantizedTensor:
    """compressed-tensors' int32 words. A scale of a longer group than any of ours is repeated."""
    data = words.contiguous().view(torch.uint8)
    group = 2 * data.shape[-1] // scales.shape[-1]
    block = max((each.column_step for each in _INT4 if group % each.column_step == 0), default=group)
    return QuantizedTensor(data, scales.repeat_interleave(group // block, dim=-1), "int4")


def _mx(name: str, dtypes: tuple[torch.dtype, ...]) -> Encoding:
    record = FORMATS[name]

    def scales_fit(scales: Header, rows: int, columns: int) -> bool:
        return scales.dtype in _E8M0 and scales.shape == (rows, columns / record.column_step)

    decode = functools.partial(QuantizedTensor, format=name)
    return Encoding(name, record, dtypes, 8 // record.element.bits, scales_fit, decode)


def _fp8(name: str, format: str, shapes: Callable[[int, int], list[tuple[int, ...]]]) -> list[Encoding]:
    def scales_fit(scales: Header, rows: int, columns: int) -> bool:
        return scales.dtype in _FP8_SCALES and scales.shape in shapes(rows, columns)

    def e5m2_values(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        ones = torch.ones_like(data, dtype=torch.float8_e4m3fn)
        return data.float() * scaled_fp8(ones, scales, format).dequantize()

    decode = functools.partial(scaled_fp8, format=format)
    return [
        Encoding(name, FORMATS[format], (torch.float8_e4m3fn,), 1, scales_fit, decode),
        Encoding(f"{name}_e5m2", None, (torch.float8_e5m2,), 1, scales_fit, e5m2_values),
    ]


def _block_shapes(rows: int, columns: int) -> list[tuple[int, ...]]:
    down, across = ceil_div(rows, FP8_BLOCK), ceil_div(columns, FP8_BLOCK)
    return [(down, across), (down, 1, across, 1)]  # the second is ModelOpt's


def _nvfp4(suffix: str, *, divides: bool) -> Encoding:
    record = FORMATS["nvfp4"]

    def scales_fit(scales: Header, rows: int, columns: int) -> bool:
        return scales == (record.scale_dtype, (rows, columns / record.column_step))

    decode = functools.partial(nvfp4, divides=divides)
    return Encoding("nvfp4", record, _FP4_PAIRS, 2, scales_fit, decode, suffix)


def _int4(record: Format) -> Encoding:
    def scales_fit(scales: Header, rows: int, columns: int) -> bool:
        if scales.dtype != record.scale_dtype or len(scales.shape) != 2 or 0 in (*scales.shape, columns):
            return False
        return scales.shape[0] == rows and columns % (scales.shape[1] * record.column_step) == 0

    return Encoding("int4", record, (torch.int32,), 8, scales_fit, int4)


_INT4 = sorted(variants_of("int4"), key=lambda record: -record.column_step)

# A small matrix may fit several. It then takes one that its config names, and else the first.
ENCODINGS = [
    _mx("mxfp4", _FP4_PAIRS),
    _mx("mxfp8", (torch.float8_e4m3fn,)),
    _mx("mxfp8_e5m2", (torch.float8_e5m2,)),
    *_fp8("fp8_block", "fp8_block", _block_shapes),
    *_fp8("fp8_row", "fp8_row", lambda n, k: [(n, 1), (n,)]),
    *_fp8("fp8_tensor", "fp8_row", lambda n, k: [(1, 1), (1,), ()]),
    *_fp8("fp8_group", "fp8_group", lambda n, k: [(n, ceil_div(k, FP8_BLOCK))]),
    _nvfp4(".weight_scale_2", divides=False),
    _nvfp4(".weight_global_scale", divides=True),
    *map(_int4, _INT4),
]
