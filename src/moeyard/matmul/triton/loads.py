"""Reads one step along K of each operand's elements, through pointers or a descriptor."""

import triton
import triton.language as tl

from moeyard.formats.triton_facts import element_bits
from moeyard.matmul.triton.arguments import Activations, Tile, Weights
from moeyard.matmul.triton.panels import load_before, load_panels, weight_rows


@triton.jit
def activation_data(
    a: Activations, descriptor: tl.tensor, tile: Tile, step: tl.tensor, k: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """[block_m, width]. Rows past the expert's may hold anything: they reach only their own results."""
    packing: tl.constexpr = 2 if element_bits(tiling.a_format) == 4 else 1
    width: tl.constexpr = tiling.block_k // packing
    if descriptor is not None:
        data = tl.reshape(
            descriptor.load([tile.group, tile.first_row, step * width]), [tiling.block_m, width]
        )
    else:
        row = tile.first_row + tl.arange(0, tiling.block_m)[:, None]
        column = step * width + tl.arange(0, width)[None, :]
        start = a.data + tile.group.to(tl.int64) * a.group_stride + row.to(tl.int64) * a.row_stride
        inside = row < tile.end_row
        if not tiling.whole_steps:
            inside &= column < k // tiling.k_factor * (tiling.k_factor // packing)
        data = tl.load(start + column, inside, other=0.0)
    return data


@triton.jit
def weight_data(
    w: Weights,
    descriptor: tl.tensor,
    tile: Tile,
    step: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tiling: tl.constexpr,
) -> tl.tensor:
    """Panels in the Hopper layout. The others give [block_n, width] bytes or 16-bit values."""
    packing: tl.constexpr = 2 if element_bits(tiling.w_format) == 4 else 1
    width: tl.constexpr = tiling.block_k // packing
    if tiling.layout == "hopper":
        data = load_panels(w, descriptor, tile, step, n, k, tiling)
    elif descriptor is not None:
        data = tl.reshape(
            descriptor.load([tile.expert, tile.first_column, step * width]), [tiling.block_n, width]
        )
    else:
        row = tile.expert.to(tl.int64) * n + tl.minimum(weight_rows(tile, tiling), n - 1)[:, None]
        column = step * width + tl.arange(0, width)[None, :]
        row_width = k // tiling.k_factor * (tiling.k_factor // packing)
        data = load_before(w.data + row * row_width + column, column, row_width, tiling.whole_steps)
    return data
