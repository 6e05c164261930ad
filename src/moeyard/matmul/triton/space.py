"""The Triton GEMM's configurations: which are legal on a device, and which to take by default."""

import itertools
from dataclasses import dataclass

from moeyard.matmul.space import HALF_FORMATS, Config, Problem, row_bytes
from moeyard.matmul.triton.hardware import hardware_of
from moeyard.runtime.arithmetic import next_power_of_two
from moeyard.runtime.device import DeviceInfo

DESCRIPTOR_PIPELINES = ("tma", "tdm", "tdm_deep")
SPLITS = (1, 2, 4, 8)
MOST_WORKSPACE_BYTES = 64 << 20

# The most that a row's scales may spread for its elements to fold exactly, by method and weight format.
_FOLD_SPREADS = {
    "fp16": {"mxfp4": 24, "mxfp8": 22, "mxfp8_e5m2": 8, "fp8_row": 0},
    "fp8": {"mxfp4": 16, "fp8_row": 0},
}
# block_m, block_n, block_k, warps
_TILES = (
    (16, 64, 128, 4),
    (16, 64, 256, 4),
    (16, 128, 128, 4),
    (32, 64, 128, 4),
    (32, 128, 128, 4),
    (64, 64, 128, 4),
    (64, 128, 128, 8),
    (128, 64, 128, 4),
    (128, 128, 128, 8),
    (256, 128, 128, 8),
)
_STAGES = {"pointers": (1,), "async": (4, 3, 2), "tma": (4, 3, 2), "tdm": (2,), "tdm_deep": (4, 3)}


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


def why_unsupported(problem: Problem, info: DeviceInfo) -> str | None:
    if candidates(problem, info):
        return None
    return f"no tile fits in {info.shared_memory} bytes of shared memory"


def candidates(problem: Problem, info: DeviceInfo) -> list[TritonConfig]:
    hardware = hardware_of(info.arch)
    found = []
    for method, tile, pipeline in itertools.product(methods(problem, info), _TILES, hardware.pipelines):
        for split_k in SPLITS:
            for epilogue in (
                ("direct", pipeline[:3]) if pipeline in DESCRIPTOR_PIPELINES and split_k == 1 else ("direct",)
            ):
                deepest_first = (
                    TritonConfig(method, *tile, s, split_k, pipeline, epilogue) for s in _STAGES[pipeline]
                )
                found += itertools.islice(
                    (c for c in deepest_first if shared_bytes(problem, c) <= info.shared_memory), 1
                )
    return found


def methods(problem: Problem, info: DeviceInfo) -> list[str]:
    """Those that are exact for these operands, fastest first."""
    hardware = hardware_of(info.arch)
    formats = {problem.a_format, problem.w_format}
    found = []
    if (
        problem.a_format not in HALF_FORMATS.values()
        and formats != {"fp8_row"}
        and problem.layout != "hopper"
    ):
        is_mixed = "mxfp4" in formats and len(formats) == 2
        if hardware.scales_mixed_widths if is_mixed else hardware.scales_blocks:
            found.append("scaled")
    folded = {"fp16": "fp16", "fp8_row": "fp8" if hardware.has_fp8 else None}.get(problem.a_format)
    if folded and problem.scale_range.spread <= _FOLD_SPREADS[folded].get(problem.w_format, -1):
        found.append(folded)
    return [*found, "bf16"]


def shared_bytes(problem: Problem, config: TritonConfig) -> int:
    """An upper estimate."""
    a_tile = config.block_m * row_bytes(problem.a_format, config.block_k)
    w_tile = config.block_n * row_bytes(problem.w_format, config.block_k)
    total = config.stages * (a_tile + w_tile) + 1024
    if config.method == "bf16" and problem.a_format != "bf16":
        total += config.block_m * config.block_k * (4 if problem.a_format == "fp16" else 2)
    if config.method == "fp8":
        total += config.block_n * config.block_k
    if config.epilogue != "direct":
        total += config.block_m * config.block_n * problem.out_dtype.itemsize
    return total


def choose(problem: Problem, info: DeviceInfo) -> TritonConfig:
    block_m = 64 if problem.batch_invariant else min(max(next_power_of_two(problem.expected_rows), 16), 128)
    config = next(c for c in candidates(problem, info) if c.block_m == block_m and c.pipeline == "async")
    return config
