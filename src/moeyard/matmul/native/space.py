"""The native GEMM's legal configurations, and the choice among them."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from moeyard.matmul.layouts import HOPPER, STRIP_ROWS, panel_bytes, scales_beside_panel
from moeyard.matmul.native import config as shape
from moeyard.matmul.native.config import NativeConfig
from moeyard.matmul.native.cost import estimates_us
from moeyard.matmul.native.route import Route, adds_by_panel, route_for
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.space import Problem
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.device import DeviceInfo
from moeyard.select.features import side_by_side

_TOKENS = (8, 16, 32, 48, 64, 96, 128, 192, 256)
_TOKENS_BETWEEN = (112, 160, 224)  # for dense fp8, whose tiles cannot narrow as grouped ones do
# The decode bounds 4-bit weights as fp8, so each token too many costs. These suit a few tiles exactly.
_SNUG_TOKENS = (104, 120, 136, 144, 152, 168, 176, 184, 200, 208, 240)
_MOST_SNUG_TILES = 8  # along the tokens. With more, the other heights waste as little
_ALL_TOKENS = sorted(_TOKENS + _TOKENS_BETWEEN + _SNUG_TOKENS)
_WARPGROUPS = (*((1, 1, k) for k in (1, 2, 3, 4)), (2, 1, 1), (2, 1, 2), (3, 1, 1), (4, 1, 1), (2, 2, 1))
# Tokens, warpgroups and columns. So many widths let the tiles of most shapes fill their last wave.
_TOKEN_MAJOR_TILES = (
    *((128, 2, columns) for columns in (32, 64, 96, 128, 160, 192, 256)),
    *((256, 2, columns) for columns in (96, 128)),
    (192, 3, 96),
)
_CLUSTERS = ((1, 1), (1, 2), (2, 1), (4, 1), (8, 1))
_LEAST_STAGES, _MOST_STAGES = 3, 16
_WEIGHT_BYTES_IN_FLIGHT = 68 << 10  # for each SM

_representatives: dict[tuple[Route, Problem], Problem] = {}


def why_unsupported(problem: Problem, info: DeviceInfo) -> str | None:
    if info.arch != "sm_90":
        return f"its GEMM needs sm_90, and this GPU is {info.arch}"
    return None if problem.layout == HOPPER.name else "the weight was packed for another device"


def decode_path(problem: Problem, info: DeviceInfo) -> Route:
    """All of a kernel that depends on the range of the weight's scales."""
    return route_for(problem)


def choose(problem: Problem, info: DeviceInfo) -> NativeConfig:
    configs = candidates(problem, info)
    return configs[estimates_us(problem, configs, info).argmin()]


def candidates(problem: Problem, info: DeviceInfo) -> list[NativeConfig]:
    least, tallest = _heights(problem)
    found: list[NativeConfig] = []
    for configs, together in _by_height(representative(problem), info):
        if least <= together.tokens <= tallest and _suits_rows(problem.expected_rows, together.tokens):
            found += itertools.compress(configs, _suit_sizes(problem, together, info).tolist())
    return found


