"""Makes the names of moeyard's kernels in Triton's disk cache the same in every process."""

import functools
from typing import Any

from triton.runtime.jit import DependenciesFinder


@functools.cache
def hash_callees_first() -> None:
    """Triton 3.6 counts a callee's constants only if an earlier kernel has had that callee hashed.

    A kernel's name then depends on the order of first calls, and a warm cache misses.
    """
    update_hash = getattr(DependenciesFinder, "_update_hash", None)
    if update_hash is None:
        return

    def update_in_order(finder: Any, callee: Any) -> None:
        if finder.globals.get("__name__", "").startswith("moeyard."):
            _ = callee.cache_key
        update_hash(finder, callee)

    DependenciesFinder._update_hash = update_in_order
