"""Decides whether a call's queries are cut into groups, and of what sizes.

The plain launch gives every request room for `max_queries`. With groups, a first kernel lists runs of each
request's queries, and the decode kernel takes each run for a request. The host cannot see `qo_indptr`, so it
estimates each way's time from the counts of tokens and requests.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from moeyard.attention.decode import space
from moeyard.attention.decode.space import MOST_PLAIN_QUERIES, MOST_TILES, Config, Problem
from moeyard.attention.decode.splits import TILE
from moeyard.attention.registry import HALF, Case, Variant
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.device import DeviceInfo

_GROUP_ROWS = (16, 32, 48, 64, 128, 192, 256, 512)

# Round figures from the plain kernel's timings on an H100, in microseconds. By the rows of a block: its
# time for a tile when memory keeps up, and what a launch and its merge take besides.
_HALF_TILE_US, _FP8_TILE_US = {16: 1.25, 32: 1.5, 64: 1.8}, {16: 0.82, 32: 1.0, 48: 1.2, 64: 1.5}
_LAUNCH_US = {16: 5.0, 32: 7.0, 48: 9.0, 64: 11.0}
_WIDENING_FACTORS = {"fp8": 1.35, "fp8_656": 1.6}  # of a tile's time, if its keys are widened
_LONE_FACTOR = 1.15  # of the time of an fp8 tile under 64 rows, if no other block shares its load
_SHARING_FACTOR = 1.05  # of the memory's time, if several blocks need each tile
_BYTES_PER_US = 3.1e6
_LIKELIHOODS = (0.75, 0.25)  # of the guesses. Equal requests need a loose `max_queries`
_LISTING_US = 3.0  # with the prefetch that groups do without

# Where the plain launch could serve, the choice sees only these shares of the queries that it would pad.
_SHARES = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4)
_LIKELY_CONTEXT = 4096  # an engine's block table is far wider than its requests are long


class Batch(NamedTuple):
    """All that the host knows of a call."""

    problem: Problem
    tokens: int
    most_context: int  # that the block table can describe


class Sizes(NamedTuple):
    """The most queries of a group in each list. Without a narrow list, that size is 0."""

    wide: int
    narrow: int = 0

    def groups_of(self, queries: int) -> tuple[int, int]:
        """How many groups one request adds to each list."""
        full, left = divmod(queries, self.wide)
        return full + (left > self.narrow), int(0 < left <= self.narrow)

    def capacities(self, batch: Batch) -> tuple[int, int]:
        """The most groups that any `qo_indptr` gives each list, if it does not decrease."""
        problem, tokens, _ = batch
        requests = min(problem.batch, tokens)
        wide = min(
            tokens // (self.narrow + 1),
            (tokens + requests * (self.wide - self.narrow - 1)) // self.wide,
            requests * self.groups_of(problem.case.queries)[0],
        )
        return wide, requests if self.narrow else 0


class GroupList(NamedTuple):
    problem: Problem  # with a request for each group that is expected
    config: Config
    capacity: int
    shares_keys: bool  # whether one request may have several groups in the list

    def __str__(self) -> str:
        return f"groups of {self.problem.case.queries} on {self.config}"


def fits(batch: Batch) -> bool:
    """Whether the kernel can number the tiles of all groups."""
    return any(_legal_sizes(batch))


def token_levels(requests: int, queries: int) -> list[int]:
    """Ragged calls of these token counts, and a full one, launch all the kernels that any count would."""
    if not 1 < queries <= MOST_PLAIN_QUERIES:
        return []
    longest = sorted({math.ceil(share * requests) for share in _SHARES} - {requests})
    return [requests + count * (queries - 1) for count in longest]


@functools.lru_cache(maxsize=4096)
def choose_sizes(batch: Batch, info: DeviceInfo) -> Sizes | None:
    """None for the plain launch."""
    problem, tokens, _ = guess = _as_guessed(batch)
    may_be_plain = problem.case.queries <= MOST_PLAIN_QUERIES
    if may_be_plain and tokens == problem.batch * problem.case.queries:
        return None

    @functools.cache
    def launch_us(size: int, groups: int) -> float:
        return _fastest_rows(_of_groups(problem, size, groups), info)[0]

    def time_us(sizes: Sizes) -> float:
        return sum(
            likelihood * launch_us(size, groups)
            for likelihood, counts in zip(_LIKELIHOODS, _guessed_groups(guess, sizes), strict=True)
            for size, groups in zip(sizes, counts, strict=True)
            if size
        )

    best = min(_legal_sizes(batch), key=time_us, default=None)
    if best and may_be_plain and _LISTING_US + time_us(best) >= _fastest_rows(problem, info)[0]:
        return None
    return best


def group_lists(batch: Batch, sizes: Sizes, variant: Variant, info: DeviceInfo) -> Iterator[GroupList]:
    """The wide list, and then any narrow one."""
    guess = _as_guessed(batch)
    problem, expected = guess.problem, map(max, *_guessed_groups(guess, sizes))
    most_of_one = sizes.groups_of(problem.case.queries)[0], 1
    for size, groups, capacity, of_one in zip(
        sizes, expected, sizes.capacities(batch), most_of_one, strict=True
    ):
        if size:
            listed = _of_groups(problem, size, groups)
            config = space.config_for_groups(listed, _fastest_rows(listed, info)[1], variant, info)
            yield GroupList(listed, config, capacity, of_one > 1)


def _as_guessed(batch: Batch) -> Batch:
    """Rounds the tokens up to a level, so that a warm-up of few calls knows the kernels of all."""
    problem, tokens, most_context = batch
    if problem.case.queries > MOST_PLAIN_QUERIES:
        return batch
    if problem.context >= most_context:
        problem = dataclasses.replace(problem, context=min(problem.context, _LIKELY_CONTEXT))
    levels = (each for each in token_levels(problem.batch, problem.case.queries) if each >= tokens)
    return Batch(problem, next(levels, problem.batch * problem.case.queries), most_context)


def _legal_sizes(batch: Batch) -> Iterator[Sizes]:
    """Larger sizes come first, and so win a tie: they suffer less from a wrong guess."""
    case = batch.problem.case
    counts = sorted({min(rows // case.heads, case.queries) for rows in _GROUP_ROWS} | {0}, reverse=True)
    for sizes in itertools.starmap(Sizes, itertools.combinations(counts, 2)):
        if max(sizes.capacities(batch)) * ceil_div(batch.most_context, TILE) <= MOST_TILES:
            yield sizes


def _guessed_groups(batch: Batch, sizes: Sizes) -> list[tuple[int, int]]:
    """Each list's groups under two guesses: decodes beside the longest requests, and equal requests."""
    most, requests = batch.problem.case.queries, min(batch.problem.batch, batch.tokens)
    tokens = min(batch.tokens, requests * most)
    longest, left = divmod(tokens - requests, max(most - 1, 1))
    even, longer = divmod(tokens, requests)
    between = int(left > 0)
    guesses = (
        ((longest, most), (between, 1 + left), (requests - longest - between, 1)),
        ((longer, even + 1), (requests - longer, even)),
    )

    def total(guess: tuple[tuple[int, int], ...], index: int) -> int:
        return sum(count * sizes.groups_of(queries)[index] for count, queries in guess)

    return [(total(guess, 0), total(guess, 1)) for guess in guesses]


