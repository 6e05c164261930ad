"""How ranks signal and wait: the protocol of native/protocol.cuh, on the same arena.

Addresses travel as int64, so that one compiled kernel serves every call. `C` holds the constants.
"""

import time
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import cuda, hip
from triton.language.target_info import is_hip

from moeyard.ep.arena import STATE_WORDS
from moeyard.ep.triton import handover

DISPATCH_EPOCH, COMBINE_EPOCH, UNCOMBINED, _FINISHED_SHARES, _CENSUS = map(
    tl.constexpr, range(len(STATE_WORDS))
)
_PAYLOAD_BITS = tl.constexpr(24)
_PAYLOAD_MASK = tl.constexpr((1 << 24) - 1)
_DISAGREEMENT = tl.constexpr(1 << 32)
_MISSING, _IN_THE_WAY, _GIVE_UP = map(tl.constexpr, (1, 2, 4))  # the bits of a verdict
_KEEPS_SHARE, _STAYS, _LEAVES = map(tl.constexpr, range(3))  # the last two have handed theirs over


class Link(NamedTuple):
    base: tl.tensor  # of this rank's section of the arena
    status: tl.tensor
    timeout_ns: tl.tensor
    patience_ns: tl.tensor
    rank: tl.tensor


if triton.knobs.runtime.interpret:

    def _now_ns() -> tl.tensor:
        return tl.full([], time.monotonic_ns(), tl.int64)

else:

    @triton.jit
    def _now_ns() -> tl.tensor:
        return 10 * hip.memrealtime() if is_hip() else cuda.globaltimer()  # AMD's clock ticks at 100 MHz


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.cast(address, tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def aligned_pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.cast(address, tl.int64).to(tl.pointer_type(dtype)), 16)


@triton.jit
def own_ints(link: Link, region: tl.constexpr) -> tl.tensor:
    return pointer(link.base + region, tl.int32)


@triton.jit
def state(link: Link, C: tl.constexpr) -> tl.tensor:
    return pointer(link.base + C.AT_STATE, tl.int64)


