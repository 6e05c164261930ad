"""Sample calls of `mla_decode`. They are smaller on the CPU, where Triton is interpreted."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from moeyard.attention.accuracy import State, state_errors
from moeyard.attention.cache.layouts import FP8
from moeyard.attention.decode.inputs import Inputs, Shape
from moeyard.attention.registry import HOPPER_WIDTHS
from moeyard.runtime.device import device_info
from moeyard.runtime.ops import Error, Sample
from moeyard.runtime.trees import tensors_in

_CONTEXTS = (65, 128, 257, 578)
# Each cache, with the 16-bit queries that suit it.
_CACHES = {"bf16": "bf16", "fp16": "fp16", "fp8": "bf16", "fp8_656": "bf16"}


def mla_decode_samples(device: torch.device) -> Iterator[Sample]:
    for shape in _general_shapes(is_gpu=device.type == "cuda"):
        yield _sample(shape, device)
    if device_info(device).arch == "gfx1250":
        yield from gfx1250_samples(device)


def gfx1250_samples(device: torch.device) -> Iterator[Sample]:
    """For that chip's own kernel: fp8, in the rope-split2 layout."""
    for shape in _rope_split2_shapes(is_gpu=device.type == "cuda"):
        yield _sample(shape, device)


def compare_mla_decode(actual: State, expected: State, arguments: Mapping[str, Any]) -> Iterator[Error]:
    return state_errors(actual, expected, fp8_queries=tensors_in(arguments["q"])[0].dtype == FP8)


def _sample(shape: Shape, device: torch.device) -> Sample:
    inputs = Inputs(shape, device)
    return Sample(str(shape), inputs.arguments, functools.partial(_judge, inputs))


def _judge(inputs: Inputs, result: State) -> Iterator[Error]:
    errors = inputs.errors(result)
    yield Error(f"out (cosine error {errors.cosine:.0e})", errors.out, inputs.shape.limit)
    yield Error("lse", errors.lse, inputs.shape.lse_limit)


def _general_shapes(is_gpu: bool) -> Iterator[Shape]:
    lengths = (*_CONTEXTS, 0, 16384) if is_gpu else _CONTEXTS
    short = lengths if is_gpu else _CONTEXTS[:2]
    for cache, half in _CACHES.items():
        for q in (half, "fp8"):
            yield Shape(lengths, q=q, cache=cache, spread=4)
    for heads, queries in ((1, 1), (5, 8), (8, 4), (20, 2), (96, 1), (128, 2 if is_gpu else 1)):
        for kind in ("bf16", "fp8") if is_gpu else ("bf16",):
            yield Shape(short if is_gpu else short[:1], heads, queries, kind, kind)
    for widths in HOPPER_WIDTHS[1:]:
        yield Shape(short, widths=widths)
    for page_size in (1, 16, 256):
        yield Shape(short, page_size=page_size)
    yield Shape(_CONTEXTS, 5, (1, 3, 0, 2))
    yield Shape(_CONTEXTS, 16, (1, 70, 0, 17)) if is_gpu else Shape(short, 2, (1, 17))
    yield Shape(short, q="fp8", cache="fp8", rope_split2=True)
    yield Shape(tuple(range(0, 3000, 10)) if is_gpu else (1100,))


def _rope_split2_shapes(is_gpu: bool) -> Iterator[Shape]:
    pairs = (
        itertools.product((8, 16, 32, 64, 128), (1, 2, 4)) if is_gpu else ((8, 4), (16, 1), (16, 2), (128, 1))
    )
    for heads, queries in pairs:
        yield Shape(_CONTEXTS, heads, queries, "fp8", "fp8", rope_split2=True)
    yield Shape((16384,) * 8 if is_gpu else (2048,), 16, 1, "fp8", "fp8", rope_split2=True)
