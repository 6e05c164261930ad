"""Finds the k-th best of the scores in a program's registers, by counting them against guesses.

Scores are compared as floats, which is quickest and makes -0 equal 0. NaN passes every guess. The range that
holds the k-th best is kept in ranks: integers in the same order, in which neighbouring floats differ by 1.
"""

import triton
import triton.language as tl

_INFINITY_RANK = tl.constexpr(0x7F800000)
_GUESSES = tl.constexpr(20)  # enough for nearly every row. Bisection then ends within 32 more


@triton.jit
def _rank_of(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, _INFINITY_RANK)
    return tl.where(bits < 0, -size, size)


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -(1 << 31), rank).to(tl.float32, bitcast=True)


@triton.jit
def _log2(count: tl.tensor) -> tl.tensor:
    """Roughly, in a third of the instructions that `tl.log2` takes."""
    bits = (count + 0.25).to(tl.int32, bitcast=True)
    fraction = (bits & 0x7FFFFF) * 2.0**-23
    return (bits >> 23) - 127 + fraction * (1.346 - 0.346 * fraction)


@triton.jit
def _count_from(vectors: tl.tuple, least: tl.tensor) -> tl.tensor:
    counts = tl.where(vectors[0] < least, 0.0, 1.0)
    for number in tl.static_range(1, len(vectors)):
        counts += tl.where(vectors[number] < least, 0.0, 1.0)
    return tl.sum(tl.sum(counts, 1).to(tl.int32))


@triton.jit
def _last_up_to(vectors: tl.tuple, bound: tl.tensor, sign: tl.constexpr) -> tl.tensor:
    """The highest rank that occurs up to `bound`, or with a sign of -1 the lowest from it on."""
    limit, last = _score_of(sign * bound), tl.full(vectors[0].shape, -float("inf"), tl.float32)
    for number in tl.static_range(len(vectors)):
        signed = vectors[number] * sign
        last = tl.maximum(last, tl.where(signed <= limit, signed, -float("inf")))
    return sign * tl.max(_rank_of(tl.max(last, 1)))


@triton.jit
def find_threshold(vectors: tl.tuple, count: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A value that k scores reach, and that no more than k exceed, unless they are all NaN."""
    best = vectors[0]
    for number in tl.static_range(1, len(vectors)):
        best = tl.maximum(best, vectors[number])
    run_ranks = _rank_of(tl.max(tl.maximum(best, -float("inf")), 1))
    low, high = tl.full([], -_INFINITY_RANK, tl.int32), tl.max(run_ranks)
    guess = tl.min(tl.where(run_ranks == low, high, run_ranks))  # which some score of each run reaches

    # `reaching` scores, more than k, are at least `low`; and `above` of them, fewer than k, exceed `high`.
    reaching, above, tries, stalls = count, k * 0, k * 0, k * 0
    # How far the logarithm of each count lies from that of k. In it a tail of scores is nearly straight.
    spare, missing, was_low = _log2(count) - _log2(k), _log2(k) + 1, k < 0
    while low < high:
        middle = tl.minimum(tl.maximum(guess, low + 1), high)
        found = _count_from(vectors, _score_of(middle))
        is_low = found >= k
        stalls = tl.where((found == reaching) | (found == above), stalls + 1, 0)
        reaching, low = tl.where(is_low, found, reaching), tl.where(is_low, middle, low)
        above, high = tl.where(is_low, above, found), tl.where(found > k, high, middle - 1)
        if stalls > 1:  # in a gap between scores, such as lies around ties
            if is_low:
                low = _last_up_to(vectors, low, -1)
            else:
                high = _last_up_to(vectors, high, 1)

        # An end that stays put pulls harder each time (the Illinois rule).
        miss, pull = tl.abs(_log2(found) - _log2(k)), tl.where(is_low == was_low, 0.5, 1.0)
        spare, missing = tl.where(is_low, miss, spare * pull), tl.where(is_low, missing * pull, miss)
        width = _score_of(high) - _score_of(low)
        guess = _rank_of(_score_of(low) + width * (spare / (spare + missing)))
        tries, was_low = tries + 1, is_low
        guess = tl.where((width < float("inf")) & (tries < _GUESSES), guess, (low >> 1) + (high >> 1) + 1)
    return _score_of(low)
