"""Argument checks that the adapters share."""

import torch

from moeyard.runtime.checks import check_tensor


def refuse_unless_default(**given_and_default: tuple[object, object]) -> None:
    """Ignoring an option that changes the result would give a wrong one in silence."""
    for name, (given, default) in given_and_default.items():
        if isinstance(given, torch.Tensor) or given != default:
            raise ValueError(f"{name} is set, but moeyard does plain dense decode only; expected {default!r}")


def single_head(name: str, cache: torch.Tensor) -> torch.Tensor:
    return check_tensor(name, cache, shape=("pages", "page_size", 1, "width"))[:, :, 0]
