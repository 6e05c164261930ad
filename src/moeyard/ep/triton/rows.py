"""Moves a tile of rows to several places at once, as they are or quantized.

A tile is a vector of row addresses, in which 0 means no row. `targets` is a tuple of such vectors,
and `scale_targets` a matrix with one in each column.
"""

import triton
import triton.language as tl

from moeyard.ep.triton.protocol import aligned_pointer, pointer
from moeyard.formats.triton_encode import encode_groups, encode_mx, encode_row, magnitude_bits, row_scale
from moeyard.formats.triton_facts import block_size, has_fp32_scales, has_row_scale

_SCALES_AT_ONCE = tl.constexpr(64)


@triton.jit
def column(matrix: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, matrix.shape[1])[None, :] == index, matrix, 0), axis=1)


@triton.jit
def columns_of(matrix: tl.tensor, count: tl.constexpr) -> tl.tuple:
    columns: tl.tuple = ()
    for index in tl.static_range(count):
        columns += (column(matrix, index),)
    return columns


@triton.jit
def addresses(base: tl.tensor, rows: tl.tensor, row_bytes: tl.tensor) -> tl.tensor:
    """The tile of these `rows`, of which the negative ones are absent."""
    return tl.where(rows >= 0, base + rows.to(tl.int64) * row_bytes, 0)


@triton.jit
def load_tile(tile: tl.tensor, columns: tl.tensor, width: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    mask = (tile != 0)[:, None] & (columns < width)[None, :]
    return tl.load(aligned_pointer(tile, dtype)[:, None] + columns[None, :], mask=mask, other=0)


@triton.jit
def store_tiles(targets: tl.tuple, columns: tl.tensor, width: tl.tensor, values: tl.tensor) -> None:
    for i in tl.static_range(len(targets)):
        mask = (targets[i] != 0)[:, None] & (columns < width)[None, :]
        tl.store(aligned_pointer(targets[i], values.dtype)[:, None] + columns[None, :], values, mask=mask)


@triton.jit
def copy_pieces(
    source: tl.tensor,
    targets: tl.tuple,
    row_bytes: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> None:
    words = row_bytes // 16 * 4  # visibly whole vectors
    for piece in range(begin, end):
        columns = piece * (C.PIECE_BYTES // 4) + tl.arange(0, C.PIECE_BYTES // 4)
        store_tiles(targets, columns, words, load_tile(source, columns, words, tl.int32))


@triton.jit
def copy_scales(source: tl.tensor, scale_targets: tl.tensor, row_bytes: tl.tensor) -> None:
    for first in range(0, row_bytes, _SCALES_AT_ONCE):
        columns = first + tl.arange(0, _SCALES_AT_ONCE)
        mask = (source != 0)[:, None] & (columns < row_bytes)[None, :]
        scales = tl.load(pointer(source, tl.uint8)[:, None] + columns[None, :], mask=mask)
        store_unaligned(scale_targets, columns, row_bytes, scales)


@triton.jit
def quantize_pieces(
    source: tl.tensor,
    targets: tl.tuple,
    scale_targets: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> None:
    step: tl.constexpr = C.PIECE_BYTES // C.X_BYTES
    if has_row_scale(C.FORMAT):
        largest = tl.zeros([source.shape[0], step], tl.int32)
        for first in range(0, C.HIDDEN, step):
            whole = load_tile(source, first + tl.arange(0, step), C.HIDDEN, C.X_DTYPE)
            largest = tl.maximum(largest, magnitude_bits(whole.to(tl.float32)))
        scale = row_scale(tl.max(largest, axis=1))[:, None]
        store_unaligned(scale_targets, tl.arange(0, 1), tl.where(begin == 0, 1, 0), scale)
    for piece in range(begin, end):
        x = load_tile(source, piece * step + tl.arange(0, step), C.HIDDEN, C.X_DTYPE).to(tl.float32)
        if has_row_scale(C.FORMAT):
            data = encode_row(x, scale)
        else:
            if has_fp32_scales(C.FORMAT):
                data, scales = encode_groups(x, C.FORMAT)
            else:
                data, scales = encode_mx(x, C.SCALE_OFFSET, C.FORMAT)
            blocks = piece * scales.shape[1] + tl.arange(0, scales.shape[1])
            store_unaligned(scale_targets, blocks, (C.HIDDEN - 1) // block_size(C.FORMAT) + 1, scales)
        columns = piece * data.shape[1] + tl.arange(0, data.shape[1])
        store_tiles(targets, columns, C.HIDDEN * data.shape[1] // step, data)


@triton.jit
def pieces_within(
    begin: tl.tensor, end: tl.tensor, tile: tl.tensor, pieces: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of the items `begin` to `end`, which count pieces of tiles, the pieces of this `tile`."""
    first = tl.cast(tile, tl.int64) * pieces
    return tl.maximum(begin - first, 0).to(tl.int32), tl.minimum(end - first, pieces).to(tl.int32)


@triton.jit
def tiles_within(begin: tl.tensor, end: tl.tensor, pieces: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = (begin // pieces).to(tl.int32)
    return first, tl.where(begin < end, tl.cdiv(end, pieces).to(tl.int32), first)


@triton.jit
def store_unaligned(targets: tl.tensor, columns: tl.tensor, width: tl.tensor, values: tl.tensor) -> None:
    """Stores short rows of `values` at each address in their row of the matrix `targets`."""
    places = pointer(targets, values.dtype)[:, :, None] + columns[None, None, :]
    mask = (targets != 0)[:, :, None] & (columns < width)[None, None, :]
    tl.store(places, tl.broadcast_to(values[:, None, :], places.shape), mask=mask)
