"""Launches `norm.cuh`."""

from pathlib import Path

import torch

from moeyard.formats.tensor import QuantizedTensor
from moeyard.layers.spec import Normed, Upcoming, WeightedSum
from moeyard.moe.native.rows import VECTOR_BYTES, VECTOR_ELEMENTS, block_for_row, float_type, quantizing
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan

# What a thread has registers for, in vectors.
_MOST_ROUTER_VECTORS, _MOST_VECTORS = 8, 24
# Every token reads the whole router from L2. This much takes about as long as the launch of a GEMM.
_MOST_ROUTER_TRAFFIC = 12 << 20
# About what memory delivers before the experts' GEMM starts, and the blocks that it takes to ask for it.
_MOST_UPCOMING_BYTES, _PREFETCHING_BLOCKS, _PIECE_BYTES = 18 << 20, 64, 8192
_ROWS_BESIDE = 3  # x, the residual and the norm's weight


def can_sum(width: int, terms: int) -> bool:
    return (terms + _ROWS_BESIDE) * _vectors(width) <= _MOST_VECTORS


def should_route(tokens: int, router: torch.Tensor) -> bool:
    experts, width = router.shape
    routed = _routed(width)
    rows = tokens * ceil_div(experts, routed) * (routed + _ROWS_BESIDE)
    return routed > 1 and rows * width * router.element_size() <= _MOST_ROUTER_TRAFFIC


def launch(
    plan: Plan,
    x: torch.Tensor | WeightedSum,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    router: torch.Tensor | None,
    result: Normed,
    upcoming: Upcoming | None,
) -> None:
    tokens, width = result.rows.shape
    terms, positions, term_weights, first = x if isinstance(x, WeightedSum) else (None, None, None, x)
    assert terms is None or residual is not None, "the kernel takes a sum only on the way to a residual"
    quantized = result.rows if isinstance(result.rows, QuantizedTensor) else None
    experts, routed = (0, 0) if router is None else (len(router), _routed(width))
    working_rows = ceil_div(experts, routed) if routed else 1
    most = _MOST_UPCOMING_BYTES // _PIECE_BYTES
    pieces = [each.nbytes // _PIECE_BYTES for each in upcoming] if upcoming else [0]
    params = {
        "x": first,
        "terms": terms,
        "positions": positions,
        "term_weights": term_weights,
        "residual": residual,
        "weight": weight,
        "router": router,
        "summed": result.summed,
        "out": result.plain,
        "codes": quantized and quantized.data,
        "scales": quantized and quantized.scales,
        "logits": result.logits,
        "upcoming_first": upcoming and upcoming[0],
        "upcoming_second": upcoming and upcoming[1],
        "x_stride": _stride(first),
        "residual_stride": _stride(residual),
        "first_pieces": min(pieces[0], most),
        "all_pieces": min(sum(pieces), most),
        "working_rows": working_rows,
        "experts": experts,
        "eps": eps,
    }
    threads, vectors = block_for_row(width // VECTOR_ELEMENTS)
    source = KernelSource.of(
        Path(__file__).with_suffix(".cuh"),
        "rms_norm",
        TYPE=float_type(weight),
        ROW_VECTORS=width // VECTOR_ELEMENTS,
        THREADS=threads,
        VECTORS=vectors,
        QUANTIZE=quantizing(weight, result.rows),
        TERMS=0 if positions is None else positions.shape[1],
        WIDE_RESIDUAL=residual is not None and residual.dtype == torch.float32,
        ROUTED=routed,
        PIECE_BYTES=_PIECE_BYTES,
    )
    grid = tokens, max(working_rows, _PREFETCHING_BLOCKS // tokens if upcoming else 0)
    plan.launch(source, params, Geometry(grid, threads, overlap=True))


def _vectors(width: int) -> int:
    return block_for_row(width // VECTOR_ELEMENTS)[1]


def _routed(width: int) -> int:
    """The experts of one block."""
    return _MOST_ROUTER_VECTORS // _vectors(width)


def _stride(rows: torch.Tensor | None) -> int:
    return 0 if rows is None else rows.stride(0) * rows.element_size() // VECTOR_BYTES
