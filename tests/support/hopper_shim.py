"""Runs the indexer's C++ kernels on a CPU, so that their logic and barriers are tested without a GPU."""

import contextlib
import ctypes
import functools
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from shims import cached_library, cpu_as_h100, launch_of

from moeyard.runtime.cpp.params import TensorMap
from moeyard.runtime.cpp.source import INCLUDE_DIR
from moeyard.runtime.device import H100

COMPILER = "g++"
_SHIM = Path(__file__).with_suffix(".h")
_REPLACED = ("hopper.cuh", "wgmma.cuh", "instructions.cuh")
# A fortified longjmp refuses to change stacks.
_OPTIONS = (
    "-std=c++20",
    "-O1",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-gnu-unique",
    "-U_FORTIFY_SOURCE",
)
_MAIN = """
extern "C" bool launch(void* params, int grid, int threads, int shared_bytes, int cluster) {
  return shim::launch(%s, params, grid, threads, shared_bytes, cluster);
}"""


@contextlib.contextmanager
def hopper_on_cpu(sms=4):
    """Within it the CPU is an H100 with few SMs."""
    with (
        cpu_as_h100(_kernel, sms),
        mock.patch.object(TensorMap, "encoder", lambda self, _: functools.partial(_encoded, self)),
    ):
        yield


def _encoded(tensor_map, address):
    """It refuses what the driver would."""
    tensor, box, swizzle = tensor_map
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    steps = [stride for stride, size in zip(strides[:-1], tensor.shape, strict=False) if size > 1]
    assert tensor.numel() and tensor.stride(-1) == 1 and max(box) <= 256
    assert all(each % 16 == 0 for each in (address, *steps))
    assert swizzle in (0, box[-1] * tensor.element_size())
    return struct.pack("<Q10q40x", address, *tensor.shape[::-1], *strides[::-1], *box[::-1], swizzle)


class _Kernel:
    def __init__(self, code):
        self._launch = launch_of(code)
        self._launch.restype = ctypes.c_bool

    def launcher(self, geometry, packed):
        def launch():
            (grid,), threads, shared_bytes, (cluster,), _ = geometry
            assert shared_bytes <= H100.shared_memory
            ended_well = self._launch(packed, grid, threads, shared_bytes, cluster)
            assert ended_well, "the kernel hung, or wrote past its shared memory"

        return launch


@functools.cache
def _kernel(source):
    return _Kernel(cached_library(source, _compile, _OPTIONS, _SHIM.read_text()))


def _compile(source):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in source.files.items():
            if name in _REPLACED or not (INCLUDE_DIR / name).exists():
                Path(folder, name).write_text("" if name in _REPLACED else text)
        main = f'#include "{_SHIM}"\n#include "{source.path.name}"\n{_MAIN % source.entry}'
        files = "-I", folder, "-I", INCLUDE_DIR, "-xc++", "-", "-o", "k.so"
        command = [COMPILER, *_OPTIONS, "-shared", "-fPIC", *source.defines, *files]
        done = subprocess.run(command, input=main, text=True, capture_output=True, cwd=folder, check=False)
        assert done.returncode == 0, f"{source.path.name} did not compile for the CPU:\n{done.stderr}"
        return Path(folder, "k.so").read_bytes()
