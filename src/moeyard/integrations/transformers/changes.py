"""Whether a module still computes what its class says, so that a kernel may do its work instead."""

from typing import Any

import torch

from moeyard.integrations.as_built import has_global_hooks, has_hooks, is_from


def why_changed(module: Any, library: str, methods: tuple[str, ...] = ("forward",)) -> str | None:
    """`library` is the package that its methods must come from. Weights may change freely."""
    for name in methods:
        if name in vars(module):
            return f"has had its {name} replaced"
        if not is_from(getattr(type(module), name, None), library):
            return f"is a {_name_of(module)}, whose {name} is not that of {library}"
    return None


def why_not_plain_linear(module: Any) -> str | None:
    """A LoRA, for one, replaces the module; pruning adds a hook; and torchao subclasses the weight."""
    if not isinstance(module, torch.nn.Linear):
        return f"is a {_name_of(module)}"
    if reason := why_not_as_built(module, "torch.nn.modules"):
        return reason
    kind = type(module.weight)
    return None if kind in (torch.Tensor, torch.nn.Parameter) else f"has a {kind.__name__} for a weight"


def why_not_as_built(module: Any, library: str) -> str | None:
    """Why a linear layer's result may be more than the product with its weight."""
    if reason := why_changed(module, library) or why_hooked(module):
        return reason
    if has_global_hooks():
        return "is watched by a global hook"
    return None if module.bias is None else "has a bias"


def why_hooked(module: torch.nn.Module) -> str | None:
    return "has a forward hook" if has_hooks(module) else None


def _name_of(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
