"""Runs a planner's calls, and plans each signature only once.

A signature is all that a planner can see: options, shapes, strides, types and alignments. Two calls with one
signature differ only in their addresses.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from moeyard.runtime import settings
from moeyard.runtime.aliasing import OutGuard
from moeyard.runtime.device import device_info
from moeyard.runtime.plan import ALIGNMENT, Plan
from moeyard.runtime.program import Program
from moeyard.runtime.trees import mapped, tensors_in

MOST_SIGNATURES = 4096  # for each planner; past it, the oldest goes
_PLAIN = frozenset((type(None), bool, int, float, str, torch.dtype))
_TENSOR = torch.Tensor
_CPU = torch.device("cpu")
_memos: "weakref.WeakSet[Memo]" = weakref.WeakSet()


class Memo:
    """`planner` takes a Plan and then a call's arguments.

    A call runs on `device` if that is given, and otherwise where `device_of`'s tensors are.
    """

    def __init__(
        self, planner: Callable[..., Any], device_of: str | None = None, *, device: torch.device | None = None
    ) -> None:
        self.planner, self._device_of, self._fixed_device = planner, device_of, device
        self.names = tuple(inspect.signature(planner).parameters)[1:]
        self._programs: dict[tuple[Any, ...], tuple[Program, OutGuard | None]] = {}
        _memos.add(self)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], results: Sequence[torch.Tensor] = ()) -> Any:
        facts = settings.per_call_variables()
        if kwargs:
            facts += kwargs
        tensors: list[torch.Tensor] = []
        addresses: list[int] = []
        if not _describe((*args, *kwargs.values()) if kwargs else args, facts, tensors, addresses):
            return self._run_once(args, kwargs, results)
        signature = tuple(facts)
        if (known := self._programs.get(signature)) is None:
            if settings.debug_dump_dir():
                return self._run_once(args, kwargs, results)
            plan, result = self.plan(args, kwargs)
            known = Program(plan, result), _guard(plan)
            if len(self._programs) >= MOST_SIGNATURES:
                with contextlib.suppress(KeyError, RuntimeError):  # another thread got there first
                    del self._programs[next(iter(self._programs))]
            self._programs[signature] = known
        program, guard = known
        if guard is not None and guard.collides(addresses):
            return self._run_apart(args, kwargs, results)
        return program.run(tensors, addresses, results)

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, Any]:
        """The plan of a call on its tensors' device, and the stand-ins of its results."""
        device = self._device(self._named(args, kwargs))
        plan = Plan(device_info(device), device)
        args, kwargs = plan.stand_ins((args, kwargs))
        plan.out = self._named(args, kwargs).get("out")
        return plan, self.planner(plan, *args, **kwargs)

    def _run_once(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], results: Sequence[torch.Tensor]
    ) -> Any:
        plan, result = self.plan(args, kwargs)
        tensors = tensors_in((args, kwargs))
        addresses = [tensor.data_ptr() for tensor in tensors]
        if (guard := _guard(plan)) is not None and guard.collides(addresses):
            return self._run_apart(args, kwargs, results)
        return self._observed(
            plan, args, kwargs, lambda: Program(plan, result).run(tensors, addresses, results)
        )

    def _run_apart(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], results: Sequence[torch.Tensor]
    ) -> Any:
        """Runs into a copy of `out`, which keeps the rows that the call leaves alone."""
        named = self._named(args, kwargs)
        out = named["out"]
        with torch.inference_mode():
            apart = out.clone(memory_format=torch.contiguous_format)
        result = self.run((), named | {"out": apart}, results)
        with torch.inference_mode():
            out.copy_(apart)
        return mapped(result, lambda tensor: out if tensor is apart else tensor)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs

    def _observed(
        self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Where an op dumps its call."""
        return run()

    def _device(self, named: dict[str, Any]) -> torch.device:
        deciding = tensors_in(named.get(self._device_of or "")) or tensors_in(named)
        device = self._fixed_device or (deciding[0].device if deciding else _CPU)
        for name, value in named.items():
            for tensor in tensors_in(value):
                if tensor.device != device:
                    raise ValueError(f"{name} is on {tensor.device}; expected {device}")
        return device


def forget() -> None:
    """Drops every plan, after a change to what chooses configurations."""
    for memo in _memos:
        memo._programs.clear()


def _guard(plan: Plan) -> OutGuard | None:
    return OutGuard(plan, plan.out) if isinstance(plan.out, _TENSOR) else None


def _describe(
    values: Iterable[Any], facts: list[Any], tensors: list[torch.Tensor], addresses: list[int]
) -> bool:
    """Extends the three lists. False if a value is of a kind that no signature can stand for."""
    for value in values:
        kind = type(value)
        if kind is _TENSOR or (kind not in _PLAIN and isinstance(value, _TENSOR)):
            address = value.data_ptr()
            strides = value.is_contiguous() or value.stride()  # which is the slower to ask for
            facts += value.shape, strides, value.dtype, value.device, address % ALIGNMENT
            tensors.append(value)
            addresses.append(address)
        elif kind in _PLAIN or isinstance(value, float):  # as numpy's floats are
            facts += kind, value  # since 1, 1.0 and True are equal
        elif hasattr(kind, "signature"):  # which stands for its `tensors`, whose layouts never change
            facts.append(value.signature)
            tensors += value.tensors
            addresses += map(_TENSOR.data_ptr, value.tensors)
        else:
            if hasattr(kind, "from_arguments"):
                value = value.as_arguments()
            elif kind is not tuple and kind is not list and not hasattr(kind, "_make"):
                return False
            facts += kind, len(value)
            if not _describe(value, facts, tensors, addresses):
                return False
    return True
