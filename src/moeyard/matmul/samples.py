"""Sample calls of the GEMMs, with their operands and a float64 oracle."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from moeyard.formats.elements import FP32
from moeyard.formats.encode import encode
from moeyard.formats.numbers import ALL_FORMATS, HALF_FORMATS, formats_for, partners_of
from moeyard.formats.tensor import QuantizedTensor, values_of
from moeyard.matmul.api import Activations, grouped_gemm
from moeyard.matmul.weight import pack_weight
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.ops import Error, Sample

ACTIVATION_FORMATS = formats_for("activations")
# Every pair of formats that a GEMM takes: the activations', and the key of the weights'.
FORMAT_PAIRS = [
    (a, w) for w, each in ALL_FORMATS.items() if "weights" in each.roles for a in partners_of(each)
]
_HALF_DTYPES = {name: dtype for dtype, name in HALF_FORMATS.items()}


def in_format(values: torch.Tensor, format: str) -> Activations:
    return values.to(_HALF_DTYPES[format]) if format in _HALF_DTYPES else encode(values, format)


def random_values(*shape: int, device: torch.device) -> torch.Tensor:
    """Normal values, whose size varies from block to block so that a misplaced scale shows."""
    *leading, k = shape
    blocks = ceil_div(k, 32)
    sizes = torch.randint(-3, 2, (*leading, blocks, 1), device=device).float().exp2()
    return (torch.randn(*leading, blocks, 32, device=device) * sizes).flatten(-2)[..., :k].contiguous()


def select(x: Activations, index: int | slice | torch.Tensor) -> Activations:
    """Indexes the first axis."""
    if isinstance(x, torch.Tensor):
        return x[index]
    factors = None if x.global_scale is None else x.global_scale.expand(*x.shape[:-1], 1)[index]
    scales = x.scales.view(torch.uint8) if x.scales.itemsize == 1 else x.scales
    return QuantizedTensor(x.data.view(torch.uint8)[index], scales[index], x.format, global_scale=factors)


def error_limit(a_format: str, k: int, out_dtype: torch.dtype) -> float:
    if out_dtype != torch.float32:
        return ROUNDING_LIMIT
    return 1e-3 if ALL_FORMATS[a_format].scale is FP32 else 1e-5 * max(1, k / 2048)


def product_error(
    out: torch.Tensor, a: Activations, w: Activations, bias: torch.Tensor | None = None
) -> float:
    """The worst row's distance from `a @ w.T + bias` in float64."""
    rows, weights = (values_of(x, torch.float64) for x in (a, w))
    expected = rows @ weights.T + (0 if bias is None else bias.double())
    without_cancelling = (rows.square() @ weights.square().T).nan_to_num(0, 0).sum(-1).sqrt()
    return worst_row_error(out, expected, least_norm=without_cancelling)


def grouped_error(
    out: torch.Tensor, a: Activations, w: Activations, counts: list[int], bias: torch.Tensor | None = None
) -> float:
    """`product_error` over the experts, whose rows are packed in `a` or lie along its first axis."""
    worst = 0.0
    for expert, (count, end) in enumerate(zip(counts, itertools.accumulate(counts), strict=True)):
        if out.dim() == 2:
            results, rows = out[end - count : end], select(a, slice(end - count, end))
        else:
            results, rows = out[expert, :count], select(select(a, expert), slice(count))
        worst = max(
            worst, product_error(results, rows, select(w, expert), None if bias is None else bias[expert])
        )
    return worst


def offsets_of(counts: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)


def gemm_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    cases = [(19, 200, round_up(288, ALL_FORMATS[w].column_step), a, w) for a, w in FORMAT_PAIRS]
    if device.type == "cuda":
        shapes = [(1, 4096, 7168), (128, 7168, 2048), (1000, 2880, 2880)]
        cases += [(*shape, a, "mxfp4") for shape in shapes for a in ("bf16", "fp8_row")]
    for m, n, k, a_format, w_format in cases:
        a = in_format(random_values(m, k, device=device), a_format)
        w = in_format(random_values(n, k, device=device), w_format)
        yield Sample(
            f"{a_format} x {w_format}, {m} x {n} x {k}",
            {"a": a, "w": pack_weight(w), "out_dtype": torch.float32},
            functools.partial(_judge_product, a, w, error_limit(a_format, k, torch.float32)),
        )


def grouped_gemm_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    counts, n, k = ([33, 0, 1, 591, 7], 1024, 1024) if device.type == "cuda" else ([33, 0, 1], 64, 160)
    offsets = offsets_of(counts, device)
    groupings = (
        ("offsets", offsets, (sum(counts), k)),
        ("counts", offsets.diff(), (len(counts), max(counts), k)),
    )
    # Each format on either side. The dense samples have every pair.
    pairs = [(a, "mxfp4") for a in ACTIVATION_FORMATS] + [("bf16", w) for w in formats_for("weights")]
    for a_format, w_format in dict.fromkeys([*pairs, ("fp8_group", "fp8_block")]):
        w = in_format(random_values(len(counts), n, k, device=device), w_format)
        for name, row_index, shape in groupings:
            a = in_format(random_values(*shape, device=device), a_format)
            yield Sample(
                f"{a_format} x {w_format} by {name}, rows {counts}",
                {"a": a, "w": pack_weight(w), name: row_index},
                functools.partial(_judge_groups, a, w, counts),
            )


def _judge_product(a: Activations, w: Activations, limit: float, out: torch.Tensor) -> Iterator[Error]:
    yield Error("", product_error(out, a, w), limit)


def _judge_groups(a: Activations, w: Activations, counts: list[int], out: torch.Tensor) -> Iterator[Error]:
    yield Error("", grouped_error(out, a, w, counts), ROUNDING_LIMIT)


def compare_grouped_gemm(actual: torch.Tensor, _: object, arguments: Mapping[str, Any]) -> Iterator[Error]:
    """Some rows are left unwritten, so the reference starts from the same ones."""
    into_a_copy: dict[str, Any] = {**arguments, "out": actual.clone(), "backend": "torch", "config": None}
    expected = grouped_gemm(**into_a_copy)
    yield Error("", worst_row_error(actual, expected), ROUNDING_LIMIT)
