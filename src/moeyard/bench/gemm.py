"""Dense and grouped GEMM beside Humming, DeepGEMM and cuBLAS."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moeyard.bench import gemm_peers as peers
from moeyard.bench.gemm_shapes import Case, cases
from moeyard.bench.results import Measurement
from moeyard.bench.timing import cold_copies, floor_us, time_us
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.api import Activations, gemm, grouped_gemm, prepare, resolve_backend
from moeyard.matmul.layouts import Storage
from moeyard.matmul.weight import PackedWeight, pack_weight
from moeyard.quant.api import quantize
from moeyard.runtime import overlap, settings
from moeyard.testing.gemm import error_limit, in_format, offsets_of, product_error, select

_CHECKED_ROWS = 32
_PEER_LIMIT = 0.1  # a peer further off than this has not been given the same problem


def measure(device: torch.device, backend: str | None, quick: bool) -> Iterator[Measurement]:
    torch.manual_seed(0)
    for case in cases(device, quick):
        yield measure_case(case, device, backend, with_variants=case.is_standard and not quick)
    cold_weights.cache_clear()


def measure_case(
    case: Case, device: torch.device, backend: str | None, with_variants: bool = False
) -> Measurement:
    """`with_variants` also times a native call without overlap, and on Triton."""
    w, copies = cold_weights(case.experts, case.n, case.k, case.w_format, device)
    a = in_format(torch.randn(case.capacity or sum(case.rows), case.k, device=device), case.a_format)
    out = torch.empty(a.shape[0], case.n, dtype=torch.bfloat16, device=device)
    expected_rows = round(sum(case.rows) / len(case.rows))
    op: Callable[..., torch.Tensor] = gemm
    grouping: dict[str, Any] = {}
    offsets = None
    if case.experts:
        offsets = offsets_of(list(case.rows), device)
        op = functools.partial(grouped_gemm, offsets=offsets, expected_rows=expected_rows)
        grouping = {"grouping": "offsets", "row_index": offsets, "expected_rows": expected_rows}
    problem, _, _ = prepare(a, copies[0], out=out, **grouping)

    backend = resolve_backend(problem, device, backend)

    def own_us(backend: str) -> float:
        return time_us([functools.partial(op, a, each, out=out, backend=backend) for each in copies], device)

    ours = own_us(backend)
    error = _sampled_error(case, out, a, w)
    peers_us = {}
    for name, calls in _peers(case, a, w, offsets):
        peers_us[name] = time_us(calls, device)
        if not (peer_error := _sampled_error(case, calls[0](), a, w)) < _PEER_LIMIT:
            raise RuntimeError(
                f"{name} is off by {peer_error:.2g} on {case.shape}, so its time would mean nothing"
            )
    if with_variants and backend == "native":
        with overlap.allowed(False):
            peers_us["no overlap"] = own_us(backend)
        if "triton" not in settings.disabled_backends():
            out.fill_(torch.nan)
            peers_us["Triton"] = own_us("triton")
            error = max(error, _sampled_error(case, out, a, w))
    floor = floor_us(
        problem.moved_bytes,
        problem.flops,
        8 if case.a_format == "fp8_row" and case.w_format in ("mxfp4", "fp8_row") else 16,
    )
    limit = error_limit(case.a_format, case.k, out.dtype)
    return Measurement(case.group, case.shape, backend, ours, floor, error, limit, peers_us)


@functools.lru_cache(maxsize=2)
def cold_weights(
    experts: int, n: int, k: int, format: str, device: torch.device
) -> tuple[QuantizedTensor, list[PackedWeight]]:
    """Random weights, and enough packed copies of them to defeat L2."""
    w = quantize(
        torch.randn((experts, n, k) if experts else (n, k), dtype=torch.bfloat16, device=device), format
    )
    packed = pack_weight(w)
    others = cold_copies(packed.nbytes) - 1 if device.type == "cuda" else 0
    storages = (Storage(packed.storage.data.clone(), packed.storage.scales.clone()) for _ in range(others))
    return w, [packed, *(dataclasses.replace(packed, storage=storage) for storage in storages)]


def _peers(
    case: Case, a: Activations, w: QuantizedTensor, offsets: torch.Tensor | None
) -> Iterator[tuple[str, peers.Calls]]:
    if w.device.type != "cuda":
        return
    if case.peer == "Humming" and peers.is_installed("humming"):
        yield case.peer, peers.humming_calls(a, w, offsets)
    elif case.peer in ("DeepGEMM", "cuBLAS bf16"):
        tokens = a.float() if isinstance(a, torch.Tensor) else a.dequantize()
        if case.peer == "cuBLAS bf16":
            yield case.peer, peers.cublas_calls(tokens, w.dequantize())
        elif peers.is_installed("deep_gemm"):
            yield case.peer, peers.deep_gemm_calls(tokens, w.dequantize())


def _sampled_error(case: Case, out: torch.Tensor, a: Activations, w: QuantizedTensor) -> float:
    """Over some rows of the first and the last expert."""
    errors = []
    for expert in {0, len(case.rows) - 1}:
        rows = sum(case.rows[:expert]) + torch.randperm(case.rows[expert], device=out.device)[:_CHECKED_ROWS]
        errors.append(product_error(out[rows], select(a, rows), select(w, expert) if case.experts else w))
    return max(errors)
