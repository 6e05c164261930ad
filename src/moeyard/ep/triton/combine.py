"""Combine: put the experts' output where its home can read it, say so, wait for the peers, and sum.

It is the algorithm of native/combine.cuh.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moeyard.ep.triton import protocol, rows
from moeyard.ep.triton.protocol import COMBINE_EPOCH, UNCOMBINED, Link, base_of, own_ints, pointer
from moeyard.formats.triton_encode import encode_row

_TERMS_AT_ONCE = tl.constexpr(8)


class _Sums(NamedTuple):
    own_ids: tl.tensor
    own_weights: tl.tensor
    out: tl.tensor
    out_weights: tl.tensor
    tokens: tl.tensor
    returns_weights: tl.tensor


def combine(
    base: tl.int64,
    status: tl.int64,
    timeout_ns: tl.int64,
    patience_ns: tl.int64,
    rank: tl.int32,
    y: tl.int64,
    own_ids: tl.int64,
    own_weights: tl.int64,
    out: tl.int64,
    out_weights: tl.int64,
    y_stride: tl.int64,
    tokens: tl.int32,
    returns_weights: tl.int32,
    sends: tl.int32,
    receives: tl.int32,
    C: tl.constexpr,
) -> None:
    link = Link(base, status, timeout_ns, patience_ns, rank)
    state = protocol.state(link, C)
    epoch = tl.load(state + COMBINE_EPOCH) + sends
    if receives != 0:
        protocol.start(link, C)
    if sends != 0:
        if y != 0:
            _stage_rows(link, y, y_stride, C)
        if returns_weights != 0:
            _send_weights(link, C)
        is_sound = tl.load(own_ints(link, C.AT_COUNT)) >= 0
        is_last = protocol.finish_send(link, C.AT_READY_SIGNALS, epoch, returns_weights, 1, is_sound, C)
        tl.store(state + COMBINE_EPOCH, epoch, mask=is_last)
    if receives != 0:
        are_ready, outcome = protocol.wait_for_all(link, C.AT_READY_SIGNALS, epoch, returns_weights, True, C)
        sums = _Sums(own_ids, own_weights, out, out_weights, tokens, returns_weights)
        has_own, search = protocol.own_share(link, outcome, C)
        if has_own:
            _receive(link, sums, are_ready, tl.program_id(0), C)
        share, search = protocol.next_share(link, search, C)
        while share >= 0:
            _receive(link, sums, are_ready, share, C)
            share, search = protocol.next_share(link, search, C)


@triton.jit
def _receive(link: Link, sums: _Sums, are_ready: tl.tensor, share: tl.tensor, C: tl.constexpr) -> None:
    if are_ready:
        tl.store(protocol.state(link, C) + UNCOMBINED, 0)
        _sum_rows(link, sums.own_ids, sums.own_weights, sums.out, sums.tokens, share, C)
        if sums.returns_weights != 0:
            _sum_weights(link, sums.own_ids, sums.out_weights, sums.tokens, share, C)
    else:
        _poison(sums.out, sums.out_weights, sums.tokens, sums.returns_weights, share, C)


@triton.jit
def _stage_rows(link: Link, y: tl.tensor, y_stride: tl.tensor, C: tl.constexpr) -> None:
    pieces: tl.constexpr = (C.HIDDEN * C.OUT_BYTES + C.PIECE_BYTES - 1) // C.PIECE_BYTES
    used = tl.load(own_ints(link, C.AT_OFFSETS + 4 * C.LOCAL_EXPERTS if C.EXPANDS else C.AT_COUNT))
    begin, end = protocol.share_of(
        tl.cdiv(tl.maximum(used, 0), C.TILE).to(tl.int64) * pieces, tl.program_id(0)
    )
    first_tile, end_tile = rows.tiles_within(begin, end, pieces)
    for tile in range(first_tile, end_tile):
        row = tile * C.TILE + tl.arange(0, C.TILE)
        row = tl.where(row < used, row, -1)
        if C.EXPANDS and not C.SORTED:
            row = tl.load(own_ints(link, C.AT_USED_ROWS) + row, mask=row >= 0, other=-1)
        if C.SCATTERS:
            home = tl.load(own_ints(link, C.AT_HOMES) + row, mask=row >= 0, other=0)
            inbox = base_of(link, home // (C.MAX_TOKENS * C.TERMS), C) + C.AT_RETURNED
            term = tl.where(row >= 0, home % (C.MAX_TOKENS * C.TERMS), -1)
            target = rows.addresses(inbox, term, C.HIDDEN * C.WIRE_BYTES)
        else:
            target = rows.addresses(link.base + C.AT_RETURNED, row, C.HIDDEN * C.WIRE_BYTES)
        source = rows.addresses(y, row, y_stride)
        first_piece, end_piece = rows.pieces_within(begin, end, tile, pieces)
        if C.WIRE_BYTES == C.OUT_BYTES:
            rows.copy_pieces(source, (target,), C.HIDDEN * C.WIRE_BYTES, first_piece, end_piece, C)
        else:
            for piece in range(first_piece, end_piece):
                columns = piece * (C.PIECE_BYTES // C.OUT_BYTES) + tl.arange(0, C.PIECE_BYTES // C.OUT_BYTES)
                values = rows.load_tile(source, columns, C.HIDDEN, C.OUT_DTYPE).to(tl.float32)
                rows.store_tiles((target,), columns, C.HIDDEN, _to_fp8(values))


@triton.jit
def _to_fp8(values: tl.tensor) -> tl.tensor:
    """E4M3 bytes. It saturates, and keeps NaN."""
    codes = encode_row(tl.minimum(tl.maximum(values, -448.0), 448.0), tl.full([1, 1], 1.0, tl.float32))
    return tl.where(values == values, codes, 0x7F).to(tl.uint8)


@triton.jit
def _widen(values: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.WIRE_BYTES == 1:
        # Moved into an fp16, an E4M3 byte spells its value over 256, subnormals included.
        size, sign = values.to(tl.int32) & 0x7F, values.to(tl.int32) & 0x80
        half = tl.where(size == 0x7F, 0x7FFF, (sign << 8) | (size << 7)).to(tl.int16)
        wide = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def _term_address(
    link: Link, own_ids: tl.tensor, term: tl.tensor, index: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Where the row of a token's `index`-th term lies, or 0 if it has no such term."""
    row = tl.load(own_ints(link, C.AT_TERM_ROWS) + term)
    if C.EXPANDS:
        expert = tl.load(pointer(own_ids, tl.int32) + term)
        row = tl.where(expert >= 0, row, -1)
        theirs = base_of(link, expert // C.LOCAL_EXPERTS, C)
    else:
        theirs = base_of(link, index, C)
    if C.SCATTERS:
        theirs, row = link.base, tl.where(row >= 0, term, -1)
    return rows.addresses(theirs + C.AT_RETURNED, row, C.HIDDEN * C.WIRE_BYTES)


@triton.jit
def _sum_rows(
    link: Link,
    own_ids: tl.tensor,
    own_weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    C: tl.constexpr,
) -> None:
    spans: tl.constexpr = (C.HIDDEN + C.SUMMED - 1) // C.SUMMED
    begin, end = protocol.share_of(tokens.to(tl.int64) * spans, share)
    for item in range(begin, end):
        token = tl.cast(item // spans, tl.int32)
        columns = tl.cast(item % spans, tl.int32) * C.SUMMED + tl.arange(0, C.SUMMED)
        total = tl.zeros([C.SUMMED], tl.float32)
        for first in tl.static_range(0, C.TERMS, _TERMS_AT_ONCE):
            # All the addresses, then all the loads, so that they are on their way together.
            places: tl.tuple = ()
            held: tl.tuple = ()
            for index in tl.static_range(first, min(first + _TERMS_AT_ONCE, C.TERMS)):
                places += (_term_address(link, own_ids, token * C.TERMS + index, index, C),)
            for j in tl.static_range(len(places)):
                row = protocol.aligned_pointer(places[j], C.WIRE_DTYPE)
                held += (tl.load(row + columns, mask=(places[j] != 0) & (columns < C.HIDDEN), other=0),)
            for j in tl.static_range(len(places)):
                values = _widen(held[j], C)
                if C.EXPANDS:
                    values *= tl.load(pointer(own_weights, tl.float32) + token * C.TERMS + first + j)
                total += values
        target = protocol.aligned_pointer(out + token.to(tl.int64) * (C.HIDDEN * C.OUT_BYTES), C.OUT_DTYPE)
        tl.store(target + columns, total.to(C.OUT_DTYPE), mask=columns < C.HIDDEN)


@triton.jit
def _send_weights(link: Link, C: tl.constexpr) -> None:
    """Weights are written home even by a gather: the next dispatch may overwrite them before a peer reads."""
    entries = tl.load(own_ints(link, C.AT_COUNT)) * C.TOP_K
    for first in range(tl.program_id(0) * C.POLLERS, entries, tl.num_programs(0) * C.POLLERS):
        entry = first + tl.arange(0, C.POLLERS)
        origin = tl.load(own_ints(link, C.AT_ORIGINS) + entry // C.TOP_K, mask=entry < entries, other=0)
        weights = tl.load(own_ints(link, C.AT_WEIGHTS) + entry, mask=entry < entries)
        returned = pointer(base_of(link, origin // C.MAX_TOKENS, C) + C.AT_RETURNED_WEIGHTS, tl.int32)
        place = (origin % C.MAX_TOKENS * C.WORLD + link.rank) * C.TOP_K + entry % C.TOP_K
        tl.store(returned + place, weights, mask=entry < entries)


@triton.jit
def _sum_weights(
    link: Link, own_ids: tl.tensor, out: tl.tensor, tokens: tl.tensor, share: tl.tensor, C: tl.constexpr
) -> None:
    returned = pointer(link.base + C.AT_RETURNED_WEIGHTS, tl.float32)
    for first in range(share * C.COUNTED, tokens, tl.num_programs(0) * C.COUNTED):
        token, k = first + tl.arange(0, C.COUNTED)[:, None], tl.arange(0, C.CHOICES)[None, :]
        exists = (token < tokens) & (k < C.TOP_K)
        experts = tl.load(pointer(own_ids, tl.int32) + token * C.TOP_K + k, mask=exists, other=-1)
        total = tl.zeros(experts.shape, tl.float32)
        for peer in range(C.WORLD):
            went = tl.max(((experts >= 0) & (experts // C.LOCAL_EXPERTS == peer)).to(tl.int32), axis=1)
            place = (token * C.WORLD + peer) * C.TOP_K + k
            total += tl.load(returned + place, mask=exists & (went != 0)[:, None], other=0.0)
        tl.store(pointer(out, tl.float32) + token * C.TOP_K + k, total, mask=exists)


@triton.jit
def _poison(
    out: tl.tensor,
    out_weights: tl.tensor,
    tokens: tl.tensor,
    returns_weights: tl.tensor,
    share: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Covers the same share as the sum would, since another program may have seen no failure."""
    spans: tl.constexpr = (C.HIDDEN + C.SUMMED - 1) // C.SUMMED
    begin, end = protocol.share_of(tokens.to(tl.int64) * spans, share)
    first = begin // spans * C.HIDDEN + begin % spans * C.SUMMED
    last = end // spans * C.HIDDEN + end % spans * C.SUMMED
    protocol.fill_ones(out, first * C.OUT_BYTES // 4, last * C.OUT_BYTES // 4, 0, 1, C)
    protocol.fill_ones(out_weights, 0, tokens * C.TOP_K * returns_weights, 0, 1, C)
