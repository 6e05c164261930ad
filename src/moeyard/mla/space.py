"""What the host knows of a decode call, the configurations that can run it, and the choice among them."""

import dataclasses
import functools
import itertools
import warnings
from dataclasses import dataclass

from moeyard.mla.registry import Case, Variant
from moeyard.mla.splits import TILE, SplitRule
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two, round_up
from moeyard.runtime.device import DeviceInfo

_VALUE_BYTES = {"bf16": 2, "fp16": 2, "fp8": 1, "fp32": 4}
_CHUNK_BYTES = TILE * 128
_MOST_STAGES = 5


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
    parts: int  # into which the line of all keys is cut
    stages: int
    cluster: int = 1  # blocks that share each load
    step: int = TILE  # tokens in one product
    warps: int = 0  # for Triton

    def __str__(self) -> str:
        fields = dataclasses.asdict(self)
        return f"{fields.pop('kernel')}:" + ",".join(f"{name}={value}" for name, value in fields.items())


def candidates(problem: Problem, variant: Variant, info: DeviceInfo) -> list[Config]:
    """Every legal configuration, the default first."""
    listed = _native if variant.backend == "native" else _portable
    return list(dict.fromkeys(listed(problem, variant, info)))


@functools.lru_cache(maxsize=4096)
def choose_config(problem: Problem, variant: Variant, info: DeviceInfo, named: str | None) -> Config:
    legal = candidates(problem, variant, info)
    if named is not None:
        for config in legal:
            if str(config) == named:
                return config
        warnings.warn(
            f"config {named!r} cannot run this call; using {legal[0]}", RuntimeWarning, stacklevel=4
        )
    return legal[0]


def hopper_shared_bytes(case: Case, rows: int, stages: int) -> int:
    """An upper bound, which the kernel checks as it compiles."""
    latent = case.widths[0]
    if case.cache in ("bf16", "fp16"):
        return (stages * (latent // 64 + 1) + 1) * _CHUNK_BYTES + 3072
    scaled = case.cache == "fp8_656"
    stage = (latent // 128 + 1) * _CHUNK_BYTES + 1024 * scaled
    query_chunks = latent // (128 if case.q == "fp8" and not scaled else 64) + 1 + scaled
    return stages * (stage + 1088) + rows * (128 * query_chunks + 56) + 1024 & ~15


def _part_counts(problem: Problem, most: int) -> list[int]:
    """First a count that cuts equal requests at their ends, if that leaves few SMs idle."""
    most = max(most, 1)
    batch = problem.batch
    aligned = most // batch * batch if batch <= most else ceil_div(batch, ceil_div(batch, most))
    first = aligned if aligned >= 0.96 * most else most
    return [first, most, *(max(first * eighths // 8, 1) for eighths in (6, 4, 2))]


def _native(problem: Problem, variant: Variant, info: DeviceInfo) -> list[Config]:
    case = problem.case
    sizes = {"fp8": [64, 48, 32, 16], "fp8_656": [32, 16]}.get(case.cache, [64])
    even = round_up(ceil_div(problem.rows, ceil_div(problem.rows, sizes[0])), 16)
    configs = []
    for rows in sorted(sizes, key=lambda size: (size < even, abs(size - even))):
        row_tiles = ceil_div(problem.rows, rows)
        depths = [
            n for n in range(_MOST_STAGES, 2, -1) if hopper_shared_bytes(case, rows, n) <= info.shared_memory
        ]
        clusters = [2, 1] if problem.has_whole_tiles and row_tiles % 2 == 0 else [1]
        counts = _part_counts(problem, info.sm_count // row_tiles)
        for stages, cluster, parts in itertools.product(depths, clusters, counts):
            configs.append(Config(variant.name, rows, parts, stages, cluster))
    return configs


def _portable(problem: Problem, variant: Variant, info: DeviceInfo) -> list[Config]:
    roomy = info.shared_memory >= 200 * 1024
    # The tile orders the sums, so with fixed splits it must not follow other requests' query counts.
    wanted = problem.case.heads if problem.rule.most_pieces else problem.rows
    widest = min(max(next_power_of_two(wanted), 16), 64 if roomy and problem.case.cache != "fp8_656" else 16)
    configs = []
    for rows in (size for size in (64, 32, 16) if size <= widest):
        # Small blocks leave room for a second on each SM, which hides the first one's waits.
        blocks = info.sm_count * (2 if rows < 64 else 1)
        step = 64 if rows == 64 or not info.is_gpu else 32
        for parts in _part_counts(problem, blocks // ceil_div(problem.rows, rows)):
            stages = 2 if info.shared_memory >= 96 * 1024 else 1
            configs.append(Config(variant.name, rows, parts, stages, step=step, warps=8 if rows == 64 else 4))
    return configs
