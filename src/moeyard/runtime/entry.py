"""The way into a public op, which differs between eager code and code that torch.compile is tracing."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from moeyard.runtime import repeat

_P = ParamSpec("_P")
_R = TypeVar("_R")
_traced_forms: dict[str, Callable[..., Any]] = {}


def public_op(op: Callable[_P, _R]) -> Callable[_P, _R]:
    """An eager call skips torch's dispatcher. A traced one becomes the op's `traced_form`."""
    name = op.__qualname__

    @functools.wraps(op)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_dynamo_compiling():
            return _traced_forms[name](*args, **kwargs)
        return repeat.call(op, args, kwargs)

    return call


def traced_form(op: Callable[..., Any]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Marks the function that torch.compile traces in place of `op`."""

    def register(form: Callable[_P, _R]) -> Callable[_P, _R]:
        _traced_forms[op.__qualname__] = form
        return form

    return register


def never_traced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without its import of the compiler, which takes seconds."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call
