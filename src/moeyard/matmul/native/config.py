"""A configuration of the native GEMM, and what it takes of an SM."""

from dataclasses import dataclass
from typing import NamedTuple

from moeyard.matmul.layouts import PANEL_K, STRIP_ROWS, panel_bytes, scale_bytes_in_panel, scales_beside_panel
from moeyard.matmul.native.route import adds_by_panel, route_for, scales_each_panel
from moeyard.matmul.space import Config, Problem
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two, round_up
from moeyard.runtime.device import H100, DeviceInfo

_REGISTERS_PER_LANE = 512  # of each of an SM's four schedulers
_FRAGMENT_BYTES = 512
_DECODE_AHEAD_REGISTERS = 32  # that the faster 8-bit loop takes
WIDEST_PIECE = 200  # tokens, whose sums and partial sums both fit a thread's registers
_SPARE_SCALE_SLOTS = 5  # beyond one for each stage
_RESERVED_SHARED_BYTES = 1024  # the system takes this much for each block
_MOST_EVEN_WAVES = 4  # with more, it measured no faster
_LOOP_REGISTERS = 16  # that the faster 16-bit loop takes from those of the other widths


@dataclass(frozen=True)
class NativeConfig(Config):
    tokens: int  # rows of activations in a tile
    row_groups: int  # warpgroups side by side along the weight's rows
    strips: int = 1  # of 64 weight rows, for each warpgroup
    k_groups: int = 1  # slices of K within a block
    split: int = 1  # blocks of a cluster that share K
    multicast: int = 1  # blocks of a cluster that share their tokens
    stages: int = 4
    blocks: int = 1  # that fit on an SM together
    epilogue: str = "direct"  # or "tma"
    # If not 0, the tile is token-major and has this many weight rows. The warpgroups then divide its tokens.
    columns: int = 0

    def __str__(self) -> str:
        return super().__str__().removesuffix(",columns=0")  # as released pins and tables have it

    @property
    def backend(self) -> str:
        return "native"

    @property
    def is_short(self) -> bool:
        """Whether the tile has so few tokens that memory bounds it."""
        return self.tokens <= 48

    @property
    def tile_columns(self) -> int:
        return self.columns + (self.columns == 0) * self.row_groups * self.strips * STRIP_ROWS

    @property
    def tile_strips(self) -> int:
        return ceil_div(self.tile_columns, STRIP_ROWS)

    @property
    def slices(self) -> int:
        return self.k_groups * self.split

    @property
    def cluster(self) -> int:
        return self.split * self.multicast

    @property
    def consumers(self) -> int:
        return self.row_groups * self.k_groups


class Registers(NamedTuple):
    producer_warps: int
    consumer: int  # for each thread, once the producers have given up theirs; 0 if they need not
    producer: int
    is_scarce: bool = False  # whether it must do with the slower main loop


def registers(problem: Problem, config: NativeConfig) -> Registers | None:
    """How the block's registers are divided, or None if its consumers would spill."""
    needed, for_faster_loop = _needed_registers(problem, config)
    if for_faster_loop is not None and (ample := _divided(problem, config, needed + for_faster_loop)):
        return ample
    scarce = _divided(problem, config, needed)
    return scarce and scarce._replace(is_scarce=True)


def _needed_registers(problem: Problem, config: NativeConfig) -> tuple[int, int | None]:
    """What a consumer thread needs, and how many more for the faster main loop, if there is one."""
    route, sums = route_for(problem), config.strips * config.tokens // 2
    has_widths = width_step(problem, config) < config.tokens
    if config.columns:
        partial_sums = config.columns // (4 if config.columns > 192 else 2)
        return config.tokens * config.columns // (128 * config.row_groups) + partial_sums + 40, None
    if adds_by_panel(problem):
        pieces = 2 if config.tokens > 128 else 1
        partial_sums = min(config.tokens, 128) // 2 if has_widths else config.tokens // 2 // pieces
        # Addresses and counters, found by compiling.
        others = (16 if problem.grouping == "dense" else 24) + 16 * scales_each_panel(problem)
        others += 4 * (config.strips - 1)
        if route.operand.bits == 16:
            return sums + partial_sums + 48 + others, None
        needed = sums + partial_sums + 16 + others
        if _may_mix_decode(problem, config):
            return needed, _mixing_registers(problem, config, sums - partial_sums)
        return needed, _DECODE_AHEAD_REGISTERS if config.tokens > 64 else None
    if route.weight_terms > 1 or problem.weights.element.bits == 16:
        return sums + 32 * route.weight_terms + 44, None
    words = 2 * problem.weights.element.bits + 2 * (scale_bytes_in_panel(problem.weights) > 4)  # of a panel
    return sums + config.strips * (24 + words) + 28, _LOOP_REGISTERS * has_widths


def _mixing_registers(problem: Problem, config: NativeConfig, for_one_piece: int) -> int:
    """What multiply_4_bit_as_fp8.cuh takes beyond the plain loop, found by compiling."""
    if 128 < config.tokens <= WIDEST_PIECE:
        return 8 + for_one_piece
    return 16 if problem.grouping == "dense" else 8


def mixes_decode(problem: Problem, config: NativeConfig) -> bool:
    divided = _may_mix_decode(problem, config) and registers(problem, config)
    return bool(divided and not divided.is_scarce)


