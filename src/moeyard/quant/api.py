"""`quantize`: validate, allocate, choose, launch."""

import importlib
from typing import Any

import torch

from moeyard.formats.elements import E8M0
from moeyard.formats.encode import (
    SCALE_RULES,
    SMALLEST_GLOBAL_SCALE,
    allocate_quantized,
    empty_quantized,
    encode_into,
    find_global_scale,
)
from moeyard.formats.numbers import Format, format_named, variants_of
from moeyard.formats.tensor import QuantizedTensor, check_global_scale
from moeyard.quant.rows import MOST_AXES, MOST_ROWS, PIECE, may_join_rows, rows_of
from moeyard.runtime.checks import FLOAT_DTYPES, check_choice, check_int, check_limit, check_tensor
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan

_MOST_COLUMNS = 2**31 - 1


def _empty_result(
    x: torch.Tensor,
    format: str,
    group_size: int | None = None,
    global_scale: torch.Tensor | None = None,
    **_: Any,
) -> QuantizedTensor:
    global_shape = None if global_scale is None else global_scale.shape
    return empty_quantized(x.shape, target_of(format, x.dtype, group_size).key, x.device, global_shape)


@op(
    "quantize",
    empty_results=_empty_result,
    samples=imported_on_use("moeyard.quant.samples:quantize_samples"),
    compare=imported_on_use("moeyard.quant.samples:compare_quantize"),
)
def quantize(
    plan: Plan,
    x: torch.Tensor,
    format: str,
    *,
    rule: str = "floor",
    group_size: int | None = None,
    global_scale: torch.Tensor | None = None,
    backend: str | None = None,
) -> QuantizedTensor:
    """Rounds `x` (bf16, fp16 or fp32) to `format`, with scales along its last axis.

    Elements round to nearest, with ties to even, and saturate. A block (for "fp8_row", a row) that
    holds a NaN or an infinity gets a NaN scale and zero elements. Every backend gives the same bits.

    `rule` picks an MX block's scale from its largest magnitude, and does not affect "fp8_row":
    "floor" rounds that down to a power of two (OCP MX v1.0) and "ceil" rounds it up; "even" first
    rounds it to the element's precision; "rceil" takes the smallest scale at which nothing saturates.

    `group_size` is for "int4": 32 (the default), 64 or 128. Its scales are fp16 for fp16 `x`, else bf16.

    `global_scale` is for "nvfp4": fp32 that broadcasts to [..., N, 1]. By default each matrix gets the one
    that suits its largest finite magnitude. Rows whose factor is below 2^-117 or not finite become NaN.
    """
    check_tensor("x", x, dtypes=FLOAT_DTYPES)
    target = target_of(format, x.dtype, group_size)
    _check_arguments(x, target, rule, global_scale)
    backend = plan.choose_backend("quantize", backend, lambda name: _why_unsupported(name, x))
    out = allocate_quantized(
        x.shape, target.key, plan.empty, None if global_scale is None else global_scale.shape
    )
    if global_scale is not None and out.global_scale is not None:
        plan.copy(out.global_scale, global_scale)
    finds_global_scale = target.has_global_scale and global_scale is None
    if backend == "torch" or x.numel() == 0:
        if finds_global_scale:
            plan.compute(find_global_scale, out, x)
        plan.compute(encode_into, out, x, rule)
        return out

    x = plan.aligned(x)
    join = may_join_rows(target, x.shape[-1])
    if len(rows_of(x, join=join).sizes) > MOST_AXES:
        x = plan.contiguous(x)
    rows = rows_of(x, join=join)
    if target.scale is E8M0 or target.has_row_scale:
        importlib.import_module(f"moeyard.quant.{backend}.streaming").launch(plan, x, rows, out, rule)
        return out
    kernels, row_factors = importlib.import_module(f"moeyard.quant.{backend}.blocks"), None
    if finds_global_scale:
        plan.compute(torch.Tensor.fill_, out.global_scale, SMALLEST_GLOBAL_SCALE)
        kernels.raise_global_scale(plan, x, rows, out)
    if out.global_scale is not None:
        row_factors = plan.contiguous(out.global_scale.expand(*x.shape[:-1], 1))
    kernels.launch(plan, x, rows, row_factors, out)
    return out


def target_of(format: str, dtype: torch.dtype, group_size: int | None) -> Format:
    """The record to which a tensor of `dtype` is quantized."""
    named = format_named(format)
    if len(variants := variants_of(format)) == 1:
        if group_size is not None:
            raise ValueError(f"group_size is {group_size!r}, but {format} has no choice of one")
        return named
    if group_size is not None:
        check_int("group_size", group_size, least=1)
    scale_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
    by_size = {each.block: each for each in variants if each.scale_dtype == scale_dtype}
    check_choice("group_size", group_size or named.block, by_size)
    return by_size[group_size or named.block]


def _check_arguments(x: torch.Tensor, target: Format, rule: str, global_scale: torch.Tensor | None) -> None:
    check_choice("rule", rule, SCALE_RULES)
    # Formats with a row scale accept any rule, as they have in every release.
    if rule != "floor" and target.scale is not E8M0 and not target.has_row_scale:
        raise ValueError(f"rule is {rule!r}, but {target.name} has no power-of-two scales for it to pick")
    if x.dim() == 0:
        raise ValueError("x has no axes; expected at least one")
    if x.dim() == 1 and target.block_rows > 1:
        raise ValueError(f"x has one axis; {target.name} needs at least two")
    if x.shape[-1] % target.column_step:
        raise ValueError(
            f"x has shape {list(x.shape)}; {target.name} needs rows of a multiple of {target.block}"
        )
    check_limit("x", x.shape[:-1].numel(), "rows", MOST_ROWS)
    check_limit("x", x.shape[-1], "columns", _MOST_COLUMNS)
    if global_scale is not None:
        check_global_scale(global_scale, target, x.shape, x.device)


def _why_unsupported(backend: str, x: torch.Tensor) -> str | None:
    if backend == "native" and x.shape[-1] % PIECE:
        return f"it needs rows of a multiple of {PIECE} elements, and these have {x.shape[-1]}"
    return None
