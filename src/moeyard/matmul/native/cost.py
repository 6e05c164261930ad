"""An analytic estimate of the native GEMM's time, with constants fitted to timings on Hopper.

Stored models read it as a feature. So if it changes, that feature needs a new name.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moeyard.matmul.features import usable_sms
from moeyard.matmul.layouts import PANEL_K, STRIP_ROWS, panel_bytes
from moeyard.matmul.native import config as shape
from moeyard.matmul.native.config import NativeConfig
from moeyard.matmul.native.route import route_for, scales_each_panel
from moeyard.matmul.space import Problem
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.device import DeviceInfo
from moeyard.select.features import side_by_side

_CLOCKS_PER_US = 1755
_MEMORY_BYTES_PER_CLOCK = 1770
_UNEVEN_SHARES = (0.6, 1.0, 1.0, 1.4)  # of the expected rows: routing is never equal


class Constants(NamedTuple):
    """In clocks, unless named otherwise. A step is one warpgroup's work on one panel."""

    tensor: float  # of a step, for each token
    decode: float  # of a step
    decode_per_token: float
    latency: float  # of a step, which other warpgroups can hide
    load_bytes: float  # that an SM gets from L2 in a clock
    multicast_share: float  # of the token bytes, that multicast still costs
    ring_latency: float  # from a stage's release until it is full again
    tile: float
    direct_store: float  # for each token of each strip
    staged_store: float
    send_partials: float
    cluster: float  # for each block in it
    start: float
    shared_sm: float  # for having two blocks on an SM
    sharpness: float  # of the maximum over the limits


CONSTANTS = {
    "decoded to 16 bits": Constants(
        3.09, 287, 0.686, 10.1, 56.7, 1.12, 1580, 236, 20.2, 13, 4.1, 95.8, 4440, 1070, 3.91
    ),
    "decoded to 8 bits": Constants(
        2.01, 202, 1.13, 28.7, 160, 1.22, 843, 121, 13.4, 9.1, 7.13, 52.7, 4350, 5950, 3.11
    ),
    "16-bit weights": Constants(
        0.593, 182, 0.471, 9.69, 99.3, 0.722, 459, 1470, 8.23, 7.56, 23.3, 200, 2150, 1070, 1.84
    ),
    "16 bits, scaled by panel": Constants(
        3.49, 275, 0.89, 1.43, 390, 3.89, 195, 2230, 5.93, 4.98, 12.6, 141, 1710, 1070, 2.5
    ),
    "8 bits, scaled by panel": Constants(
        2.08, 105, 0.949, 10.9, 169, 2.54, 379, 562, 8.25, 8.28, 13.9, 118, 3020, 843, 1.97
    ),
    "token-major": Constants(
        1.76, 12.7, 0.379, 28.8, 62.2, 1.04, 852, 308, 7.51, 6.3, 0, 60.2, 3320, 0, 2.19
    ),
}


def main_loop(problem: Problem) -> str:
    """Which of the CONSTANTS apply to tiles that are not token-major."""
    bits = route_for(problem).operand.bits
    if scales_each_panel(problem):
        return f"{bits} bits, scaled by panel"
    return "16-bit weights" if problem.weights.element.bits == 16 else f"decoded to {bits} bits"


def estimates_us(problem: Problem, configs: Sequence[NativeConfig], info: DeviceInfo) -> np.ndarray:
    bits, config = route_for(problem).operand.bits, side_by_side(configs)
    c: Any = CONSTANTS[main_loop(problem)]
    if config.columns.any():
        c = Constants(*np.where(config.columns, np.c_[CONSTANTS["token-major"]].T, np.c_[c].T))

    def slowest(*limits: Any) -> Any:
        return sum(limit**c.sharpness for limit in limits) ** (1 / c.sharpness)

    busy_experts = min(problem.experts, problem.m)
    widths, counts = _tile_widths(problem, configs, config.tokens)
    token_tiles = counts.sum(axis=0)
    blocks = np.ceil(busy_experts * token_tiles) * shape.row_tiles(problem, config) * config.cluster
    tiles = np.ceil(blocks / usable_sms(config.cluster, info))  # for each SM
    together, strips = np.minimum(config.blocks, tiles), config.tile_columns / STRIP_ROWS
    weight_bytes = panel_bytes(problem.weights)

    # One step, at the pace of whichever unit is slowest.
    token_bytes = widths * (PANEL_K * bits / 8) * np.where(config.multicast > 1, c.multicast_share, 1)
    load = (weight_bytes + token_bytes / strips) / c.load_bytes
    ring = c.ring_latency / ((config.stages - 1) * config.k_groups * strips * together)
    tensor, decode = c.tensor * widths, c.decode + c.decode_per_token * widths
    chain = (tensor + decode + c.latency) / (config.consumers * together)
    step = (slowest(tensor, decode, chain, load, ring) * counts).sum(axis=0) / token_tiles

    steps = ceil_div(shape.token_panels(problem), config.slices) * config.k_groups * strips
    store = np.where(config.epilogue == "tma", c.staged_store, c.direct_store)
    store = store + c.send_partials * config.k_groups * (config.slices > 1)
    on_chip = tiles * (steps * step + (c.tile + store * config.tokens * strips) / together)

    panels = busy_experts * ceil_div(problem.n, STRIP_ROWS) * ceil_div(problem.k, PANEL_K)
    memory = panels * weight_bytes / _MEMORY_BYTES_PER_CLOCK
    overhead = c.start + c.cluster * config.cluster + c.shared_sm * (config.blocks > 1)
    return (slowest(on_chip, memory) + overhead) / _CLOCKS_PER_US


def _tile_widths(problem: Problem, configs: Sequence[NativeConfig], tokens: Any) -> tuple[Any, Any]:
    """For a few typical experts: the mean width of their tiles, and their share of the tiles."""
    if problem.grouping == "dense":  # its last tile is as wide as the others
        return tokens[None], np.ceil(problem.expected_rows / tokens)[None]
    rows = np.minimum(np.ceil(problem.expected_rows * np.array(_UNEVEN_SHARES)[:, None]), max(problem.m, 1))
    step: Any = np.array([shape.width_step(problem, each) for each in configs])
    tiles = np.ceil(rows / tokens)
    return round_up(rows, step) / tiles, tiles / len(rows)