def _may_mix_decode(problem: Problem, config: NativeConfig) -> bool:
    """Whether multiply_4_bit_as_fp8.cuh serves the tile, if there are registers for it."""
    is_plain = config.strips == 1 and not (problem.gathered or scales_each_panel(problem))
    return is_plain and config.tokens > 64 and problem.weights.element.bits == 4 and adds_by_panel(problem)


def _divided(problem: Problem, config: NativeConfig, needed: int) -> Registers | None:
    for_each_ring = 2 if problem.activations.has_fp32_block_scales else 1  # the second copies those scales
    producer_warps = 4 if problem.gathered else for_each_ring * config.k_groups
    warps = config.blocks * (4 * config.consumers + producer_warps)
    if needed <= _REGISTERS_PER_LANE // ceil_div(warps, 4) // 8 * 8:
        return Registers(producer_warps, 0, 0)
    if producer_warps > 4:
        return None
    # Registers move between whole warpgroups, within what the block was launched with.
    groups = config.consumers + 1
    pool = _REGISTERS_PER_LANE // (groups * config.blocks) // 8 * 8 * groups
    is_busy = _stage_strips(problem, config) >= 4 or problem.gathered or scales_each_panel(problem)
    for producer in (40,) if is_busy else (40, 32, 24):
        consumer = min(240, (pool - producer) // config.consumers // 8 * 8)
        if needed <= consumer:
            return Registers(4, consumer, producer)
    return None


def width_step(problem: Problem, config: NativeConfig) -> int:
    """A tile that is not full handles only as many tokens as it has, rounded up to this."""
    if problem.grouping == "dense" or config.tokens < 48 or config.slices > 1:
        return config.tokens
    return 64 if config.columns else 32 if config.tokens > 96 else 16


def most_even_waves(problem: Problem, config: NativeConfig) -> int:
    """Up to this many waves of tiles are all given the same size, so that the last too keeps memory busy."""
    has_few_rows = problem.m <= config.tokens if problem.grouping == "dense" else config.tokens <= 32
    # An SM cannot decode 4-bit weights much faster than its share of memory brings them.
    is_memory_bound = has_few_rows and problem.weights.element.bits > 4
    return _MOST_EVEN_WAVES if is_memory_bound and config.slices == config.blocks == 1 else 0


def has_half_pair(problem: Problem, config: NativeConfig) -> bool:
    """Whether a gated tile shares a pair of gate and up strips with the next tile."""
    return problem.output == "gated" and config.tile_columns == 3 * STRIP_ROWS


def _stage_strips(problem: Problem, config: NativeConfig) -> int:
    """Each half of a shared pair has a strip's room."""
    return config.tile_strips + has_half_pair(problem, config)


def table_experts(problem: Problem) -> int:
    return 0 if problem.grouping == "dense" else max(32, next_power_of_two(problem.experts))


def token_panels(problem: Problem) -> int:
    return ceil_div(problem.k, PANEL_K) * route_for(problem).planes


def stage_bytes(problem: Problem, config: NativeConfig) -> int:
    """One stage of one ring, with its two barriers."""
    strips = _stage_strips(problem, config)
    tokens = config.tokens * PANEL_K * route_for(problem).operand.bits // 8
    beside = strips * (STRIP_ROWS + 4 * scales_beside_panel(problem.weights))
    if problem.weights.has_fp32_block_scales:
        beside = round_up(beside, 128)
    weights = strips * panel_bytes(problem.weights) + beside
    return tokens + weights + _scale_slot_bytes(problem, config) + 16


def _scale_slot_bytes(problem: Problem, config: NativeConfig) -> int:
    return 4 * config.tokens + 32 if problem.activations.has_fp32_block_scales else 0


def shared_bytes(problem: Problem, config: NativeConfig) -> int:
    """Mirrors the map in shape.cuh, which checks it when it compiles. `posting_bytes` come on top."""
    if config.slices > 1:
        fragments = config.row_groups * config.tokens // 2
        scratch = ceil_div(fragments, config.split) * config.strips * config.slices * _FRAGMENT_BYTES
    else:
        out_columns = config.tile_columns // (2 if problem.output == "gated" else 1)
        scratch = 2 * out_columns * config.tokens if config.epilogue == "tma" else 0
    spare_slots = _SPARE_SCALE_SLOTS * _scale_slot_bytes(problem, config)
    ring = config.stages * stage_bytes(problem, config) + spare_slots
    return config.k_groups * ring + scratch + 8 + 12 * table_experts(problem)


def spare_shared_bytes(problem: Problem, config: NativeConfig, info: DeviceInfo) -> int:
    room = (info.shared_memory + _RESERVED_SHARED_BYTES) // config.blocks - _RESERVED_SHARED_BYTES
    return room - shared_bytes(problem, config)


def posting_bytes(problem: Problem, config: NativeConfig) -> int:
    """For the slots of posted_tiles.cuh, where a block may have many tiles. They are not worth a stage."""
    wanted = config.slices == 1 and (problem.grouping != "dense" or config.tokens > 64)
    size = 8 * (config.stages + 2)
    return size if wanted and size <= spare_shared_bytes(problem, config, H100) else 0


def row_tiles(problem: Problem, config: NativeConfig) -> int:
    """Tiles of a cluster along the weight's rows."""
    return ceil_div(problem.n, config.tile_columns * config.multicast)


def most_token_tiles(problem: Problem, config: NativeConfig) -> int:
    """Over all experts, however the rows are divided among them."""
    if problem.grouping == "offsets":
        return min(problem.m, (problem.m + problem.experts * (config.tokens - 1)) // config.tokens)
    return problem.experts * ceil_div(problem.m, config.tokens)
