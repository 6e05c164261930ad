"""A switch for programmatic dependent launch, so that benchmarks can report times without it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

is_allowed = ContextVar("overlap_is_allowed", default=True)


@contextlib.contextmanager
def allowed(value: bool) -> Iterator[None]:
    token = is_allowed.set(value)
    try:
        yield
    finally:
        is_allowed.reset(token)
