"""Runs the Triton GEMM with a method, tile, pipeline, epilogue and layout of the test's choice."""

import dataclasses
import math

import torch

from moeyard.formats.numbers import ALL_FORMATS
from moeyard.matmul import api
from moeyard.matmul.layouts import LAYOUTS
from moeyard.matmul.samples import in_format
from moeyard.matmul.triton import gemm, space
from moeyard.matmul.weight import K_STEP, PackedWeight, pack_as
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.arithmetic import round_up
from moeyard.runtime.device import device_info
from moeyard.runtime.ops import planned

prepare, launch = planned(api.prepare), planned(gemm.launch)
INTERPRETER = device_info(torch.device("cpu"))  # offers every trait; a GPU emulates those that it lacks
BASE = space.TritonConfig("bf16", 16, 128, 128, 4, 2, 1, "async", "direct")
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
UNWRITTEN = -12345.0


def operand(format, *shape, device):
    """Blocks differ in size, so that a scale read from the wrong place shows."""
    sizes = torch.randint(-3, 4, (*shape[:-1], -(-shape[-1] // 32))).exp2().repeat_interleave(32, -1)
    return in_format((torch.randn(shape) * sizes[..., : shape[-1]]).to(device), format)


def ragged(k, *formats):
    """The least width from `k` on that the formats allow."""
    return round_up(k, math.lcm(K_STEP, *(ALL_FORMATS[each].column_step for each in formats)))


def exact(x):
    return x.double() if isinstance(x, torch.Tensor) else x.dequantize(torch.float64)


def multiply(a, q, layout="plain", options=None, **traits):
    weight = q if isinstance(q, PackedWeight) else pack_as(q, LAYOUTS[layout])
    problem, operands, out = prepare(a, weight, **{"out_dtype": torch.float32} | (options or {}))
    out.fill_(UNWRITTEN)
    launch(problem, operands, dataclasses.replace(BASE, **traits))
    return out


def methods_of(a, q, layout, **options):
    return space.methods(prepare(a, pack_as(q, LAYOUTS[layout]), **options)[0], INTERPRETER)


def assert_close(out, expected, method="bf16"):
    on_fp8_cores = out.is_cuda and method in ("fp8", "scaled")
    assert worst_row_error(out, expected) <= (1e-3 if on_fp8_cores else 1e-5)
