"""Brings experts' matrices into the format that a user asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from moeyard.checkpoints.joining import join_rows
from moeyard.formats.elements import E8M0
from moeyard.formats.encode import SCALE_RULES
from moeyard.formats.numbers import ALL_FORMATS, Format, formats_for
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.weight import K_STEP, Weight
from moeyard.quant.api import quantize
from moeyard.runtime.checks import check_choice

WEIGHT_FORMATS = formats_for("weights")
MX_FORMATS = tuple(name for name in WEIGHT_FORMATS if ALL_FORMATS[name].scale is E8M0)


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


@dataclass(frozen=True)
class Rounding:
    """A matrix that has `format` already keeps its very bytes."""

    format: str
    rule: str | None = None

    @property
    def record(self) -> Format:
        return ALL_FORMATS[self.format]

    def for_quantized(self) -> "Rounding":
        """The rule "rceil" keeps fp8 elements, where "floor" would scale some to 480 and saturate them."""
        is_mxfp8 = self.record.scale is E8M0 and self.record.element.bits == 8
        return replace(self, rule=self.rule or "rceil") if is_mxfp8 else self

    def matrix(self, matrix: Weight, error: RoundingError | None = None) -> Weight:
        if self._holds(matrix):
            return matrix
        values, record = values_of(matrix).contiguous(), self.record
        rule = self.rule or "floor"
        rounded = quantize(values, self.format, rule=rule) if record.scale else values.to(record.data_dtype)
        if error is not None:
            error.add(values_of(rounded), values)
        return rounded

    def gate_up(self, parts: Sequence[Weight], error: RoundingError | None = None) -> Weight:
        """`parts` are gate and up, or both in one. Either way the result is what engines expect."""
        if not all(map(self._holds, parts)):
            if self.record.has_global_scale:  # they share it
                parts = [join_rows([values_of(part) for part in parts])]
            elif self.record.block_rows > 1 and len(parts) == 1:  # they share no block
                parts = values_of(parts[0]).chunk(2, dim=-2)
        return join_rows([self.matrix(part, error) for part in parts])

    def _holds(self, matrix: Weight) -> bool:
        return isinstance(matrix, QuantizedTensor) and matrix.format == self.format


def rounding_named(format: str | None, rule: str | None, argument: str = "experts") -> Rounding | None:
    check_choice(argument, format, (None, *WEIGHT_FORMATS))
    check_choice("rule", rule, (None, *SCALE_RULES))
    if rule is not None and format not in MX_FORMATS:
        raise ValueError(
            f"rule is {rule!r}, which chooses an MX format's scales, but {argument} is {format!r}"
        )
    return None if format is None else Rounding(format, rule)


def size_step(record: Format) -> int:
    """A packed matrix's rows are a multiple of this long."""
    return math.lcm(K_STEP, record.column_step)


def values_of(matrix: Weight) -> torch.Tensor:
    return matrix if isinstance(matrix, torch.Tensor) else matrix.dequantize()
