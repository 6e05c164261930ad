"""Runs the C++ dispatch and combine kernels on a CPU, so that their logic is tested without a GPU."""

import contextlib
import functools
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from shims import cached_library, launch_of

from moeyard.runtime import backends, program
from moeyard.runtime.cpp.source import INCLUDE_DIR, KernelSource
from moeyard.runtime.plan import Geometry

COMPILER = "g++"
_SHIM = Path(__file__).with_suffix(".h")
_OPTIONS = ("-std=c++20", "-O0", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-pthread")
_WAVES = 2  # enough for every path, and far fewer threads than a GPU's block has


@contextlib.contextmanager
def native_on_cpu(wave: int = 32, sms: int | None = None) -> Iterator[None]:
    """Within it the native and hybrid backends can be built on a CPU, with waves of `wave` lanes.

    A launch runs its blocks in turn. With `sms`, those of all launches queue for that many places instead,
    as on a GPU, and a thread that launches stands for a stream.
    """
    with (
        ThreadPoolExecutor(sms) if sms else contextlib.nullcontext() as device,
        mock.patch.object(backends, "_why_no_native", lambda device: None),
        mock.patch.object(program, "load_on", lambda source, _: _ShimmedKernel(_built(source, wave), device)),
    ):
        yield


class _Library:
    def __init__(self, code: bytes) -> None:
        self._code, self._copies = code, threading.local()

    def run_blocks(self, packed: bytes, first: int, end: int) -> None:
        """A block's shared memory is static, so each thread loads a copy of its own."""
        if not hasattr(self._copies, "launch"):
            self._copies.launch = launch_of(self._code)
        self._copies.launch(packed, first, end)


class _ShimmedKernel:
    def __init__(self, library: _Library, device: Executor | None) -> None:
        self._library, self._device = library, device

    def launcher(self, geometry: Geometry, packed: bytes) -> Callable[[], object]:
        run, grid = functools.partial(self._library.run_blocks, packed), geometry.grid
        if (device := self._device) is None:
            return functools.partial(run, 0, grid[0])
        return lambda: list(device.map(run, range(grid[0]), range(1, grid[0] + 1)))


@functools.cache
def _built(source: KernelSource, wave: int) -> _Library:
    constants = dict(source.constants) | {"THREADS": _WAVES * wave, "WAVE": wave}
    source = KernelSource.of(source.path, source.entry, **constants)
    return _Library(cached_library(source, _compile, _OPTIONS, _SHIM.read_text()))


def _compile(source: KernelSource) -> bytes:
    main = (
        f'extern "C" void launch(void* p, int from, int to) {{ shim::launch({source.entry}, p, from, to); }}'
    )
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernel.so")
        files = (
            "-I",
            INCLUDE_DIR,
            "-include",
            _SHIM,
            "-include",
            source.path,
            "-x",
            "c++",
            "-",
            "-o",
            output,
        )
        command = [COMPILER, *_OPTIONS, "-shared", "-fPIC", *source.defines, *map(str, files)]
        done = subprocess.run(command, input=main, text=True, capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{source.path.name} did not compile for the CPU:\n{done.stderr}")
        return output.read_bytes()
