"""Reads a call of one of transformers' attention modules, in any family and release."""

import inspect
import sys
from typing import Any

import torch

HIDES = -1e4  # an additive mask at or below this leaves a key no weight


def argument_names(module: Any) -> list[str]:
    """Of its `forward`. Their order and their names differ between families and releases."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def cache_among(given: dict[str, Any]) -> Any:
    return given.get("cache", given.get("past_key_values"))


def modeling_of(module: Any) -> Any:
    return sys.modules[type(module).__module__]


def shown_by(mask: torch.Tensor) -> torch.Tensor:
    return mask > HIDES if mask.is_floating_point() else mask.bool()


def is_in_graph(mask: torch.Tensor) -> bool:
    """Its values cannot be read then."""
    return torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing())
