"""The Triton GEMM's configurations: which are legal on a device, and which to take by default."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from moeyard.formats.elements import E2M1, E4M3, E5M2, E8M0, FP16, FP32, Element
from moeyard.matmul.layouts import PANEL_K
from moeyard.matmul.space import Config, Problem, row_bytes
from moeyard.matmul.triton.decode import bf16_bias_gap, fold_exponent
from moeyard.matmul.triton.facts import half_name
from moeyard.matmul.triton.hardware import hardware_of
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two
from moeyard.runtime.checks import ROW_ALIGNMENT
from moeyard.runtime.device import DeviceInfo

SPLITS = (1, 2, 4, 8)
MOST_WORKSPACE_BYTES = 64 << 20


class TileShape(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int


TILES = (
    TileShape(16, 64, 128, 4),
    TileShape(16, 64, 256, 4),
    TileShape(16, 128, 128, 4),
    TileShape(32, 64, 128, 4),
    TileShape(32, 128, 128, 4),
    TileShape(64, 64, 128, 4),
    TileShape(64, 128, 128, 8),
    TileShape(128, 64, 128, 4),
    TileShape(128, 128, 128, 4),
    TileShape(128, 128, 128, 8),
    TileShape(128, 256, 128, 8),
    TileShape(256, 128, 128, 8),
)
_DESCRIPTOR_EPILOGUES = {"tma": "tma", "tdm": "tdm", "tdm_deep": "tdm"}  # by pipeline
_INVARIANT_ROWS = 64  # a batch-invariant call takes the configuration for this many rows, whatever it has
_STAGES: dict[str, tuple[int, ...]] = {
    "pointers": (1,),
    "async": (4, 3, 2),
    "tma": (4, 3, 2),
    "tdm": (2,),
    "tdm_deep": (4, 3),
}


@dataclass(frozen=True)
class TritonConfig(Config):
    method: str  # what the tensor cores multiply: "bf16", "fp16", "fp8" or "scaled"
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int
    pipeline: str  # "pointers", "async", "tma", "tdm" or "tdm_deep"
    epilogue: str  # "direct", "tma" or "tdm"

    @property
    def backend(self) -> str:
        return "triton"

    @property
    def loads_by_descriptor(self) -> bool:
        return self.pipeline in _DESCRIPTOR_EPILOGUES


def why_unsupported(problem: Problem, info: DeviceInfo) -> str | None:
    return None if hardware_of(info.arch).pipelines else f"{info.arch} needs Triton 3.8 or later"


def candidates(problem: Problem, info: DeviceInfo) -> list[TritonConfig]:
    """Every legal configuration. The depth of each pipeline follows from shared memory."""
    found = []
    tiles = [tile for tile in TILES if tile.block_k == PANEL_K or not scales_each_step(problem)]
    for method, tile, pipeline in itertools.product(methods(problem, info), tiles, _pipelines(problem, info)):
        endings = [(split_k, "direct") for split_k in _splits(problem, tile, info)]
        if pipeline in _DESCRIPTOR_EPILOGUES:
            endings.append((1, _DESCRIPTOR_EPILOGUES[pipeline]))
        for split_k, epilogue in endings:
            if config := _deepest(problem, info, TritonConfig(method, *tile, 0, split_k, pipeline, epilogue)):
                found.append(config)
    return found


def choose(problem: Problem, info: DeviceInfo) -> TritonConfig:
    if problem.batch_invariant:
        problem = problem._replace(m=_INVARIANT_ROWS, expected_rows=_INVARIANT_ROWS)
    method = methods(problem, info)[0]
    tile = _default_tile(problem, info, method)
    pipelines = _pipelines(problem, info)
    # sm_120 spills if it widens activations that came through a descriptor.
    would_spill = info.arch == "sm_120" and _widens(problem, method)
    pipeline = pipelines[-1] if tile.block_m >= 64 and not would_spill else "async"
    # Short tiles need several programs on each SM to keep enough bytes in flight.
    room = info.sm_count * (4 if tile.block_m <= 32 else 1)
    tiles = _tile_count(problem, tile.block_m, tile.block_n)
    split_k = max(each for each in _splits(problem, tile, info) if each == 1 or each * tiles <= room)
    # On Hopper, the buffer of a descriptor store costs more than the store saves.
    is_large = tile.block_m == tile.block_n == 128 and split_k == 1 and info.arch != "sm_90"
    epilogue = _DESCRIPTOR_EPILOGUES.get(pipeline, "direct") if is_large else "direct"
    config = TritonConfig(method, *tile, 0, split_k, pipeline, epilogue)
    if fitting := _deepest(problem, info, config):
        return fitting
    # Short of shared memory: the largest tile that can still prefetch.
    others = [each for each in candidates(problem, info) if each.method == method and each.split_k == 1]
    return max(others, key=lambda each: (each.stages > 1, min(each.block_m, tile.block_m) * each.block_n))


def decode_path(problem: Problem, info: DeviceInfo) -> tuple[object, ...]:
    """All of a kernel that depends on the range of the weight's scales."""
    return *methods(problem, info), has_small_scales(problem)


