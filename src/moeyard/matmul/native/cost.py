"""An analytic estimate of the native GEMM's time, with constants fitted to timings on Hopper."""

from typing import NamedTuple

from moeyard.formats.numbers import format_named
from moeyard.matmul.layouts import PANEL_K, panel_bytes
from moeyard.matmul.native import config as shape
from moeyard.matmul.native.config import NativeConfig
from moeyard.matmul.native.route import route_for
from moeyard.matmul.space import Problem
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.device import DeviceInfo

_CLOCKS_PER_US = 1755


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
    unoverlapped: float  # the share of the memory time that is added when the next kernel cannot start
    doubled_up: float  # the share of the work that is added when two blocks may land on one SM
    memory_bytes_per_us: float
    sharpness: float  # of the maximum over the limits


CONSTANTS = {
    16: Constants(4, 180, 0, 200, 28, 0.6, 1500, 500, 12, 4, 12, 60, 2500, 0.3, 0.3, 3.1e6, 4),
    8: Constants(2, 150, 0.5, 300, 28, 0.6, 1500, 500, 12, 4, 12, 60, 2500, 0.3, 0.3, 3.1e6, 4),
}


def estimated_us(problem: Problem, config: NativeConfig, info: DeviceInfo) -> float:
    bits = 8 if route_for(problem).operand == "fp8_row" else 16
    c = CONSTANTS[bits]

    def slowest(*limits: float) -> float:
        return float(sum(limit**c.sharpness for limit in limits) ** (1 / c.sharpness))

    busy_experts = min(problem.experts, problem.m)
    token_tiles = busy_experts * ceil_div(problem.expected_rows, config.tokens)
    blocks = token_tiles * shape.row_tiles(problem, config) * config.cluster
    # Clusters cannot span the GPU's groups of SMs, so large ones leave some unused.
    usable_sms = info.sm_count if config.cluster <= 2 else info.sm_count * 10 // 11
    tiles = ceil_div(blocks, usable_sms)  # for each SM
    together = min(config.blocks, tiles)
    panels = ceil_div(shape.token_panels(problem), config.slices)
    weight_bytes = panel_bytes(format_named(problem.w_format))

    # One step, at the pace of whichever unit is slowest.
    tensor, decode = c.tensor * config.tokens, c.decode + c.decode_per_token * config.tokens
    chain = (tensor + decode + c.latency) / (config.consumers * together)
    token_bytes = config.tokens * PANEL_K * bits / 8 * (c.multicast_share if config.multicast > 1 else 1)
    load = (weight_bytes + token_bytes / config.tile_strips) / c.load_bytes
    ring = c.ring_latency / ((config.stages - 1) * config.k_groups * config.tile_strips * together)
    main_loop = panels * config.k_groups * config.tile_strips * slowest(tensor, decode, chain, load, ring)

    store = c.staged_store if config.epilogue == "tma" else c.direct_store
    store += c.send_partials * config.k_groups * (config.slices > 1)
    on_chip = tiles * (main_loop + (c.tile + store * config.tokens * config.tile_strips) / together)

    if config.blocks > together:
        on_chip *= 1 + c.doubled_up

    matrices = busy_experts * ceil_div(problem.n, 64) * shape.token_panels(problem) * weight_bytes
    memory = matrices / c.memory_bytes_per_us * _CLOCKS_PER_US
    exposed = 0 if config.blocks > together else c.unoverlapped * min(memory, 5 * _CLOCKS_PER_US)
    return (slowest(on_chip, memory) + exposed + c.start + c.cluster * config.cluster) / _CLOCKS_PER_US
