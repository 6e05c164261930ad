"""Dispatch and combine on any backend against the torch backend, bit for bit, and against float64."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from moeyard.ep.api import ExpertParallel
from moeyard.ep.batch import Dispatched
from moeyard.ep.config import FP8, EPConfig
from moeyard.ep.placement import Placement
from moeyard.ep.ranks import (
    Batch,
    combine_in_halves,
    dispatch_in_halves,
    expert_gain,
    launched_group,
    open_ranks,
    random_batch,
    run_experts,
)
from moeyard.formats.encode import encode
from moeyard.formats.tensor import values_of
from moeyard.runtime.accuracy import Check, worst_row_error
from moeyard.runtime.backends import BackendError

Transcript = dict[str, torch.Tensor]

# Options beside the shape. Between them they use every layout, mode, wire and kind of row.
CASES: tuple[dict[str, Any], ...] = (
    {},
    {"layout": "experts", "dispatch_format": "fp8_row", "combine_wire": "fp8"},
    {"layout": "sorted", "dispatch_format": "mxfp4", "combine_mode": "scatter"},
    {"dtype": torch.float16, "dispatch_format": "mxfp8", "combine_dtype": FP8},
    {"layout": "sorted", "dispatch_format": "fp8_group"},
)
_LIMITS = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 5e-3, FP8: 7e-2}


def checks(device: torch.device, backend: str) -> Iterator[Check]:
    """Under torchrun the ranks are its processes; otherwise they all live in this one."""
    group, device = launched_group(device)
    on_gpu = device.type == "cuda"
    world = group.size() if group else 8 if on_gpu else 3
    hidden, experts, top_k, tokens = (2880, 32, 8, 64) if on_gpu else (64, 2, 3, 5)
    shape: dict[str, Any] = {
        "hidden": hidden,
        "num_experts": experts * world,
        "top_k": top_k,
        "max_tokens": tokens,
    }
    for options in CASES:
        config = EPConfig(**shape | options, backend=backend)
        try:
            ranks = open_ranks(config, world, device, group)
        except BackendError:
            continue
        sizes = [tokens - tokens * rank // max(world - 1, 1) for rank in range(world)]  # the last is idle
        batches = [random_batch(config, size, device, seed) for seed, size in enumerate(sizes)]
        with contextlib.ExitStack() as stack:
            actual = transcripts([stack.enter_context(ep) for ep in ranks], batches)
        described = [f"{name}={str(value).removeprefix('torch.')}" for name, value in options.items()]
        case = ", ".join([f"{world} ranks", *described])
        outs = {rank: transcript["out"] for rank, transcript in actual.items()}
        error = max(worst_row_error(out, exact_output(config, batches[rank])) for rank, out in outs.items())
        yield Check("ep", case, backend, error, error_limit(config))
        if backend != "torch":
            wrong = differences(actual, reference_transcripts(config, batches, device))
            yield Check("ep", f"{case}: tensors unlike torch's", backend, len(wrong), 0)


def error_limit(config: EPConfig) -> float:
    return _LIMITS[config.wire_dtype]


def exact_output(config: EPConfig, batch: Batch) -> torch.Tensor:
    """What a round with `run_experts` should return, in float64 and with no routing at all."""
    x = batch.x
    if isinstance(x, torch.Tensor) and config.dispatch_format:
        x = encode(x, config.dispatch_format)
    x = values_of(x, torch.float64)
    is_valid = (batch.ids >= 0) & (batch.ids < config.num_experts)
    gains = torch.where(is_valid, batch.weights.double() * expert_gain(batch.ids, config), 0)
    return x * gains.sum(1, keepdim=True)


def transcripts(ranks: Sequence[ExpertParallel], batches: Sequence[Batch]) -> dict[int, Transcript]:
    """Everything that one round defines, by rank. `batches` has one for each rank of the world."""
    arrived = dispatch_in_halves(ranks, [batches[ep.rank] for ep in ranks])
    records = list(map(received, arrived))
    held = [None if ep.placement is None else ep.placement.experts.to(ep.device) for ep in ranks]
    ys = list(map(run_experts, ranks, arrived, held))
    results = combine_in_halves(ranks, ys, arrived, return_weights=True)
    return {
        ep.rank: record | {"out": out, "out_weights": weights}
        for ep, record, (out, weights) in zip(ranks, records, results, strict=True)
    }


def reference_transcripts(
    config: EPConfig, batches: Sequence[Batch], device: torch.device, placement: Placement | None = None
) -> dict[int, Transcript]:
    config = dataclasses.replace(config, backend="torch")
    return transcripts(ExpertParallel.local(config, len(batches), device, placement=placement), batches)


def received(got: Dispatched) -> Transcript:
    """Copies of the defined parts of `got`."""
    count, tokens = int(got.count), got.tokens
    record = {"count": got.count, "ids": got.topk_ids, "weights": got.topk_weights[:count]}
    parts = (
        {"data": tokens}
        if isinstance(tokens, torch.Tensor)
        else {"data": tokens.data, "scales": tokens.scales}
    )
    if got.counts is not None:
        used: Any = torch.arange(tokens.shape[1], device=tokens.device) < got.counts[:, None]
        record["counts"] = got.counts
    elif got.offsets is not None:
        used = slice(int(got.offsets[-1]))
        record["offsets"] = got.offsets
    else:
        used = slice(count)
    record |= {name: part.view(torch.uint8)[used] for name, part in parts.items()}
    return {name: tensor.clone() for name, tensor in record.items()}


def differences(actual: dict[int, Transcript], expected: dict[int, Transcript]) -> list[str]:
    """The tensors of `actual` that are not exactly as expected. One NaN equals another."""
    return [
        f"{name} on rank {rank}"
        for rank, transcript in actual.items()
        for name, wanted in expected[rank].items()
        if not _are_same(transcript[name], wanted)
    ]


def _are_same(actual: torch.Tensor, wanted: torch.Tensor) -> bool:
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not actual.is_floating_point():
        return torch.equal(actual, wanted)
    actual, wanted = actual.float(), wanted.float()
    has_same_bits = actual.view(torch.int32) == wanted.view(torch.int32)
    return bool((has_same_bits | (actual.isnan() & wanted.isnan())).all())
