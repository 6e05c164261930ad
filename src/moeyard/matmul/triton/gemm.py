"""Launches the Triton GEMM."""

import functools
import math

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from moeyard.formats.elements import FP32
from moeyard.matmul.layouts import PANEL_K, STRIP_ROWS, panel_bytes, scale_bytes_in_panel, scales_beside_panel
from moeyard.matmul.space import Operands, Problem
from moeyard.matmul.triton.arguments import Activations, Output, Tiling, Weights
from moeyard.matmul.triton.kernel import add_splits_kernel, gemm_kernel
from moeyard.matmul.triton.panels import element_bytes, unit_bytes
from moeyard.matmul.triton.space import TritonConfig, has_small_scales, scales_each_step
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two
from moeyard.runtime.checks import ROW_ALIGNMENT, has_aligned_rows
from moeyard.runtime.device import DeviceInfo, sm_number
from moeyard.runtime.plan import Plan

_ADD_ROWS, _ADD_COLUMNS = 2, 256  # the tile of `add_splits_kernel`
_SWIZZLE_BYTES = 128  # the widest row that a descriptor copies with a swizzle
_UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by their bytes


def launch(plan: Plan, problem: Problem, operands: Operands, config: TritonConfig) -> None:
    info = plan.info
    tiling, add_tiling = _tilings(problem, config, info)
    steps_per_split = ceil_div(ceil_div(problem.k, config.block_k), config.split_k)
    is_split = config.split_k > 1
    out = _output(operands.out[None])
    target = out
    if is_split:
        target = _output(plan.empty((config.split_k, *operands.out.shape), torch.float32))
    a, w = _activations(operands), _weights(problem, operands, config.method)
    if config.method == "fp8" and scales_each_step(problem):
        # A cast in the kernel would take each tile out of shared memory and back.
        a = a._replace(data=operands.a)
    a_descriptor = w_descriptor = out_descriptor = None
    if config.loads_by_descriptor:
        a_descriptor = _descriptor(
            a.data, [1, config.block_m, a.data.shape[-1] * config.block_k // problem.k]
        )
        w_descriptor = _weight_descriptor(problem, w.data, config)
    if config.epilogue != "direct" and not is_split and _suits_a_descriptor(operands.out):
        out_descriptor = _descriptor(operands.out, [1, config.block_m, config.block_n])
    rows = (operands.row_index, problem.experts, problem.m)
    options = {"enable_fp_fusion": False} | ({"launch_pdl": True} if tiling.overlap else {})
    # Left to itself, the assembler spills to make room for more programs than shared memory holds.
    # With 4-bit weights, those of sm_120 do fit.
    would_spill = info.arch == "sm_100" or (info.arch == "sm_120" and problem.weights.element.bits > 4)
    registers = {"maxnreg": 255} if would_spill else {}

    plan.launch_triton(
        gemm_kernel, (_programs(problem, config.block_m, config.block_n, info), config.split_k),
        a, w, target, a_descriptor, w_descriptor, out_descriptor, None if is_split else operands.bias,
        *rows, problem.n, problem.k, steps_per_split, tiling,
        num_warps=config.warps, num_stages=config.stages, **options, **registers,
    )  # fmt: skip
    if is_split:
        grid = (_programs(problem, _ADD_ROWS, _ADD_COLUMNS, info),)
        plan.launch_triton(
            add_splits_kernel,
            grid,
            target,
            out,
            operands.bias,
            *rows,
            problem.n,
            config.split_k,
            add_tiling,
            **options,
        )


@functools.lru_cache(maxsize=4096)
def _tilings(problem: Problem, config: TritonConfig, info: DeviceInfo) -> tuple[Tiling, Tiling]:
    overlap = sm_number(info.arch) >= 90
    shared = (problem.grouping, next_power_of_two(problem.experts), overlap)
    tiling = Tiling(
        config.block_m,
        config.block_n,
        config.block_k,
        *shared,
        threads=config.warps * info.wave_size,
        ptx=info.is_nvidia,
        waits_each_step=info.arch == "sm_90",
        a_format=problem.a_format,
        w_format=problem.w_format,
        layout=problem.layout,
        panel_bytes=panel_bytes(problem.weights),
        scales_beside_panel=scales_beside_panel(problem.weights),
        method=config.method,
        whole_steps=problem.k % config.block_k == 0,
        k_factor=math.gcd(problem.k, 32),
        factor_stages=config.stages if scales_each_step(problem) else None,
        small_scales=config.method == "bf16" and has_small_scales(problem),
    )
    return _constant(tiling), _constant(Tiling(_ADD_ROWS, _ADD_COLUMNS, 0, *shared))


def _constant(tiling: Tiling) -> Tiling:
    """Triton 3.6 takes a field as a shape only if it is marked so."""
    return Tiling(*map(tl.constexpr, tiling))


def _programs(problem: Problem, block_m: int, block_n: int, info: DeviceInfo) -> int:
    """One for each tile that is likely. They loop over any more that the counts call for."""
    column_tiles = ceil_div(problem.n, block_n)
    most = ceil_div(problem.m, block_m)
    if problem.grouping != "dense":
        most = most * problem.experts if problem.grouping == "counts" else most + problem.experts - 1
    likely = 2 * problem.experts * ceil_div(problem.expected_rows, block_m)
    return min(most * column_tiles, max(likely * column_tiles, 4 * info.sm_count))


def _strides(tensor: torch.Tensor) -> list[int]:
    """With 0 for a lone group or split, whose stride would make Triton compile anew as M changes."""
    outer = zip(tensor.shape[:-2], tensor.stride(), strict=False)
    return [stride if size > 1 else 0 for size, stride in outer] + list(tensor.stride()[-2:])


def _activations(operands: Operands) -> Activations:
    data, scales = operands.a, operands.a_scales
    group_stride, row_stride, _ = _strides(data)
    if scales is None:
        return Activations(data, group_stride, row_stride, None, 0, 0, 0)
    return Activations(data.view(torch.uint8), group_stride, row_stride, scales, *_strides(scales))


def _weights(problem: Problem, operands: Operands, method: str) -> Weights:
    w, format, is_paneled = operands.w, problem.weights, problem.layout == "hopper"
    data, scales = w.storage
    if format.scale is None:
        return Weights(data.view(format.data_dtype), None, w.row_tops, None)
    if is_paneled and scale_bytes_in_panel(format):
        scales = data
    elif format.scale is not FP32:  # the kernel takes their bits
        scales = scales.view(_UNITS[scales.itemsize])
    if is_paneled:
        data = data.view(_UNITS[unit_bytes(problem.w_format, method)])
    return Weights(data, scales, w.row_tops, w.global_scales)


def _output(tensor: torch.Tensor) -> Output:
    return Output(tensor, *_strides(tensor)[:3])


def _suits_a_descriptor(out: torch.Tensor) -> bool:
    return has_aligned_rows(out) and out.shape[-1] * out.element_size() % ROW_ALIGNMENT == 0


def _descriptor(tensor: torch.Tensor, block: list[int]) -> TensorDescriptor:
    strides = [1]
    for axis in reversed(range(tensor.dim() - 1)):
        # The stride of an axis of length 1 is arbitrary, yet the descriptor needs it aligned.
        dense = strides[0] * tensor.shape[axis + 1]
        strides.insert(0, tensor.stride(axis) if tensor.shape[axis] > 1 else dense)
    return TensorDescriptor(tensor, list(tensor.shape), strides, block)


def _weight_descriptor(problem: Problem, data: torch.Tensor, config: TritonConfig) -> TensorDescriptor:
    if problem.layout != "hopper":
        return _descriptor(data, [1, config.block_n, data.shape[-1] * config.block_k // problem.k])
    lines, width = element_bytes(problem.w_format) // _SWIZZLE_BYTES, _SWIZZLE_BYTES // data.itemsize
    panels = data.flatten(0, 1).unflatten(-1, (-1, width))
    return _descriptor(panels, [config.block_n // STRIP_ROWS, config.block_k // PANEL_K, lines, width])
