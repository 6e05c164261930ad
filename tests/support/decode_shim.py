"""Runs the C++ that lists, divides and merges `mla_decode`'s work on a CPU, around a scalar attention."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import cuda_shim
import torch
from shims import cpu_as_h100

from moeyard.runtime.cpp.params import TensorMap
from moeyard.runtime.cpp.source import KernelSource

_PIPELINE_CONSTANTS = ("STAGES", "CLUSTER", "PREFETCH", "IN_FLIGHT", "SHARED_BYTES", "GATHER")
_ASSEMBLY = {"mov.u32": "index = threadIdx.x;", "ex2": "x = exp2f(x);"}  # the rest is never called
_OPERANDS = "struct Bf16 {}; struct Fp16 {}; struct E4m3 {};"
_MORE_OF_CUDA = """
#pragma once
struct alignas(64) TensorMap { char opaque[128]; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) float2 { float x, y; };
#define __log2f log2f
#define __fdividef(a, b) ((a) / (b))
#define __ldcg(pointer) (*(pointer))
inline void fence_acquire() {}
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline float __shfl_sync(unsigned all, float value, int lane, int width) {
  return __shfl_sync(all, value, threadIdx.x % 32 / width * width + lane);
}
inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  return shim::fold(value, 0, [](unsigned a, unsigned b, int) { return a + b; });
}
"""


class _OnCpu(KernelSource):
    @property
    def files(self):
        files = super().files
        math = re.sub(
            r'asm(?: volatile)?\("([\w.]+) .*',
            lambda found: next((code for name, code in _ASSEMBLY.items() if name in found[1]), "abort();"),
            files["warp_math.cuh"],
        )
        attention = Path(__file__).with_suffix(".h").read_text()
        return files | {
            "warp_math.cuh": _MORE_OF_CUDA + math,
            "wgmma.cuh": _OPERANDS,
            "decode.cuh": attention,
        }


def _kernel(source):
    constants = dict(source.constants)
    if source.entry == "mla_decode":  # so that few are compiled
        constants |= dict.fromkeys(_PIPELINE_CONSTANTS, 1)
    return cuda_shim.Kernel(_OnCpu.of(source.path, source.entry, **constants))


@contextlib.contextmanager
def decode_on_cpu(sms=8):
    """Within it the CPU is an H100 with few SMs, and new tensors hold NaN or the largest integer."""
    with (
        cpu_as_h100(_kernel, sms),
        mock.patch.object(TensorMap, "encoder", lambda *_: lambda _: bytes(128)),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(True)
        yield
