"""The MoE block: a norm, the router, the experts, and their sum with the next norm."""

from typing import Any, NamedTuple

import torch

from moeyard.layers.block import Block, check_call, empty_results, finish
from moeyard.layers.norm import check_weight, normalize
from moeyard.layers.spec import Normed, WeightedSum, checked_eps
from moeyard.matmul.api import MAX_ROWS, Activations, gemm
from moeyard.matmul.weight import PackedWeight, pack_weight
from moeyard.moe import stages
from moeyard.moe.api import checked_rule
from moeyard.moe.experts import Experts, LayerSteps
from moeyard.moe.holder import MirroredHolder
from moeyard.moe.layer import MoE
from moeyard.moe.spec import MAX_TOP_K, RoutingRule, SortedRows
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import check_int, check_limit, check_number, check_tensor
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan

# With more tokens, the routed experts push the stacked ones out of L2 before their turn.
_MOST_PREFETCHING_TOKENS = 4
_WIDEST_FOR_STACKED = 16  # a wider tile would slow the routed experts, which have few rows


class Routed(NamedTuple):
    """A block's weights and options, which `MoEBlock` describes."""

    norm: torch.Tensor
    router: torch.Tensor  # for the norm's kernel
    packed_router: PackedWeight  # the same, for a GEMM
    bias: torch.Tensor | None
    experts: Experts
    top_k: int
    rule: tuple[Any, ...]  # the options of `route`, in the order of a RoutingRule's fields
    eps: float
    backend: str | None  # in place of that of `experts`


