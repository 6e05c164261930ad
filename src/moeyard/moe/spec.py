"""What the backends of the layer's kernels agree on."""

from dataclasses import dataclass

import torch

from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.api import Activations
from moeyard.matmul.space import Gate
from moeyard.runtime.checks import check_choice, check_number

MAX_TOP_K = 32
MAX_GROUPS = 32
SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")  # native kernels know them by position
SMALLEST_WEIGHT_SUM = 1e-20  # keeps weights that all underflow from normalizing to NaN


@dataclass(frozen=True)
class RoutingRule:
    """The options of `route`."""

    scoring: str
    groups: int
    top_groups: int
    normalize: bool
    scale: float

    @property
    def counts_best_two(self) -> bool:
        """Whether a group competes with the sum of its best two scores, rather than with its best."""
        return self.scoring != "softmax"


_ACTIVATIONS = {"swiglu": Gate(), "gpt_oss": Gate(alpha=1.702, up_offset=1.0, limit=7.0)}


def activation_named(name: str, limit: float | None = None) -> Gate:
    check_choice("activation", name, _ACTIVATIONS)
    if limit is None:
        return _ACTIVATIONS[name]
    if not check_number("limit", limit) > 0:
        raise ValueError(f"limit is {limit}; expected a positive number")
    return _ACTIVATIONS[name]._replace(limit=float(limit))


@dataclass(frozen=True)
class SortedRows:
    """One row for each pair of a token and an expert held here, by expert and then by token."""

    rows: Activations  # [at least tokens * top_k, hidden]; those past offsets[-1] are not written
    offsets: torch.Tensor  # int32 [experts + 1]
    positions: torch.Tensor  # int32 [tokens, top_k]: each pair's row, or -1
    sources: torch.Tensor | None = (
        None  # int32: each row's token. With these, `rows` are the tokens, unsorted
    )


def data_and_scales(rows: Activations) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (rows.data, rows.scales) if isinstance(rows, QuantizedTensor) else (rows, None)
