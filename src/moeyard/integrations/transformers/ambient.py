"""What the modules that we put into a model do about autocast, gradients and the default device."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from moeyard.runtime.checks import HALF_DTYPES


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """For reading, packing and writing weights."""
    with contextlib.ExitStack() as modes:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type == "meta":
            modes.enter_context(torch.device("cpu"))
        yield


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def as_autocast(x: torch.Tensor) -> torch.Tensor:
    """What a product of torch's would take in its place."""
    return x if (dtype := autocast_dtype(x)) is None else x.to(dtype)


def why_mixed_precision(module: torch.nn.Module, hidden: torch.Tensor) -> str | None:
    """Results of two 16-bit types meet in fp32, which neither our caches nor our kernels take."""
    if (cast := autocast_dtype(hidden)) is None:
        return None
    # DeepSeek-V4's attention may have only fp32 parameters, and runs only in bf16.
    own = [each.dtype for each in module.parameters() if each.dtype in HALF_DTYPES] or [torch.bfloat16]
    return None if cast == own[0] else f"autocast is to {cast}, and the model is in {own[0]}"


def refusing_backward(result: torch.Tensor, module: torch.nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
    """A backward pass would otherwise take only the residual stream, and give wrong gradients.

    A forward pass cannot raise: many run with gradients on, and never ask for one.
    """
    if not torch.is_grad_enabled():
        return result
    sources = [each for each in itertools.chain(inputs, module.parameters()) if each.requires_grad]
    return _NoGradient.apply(type(module).__name__, result, *sources) if sources else result


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, name: str, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        context.owner, context.layouts = name, [(each.shape, each.dtype) for each in sources]
        return result.clone()  # torch would refuse a later write to a view

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        never = _refuse_gradient(gradient, context.owner)
        return None, None, *(never.to(dtype).expand(shape) for shape, dtype in context.layouts)


@torch.library.custom_op("moeyard::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: torch.Tensor, owner: str) -> torch.Tensor:
    """An operator, since a compiler traces the backward pass even if it never runs."""
    raise RuntimeError(f"{owner} ran on moeyard's kernels, which have no gradients; use the unpatched model")


_refuse_gradient.register_fake(lambda gradient, owner: gradient.new_empty(()))
