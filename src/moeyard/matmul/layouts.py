"""How a weight lies in a device's memory. A layout depends on the device family alone, never on a tile."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F

from moeyard.formats.elements import E2M1, E8M0, INT4
from moeyard.formats.numbers import Format
from moeyard.runtime.arithmetic import ceil_div, round_up


class Storage(NamedTuple):
    """The bytes of some experts. Both tensors have the experts on their first axis."""

    data: torch.Tensor  # uint8
    scales: torch.Tensor


class Layout(Protocol):
    name: str

    def pack(self, plain: Storage, format: Format) -> Storage: ...

    def unpack(self, packed: Storage, format: Format, n: int, k: int) -> Storage: ...


class PlainLayout:
    """Row-major, as in a checkpoint."""

    name = "plain"

    def pack(self, plain: Storage, format: Format) -> Storage:
        return plain

    def unpack(self, packed: Storage, format: Format, n: int, k: int) -> Storage:
        return packed


class Gfx1250Layout:
    """Row-major elements, with scales in the order that the scaled matrix instruction takes them.

    With S = K/32 padded to a multiple of 4, scale s of row r is at byte
    (r//32)*32*S + (s//4)*128 + (r%32)*4 + s%4. Scales are [E, padded N, S], and padding is 0.
    """

    name = "gfx1250"

    def pack(self, plain: Storage, format: Format) -> Storage:
        if format.scale is not E8M0:
            return plain
        scales = _pad(plain.scales, 32, 4)
        experts, rows, blocks = scales.shape
        tiles = scales.reshape(experts, rows // 32, 32, blocks // 4, 4).transpose(2, 3)
        return Storage(plain.data, tiles.reshape(scales.shape))

    def unpack(self, packed: Storage, format: Format, n: int, k: int) -> Storage:
        if format.scale is not E8M0:
            return packed
        experts, rows, blocks = packed.scales.shape
        tiles = packed.scales.reshape(experts, rows // 32, blocks // 4, 32, 4).transpose(2, 3)
        return Storage(packed.data, tiles.reshape(experts, rows, blocks)[:, :n, : format.scale_width(k)])


STRIP_ROWS = 64
PANEL_K = 128


def scale_bytes_in_panel(format: Format) -> int:
    """For each row. Block scales of up to 16 bits are kept there."""
    return format.scale_bytes(PANEL_K) if format.block and not format.has_fp32_block_scales else 0


def panel_bytes(format: Format) -> int:
    return STRIP_ROWS * (format.data_width(PANEL_K) + scale_bytes_in_panel(format))


def scales_beside_panel(format: Format) -> int:
    """How many fp32 block scales each panel has. A lone one is repeated, since a bulk copy moves 16 bytes."""
    return 0 if not format.has_fp32_block_scales else STRIP_ROWS if format.block_rows == 1 else 4


class HopperLayout:
    """Panels of 64 rows by 128 K, each one run of bytes that a single bulk copy fetches.

    data is [E, strips, panels, panel_bytes], padded with zeros. A panel holds its row
    16 warp + 2 group + odd at [warp 4]...[odd 2]...[group 8]..., in one of these orders:

        elements  k in the panel                        order
        E2M1      32 block + 16 half + 2 pair + second  [warp][block 4][odd][pair 8][group][second 2]
        8 bits    the same                              [warp][block 4][half 2][odd][pair 8][group][second 2]
        INT4      32 block + 8 quarter + place          [warp][block 4][odd][place 8][group][quarter 4]
        16 bits   the same                              [warp][block 4][quarter 4][odd][place 8][group]

    In E2M1, `half` chooses the nibble. A transposing `ldmatrix` gives each lane any two 16-bit units of its
    row, so the same bytes feed the 16-bit and the 8-bit tensor-core fragments. Block scales follow as
    [row 64][block], and `scales` is then empty. Row scales stay in `scales`, as they came.

    Weights with fp32 block scales lie in the order that the fp8 tensor cores read from shared memory:

        E4M3      16 chunk + byte                       [warp][odd][chunk 8][group][byte 16]

    Their `scales` is [E, strips, panels, scales_beside_panel], with a strip's rows in their natural order.
    """

    name = "hopper"

    def pack(self, plain: Storage, format: Format) -> Storage:
        data = _pad(plain.data, STRIP_ROWS, format.data_width(PANEL_K))
        experts, strips = data.shape[0], data.shape[1] // STRIP_ROWS
        panels = data.shape[2] // format.data_width(PANEL_K)
        rows = data.reshape(experts, strips, 4, 8, 2, panels, -1)
        count, unit = _runs_in_row(format)
        if format.element.bits == 4:
            rows = _moved_nibbles(rows, _NIBBLE_ORDERS[format.element])
        runs = rows.unflatten(-1, (count, 8, unit))
        elements = runs.permute(0, 1, 5, 2, 6, 4, 7, 3, 8).flatten(3)
        if format.has_fp32_block_scales:
            return Storage(elements, _scales_by_panel(plain.scales, format, strips))
        if not (width := scale_bytes_in_panel(format)):
            return Storage(elements, plain.scales)
        scales = _pad(plain.scales.contiguous().view(torch.uint8), STRIP_ROWS, width)
        scales = scales.reshape(experts, strips, STRIP_ROWS, panels, width).transpose(2, 3).flatten(3)
        return Storage(torch.cat((elements, scales), dim=-1), plain.scales[:, :0])

    def unpack(self, packed: Storage, format: Format, n: int, k: int) -> Storage:
        experts, strips, panels = packed.data.shape[0], ceil_div(n, STRIP_ROWS), ceil_div(k, PANEL_K)
        element_bytes, height = STRIP_ROWS * format.data_width(PANEL_K), strips * STRIP_ROWS
        count, unit = _runs_in_row(format)
        runs = packed.data[..., :element_bytes].unflatten(-1, (4, count, 2, 8, 8, unit))
        rows = runs.permute(0, 1, 3, 7, 5, 2, 4, 6, 8).reshape(experts, height, -1)
        if format.element.bits == 4:
            order = _NIBBLE_ORDERS[format.element]
            rows = _moved_nibbles(rows, [order.index(k) for k in range(len(order))])
        data = rows[:, :n, : format.data_width(k)]
        if format.has_fp32_block_scales:
            scales = packed.scales[..., :1] if format.block_rows > 1 else packed.scales
            scales = scales.transpose(2, 3).flatten(1, 2)[:, :: ceil_div(format.block_rows, STRIP_ROWS)]
            return Storage(data, scales[:, : ceil_div(n, format.block_rows)])
        if not (width := scale_bytes_in_panel(format)):
            return Storage(data, packed.scales)
        scales = packed.data[..., element_bytes:].unflatten(-1, (STRIP_ROWS, width)).transpose(2, 3)
        scales = scales.reshape(experts, height, panels * width).view(format.scale_dtype)
        return Storage(data, scales[:, :n, : format.scale_width(k)])


# Which of a block's 32 elements each of its nibbles holds.
_NIBBLE_ORDERS = {
    E2M1: [16 * half + place for place in range(16) for half in range(2)],
    INT4: [8 * quarter + place for place in range(8) for quarter in range(4)],
}


def _runs_in_row(format: Format) -> tuple[int, int]:
    """A row of a panel is cut into runs of 8 units: how many runs, and the bytes of a unit."""
    return (1, 16) if format.has_fp32_block_scales else (format.element.bits, 2)


def _moved_nibbles(data: torch.Tensor, order: list[int]) -> torch.Tensor:
    blocks = data.unflatten(-1, (-1, len(order) // 2))
    nibbles = torch.stack((blocks & 15, blocks >> 4), dim=-1).flatten(-2)
    moved = nibbles.index_select(-1, torch.tensor(order, device=data.device))
    return (moved[..., 0::2] | moved[..., 1::2] << 4).flatten(-2)


def _scales_by_panel(scales: torch.Tensor, format: Format, strips: int) -> torch.Tensor:
    if format.block_rows == 1:
        return _pad(scales, STRIP_ROWS, 1).unflatten(1, (strips, STRIP_ROWS)).transpose(2, 3)
    by_strip = scales.repeat_interleave(format.block_rows // STRIP_ROWS, dim=1)[:, :strips]
    return by_strip[..., None].expand(-1, -1, -1, scales_beside_panel(format))


PLAIN, GFX1250, HOPPER = PlainLayout(), Gfx1250Layout(), HopperLayout()
LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in (PLAIN, GFX1250, HOPPER)}


def layout_for(arch: str) -> Layout:
    by_arch: dict[str, Layout] = {"sm_90": HOPPER, "gfx1250": GFX1250}
    return by_arch.get(arch, PLAIN)


def _pad(tensor: torch.Tensor, row_step: int, column_step: int) -> torch.Tensor:
    rows, columns = tensor.shape[-2:]
    return F.pad(tensor, (0, round_up(columns, column_step) - columns, 0, round_up(rows, row_step) - rows))
