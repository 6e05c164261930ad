"""The torch backend. `stages.py` describes each function."""

import math
from collections.abc import Callable

import torch

from moeyard.matmul.api import Activations
from moeyard.matmul.space import Gate
from moeyard.moe.spec import SMALLEST_WEIGHT_SUM, RoutingRule, SortedRows, data_and_scales

_SCORERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    given: torch.Tensor | None,
    rule: RoutingRule,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> None:
    scores = _SCORERS[rule.scoring](logits.float())
    if given is None:
        chosen = _best_experts(scores, bias, rule)[:, : ids.shape[1]]
    else:
        chosen = given.long().masked_fill((given < 0) | (given >= scores.shape[1]), -1)
    chosen_scores = scores.gather(1, chosen.clamp(min=0)).masked_fill(chosen < 0, 0)
    if rule.normalize:
        chosen_scores = chosen_scores / (chosen_scores.sum(dim=-1, keepdim=True) + SMALLEST_WEIGHT_SUM)
    ids.copy_(chosen)
    weights.copy_((chosen_scores * rule.scale).masked_fill(chosen < 0, 0))


def _best_experts(scores: torch.Tensor, bias: torch.Tensor | None, rule: RoutingRule) -> torch.Tensor:
    keys = scores if bias is None else scores + bias.float()
    keys = keys.nan_to_num(nan=math.inf, posinf=math.inf)  # finite from below, so -inf can mean "barred"
    if rule.top_groups < rule.groups:
        grouped = keys.unflatten(-1, (rule.groups, -1))
        group_keys = grouped.topk(2 if rule.counts_best_two else 1, dim=-1).values.sum(dim=-1)
        barred = torch.ones_like(group_keys, dtype=torch.bool)
        barred.scatter_(1, _best_first(group_keys)[:, : rule.top_groups], False)
        keys = grouped.masked_fill(barred.unsqueeze(-1), -math.inf).flatten(1)
    return _best_first(keys)


def sort_by_expert(
    x: Activations,
    topk_ids: torch.Tensor,
    count: torch.Tensor | None,
    first_expert: int,
    expert_map: torch.Tensor | None,
    result: SortedRows,
) -> None:
    tokens, top_k = topk_ids.shape
    experts = len(result.offsets) - 1
    local = topk_ids.long() - first_expert
    if expert_map is not None:
        within = local.clamp(0, len(expert_map) - 1)
        local = expert_map[within].long().masked_fill(within != local, -1)
    is_here = (local >= 0) & (local < experts)
    if count is not None:
        is_here &= torch.arange(tokens, device=local.device).unsqueeze(1) < count
    in_order, pairs = local.masked_fill(~is_here, experts).flatten().sort(stable=True)
    result.offsets.copy_(torch.searchsorted(in_order, torch.arange(experts + 1, device=local.device)))
    result.positions.copy_(pairs.argsort().view(tokens, top_k).masked_fill(~is_here, -1))
    for source, target in zip(data_and_scales(x), data_and_scales(result.rows), strict=True):
        if source is not None and target is not None:
            torch.index_select(source, 0, pairs // top_k, out=target[: len(pairs)])


def swiglu(h: torch.Tensor, counts: torch.Tensor | None, activation: Gate, out: torch.Tensor) -> None:
    gate, up = h.float().chunk(2, dim=-1)
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    out.copy_(gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset))


def weighted_sum(
    y: torch.Tensor,
    positions: torch.Tensor,
    weights: torch.Tensor,
    addend: torch.Tensor | None,
    count: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    total = torch.zeros_like(out, dtype=torch.float32) if addend is None else addend.float()
    for position, weight in zip(positions.unbind(1), weights.unbind(1), strict=True):
        term = y[position.clamp(min=0)].float() * weight.float().unsqueeze(1)
        total = total + term.masked_fill_(position.unsqueeze(1) < 0, 0)
    out.copy_(total)


def _best_first(keys: torch.Tensor) -> torch.Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)
