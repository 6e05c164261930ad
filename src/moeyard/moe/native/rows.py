"""The host's side of `rows.cuh`."""

import torch

from moeyard.formats.elements import DTYPE_CODES
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.api import Activations
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.device import DeviceInfo

VECTOR_BYTES = 16
VECTOR_ELEMENTS = 8
MOST_THREADS = 512
THREADS_PER_SM = 2048


def float_type(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else DTYPE_CODES[tensor.dtype]


def quantizing(source: Activations, target: Activations) -> int:
    """The `Quantizing` that makes `target` of `source`: none, to "fp8_row", or to "fp8_group"."""
    if isinstance(source, QuantizedTensor) or not isinstance(target, QuantizedTensor):
        return 0
    return 1 if target.record.has_row_scale else 2


def is_int64(indices: torch.Tensor | None) -> bool:
    return indices is not None and indices.dtype == torch.int64


def block_for_row(vectors: int) -> tuple[int, int]:
    """The threads of a block that holds a row of `vectors`, and how many each of them holds."""
    each = ceil_div(vectors, MOST_THREADS)
    return round_up(ceil_div(vectors, each), 32), each


def row_blocks(rows: int, threads_per_row: int, info: DeviceInfo) -> int:
    """Blocks stride over the rows, so that a mostly empty buffer costs no more than its rows in use."""
    return min(rows, max(THREADS_PER_SM * info.sm_count // threads_per_row, 1))
