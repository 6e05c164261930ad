"""Dispatch: count, exchange the counts, and write each row straight to its final place on its ranks.

It is the algorithm of native/dispatch.cuh, over tiles of a few tokens.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moeyard.ep.triton import protocol, rows
from moeyard.ep.triton.protocol import DISPATCH_EPOCH, UNCOMBINED, Link, base_of, own_ints, pointer


class _Routing(NamedTuple):
    ids: tl.tensor
    are_int64: tl.tensor
    placement: tl.tensor  # its table, or 0 if the ids are slots already
    rank: tl.tensor
    weights: tl.tensor
    own_ids: tl.tensor  # this and the next are kept for combine
    own_weights: tl.tensor


class _Batch(NamedTuple):
    x: tl.tensor
    x_scales: tl.tensor
    x_stride: tl.tensor
    x_scales_stride: tl.tensor
    tokens: tl.tensor
    data_bytes: tl.tensor
    scale_bytes: tl.tensor
    quantizes: tl.tensor


class _Tile(NamedTuple):
    """The routing of a few tokens."""

    token: tl.tensor  # -1 past the batch's end
    experts: tl.tensor
    is_bad: tl.tensor
    weights: tl.tensor


def dispatch(
    base: tl.int64,
    status: tl.int64,
    timeout_ns: tl.int64,
    patience_ns: tl.int64,
    rank: tl.int32,
    x: tl.int64,
    x_scales: tl.int64,
    ids: tl.int64,
    weights: tl.int64,
    placement: tl.int64,
    own_ids: tl.int64,
    own_weights: tl.int64,
    x_stride: tl.int64,
    x_scales_stride: tl.int64,
    tokens: tl.int32,
    data_bytes: tl.int32,
    scale_bytes: tl.int32,
    kind: tl.int32,
    ids_are_int64: tl.int32,
    quantizes: tl.int32,
    sends: tl.int32,
    receives: tl.int32,
    C: tl.constexpr,
) -> None:
    link = Link(base, status, timeout_ns, patience_ns, rank)
    routing = _Routing(ids, ids_are_int64, placement, rank, weights, own_ids, own_weights)
    state = protocol.state(link, C)
    protocol.start(link, C)
    epoch, is_uncombined = tl.load(state + DISPATCH_EPOCH) + sends, tl.load(state + UNCOMBINED) != 0
    peers = base_of(link, tl.arange(0, C.RANKS), C)
    batch = _Batch(x, x_scales, x_stride, x_scales_stride, tokens, data_bytes, scale_bytes, quantizes)

    # Count. Program 0 has no tokens before its share, so it counts them all, for the peers.
    is_first = tl.program_id(0) == 0
    counts = _count_tokens(routing, tl.where(is_first, tokens, _tokens_before(batch, tl.program_id(0), C)), C)
    if is_first & (sends != 0):
        _tell_counts(link, peers, epoch, counts, C)
    own_tile = _first_tile_of(routing, batch, tl.program_id(0), C)  # read while the counts travel

    # Counts are awaited before rows, so a rank that is only held up by a dead one is never blamed.
    # A combine proves that every peer is done with its last rows. Without one, their new counts do.
    needs_all = (receives != 0) | is_uncombined
    sent, is_sound, outcome = _wait_for_counts(link, epoch, tl.where(needs_all, C.WORLD, rank), C)
    lower = tl.sum(tl.where(tl.arange(0, sent.shape[0])[:, None] < rank, sent, 0), axis=0)
    received, pads = tl.sum(rows.column(sent, rank)), (receives != 0) & is_sound

    # Send this program's share, and then any that others have handed over.
    has_own, search = protocol.own_share(link, outcome, C)
    if has_own & is_sound:
        _send(link, routing, batch, tl.program_id(0), own_tile, lower + tl.where(is_first, 0, counts), C)
    shares, is_receiver = has_own.to(tl.int32), has_own & is_first
    share, search = protocol.next_share(link, search, C)
    while share >= 0:
        if is_sound:
            cursors = lower + _count_tokens(routing, _tokens_before(batch, share, C), C)
            _send(link, routing, batch, share, _first_tile_of(routing, batch, share, C), cursors, C)
        if pads:
            _pad(link, received, share, tl.num_programs(0), C)
        shares, is_receiver = shares + 1, is_receiver | (share == 0)
        share, search = protocol.next_share(link, search, C)
    if (sends != 0) & (shares > 0):
        is_receiver = protocol.finish_send(link, C.AT_ARRIVAL_SIGNALS, epoch, kind, shares, is_sound, C)
        tl.store(state + DISPATCH_EPOCH, epoch, mask=is_receiver)
        tl.store(state + UNCOMBINED, 1, mask=is_receiver)

    # Receive. The own share's padding has waited until now, so as not to hold up the signal.
    if pads & has_own:
        _pad(link, received, tl.program_id(0), tl.num_programs(0), C)
    if (receives != 0) & is_receiver:
        _receive(link, epoch, kind, received, is_sound, C)


@triton.jit
def _items_of(batch: _Batch, share: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a share begins and ends, counted in pieces of tiles; and the pieces of one tile."""
    pieces = tl.cdiv(tl.where(batch.quantizes != 0, C.HIDDEN * C.X_BYTES, batch.data_bytes), C.PIECE_BYTES)
    begin, end = protocol.share_of(tl.cdiv(batch.tokens, C.TILE).to(tl.int64) * pieces, share)
    return begin, end, pieces


