"""Launches `route_and_sort.cuh`."""

from pathlib import Path

import torch

from moeyard.moe.native.routing import TOKENS_PER_BLOCK
from moeyard.moe.native.rows import VECTOR_BYTES, float_type
from moeyard.moe.spec import SCORINGS, SMALLEST_WEIGHT_SUM, RoutingRule, SortedRows
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan

_MOST_TOKENS = 32  # the bits of a word, and the warps of a block
_MOST_EXPERTS = 384  # whose scores fit the registers of so large a block
# All the tokens choose on one SM. With more scores than this, two launches that use many should be quicker.
_MOST_SCORES = 4096


def should_sort(tokens: int, experts: int) -> bool:
    return tokens <= _MOST_TOKENS and experts <= _MOST_EXPERTS and tokens * experts <= _MOST_SCORES


def launch(
    plan: Plan,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    rule: RoutingRule,
    shared: int,
    weights: torch.Tensor,
    result: SortedRows | torch.Tensor,
) -> None:
    """`result` is the sorted rows' indices, or else the ids. The last `shared` columns name those experts."""
    tokens, experts = logits.shape
    placed = result if isinstance(result, SortedRows) else None
    bias_bytes = 0 if bias is None or bias.data_ptr() % VECTOR_BYTES else bias.nbytes
    params = {
        "logits": logits,
        "bias": bias,
        "ids": None if placed else result,
        "weights": weights,
        "offsets": placed and placed.offsets,
        "positions": placed and placed.positions,
        "sources": placed and placed.sources,
        "bias_type": float_type(bias),
        "aligned_bias_bytes": bias_bytes // VECTOR_BYTES * VECTOR_BYTES,
        "tokens": tokens,
        "top_k": weights.shape[1] - shared,
        "scale": rule.scale,
        "smallest_sum": SMALLEST_WEIGHT_SUM,
        "normalize": rule.normalize,
    }
    source = KernelSource.of(
        Path(__file__).with_suffix(".cuh"),
        "moe_route_and_sort",
        EXPERTS=experts,
        GROUPS=rule.groups,
        TOP_GROUPS=rule.top_groups,
        SCORING=SCORINGS.index(rule.scoring),
        SHARED=shared,
        SORTS=placed is not None,
    )
    warps = tokens if placed else TOKENS_PER_BLOCK
    plan.launch(source, params, Geometry((ceil_div(tokens, warps),), 32 * warps, overlap=True))
