"""Dense and grouped GEMM beside Humming, DeepGEMM and cuBLAS."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from moeyard.bench import gemm_peers
from moeyard.bench.gemm_shapes import CUBLAS, HUMMING, Case, cases, users_case
from moeyard.bench.results import Measurement
from moeyard.bench.sides import Side, compare, library_side
from moeyard.bench.timing import cold_copies, floor_us
from moeyard.formats.numbers import FORMATS
from moeyard.matmul.api import Activations, gemm, grouped_gemm, prepare, resolve_backend
from moeyard.matmul.samples import error_limit, in_format, offsets_of, product_error, select
from moeyard.matmul.space import Problem
from moeyard.matmul.weight import PackedWeight, pack_weight
from moeyard.quant.api import quantize
from moeyard.runtime import overlap, settings
from moeyard.runtime.device import device_info
from moeyard.runtime.plan import Plan
from moeyard.runtime.trees import mapped

_CHECKED_ROWS = 32


def measure(device: torch.device, backend: str | None, quick: bool) -> Iterator[Measurement]:
    torch.manual_seed(0)
    for case in cases(device, quick):
        yield measure_case(case, device, backend, with_variants=case.is_standard and not quick)
    cold_weights.cache_clear()


def measure_shapes(
    texts: Sequence[str], device: torch.device, backend: str | None, **options: str
) -> Iterator[Measurement]:
    torch.manual_seed(0)
    for case in [users_case(text, device, **options) for text in texts]:
        yield measure_case(case, device, backend)
    cold_weights.cache_clear()


def measure_case(
    case: Case, device: torch.device, backend: str | None, with_variants: bool = False
) -> Measurement:
    """`with_variants` also times a native call without overlap, and on Triton."""
    w, copies = cold_weights(case.experts, case.n, case.k, case.w_format, device)
    a = in_format(torch.randn(case.capacity or sum(case.rows), case.k, device=device), case.a_format)
    expected_rows = round(sum(case.rows) / len(case.rows))
    op: Callable[..., torch.Tensor] = gemm
    grouping: dict[str, Any] = {}
    offsets = None
    if case.experts:
        offsets = offsets_of(list(case.rows), device)
        op = functools.partial(grouped_gemm, offsets=offsets, expected_rows=expected_rows)
        grouping = {"grouping": "offsets", "row_index": offsets, "expected_rows": expected_rows}
    new_out = functools.partial(
        torch.full, (a.shape[0], case.n), torch.nan, dtype=torch.bfloat16, device=device
    )
    plan = Plan(device_info(device))
    problem, _, _ = prepare(plan, *plan.stand_ins((a, copies[0])), **plan.stand_ins(grouping))
    backend = resolve_backend(problem, plan.info, backend)
    error_of = functools.partial(sampled_error, case.rows, a, w)

    def own_side(name: str, backend: str, op: Callable[..., torch.Tensor] = op) -> Side:
        call = functools.partial(op, a, out=new_out(), backend=backend)
        calls = [functools.partial(call, each) for each in copies]
        return Side(name, calls, error_of, error_limit(case.a_format, case.k, torch.bfloat16))

    peers = []
    for name in case.peers if device.type == "cuda" else ():
        peers += _peer_side(name, case, a, w, offsets, error_of)
    if with_variants and backend == "native":
        peers.append(own_side("no overlap", backend, overlap.allowed(False)(op)))
        if "triton" not in settings.disabled_backends():
            peers.append(own_side("Triton", "triton"))
    floor = floor_us(problem.moved_bytes, problem.flops, _product_bits(problem))
    return compare(case.group, case.shape, own_side(backend, backend), peers, floor, device)


def _product_bits(problem: Problem) -> int:
    """Of the narrowest products that Hopper has for these formats."""
    from moeyard.matmul.native.route import route_for

    return route_for(problem).operand.bits


@functools.lru_cache(maxsize=2)
def cold_weights(
    experts: int, n: int, k: int, format: str, device: torch.device
) -> tuple[Activations, list[PackedWeight]]:
    """Random weights, and enough packed copies of them to defeat L2."""
    values = torch.randn((experts, n, k) if experts else (n, k), dtype=torch.bfloat16, device=device)
    w = quantize(values, format) if format in FORMATS else in_format(values, format)
    packed = pack_weight(w)
    others = cold_copies(packed.nbytes) - 1 if device.type == "cuda" else 0
    return w, [packed, *(mapped(packed, torch.clone) for _ in range(others))]


def sampled_error(counts: Sequence[int], a: Activations, w: Activations, out: torch.Tensor) -> float:
    """Over some rows of the first and the last expert that have any."""
    busy, errors = [expert for expert, count in enumerate(counts) if count], []
    for expert in {busy[0], busy[-1]}:
        rows = sum(counts[:expert]) + torch.randperm(counts[expert], device=out.device)[:_CHECKED_ROWS]
        errors.append(
            product_error(out[rows], select(a, rows), select(w, expert) if len(w.shape) == 3 else w)
        )
    return max(errors)


def _peer_side(
    name: str, case: Case, a: Any, w: Any, offsets: torch.Tensor | None, error_of: Callable[[Any], float]
) -> list[Side]:
    if name == CUBLAS:
        return library_side(name, lambda: gemm_peers.cublas_calls(a, w), error_of)
    if not gemm_peers.is_installed("humming" if name == HUMMING else "deep_gemm"):
        return []
    if name == HUMMING:
        return library_side(name, lambda: gemm_peers.humming_calls(a, w, offsets), error_of)
    if offsets is None:
        return library_side(name, lambda: gemm_peers.deep_gemm_calls(a, w), error_of)
    grouped = gemm_peers.DeepGemmGrouped(a, w, case.rows)
    return library_side(name, grouped.calls, lambda out: error_of(grouped.used_rows(out)))
