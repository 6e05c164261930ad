"""Reads the rows that a token's list names. Masked ones read as zeros, and their memory is not touched.

The latent columns of a row, and those of the queries, come as a tuple of up to four equal parts.
"""

import triton
import triton.language as tl

from moeyard.attention.cache.layouts import PLANAR_GROUP, PLANAR_WIDTHS
from moeyard.attention.decode.triton.attend import _load_rows, load_queries, widened

_PLANAR_GROUP = tl.constexpr(PLANAR_GROUP)
_FP8_GROUPS = tl.constexpr(PLANAR_WIDTHS[0] // PLANAR_GROUP)


@triton.jit
def list_length(lengths: tl.tensor, token: tl.tensor, width: tl.tensor) -> tl.tensor:
    length = width
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + token), 0), width).to(tl.int32)
    return length


@triton.jit
def load_entries(own_list: tl.tuple, first: tl.tensor, end: tl.tensor, step: tl.constexpr) -> tl.tensor:
    positions = (first + tl.arange(0, step)).to(tl.uint32)
    return tl.load(own_list[0] + positions, mask=positions.to(tl.int32) < end, other=-1)


@triton.jit
def look_up(
    own_list: tl.tuple, table: tl.tensor, entries: tl.tensor, page_size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each entry's page, and its row there. The page of a masked entry lies outside the cache."""
    _, index_end, table_start, _ = own_list
    is_listed, entries = (entries >= 0) & (entries < index_end), entries.to(tl.uint32)
    page, row = (entries // page_size).to(tl.int32), (entries % page_size).to(tl.int32)
    if table is None:
        page = tl.where(is_listed, page, -1)
    else:
        page = tl.load(table + table_start + page, mask=is_listed, other=-1)
    return page, row


@triton.jit
def _load_parts(rows: tl.tensor, present: tl.tensor, widths: tl.tuple, parts: tl.constexpr) -> tl.tuple:
    block: tl.constexpr = widths.latent_block // parts
    loaded: tl.tuple = ()
    for first in tl.static_range(0, widths.latent_block, block):
        loaded += (widened(_load_rows(rows + first, present, min(widths.latent - first, block), block)),)
    return loaded


@triton.jit
def load_query_parts(
    latent_rows: tl.tensor,
    rope_rows: tl.tensor,
    live: tl.tensor,
    widths: tl.tuple,
    parts: tl.constexpr,
    product: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """As `load_queries`. The parts are loaded anew, since cut from the whole they would stay in registers."""
    _, rope, factor = load_queries(latent_rows, rope_rows, live, widths, product)
    latent = _load_parts(latent_rows, live, widths, parts)
    if latent[0].dtype == tl.bfloat16 and product == tl.float16:
        latent = [(each.to(tl.float32) * (1 / factor)[:, None]).to(product) for each in latent]
    return latent, rope, factor


@triton.jit
def _four_scales(first_scales: tl.tensor, present: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tl.reshape(_load_rows(first_scales, present, 4, 4), [present.shape[0], 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _four_codes(first_codes: tl.tensor, present: tl.tensor, are_words: tl.constexpr) -> tl.tensor:
    """The E8M0 scales of four groups, as a word. Triton copies nothing narrower ahead of its use."""
    if are_words:
        codes = tl.load(first_codes.to(tl.pointer_type(tl.uint32)), mask=present, other=0)
    else:
        halves = first_codes.to(tl.pointer_type(tl.uint16))
        low, high = tl.load(halves, mask=present, other=0), tl.load(halves + 1, mask=present, other=0)
        codes = low.to(tl.uint32) | high.to(tl.uint32) << 16
    return codes


@triton.jit
def _planar_group(
    rows: tl.tensor, rope_rows: tl.tensor, present: tl.tensor, codes: tl.tuple, group: tl.constexpr
) -> tl.tensor:
    """Scales are powers of two, so the values are exact in bf16."""
    if group < _FP8_GROUPS:
        code = (codes[group // 4] >> 8 * (group % 4) & 255).to(tl.int32)
        scale = (code << 23 | tl.where((code == 0) | (code == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
        narrow = widened(_load_rows(rows + group * _PLANAR_GROUP, present, _PLANAR_GROUP, _PLANAR_GROUP))
        values = (narrow.to(tl.float32) * scale[:, None]).to(tl.bfloat16)
    else:
        values = _load_rows(rope_rows, present, _PLANAR_GROUP, _PLANAR_GROUP)
    return values


@triton.jit
def _settled(values: tl.tensor) -> tl.tensor:
    """The same values. Without this sum of one term, Triton would widen them anew for each product."""
    return tl.sum(tl.reshape(values, [values.shape[0], values.shape[1], 1]), 2)


@triton.jit
def _joined_in_pairs(halves: tl.tuple) -> tl.tuple:
    parts: tl.tuple = ()
    for first in tl.static_range(0, len(halves), 2):
        both = tl.permute(tl.join(halves[first], halves[first + 1]), 0, 2, 1)
        parts += (_settled(tl.reshape(both, [both.shape[0], 2 * both.shape[2]])),)
    return parts


@triton.jit
def gather_keys(
    cache: tl.tuple,
    strides: tl.tuple,
    page: tl.tensor,
    row: tl.tensor,
    pages: tl.tensor,
    widths: tl.tuple,
    parts: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tensor, tl.tensor]:
    """The latent parts, any scales that they still need, the RoPE values, and a bit for each masked row."""
    present = (page >= 0) & (page < pages)
    page, row = page.to(tl.uint32).to(tl.int64), row.to(tl.int64)
    offset, rope_rows = page * strides[0] + row * strides[1], cache[1] + page * strides[2] + row * strides[3]
    rope, scales = widened(_load_rows(rope_rows, present, widths.rope, widths.rope_block)), ()
    if cache[0].dtype.element_ty.primitive_bitwidth == 16:
        latent = _load_parts(cache[0] + offset, present, widths, parts)
    elif cache[2] is None:
        latent = [_settled(each) for each in _load_parts(cache[0] + offset, present, widths, parts)]
    elif cache[2].dtype.element_ty == tl.float32:
        # The direct conversion is slower than this one by way of fp32.
        latent = [
            _settled(each.to(tl.float32).to(tl.bfloat16))
            for each in _load_parts(cache[0] + offset, present, widths, parts)
        ]
        scales = _four_scales(cache[2] + offset // 4, present)
        rope += 0.0  # a copy, whose shared memory the weights can take over
    else:
        own_codes = cache[2] + page * strides[0] + row * (_FP8_GROUPS + 1)
        halves: tl.tuple = ()
        codes = _four_codes(own_codes, present, strides[5]), _four_codes(own_codes + 4, present, strides[5])
        for group in tl.static_range(2 * parts):
            halves += (_planar_group(cache[0] + offset, rope_rows, present, codes, group),)
        latent = _joined_in_pairs(halves)
    return latent, scales, rope, tl.sum(tl.where(present, 0, 1).to(tl.int64) << tl.arange(0, page.shape[0]))
