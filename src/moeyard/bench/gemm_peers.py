"""Other libraries' GEMMs, set up with their own best defaults. None is a dependency."""

import copy
import functools
import importlib.util
import json
from collections.abc import Sequence
from typing import Any

import torch

from moeyard.bench.timing import Calls, cold_clones, cold_copies
from moeyard.formats.encode import encode
from moeyard.formats.tensor import QuantizedTensor, values_of
from moeyard.matmul.api import Activations
from moeyard.runtime.arithmetic import round_up

# How Humming names our formats.
_HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "group_size": 16, "scale_2_type": "tensor"},
    "int4": {"dtype": "uint4", "scale_dtype": "bfloat16", "group_size": 32},
    "fp8_block": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
_HUMMING_INPUTS: dict[str, dict[str, Any]] = {
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_group": {"dtype": "float8e4m3", "group_size": 128},
}
_DEEP_GEMM_ROWS = 128  # each expert's rows are padded to a multiple of this


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def humming_calls(a: Activations, w: QuantizedTensor, offsets: torch.Tensor | None = None) -> Calls:
    """Grouped if there are `offsets`."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layer = HummingLayer(
        shape_n=w.shape[-2],
        shape_k=w.shape[-1],
        weight_config=dict(_HUMMING_WEIGHTS[w.format]),
        input_config=dict(_HUMMING_INPUTS[a.format]) if isinstance(a, QuantizedTensor) else None,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=None if offsets is None else w.shape[0],
        torch_dtype=torch.bfloat16,
    ).to(w.device)
    assert w.record.scale is not None
    tensors = {"weight": w.data.view(torch.int32), "weight_scale": w.scales.view(w.record.scale.torch_dtype)}
    if w.global_scale is not None:
        tensors["weight_scale_2"] = w.global_scale.view_as(layer.weight_scale_2)
    layer.load_from_tensors(tensors)
    layer.transform()

    kind = "dense" if offsets is None else "grouped_contiguous"
    arguments = {
        "inputs": a.data if isinstance(a, QuantizedTensor) else a,
        "input_scale": a.scales if isinstance(a, QuantizedTensor) else None,
        "outputs": torch.empty(a.shape[0], w.shape[-2], dtype=torch.bfloat16, device=w.device),
        "expert_layout": None if offsets is None else offsets.long(),
        "compute_config": json.dumps({"gemm_type": kind}),
        "tuning_config": json.dumps(
            get_heuristics_config(layer.humming_config, shape_m=a.shape[0], gemm_type=kind)
        ),
    }
    layers = [layer, *(copy.deepcopy(layer) for _ in range(cold_copies(w.data.nbytes + w.scales.nbytes) - 1))]
    return [functools.partial(layer, **arguments) for layer in layers]


def deep_gemm_calls(a: QuantizedTensor, w: QuantizedTensor) -> Calls:
    """Operands of other formats than fp8_group and fp8_block are rounded to those."""
    import deep_gemm

    a, w = _as_format(a, "fp8_group"), _as_format(w, "fp8_block")
    tokens = a.data, deep_gemm.get_mn_major_tma_aligned_tensor(a.scales)  # or each call would do it
    out = torch.empty(a.shape[0], w.shape[0], dtype=torch.bfloat16, device=a.device)

    def call(weights: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        deep_gemm.fp8_gemm_nt(tokens, (weights, scales), out, compiled_dims="nk")
        return out

    return [functools.partial(call, each, w.scales.clone()) for each in cold_clones(w.data)]


class DeepGemmGrouped:
    """fp8_group by fp8_block, with rows padded as DeepGEMM needs: masked for a few, else contiguous."""

    def __init__(self, a: QuantizedTensor, w: QuantizedTensor, counts: Sequence[int]) -> None:
        self._a, self._w, self._counts = a, w, counts
        self._is_masked = max(counts) < _DEEP_GEMM_ROWS
        sizes = [round_up(max(count, self._is_masked), _DEEP_GEMM_ROWS) for count in counts]
        owners = [e if row < counts[e] else -1 for e, size in enumerate(sizes) for row in range(size)]
        self._owners = torch.tensor(owners, dtype=torch.int32, device=a.device)

    def used_rows(self, out: torch.Tensor) -> torch.Tensor:
        return out.flatten(0, -2)[self._owners >= 0]

    def calls(self) -> Calls:
        import deep_gemm

        leading = (len(self._counts), _DEEP_GEMM_ROWS) if self._is_masked else (len(self._owners),)

        def padded(rows: torch.Tensor) -> torch.Tensor:
            result = rows.new_zeros(len(self._owners), rows.shape[1])
            result[self._owners >= 0] = rows[: sum(self._counts)]
            return result.view(*leading, -1)

        data = padded(self._a.data.view(torch.uint8)).view(self._a.data.dtype)
        tokens = data, deep_gemm.get_mn_major_tma_aligned_tensor(padded(self._a.scales))
        out = torch.empty(*leading, self._w.shape[1], dtype=torch.bfloat16, device=data.device)
        counts = torch.tensor(self._counts, dtype=torch.int32, device=data.device)
        expected = max(sum(self._counts) // len(counts), 1)

        def call(weights: torch.Tensor) -> torch.Tensor:
            operands = tokens, (weights, self._w.scales), out
            if self._is_masked:
                deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(*operands, counts, expected, compiled_dims="nk")
            else:
                deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(*operands, self._owners, compiled_dims="nk")
            return out

        return [functools.partial(call, each) for each in cold_clones(self._w.data)]


def cublas_calls(a: Activations, w: Activations) -> Calls:
    """Both operands in bf16."""
    tokens, weights = (values_of(x, torch.bfloat16) for x in (a, w))
    out = tokens.new_empty(len(tokens), len(weights))
    return [functools.partial(torch.mm, tokens, each.T, out=out) for each in cold_clones(weights)]


def _as_format(x: QuantizedTensor, format: str) -> QuantizedTensor:
    return x if x.format == format else encode(x.dequantize(), format)
