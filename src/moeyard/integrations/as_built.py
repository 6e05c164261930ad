"""Whether a library's modules still run that library's code, and nothing else."""

from typing import Any

import torch
from torch.nn.modules import module as torch_module


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_from(method: Any, library: str) -> bool:
    """A method that a class does not have is not changed."""
    while hasattr(method, "__wrapped__"):  # `functools.wraps` gives a wrapper its original's `__module__`
        wrapper = getattr(method, "__globals__", {}).get("__name__", "")
        if not wrapper.startswith((f"{library}.", "torch.")):
            return False
        method = method.__wrapped__
    return method is None or str(getattr(method, "__module__", "")).startswith(f"{library}.")
