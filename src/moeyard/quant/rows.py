"""Where the rows of a strided tensor lie, in the form that the kernels walk."""

import math
from dataclasses import dataclass

import torch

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
