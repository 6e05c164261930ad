"""Reads the rows that a token's list names. Masked ones read as zeros, and their memory is not touched."""

import triton
import triton.language as tl

from moeyard.attention.cache.layouts import PLANAR_GROUP, PLANAR_WIDTHS, SCALE_GROUP
from moeyard.attention.decode.triton.attend import _load_rows, widened

_FP8_COLUMNS, _PLANAR_GROUP, _SCALE_GROUP = map(tl.constexpr, (PLANAR_WIDTHS[0], PLANAR_GROUP, SCALE_GROUP))


@triton.jit
def list_length(lengths: tl.tensor, token: tl.tensor, width: tl.tensor) -> tl.tensor:
    length = width
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + token), 0), width).to(tl.int32)
    return length


@triton.jit
def _scaled(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """In fp32. `scales` has a column for each group."""
    groups = tl.reshape(
        widened(values).to(tl.float32),
        [values.shape[0], scales.shape[1], values.shape[1] // scales.shape[1]],
    )
    return tl.reshape(groups * scales[:, :, None], values.shape)


@triton.jit
def gather_keys(
    cache: tl.tuple,
    strides: tl.tuple,
    own_list: tl.tuple,
    table: tl.tensor,
    positions: tl.tensor,
    end: tl.tensor,
    widths: tl.tuple,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The latent and RoPE values of these positions in the list, and which of them name a key."""
    first_entry, index_end, table_start, pages = own_list
    page_size: tl.constexpr = strides[4]
    entries = tl.load(first_entry + positions, mask=positions < end, other=-1)
    present = (entries >= 0) & (entries < index_end)
    entries = tl.where(present, entries, 0).to(tl.int32)
    page, row = (entries // page_size).to(tl.int64), (entries % page_size).to(tl.int64)
    if table is not None:
        page = tl.load(table + table_start + page, mask=present, other=-1).to(tl.int64)
        present = (page >= 0) & (page < pages)

    offset, rope_rows = page * strides[0] + row * strides[1], cache[1] + page * strides[2] + row * strides[3]
    block: tl.constexpr = widths.latent_block
    rope = _load_rows(rope_rows, present, widths.rope, widths.rope_block)
    if cache[2] is None:
        latent = _load_rows(cache[0] + offset, present, widths.latent, block)
    elif cache[2].dtype.element_ty == tl.float32:
        scales = _load_rows(cache[2] + offset // 4, present, block // _SCALE_GROUP, block // _SCALE_GROUP)
        latent = _scaled(_load_rows(cache[0] + offset, present, widths.latent, block), scales)
    else:
        # Planar rows' scales are powers of two, so their values are exact in bf16.
        groups: tl.constexpr = block // _PLANAR_GROUP
        codes = _load_rows(cache[2] + page * strides[0] + row * groups, present, groups, groups).to(tl.int32)
        bits = codes << 23 | tl.where((codes == 0) | (codes == 255), 1 << 22, 0)
        narrow = _load_rows(cache[0] + offset, present, _FP8_COLUMNS, block)
        narrow = _scaled(narrow, bits.to(tl.float32, bitcast=True)).to(tl.bfloat16)
        columns = tl.arange(0, block)[None, :] - _FP8_COLUMNS
        wide = tl.load(rope_rows[:, None] + columns, mask=present[:, None] & (columns >= 0), other=0.0)
        latent = tl.where(columns >= 0, wide, narrow)
    return latent, rope, present
