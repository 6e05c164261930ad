"""Reads each operand's scales, which always come through pointers, for the rows that `weight_rows` names."""

import triton
import triton.language as tl

from moeyard.formats import numbers
from moeyard.formats.triton_facts import block_size, has_e8m0_scales
from moeyard.matmul import layouts
from moeyard.matmul.triton.arguments import Activations, Tile, Weights
from moeyard.matmul.triton.facts import block_rows, scale_bits
from moeyard.matmul.triton.panels import (
    PANEL_K,
    STRIP_ROWS,
    element_bytes,
    load_before,
    weight_rows,
)


@triton.jit
def activation_scales(
    a: Activations, tile: Tile, step: tl.tensor, k: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """[block_m, block_k / 32] scale bytes, read where the caller has them."""
    if has_e8m0_scales(tiling.a_format):
        row = tile.first_row + tl.arange(0, tiling.block_m)[:, None]
        block = step * (tiling.block_k // 32) + tl.arange(0, tiling.block_k // 32)[None, :]
        start = (
            a.scales + tile.group.to(tl.int64) * a.scale_group_stride + row.to(tl.int64) * a.scale_row_stride
        )
        inside = (row < tile.end_row) & (block < k // 32)
        scales = tl.load(start + block.to(tl.int64) * a.scale_stride, inside, other=0)
    else:
        scales = tl.full([tiling.block_m, tiling.block_k // 32], 127, tl.uint8)
    return scales


@triton.jit
def token_factors(a: Activations, tile: Tile, tiling: tl.constexpr) -> tl.tensor:
    """[block_m] fp32 scales, one for each row."""
    tokens = tile.first_row + tl.arange(0, tiling.block_m)
    start = a.scales + tile.group.to(tl.int64) * a.scale_group_stride
    return tl.load(start + tokens.to(tl.int64) * a.scale_row_stride, tokens < tile.end_row)


@triton.jit
def token_block_factors(a: Activations, tile: Tile, block: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """[block_n, block_m] fp32 scales of one block along K, the same in every row."""
    # With fewer values than threads, Triton has each thread fetch all that it uses. So this reads copies.
    copies: tl.constexpr = _copies(tiling.threads, tiling.block_m, tiling.block_n)
    tokens = tile.first_row + tl.arange(0, copies * tiling.block_m) % tiling.block_m
    start = (
        a.scales + tile.group.to(tl.int64) * a.scale_group_stride + tl.cast(block, tl.int64) * a.scale_stride
    )
    factors = tl.load(start + tokens.to(tl.int64) * a.scale_row_stride, tokens < tile.end_row)
    factors = tl.broadcast_to(
        tl.reshape(factors, [copies, 1, tiling.block_m]), [copies, tiling.block_n // copies, tiling.block_m]
    )
    return tl.reshape(factors, [tiling.block_n, tiling.block_m])


@triton.jit
def weight_block_factors(
    w: Weights, tile: Tile, block: tl.tensor, n: tl.tensor, k: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """[block_n] fp32 scales of one block along K."""
    row = tl.minimum(weight_rows(tile, tiling), n - 1)
    expert, blocks = tile.expert.to(tl.int64), tl.cdiv(k, PANEL_K)
    if tiling.layout == "hopper":
        beside: tl.constexpr = tiling.scales_beside_panel
        strip = expert * tl.cdiv(n, STRIP_ROWS) + row // STRIP_ROWS
        index = (strip * blocks + block) * beside + row % beside
    else:
        height: tl.constexpr = block_rows(tiling.w_format)
        index = (expert * tl.cdiv(n, height) + row // height) * blocks + block
    return tl.load(w.scales + index)


@triton.jit
def weight_scales(
    w: Weights, tile: Tile, step: tl.tensor, n: tl.tensor, k: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """[block_n, blocks]: the bits of the scales that go into the tensor cores' operand, or else of ones."""
    bits: tl.constexpr = scale_bits(tiling.w_format)
    if bits != 8 and bits != 16:
        scales = tl.full([tiling.block_n, tiling.block_k // 32], 127, tl.uint8)
    else:
        blocks: tl.constexpr = tiling.block_k // block_size(tiling.w_format)
        is_narrow: tl.constexpr = _row_words(tiling.w_format) == 0
        if tiling.layout == "hopper" and is_narrow:
            scales = _scales_of_row_pairs(w, tile, step, n, k, tiling)
        elif _is_row_major(tiling.layout, tiling.w_format) and (is_narrow or not tiling.whole_steps):
            row = tl.minimum(weight_rows(tile, tiling), n - 1)[:, None]
            block = step * blocks + tl.arange(0, blocks)[None, :]
            count = k // block_size(tiling.w_format)
            scales = tl.load(
                w.scales + (tile.expert.to(tl.int64) * n + row) * count + block, block < count, other=0
            )
        else:
            words = _scale_words(w, tile, step, n, k, tiling)
            halves = tl.join(words, words >> 16)
            if bits == 8:
                scales = tl.reshape(tl.join(halves, halves >> 8), [tiling.block_n, blocks]).to(tl.uint8)
            else:
                scales = tl.reshape(halves, [tiling.block_n, blocks]).to(tl.int16)
    return scales


@triton.jit
def row_tops(w: Weights, tile: Tile, rows: tl.tensor, n: tl.tensor) -> tl.tensor:
    start = w.row_tops + tile.expert.to(tl.int64) * tl.cdiv(n, STRIP_ROWS) * STRIP_ROWS
    return tl.load(start + rows, rows < n, other=0).to(tl.int32)


@triton.jit
def _scale_words(
    w: Weights, tile: Tile, step: tl.tensor, n: tl.tensor, k: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """A row's scales for 128 K are whole words, which are wide enough for an asynchronous copy."""
    count: tl.constexpr = _row_words(tiling.w_format)
    row = tl.minimum(weight_rows(tile, tiling), n - 1)[:, None]
    expert, panels = tile.expert.to(tl.int64), tl.cdiv(k, PANEL_K)
    index = tl.arange(0, tiling.block_k // PANEL_K * count)[None, :]
    panel = step * (tiling.block_k // PANEL_K) + index // count
    if tiling.layout == "hopper":
        strip = expert * tl.cdiv(n, STRIP_ROWS) + row // STRIP_ROWS
        word = _first_scale_word(strip * panels + panel, tiling) + row % STRIP_ROWS * count
    elif _is_row_major(tiling.layout, tiling.w_format):
        word = ((expert * n + row) * panels + panel) * count
    else:
        word = ((expert * tl.cdiv(n, 32) + row // 32) * panels + panel) * 32 + row % 32
    address = w.scales.to(tl.pointer_type(tl.int32)) + (word + index % count)
    return load_before(address, panel, panels, tiling.whole_steps or tiling.block_k == PANEL_K)


@triton.jit
def _scales_of_row_pairs(
    w: Weights, tile: Tile, step: tl.tensor, n: tl.tensor, k: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """Where a row has one 16-bit scale in a panel, a word holds those of the two rows that one lane takes.

    It is repeated for each 32 K, which makes the load large enough for Triton to share it among the threads.
    """
    depth: tl.constexpr = tiling.block_k // PANEL_K
    row = tl.minimum(tile.first_column + 2 * tl.arange(0, tiling.block_n // 2), n - 1)[:, None]
    panels, panel = tl.cdiv(k, PANEL_K), step * depth + tl.arange(0, 4 * depth)[None, :] // 4
    strip = tile.expert.to(tl.int64) * tl.cdiv(n, STRIP_ROWS) + row // STRIP_ROWS
    word = _first_scale_word(strip * panels + panel, tiling) + row % STRIP_ROWS // 2
    address = w.scales.to(tl.pointer_type(tl.int32)) + word
    words = load_before(address, panel, panels, tiling.whole_steps or depth == 1)
    # [warp, group, 32 K, odd]
    halves = tl.reshape(tl.join(words, words >> 16), [tiling.block_n // 16, 8, 4 * depth, 2])
    return tl.reshape(tl.permute(halves, (0, 3, 1, 2)), [tiling.block_n, 4 * depth]).to(tl.int16)


@triton.jit
def _first_scale_word(panel: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    return panel * (tiling.panel_bytes // 4) + element_bytes(tiling.w_format) // 4


@triton.constexpr_function
def _copies(threads: int, block_m: int, block_n: int) -> int:
    """At most one for each warp's 16 rows."""
    return max(min(threads // block_m, block_n // 16), 1)


@triton.constexpr_function
def _row_words(format: str) -> int:
    """How many whole words of scales a row has for 128 K."""
    return numbers.ALL_FORMATS[format].scale_bytes(layouts.PANEL_K) // 4


@triton.constexpr_function
def _is_row_major(layout: str, format: str) -> bool:
    return layout == "plain" or (layout == "gfx1250" and not has_e8m0_scales(format))
