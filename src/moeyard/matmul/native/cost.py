"""An analytic estimate of the native GEMM's time on an H100."""

from moeyard.matmul.native import config as shape
from moeyard.matmul.native.config import NativeConfig
from moeyard.matmul.native.route import route_for
from moeyard.matmul.space import Problem
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.device import DeviceInfo


def estimated_us(problem: Problem, config: NativeConfig, info: DeviceInfo) -> float:
    blocks = (
        problem.experts
        * ceil_div(problem.expected_rows, config.tokens)
        * shape.row_tiles(problem, config)
        * config.cluster
    )
    waves = ceil_div(blocks, info.sm_count)
    panels = ceil_div(shape.token_panels(problem), config.slices) * config.k_groups
    rate = 2 if route_for(problem).operand == "fp8_row" else 4
    math = config.tile_strips * max(rate * config.tokens, 160 + 200 / config.consumers)
    load = shape.stage_bytes(problem, config) / (32 if config.multicast > 1 else 26)
    store = config.tile_strips * config.tokens * (4 if config.epilogue == "tma" else 12) + 300 * config.split
    return waves * (panels * max(math, load) + store) / 1700
