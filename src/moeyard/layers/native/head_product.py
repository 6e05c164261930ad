"""The host's side of `head_product.cuh`."""

from typing import Any, NamedTuple

import torch

from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.native.gemm import are_final
from moeyard.matmul.weight import Weight
from moeyard.moe.native.rows import VECTOR_BYTES, VECTOR_ELEMENTS, float_type
from moeyard.moe.spec import data_and_scales
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.plan import Plan
from moeyard.runtime.trees import tensors_in

WIDE_BLOCK = 128  # columns, as many as share a scale in "fp8_group"
_WARP_COLUMNS = _K_STEP = 32
_MOST_STEPS = _MOST_K_WARPS = 4
_TILE_TOKENS, _RING_TILES = 16, 3
_WARPS_PER_SM = 8  # past this, more blocks for the same weights only read them more often


class HeadProduct(NamedTuple):
    params: dict[str, Any]
    constants: dict[str, int]
    blocks: int
    threads: int
    shared_bytes: int


def why_unsupported(n: int, k: int) -> str | None:
    if n % _WARP_COLUMNS or k % _K_STEP or not _k_warps(k):
        return (
            f"a head's matrix is {n} by {k}; it takes N of a multiple of {_WARP_COLUMNS}, "
            f"and K of 1 to {_MOST_K_WARPS} equal slices of 32, 64, 96 or 128"
        )
    return None


def head_product(plan: Plan, a: torch.Tensor, w: Weight, *, wide: bool = False) -> HeadProduct:
    """`wide` asks for blocks of WIDE_BLOCK columns. No choice here changes the order of a sum."""
    (data, scales), sms = data_and_scales(w), plan.info.sm_count
    a, data = plan.aligned(a), plan.aligned(plan.contiguous(data))
    scales = None if scales is None else plan.contiguous(scales)
    tokens, (heads, n, k) = len(a), w.shape
    k_warps = _k_warps(k)
    # Wide blocks read the tokens fewer times, and narrow ones spread a few heads over more SMs.
    wide = wide or (n % WIDE_BLOCK == 0 and (k_warps == 1 or 2 * heads * n // WIDE_BLOCK >= sms))
    column_warps = WIDE_BLOCK // _WARP_COLUMNS if wide else 1
    blocks, warps = heads * n // (_WARP_COLUMNS * column_warps), k_warps * column_warps
    token_blocks = min(ceil_div(tokens, _TILE_TOKENS), max(_WARPS_PER_SM * sms // (blocks * warps), 1))
    ring_tiles = _RING_TILES if tokens > token_blocks * _TILE_TOKENS else 0
    sums_bytes = 4 * k_warps * (_WARP_COLUMNS * column_warps + 4)  # of a token, as the kernel pads them
    shared_bytes = _TILE_TOKENS * (sums_bytes + ring_tiles * VECTOR_BYTES * (k // VECTOR_ELEMENTS | 4))
    params = {
        "a": a,
        "weights": data,
        "weight_scales": scales,
        "token_stride": a.stride(0) // VECTOR_ELEMENTS,
        "head_stride": a.stride(1) // VECTOR_ELEMENTS,
        "tokens": tokens,
        "heads": heads,
        "token_step": token_blocks * _TILE_TOKENS,
        "has_final_weights": are_final(plan, tensors_in((data, scales))),
    }
    constants = {
        "TYPE": float_type(a),
        "DEPTH": k,
        "COLUMNS": n,
        "K_WARPS": k_warps,
        "COLUMN_WARPS": column_warps,
        "BLOCK_FP8": isinstance(w, QuantizedTensor),
        "RING_TILES": ring_tiles,
        "SHARED_BYTES": shared_bytes,
    }
    return HeadProduct(params, constants, blocks * token_blocks, 32 * warps, shared_bytes)


def _k_warps(k: int) -> int:
    """The fewest that can share K evenly, or 0."""
    steps, counts = k // _K_STEP, range(1, _MOST_K_WARPS + 1)
    return next((warps for warps in counts if steps % warps == 0 and steps <= warps * _MOST_STEPS), 0)