@op(
    "layers",
    empty_results=empty_results,
    device_of="block",
    samples=imported_on_use("moeyard.layers.samples:moe_block_samples"),
    compare=imported_on_use("moeyard.layers.samples:compare_blocks"),
)
def moe_block(
    plan: Plan,
    block: Routed,
    x: torch.Tensor,
    residual: torch.Tensor,
    *,
    next_norm: torch.Tensor | None = None,
    out_format: str | None = None,
) -> tuple[Any, torch.Tensor]:
    """A call of a block. `MoEBlock.forward` describes the arguments."""
    check_call(block.norm, x, residual, next_norm, out_format)
    rule = _checked_routing(block)
    plan.has_final_weights = True
    experts, backend = block.experts._replace(backend=block.backend), block.backend
    all_experts, shared_weights = experts.weights[1].shape[0], experts.weights[2:]
    slots = block.top_k + all_experts - len(block.router)
    check_limit("x", len(x), "tokens", MAX_ROWS // slots)
    expected_rows = ceil_div(len(x) * slots, all_experts)
    if all_experts > len(block.router):  # a stacked expert has every token, and each tile reads it anew
        expected_rows = max(expected_rows, min(len(x) // 2, _WIDEST_FOR_STACKED))
    steps = LayerSteps(plan, experts, x.dtype)

    normed, logits = _norm_and_logits(plan, block, x, residual)
    # The routed GEMMs learn their experts too late to prefetch. So each GEMM of a separate shared expert
    # comes right after a small kernel, and fetches its weights while that one leaves the memory idle.
    inner = steps.gated(normed.rows, shared_weights[0], None, steps.options) if shared_weights else None
    placed, weights = _route_and_sort(plan, block, rule, steps, normed.rows, logits, expected_rows)
    addend = None if inner is None else plan.add(gemm, inner, shared_weights[1], **steps.options)
    terms = WeightedSum(steps.multiply(placed, expected_rows), placed.positions, weights, addend)
    return finish(plan, terms, normed.summed, next_norm, block.eps, out_format, backend)


def _checked_routing(block: Routed) -> RoutingRule:
    """A block's attributes may have been set since it was built."""
    check_tensor("router", block.router, shape=("experts", len(block.norm)), dtypes=[block.norm.dtype])
    routed, (all_experts, hidden, _) = len(block.router), block.experts.weights[1].shape
    check_tensor("norm", block.norm, shape=(hidden,))
    check_int("the count of experts", all_experts, least=routed)
    scoring, *others = block.rule
    rule = checked_rule(routed, block.top_k, scoring, block.bias, *others)
    check_int("top_k + stacked_shared", block.top_k + all_experts - routed, least=1, most=MAX_TOP_K)
    return rule


def _norm_and_logits(
    plan: Plan, block: Routed, x: torch.Tensor, residual: torch.Tensor
) -> tuple[Normed, torch.Tensor]:
    """The router reads the rows before they are quantized."""
    format, invariant = block.experts.activation_format, block.experts.batch_invariant
    router = None if invariant else block.router  # the two ways add in different orders
    # Every token takes the stacked shared experts, so their weights can be fetched before the choice.
    gate_up, down = (each.storage.data[len(block.router) :] for each in block.experts.weights[:2])
    is_few = len(x) <= _MOST_PREFETCHING_TOKENS
    extras: dict[str, Any] = {"router": router, "upcoming": (gate_up, down) if len(down) and is_few else None}
    normed = normalize(
        plan, x, block.norm, block.eps, residual, format, block.backend, keeps_plain=True, **extras
    )
    if normed.logits is not None:
        return normed, normed.logits
    assert normed.plain is not None
    options: dict[str, Any] = {"backend": block.backend, "batch_invariant": invariant}
    return normed, plan.add(gemm, normed.plain, block.packed_router, out_dtype=torch.float32, **options)


def _route_and_sort(
    plan: Plan,
    block: Routed,
    rule: RoutingRule,
    steps: LayerSteps,
    rows: Activations,
    logits: torch.Tensor,
    expected_rows: int,
) -> tuple[SortedRows, torch.Tensor]:
    """The sorted rows, and each token's weights. Its last slots are the stacked shared experts'."""
    (tokens, routed), all_experts = logits.shape, block.experts.weights[1].shape[0]
    shared = all_experts - routed
    bias = None if block.bias is None else plan.contiguous(block.bias)
    shape, is_native = (tokens, block.top_k + shared), steps.backend == "native" and tokens > 0
    if is_native:
        from moeyard.moe.native import route_and_sort

    if is_native and route_and_sort.should_sort(tokens, routed) and steps.gathers(rows, expected_rows):
        indices = (plan.empty(each, torch.int32) for each in ([all_experts + 1], shape, [tokens * shape[1]]))
        placed, weights = SortedRows(rows, *indices), plan.empty(shape, torch.float32)
        route_and_sort.launch(plan, logits, bias, rule, shared, weights, placed)
        return placed, weights

    if not shared:
        ids, weights = stages.pick_experts(plan, logits, block.top_k, bias, None, rule, steps.backend)
        return steps.sort(rows, ids, expected_rows), weights
    ids, weights = plan.empty(shape, torch.int32), plan.empty(shape, torch.float32)
    if is_native:
        route_and_sort.launch(plan, logits, bias, rule, shared, weights, ids)
    else:
        chosen = stages.pick_experts(plan, logits, block.top_k, bias, None, rule, steps.backend)
        plan.compute(_add_shared_slots, *chosen, routed, ids, weights)
    return steps.sort(rows, ids, expected_rows), weights


def _add_shared_slots(
    chosen: torch.Tensor, chosen_weights: torch.Tensor, routed: int, ids: torch.Tensor, weights: torch.Tensor
) -> None:
    top_k = chosen.shape[1]
    ids[:, :top_k], weights[:, :top_k] = chosen, chosen_weights
    ids[:, top_k:] = torch.arange(routed, routed + ids.shape[1] - top_k, device=ids.device)
    weights[:, top_k:].fill_(1)


class MoEBlock(Block):
    """A norm, a router [E, H] in the norm's dtype, and an `MoE` without `ep`, whose options serve all three.

    `top_k` and the options after it are those of `route`. `experts` may end with `stacked_shared` more than
    the router's, which every token passes through with weight 1, in the same launches as the rest.
    """

    op = staticmethod(moe_block)
    norm: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        norm: torch.Tensor,
        router: torch.Tensor,
        experts: MoE,
        *,
        eps: float = 1e-6,
        stacked_shared: int = 0,
        top_k: int,
        scoring: str = "softmax",
        bias: torch.Tensor | None = None,
        groups: int = 1,
        top_groups: int | None = None,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        _check_experts(experts)
        device = experts.down.packed.device
        check_tensor("norm", check_weight("norm", norm), shape=(experts.hidden,), device=device)
        check_int("stacked_shared", stacked_shared, least=0, most=experts.experts - 1)
        routed = experts.experts - stacked_shared
        check_tensor("router", router, shape=(routed, experts.hidden), dtypes=[norm.dtype], device=device)
        self.hold(norm=norm, bias=None if bias is None else check_tensor("bias", bias, device=device))
        self.router, self.experts = MirroredHolder(pack_weight(router), router.dtype), experts
        self.top_k, self.scoring, self.groups, self.top_groups = top_k, scoring, groups, top_groups
        self.normalize, self.scale, self.eps = bool(normalize), check_number("scale", scale), checked_eps(eps)
        _checked_routing(self.description())

    @property
    def backend(self) -> str | None:
        return self.experts.backend

    def forward(
        self,
        x: torch.Tensor,
        residual: torch.Tensor,
        *,
        next_norm: torch.Tensor | None = None,
        out_format: str | None = None,
    ) -> tuple[Any, torch.Tensor]:
        """Adds `x` to `residual`, both [tokens, H], and returns (the experts' result, that sum).

        With `next_norm` it returns what `rms_norm` would make of those two, with `out_format`.
        """
        return moe_block(self.description(), x, residual, next_norm=next_norm, out_format=out_format)

    def description(self) -> Routed:
        weights = self.norm, self.router.plain, self.router.packed, self.bias
        experts = _check_experts(self.experts).description()  # hooks come and go
        rule = self.scoring, self.groups, self.top_groups, self.normalize, self.scale
        return Routed(*weights, experts, self.top_k, rule, self.eps, experts.backend)


def _check_experts(experts: object) -> MoE:
    """A block takes the layer's weights and options, and never calls it."""
    if not isinstance(experts, MoE):
        raise TypeError(f"experts is a {type(experts).__name__}; expected an MoE")
    if experts.ep is not None:
        extra = "an ep"
    elif experts._forward_hooks or experts._forward_pre_hooks:
        extra = "a forward hook"
    elif "forward" in vars(experts) or type(experts).forward is not MoE.forward:
        extra = "a forward of its own"
    else:
        return experts
    raise ValueError(f"experts has {extra}, which a block does not take; call rms_norm, route and the MoE")
