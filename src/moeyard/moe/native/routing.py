"""Launches `routing.cuh`."""

import functools
from pathlib import Path

import torch

from moeyard.moe.native.rows import float_type, is_int64
from moeyard.moe.spec import SCORINGS, SMALLEST_WEIGHT_SUM, RoutingRule
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan

TOKENS_PER_BLOCK = 4


@functools.cache
def source(experts: int, groups: int, top_groups: int, scoring: str, given: bool = False) -> KernelSource:
    path = Path(__file__).with_suffix(".cuh")
    return KernelSource.of(
        path,
        "moe_route",
        EXPERTS=experts,
        GROUPS=groups,
        TOP_GROUPS=top_groups,
        SCORING=SCORINGS.index(scoring),
        GIVEN=given,
    )


def route(
    plan: Plan,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    given: torch.Tensor | None,
    rule: RoutingRule,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> None:
    tokens, top_k = ids.shape
    params = {
        "logits": logits,
        "bias": bias,
        "ids": ids,
        "weights": weights,
        "logits_stride": logits.stride(0),
        "logits_type": float_type(logits),
        "bias_type": float_type(bias),
        "tokens": tokens,
        "top_k": top_k,
        "scale": rule.scale,
        "smallest_sum": SMALLEST_WEIGHT_SUM,
        "normalize": rule.normalize,
        "given_are_int64": is_int64(given),
        "given": given,
    }
    geometry = Geometry((ceil_div(tokens, TOKENS_PER_BLOCK),), 32 * TOKENS_PER_BLOCK, overlap=True)
    kernel = source(logits.shape[1], rule.groups, rule.top_groups, rule.scoring, given is not None)
    plan.launch(kernel, params, geometry)
