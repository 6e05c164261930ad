"""What the host knows of a sparse call, the configurations that can run it, and estimates of their times."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from moeyard.attention.decode.space import hopper_shared_bytes
from moeyard.attention.decode.splits import TILE
from moeyard.attention.registry import HALF, Case
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.device import DeviceInfo

PLANAR_STAGE_BYTES = TILE * (128 + 16)  # the 16-bit columns, and the relative scales
_MOST_SPLITS = 64
_MOST_STAGES = 5
_MOST_SCRATCH_BYTES = 128 << 20

# Fitted to timings on an H100, in microseconds. A tile's time is by the heads of its block.
_HALF_TILE_US, _FP8_TILE_US = {16: 1.2, 32: 1.47, 64: 1.83}, {16: 1.6, 32: 1.74, 48: 2.13, 64: 2.48}
_PIECE_US, _PIECE_US_A_ROW = 0.9, 0.03  # fetching a piece's queries, and storing its result
_JOIN_US, _JOIN_BYTES_A_US = 1.2, 1.5e6
_MEMORY_BYTES_A_US, _L2_BYTES_A_US = 2.9e6, 5.8e6
_PORTABLE_PIECE_TILES, _PORTABLE_JOIN_TILES = 1.7, 0.6  # a piece and the join on Triton, in tiles of keys


@dataclass(frozen=True)
class Problem:
    case: Case
    tokens: int
    tiles: int  # of a token whose lists are full
    batch_invariant: bool = False
    max_logits: bool = False  # whether each row's largest logit is wanted

    @property
    def key_bytes(self) -> int:
        cache = self.case.cache
        return {"fp8_656": 656, "fp8_584": 584}.get(
            cache, sum(self.case.widths) * (2 if cache in HALF else 1)
        )

    def piece_bytes(self, splits: int) -> int:
        """Of the pieces' results, at 16 bits a value."""
        return 0 if splits == 1 else self.tokens * splits * self.case.heads * 2 * self.case.widths[0]


@dataclass(frozen=True)
class Config:
    rows: int  # heads of one block
    splits: int  # pieces of each token's lists
    stages: int
    evict_first: int = 0  # whether keys are the first to leave L2
    step: int = TILE  # tokens in one product
    warps: int = 0  # for Triton

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in dataclasses.asdict(self).items())


@functools.lru_cache(maxsize=4096)
def choose_config(backend: str, problem: Problem, info: DeviceInfo, named: str | None) -> Config:
    """`named` may leave fields out, as in "rows=32,splits=4". The best that has those values is taken."""
    configs = candidates(backend, problem, info)
    if named is None:
        return configs[0]
    for config in configs:
        if set(named.split(",")) <= set(str(config).split(",")):
            return config
    warnings.warn(f"config {named!r} cannot run this call; using {configs[0]}", RuntimeWarning, stacklevel=4)
    return configs[0]


def candidates(backend: str, problem: Problem, info: DeviceInfo) -> list[Config]:
    """Every legal configuration, the default first."""
    if backend == "native":
        return sorted(_native(problem, info), key=lambda each: estimated_us(problem, each, info))
    return [*_portable(problem, info)]


def dense_shared_bytes(case: Case, rows: int, stages: int) -> int:
    """What the dense kernel's parts take."""
    if case.cache != "fp8_584":
        return hopper_shared_bytes(case, rows, stages)
    rope_queries = 2 * 128 * rows  # which planar rows do without
    scaled = dataclasses.replace(case, cache="fp8_656")
    return round_up(hopper_shared_bytes(scaled, rows, stages) - rope_queries, 128)


def shared_bytes(case: Case, rows: int, stages: int) -> int:
    return dense_shared_bytes(case, rows, stages) + stages * PLANAR_STAGE_BYTES * (case.cache == "fp8_584")


