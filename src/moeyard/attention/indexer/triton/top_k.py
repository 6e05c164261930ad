"""Top-k as a tournament. A program holds one segment of a row in registers, and keeps its k best.

The winners stay in the order of their positions, and are the row of the next round. So a tie goes to the
lower position in every round, and no program needs another's counts.
"""

import torch
import triton
import triton.language as tl

from moeyard.attention.indexer.arguments import VECTOR
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two, round_up
from moeyard.runtime.plan import Plan

_SEGMENT = 16384  # four times the largest k, so that each round shortens a row
_LEAST_SEGMENT = 4096
_ABSENT = tl.constexpr(-(1 << 31))
_HIGHEST = tl.constexpr((1 << 31) - 1)
_NAN = tl.constexpr(0x7F800001)  # the rank next above that of infinity
_STEP = tl.constexpr(_LEAST_SEGMENT)
_VECTOR = tl.constexpr(VECTOR)
_MOST_PULL = tl.constexpr(4096.0)
_GUESSES = tl.constexpr(16)  # enough for nearly every row of distinct scores


@triton.jit
def _load_ranks(
    scores: tl.tensor, finalists: tl.tensor, index: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Integers that order as the scores do, with -0 equal to 0 and NaN highest; and their positions."""
    is_read = index < (count + _VECTOR - 1) // _VECTOR * _VECTOR
    position = index
    if finalists is not None:
        position, is_read = tl.load(finalists + index, mask=is_read, other=0), index < count
    bits = tl.load(scores + position, mask=is_read, other=0.0).to(tl.int32, bitcast=True)
    sign = bits >> 31
    size = tl.minimum(bits & _HIGHEST, _NAN)
    rank = tl.where(size == _NAN, _NAN, (size ^ sign) - sign)
    return tl.where(index < count, rank, _ABSENT), position


@triton.jit
def _find_threshold(ranks: tl.tensor, count: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The winners are all ranks above the first result, and the second's number of those equal to it.

    It guesses by interpolation. If that fails it bisects between ranks that occur, which ends soon on ties.
    """
    # `reaching` ranks, more than k, are at least `low`; and `above` of them, fewer than k, exceed `high`.
    low, high = tl.min(tl.where(ranks == _ABSENT, _HIGHEST, ranks)), tl.max(ranks)
    reaching, above, tries = count, k * 0, k * 0
    pull_down, pull_up = tl.full([], 0.5, tl.float32), tl.full([], 0.5, tl.float32)
    while low < high:
        missing, spare = (k - above) * tl.maximum(pull_down, 1.0), (reaching - k) * tl.maximum(pull_up, 1.0)
        share = missing / (missing + spare)
        width = high.to(tl.int64) - low
        step = tl.where(tries < _GUESSES, (width.to(tl.float32) * share).to(tl.int64), width >> 1)
        middle = (high - tl.minimum(step, width - 1)).to(tl.int32)
        found = tl.sum((ranks >= middle).to(tl.int32))
        above, high = tl.where(found <= k, found, above), tl.where(found <= k, middle - 1, high)
        reaching, low = tl.where(found > k, found, reaching), tl.where(found > k, middle, low)
        # Guesses that keep missing on one side are pulled further each time (the Illinois rule).
        pull_down = tl.where(found < k, tl.minimum(2 * pull_down, _MOST_PULL), 0.5)
        pull_up = tl.where(found > k, tl.minimum(2 * pull_up, _MOST_PULL), 0.5)
        tries += 1
        if found == k:
            low = high
        elif tries >= _GUESSES:
            low = tl.min(tl.where(ranks >= low, ranks, _HIGHEST))
            high = tl.max(tl.where(ranks <= high, ranks, _ABSENT))
    return low, k - above


@triton.jit(
    do_not_specialize=["scores_vectors", "finalists_vectors", "out_stride", "columns", "k", "past_rounds"],
    do_not_specialize_on_alignment=["lengths", "out"],
)
def top_k_kernel(
    scores: tl.tensor,
    scores_vectors: tl.tensor,
    lengths: tl.tensor,
    finalists: tl.tensor,
    finalists_vectors: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    past_rounds: tl.tensor,
    full_segment: tl.constexpr,
    segment: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * segment
    count = columns
    if lengths is not None:
        count = tl.minimum(tl.maximum(tl.load(lengths + row), 0), columns).to(tl.int32)
    for _ in range(past_rounds):
        count = count // full_segment * k + tl.minimum(count % full_segment, k)
    if (first > 0) & (first >= count):
        return
    end = tl.minimum(count, first + segment)
    scores += row * scores_vectors * _VECTOR
    out += row * out_stride + tl.program_id(1) * k
    if finalists is not None:
        finalists += row * finalists_vectors * _VECTOR

    threshold, ties_left = tl.full([], _ABSENT, tl.int32), k * 0
    if end - first > k:
        all_ranks = _load_ranks(scores, finalists, first + tl.arange(0, segment), end)[0]
        threshold, ties_left = _find_threshold(all_ranks, end - first, k)

    # A step at a time, since a scan of the whole segment would not fit in registers.
    written = k * 0
    for start in range(first, end, _STEP):
        ranks, positions = _load_ranks(scores, finalists, start + tl.arange(0, _STEP), end)
        is_above, is_tied = ranks > threshold, ranks == threshold
        marks = is_above.to(tl.int32) + (is_tied.to(tl.int32) << 16)
        before, total = tl.cumsum(marks, 0) - marks, tl.sum(marks)
        place = written + (before & 0xFFFF) + tl.minimum(before >> 16, ties_left)
        tl.store(out + place, positions, mask=is_above | (is_tied & (before >> 16 < ties_left)))
        taken = tl.minimum(total >> 16, ties_left)
        written += (total & 0xFFFF) + taken
        ties_left -= taken
    for start in range(written, k, _STEP):
        rest = start + tl.arange(0, _STEP)
        tl.store(out + rest, -1, mask=rest < k)


def finalists_for(plan: Plan, rows: int, columns: int, k: int) -> list[torch.Tensor]:
    """Scratch memory for the winners of each round but the last."""
    rounds = []
    while columns > _SEGMENT:
        columns = ceil_div(columns, _SEGMENT) * k
        rounds.append(plan.empty((rows, round_up(columns, VECTOR)), torch.int32)[:, :columns])
    return rounds


def launch(
    plan: Plan,
    rounds: list[torch.Tensor],
    scores: torch.Tensor,
    lengths: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    for number, (finalists, winners) in enumerate(zip((None, *rounds), (*rounds, out), strict=True)):
        entrants = (scores if finalists is None else finalists).shape[1]
        segment = min(max(next_power_of_two(entrants), _LEAST_SEGMENT), _SEGMENT)
        plan.launch_triton(
            top_k_kernel,
            (len(scores), ceil_div(entrants, segment)),
            scores,
            scores.stride(0) // VECTOR,
            lengths,
            finalists,
            ceil_div(entrants, VECTOR),
            winners,
            winners.stride(0),
            scores.shape[1],
            out.shape[1],
            number,
            full_segment=_SEGMENT,
            segment=segment,
            num_warps=512 // plan.info.wave_size,
        )
