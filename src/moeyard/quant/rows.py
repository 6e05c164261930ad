"""Where the rows of a strided tensor lie, in the form that the kernels walk."""

import math
from dataclasses import dataclass

import torch

from moeyard.formats.numbers import Format

MOST_AXES = 4
MOST_ROWS = 2**31 - 1  # each may take a thread block
PIECE = 8  # elements that a native thread loads at once


@dataclass(frozen=True)
class Rows:
    columns: int
    sizes: tuple[int, ...]  # of the leading axes, innermost first; there is at least one
    strides: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def triton_arguments(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """The outermost size is never read, and a constant keeps Triton from specializing on it."""
        return self.columns, (*self.sizes[:-1], 1), self.strides


def rows_of(x: torch.Tensor, *, join: bool) -> Rows:
    """Merges the axes of `x` that follow on from each other. With `join`, touching rows merge too."""
    columns = x.shape[-1]
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in zip(x.shape[-2::-1], x.stride()[-2::-1], strict=True):
        if size == 1:
            continue
        if join and not sizes and stride == columns:
            columns *= size
        elif sizes and stride == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        else:
            sizes.append(size)
            strides.append(stride)
    return Rows(columns, tuple(sizes or [1]), tuple(strides or [0]))


def height_of(x: torch.Tensor) -> int:
    """The rows of each of its matrices."""
    return x.shape[-2] if x.dim() > 1 else 1


def may_join_rows(target: Format, columns: int) -> bool:
    """Whether neighbouring rows quantize just as one long row would."""
    has_whole_blocks = target.block is not None and columns % target.block == 0
    return has_whole_blocks and target.block_rows == 1 and not target.has_global_scale
