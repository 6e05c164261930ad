"""Sample calls of `sparse_mla`. They are smaller on the CPU, where Triton is interpreted."""

import functools
from collections.abc import Iterator, Sequence

import torch

from moeyard.attention.accuracy import lse_limit, state_errors, worst_lse_error
from moeyard.attention.sparse.inputs import Inputs, Shape
from moeyard.runtime.ops import Error, Sample

Results = Sequence[torch.Tensor]


def sparse_mla_samples(device: torch.device) -> Iterator[Sample]:
    for shape, options in _cases(is_gpu=device.type == "cuda"):
        inputs = Inputs(shape, device)
        name = ", ".join([str(shape), *options])
        yield Sample(name, inputs.arguments | dict.fromkeys(options, True), functools.partial(_judge, inputs))


def compare_sparse_mla(actual: Results, expected: Results, _: object = None) -> Iterator[Error]:
    """fp8 queries are widened, so they have the limits of 16-bit ones."""
    yield from state_errors((actual[0], actual[1]), (expected[0], expected[1]))
    for largest in actual[2:]:
        yield Error("max logits", worst_lse_error(largest, expected[2], False), lse_limit(False))


def _judge(inputs: Inputs, result: Results) -> Iterator[Error]:
    return compare_sparse_mla(result, inputs.expected())


def _cases(is_gpu: bool) -> Iterator[tuple[Shape, tuple[str, ...]]]:
    k, tokens = (2051, 150) if is_gpu else (70, 1)
    yield Shape(3, 16, (k,), "fp8_656"), ()
    yield Shape(3, 5, (128, k), "fp8_584", lengths=True, sinks=True), ()
    yield Shape(3, 8, (k,), tables=True, sinks=True), ("batch_invariant",)
    yield Shape(3, 20, (k,), "fp16", "fp16", widths=(256, 64), page_sizes=(1, 1)), ("return_max_logits",)
    yield Shape(3, 1, (k,), "fp8", "fp8"), ()
    # With more tokens than SMs, a block takes several.
    yield Shape(tokens, 128 if is_gpu else 32, (k // 8,), "fp8_656", lengths=True), ()
    yield Shape(tokens, 64, (40, k // 8), "fp8_584", sinks=True), ("batch_invariant",)
    yield Shape(tokens, 96 if is_gpu else 33, (k // 8,), sinks=True), ("return_max_logits",)
