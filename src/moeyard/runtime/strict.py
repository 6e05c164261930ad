"""The strict mode, in which a kernel that is not in a cache is an error."""

import contextlib
from collections.abc import Iterator
from typing import Any

from moeyard.runtime import settings

_open_blocks: list[None] = []


class ColdKernelError(RuntimeError):
    """In the strict mode, a call needed a kernel that had not been compiled."""


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Inside, a call on any thread raises ColdKernelError where it would compile one of moeyard's kernels."""
    if settings.triton_is_present():
        _guard_triton()
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()


def check_may_compile(kernel: str) -> None:
    if _open_blocks:
        raise ColdKernelError(
            f"the strict mode forbids compiling {kernel}; "
            "give warmup() this call's sizes and options, or make the call once before strict()"
        )


def _guard_triton() -> None:
    """Triton's own hooks run before it looks on the disk, or after it has compiled. This lies between."""
    from triton.compiler import ASTSource

    make_ir = ASTSource.make_ir
    if make_ir.__module__ == __name__:
        return

    def guarded_make_ir(source: Any, *arguments: Any, **options: Any) -> Any:
        if source.fn.fn.__module__.startswith("moeyard."):
            check_may_compile(f"the Triton kernel {source.name}")
        return make_ir(source, *arguments, **options)

    ASTSource.make_ir = guarded_make_ir
