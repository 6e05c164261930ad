"""Finds and replaces the tensors within a call's arguments and results.

A tree is made of lists, tuples, dicts and dataclasses. A class may instead say what it is made of, with
`as_arguments`, and how to put that together again, with `from_arguments`.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch


def tensors_in(tree: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    mapped(tree, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def mapped(tree: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """`tree`, with `change(tensor)` for each tensor. A branch in which nothing changes is not copied."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if (branches := _branches(tree)) is None:
        return tree
    parts, assemble = branches
    changed = [mapped(part, change) for part in parts]
    return tree if all(new is old for new, old in zip(changed, parts, strict=True)) else assemble(changed)


def builder(tree: Any, getter: Callable[[torch.Tensor], Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """`mapped`, prepared for many uses. `getter(tensor)` takes that tensor's replacement from a source."""
    if isinstance(tree, torch.Tensor):
        return getter(tree)
    if (branches := _branches(tree)) is None or not tensors_in(tree):
        return lambda _: tree
    builders, assemble = [builder(part, getter) for part in branches[0]], branches[1]
    if type(tree) is tuple and len(tree) == 2:  # what most ops return
        first, second = builders
        return lambda source: (first(source), second(source))
    return lambda source: assemble([build(source) for build in builders])


def _branches(tree: Any) -> tuple[Any, Callable[[list[Any]], Any]] | None:
    kind = type(tree)
    if kind is tuple or kind is list:
        return tree, kind
    if kind is dict:
        return tree.values(), lambda parts: dict(zip(tree, parts, strict=True))
    if hasattr(kind, "_make"):  # a named tuple
        return tree, kind._make
    if hasattr(kind, "from_arguments"):
        return tree.as_arguments(), lambda parts: kind.from_arguments(*parts)
    if dataclasses.is_dataclass(kind):

        def assemble(parts: list[Any]) -> Any:
            twin = copy.copy(tree)  # which skips the checks of its constructor
            vars(twin).update(zip(vars(tree), parts, strict=True))
            return twin

        return vars(tree).values(), assemble
    return None
