"""Top-k as a tournament. A program holds one segment of a row in registers, and keeps its k best.

The winners stay in the order of their positions, and are the row of the next round. So a tie goes to the
lower position in every round, and no program needs another's counts.

A thread holds runs of 32 neighbouring scores, so the winners of a run are the bits of one word.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from moeyard.attention.indexer.arguments import VECTOR
from moeyard.attention.indexer.triton.threshold import find_threshold
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two, round_up
from moeyard.runtime.plan import Plan

_LONGEST_SEGMENT, _LEAST_SEGMENT = 32768, 8192
_LEAST_THREADS = 256
_RUN, _SHORTEST = tl.constexpr(32), tl.constexpr(_LEAST_SEGMENT)
_STEP = tl.constexpr(2048)
_VECTOR = tl.constexpr(VECTOR)


class Finalists(NamedTuple):
    """The winners of a round that is not the last."""

    scores: torch.Tensor
    positions: torch.Tensor


@triton.jit
def _load_runs(scores: tl.tensor, starts: tl.tensor, end: tl.tensor, run: tl.constexpr) -> tl.tuple:
    """A [runs, 4] block for each vector of the runs. From `end` on they hold -inf."""
    firsts, lengths = (scores + starts)[:, None], (end - starts)[:, None]
    vectors: tl.tuple = ()
    for first in tl.static_range(0, run, _VECTOR):
        places = first + tl.arange(0, _VECTOR)[None, :]
        vectors += (
            tl.where(places < lengths, tl.load(firsts + places, mask=first < lengths), -float("inf")),
        )
    return vectors


@triton.jit
def _mark(vectors: tl.tuple, threshold: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each run, the bits of its scores above the threshold, NaN among them, and of those equal to it."""
    above, tied = tl.zeros(vectors[0].shape, tl.uint32), tl.zeros(vectors[0].shape, tl.uint32)
    for number in tl.static_range(len(vectors)):
        bits = (1 << tl.arange(0, _VECTOR)).to(tl.uint32)[None, :] << number * _VECTOR
        above = tl.where(vectors[number] <= threshold, above, above | bits)
        tied = tl.where(vectors[number] == threshold, tied | bits, tied)
    return tl.sum(above, 1), tl.sum(tied, 1)


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    pairs = words - (words >> 1 & 0x55555555)
    nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _list_winners(
    out: tl.tensor, starts: tl.tensor, above: tl.tensor, tied: tl.tensor, places: tl.tensor
) -> None:
    """The runs take the places in order. Ties past the segment's end come last, so they get none."""
    above_count, tied_count = _count_bits(above), _count_bits(tied)
    counts = (above_count + (tied_count << 16)).to(tl.uint32)
    before = tl.cumsum(counts, 0) - counts
    tied_places = tl.maximum(places - tl.sum(above_count), 0)
    ties_before = tl.minimum((before >> 16).to(tl.int32), tied_places)
    ties_left = tl.minimum(tied_count, tied_places - ties_before)
    place = (before & 0xFFFF).to(tl.int32) + ties_before
    own = tl.minimum(above_count + ties_left, places - place)  # more than k may be NaN

    for turn in range(tl.max(own)):
        waiting = above | tl.where(ties_left > 0, tied, 0)
        bit = waiting & (0 - waiting)
        ties_left -= ((tied & bit) != 0).to(tl.int32)
        above, tied = above & ~bit, tied & ~bit
        bit_number = (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        tl.store(out + place + turn, starts + bit_number, mask=turn < own)


@triton.jit
def _keep_best(
    scores: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    k: tl.tensor,
    runs: tl.constexpr,
    run: tl.constexpr,
) -> None:
    starts = first + tl.arange(0, runs) * run
    vectors = _load_runs(scores, starts, end, run)
    threshold = tl.full([], -float("inf"), tl.float32)
    if end - first > k:
        threshold = find_threshold(vectors, end - first, k)
    above, tied = _mark(vectors, threshold)
    _list_winners(out, starts, above, tied, tl.minimum(end - first, k))


@triton.jit(
    do_not_specialize=["scores_vectors", "out_stride", "columns", "k", "past_rounds", "full_segment"],
    do_not_specialize_on_alignment=["lengths", "out"],
)
def top_k_kernel(
    scores: tl.tensor,
    positions: tl.tensor,
    scores_vectors: tl.tensor,
    lengths: tl.tensor,
    out_scores: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    past_rounds: tl.tensor,
    full_segment: tl.tensor,
    runs: tl.constexpr,
) -> None:
    """The first round has no `positions`, and the last no `out_scores`."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * runs * _RUN
    count = columns
    if lengths is not None:
        count = tl.minimum(tl.maximum(tl.load(lengths + row), 0), columns).to(tl.int32)
    for _ in range(past_rounds):
        count = count // full_segment * k + tl.minimum(count % full_segment, k)
    if (first > 0) & (first >= count):
        return
    start, out_start = row * scores_vectors * _VECTOR, row * out_stride + tl.program_id(1) * k
    end = tl.minimum(count, first + runs * _RUN)
    if runs * _RUN > _SHORTEST and end - first <= _SHORTEST:  # as a short context in a wide table is
        _keep_best(scores + start, out + out_start, first, end, k, runs // 2, 2 * _SHORTEST // runs)
    else:
        _keep_best(scores + start, out + out_start, first, end, k, runs, _RUN)

    # Looked up as they were listed, the winners' scores and positions would each wait for the one before.
    tl.debug_barrier()
    for first_place in range(0, k, _STEP):
        place = first_place + tl.arange(0, _STEP)
        is_taken = place < tl.minimum(end - first, k)
        if positions is not None or out_scores is not None:
            index = start + tl.load(out + out_start + place, mask=is_taken, other=0)
        if out_scores is not None:
            tl.store(out_scores + out_start + place, tl.load(scores + index, mask=is_taken), mask=is_taken)
        if positions is not None:
            tl.store(out + out_start + place, tl.load(positions + index, mask=is_taken), mask=is_taken)
        if out_scores is None:
            tl.store(out + out_start + place, -1, mask=(place < k) & ~is_taken)


def _finalist_count(columns: int, segment: int, k: int) -> int:
    return columns // segment * k + min(columns % segment, k)


def _full_segment(columns: int, k: int) -> int:
    """Half the longest is quicker, unless that takes more rounds, a long last one, or much scratch memory."""
    half = _LONGEST_SEGMENT // 2
    is_quicker = columns > _LONGEST_SEGMENT and _finalist_count(columns, half, k) <= min(half, columns // 4)
    return half if is_quicker else _LONGEST_SEGMENT


def finalists_for(plan: Plan, rows: int, columns: int, k: int) -> list[Finalists]:
    """Scratch memory for the winners of each round but the last. It is at most half of the scores'."""
    rounds, segment = [], _full_segment(columns, k)
    while columns > segment:
        columns = _finalist_count(columns, segment, k)
        empty = functools.partial(plan.empty, (rows, round_up(columns, VECTOR)))
        rounds.append(Finalists(empty(torch.float32)[:, :columns], empty(torch.int32)[:, :columns]))
    return rounds


def launch(
    plan: Plan, rounds: list[Finalists], scores: torch.Tensor, lengths: torch.Tensor | None, out: torch.Tensor
) -> None:
    (rows, columns), k = scores.shape, out.shape[1]
    full_segment = _full_segment(columns, k)
    pairs = zip(((scores, None), *rounds), (*rounds, (None, out)), strict=True)
    for number, (entrants, winners) in enumerate(pairs):
        count = entrants[0].shape[1]
        segment = min(max(next_power_of_two(count), _LEAST_SEGMENT), full_segment)
        runs = segment // _RUN.value
        plan.launch_triton(
            top_k_kernel,
            (rows, ceil_div(count, segment)),
            *entrants,
            entrants[0].stride(0) // VECTOR,
            lengths,
            *winners,
            winners[1].stride(0),
            columns,
            k,
            number,
            full_segment,
            runs,
            num_warps=max(runs // 2, _LEAST_THREADS) // plan.info.wave_size,
        )
