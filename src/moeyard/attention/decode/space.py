"""What the host knows of a decode call, the configurations that can run it, and the choice among them."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from moeyard.attention.cache.layouts import DTYPES
from moeyard.attention.decode.splits import TILE, SplitRule, aligned_parts
from moeyard.attention.registry import HALF, Case, Variant
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.device import DeviceInfo, sm_number

_VALUE_BYTES = {kind: dtype.itemsize for kind, dtype in DTYPES.items()}
_CHUNK_BYTES = TILE * 128
_MOST_STAGES = 5
# In tiles, by the rows of a block: fetching a request's queries and storing its result.
_HALF_REQUEST_COSTS, _FP8_REQUEST_COSTS = {16: 1, 32: 1, 64: 3}, {16: 1, 32: 2, 48: 2, 64: 3}
MOST_PLAIN_QUERIES = 16  # of a request on Hopper. More are cut into groups
MOST_TILES = 1 << 30  # of a launch


@dataclass(frozen=True)
class Problem:
    case: Case
    batch: int
    page_size: int
    context: int  # the caller's hint, or else the table's capacity
    rule: SplitRule

    @property
    def rows(self) -> int:
        """Query rows of one request."""
        return self.case.heads * self.case.queries

    @property
    def tiles(self) -> int:
        return self.batch * ceil_div(self.context, TILE)

    @property
    def has_whole_tiles(self) -> bool:
        return self.page_size % TILE == 0

    @property
    def flops(self) -> int:
        latent, rope = self.case.widths
        return 2 * self.batch * self.rows * self.context * (2 * latent + rope)

    @property
    def moved_bytes(self) -> int:
        latent, rope = self.case.widths
        key = 656 if self.case.cache == "fp8_656" else (latent + rope) * _VALUE_BYTES[self.case.cache]
        row = (latent + rope) * _VALUE_BYTES[self.case.q] + 2 * latent
        return self.batch * (self.context * key + self.rows * row)


@dataclass(frozen=True)
class Config:
    kernel: str  # a name in the registry
    rows: int  # query rows of one block
    parts: int  # into which the batch's keys are divided
    stages: int
    cluster: int = 1  # blocks that share each load
    prefetch: int = 0  # tiles sent to L2 before the kernel ahead has ended
    in_flight: int = 0  # the most tiles on their way at once; 0 for one in each stage
    step: int = TILE  # tokens in one product
    warps: int = 0  # for Triton

    def __str__(self) -> str:
        fields = dataclasses.asdict(self)
        return f"{fields.pop('kernel')}:" + ",".join(f"{name}={value}" for name, value in fields.items())


_shared_config = functools.lru_cache(maxsize=16384)(Config)  # building them is slow, and a call waits for it


def candidates(problem: Problem, variant: Variant, info: DeviceInfo) -> list[Config]:
    """Every legal configuration, the default first."""
    if variant.backend == "native":
        return _native(problem, variant, info)
    return list(dict.fromkeys(_portable(problem, variant, info)))


def is_query_major(case: Case, rows: int) -> bool:
    """Whether the Hopper kernel puts query rows on the tensor cores' M axis, rather than tokens."""
    return case.cache in HALF and rows == 64


def multiplies_in_registers(arch: str) -> bool:
    """Whether this is an NVIDIA GPU whose tensor cores cannot read shared memory."""
    return arch.startswith("sm_") and not 90 <= sm_number(arch) < 120


