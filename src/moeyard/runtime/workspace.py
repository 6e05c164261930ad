"""Finds how much scratch memory a call takes, by running its host code and none of its kernels."""

from collections.abc import Callable
from typing import Any

from moeyard.runtime import watch
from moeyard.runtime.arithmetic import round_up
from moeyard.runtime.backends import BackendError
from moeyard.runtime.recipe import ALLOCATION_STEP
from moeyard.runtime.triton_launches import intercepted


def workspace_bytes(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """The most memory that `op(*args, **kwargs)` takes from torch's allocator, besides its results.

    `op` is one of moeyard's ops, or an MoE layer. No kernel of it runs and no argument is changed, so the
    tensors' values do not matter.
    """
    with intercepted(lambda *_: True), _DryRun() as run:
        result = op(*args, **kwargs)
    kept = set(map(watch.storage_of, watch.tensors_in(result)))
    scratch = (tensor for tensor in run.allocations if watch.storage_of(tensor) not in kept)
    return sum(round_up(tensor.untyped_storage().nbytes(), ALLOCATION_STEP) for tensor in scratch)


class _DryRun(watch.Watch):
    is_dry = True

    def note_backend(self, backend: str) -> None:
        if backend == "torch":
            raise BackendError("the torch backend has no workspace size: its temporaries follow the values")
