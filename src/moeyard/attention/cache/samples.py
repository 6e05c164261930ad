"""Sample calls of `mla_append`, for which each backend must give the torch backend's bytes."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from moeyard.attention.cache.api import mla_append
from moeyard.attention.cache.layouts import (
    DTYPES,
    FP8,
    PLANAR_TOKEN_BYTES,
    PLANAR_WIDTHS,
    SCALED_ROW_BYTES,
    TensorOrPair,
)
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error
from moeyard.runtime.ops import Error, Sample
from moeyard.runtime.trees import tensors_in

_WIDTHS = (512, 64)
_FP8_ROUNDING_LIMIT = 2.0**-4  # half a step of three mantissa bits


def mla_append_samples(device: torch.device) -> Iterator[Sample]:
    generator = torch.Generator(device).manual_seed(0)
    rows = torch.randn(9, sum(_WIDTHS), device=device, dtype=torch.float32, generator=generator).bfloat16()
    latent, rope = rows.split(_WIDTHS, dim=1)
    slots = torch.arange(-1, 26, 3, device=device)
    scale = torch.tensor(0.01, dtype=torch.float32, device=device)
    new = {"latent": latent, "rope": rope, "slots": slots, "kv_scale": scale}
    for kind in ("bf16", "fp16", "fp8", "fp8_656"):
        yield Sample(f"to {kind}", {"kv": _zeros(kind, device), **new}, functools.partial(_judge, kind, new))
    new = new | {"latent": latent[:, : PLANAR_WIDTHS[0]]}
    arguments = {"kv": _zeros("fp8_584", device), **new}
    yield Sample("to fp8_584", arguments, functools.partial(_judge, "fp8_584", new))


def compare_mla_append(actual: TensorOrPair, expected: TensorOrPair, _: object = None) -> Iterator[Error]:
    pairs = zip(map(_bytes, tensors_in(actual)), map(_bytes, tensors_in(expected)), strict=True)
    yield Error("bytes that differ", float(sum((ours != theirs).sum() for ours, theirs in pairs)), 0)


def dequantize_656(rows: torch.Tensor) -> torch.Tensor:
    latent, scales, rope = rows.split((512, 16, 128), dim=-1)
    scaled = latent.view(FP8).double() * scales.view(torch.float32).double().repeat_interleave(128, dim=-1)
    return torch.cat((scaled, rope.view(torch.bfloat16).double()), dim=-1)


def dequantize_584(pages: torch.Tensor) -> torch.Tensor:
    count, size, _ = pages.shape
    rows, codes = pages.reshape(count, -1).split((576 * size, 8 * size), dim=1)
    latent, rope = rows.reshape(count, size, 576).split((448, 128), dim=2)
    scales = (codes.reshape(count, size, 8)[..., :7].double() - 127).exp2().repeat_interleave(64, dim=2)
    return torch.cat((latent.view(FP8).double() * scales, rope.view(torch.bfloat16).double()), dim=2)


def _zeros(kind: str, device: torch.device) -> torch.Tensor:
    if token_bytes := {"fp8_656": SCALED_ROW_BYTES, "fp8_584": PLANAR_TOKEN_BYTES}.get(kind):
        return torch.zeros(8, 4, token_bytes, dtype=torch.uint8, device=device)
    return torch.zeros(8, 4, sum(_WIDTHS), dtype=DTYPES[kind], device=device)


def _judge(kind: str, new: dict[str, Any], cache: torch.Tensor) -> Iterator[Error]:
    reference = _zeros(kind, cache.device)
    mla_append(reference, **new, backend="torch")
    yield from compare_mla_append(cache, reference)

    dequantize = {"fp8_656": dequantize_656, "fp8_584": dequantize_584}.get(kind, torch.Tensor.double)
    stored = dequantize(cache).flatten(0, 1)
    rows, kept = torch.cat((new["latent"], new["rope"]), dim=1).double(), new["slots"] >= 0
    wanted = torch.zeros_like(stored)
    wanted[new["slots"][kept]] = rows[kept] / new["kv_scale"]
    yield Error("", worst_row_error(stored, wanted), _FP8_ROUNDING_LIMIT if "fp8" in kind else ROUNDING_LIMIT)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
