"""Runs the ops with no GPU and with their launches taken out, to see which kernels they choose.

`begin` changes the process for good, so only the process of `builder.py` calls it.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch

from moeyard.runtime import backends, hip, settings
from moeyard.runtime.compiler import compile_kernel
from moeyard.runtime.device import DeviceInfo, device_info, let_cpu_stand_for
from moeyard.runtime.source import KernelSource
from moeyard.warmup.workload import Workload

_CPU = torch.device("cpu")


class TritonKernel(NamedTuple):
    name: str
    specialization: str


class Sighting(NamedTuple):
    """A call that launches a kernel."""

    workload: Workload
    tokens: int
    call: int
    launch_bytes: int  # the shared memory that a native launch adds


class Built(NamedTuple):
    name: str
    source: KernelSource | None  # None for a Triton kernel
    tokens: int
    launch_bytes: int
    code: bytes

    @property
    def backend(self) -> str:
        return "triton" if self.source is None else "native"


KernelId = KernelSource | TritonKernel


class _RunsOnTorch(Exception):
    """The reference would compute in earnest, on memory that holds anything."""


_launched: dict[KernelId, int] = {}
_wanted: dict[TritonKernel, Any] = {}  # the one being built, and then its compiled form
_for_good = contextlib.ExitStack()


def begin(target: DeviceInfo) -> None:
    let_cpu_stand_for(target)
    backends._why_no_native.cache_clear()
    backends._why_no_triton.cache_clear()
    _replace_torch()
    if backends.why_unavailable("native", _CPU) is None:
        _replace_native(target)
    if settings.triton_is_present():
        _replace_triton(target)


def discover(workload: Workload, tokens: int) -> tuple[dict[KernelId, Sighting], set[str]]:
    """The kernels of one step, and the ops that cut a call short by running on torch."""
    found: dict[KernelId, Sighting] = {}
    on_torch = set()
    for index, call in enumerate(workload.calls(tokens)):
        _launched.clear()
        try:
            call()
        except _RunsOnTorch as error:
            on_torch.add(str(error))
        for kernel, launch_bytes in _launched.items():
            found.setdefault(kernel, Sighting(workload, tokens, index, launch_bytes))
    return found, on_torch


def build(kernel: KernelId, seen: Sighting) -> Built:
    if isinstance(kernel, KernelSource):
        code = compile_kernel(kernel, device_info(_CPU).arch)
        return Built(kernel.entry, kernel, seen.tokens, seen.launch_bytes, code)
    # Triton compiles from a launch's own arguments, so the call is made again.
    _wanted[kernel] = None
    with contextlib.suppress(_RunsOnTorch):
        seen.workload.calls(seen.tokens)[seen.call]()
    compiled = _wanted.pop(kernel)
    return Built(kernel.name, None, seen.tokens, compiled.metadata.shared, compiled.kernel)


class _IdleKernel:
    def __init__(self, source: KernelSource, device: torch.device) -> None:
        self._source = source

    def launch(self, params: Mapping[str, Any], *, shared_bytes: int = 0, **geometry: Any) -> None:
        _launched[self._source] = shared_bytes

    def bind(self, params: Mapping[str, Any], **geometry: Any) -> Callable[[], None]:
        return lambda: self.launch(params)

    def resident_clusters(self, *, cluster: tuple[int, ...], **block: Any) -> int:
        return device_info(_CPU).sm_count // math.prod(cluster)


def _replace(owner: object, name: str, replacement: object) -> None:
    _for_good.enter_context(mock.patch.object(owner, name, replacement))


def _replace_torch() -> None:
    choose = backends._choose

    def choose_a_kernel(op: str, *arguments: Any) -> str:
        if (backend := choose(op, *arguments)) == "torch":
            raise _RunsOnTorch(op)
        return backend

    _replace(backends, "_choose", choose_a_kernel)


def _replace_native(target: DeviceInfo) -> None:
    if target.is_amd:
        _replace(hip, "Kernel", _IdleKernel)
        return
    from moeyard.runtime import launch, tensor_map

    _replace(launch, "Kernel", _IdleKernel)
    _replace(tensor_map, "encode", lambda *arguments: bytes(tensor_map.TENSOR_MAP_BYTES))


def _replace_triton(target: DeviceInfo) -> None:
    from triton.runtime import JITFunction

    from moeyard.runtime.triton_offline import compiling_for

    do_compile = JITFunction._do_compile

    def compile_if_wanted(function: Any, key: str, *arguments: Any) -> None:
        kernel = TritonKernel(function.fn.__name__, str(key))
        _launched[kernel] = 0
        if kernel in _wanted:
            _wanted[kernel] = do_compile(function, key, *arguments)

    _for_good.enter_context(compiling_for(target.arch))
    _replace(JITFunction, "_do_compile", compile_if_wanted)
