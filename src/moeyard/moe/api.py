"""`route` and `swiglu`: validate, choose, launch."""

from typing import Any, overload

import torch

from moeyard.formats.encode import empty_quantized
from moeyard.formats.numbers import format_named
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.api import MAX_ROWS, Activations
from moeyard.matmul.weight import MAX_EXPERTS, MAX_N
from moeyard.moe import stages
from moeyard.moe.spec import MAX_GROUPS, MAX_TOP_K, SCORINGS, RoutingRule, activation_named
from moeyard.runtime.checks import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_int,
    check_limit,
    check_number,
    check_tensor,
)
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan


def _empty_routing(logits: torch.Tensor, top_k: int, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _empty_activation(h: torch.Tensor, out_format: str | None = None, **_: Any) -> Activations:
    shape = (*h.shape[:-1], h.shape[-1] // 2)
    return h.new_empty(shape) if out_format is None else empty_quantized(shape, out_format, h.device)


@op("moe", empty_results=_empty_routing, samples=imported_on_use("moeyard.moe.samples:route_samples"))
def route(
    plan: Plan,
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    ids: torch.Tensor | None = None,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `top_k` experts (int32) and their weights (fp32), best first, ties to the lower id.

    `logits` [tokens, experts] become scores by "softmax", "sigmoid" or "sqrtsoftplus". `bias` [experts]
    is added for the choice, and not to the weights. With `groups`, only the best `top_groups` runs of
    neighbouring experts compete: a group counts its best score under softmax, and otherwise its best two.
    The chosen scores are divided by their sum if `normalize`, and multiplied by `scale`.

    A NaN score is chosen first, so that it shows in the weights. Chosen ids are always valid and distinct.

    `ids` [tokens, top_k] takes the place of the choice, and keeps its order. A repeated id counts twice.
    One that names no expert comes back as -1, with weight 0.
    """
    check_tensor("logits", logits, shape=("tokens", "experts"), dtypes=FLOAT_DTYPES)
    tokens, experts = logits.shape
    check_limit("logits", tokens, "tokens", MAX_ROWS)
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"logits has {experts} experts; expected 1 to {MAX_EXPERTS}")
    rule = checked_rule(experts, top_k, scoring, bias, groups, top_groups, normalize, scale)
    if ids is not None:
        check_tensor("ids", ids, shape=(tokens, top_k), dtypes=INDEX_DTYPES)
        if bias is not None or rule.groups > 1:
            unused = "top_groups" if bias is None else "bias"
            raise ValueError(f"{unused} came with ids, which leave no choice for it to steer; expected one")
    return stages.pick_experts(plan, logits, top_k, bias, ids, rule, stages.choose(plan, backend))


def checked_rule(
    experts: int,
    top_k: int,
    scoring: str,
    bias: torch.Tensor | None,
    groups: int,
    top_groups: int | None,
    normalize: bool,
    scale: float,
) -> RoutingRule:
    """Checks the options of `route`."""
    check_choice("scoring", scoring, SCORINGS)
    if bias is not None:
        check_tensor("bias", bias, shape=(experts,), dtypes=FLOAT_DTYPES)
    check_int("groups", groups, least=1, most=MAX_GROUPS)
    if experts % groups:
        raise ValueError(f"groups is {groups}; expected a divisor of the {experts} experts")
    top_groups = groups if top_groups is None else top_groups
    check_int("top_groups", top_groups, least=1, most=groups)
    if top_groups == groups:
        groups = top_groups = 1
    elif scoring != "softmax" and experts == groups:
        raise ValueError(f"groups is {groups}; {scoring} scoring needs at least two experts in each")
    check_int("top_k", top_k, least=1, most=min(MAX_TOP_K, experts // groups * top_groups))
    return RoutingRule(scoring, groups, top_groups, bool(normalize), check_number("scale", scale))


@overload
def swiglu(
    h: torch.Tensor,
    *,
    out_format: None = ...,
    activation: str = ...,
    limit: float | None = ...,
    counts: torch.Tensor | None = ...,
    backend: str | None = ...,
) -> torch.Tensor: ...
@overload
def swiglu(
    h: torch.Tensor,
    *,
    out_format: str,
    activation: str = ...,
    limit: float | None = ...,
    counts: torch.Tensor | None = ...,
    backend: str | None = ...,
) -> QuantizedTensor: ...
@op(
    "moe",
    empty_results=_empty_activation,
    samples=imported_on_use("moeyard.moe.samples:swiglu_samples"),
    compare=imported_on_use("moeyard.moe.samples:compare_swiglu"),
)
def swiglu(
    plan: Plan,
    h: torch.Tensor,
    *,
    out_format: str | None = None,
    activation: str = "swiglu",
    limit: float | None = None,
    counts: torch.Tensor | None = None,
    backend: str | None = None,
) -> Activations:
    """`silu(gate) * up`, computed in fp32, for `h` [..., 2I] in bf16 or fp16 with the gate half first.

    `activation="gpt_oss"` is `gate * sigmoid(1.702 * gate) * (up + 1)`. `limit` first caps the gate and
    clamps up; it is 7 for "gpt_oss" unless given. With `out_format` the result is `quantize`d.

    `counts` says on the device how many rows are in use: one for each expert of `h` [experts, capacity, 2I],
    or a single one, such as `offsets[-1:]`, for `h` [rows, 2I]. The other rows of the result hold anything.
    """
    check_tensor("h", h, dtypes=HALF_DTYPES)
    step = 2 if out_format is None else 2 * format_named(out_format, "out_format", "activations").column_step
    if h.dim() == 0 or h.shape[-1] % step:
        raise ValueError(f"h has shape {list(h.shape)}; expected rows of a multiple of {step}")
    check_limit("h", h.shape[:-1].numel(), "rows", MAX_ROWS)
    check_limit("h", h.shape[-1], "columns", MAX_N)
    if counts is not None:
        if h.dim() not in (2, 3):
            raise ValueError(f"h has shape {list(h.shape)}; with counts, expected two or three axes")
        groups = len(h) if h.dim() == 3 else 1
        check_limit("h", groups, "experts", MAX_EXPERTS)
        check_tensor("counts", counts, shape=(groups,), dtypes=INDEX_DTYPES)
    chosen = stages.choose(plan, backend, h.shape[-1] // 2)
    return stages.activate(
        plan, h, activation_named(activation, limit), chosen, counts=counts, format=out_format
    )
