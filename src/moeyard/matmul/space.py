"""A matrix product as the host sees it. Each backend's own `space` lists its configurations."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from moeyard.formats.numbers import ALL_FORMATS, Format
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.weight import PackedWeight

Grouping = Literal["dense", "offsets", "counts"]
Output = Literal["plain", "gated", "scattered"]  # only the native backend has the last two


class Problem(NamedTuple):
    """All that the choice of a kernel may depend on."""

    m: int  # rows of `a`; with counts, the capacity of one expert
    n: int
    k: int
    experts: int  # 1 when dense
    grouping: Grouping
    expected_rows: int  # for each expert; m when dense
    a_format: str  # "bf16", "fp16" or a quantized format
    w_format: str  # the key of its record
    out_dtype: torch.dtype
    layout: str
    scale_range: ScaleRange
    batch_invariant: bool
    output: Output = "plain"
    gathered: bool = False  # the rows come through `Operands.sources`; only on the native backend

    @property
    def activations(self) -> Format:
        return ALL_FORMATS[self.a_format]

    @property
    def weights(self) -> Format:
        return ALL_FORMATS[self.w_format]

    @property
    def sizeless(self) -> "Problem":
        """A key for what does not depend on the sizes."""
        return self._replace(m=0, n=0, k=0, expected_rows=0)

    @property
    def flops(self) -> int:
        return 2 * self.experts * self.expected_rows * self.n * self.k

    @property
    def moved_bytes(self) -> int:
        """With every input read once and the output written once."""
        row = row_bytes(self.a_format, self.k) + self.n * self.out_dtype.itemsize
        return self.experts * (self.n * row_bytes(self.w_format, self.k) + self.expected_rows * row)


class Gate(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (up + up_offset)`, with gate <= limit and abs(up) <= limit."""

    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float = math.inf


class Operands(NamedTuple):
    """The tensors of a call. Activations and output have a leading axis: experts with counts, else 1."""

    a: torch.Tensor  # [groups, m, width]: 16-bit values or quantized data, with dense rows
    a_scales: torch.Tensor | None  # [groups, m, width], with any strides
    w: PackedWeight
    out: torch.Tensor  # [groups, m, n], with dense rows of any alignment
    bias: torch.Tensor | None  # [experts, n], contiguous; bf16, fp16 or fp32
    row_index: torch.Tensor | None  # offsets [experts + 1] or counts [experts]; contiguous int32 or int64
    gate: Gate = Gate()
    row_addresses: torch.Tensor | None = None  # int64 [groups, m]
    sources: torch.Tensor | None = None  # int32 [m]: the row of `a` that each row of the product takes


@dataclass(frozen=True)
class Config:
    """The base of each backend's configuration. Its text is what `config=` takes."""

    def __str__(self) -> str:
        fields = vars(self)
        return f"{self.backend}:" + ",".join(f"{name}={value}" for name, value in fields.items())

    @property
    def backend(self) -> str:
        raise NotImplementedError


def row_bytes(format_name: str, k: int) -> int:
    format = ALL_FORMATS[format_name]
    return format.data_width(k) + format.scale_bytes(k)
