"""Sample calls of a layer's ops, with their float64 oracles."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from moeyard.attention.cache.samples import dequantize_656
from moeyard.formats.elements import E4M3
from moeyard.formats.encode import encode
from moeyard.formats.tensor import QuantizedTensor, values_of
from moeyard.layers.mlp import MLPBlock
from moeyard.layers.rope import rope_table
from moeyard.layers.synthetic import (
    SMALL,
    Batch,
    LayerWeights,
    empty_cache,
    random_norm,
    random_rows,
    random_weight,
)
from moeyard.matmul.api import Activations
from moeyard.matmul.weight import Weight, pack_weight
from moeyard.moe.samples import FP8_LAYER_LIMIT, LAYER_LIMIT, Experts, exact_route, exact_swiglu
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error
from moeyard.runtime.ops import Error, Sample

EPS = 1e-6
FP8_LIMIT = 2**-4  # half a step of E4M3
_COARSE_LIMIT = 2**-2  # and of E2M1
# Attention rounds to 16 bits up to nine times in a row, and its logits magnify the error of a query.
ATTENTION_LIMIT = 2e-2
FP8_ATTENTION_LIMIT = 1e-1  # three of those roundings are to E4M3 instead
_TOKENS = 5


def exact_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = EPS) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), eps)


def exact_rope(rows: torch.Tensor, angles: torch.Tensor, interleaved: bool = True) -> torch.Tensor:
    """`rows` is [tokens, heads, rope], and `angles` their rows of the table."""
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    numbers = torch.complex(*rows.double().unflatten(2, shape).unbind(axis))
    turned = numbers * torch.complex(*angles.double().chunk(2, dim=1))[:, None]
    return torch.stack((turned.real, turned.imag), dim=axis).flatten(2)


def cached_rows(kv: torch.Tensor) -> torch.Tensor:
    return dequantize_656(kv) if kv.dtype == torch.uint8 else kv.double()


def exact_attention(weights: LayerWeights, x: torch.Tensor, batch: Batch) -> torch.Tensor:
    """With keys and values expanded for each head. The new tokens' rows of the cache are not read."""
    sizes, held = weights.sizes, weights.attention
    projected = _product(x, held["down"])
    q, latent, key = projected.tensor_split((-sizes.latent - sizes.rope, -sizes.rope), dim=1)
    if sizes.query_latent:
        q = _product(exact_norm(q, held["query_norm"]), held["query_up"])
    q, angles = q.unflatten(1, (sizes.heads, -1)), held["rope_table"][batch.positions]
    q = torch.cat((q[..., : sizes.nope], exact_rope(q[..., sizes.nope :], angles)), dim=2)
    new = torch.cat((exact_norm(latent, held["latent_norm"]), exact_rope(key[:, None], angles)[:, 0]), dim=1)
    attended, cache = [], cached_rows(batch.kv)
    for request, length in enumerate(batch.seq_lens.tolist()):
        old = cache[batch.block_table[request].long()].flatten(0, 1)[: length - 1]
        latents, turned = torch.cat((old, new[request, None])).split((sizes.latent, sizes.rope), dim=1)
        expanded = _product(latents, held["kv_up"]).unflatten(1, (sizes.heads, -1))
        keys = torch.cat((expanded[..., : sizes.nope], turned[:, None].expand(-1, sizes.heads, -1)), dim=2)
        shares = (sizes.softmax_scale * (keys * q[request]).sum(dim=2)).softmax(dim=0)
        attended.append((shares[..., None] * expanded[..., sizes.nope :]).sum(dim=0).flatten())
    return _product(torch.stack(attended), held["output"])


def exact_moe(weights: LayerWeights, summed: torch.Tensor, format: str | None = None) -> torch.Tensor:
    """The norm is rounded, since the router's choice may turn on that. `format` is the activations'."""
    x = exact_norm(summed, weights.norm).to(summed.dtype)
    shares = exact_route(_product(x, weights.router), bias=weights.bias, **weights.sizes.routing)
    shares = torch.nn.functional.pad(shares, (0, weights.stacked_shared), value=1)
    ids = torch.arange(shares.shape[1], device=x.device).where(shares > 0, -1)
    y = Experts(*weights.experts).exact(x, ids, shares, format, format)
    return y if weights.shared is None else y + _exact_mlp(x, *weights.shared, format)