def has_small_scales(problem: Problem) -> bool:
    """Whether each scale stays finite when it also makes up for bf16's larger exponent bias."""
    return problem.weights.scale is E8M0 and problem.scale_range.top + bf16_bias_gap(problem.w_format) < 255


def scales_each_step(problem: Problem) -> bool:
    """Whether an fp32 scale multiplies the sum over each 128 of K, which must then be one step."""
    return problem.activations.has_fp32_block_scales or problem.weights.has_fp32_block_scales


def methods(problem: Problem, info: DeviceInfo) -> list[str]:
    """Those that are exact for these operands, fastest first."""
    hardware = hardware_of(info.arch)
    a, w = problem.activations, problem.weights
    # Triton 3.6 fails on sm_100 if each step's `dot_scaled` starts from zero.
    has_block_scales = a.scale is not None and E8M0 in (a.scale, w.scale) and not scales_each_step(problem)
    is_mixed = a.element.bits != w.element.bits
    has_instruction = hardware.scales_mixed_widths if is_mixed else hardware.scales_blocks
    found = ["scaled"] if has_block_scales and has_instruction and problem.layout != "hopper" else []
    if a.element is FP16 and half_name(w.key) == "fp16":
        return ["fp16"]
    if a.element is FP16 and not half_name(w.key) and _folds_into(FP16, problem):
        found.append("fp16")
    has_fp8_weights = (w.element is E4M3 and w.scale is FP32) or (
        w.element is E2M1 and _folds_into(E5M2, problem)
    )
    if a.element is E4M3 and a.scale is FP32 and has_fp8_weights and hardware.has_fp8:
        found.append("fp8")
    return [*found, "bf16"]


def _pipelines(problem: Problem, info: DeviceInfo) -> list[str]:
    """A descriptor needs aligned rows, which 4-bit elements lack if K is an odd multiple of 16."""
    is_aligned = problem.layout == "hopper" or problem.weights.data_width(problem.k) % ROW_ALIGNMENT == 0
    pipelines = hardware_of(info.arch).pipelines
    return [each for each in pipelines if is_aligned or each not in _DESCRIPTOR_EPILOGUES]


def _folds_into(operand: Element, problem: Problem) -> bool:
    """Whether the last bit of the weight's smallest block has a place in `operand`."""
    least = problem.weights.element.least_exponent + fold_exponent(problem.w_format)
    return problem.weights.scale is not E8M0 or least - problem.scale_range.spread >= operand.least_exponent


def shared_bytes(problem: Problem, config: TritonConfig) -> int:
    """An upper estimate of what Triton allocates."""
    a_tile = config.block_m * row_bytes(problem.a_format, config.block_k)
    w_tile = config.block_n * row_bytes(problem.w_format, config.block_k)
    total = config.stages * (a_tile + w_tile) + 1024
    if problem.weights.element.bits == 16:  # gfx950 pads their rows
        total += 1024
    if scales_each_step(problem) or problem.weights.block == PANEL_K:  # such scales are read in copies
        total += config.stages * 8 * config.block_n + config.stages * 4 * 64 * config.warps
    if config.method == "bf16" and problem.a_format != "bf16":
        total += config.block_m * config.block_k * (4 if problem.a_format == "fp16" else 2)
    if config.method in ("fp8", "scaled"):  # operands may be laid out again, a byte an element
        total += (config.block_n + config.block_m * (config.method == "scaled")) * config.block_k
    if config.epilogue != "direct":
        total += config.block_m * config.block_n * problem.out_dtype.itemsize
    return total


