"""What packing proves about a weight's scales, so that kernels may fold them into narrow operands."""

import bisect
from typing import NamedTuple

import torch
import torch.nn.functional as F

from moeyard.formats.elements import E4M3, E8M0
from moeyard.formats.numbers import E4M3_NAN, E8M0_BIAS, E8M0_NAN, MX_BLOCK, Format
from moeyard.matmul.layouts import STRIP_ROWS, Storage

# The values at which some kernel's decode changes.
_TOP_STEPS = (126, 128, 134, 142, 158, 166, 174, 255)
_SPREAD_STEPS = (0, 8, 16, 21, 22, 24, 26, 64, 255)


class ScaleRange(NamedTuple):
    """Over the rows that are finite."""

    top: int = 0  # the largest scale byte
    spread: int = 0  # the most that a block with a nonzero element lies below the top of its row

    def union(self, other: "ScaleRange") -> "ScaleRange":
        return ScaleRange(max(self.top, other.top), max(self.spread, other.spread))

    def rounded_up(self) -> "ScaleRange":
        """The widest range that takes the same kernels, so that a model's layers share their choices."""
        top = _TOP_STEPS[bisect.bisect_left(_TOP_STEPS, self.top)]
        return ScaleRange(top, _SPREAD_STEPS[bisect.bisect_left(_SPREAD_STEPS, self.spread)])


def measure_scales(plain: Storage, format: Format) -> tuple[torch.Tensor, ScaleRange]:
    """Each row's largest scale byte, as [E, N padded to whole strips], and the range of them all.

    A row in which a byte spells NaN or an infinity gets the top 255, which makes its outputs NaN. Scales
    that are not powers of two count as 1.
    """
    element = format.element
    magnitudes = plain.data & (0x77 if element.bits == 4 else 0x7F)
    block_bytes = format.data_width(MX_BLOCK) if format.scale is E8M0 else magnitudes.shape[-1]
    largest = magnitudes.unflatten(-1, (-1, block_bytes)).amax(-1)
    scales = plain.scales if format.scale is E8M0 else torch.full_like(largest, E8M0_BIAS)
    tops = scales.amax(-1)
    if format.scale is E4M3:
        tops = tops.masked_fill((plain.scales.view(torch.uint8) & 0x7F).amax(-1) == E4M3_NAN, E8M0_NAN)
    if element.bits == 8:
        largest_finite = torch.tensor(element.largest, device="cpu").to(element.dtype).view(torch.uint8)
        tops = tops.masked_fill(largest.amax(-1) > int(largest_finite), E8M0_NAN)
    finite_tops = tops.masked_fill(tops == E8M0_NAN, 0).int()
    bottoms = scales.masked_fill(largest == 0, E8M0_NAN).amin(-1)
    top, spread = torch.stack((finite_tops.max(), (finite_tops - bottoms).max().clamp(min=0))).tolist()
    return F.pad(tops, (0, -tops.shape[-1] % STRIP_ROWS)), ScaleRange(top, spread)