def rms_norm_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    for width, residual_dtype, format, dtype in (
        (2048, torch.bfloat16, None, torch.bfloat16),
        (7168, torch.bfloat16, "fp8_group", torch.bfloat16),
        (1536, None, "fp8_row", torch.float16),
        (96, None, "mxfp8", torch.bfloat16),
        (7168, torch.float32, None, torch.bfloat16),
    ):
        x, other = random_rows(2, _TOKENS, width, device=device, dtype=dtype)
        weight = random_norm(width, device, dtype)
        residual = None if residual_dtype is None else other.to(residual_dtype)
        summed = x if residual is None else x + residual
        normed = exact_norm(summed, weight)
        expected = normed if residual is None else (normed, summed)
        case = f"{width} wide{f', to {format}' if format else ''}"
        case += "" if residual is None else f", with a residual in {residual_dtype}"
        arguments = {"x": x, "weight": weight, "residual": residual, "out_format": format}
        yield Sample(case, arguments, functools.partial(compare_rows, expected=expected))


def gemm_by_head_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    for n, k, stored, format in (
        (128, 512, "bf16", None),
        (128, 512, "bf16", "fp8_group"),
        (256, 192, "bf16", "fp8_row"),
        (128, 512, "fp8_block", None),
    ):
        a, w = random_rows(19, 3, k, device=device), random_weight(stored, 3, n, k, device=device)
        expected = (a.double()[:, :, None] * values_of(w, a.dtype).double()).sum(dim=3).flatten(1)
        case = f"{n} by {k} in {stored}{f', to {format}' if format else ''}"
        yield Sample(
            case, {"a": a, "w": w, "out_format": format}, functools.partial(compare_rows, expected=expected)
        )


def mla_prepare_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    for kind, stored, interleaved in (
        ("bf16", "bf16", True),
        ("fp8", "bf16", False),
        ("fp8_656", "bf16", True),
        ("bf16", "fp8_block", True),
    ):
        latent, rope = random_rows(_TOKENS, 576, device=device).split((512, 64), dim=1)
        arguments = {
            "kv": empty_cache(kind, 4, 4, 576, device),
            "q": random_rows(_TOKENS, 3, 192, device=device),
            "latent": latent,
            "rope": rope,
            "positions": torch.randint(99, (_TOKENS,), device=device),
            "slots": torch.randperm(16, device=device)[:_TOKENS],
            "key_up": random_weight(stored, 3, 512, 128, device=device),
            "norm_weight": random_norm(512, device),
            "rope_table": rope_table(99, 64, device=device),
            "interleaved": interleaved,
        }
        yield Sample(
            f"key_up in {stored}, to {kind}", arguments, functools.partial(judge_prepared, arguments)
        )


def judge_prepared(call: Mapping[str, Any], queries: torch.Tensor) -> Iterator[Error]:
    """Every slot must lie in the cache."""
    angles, nope = call["rope_table"][call["positions"]], call["key_up"].shape[2]
    turned, key = (
        exact_rope(rows, angles, call["interleaved"])
        for rows in (call["q"][..., nope:], call["rope"][:, None])
    )
    key_up = values_of(call["key_up"], call["q"].dtype)
    absorbed = torch.einsum("thk,hlk->thl", call["q"][..., :nope].double(), key_up.double())
    stored = cached_rows(call["kv"]).flatten(0, 1)[call["slots"]]
    stored_limit = FP8_LIMIT if call["kv"].itemsize == 1 else ROUNDING_LIMIT
    width = absorbed.shape[2]
    for part, actual, expected, limit in (
        ("absorbed queries", queries[..., :width], absorbed, ROUNDING_LIMIT),
        ("turned queries", queries[..., width:], turned, ROUNDING_LIMIT),
        ("latents", stored[:, :width], exact_norm(call["latent"], call["norm_weight"]), stored_limit),
        ("turned keys", stored[:, width:], key[:, 0], stored_limit),
    ):
        yield Error(part, worst_row_error(actual, expected), limit)


