"""`quantize`: validate, allocate, choose, launch."""

import torch

from moeyard.formats.encode import (
    SCALE_RULES,
    allocate_quantized,
    empty_quantized,
    encode_into,
    find_global_scale,
)
from moeyard.formats.numbers import format_named
from moeyard.formats.tensor import QuantizedTensor
from moeyard.quant.rows import MOST_AXES, MOST_ROWS, PIECE, rows_of
from moeyard.runtime.checks import FLOAT_DTYPES, check_choice, check_limit, check_tensor
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan

_MOST_COLUMNS = 2**31 - 1


@op(
    "quantize",
    empty_results=lambda x, format, **_: empty_quantized(x.shape, format, x.device),
    samples=imported_on_use("moeyard.quant.samples:quantize_samples"),
    compare=imported_on_use("moeyard.quant.samples:compare_quantize"),
)
def quantize(
    plan: Plan, x: torch.Tensor, format: str, *, rule: str = "floor", backend: str | None = None
) -> QuantizedTensor:
    """Rounds `x` (bf16, fp16 or fp32) to `format`, with scales along its last axis.

    Elements round to nearest, with ties to even, and saturate. A block (for "fp8_row", a row) that
    holds a NaN or an infinity gets a NaN scale and zero elements. Every backend gives the same bits.

    `rule` picks an MX block's scale from its largest magnitude, and does not affect "fp8_row":
    "floor" rounds that down to a power of two (OCP MX v1.0) and "ceil" rounds it up; "even" first
    rounds it to the element's precision; "rceil" takes the smallest scale at which nothing saturates.
    """
    check_tensor("x", x, dtypes=FLOAT_DTYPES)
    target = format_named(format)
    check_choice("rule", rule, SCALE_RULES)
    if x.dim() == 0:
        raise ValueError("x has no axes; expected at least one")
    if x.shape[-1] % target.column_step:
        raise ValueError(f"x has shape {list(x.shape)}; {format} needs rows of a multiple of {target.block}")
    check_limit("x", x.shape[:-1].numel(), "rows", MOST_ROWS)
    check_limit("x", x.shape[-1], "columns", _MOST_COLUMNS)
    backend = plan.choose_backend("quantize", backend, lambda name: _why_unsupported(name, x))
    out = allocate_quantized(x.shape, format, plan.empty)
    if target.has_global_scale:
        plan.compute(find_global_scale, out, x)
    if backend == "torch" or x.numel() == 0:
        plan.compute(encode_into, out, x, rule)
        return out

    x = plan.aligned(x)
    rows = rows_of(x, join=not target.has_row_scale)
    if len(rows.sizes) > MOST_AXES:
        x = plan.contiguous(x)
        rows = rows_of(x, join=not target.has_row_scale)
    if backend == "native":
        from moeyard.quant.native.streaming import launch
    else:
        from moeyard.quant.triton.streaming import launch
    launch(plan, x, rows, out, rule)
    return out


def _why_unsupported(backend: str, x: torch.Tensor) -> str | None:
    if backend == "native" and x.shape[-1] % PIECE:
        return f"it needs rows of a multiple of {PIECE} elements, and these have {x.shape[-1]}"
    return None
