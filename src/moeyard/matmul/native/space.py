"""The native GEMM's legal configurations, and the choice among them."""

import dataclasses
import functools
import itertools

from moeyard.formats.numbers import format_named
from moeyard.matmul.layouts import HOPPER, panel_bytes
from moeyard.matmul.native import config as shape
from moeyard.matmul.native.config import NativeConfig
from moeyard.matmul.native.cost import estimated_us
from moeyard.matmul.native.route import route_for
from moeyard.matmul.space import Problem
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.device import DeviceInfo

_TOKENS = (8, 16, 32, 48, 64, 96, 128, 192, 256)
_WARPGROUPS = ((1, 1, 2), (1, 1, 3), (1, 1, 4), (2, 1, 1), (2, 1, 2), (3, 1, 1), (4, 1, 1), (2, 2, 1))
_CLUSTERS = ((1, 1), (1, 2), (2, 1), (2, 2), (4, 1), (8, 1))
_LEAST_STAGES, _MOST_STAGES = 3, 16
_WEIGHT_BYTES_IN_FLIGHT = 68 << 10  # for each SM
_RESERVED_SHARED_BYTES = 1024  # the system takes this much for each block


def why_unsupported(problem: Problem, info: DeviceInfo) -> str | None:
    if info.arch != "sm_90":
        return f"its GEMM needs sm_90, and this GPU is {info.arch}"
    return None if problem.layout == HOPPER.name else "the weight was packed for another device"


def choose(problem: Problem, info: DeviceInfo) -> NativeConfig:
    return min(candidates(problem, info), key=lambda config: estimated_us(problem, config, info))


def candidates(problem: Problem, info: DeviceInfo) -> list[NativeConfig]:
    # A tile may be as tall as the expected rows, and one size more.
    heights = _TOKENS[: 2 + sum(tokens < problem.expected_rows for tokens in _TOKENS)]
    heights = tuple(tokens for tokens in heights if tokens >= min(problem.expected_rows // 4, 64))
    sizeless = problem._replace(m=0, n=0, k=0, expected_rows=0)
    return [config for config in _fitting(sizeless, heights, info) if _suits_sizes(problem, config, info)]


@functools.lru_cache(maxsize=1024)
def _fitting(problem: Problem, heights: tuple[int, ...], info: DeviceInfo) -> list[NativeConfig]:
    """Those that fit an SM. That does not depend on the sizes, so new shapes share the list."""
    found = []
    for tokens, warpgroups, cluster, blocks, epilogue in itertools.product(
        heights, _WARPGROUPS, _CLUSTERS, (1, 2), ("direct", "tma")
    ):
        config = NativeConfig(tokens, *warpgroups, *cluster, 0, blocks, epilogue)
        if _is_sensible(problem, config) and shape.registers(problem, config):
            room = (info.shared_memory + _RESERVED_SHARED_BYTES) // blocks - _RESERVED_SHARED_BYTES
            room -= shape.shared_bytes(problem, config)
            stages = min(
                _useful_stages(problem, config),
                room // (config.k_groups * shape.stage_bytes(problem, config)),
            )
            if stages >= _LEAST_STAGES:
                found.append(dataclasses.replace(config, stages=stages))
    return found


def _useful_stages(problem: Problem, config: NativeConfig) -> int:
    """Past what saturates memory, a deeper ring is slower: SMs then get unequal shares, and some end late."""
    if not config.is_short or config.blocks > 1:
        return _MOST_STAGES
    panels = config.k_groups * config.tile_strips
    stages = ceil_div(_WEIGHT_BYTES_IN_FLIGHT, panels * panel_bytes(format_named(problem.w_format)))
    # The 16-bit loop releases a stage only once it has begun the next.
    held = config.k_groups == 1 and route_for(problem).operand != "fp8_row"
    return max(stages + held + (config.tokens > 32), _LEAST_STAGES)


def _is_sensible(problem: Problem, config: NativeConfig) -> bool:
    if config.blocks > 1 and config.tokens <= 16:
        return False
    if problem.output == "gated" and config.tile_strips % 2:
        return False
    if config.multicast > 1 and (config.tokens % 16 or config.tokens < 32 or problem.gathered):
        return False
    if config.epilogue == "tma" and (
        config.slices > 1 or config.tokens < 64 or problem.out_dtype.itemsize != 2
    ):
        return False
    return not (config.epilogue == "tma" and problem.output == "scattered")


def _suits_sizes(problem: Problem, config: NativeConfig, info: DeviceInfo) -> bool:
    blocks = shape.most_token_tiles(problem, config) * shape.row_tiles(problem, config) * config.cluster
    if config.blocks > 1 and blocks <= info.sm_count:
        return False  # two could land on one SM while another stays idle
    if config.slices == 1:
        return True
    # Cutting K changes the order of a row's sum. It pays only while the tiles do not fill the GPU.
    if problem.batch_invariant or config.slices > min(16, ceil_div(shape.token_panels(problem), 2)):
        return False
    return blocks <= 2 * info.sm_count