def hopper_shared_bytes(case: Case, rows: int, stages: int) -> int:
    """An upper bound, which the kernel checks as it compiles."""
    latent, scaled = case.widths[0], case.cache == "fp8_656"
    stage = (latent // (64 if case.cache in HALF else 128) + 1) * _CHUNK_BYTES + 1024 * scaled
    if is_query_major(case, rows):
        return stages * stage + _CHUNK_BYTES + 3072
    query_chunks = latent // (128 if case.q == case.cache == "fp8" else 64) + 1 + scaled
    row = 128 * query_chunks + (88 if case.cache in HALF else 56)
    return stages * (stage + 16 * rows + 576) + rows * row + 1024 & ~15


def request_cost(case: Case, rows: int) -> int:
    return (_HALF_REQUEST_COSTS if case.cache in HALF else _FP8_REQUEST_COSTS)[rows]


def config_for_groups(problem: Problem, rows: int, variant: Variant, info: DeviceInfo) -> Config:
    """For query groups, which cannot prefetch. Only `parts` follows the batch, so that few kernels serve."""
    row_tiles = ceil_div(problem.rows, rows)
    stages, in_flight = _depths(problem, rows, info)[0]
    if problem.rule.most_pieces and is_query_major(problem.case, rows):
        stages = min(stages, 4)  # its larger segments take the room of a fifth stage's barriers
    cluster = 2 if problem.has_whole_tiles and row_tiles % 2 == 0 else 1
    return Config(
        variant.name, rows, _native_part_counts(problem, rows, info)[0], stages, cluster, 0, in_flight
    )


def _part_counts(most: int) -> list[int]:
    return [max(most * eighths // 8, 1) for eighths in (8, 6, 4, 2)]


def _native(problem: Problem, variant: Variant, info: DeviceInfo) -> list[Config]:
    """Each list of options has the likeliest first, and the result is ordered by the sum of their places."""
    placed, is_short = [], problem.tiles < 8 * info.sm_count
    for first_place, rows in enumerate(row_counts(problem, info)):
        row_tiles, query_major = ceil_div(problem.rows, rows), is_query_major(problem.case, rows)
        clusters = [1]
        if problem.has_whole_tiles and row_tiles % 2 == 0:
            clusters = [1, 2] if is_short or (query_major and row_tiles > 2) else [2, 1]
        counts = _native_part_counts(problem, rows, info)
        options = _depths(problem, rows, info), clusters, _prefetches(problem, rows), counts
        places = itertools.product(*(range(len(each)) for each in options))
        for place, ((stages, in_flight), cluster, prefetch, parts) in zip(
            places, itertools.product(*options), strict=True
        ):
            config = _shared_config(variant.name, rows, parts, stages, cluster, prefetch, in_flight)
            placed.append((first_place + sum(place), config))
    return [config for _, config in sorted(placed, key=lambda entry: entry[0])]


def _native_part_counts(problem: Problem, rows: int, info: DeviceInfo) -> list[int]:
    counts = _part_counts(info.sm_count // ceil_div(problem.rows, rows))
    if is_query_major(problem.case, rows):
        # A part should read several times what its piece writes.
        counts.insert(0, max(min(counts[0], problem.tiles * 16 // min(max(problem.rows, 16), rows)), 1))
    return [*dict.fromkeys(counts)]


def _prefetches(problem: Problem, rows: int) -> list[int]:
    """A prefetch pays most for blocks so light that they start beside the kernel ahead of them."""
    if problem.case.cache in HALF:
        return [3, 1, 0] if rows <= 32 else [1, 0]
    return [2, 1, 0] if rows == 16 else [0, 1]


def _depths(problem: Problem, rows: int, info: DeviceInfo) -> list[tuple[int, int]]:
    """Pairs of stages and tiles in flight."""
    case = problem.case
    fitting = [
        n for n in range(2, _MOST_STAGES + 1) if hopper_shared_bytes(case, rows, n) <= info.shared_memory
    ]
    depths = [(stages, 0) for stages in fitting[1:] or fitting]
    if problem.rows > rows or case.widths[0] < 512:
        return depths[::-1]
    # About 72 KiB saturate memory, and more measured slower. The query-major loader must not wait that long.
    held_back = (fitting[-1], 1 if case.cache in HALF and rows < 64 else 2)
    return [held_back, *depths] if case.cache in HALF else [*depths, held_back]


def row_counts(problem: Problem, info: DeviceInfo) -> list[int]:
    """First the fewest rows that give the fewest row tiles, among those that leave a part enough to read."""
    case = problem.case
    if case.cache in HALF:
        few, many = [32, 16] if problem.rows > 16 else [16], [64]
        if problem.rule.most_pieces:  # the two kernels order their sums differently
            return few if case.heads <= 32 else many
        return few + many if problem.rows <= 32 else many + few

    def cost(rows: int) -> tuple[bool, int, int]:
        row_tiles = ceil_div(problem.rows, rows)
        return rows > 16 and 8 * problem.tiles * row_tiles < (rows - 8) * info.sm_count, row_tiles, rows

    return sorted((16, 32, 48, 64), key=cost)


def _portable(problem: Problem, variant: Variant, info: DeviceInfo) -> list[Config]:
    # The tile orders the sums, so with fixed splits it must not follow other requests' query counts.
    wanted = problem.case.heads if problem.rule.most_pieces else problem.rows
    tiles = _hopper_tiles(problem.case) or _plain_tiles(problem.case, variant, info)
    return [
        Config(
            variant.name,
            tile.rows,
            aligned_parts(problem.batch, parts),
            tile.stages,
            step=tile.step,
            warps=tile.warps,
        )
        for tile in tiles
        if tile.rows < max(2 * wanted, 32)
        for parts in _part_counts(info.sm_count * tile.blocks // ceil_div(problem.rows, tile.rows))
    ]


class _Tile(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int
    blocks: int  # on one SM. Where two fit, each hides the other's waits


def _hopper_tiles(case: Case) -> list[_Tile]:
    """Measured, for operands that need no conversion."""
    if case.arch != "sm_90" or case.q != case.cache or case.widths[1] > 64:
        return []
    if case.cache in HALF:
        return [_Tile(64, 64, 8, 2, 1), _Tile(32, 64, 4, 2, 1), _Tile(16, 32, 4, 2, 2)]
    return [_Tile(32, 128, 8, 3, 1), _Tile(16, 64, 4, 2, 2)]


def _plain_tiles(case: Case, variant: Variant, info: DeviceInfo) -> list[_Tile]:
    # Off Hopper, the larger tiles spill, and on NVIDIA's other GPUs so do four warps.
    warps = 8 if info.is_nvidia and info.arch != "sm_90" else 4
    roomy = info.shared_memory >= 200 * 1024 and case.cache != "fp8_656" and warps == 4
    is_tall = roomy and (not info.is_amd or variant.pipeline == "tdm")
    step, stages = (64, 3) if roomy else (32, 2 if info.shared_memory >= 96 * 1024 else 1)
    if multiplies_in_registers(info.arch) and case.q != case.cache:
        # Conversions take registers too, and on sm_120 so does a prefetch of scaled rows.
        step, stages = 16, 1 if (info.arch, case.cache) == ("sm_120", "fp8_656") else stages
    elif case.cache == "fp8_656" and (info.arch == "gfx942" or sm_number(info.arch) >= 100):
        step = 16  # since scaled rows are widened to fp32
    blocks = 1 if roomy and case.cache in HALF else 2
    return [_Tile(rows, step, warps, stages, blocks) for rows in ((32, 16) if is_tall else (16,))]
