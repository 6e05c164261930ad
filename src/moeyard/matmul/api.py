"""`gemm` and `grouped_gemm`: validate, allocate, choose, launch."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from moeyard.formats.numbers import HALF_FORMATS, check_pair, format_named
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul import captured, reference, selection
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.space import Config, Grouping, Operands, Output, Problem
from moeyard.matmul.weight import PackedWeight
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.backends import choose_backend, why_unavailable
from moeyard.runtime.checks import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_int,
    check_limit,
    check_shape,
    check_tensor,
    repeats_elements,
)
from moeyard.runtime.device import DeviceInfo
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan, TorchCall, memory_of

Activations = torch.Tensor | QuantizedTensor
MAX_ROWS = 1 << 24  # over all experts


def _empty_product(
    a: Activations, w: PackedWeight, out: torch.Tensor | None = None, out_dtype: Any = None, **_: Any
) -> torch.Tensor:
    if out is not None:
        return out
    return torch.empty((*a.shape[:-1], w.shape[-2]), dtype=out_dtype or torch.bfloat16, device=w.device)


@op(
    "gemm",
    empty_results=_empty_product,
    device_of="w",
    samples=imported_on_use("moeyard.matmul.samples:gemm_samples"),
)
def gemm(
    plan: Plan,
    a: Activations,
    w: PackedWeight,
    *,
    bias: torch.Tensor | None = None,
    expected_rows: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> torch.Tensor:
    """`a @ w.T + bias`, for `a` [..., K], `w` [N, K] and `bias` [N].

    The result is bf16, unless `out_dtype` or `out` says otherwise. With `expected_rows` the kernel is
    chosen as for that many rows, so that calls of many sizes can share one.
    """
    if isinstance(a, Activations) and len(a.shape) not in (0, 2):
        _check_weight(w, "dense")
        check_shape("a", a.shape, (*a.shape[:-1], w.shape[-1]))
        out = _checked_output(plan, out, out_dtype, (*a.shape[:-1], w.shape[0]))
        rows = plan.reshaped(out, a.shape[:-1].numel(), w.shape[0])
        options: dict[str, Any] = {"backend": backend, "batch_invariant": batch_invariant, "config": config}
        plan.add(gemm, _as_rows(plan, a), w, bias=bias, expected_rows=expected_rows, out=rows, **options)
        return out if memory_of(rows) is memory_of(out) else plan.copy(out, rows.view(out.shape))
    problem, operands, out = prepare(
        plan, a, w, bias=bias, out_dtype=out_dtype, out=out, batch_invariant=batch_invariant
    )
    chosen_for = problem
    if expected_rows is not None:
        check_int("expected_rows", expected_rows, least=0, most=MAX_ROWS)
        chosen_for = problem._replace(m=expected_rows or 1, expected_rows=expected_rows or 1)
    launch(plan, problem, operands, backend, config, chosen_for)
    return out


@op(
    "gemm",
    empty_results=_empty_product,
    device_of="w",
    samples=imported_on_use("moeyard.matmul.samples:grouped_gemm_samples"),
    compare=imported_on_use("moeyard.matmul.samples:compare_grouped_gemm"),
)
def grouped_gemm(
    plan: Plan,
    a: Activations,
    w: PackedWeight,
    *,
    offsets: torch.Tensor | None = None,
    counts: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    expected_rows: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> torch.Tensor:
    """Multiplies each expert's rows by its own matrix of `w` [E, N, K], and adds its `bias` [E, N].

    With `offsets` [E + 1], `a` is [rows, K] and expert e has rows offsets[e] to offsets[e + 1].
    With `counts` [E], `a` is [E, capacity, K] and expert e has the first counts[e] rows of a[e].
    Other rows of the result are not written. `expected_rows` is the typical count for one expert;
    it guides the choice of kernel and nothing else.
    """
    if (offsets is None) == (counts is None):
        raise ValueError("grouped_gemm takes exactly one of offsets and counts")
    problem, operands, out = prepare(
        plan,
        a,
        w,
        grouping="counts" if offsets is None else "offsets",
        row_index=counts if offsets is None else offsets,
        bias=bias,
        expected_rows=expected_rows,
        out_dtype=out_dtype,
        out=out,
        batch_invariant=batch_invariant,
    )
    launch(plan, problem, operands, backend, config)
    return out


def prepare(
    plan: Plan,
    a: Activations,
    w: PackedWeight,
    *,
    grouping: Grouping = "dense",
    row_index: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    expected_rows: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
    output: Output = "plain",
) -> tuple[Problem, Operands, torch.Tensor]:
    """Checks a call's arguments, and returns what a backend takes and the tensor that it will fill."""
    _check_weight(w, grouping)
    *expert_axis, n, k = w.shape
    experts = expert_axis[0] if expert_axis else 1
    data, scales, a_format = _split_activations(
        a, (experts, "capacity", k) if grouping == "counts" else ("M", k)
    )
    check_pair(a_format, w.record)
    m = data.shape[-2]
    if row_index is not None:
        length = experts + (grouping == "offsets")
        row_index = plan.contiguous(check_tensor(grouping, row_index, shape=(length,), dtypes=INDEX_DTYPES))
    if bias is not None:
        check_tensor("bias", bias, shape=(*expert_axis, n), dtypes=FLOAT_DTYPES)
        bias = plan.contiguous(bias).view(experts, n)
    if expected_rows is None:
        expected_rows = ceil_div(m, experts) if grouping == "offsets" else m
    check_int("expected_rows", expected_rows, least=0)
    columns = n if output == "plain" else n // 2 if output == "gated" else 0
    out = _checked_output(plan, out, out_dtype, (*data.shape[:-1], columns))

    expected_rows = max(1, min(expected_rows, m))
    formats = a_format, w.record.key, out.dtype, w.layout.name, w.scale_range.rounded_up()
    problem = Problem(m, n, k, experts, grouping, expected_rows, *formats, bool(batch_invariant), output)
    data = plan.aligned(data)
    if grouping == "counts":
        return problem, Operands(data, scales, w, out, bias, row_index), out
    return (
        problem,
        Operands(data[None], None if scales is None else scales[None], w, out[None], bias, row_index),
        out,
    )