def _default_tile(problem: Problem, info: DeviceInfo, method: str) -> TileShape:
    # Without Hopper's shared memory and asynchronous tensor cores, taller tiles spill or do not fit.
    tallest = 128 if info.arch in ("sm_90", "sm_100") or method == "scaled" else 64
    # These keep a second accumulator beside a second copy of an operand.
    if _mixes_halves(problem) or (
        scales_each_step(problem) and _widens(problem, method) and not info.is_nvidia
    ):
        tallest //= 2
    if _mixes_halves(problem) and info.is_nvidia and tallest < 64:
        tallest = 16  # where the tensor cores take both operands from registers
    block_m = min(max(next_power_of_two(problem.expected_rows), 16), tallest)
    if _mixes_halves(problem) and block_m < 64:
        block_n = 64  # four warps cannot hold both terms of 128 rows
    elif method == "scaled" or info.arch == "sm_100":  # whose matrix instructions start at 128 rows
        block_n = 128
    elif block_m < 64 or (method == "fp8" and problem.weights.element.bits == 4):
        block_n = 64
    else:
        # Each column of tiles widens quantized activations anew, so fewer columns pay.
        has_registers = problem.grouping == "dense" and problem.weights.element.bits == 4
        has_registers &= not scales_each_step(problem)
        widths = (256, 128) if _widens(problem, method) and has_registers and block_m == 128 else (128,)
        block_n = next((each for each in widths if _tile_count(problem, block_m, each) >= info.sm_count), 64)
    # With 4 warps, two programs on plain 16-bit activations can share the registers of a Hopper SM.
    can_pair = info.arch == "sm_90" and block_m == 128 and method == problem.a_format
    # A second accumulator leaves them too few, and 16-bit weights too little shared memory.
    can_pair &= not scales_each_step(problem) and problem.weights.element.bits < 16
    return TileShape(block_m, block_n, 128, 4 if block_m < 64 or block_n == 64 or can_pair else 8)


def _widens(problem: Problem, method: str) -> bool:
    return method == "bf16" and problem.activations.scale is not None


def _mixes_halves(problem: Problem) -> bool:
    """Whether one operand fits only bf16 and the other only fp16."""
    return half_name(problem.w_format) not in ("", problem.a_format)


def _tile_count(problem: Problem, block_m: int, block_n: int) -> int:
    return problem.experts * ceil_div(problem.expected_rows, block_m) * ceil_div(problem.n, block_n)


def _splits(problem: Problem, tile: TileShape, info: DeviceInfo) -> list[int]:
    """K is split only where tiles are too few to fill the GPU, and the partial results are small."""
    if problem.batch_invariant or _tile_count(problem, tile.block_m, tile.block_n) >= 4 * info.sm_count:
        return [1]
    rows = problem.m * (problem.experts if problem.grouping == "counts" else 1)
    most = min(problem.k // tile.block_k, MOST_WORKSPACE_BYTES // max(4 * rows * problem.n, 1))
    return [split_k for split_k in SPLITS if split_k <= max(most, 1)]


def _deepest(problem: Problem, info: DeviceInfo, config: TritonConfig) -> TritonConfig | None:
    """Given the work, it leaves room for a second program, which decodes while the first multiplies."""
    can_pair = config.warps == 4 and config.method == problem.a_format
    pairs = can_pair and _tile_count(problem, config.block_m, config.block_n) > info.sm_count
    limits = (info.shared_memory // 2, info.shared_memory) if pairs else (info.shared_memory,)
    depths = _STAGES[config.pipeline]
    if config.method == "bf16" and "fp16" in (problem.a_format, half_name(problem.w_format)):
        depths = tuple(each for each in depths if each <= hardware_of(info.arch).chained_stages)
    for limit, stages in itertools.product(limits, depths):
        config = replace(config, stages=stages)
        if shared_bytes(problem, config) <= limit:
            return config
    return None
