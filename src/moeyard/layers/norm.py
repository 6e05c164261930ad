"""`rms_norm`: the op, its torch backend, and the wider forms that the blocks use."""

from typing import Any

import torch

from moeyard.formats.elements import FP32
from moeyard.formats.encode import allocate_quantized, empty_quantized
from moeyard.formats.numbers import FORMATS
from moeyard.layers.spec import Normed, Upcoming, WeightedSum, check_out_format, checked_eps
from moeyard.matmul.api import MAX_ROWS, Activations
from moeyard.moe import stages
from moeyard.quant.api import quantize
from moeyard.runtime.checks import HALF_DTYPES, check_limit, check_tensor
from moeyard.runtime.device import why_before_hopper
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan


def empty_rows(like: torch.Tensor, format: str | None) -> Activations:
    return like.new_empty(like.shape) if format is None else empty_quantized(like.shape, format, like.device)


def _empty_results(
    x: torch.Tensor, residual: torch.Tensor | None = None, out_format: str | None = None, **_: Any
) -> Any:
    rows = empty_rows(x, out_format)
    return rows if residual is None else (rows, residual.new_empty(x.shape))


@op(
    "layers",
    empty_results=_empty_results,
    samples=imported_on_use("moeyard.layers.samples:rms_norm_samples"),
    compare=imported_on_use("moeyard.layers.samples:compare_rows"),
)
def rms_norm(
    plan: Plan,
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    eps: float = 1e-6,
    residual: torch.Tensor | None = None,
    out_format: str | None = None,
    backend: str | None = None,
) -> Any:
    """`x * rsqrt(mean(x**2) + eps) * weight` in fp32, for `x` [tokens, hidden] in bf16 or fp16.

    With a `residual`, in x's dtype or fp32, it first rounds `x + residual` to the residual's dtype, and
    returns (the norm of that sum, the sum). With `out_format` the norm is `quantize`d.
    """
    check_rows(x, weight, residual)
    check_out_format(out_format, x.shape[1])
    result = normalize(plan, x, weight, checked_eps(eps), residual, out_format, backend)
    return result.rows if residual is None else (result.rows, result.summed)


def check_rows(x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None) -> None:
    check_weight("weight", weight)
    check_tensor("x", x, shape=("tokens", len(weight)), dtypes=[weight.dtype])
    check_limit("x", len(x), "tokens", MAX_ROWS)
    if residual is not None:
        check_residual(residual, x.shape, x.dtype)


def check_residual(residual: torch.Tensor, shape: torch.Size | None, activations: torch.dtype) -> None:
    check_tensor("residual", residual, shape=shape, dtypes=[activations, torch.float32])


def check_weight(name: str, weight: object) -> torch.Tensor:
    checked = check_tensor(name, weight, shape=("width",), dtypes=HALF_DTYPES)
    if not len(checked):
        raise ValueError(f"{name} is empty; expected at least one element")
    return checked


def normalize(
    plan: Plan,
    x: torch.Tensor | WeightedSum,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor | None,
    format: str | None,
    named: str | None,
    *,
    keeps_plain: bool = False,
    router: torch.Tensor | None = None,
    upcoming: Upcoming | None = None,
) -> Normed:
    """`rms_norm` on checked arguments. Where it pays, the result also has the product with `router`."""
    width = len(weight)
    backend = plan.choose_backend("layers", named, lambda name: _why_unsupported(name, plan, width))
    tokens = len(x.positions if isinstance(x, WeightedSum) else x)
    is_native = backend == "native" and tokens > 0
    if is_native:
        from moeyard.layers.native import norm as native

    if isinstance(x, WeightedSum) and not (is_native and native.can_sum(width, x.positions.shape[1])):
        x = summed_up(plan, x, stages.choose(plan, named, width))
    if router is not None and not (is_native and native.should_route(tokens, router)):
        router = None

    shape, dtype = (tokens, width), weight.dtype
    fused_format = format if is_native and format and FORMATS[format].scale is FP32 else None
    plain = plan.empty(shape, dtype) if keeps_plain or not fused_format else None
    rows: Any = allocate_quantized(shape, fused_format, plan.empty) if fused_format else plain
    summed = None if residual is None else plan.empty(shape, residual.dtype)
    logits = None if router is None else plan.empty((tokens, len(router)), torch.float32)
    result = Normed(rows, plain, summed, logits)

    if backend == "torch":
        plan.compute(_reference, x, residual, weight, eps, plain, summed)
    elif tokens:
        x = x if isinstance(x, WeightedSum) else plan.aligned(x)
        residual, weight = None if residual is None else plan.aligned(residual), plan.aligned(weight)
        if is_native:
            router = None if router is None else plan.aligned(plan.contiguous(router))
            native.launch(plan, x, residual, weight, eps, router, result, upcoming)
        else:
            from moeyard.layers.triton import norm as portable

            assert isinstance(x, torch.Tensor)
            portable.launch(plan, x, residual, weight, eps, rows, summed)
    if format and not fused_format:
        return result._replace(rows=plan.add(quantize, rows, format, backend=backend))
    return result


def summed_up(plan: Plan, x: WeightedSum, backend: str) -> torch.Tensor:
    return stages.weighted_sum(plan, x.terms, x.positions, x.weights, backend, addend=x.addend)


def _why_unsupported(backend: str, plan: Plan, width: int) -> str | None:
    step, most = stages.NATIVE_WIDTH_STEP, stages.NATIVE_MAX_WIDTH
    if width > most:
        return f"rows are {width} wide; it takes up to {most}"
    if backend != "native":
        return None
    return (
        f"rows are {width} wide; it takes multiples of {step}"
        if width % step
        else why_before_hopper(plan.info)
    )


def _reference(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    out: torch.Tensor,
    summed: torch.Tensor | None,
) -> None:
    if residual is not None:
        x = torch.add(x, residual, out=summed)
    wide = x.float()
    out.copy_(wide * torch.rsqrt(wide.square().mean(dim=1, keepdim=True) + eps) * weight.float())