def estimated_us(problem: Problem, config: Config, info: DeviceInfo) -> float:
    """Beyond a launch's own time: the busiest block's beside memory's, and then the join's."""
    row_tiles = ceil_div(problem.case.heads, config.rows)
    turns = ceil_div(problem.tokens * config.splits, max(info.sm_count // row_tiles, 1))
    tile_us = (_HALF_TILE_US if problem.case.cache in HALF else _FP8_TILE_US)[config.rows]
    products = turns * ceil_div(problem.tiles, config.splits) * tile_us
    keys = problem.tokens * problem.tiles * TILE * problem.key_bytes
    loads = max(keys / _MEMORY_BYTES_A_US, keys * row_tiles / _L2_BYTES_A_US)
    overlapped = (products**3 + loads**3) ** (1 / 3)  # over the longer one, if they are close
    join = _JOIN_US + problem.piece_bytes(config.splits) / _JOIN_BYTES_A_US if config.splits > 1 else 0
    return overlapped + turns * (_PIECE_US + config.rows * _PIECE_US_A_ROW) + join


def _split_counts(problem: Problem) -> list[int]:
    """For each length of a piece, the fewest splits that give it."""
    if problem.batch_invariant or problem.max_logits:
        return [1]
    spans = {ceil_div(problem.tiles, splits) for splits in range(1, _MOST_SPLITS + 1)}
    counts = sorted(ceil_div(problem.tiles, span) for span in spans)
    return [splits for splits in counts if problem.piece_bytes(splits) <= _MOST_SCRATCH_BYTES]


def _native(problem: Problem, info: DeviceInfo) -> Iterator[Config]:
    """Among those with one estimate, the likeliest comes first."""
    case = problem.case
    sizes = [*(_HALF_TILE_US if case.cache in HALF else _FP8_TILE_US)]
    if problem.max_logits and case.cache not in HALF:
        sizes = sizes[:2]  # more rows leave no registers for their maxima
    enough = next((rows for rows in sizes if rows >= case.heads), sizes[-1])
    for rows in [enough] if problem.batch_invariant else [rows for rows in sizes if rows <= enough]:
        depths = range(_MOST_STAGES, 1, -1)
        fitting = [stages for stages in depths if shared_bytes(case, rows, stages) <= info.shared_memory]
        # Keys that no other block reads should not push the pieces out of L2. Prefill's tokens share theirs.
        is_read_once = rows >= case.heads and problem.tokens <= info.sm_count * (2 if rows < 64 else 1)
        for stages in fitting[:2]:
            for evict_first in (is_read_once, not is_read_once):
                for splits in _split_counts(problem):
                    yield Config(rows, splits, stages, int(evict_first))


class _Tile(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int
    blocks: int  # on one SM


def _portable(problem: Problem, info: DeviceInfo) -> Iterator[Config]:
    for tile in _portable_tiles(problem.case, info):
        cost = functools.partial(_portable_cost, problem, tile, info)
        for splits in sorted(_split_counts(problem), key=cost):
            yield Config(tile.rows, splits, tile.stages, step=tile.step, warps=tile.warps)


def _portable_tiles(case: Case, info: DeviceInfo) -> list[_Tile]:
    """Each warp gets keys of its own. Larger tiles spill, or do not fit in shared memory."""
    if not info.is_nvidia:
        return [_Tile(16, TILE, 4, 1, 2)]
    # Queries of another 16-bit type than the products' take twice the room.
    is_converted = case.cache != "fp8" and case.q != (case.cache if case.cache in HALF else "bf16")
    if is_converted or case.widths[1] > 64:
        return [_Tile(16, 32, 8, 1, 1)]
    small = _Tile(16, 32, 4, 2, 2) if case.cache in HALF else _Tile(16, TILE, 8, 1, 2)
    # Hopper's wgmma takes 64 heads, and is quicker even where most are padding.
    wide = _Tile(64, TILE, 8, 2 if case.cache in HALF else 3, 1)
    return [wide, small] if info.arch == "sm_90" else [small]


def _portable_cost(problem: Problem, tile: _Tile, info: DeviceInfo, splits: int) -> float:
    """In the time that a program takes for one tile of keys."""
    programs = problem.tokens * splits * ceil_div(problem.case.heads, tile.rows)
    waves = programs / (tile.blocks * info.sm_count)
    join = _PORTABLE_JOIN_TILES * (1 + waves) if splits > 1 else 0
    return math.ceil(waves) * (ceil_div(problem.tiles, splits) + _PORTABLE_PIECE_TILES) + join
