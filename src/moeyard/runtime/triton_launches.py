"""Sees Triton's launches. Its own hooks get no arguments, and do not run under its interpreter."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from moeyard.runtime import settings

# Takes a kernel's name, its arguments by name and its grid. Returns whether to hold the launch back.
Interceptor = Callable[[str, dict[str, Any], Any], bool | None]

_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)
_patching = threading.RLock()


@contextlib.contextmanager
def intercepted(interceptor: Interceptor) -> Iterator[None]:
    """Shows `interceptor` this thread's launches, unless another already sees them."""
    if _interceptor.get() or not settings.triton_is_present():
        yield
        return
    from triton.runtime.jit import KernelInterface

    with _patching:
        launcher = KernelInterface.__getitem__

        def intercepting_launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
            def launch(*args: Any, **kwargs: Any) -> Any:
                arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
                if interceptor(kernel.fn.__name__, arguments, grid):
                    return None
                return launcher(kernel, grid)(*args, **kwargs)

            return launch if _interceptor.get() else launcher(kernel, grid)

        token = _interceptor.set(interceptor)
        KernelInterface.__getitem__ = intercepting_launcher
        try:
            yield
        finally:
            KernelInterface.__getitem__ = launcher
            _interceptor.reset(token)
