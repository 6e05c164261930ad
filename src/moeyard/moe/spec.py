"""What the backends of the layer's kernels agree on."""

import math
from dataclasses import dataclass

import torch

from moeyard.formats.tensor import QuantizedTensor
from moeyard.runtime.checks import check_choice

MAX_TOP_K = 32
MAX_GROUPS = 32
SMALLEST_WEIGHT_SUM = 1e-20  # keeps weights that all underflow from normalizing to NaN

Rows = torch.Tensor | QuantizedTensor


@dataclass(frozen=True)
class RoutingRule:
    """The options of `route`."""

    sigmoid: bool
    groups: int
    top_groups: int
    normalize: bool
    scale: float


@dataclass(frozen=True)
class Activation:
    """`gate * sigmoid(alpha * gate) * (up + up_offset)`, with gate <= limit and abs(up) <= limit."""

    alpha: float
    up_offset: float
    limit: float

    @classmethod
    def named(cls, name: str, limit: float | None = None) -> "Activation":
        check_choice("activation", name, _ACTIVATIONS)
        usual = _ACTIVATIONS[name]
        if limit is None:
            return usual
        if not limit > 0:
            raise ValueError(f"limit is {limit}; expected a positive number")
        return cls(usual.alpha, usual.up_offset, float(limit))


_ACTIVATIONS = {
    "swiglu": Activation(alpha=1.0, up_offset=0.0, limit=math.inf),
    "gpt_oss": Activation(alpha=1.702, up_offset=1.0, limit=7.0),
}


@dataclass(frozen=True)
class SortedRows:
    """One row for each pair of a token and an expert held here, by expert and then by token."""

    rows: Rows  # [tokens * top_k, hidden]; those past offsets[-1] are not written
    offsets: torch.Tensor  # int32 [experts + 1]
    positions: torch.Tensor  # int32 [tokens, top_k]: each pair's row, or -1


def data_and_scales(rows: Rows) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (rows.data, rows.scales) if isinstance(rows, QuantizedTensor) else (rows, None)