def mla_block_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    for sizes, dense, format in (
        (replace(SMALL, query_latent=None), "bf16", None),
        (SMALL, "fp8_block", "fp8_group"),
    ):
        weights, batch = LayerWeights.random(sizes, device, dense=dense), Batch.random(sizes, 3, 70, device)
        x = random_rows(3, sizes.hidden, device=device)
        arguments = {
            "block": weights.mla_block(activation_format=format).description(),
            "x": x,
            **batch._asdict(),
        }
        limit = FP8_ATTENTION_LIMIT if format else ATTENTION_LIMIT
        yield Sample(dense, arguments, functools.partial(_errors, exact_attention(weights, x, batch), limit))


def moe_block_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    for case, stored, format in (
        ("mxfp4, and a shared expert in bf16", {"experts": "mxfp4"}, None),
        ("fp8_block, and a stacked shared expert", {"experts": "fp8_block", "stacks": True}, "fp8_group"),
    ):
        weights = LayerWeights.random(SMALL, device, **stored)
        x, residual = random_rows(2, _TOKENS, SMALL.hidden, device=device)
        block = weights.moe_block(activation_format=format).description()
        summed = exact_moe(weights, x + residual, format) + (x + residual)
        arguments = {"block": block, "x": x, "residual": residual, "next_norm": weights.next_norm}
        expected = exact_norm(summed, weights.next_norm), summed
        yield Sample(
            case, arguments, functools.partial(_errors, expected, FP8_LAYER_LIMIT if format else LAYER_LIMIT)
        )


def mlp_block_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    weights = LayerWeights.random(SMALL, device)
    assert weights.shared is not None
    x, residual = random_rows(2, _TOKENS, SMALL.hidden, device=device)
    block = MLPBlock(weights.norm, *map(pack_weight, weights.shared)).description()
    expected = _exact_mlp(exact_norm(x + residual, weights.norm), *weights.shared), x + residual
    yield Sample(
        "bf16",
        {"block": block, "x": x, "residual": residual},
        functools.partial(_errors, expected, LAYER_LIMIT),
    )


def compare_rows(actual: Any, expected: Any, _: object = None) -> Iterator[Error]:
    return _errors(expected, ROUNDING_LIMIT, actual)


def compare_blocks(actual: Any, expected: Any, call: Mapping[str, Any]) -> Iterator[Error]:
    """Two backends' roundings differ all along the way."""
    block = getattr(call["block"], "experts", call["block"])
    return _errors(expected, FP8_ATTENTION_LIMIT if block.activation_format else ATTENTION_LIMIT, actual)


def _errors(expected: Any, limit: float, actual: Any) -> Iterator[Error]:
    """Of some rows, or of rows and a residual."""
    pairs = zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    for part, (ours, theirs) in zip(("", "residual"), pairs, strict=False):
        error = worst_row_error(values_of(ours, torch.float64), values_of(theirs, torch.float64))
        yield Error(part, error, max(limit, _quantizing_limit(ours)))


def _quantizing_limit(rows: Activations) -> float:
    """Half a step of the rows' elements."""
    if not isinstance(rows, QuantizedTensor):
        return 0
    return FP8_LIMIT if rows.record.element is E4M3 else _COARSE_LIMIT


def _product(a: torch.Tensor, w: Weight) -> torch.Tensor:
    return a.double() @ values_of(w, torch.float64).T


def _exact_mlp(x: torch.Tensor, gate_up: Weight, down: Weight, format: str | None = None) -> torch.Tensor:
    def rounded(rows: torch.Tensor) -> torch.Tensor:
        return rows if format is None else encode(rows.float(), format).dequantize(torch.float64)

    return _product(rounded(exact_swiglu(_product(rounded(x), gate_up))), down)
