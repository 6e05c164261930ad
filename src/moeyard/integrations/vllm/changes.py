"""Notices what a program changes in vLLM's modules between steps, which the blocks would not see."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from vllm.model_executor.parameter import ModelWeightParameter

from moeyard.integrations.as_built import has_global_hooks, has_hooks, is_from
from moeyard.integrations.vllm.serving import decline_if


class _CountsData:
    """torch counts a tensor's writes, but not those through `data`, which is how vLLM's loaders write."""

    @property
    def data(self: Any) -> torch.Tensor:
        return self.detach()  # which shares the count

    @data.setter
    def data(self: Any, values: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


class CountedParameter(_CountsData, torch.nn.Parameter):
    pass


class CountedWeight(_CountsData, ModelWeightParameter):
    pass


_COUNTED = {torch.nn.Parameter: CountedParameter, ModelWeightParameter: CountedWeight}
_COUNTED |= {counted: counted for counted in _COUNTED.values()}
_count_of = operator.attrgetter("_version")


def check_countable(*modules: torch.nn.Module) -> None:
    for kind in {type(each) for module in modules for each in module.parameters()}:
        decline_if({f"we cannot follow writes to a {kind.__name__}": kind not in _COUNTED})


class Writes:
    """Those to the parameters of some modules. Asking for them does not wait for the device."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._aliases = []  # as plain tensors they answer fastest
        for parameter in (each for module in modules for each in module.parameters()):
            parameter.__class__ = _COUNTED[type(parameter)]
            self._aliases.append(parameter.detach())

    def count(self) -> int:
        return sum(map(_count_of, self._aliases))


def why_other_code_runs(modules: Sequence[torch.nn.Module]) -> str | None:
    """Why calling them would run more than their makers' code."""
    for module in modules:
        if has_hooks(module) or "forward" in vars(module):
            return "a module has a hook"
    for kind in {type(module) for module in modules}:
        if not any(is_from(kind.forward, library) for library in ("vllm", "torch", "moeyard")):
            return f"{kind.__name__} has another forward than vLLM's"
    return "torch has a hook on every module" if has_global_hooks() else None


def places(modules: Iterable[torch.nn.Module]) -> list[int]:
    """Differs once one of them has another child, another parameter, or a parameter in other memory."""
    found: list[int] = []
    for module in modules:
        found += map(id, module._modules.values())
        for parameter in module._parameters.values():
            found += () if parameter is None else (id(parameter), parameter.data_ptr())
    return found
