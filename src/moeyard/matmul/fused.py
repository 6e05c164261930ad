"""Products that also do a step of the MoE layer, as they load or store. Only the native backend has them.

Each takes the options of `grouped_gemm`, or of `gemm` without offsets and counts. Where one cannot fuse,
the caller learns that before any launch, and takes the steps one by one.
"""

from typing import Any

import torch

from moeyard.matmul.api import Activations, launch, prepare, resolve_backend
from moeyard.matmul.layouts import HOPPER, STRIP_ROWS
from moeyard.matmul.space import Gate, Operands, Output, Problem
from moeyard.matmul.weight import PackedWeight
from moeyard.runtime.checks import check_tensor
from moeyard.runtime.plan import Plan


def gated_product(
    plan: Plan, a: Activations, w: PackedWeight, gate: Gate, **options: Any
) -> torch.Tensor | None:
    """The activation of a product whose weight has its gate rows first and then its up rows."""
    if w.shape[-2] % (2 * STRIP_ROWS) or not (call := _native_call(plan, a, w, "gated", **options)):
        return None
    problem, operands, out = call
    launch(plan, problem, operands._replace(gate=gate), "native", None)
    return out


def can_gather(plan: Plan, a_format: str, w: PackedWeight, backend: str | None) -> bool:
    """Whether `gathered_gated_product` serves such activations."""
    if w.shape[-2] % (2 * STRIP_ROWS) or not _runs_natively(plan, w, backend):
        return False
    from moeyard.matmul.native.route import route_for

    return not route_for(_any_problem(a_format, w)).widen


def gathered_gated_product(
    plan: Plan,
    a: Activations,
    sources: torch.Tensor,
    w: PackedWeight,
    gate: Gate,
    *,
    offsets: torch.Tensor,
    expected_rows: int,
    backend: str | None = None,
    **options: Any,
) -> torch.Tensor:
    """`gated_product(a[sources], ...)`, with no copy of those rows. Ask `can_gather` first.

    The kernel trusts `sources`, which is int32, up to `offsets[-1]`.
    """
    rows = len(sources)
    out = plan.empty((rows, w.shape[-2] // 2), options["out_dtype"])
    # `prepare` matches the result's rows to those of `a`, so it gets a result that no kernel will see.
    unused = torch.empty((a.shape[0], out.shape[1]), dtype=out.dtype, device=out.device)
    problem, operands, _ = prepare(
        plan, a, w, grouping="offsets", row_index=offsets, output="gated", out=unused, **options
    )
    problem = problem._replace(m=rows, expected_rows=max(1, min(expected_rows, rows)), gathered=True)
    launch(
        plan, problem, operands._replace(out=out[None], gate=gate, sources=sources), backend or "native", None
    )
    return out


def scattered_product(
    plan: Plan, a: Activations, w: PackedWeight, row_addresses: torch.Tensor, **options: Any
) -> bool:
    """Stores each row of the product at its own address, aligned to 8 bytes. Address 0 skips a row."""
    if not (call := _native_call(plan, a, w, "scattered", **options)):
        return False
    problem, operands, out = call
    check_tensor("row_addresses", row_addresses, shape=out.shape[:-1], dtypes=(torch.int64,))
    launch(
        plan,
        problem,
        operands._replace(row_addresses=row_addresses.view(operands.out.shape[:2])),
        "native",
        None,
    )
    return True


def _native_call(
    plan: Plan,
    a: Activations,
    w: PackedWeight,
    output: Output,
    *,
    offsets: torch.Tensor | None = None,
    counts: torch.Tensor | None = None,
    backend: str | None = None,
    **options: Any,
) -> tuple[Problem, Operands, torch.Tensor] | None:
    if not _runs_natively(plan, w, backend):
        return None
    if offsets is not None:
        options |= {"grouping": "offsets", "row_index": offsets}
    elif counts is not None:
        options |= {"grouping": "counts", "row_index": counts}
    return prepare(plan, a, w, output=output, **options)


def _runs_natively(plan: Plan, w: PackedWeight, backend: str | None) -> bool:
    return w.layout is HOPPER and resolve_backend(_any_problem("bf16", w), plan.info, backend) == "native"


def _any_problem(a_format: str, w: PackedWeight) -> Problem:
    """For questions that the sizes do not bear on."""
    formats = a_format, w.record.key, torch.bfloat16, w.layout.name, w.scale_range
    return Problem(1, w.shape[-2], w.shape[-1], 1, "dense", 1, *formats, batch_invariant=False)