@triton.jit
def _tokens_before(batch: _Batch, share: tl.tensor, C: tl.constexpr) -> tl.tensor:
    begin, _, pieces = _items_of(batch, share, C)
    return tl.minimum((begin // pieces).to(tl.int32) * C.TILE, batch.tokens)


@triton.jit
def _first_tile_of(routing: _Routing, batch: _Batch, share: tl.tensor, C: tl.constexpr) -> _Tile:
    return _read_tile(routing, batch, _tokens_before(batch, share, C), C)


@triton.jit
def _read_tile(routing: _Routing, batch: _Batch, first: tl.tensor, C: tl.constexpr) -> _Tile:
    token = first + tl.arange(0, C.TILE)
    token = tl.where(token < batch.tokens, token, -1)
    entry, exists = _entries_of(token, C)
    weights = tl.load(pointer(routing.weights, tl.float32) + entry, mask=exists, other=0.0)
    experts, is_bad = _read_ids(routing, token, C)
    return _Tile(token, experts, is_bad, weights)


@triton.jit
def _send(
    link: Link,
    routing: _Routing,
    batch: _Batch,
    share: tl.tensor,
    first: _Tile,
    cursors: tl.tensor,
    C: tl.constexpr,
) -> None:
    """`cursors` has, for each rank, the place of the share's first row there."""
    begin, end, pieces = _items_of(batch, share, C)
    first_tile, end_tile = rows.tiles_within(begin, end, pieces)
    token, experts, is_bad, weights = first
    for tile in range(first_tile, end_tile):
        theirs = base_of(link, tl.arange(0, C.RANKS), C)[None, :]
        goes = _destinations(experts, C)
        places = tl.where(goes != 0, cursors[None, :] + tl.cumsum(goes, axis=0) - 1, -1)
        cursors += tl.sum(goes, axis=0)

        # The rows go last, since copying them takes nearly all registers.
        first_piece, end_piece = rows.pieces_within(begin, end, tile, pieces)
        if first_piece == 0:  # of the programs that split a tile, one sends its routing
            tl.store(pointer(link.status, tl.int64) + 1 + tl.zeros(is_bad.shape, tl.int32), 1, mask=is_bad)
            _send_routing(link, theirs, routing, token, experts, weights, places, C)
        targets = rows.columns_of(rows.addresses(theirs + C.AT_DATA, places, batch.data_bytes), C.WORLD)
        scale_targets = rows.addresses(theirs + C.AT_SCALES, places, batch.scale_bytes)
        source = rows.addresses(batch.x, token, batch.x_stride)
        if batch.quantizes == 0:
            scales = rows.addresses(batch.x_scales, token, batch.x_scales_stride)
            rows.copy_scales(scales, scale_targets, tl.where(first_piece == 0, batch.scale_bytes, 0))
            rows.copy_pieces(source, targets, batch.data_bytes, first_piece, end_piece, C)
        elif C.WIRE_FORMAT != 0:
            rows.quantize_pieces(source, targets, scale_targets, first_piece, end_piece, C)
        # Under a branch, the old values would have to outlive the copy.
        following = tl.where(tile + 1 < end_tile, (tile + 1) * C.TILE, batch.tokens)
        token, experts, is_bad, weights = _read_tile(routing, batch, following, C)


@triton.jit
def _entries_of(token: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[tokens, choices]: where each choice lies in the routing, and whether it exists."""
    k = tl.arange(0, C.CHOICES)[None, :]
    return token[:, None] * C.TOP_K + k, (token >= 0)[:, None] & (k < C.TOP_K)


@triton.jit
def _read_ids(routing: _Routing, token: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The slots of each token, with -1 where skipped, and which of those ids were bad."""
    entry, exists = _entries_of(token, C)
    if routing.are_int64 != 0:
        given = tl.load(pointer(routing.ids, tl.int64) + entry, mask=exists, other=-1)
    else:
        given = tl.load(pointer(routing.ids, tl.int32) + entry, mask=exists, other=-1).to(tl.int64)
    is_valid = (given >= 0) & (given < tl.where(routing.placement != 0, C.EXPERTS, C.WORLD * C.LOCAL_EXPERTS))
    ids = tl.where(is_valid, given, -1).to(tl.int32)
    if routing.placement != 0:
        ids = _pick_slots(routing, token, ids, C)
    return ids, ~is_valid & (given != -1)


@triton.jit
def _pick_slots(routing: _Routing, token: tl.tensor, experts: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """As `slots_of` in placement.py does."""
    table, exists = pointer(routing.placement, tl.int32), experts >= 0
    first = tl.load(table + 2 * experts, mask=exists, other=0)
    copies = tl.load(table + 2 * experts + 1, mask=exists, other=0)
    phase = ((token + routing.rank).to(tl.int64) * C.GOLDEN_STEP) & 0xFFFFFFFF
    copy = ((phase[:, None] * copies) >> 32).to(tl.int32)
    return tl.load(table + 2 * C.EXPERTS + first + copy, mask=exists, other=-1)


@triton.jit
def _destinations(experts: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """[tokens, ranks]: 1 where the token goes to the rank."""
    bits = tl.where(experts >= 0, 1 << (tl.maximum(experts, 0) // C.LOCAL_EXPERTS), 0)
    return (tl.reduce_or(bits, axis=1)[:, None] >> tl.arange(0, C.RANKS)[None, :]) & 1


@triton.jit
def _count_signals(base: tl.tensor, epoch: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Counts are kept by the epoch's parity, since a peer may be one dispatch ahead."""
    return pointer(base + C.AT_COUNT_SIGNALS, tl.int64) + (epoch & 1) * (C.WORLD * C.WORLD)


@triton.jit
def _count_tokens(routing: _Routing, end: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For each rank, the number of tokens before `end` that go to it."""
    tallies = tl.zeros([C.COUNTED, C.RANKS], tl.int32)
    for first in range(0, end, C.COUNTED):
        token = first + tl.arange(0, C.COUNTED)
        experts, _ = _read_ids(routing, tl.where(token < end, token, -1), C)
        tallies += _destinations(experts, C)
    return tl.sum(tallies, axis=0)


@triton.jit
def _tell_counts(link: Link, peers: tl.tensor, epoch: tl.tensor, counts: tl.tensor, C: tl.constexpr) -> None:
    peer, rank = tl.arange(0, C.RANKS)[:, None], tl.arange(0, C.RANKS)[None, :]
    theirs = _count_signals(peers[:, None], epoch, C) + link.rank * C.WORLD + rank
    words = tl.broadcast_to(protocol.signal_word(epoch, counts)[None, :], C.RANKS, C.RANKS)
    tl.atomic_xchg(theirs, words, mask=(peer < C.WORLD) & (rank < C.WORLD), sem="relaxed", scope="sys")


@triton.jit
def _wait_for_counts(
    link: Link, epoch: tl.tensor, peers: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """[source, destination]: the tokens that each of the first `peers` ranks sends."""
    peer, rank = tl.arange(0, C.POLLERS) // C.RANKS, tl.arange(0, C.POLLERS) % C.RANKS
    signals = _count_signals(link.base, epoch, C) + peer * C.WORLD + rank
    awaited = (peer < peers) & (rank < C.WORLD)
    sent, is_sound, outcome = protocol.wait(link, signals, peer, awaited, epoch, True, C)
    return tl.reshape(sent, [C.POLLERS // C.RANKS, C.RANKS]), is_sound, outcome


@triton.jit
def _send_routing(
    link: Link,
    theirs: tl.tensor,
    routing: _Routing,
    token: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Merges repeated ids, keeps the routing for combine, and sends it with the tokens."""
    k = tl.arange(0, C.CHOICES)[None, :]
    merged, is_first = tl.zeros(experts.shape, tl.float32), experts >= 0
    for other in tl.static_range(C.TOP_K):
        is_same = experts == rows.column(experts, other)[:, None]
        merged += tl.where(is_same, rows.column(weights, other)[:, None], 0.0)
        is_first &= ~(is_same & (other < k))
    experts, merged = tl.where(is_first, experts, -1), tl.where(is_first, merged, 0.0)
    entry, exists = _entries_of(token, C)
    tl.store(pointer(routing.own_ids, tl.int32) + entry, experts, mask=exists)
    tl.store(pointer(routing.own_weights, tl.float32) + entry, merged, mask=exists)

    rank, choice = tl.arange(0, C.RANKS)[None, :], tl.arange(0, C.CHOICES)
    origin = link.rank * C.MAX_TOKENS + token[:, None]
    rows.store_unaligned(rows.addresses(theirs + C.AT_IDS, places, 4 * C.TOP_K), choice, C.TOP_K, experts)
    rows.store_unaligned(rows.addresses(theirs + C.AT_WEIGHTS, places, 4 * C.TOP_K), choice, C.TOP_K, merged)
    tl.store(pointer(theirs + C.AT_ORIGINS, tl.int32) + places, origin, mask=places >= 0)
    if not C.EXPANDS:
        terms = own_ints(link, C.AT_TERM_ROWS) + token[:, None] * C.WORLD + rank
        tl.store(terms, places, mask=(token >= 0)[:, None] & (rank < C.WORLD))
        if C.SCATTERS:
            tl.store(
                pointer(theirs + C.AT_HOMES, tl.int32) + places, origin * C.WORLD + rank, mask=places >= 0
            )


@triton.jit
def _pad(link: Link, count: tl.tensor, part: tl.tensor, parts: tl.tensor, C: tl.constexpr) -> None:
    """Marks the rows from `count` on as unused."""
    protocol.fill_ones(link.base + C.AT_IDS, count * C.TOP_K, C.CAPACITY * C.TOP_K, part, parts, C)
    if C.SCATTERS and not C.EXPANDS:
        protocol.fill_ones(link.base + C.AT_HOMES, count, C.CAPACITY, part, parts, C)


@triton.jit
def _receive(
    link: Link, epoch: tl.tensor, kind: tl.tensor, count: tl.tensor, is_sound: tl.tensor, C: tl.constexpr
) -> None:
    if is_sound:
        is_sound, _ = protocol.wait_for_all(link, C.AT_ARRIVAL_SIGNALS, epoch, kind, False, C)
    tl.store(own_ints(link, C.AT_COUNT), tl.where(is_sound, count, -1))
    if ~is_sound:
        _pad(link, 0, 0, 1, C)
        words: tl.constexpr = (C.AT_COUNTS - C.AT_WEIGHTS) // 4  # the weights, and the rows that follow
        protocol.fill_ones(link.base + C.AT_WEIGHTS, 0, words, 0, 1, C)
