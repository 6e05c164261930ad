"""The layer over several ranks. A round is a dispatch, this rank's experts, and a combine."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from moeyard.ep.api import ExpertParallel, by_key
from moeyard.ep.batch import Dispatched
from moeyard.ep.config import EPConfig, Problem
from moeyard.ep.placement import Placement
from moeyard.ep.planned_rank import PlannedRank
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.api import Activations, grouped_gemm
from moeyard.matmul.fused import scattered_product
from moeyard.moe.arguments import check_call, check_tokens
from moeyard.moe.experts import Experts, LayerSteps, empty_sum
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import check_int, check_tensor
from moeyard.runtime.device import device_info
from moeyard.runtime.operators import Operator
from moeyard.runtime.ops import planned
from moeyard.runtime.plan import Plan

# A round runs with an ExpertParallel and `operator.call`, and is planned with a PlannedRank and `plan.add`.
_Rank = ExpertParallel | PlannedRank
_Apply = Callable[..., Any]


def across_ranks(
    ep: ExpertParallel,
    placement: Placement | None,
    experts: Experts,
    x: Activations,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    out: torch.Tensor | None,
    expert_map: torch.Tensor | None,
    expected_rows: int | None,
) -> torch.Tensor:
    """A call of a layer that has `ep`. `MoE.forward` describes the arguments."""
    if is_dynamo_compiling():
        if out is None:
            out = torch.empty(x.shape, dtype=ep.config.dtype, device=ep.device)
        call = placement, experts, x, topk_ids, topk_weights, out, expert_map, expected_rows
        return _OPERATOR.traced((ep._turn, ep._key, *call), {})
    _check_for_rank(ep, experts, out, expert_map)
    return _round(ep, operator.call, placement, experts, x, topk_ids, topk_weights, out, expected_rows)


def plan_call(
    ep: ExpertParallel,
    placement: Placement | None,
    experts: Experts,
    x: Activations,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    expected_rows: int | None = None,
) -> tuple[Plan, torch.Tensor]:
    """The plan of `across_ranks`, and the stand-in of its result. It only reads `ep`."""
    _check_for_rank(ep, experts, out, expert_map)
    data = x.data if isinstance(x, QuantizedTensor) else x
    for name, tensor in (("x", data), ("topk_ids", topk_ids), ("topk_weights", topk_weights)):
        check_tensor(name, tensor, device=ep.device)
    plan = Plan(device_info(ep.device), ep.device)
    call = plan.stand_ins((ep._placement_for(placement), experts, x, topk_ids, topk_weights, out))
    rank = PlannedRank(plan, Problem(ep.config, ep.world), ep.backend, ep.rank)
    return plan, _round(rank, plan.add, *call, expected_rows)


def plan_round(
    plan: Plan,
    config: EPConfig,
    world: int,
    experts: Experts,
    x: Activations,
    ids: torch.Tensor,
    weights: torch.Tensor,
    expected_rows: int | None = None,
) -> torch.Tensor:
    """Adds all that a rank launches when it is built, and in a round. It takes stand-ins, and no device.

    `experts` are one rank's. Every rank and every placement use the same kernels.
    """
    rank = PlannedRank(plan, Problem(config, world), config.backend)
    rank.load_kernels()
    return _round(rank, plan.add, None, experts, x, ids, weights, None, expected_rows)


def run_experts(
    rank: _Rank, experts: Experts, got: Dispatched, expected_rows: int | None, apply: _Apply = operator.call
) -> torch.Tensor | None:
    """Returns what combine takes, or None if the rows have been written to their homes."""
    config = rank.config
    if expected_rows is None:
        # Its peers are taken to be as busy as this rank. An idle rank knows nothing of them, and
        # tall tiles with few rows cost less than short tiles with many.
        expected_rows = ceil_div((got.handle.tokens or config.max_tokens) * config.top_k, rank.local_experts)
    check_int("expected_rows", expected_rows, least=0)
    if config.layout == "tokens":
        received = got.tokens, got.topk_ids, got.topk_weights, got.count
        first_expert = rank.rank * rank.local_experts
        return apply(
            _by_token, experts, *received, first_expert, expected_rows, rank.combine_buffer(got.handle)
        )
    may_scatter = config.combine_mode == "scatter" and not config.combine_wire and rank.backend != "torch"
    out, homes = None, None
    if experts.fuse and may_scatter:
        homes = rank.scatter_targets(got.handle)
    else:
        out = rank.combine_buffer(got.handle)
    return apply(
        _by_expert, experts, got.tokens, got.counts, got.offsets, config.dtype, expected_rows, out, homes
    )


def _round(
    rank: _Rank,
    apply: _Apply,
    placement: Placement | None,
    experts: Experts,
    x: Activations,
    ids: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor | None,
    expected_rows: int | None,
) -> torch.Tensor:
    dtype = check_call(rank.config.hidden, (rank.config.dtype,), x, ids, weights, out, expected_rows)
    check_tokens(x, experts.weights)
    if len(experts.weights) == 2:
        got, shared = rank.dispatch(x, ids, weights, placement=placement), None
    else:  # the shared expert runs while the tokens travel
        handle = rank.dispatch_send(x, ids, weights, placement=placement)
        shared = apply(_shared_expert, experts, x, dtype)
        got = rank.dispatch_recv(handle)
    y = run_experts(rank, experts, got, expected_rows, apply)
    out = rank.combine(y, got.handle, scattered=y is None, out=out)
    return out if shared is None else apply(_add_in_place, out, shared)


def _check_for_rank(
    ep: ExpertParallel, experts: Experts, out: torch.Tensor | None, expert_map: torch.Tensor | None
) -> None:
    """What dispatch does not check. An error after it would leave the peers waiting."""
    if expert_map is not None:
        raise ValueError("expert_map came with ep, which places the experts itself; expected one")
    if (device := experts.weights[0].device) != ep.device:
        raise ValueError(f"the layer is on {device}; expected the device of its ep, {ep.device}")
    if out is not None:
        check_tensor("out", out, device=device)


def _run_operator(named: dict[str, Any], _: list[torch.Tensor]) -> None:
    del named["turn"]
    across_ranks(by_key(named.pop("ep_key")), **named)


# All ranks must make the same calls in the same order. By claiming to write its ExpertParallel's `turn`,
# a call keeps the compiler from moving it past another, and from dropping it if its result is unused.
_CALL = ("placement", "experts", "x", "topk_ids", "topk_weights", "out", "expert_map", "expected_rows")
_OPERATOR = Operator("moe_parallel", ("turn", "ep_key", *_CALL), ("turn",), empty_sum, _run_operator)


@planned
def _shared_expert(plan: Plan, experts: Experts, x: Activations, dtype: torch.dtype) -> torch.Tensor | None:
    return LayerSteps(plan, experts, dtype, after_dispatch=True).shared(x)


@planned
def _add_in_place(plan: Plan, out: torch.Tensor, addend: torch.Tensor) -> torch.Tensor:
    plan.compute(torch.Tensor.add_, out, addend)
    return out


@planned
def _by_token(
    plan: Plan,
    experts: Experts,
    rows: Activations,
    ids: torch.Tensor,
    weights: torch.Tensor,
    count: torch.Tensor,
    first_expert: int,
    expected_rows: int,
    out: torch.Tensor,
) -> torch.Tensor:
    steps = LayerSteps(plan, experts, out.dtype, after_dispatch=True)
    return steps.sort_and_sum(
        rows, ids, weights, expected_rows, first_expert=first_expert, count=count, out=out
    )


@planned
def _by_expert(
    plan: Plan,
    experts: Experts,
    rows: Activations,
    counts: torch.Tensor | None,
    offsets: torch.Tensor | None,
    dtype: torch.dtype,
    expected_rows: int,
    out: torch.Tensor | None,
    homes: torch.Tensor | None,
) -> torch.Tensor | None:
    """None if the down GEMM writes each row to its address in `homes`."""
    steps, (gate_up, down, *_) = LayerSteps(plan, experts, dtype, after_dispatch=True), experts.weights
    options = steps.options | ({"counts": counts} if offsets is None else {"offsets": offsets})
    options["expected_rows"] = expected_rows
    inner = steps.gated(rows, gate_up, experts.gate_up_bias, options)
    if homes is not None and scattered_product(plan, inner, down, homes, bias=experts.down_bias, **options):
        return None
    return plan.add(grouped_gemm, inner, down, bias=experts.down_bias, out=out, **options)