def _of_groups(problem: Problem, size: int, groups: int) -> Problem:
    case = dataclasses.replace(problem.case, queries=size)
    return dataclasses.replace(problem, case=case, batch=max(groups, 1))


def _fastest_rows(problem: Problem, info: DeviceInfo) -> tuple[float, int]:
    """The time of one launch, and its blocks' rows. No group is counted on to find its keys in L2."""
    case = problem.case

    def time_us(rows: int) -> float:
        row_tiles = ceil_div(problem.rows, rows)
        parts = info.sm_count // row_tiles or info.sm_count / row_tiles
        memory_us = problem.moved_bytes / _BYTES_PER_US * (_SHARING_FACTOR if row_tiles > 1 else 1)
        tiles = problem.tiles + problem.batch * space.request_cost(case, rows)
        is_lone = rows == 64 and row_tiles == 1 and case.cache not in HALF
        tile_us = _tile_us(case, rows) * (_LONE_FACTOR if is_lone else 1)
        return _LAUNCH_US[rows] + max(memory_us, tiles / parts * tile_us)

    return min((time_us(rows), rows) for rows in space.row_counts(problem, info))


def _tile_us(case: Case, rows: int) -> float:
    share_of_widest = sum(case.widths) / 576
    if case.cache in HALF:
        return _HALF_TILE_US[rows] * share_of_widest
    return (
        _FP8_TILE_US[rows] * share_of_widest * (1 if case.q == case.cache else _WIDENING_FACTORS[case.cache])
    )
