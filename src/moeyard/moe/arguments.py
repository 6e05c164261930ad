"""Checks what an MoE layer is built from and called with."""

from collections.abc import Mapping, Sequence

import torch

from moeyard.ep.api import ExpertParallel
from moeyard.formats.numbers import format_named, partners_of
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.api import MAX_ROWS, Activations
from moeyard.matmul.weight import PackedWeight
from moeyard.moe.spec import MAX_TOP_K
from moeyard.runtime.checks import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    INDEX_DTYPES,
    check_int,
    check_no_overlap,
    check_shape,
    check_tensor,
)

_WEIGHT_NAMES = ("gate_up", "down", "shared gate_up", "shared down")


def check_pair(owner: str, gate_up: PackedWeight, down: PackedWeight, *, axes: int) -> None:
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, PackedWeight):
            raise TypeError(f"{owner}{name} is a {type(weight).__name__}; expected the result of pack_weight")
        if len(weight.shape) != axes:
            raise ValueError(f"{owner}{name} has shape {list(weight.shape)}; expected {axes} axes")
    *leading, hidden, inner = down.shape
    needed = [*leading, 2 * inner, hidden]
    if list(gate_up.shape) != needed or gate_up.device != down.device:
        raise ValueError(
            f"{owner}gate_up has shape {list(gate_up.shape)} on {gate_up.device}; "
            f"to match down, expected {needed} on {down.device}"
        )


def check_taken(argument: str, format: str, weights: Mapping[str, PackedWeight]) -> None:
    """Refuses quantized activations that one of these weights, by name, cannot multiply."""
    for name, weight in weights.items():
        if format not in (partners := partners_of(weight.record)):
            raise ValueError(
                f"{argument} is {format!r}, which {name} does not take: "
                f"{weight.format} weights multiply {', '.join(partners)}"
            )
        if weight.shape[-1] % (step := format_named(format).column_step):
            raise ValueError(
                f"{argument} is {format!r}, which needs rows of a multiple of {step}; "
                f"{name} has rows of {weight.shape[-1]}"
            )


def check_formats(
    weights: Sequence[PackedWeight], activation_format: str | None, dispatch_format: str | None
) -> None:
    """Dispatched rows go into gate_up as they arrive, and `activation_format` serves every other GEMM."""
    named = dict(zip(_WEIGHT_NAMES, weights, strict=False))
    if dispatch_format is not None:
        check_taken("ep's dispatch_format", dispatch_format, {"gate_up": named.pop("gate_up")})
    if activation_format is not None:
        format_named(activation_format, "activation_format", "activations")
        check_taken("activation_format", activation_format, named)


def check_tokens(x: Activations, weights: Sequence[PackedWeight]) -> None:
    if isinstance(x, QuantizedTensor):
        check_taken("x's format", x.format, dict(zip(_WEIGHT_NAMES[::2], weights[::2], strict=False)))


def check_ep(ep: ExpertParallel, down: PackedWeight) -> None:
    if not isinstance(ep, ExpertParallel):
        raise TypeError(f"ep is a {type(ep).__name__}; expected an ExpertParallel")
    config, (experts, hidden, _) = ep.config, down.shape
    for name, given, needed in (
        ("hidden", config.hidden, hidden),
        ("num_experts", config.num_experts, experts * ep.world - config.redundant_experts),
        ("device", ep.device, down.device),
    ):
        if given != needed:
            raise ValueError(f"ep has {name} {given}; these weights on {ep.world} ranks need {needed}")
    if config.dtype not in HALF_DTYPES or config.output_dtype != config.dtype:
        raise TypeError(
            f"ep dispatches {config.dtype} and combines {config.output_dtype}; "
            "expected torch.bfloat16 for both, or torch.float16"
        )
    if config.top_k > MAX_TOP_K:
        raise ValueError(f"ep has top_k {config.top_k}; expected at most {MAX_TOP_K}")


def check_call(
    hidden: int,
    dtypes: tuple[torch.dtype, ...],
    x: Activations,
    ids: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor | None,
    expected_rows: int | None,
) -> torch.dtype:
    """Returns the dtype of the result: that of `x` or `out`, and otherwise the first of `dtypes`."""
    if isinstance(x, QuantizedTensor):
        check_shape("x", x.shape, ("tokens", hidden))
    else:
        dtypes = (check_tensor("x", x, shape=("tokens", hidden), dtypes=dtypes).dtype,)
    check_tensor("topk_ids", ids, shape=(x.shape[0], "top_k"), dtypes=INDEX_DTYPES)
    check_tensor("topk_weights", weights, shape=ids.shape, dtypes=FLOAT_DTYPES)
    if not 1 <= ids.shape[1] <= MAX_TOP_K or ids.numel() > MAX_ROWS:
        raise ValueError(
            f"topk_ids has shape {list(ids.shape)}; expected a top_k of 1 to {MAX_TOP_K}, "
            f"and at most {MAX_ROWS} ids"
        )
    if out is not None:
        dtypes = (check_tensor("out", out, shape=x.shape, dtypes=dtypes).dtype,)
        check_no_overlap("out", out)
    if expected_rows is not None:
        check_int("expected_rows", expected_rows, least=0)
    return dtypes[0]


def check_expert_map(expert_map: torch.Tensor) -> None:
    check_tensor("expert_map", expert_map, shape=("ids",), dtypes=INDEX_DTYPES)
    if not 1 <= len(expert_map) <= MAX_ROWS:
        raise ValueError(f"expert_map has {len(expert_map)} ids; expected 1 to {MAX_ROWS}")
