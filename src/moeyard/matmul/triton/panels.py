"""Reads the elements of the Hopper layout, whose orders `layouts.HopperLayout` lists.

A tile's rows are shuffled within each 16, so that a lane's loads from shared memory are its own share of the
tensor cores' operand, with no exchange between lanes.
"""

import triton
import triton.language as tl

from moeyard.formats.triton_facts import element_bits, element_name
from moeyard.matmul import layouts
from moeyard.matmul.triton.arguments import Tile, Weights
from moeyard.matmul.triton.decode import pairs_of_words
from moeyard.matmul.triton.facts import has_fp32_block_scales

STRIP_ROWS = tl.constexpr(layouts.STRIP_ROWS)
PANEL_K = tl.constexpr(layouts.PANEL_K)


@triton.constexpr_function
def unit_bytes(format: str, method: str) -> int:
    """What a lane takes from a panel at a time. A word of 4 bytes holds parts of two rows."""
    if has_fp32_block_scales(format):
        return 1 if method == "fp8" else 2
    return 2 if element_name(format) in ("int4", "bf16", "fp16") else 4


@triton.constexpr_function
def element_bytes(format: str) -> int:
    return layouts.STRIP_ROWS * layouts.PANEL_K * element_bits(format) // 8


@triton.jit
def weight_rows(tile: Tile, tiling: tl.constexpr) -> tl.tensor:
    """The row of the weight that each row of the tile holds."""
    index = tl.arange(0, tiling.block_n)
    if tiling.layout == "hopper":
        if unit_bytes(tiling.w_format, tiling.method) == 4:
            index = (index & -15) | (index & 6) << 1 | (index & 8) >> 2
        else:
            index = (index & -16) | (index & 7) << 1 | (index & 8) >> 3
    return tile.first_column + index


@triton.jit
def in_output_order(product: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """[block_m, block_n], from a product whose rows are `weight_rows`."""
    if tiling.layout == "hopper":
        unmoved: tl.constexpr = 2 if unit_bytes(tiling.w_format, tiling.method) == 4 else 1
        product = tl.permute(
            tl.reshape(product, [tiling.block_n // 16, 2, 8 // unmoved, unmoved, tiling.block_m]),
            (0, 2, 1, 3, 4),
        )
    return tl.trans(tl.reshape(product, [tiling.block_n, tiling.block_m]))


@triton.jit
def load_panels(
    w: Weights,
    descriptor: tl.tensor,
    tile: Tile,
    step: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tensor:
    """[strip, panel, ...]: the units of one step, in the order of memory."""
    height: tl.constexpr = tiling.block_n // STRIP_ROWS
    depth: tl.constexpr = tiling.block_k // PANEL_K
    size: tl.constexpr = unit_bytes(tiling.w_format, tiling.method)
    strips, first_strip = tl.cdiv(n, STRIP_ROWS), tile.first_column // STRIP_ROWS
    if descriptor is not None:
        units = descriptor.load([tile.expert * strips + first_strip, step * depth, 0, 0])
    else:
        panels = tl.cdiv(k, PANEL_K)
        strip = tile.expert.to(tl.int64) * strips + tl.minimum(first_strip + tl.arange(0, height), strips - 1)
        panel = step * depth + tl.arange(0, depth)[None, :, None]
        start = w.data + (strip[:, None, None] * panels + panel) * (tiling.panel_bytes // size)
        unit = tl.arange(0, element_bytes(tiling.w_format) // size)[None, None, :]
        units = load_before(start + unit, panel, panels, tiling.whole_steps or depth == 1)
    return units


@triton.jit
def rows_of_panels(units: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """[block_n, block_k] elements, or half as many units of two fp8, of the orders that only move them."""
    height: tl.constexpr = tiling.block_n // STRIP_ROWS
    depth: tl.constexpr = tiling.block_k // PANEL_K
    packing: tl.constexpr = 8 * unit_bytes(tiling.w_format, tiling.method) // element_bits(tiling.w_format)
    if element_bits(tiling.w_format) == 8:
        # [strip, panel, warp and odd, chunk, group, unit]
        rows = tl.permute(tl.reshape(units, [height, depth, 8, 8, 8, 16 // packing]), (0, 2, 4, 1, 3, 5))
    else:
        # [strip, panel, warp, block and quarter, odd, place, group]
        rows = tl.permute(tl.reshape(units, [height, depth, 4, 16, 2, 8, 8]), (0, 2, 4, 6, 1, 3, 5))
    return tl.reshape(rows, [tiling.block_n, tiling.block_k // packing])


@triton.jit
def pairs_of_panels(units: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """[block_n, block_k / 2] pairs, of the other orders."""
    height: tl.constexpr = tiling.block_n // STRIP_ROWS
    depth: tl.constexpr = tiling.block_k // PANEL_K
    if element_name(tiling.w_format) == "int4":
        # [strip, panel, warp, block, odd, pair, second, group]
        units = tl.permute(tl.reshape(units, [height, depth, 4, 4, 2, 4, 2, 8]), (0, 2, 4, 7, 1, 3, 5, 6))
        first, second = tl.split(units.to(tl.uint16, bitcast=True))
        pairs = first.to(tl.int32) | second.to(tl.int32) << 16
        pairs = tl.join(pairs, pairs >> 8)
        pairs = tl.reshape(tl.join(pairs, pairs >> 4), [tiling.block_n, 4 * depth, 4, 4])
        pairs = tl.permute(pairs, (0, 1, 3, 2))  # the quarter goes before the pair
    elif element_bits(tiling.w_format) == 4:
        pairs = pairs_of_words(units, tiling.ptx)
        pairs = tl.join(pairs << 4, pairs)
        # [strip, panel, warp, block, odd, pair, quad, word half, nibble]
        pairs = tl.permute(
            tl.reshape(pairs, [height, depth, 4, 4, 2, 8, 4, 2, 2]), (0, 2, 7, 6, 4, 1, 3, 8, 5)
        )
    else:
        pairs = pairs_of_words(units, tiling.ptx)
        # [strip, panel, warp, 16 K, odd, pair, quad, word half]
        pairs = tl.permute(tl.reshape(pairs, [height, depth, 4, 8, 2, 8, 4, 2]), (0, 2, 7, 6, 4, 1, 3, 5))
    return tl.reshape(pairs, [tiling.block_n, tiling.block_k // 2])


@triton.jit
def load_before(address: tl.tensor, index: tl.tensor, end: tl.tensor, always: tl.constexpr) -> tl.tensor:
    """Zeros where `index` has reached `end`, unless it is `always` before it."""
    return tl.load(address) if always else tl.load(address, index < end, other=0)
