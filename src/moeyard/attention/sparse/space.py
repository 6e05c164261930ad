"""What the host knows of a sparse call, the configurations that can run it, and estimates of their times."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from moeyard.attention.decode.space import hopper_shared_bytes, is_query_major, multiplies_in_registers
from moeyard.attention.decode.splits import TILE
from moeyard.attention.registry import HALF, Case
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.device import DeviceInfo, sm_number

PLANAR_STAGE_BYTES = TILE * (128 + 16)  # the 16-bit columns, and the relative scales
_MOST_SPLITS = 64
_MOST_STAGES = 5
_MOST_SCRATCH_BYTES = 128 << 20

# Microseconds on one H100 SM, by the heads of a block, taken from the dense kernel whose products these are.
_HALF_TILE_US, _FP8_TILE_US = {16: 0.8, 32: 1.2, 64: 1.9}, {16: 1.2, 32: 1.6, 48: 2.05, 64: 2.5}
_PIECE_US_A_ROW = 0.045  # fetching a piece's queries, and storing its result
_JOIN_US = 2.0
_MEMORY_BYTES_A_US, _L2_BYTES_A_US = 2.8e6, 4.5e6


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
    in_flight: int = 0  # the most tiles on their way at once; 0 for one in each stage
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
    """The busiest block's time or memory's, whichever is longer, and then the join's."""
    row_tiles = ceil_div(problem.case.heads, config.rows)
    turns = ceil_div(problem.tokens * config.splits, max(info.sm_count // row_tiles, 1))
    tile_us = (_HALF_TILE_US if problem.case.cache in HALF else _FP8_TILE_US)[config.rows]
    products = turns * ceil_div(problem.tiles, config.splits) * tile_us
    keys = problem.tokens * problem.tiles * TILE * problem.key_bytes
    loads = max(keys / _MEMORY_BYTES_A_US, keys * row_tiles / _L2_BYTES_A_US)
    join = _JOIN_US + 2 * problem.piece_bytes(config.splits) / _L2_BYTES_A_US if config.splits > 1 else 0
    # The last tile's products follow the last load.
    return max(products, loads + tile_us) + turns * config.rows * _PIECE_US_A_ROW + join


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
        is_read_once = rows >= case.heads and problem.tokens <= info.sm_count
        for stages in fitting[:2]:
            # The query-major loader has other work, and must not wait for its copies.
            for in_flight in [0] if is_query_major(case, rows) else [0, *range(2, min(stages, 4))]:
                for evict_first in (is_read_once, not is_read_once):
                    for splits in _split_counts(problem):
                        yield Config(rows, splits, stages, in_flight, int(evict_first))


def _portable(problem: Problem, info: DeviceInfo) -> Iterator[Config]:
    case, blocks = problem.case, 2 * info.sm_count
    if info.arch == "sm_90":
        # The longest steps that do not spill.
        is_direct = case.cache in HALF and case.q == case.cache and case.widths[1] <= 64
        step = 32 if is_direct or case.cache == "fp8_584" else 16
        tiles = [(rows, step, 8, 2) for rows in ((64, 32, 16) if is_direct else (32, 16))]
    elif info.is_nvidia:
        step = 32 if case.cache == "fp8_584" and sm_number(info.arch) < 90 else 16
        tiles = [(16, step, 8, 1 if multiplies_in_registers(info.arch) and case.cache not in HALF else 2)]
    else:
        tiles = [(16, 16, 4, 1) if info.is_amd else (16, TILE, 4, 1)]
    for rows, step, warps, stages in tiles:
        if rows < max(2 * case.heads, 32):
            programs = problem.tokens * ceil_div(case.heads, rows)
            for splits in sorted(_split_counts(problem), key=lambda each: abs(each * programs - blocks)):
                yield Config(rows, splits, stages, step=step, warps=warps)
