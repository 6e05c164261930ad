"""The host's side of pieces.cuh."""

from typing import Any

import torch

from moeyard.quant.rows import PIECE, Rows


def row_params(x: torch.Tensor, rows: Rows) -> dict[str, Any]:
    return {
        "x": x,
        "row_length": rows.columns // PIECE,
        "byte_strides": [stride * x.element_size() for stride in rows.strides],
        "sizes": rows.sizes,
        "axes": len(rows.sizes),
    }