@triton.jit
def base_of(link: Link, rank: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Ranks out of range, as masked lanes have, give some valid base."""
    rank = tl.minimum(tl.maximum(rank, 0), C.WORLD - 1)
    return tl.load(pointer(link.base + C.AT_PEERS, tl.int64) + rank)


@triton.jit
def share_of(items: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A contiguous part of the work, of which there is one for each program."""
    items = tl.cast(items, tl.int64)
    each = tl.cdiv(items, tl.num_programs(0))
    begin = tl.minimum(each * share, items)
    return begin, tl.minimum(begin + each, items)


@triton.jit
def signal_word(epoch: tl.tensor, payload: tl.tensor) -> tl.tensor:
    return (epoch << _PAYLOAD_BITS) | payload


@triton.jit
def start(link: Link, C: tl.constexpr) -> None:
    """Opens a launch in which each program then waits once with `may_leave`, and does all its shares."""
    handover.start(state(link, C) + _CENSUS)


@triton.jit
def wait(
    link: Link,
    signals: tl.tensor,
    peer: tl.tensor,
    awaited: tl.tensor,
    epoch: tl.tensor,
    may_leave: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the payloads of the `awaited` signals, false if any rank has given up, and an outcome.

    The outcome is for `own_share`. The tensors have an element for every thread, so that the warps see
    one verdict rather than one each.
    """
    began, census = _now_ns(), state(link, C) + _CENSUS
    is_watcher = tl.arange(0, C.POLLERS) == 0
    watched = pointer(link.base + C.AT_FAILURE, tl.int64) + tl.zeros([C.POLLERS], tl.int32)
    words = tl.zeros([C.POLLERS], tl.int64)
    failures = tl.zeros([C.POLLERS], tl.int64)
    verdict, outcome = tl.full([], _MISSING, tl.int32), tl.full([], _KEEPS_SHARE, tl.int32)
    while verdict == _MISSING:
        waited = _now_ns() - began
        failures = tl.load(watched, mask=is_watcher, other=0, volatile=True)
        words = tl.atomic_add(signals, 0, mask=awaited, sem="acquire", scope="sys")
        is_missing = awaited & (words - (epoch << _PAYLOAD_BITS) < 0)
        gives_up = (failures != 0) | (is_missing & (waited > link.timeout_ns))
        bits = tl.where(is_missing, _MISSING, 0) | tl.where(gives_up, _GIVE_UP, 0)
        if may_leave:
            asks = is_watcher & (outcome == _KEEPS_SHARE)
            bits |= tl.where(
                handover.is_in_the_way(census, asks, waited, link.patience_ns, C), _IN_THE_WAY, 0
            )
        verdict = tl.reduce_or(bits, axis=0)
        if verdict == _MISSING + _IN_THE_WAY:
            stays = handover.hand_over(census, own_ints(link, C.AT_HANDED_OVER), C)
            verdict, outcome = tl.where(stays, _MISSING, 0), tl.where(stays, _STAYS, _LEAVES)
    if verdict >= _GIVE_UP:
        known = tl.max(failures)
        is_absent = awaited & (words - (epoch << _PAYLOAD_BITS) < 0)
        _give_up(link, tl.where(known != 0, known, _mask_of(peer, is_absent)), C)
    payloads = tl.where(awaited, words & _PAYLOAD_MASK, 0)
    return payloads.to(tl.int32), verdict < _GIVE_UP, outcome


@triton.jit
def wait_for_all(
    link: Link,
    region: tl.constexpr,
    epoch: tl.tensor,
    kind: tl.tensor,
    may_leave: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Waits for one signal from every rank, which must all have made the same `kind` of call."""
    peer = tl.arange(0, C.POLLERS)
    signals = pointer(link.base + region, tl.int64) + peer
    kinds, is_sound, outcome = wait(link, signals, peer, peer < C.WORLD, epoch, may_leave, C)
    differs = (peer < C.WORLD) & (kinds != kind)
    disagrees = (tl.max(differs.to(tl.int32)) != 0) & (outcome != _LEAVES)
    if is_sound & disagrees:
        _give_up(link, _mask_of(peer, differs) | _DISAGREEMENT, C)
    return is_sound & ~disagrees, outcome


@triton.jit
def own_share(link: Link, outcome: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Whether this program still has its own share after its wait, and a `search` for `next_share`.

    Do that share outside the loop over the others'. Inside it, the same code is up to 16% slower.
    """
    search = tl.where(outcome == _STAYS, 0, tl.num_programs(0))
    if outcome == _KEEPS_SHARE:
        search = handover.keep_share(state(link, C) + _CENSUS, C)
    return outcome == _KEEPS_SHARE, search


@triton.jit
def next_share(link: Link, search: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A share that was handed over, or -1; and where the search goes on."""
    return handover.adopt(own_ints(link, C.AT_HANDED_OVER), search)


@triton.jit
def finish_send(
    link: Link,
    region: tl.constexpr,
    epoch: tl.tensor,
    kind: tl.tensor,
    shares: tl.tensor,
    is_sound: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Ends a program's `shares` of a send. Whichever ends the last signals every rank, and returns true."""
    peer = tl.arange(0, C.RANKS)
    theirs = pointer(base_of(link, peer, C) + region, tl.int64) + link.rank  # loaded while the stores land
    tl.debug_barrier()  # the program's stores come before its release
    counter = state(link, C) + _FINISHED_SHARES
    tally = (tl.where(is_sound, 0, 1).to(tl.int64) << 32) + shares  # failures, above shares that ended
    if tl.num_programs(0) > 1:
        tally += tl.atomic_add(counter, tally, sem="acq_rel", scope="sys")
    is_last = tally.to(tl.int32) == tl.num_programs(0)
    if is_last:
        tells = (peer < C.WORLD) & (tally >> 32 == 0)
        tl.atomic_xchg(theirs, signal_word(epoch, kind), mask=tells, sem="release", scope="sys")
        if C.RESETS_COUNTERS:
            tl.store(counter, 0)
    return is_last


@triton.jit
def fill_ones(
    address: tl.tensor, begin: tl.tensor, end: tl.tensor, part: tl.tensor, parts: tl.tensor, C: tl.constexpr
) -> None:
    """Sets every bit of words `begin` to `end`: -1 as an integer, and NaN in every float format with one."""
    for first in range(tl.cast(begin, tl.int64) + part * C.FILL, end, parts * C.FILL):
        index = first + tl.arange(0, C.FILL).to(tl.int64)
        tl.store(pointer(address, tl.int32) + index, -1, mask=index < end)


@triton.jit
def _mask_of(peer: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    rank = tl.arange(0, 32)
    is_chosen = tl.max(((peer[:, None] == rank[None, :]) & chosen[:, None]).to(tl.int32), axis=0)
    return tl.sum(is_chosen.to(tl.int64) << rank)


@triton.jit
def _give_up(link: Link, failure: tl.tensor, C: tl.constexpr) -> None:
    """Telling the peers keeps them from waiting in turn, and from blaming this rank."""
    peer = tl.arange(0, C.RANKS)
    theirs = pointer(base_of(link, peer, C) + C.AT_FAILURE, tl.int64)
    tl.atomic_xchg(theirs, failure, mask=peer < C.WORLD, sem="relaxed", scope="sys")
    tl.store(pointer(link.status, tl.int64), failure)
