"""Top-k routing. A program holds one token's scores as [groups, experts of a group]."""

import torch
import triton
import triton.language as tl

from moeyard.moe.spec import SMALLEST_WEIGHT_SUM, RoutingRule
from moeyard.runtime.arithmetic import next_power_of_two
from moeyard.runtime.plan import Plan

INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
NO_INDEX = tl.constexpr(1 << 30)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for what the sum rounds away."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / tl.where(rounded == 1, 1.0, rounded - 1)))


@triton.jit
def _first_best(keys: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(keys == tl.max(keys), indices, NO_INDEX))


@triton.jit
def _in_best_groups(
    keys: tl.tensor, ids: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BEST_TWO: tl.constexpr
) -> tl.tensor:
    group_keys = tl.max(keys, axis=1)
    if BEST_TWO:
        best = tl.min(tl.where(keys == group_keys[:, None], ids, NO_INDEX), axis=1)
        group_keys += tl.max(tl.where(ids == best[:, None], -INFINITY, keys), axis=1)
    groups = tl.arange(0, keys.shape[0])
    group_keys = tl.where(groups < GROUPS, tl.maximum(group_keys, LOWEST), -INFINITY)
    for _ in range(TOP_GROUPS):
        group_keys = tl.where(groups == _first_best(group_keys, groups), -INFINITY, group_keys)
    return group_keys == -INFINITY


@triton.jit(do_not_specialize=["logits_stride"], do_not_specialize_on_alignment=["logits", "bias", "given"])
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    given: tl.tensor,
    out_ids: tl.tensor,
    out_weights: tl.tensor,
    logits_stride: int,
    scale: float,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SCORING: tl.constexpr,
    BEST_TWO: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SMALLEST_SUM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    exists = (group < GROUPS) & (member < GROUP_SIZE)
    ids = tl.where(exists, group * GROUP_SIZE + member, NO_INDEX)
    values = tl.load(logits + token * logits_stride + ids, mask=exists, other=-INFINITY).to(tl.float32)
    if SCORING == "sigmoid":
        scores = 1 / (1 + tl.exp(-values))
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt_rn(tl.maximum(values, 0.0) + _log1p(tl.exp(-tl.abs(values))))
    else:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)

    # Keys are finite from below, so that -inf can mean "barred or taken".
    keys = scores
    if bias is not None:
        keys += tl.load(bias + ids, mask=exists, other=0).to(tl.float32)
    keys = tl.where(exists, tl.where(keys != keys, INFINITY, tl.maximum(keys, LOWEST)), -INFINITY)
    if TOP_GROUPS < GROUPS:
        keys = tl.where(_in_best_groups(keys, ids, GROUPS, TOP_GROUPS, BEST_TWO)[:, None], keys, -INFINITY)

    slots = tl.arange(0, BLOCK_K)
    chosen, weights = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.float32)
    for slot in range(TOP_K):
        if given is None:
            best = _first_best(keys, ids)
        else:
            named = tl.load(given + token * TOP_K + slot)
            best = tl.where((named >= 0) & (named < GROUPS * GROUP_SIZE), named, -1).to(tl.int32)
        chosen = tl.where(slots == slot, best, chosen)
        weights = tl.where(slots == slot, tl.sum(tl.where(ids == best, scores, 0.0)), weights)
        keys = tl.where(ids == best, -INFINITY, keys)
    if NORMALIZE:
        weights /= tl.sum(weights) + SMALLEST_SUM
    if given is not None:
        weights = tl.where(chosen < 0, 0.0, weights)
    tl.store(out_ids + token * TOP_K + slots, chosen, mask=slots < TOP_K)
    tl.store(out_weights + token * TOP_K + slots, weights * scale, mask=slots < TOP_K)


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
    group_size = logits.shape[1] // rule.groups
    plan.launch_triton(
        route_kernel,
        (tokens,),
        logits,
        bias,
        given,
        ids,
        weights,
        logits.stride(0),
        rule.scale,
        TOP_K=top_k,
        GROUPS=rule.groups,
        GROUP_SIZE=group_size,
        TOP_GROUPS=rule.top_groups,
        SCORING=rule.scoring,
        BEST_TWO=rule.counts_best_two,
        NORMALIZE=rule.normalize,
        SMALLEST_SUM=SMALLEST_WEIGHT_SUM,
        BLOCK_K=next_power_of_two(top_k),
        BLOCK_GROUPS=next_power_of_two(rule.groups),
        BLOCK_SIZE=next_power_of_two(group_size),
        num_warps=1,
    )
