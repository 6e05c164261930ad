"""Runs the C++ dispatch and combine kernels on a CPU, so that their logic is tested without a GPU."""

import contextlib
import ctypes
import functools
import hashlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from moeyard.ep.native import legs
from moeyard.runtime import backends, cache
from moeyard.runtime.params import param_layout
from moeyard.runtime.source import INCLUDE_DIR, KernelSource

COMPILER = "g++"
_SHIM = Path(__file__).with_suffix(".h")
_OPTIONS = ("-std=c++20", "-O0", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-pthread")
_WAVES = 2  # enough for every path, and far fewer threads than a GPU's block has


@contextlib.contextmanager
def native_on_cpu(wave: int = 32) -> Iterator[None]:
    """Within it the native and hybrid backends can be built on a CPU, with waves of `wave` lanes."""
    with (
        mock.patch.object(backends, "_why_no_native", lambda device: None),
        mock.patch.object(legs, "load_on", lambda source, device: _shimmed_kernel(source, wave)),
    ):
        yield


class _ShimmedKernel:
    def __init__(self, source: KernelSource, library: bytes) -> None:
        self._layout = param_layout(source)
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(library)
            file.flush()
            self._launch = ctypes.CDLL(file.name).launch

    def bind(self, params: Mapping[str, Any], *, grid: tuple[int], threads: int) -> Callable[[], None]:
        return functools.partial(self._launch, self._layout.pack(params), grid[0])


@functools.cache
def _shimmed_kernel(source: KernelSource, wave: int) -> _ShimmedKernel:
    constants = dict(source.constants) | {"THREADS": _WAVES * wave, "WAVE": wave}
    source = KernelSource.of(source.path, source.entry, **constants)
    identity = repr((_OPTIONS, source.defines, source.files, _SHIM.read_text()))
    key = f"{source.entry}-cpu-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    library = cache.load(key)
    if library is None:
        library = _compile(source)
        cache.store(key, library)
    return _ShimmedKernel(source, library)


def _compile(source: KernelSource) -> bytes:
    main = f'extern "C" void launch(const void* p, int blocks) {{ shim::launch({source.entry}, p, blocks); }}'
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
