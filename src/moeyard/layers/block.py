"""What the blocks share. Each is a torch module that holds weights, and passes its calls to one op."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from moeyard.layers.norm import check_rows, empty_rows, normalize, summed_up
from moeyard.layers.spec import WeightedSum, check_out_format
from moeyard.matmul.api import Activations
from moeyard.matmul.weight import PackedWeight
from moeyard.moe import stages
from moeyard.runtime.checks import check_shape, check_tensor
from moeyard.runtime.plan import Plan


class Block(torch.nn.Module):
    op: ClassVar[Any]

    def description(self) -> Any:
        """All of this block that a call depends on: its op's first argument."""
        raise NotImplementedError

    def plan_call(self, *args: Any, **kwargs: Any) -> tuple[Plan, Any]:
        """The plan of a call, and the stand-ins of its results."""
        return self.op.record.plan((self.description(), *args), kwargs)

    def hold(self, *, persistent: bool = True, **tensors: torch.Tensor | None) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().contiguous(), persistent)


def check_matrix(name: str, weight: object, shape: Sequence[int | str], device: torch.device) -> torch.Size:
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"{name} is a {type(weight).__name__}; expected the result of pack_weight")
    check_shape(name, weight.shape, shape)
    if weight.device != device:
        raise ValueError(f"{name} is on {weight.device}; expected {device}")
    return weight.shape


# ---- The two ends of a feed-forward block


def empty_results(
    x: torch.Tensor, residual: torch.Tensor, out_format: str | None = None, **_: Any
) -> tuple[Activations, torch.Tensor]:
    return empty_rows(x, out_format), residual.new_empty(x.shape)


def check_call(
    norm: torch.Tensor,
    x: torch.Tensor,
    residual: torch.Tensor,
    next_norm: torch.Tensor | None,
    out_format: str | None,
) -> None:
    check_rows(x, norm, check_tensor("residual", residual))
    if next_norm is not None:
        check_tensor("next_norm", next_norm, shape=norm.shape, dtypes=[norm.dtype])
    elif out_format is not None:
        raise ValueError("out_format came without next_norm, whose result it quantizes; expected both")
    check_out_format(out_format, len(norm))


def finish(
    plan: Plan,
    y: torch.Tensor | WeightedSum,
    residual: Any,
    next_norm: torch.Tensor | None,
    eps: float,
    out_format: str | None,
    backend: str | None,
) -> tuple[Any, Any]:
    if next_norm is not None:
        result = normalize(plan, y, next_norm, eps, residual, out_format, backend)
        return result.rows, result.summed
    if isinstance(y, WeightedSum):
        y = summed_up(plan, y, stages.choose(plan, backend, y.terms.shape[1]))
    return y, residual
