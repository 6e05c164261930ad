"""Sample calls of the indexer's ops. They are smaller on the CPU, where Triton is interpreted."""

import functools
from collections.abc import Iterator

import torch

from moeyard.attention.cache.samples import compare_mla_append
from moeyard.attention.indexer.accuracy import Call, choice_errors, exact_top_k, score_errors, stored_keys
from moeyard.attention.indexer.api import index_append
from moeyard.attention.indexer.arguments import SLOT_BYTES, WIDTH
from moeyard.attention.indexer.inputs import SCORE_KINDS, Shape, random_call, random_scores
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.checks import FLOAT_DTYPES
from moeyard.runtime.ops import Error, Sample

_FP8_ROUNDING_LIMIT = 2.0**-4  # half a step of three mantissa bits


def index_append_samples(device: torch.device) -> Iterator[Sample]:
    keys, slots = random_scores("random", 9, WIDTH, device), torch.arange(-1, 26, 3, device=device)
    for dtype in FLOAT_DTYPES:
        new = {"keys": keys.to(dtype), "slots": slots, "power_of_two_scales": dtype == torch.bfloat16}
        cache = torch.zeros(8, 4, SLOT_BYTES, dtype=torch.uint8, device=device)
        case = f"from {str(dtype).removeprefix('torch.')}"
        yield Sample(case, {"cache": cache, **new}, functools.partial(_judge_append, new))


def index_scores_samples(device: torch.device) -> Iterator[Sample]:
    contexts = (65, 0, 200, 20000) if device.type == "cuda" else (65, 0, 200)
    ragged = (1, 2, 11, 3)[: len(contexts)]
    for shape in (
        Shape(contexts),
        Shape(contexts, queries=5),
        Shape(contexts, 32, ragged, page_size=16),
        Shape(contexts, 20, 2, "bf16", page_size=1),
    ):
        call = random_call(shape, device)
        yield Sample(str(shape), call, functools.partial(score_errors, call))


def top_k_samples(device: torch.device) -> Iterator[Sample]:
    columns, k = (40000, 2048) if device.type == "cuda" else (3000, 512)
    lengths = torch.tensor([columns, k // 2, 0, k + 1], dtype=torch.int32, device=device)
    for kind in SCORE_KINDS:
        scores = random_scores(kind, len(lengths), columns, device)
        judge = functools.partial(compare_top_k, expected=exact_top_k(scores, k, lengths))
        yield Sample(f"{k} of {columns} {kind} scores", {"scores": scores, "k": k, "lengths": lengths}, judge)


def index_top_k_samples(device: torch.device) -> Iterator[Sample]:
    shape, k = (Shape((65, 0, 20000)), 2048) if device.type == "cuda" else (Shape((65, 0, 200)), 100)
    call = random_call(shape, device) | {"k": k}
    yield Sample(f"top {k}, {shape}", call, functools.partial(choice_errors, call))


def compare_index_scores(actual: torch.Tensor, _: torch.Tensor, call: Call) -> Iterator[Error]:
    return score_errors(call, actual)


def compare_index_top_k(actual: torch.Tensor, _: torch.Tensor, call: Call) -> Iterator[Error]:
    return choice_errors(call, actual)


def compare_top_k(actual: torch.Tensor, expected: torch.Tensor, _: object = None) -> Iterator[Error]:
    yield Error("positions that differ", float((actual != expected).sum()), 0)


def _judge_append(new: Call, cache: torch.Tensor) -> Iterator[Error]:
    reference = torch.zeros_like(cache)
    index_append(reference, **new, backend="torch")
    yield from compare_mla_append(cache, reference)

    stored, kept = stored_keys(cache, torch.arange(len(cache), device=cache.device)), new["slots"] >= 0
    wanted = torch.zeros_like(stored)
    wanted[new["slots"][kept]] = new["keys"][kept].double()
    yield Error("", worst_row_error(stored, wanted), _FP8_ROUNDING_LIMIT)