def _heights(problem: Problem) -> tuple[int, int]:
    """A tile may be one size taller than the expected rows need, or hold an expert with twice as many."""
    rows = problem.expected_rows
    least, place = min(rows // 4, 64), bisect.bisect_left(_TOKENS, rows) + 1
    if problem.grouping != "dense":
        least, place = min(rows // 2, 96), max(place, bisect.bisect_left(_TOKENS, 2 * rows))
    return least, _TOKENS[: place + 1][-1]


def _suits_rows(rows: int, tokens: int) -> bool:
    """A snug tile is offered only where no lower one takes the rows in as few tiles."""
    if tokens not in _SNUG_TOKENS:
        return True
    tiles, lower = ceil_div(rows, tokens), _ALL_TOKENS[_ALL_TOKENS.index(tokens) - 1]
    return tiles <= _MOST_SNUG_TILES and rows > tiles * lower


def representative(problem: Problem) -> Problem:
    """One problem for all whose tiles take the same of an SM, so that a new shape finds that work done."""
    sizeless = problem.sizeless._replace(experts=shape.table_experts(problem), batch_invariant=False)
    key = route_for(problem), sizeless._replace(scale_range=ScaleRange())
    return _representatives.setdefault(key, sizeless)


@functools.cache
def _by_height(problem: Problem, info: DeviceInfo) -> list[tuple[list[NativeConfig], Any]]:
    heights = (list(each) for _, each in itertools.groupby(fitting(problem, info), lambda each: each.tokens))
    return [(each, dataclasses.replace(side_by_side(each), tokens=each[0].tokens)) for each in heights]


@functools.cache
def fitting(problem: Problem, info: DeviceInfo) -> list[NativeConfig]:
    """All that fit an SM, whatever the sizes. `problem` is a `representative`."""
    found = []
    for config in sorted(_all_configs(problem), key=lambda each: each.tokens):
        if _is_sensible(problem, config) and shape.registers(problem, config):
            room = shape.spare_shared_bytes(problem, config, info)
            stages = min(
                _useful_stages(problem, config),
                room // (config.k_groups * shape.stage_bytes(problem, config)),
            )
            if stages >= _LEAST_STAGES:
                found.append(dataclasses.replace(config, stages=stages))
    return found


def _all_configs(problem: Problem) -> Iterator[NativeConfig]:
    """With no stages yet."""
    epilogues = ("direct", "tma")
    for tokens, (row_groups, strips, k_groups), (split, multicast), blocks, epilogue in itertools.product(
        _ALL_TOKENS, _WARPGROUPS, _CLUSTERS, (1, 2), epilogues
    ):
        yield NativeConfig(tokens, row_groups, strips, k_groups, split, multicast, 0, blocks, epilogue)
    if problem.weights.block_rows > 1 and route_for(problem).operand.bits == 8:
        for (tokens, groups, columns), multicast, epilogue in itertools.product(
            _TOKEN_MAJOR_TILES, (1, 2), epilogues
        ):
            yield NativeConfig(
                tokens, groups, multicast=multicast, stages=0, epilogue=epilogue, columns=columns
            )


def _useful_stages(problem: Problem, config: NativeConfig) -> int:
    """Past what saturates memory, a deeper ring is slower: SMs then get unequal shares, and some end late."""
    if not config.is_short or config.blocks > 1:
        return _MOST_STAGES
    panels = config.k_groups * config.tile_strips
    stages = ceil_div(_WEIGHT_BYTES_IN_FLIGHT, panels * panel_bytes(problem.weights))
    # The 16-bit loop releases a stage only once it has begun the next.
    held = config.k_groups == 1 and not adds_by_panel(problem)
    return max(stages + held + (config.tokens > 32), _LEAST_STAGES)


def _is_sensible(problem: Problem, config: NativeConfig) -> bool:
    is_fp8 = route_for(problem).operand.bits == 8
    if config.tokens in _TOKENS_BETWEEN and not (is_fp8 and problem.grouping == "dense"):
        return False
    if config.tokens in _SNUG_TOKENS and not _may_be_snug(problem, config):
        return False
    if config.consumers == 1 and not _suits_one_warpgroup(problem, config):
        return False
    if config.columns and problem.grouping != "dense" and config.columns < 128:  # it has tiles enough
        return False
    if config.blocks > 1 and config.tokens <= 16:
        return False
    if problem.output == "gated" and not _holds_pairs(problem, config):
        return False
    if config.multicast > 1 and (config.tokens < 32 or config.slices > 1 or problem.gathered):
        return False
    if config.epilogue == "tma" and (
        config.slices > 1 or config.tokens < 64 or problem.out_dtype.itemsize != 2
    ):
        return False
    return not (config.epilogue == "tma" and problem.output == "scattered")


def _may_be_snug(problem: Problem, config: NativeConfig) -> bool:
    return problem.grouping == "dense" and config.multicast == 1 and shape.mixes_decode(problem, config)


def _holds_pairs(problem: Problem, config: NativeConfig) -> bool:
    """Of gate and up strips. A half lets few rows fill more SMs, and has no room for a scale of each row."""
    if not shape.has_half_pair(problem, config):
        return config.tile_columns % (2 * STRIP_ROWS) == 0
    is_simple = config.is_short and config.cluster == config.blocks == 1 and problem.grouping != "dense"
    return is_simple and scales_beside_panel(problem.weights) < STRIP_ROWS


def _suits_one_warpgroup(problem: Problem, config: NativeConfig) -> bool:
    """A tall tile of one strip: few tiles then still fill the GPU, and each weight is read once."""
    is_alone = config.blocks == config.multicast == 1 and config.split <= 2
    return is_alone and problem.grouping == "dense" and config.tokens >= 64 and config.epilogue == "direct"


def _suit_sizes(problem: Problem, configs: Any, info: DeviceInfo) -> np.ndarray:
    """`configs` lie side by side, and have one height."""
    blocks = shape.most_token_tiles(problem, configs) * shape.row_tiles(problem, configs) * configs.cluster
    # Two could land on one SM while another stays idle.
    fills_pairs = (configs.blocks == 1) | (blocks > info.sm_count)
    # Cutting K changes the order of a row's sum. It pays only while the tiles do not fill the GPU.
    most_slices = 1 if problem.batch_invariant else min(16, ceil_div(shape.token_panels(problem), 2))
    return fills_pairs & (configs.slices <= np.where(blocks <= 2 * info.sm_count, most_slices, 1))
