import pytest
import torch
from layer_checks import same_bits

import moeyard as my
from moeyard.moe import stages
from moeyard.moe.native import route_and_sort
from moeyard.moe.spec import RoutingRule, SortedRows
from moeyard.runtime.ops import planned


@pytest.mark.parametrize(
    ("tokens", "experts", "shared", "top_k", "scoring", "groups"),
    [
        (32, 64, 2, 6, "sigmoid", 1),
        (1, 64, 2, 6, "sigmoid", 1),
        (7, 256, 1, 8, "sigmoid", 8),
        (5, 32, 0, 3, "softmax", 1),
    ],
)
def test_it_has_the_bits_of_route_and_of_the_sort(
    device, native, tokens, experts, shared, top_k, scoring, groups
):
    logits, bias = (
        torch.randn(tokens, experts, device=device),
        0.1 * torch.randn(experts + 1, device=device)[shared % 2 :][:experts],
    )
    logits[1:2], logits[2:3] = torch.nan, 0  # a padding row, and ties
    rule, shape = RoutingRule(scoring, groups, -(-groups // 2), True, 2.5), (tokens, top_k + shared)

    @planned
    def fused(plan, logits, bias):
        sizes = [experts + shared + 1], shape, [tokens * shape[1]], shape
        *indices, ids = (plan.empty(size, torch.int32) for size in sizes)
        weights = plan.empty(shape, torch.float32), plan.empty(shape, torch.float32)
        for own, result in zip(weights, (SortedRows(logits, *indices), ids), strict=True):
            route_and_sort.launch(plan, logits, bias, rule, shared, own, result)
        return *indices, ids, *weights

    @planned
    def sort(plan, x, ids):
        placed = stages.sort_by_expert(plan, x, ids, range(experts + shared), "torch")
        return placed.offsets, placed.positions, placed.rows

    offsets, positions, sources, ids, *weights = fused(logits, bias)
    chosen, shares = my.route(logits, top_k, bias=bias, backend=native, **vars(rule))
    always = torch.arange(experts, experts + shared, device=device).int().expand(tokens, -1)
    assert torch.equal(ids, torch.cat((chosen, always), dim=1))
    assert same_bits(weights, [torch.cat((shares, torch.ones_like(always)), dim=1)] * 2)
    numbers = torch.arange(tokens, device=device).int()[:, None].repeat(1, 4)
    *expected, rows = sort(numbers, ids)
    assert same_bits((offsets, positions, sources), (*expected, rows[:, 0]))