def resolve_backend(problem: Problem, info: DeviceInfo, named: str | None) -> str:
    return choose_backend("gemm", named, info, _objections(problem, info))


def launch(
    plan: Plan,
    problem: Problem,
    operands: Operands,
    named: str | None,
    config: str | None,
    chosen_for: Problem | None = None,
) -> None:
    if config is not None and not isinstance(config, str):
        raise TypeError(f"config is a {type(config).__name__}; expected a string")
    info = plan.info
    if named is None and config is not None and config.startswith("triton:"):
        named = None if why_unavailable("triton", info) else "triton"
    backend = plan.choose_backend("gemm", named, _objections(problem, info))
    if problem.m == 0:
        return
    if backend == "torch":
        plan.compute(reference.run, problem, operands)
        return
    chosen = _choose_config(backend, chosen_for or problem, info, config)
    plan.notes["config"] = str(chosen)
    selection.backend_module(backend, "gemm").launch(plan, problem, operands, chosen)

    def decode_path(scale_range: ScaleRange) -> Hashable:
        return selection.space_of(backend).decode_path(problem._replace(scale_range=scale_range), info)

    plan.on_capture.append(
        TorchCall(captured.note, (operands.w.storage.data, (backend, problem.a_format), decode_path))
    )


def _objections(problem: Problem, info: DeviceInfo) -> Callable[[str], str | None]:
    return lambda backend: selection.space_of(backend).why_unsupported(problem, info)


@functools.lru_cache(maxsize=4096)
def _choose_config(backend: str, problem: Problem, info: DeviceInfo, text: str | None) -> Config:
    space = selection.space_of(backend)
    if text is not None:
        for candidate in space.candidates(problem, info):
            if str(candidate) == text:
                return candidate
        message = f"config {text!r} is retired or does not fit this call; choosing another"
        warnings.warn(message, RuntimeWarning, stacklevel=7)
    return selection.choose(backend, problem, info).config


def _check_weight(w: object, grouping: Grouping) -> None:
    if not isinstance(w, PackedWeight):
        raise TypeError(f"w is a {type(w).__name__}; expected what pack_weight() returns")
    if (len(w.shape) == 2) != (grouping == "dense"):
        raise ValueError(f"w has shape {list(w.shape)}; gemm takes [N, K] and grouped_gemm takes [E, N, K]")


def _as_rows(plan: Plan, a: Activations) -> Activations:
    """[..., K] as [M, K]."""
    rows = a.shape[:-1].numel()
    if isinstance(a, torch.Tensor):
        return plan.reshaped(a, rows, a.shape[-1])
    format_named(a.format, "a's format", "activations")
    data, scales = (plan.reshaped(part, rows, part.shape[-1]) for part in (a.data, a.scales))
    return QuantizedTensor(data, scales, a.format)


def _split_activations(
    a: Activations, shape: tuple[int | str, ...]
) -> tuple[torch.Tensor, torch.Tensor | None, str]:
    if isinstance(a, QuantizedTensor):
        check_shape("a", a.shape, shape)
        parts = a.data, a.scales, format_named(a.format, "a's format", "activations").name
    else:
        check_tensor("a", a, shape=shape, dtypes=HALF_DTYPES)
        parts = a, None, HALF_FORMATS[a.dtype]  # type: ignore[assignment]
    check_limit("a", a.shape[:-1].numel(), "rows", MAX_ROWS)
    return parts


def _checked_output(
    plan: Plan, out: torch.Tensor | None, dtype: torch.dtype | None, shape: tuple[int, ...]
) -> torch.Tensor:
    if dtype is not None:
        check_choice("out_dtype", dtype, FLOAT_DTYPES)
    if out is None:
        return plan.empty(shape, dtype or torch.bfloat16)
    check_tensor("out", out, shape=shape, dtypes=(dtype,) if dtype else FLOAT_DTYPES)
    if out.numel() and (repeats_elements(out) or (out.stride(-1) != 1 and shape[-1] > 1)):
        raise ValueError(f"out has strides {out.stride()}; expected dense rows that do not overlap")
    return out
