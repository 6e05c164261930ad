"""Compiles Triton kernels for a GPU that is not here, through their ordinary launchers."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from moeyard.runtime import settings
from moeyard.runtime.device import sm_number


def triton_target(arch: str) -> GPUTarget:
    if arch.startswith("sm_"):
        return GPUTarget("cuda", sm_number(arch), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


@contextlib.contextmanager
def compiling_for(arch: str) -> Iterator[list[Any]]:
    """Inside, a launch runs nothing, and adds its compiled kernel to the list. Tensors may be on the CPU.

    Each kernel is specialized on its arguments as in a real launch. This holds for the whole process.
    """
    if settings.triton_is_interpreted():
        raise RuntimeError("Triton compiles nothing while TRITON_INTERPRET=1")
    kernels: list[Any] = []
    run = JITFunction.run

    def compile_only(self: JITFunction, *arguments: Any, **options: Any) -> None:
        kernels.append(run(self, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(driver, "_active", _Driver(arch)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels


@dataclass(frozen=True)
class _Driver:
    arch: str

    def get_current_device(self) -> str:
        return self.arch  # Triton keeps its compiled kernels under this key

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return triton_target(self.arch)
