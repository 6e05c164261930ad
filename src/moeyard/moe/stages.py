"""The layer's own stages, on arguments that are already checked: allocate and launch."""

import functools
import importlib

import torch

from moeyard.formats.elements import FP32
from moeyard.formats.encode import allocate_quantized
from moeyard.formats.numbers import FORMATS
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.api import Activations
from moeyard.matmul.space import Gate
from moeyard.moe import reference
from moeyard.moe.spec import RoutingRule, SortedRows
from moeyard.quant.api import quantize
from moeyard.runtime.device import why_before_hopper
from moeyard.runtime.plan import Plan

# The native kernels move 8 elements at a time, and hold a whole row in a block's registers.
NATIVE_WIDTH_STEP = 8
NATIVE_MAX_WIDTH = 32768


def choose(plan: Plan, named: str | None, *widths: int) -> str:
    """The backend for stages that handle rows of these widths."""

    def why_unsupported(backend: str) -> str | None:
        if backend != "native":
            return None
        if reason := why_before_hopper(plan.info):
            return reason
        for width in widths:
            if width % NATIVE_WIDTH_STEP or width > NATIVE_MAX_WIDTH:
                return (
                    f"rows are {width} wide; it takes multiples of {NATIVE_WIDTH_STEP} to {NATIVE_MAX_WIDTH}"
                )
        return None

    return plan.choose_backend("moe", named, why_unsupported)


def pick_experts(
    plan: Plan,
    logits: torch.Tensor,
    top_k: int,
    bias: torch.Tensor | None,
    given: torch.Tensor | None,
    rule: RoutingRule,
    backend: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    """With `given` ids it only weighs them."""
    ids = plan.empty((len(logits), top_k), torch.int32)
    weights = plan.empty(ids.shape, torch.float32)
    if len(logits):
        logits = logits if logits.stride(1) == 1 else plan.contiguous(logits)
        bias, given = (None if each is None else plan.contiguous(each) for each in (bias, given))
        _launch(plan, backend, "route", logits, bias, given, rule, ids, weights)
    return ids, weights


def sort_by_expert(
    plan: Plan,
    x: Activations,
    topk_ids: torch.Tensor,
    experts: range,
    backend: str,
    *,
    count: torch.Tensor | None = None,
    format: str | None = None,
    move: bool = True,
    expert_map: torch.Tensor | None = None,
    capacity: int = 0,
) -> SortedRows:
    """Copies each token once for each of its ids that is in `experts`, quantized to `format` if named.

    Without `move`, which only the native backend allows, it lists each row's token instead of copying it.
    Tokens from `count` on are ignored, and their positions are not written. With `expert_map`, each id
    is first looked up in it. The result has room for at least `capacity` rows.
    """
    capacity = max(capacity, topk_ids.numel())
    if format is not None and isinstance(x, torch.Tensor) and not _quantizes_itself(backend, format):
        x = plan.add(quantize, x, format, backend=backend)
    shape = (capacity if move else len(topk_ids), x.shape[1])
    rows: Activations
    if isinstance(x, QuantizedTensor):
        x = QuantizedTensor(plan.aligned(x.data), plan.contiguous(x.scales), x.format)
        rows = allocate_quantized(shape, x.format, plan.empty) if move else x
    elif format is None:
        x = plan.aligned(x)
        rows = plan.empty(shape, x.dtype) if move else x
    else:
        x, rows = plan.aligned(x), allocate_quantized(shape, format, plan.empty)
    indices = functools.partial(plan.empty, dtype=torch.int32)
    offsets = indices([len(experts) + 1])
    result = SortedRows(rows, offsets, indices(topk_ids.shape), None if move else indices([capacity]))
    if topk_ids.numel():
        _launch(
            plan,
            backend,
            "sort_by_expert",
            x,
            plan.contiguous(topk_ids),
            count,
            experts.start,
            expert_map,
            result,
        )
    else:
        plan.compute(torch.Tensor.zero_, offsets)
    return result


def activate(
    plan: Plan,
    h: torch.Tensor,
    activation: Gate,
    backend: str,
    *,
    counts: torch.Tensor | None = None,
    format: str | None = None,
) -> Activations:
    """[..., 2I] to [..., I]. With `counts`, the rows form that many equal groups, each used only so far."""
    shape = (*h.shape[:-1], h.shape[-1] // 2)
    fused = format is not None and _quantizes_itself(backend, format) and h.numel() > 0
    out = allocate_quantized(shape, format, plan.empty) if format and fused else plan.empty(shape, h.dtype)
    if h.numel():
        grouped = plan.aligned(plan.reshaped(h, 1 if counts is None else len(counts), -1, h.shape[-1]))
        target = out.view(*grouped.shape[:2], -1) if isinstance(out, torch.Tensor) else out
        _launch(
            plan,
            backend,
            "swiglu",
            grouped,
            None if counts is None else plan.contiguous(counts),
            activation,
            target,
        )
    if format is not None and isinstance(out, torch.Tensor):
        return plan.add(quantize, out, format, backend=backend)
    return out


def weighted_sum(
    plan: Plan,
    y: torch.Tensor,
    positions: torch.Tensor,
    weights: torch.Tensor,
    backend: str,
    *,
    addend: torch.Tensor | None = None,
    count: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token before `count`: `addend`, plus its rows of `y` times its weights, in fp32 and in order.

    `y`, `addend` and `out` are dense, and of one dtype.
    """
    if out is None:
        out = plan.empty((len(positions), y.shape[1]), y.dtype)
    if out.numel():
        _launch(plan, backend, "weighted_sum", y, positions, plan.contiguous(weights), addend, count, out)
    return out


def _quantizes_itself(backend: str, format: str) -> bool:
    return backend == "native" and FORMATS[format].scale is FP32


def _launch(plan: Plan, backend: str, stage: str, *arguments: object) -> None:
    """Each backend has a function of the stage's name. It is imported only once it is used."""
    if backend == "torch":
        plan.compute(getattr(reference, stage), *arguments)
    else:
        getattr(importlib.import_module(f"moeyard.moe.{backend}"), stage)(plan, *arguments)
