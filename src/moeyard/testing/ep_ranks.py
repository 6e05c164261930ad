"""Drives expert-parallel ranks through a round, with experts that show any slip in the routing."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moeyard.ep.api import ExpertParallel
from moeyard.ep.batch import Dispatched, Rows
from moeyard.ep.config import EPConfig
from moeyard.ep.reference import saturating_cast
from moeyard.formats.tensor import QuantizedTensor


@dataclass
class Batch:
    x: Rows
    ids: torch.Tensor
    weights: torch.Tensor


def random_batch(config: EPConfig, tokens: int, device: torch.device, seed: int) -> Batch:
    """Normal tokens, each with distinct experts drawn evenly."""
    source = torch.Generator(device).manual_seed(seed)
    x = torch.randn(tokens, config.hidden, generator=source, device=device, dtype=config.dtype)
    scores = torch.rand(tokens, max(config.num_experts, config.top_k), generator=source, device=device)
    ids = scores.topk(config.top_k).indices % config.num_experts
    weights = torch.rand(tokens, config.top_k, generator=source, device=device) + 0.25
    return Batch(x, ids.int(), weights / config.top_k)


def expert_gain(ids: torch.Tensor, config: EPConfig) -> torch.Tensor:
    """Expert e multiplies its row by this, so that no two experts agree."""
    return 0.5 + (ids * 5 % config.num_experts + ids / config.num_experts) / config.num_experts


def run_experts(ep: ExpertParallel, got: Dispatched) -> torch.Tensor:
    """What the rank's experts make of `got`, with NaN in the unused rows. It never waits for the device."""
    config, local = ep.config, ep.config.num_experts // ep.world
    x = got.tokens.dequantize() if isinstance(got.tokens, QuantizedTensor) else got.tokens.float()
    rows = torch.arange(x.shape[-2], device=ep.device)
    if got.counts is not None:
        gain = expert_gain(torch.arange(local, device=ep.device)[:, None] + ep.rank * local, config)
        used = rows < got.counts[:, None]
    elif got.offsets is not None:
        gain = expert_gain(torch.searchsorted(got.offsets[1:], rows, right=True) + ep.rank * local, config)
        used = rows < got.offsets[-1]
    else:
        is_mine = got.topk_ids // local == ep.rank
        gain = torch.where(is_mine, got.topk_weights * expert_gain(got.topk_ids, config), 0).sum(1)
        used = rows < got.count
    return saturating_cast(x * torch.where(used, gain, torch.nan)[..., None], config.output_dtype)


def round_in_halves(ranks: Sequence[ExpertParallel], batches: Sequence[Batch], **options: bool) -> list[Any]:
    """One round on the current stream. `options` go to combine."""
    handles = [ep.dispatch_send(b.x, b.ids, b.weights) for ep, b in zip(ranks, batches, strict=True)]
    for ep, handle in zip(ranks, handles, strict=True):
        ep.combine_send(run_experts(ep, ep.dispatch_recv(handle)), handle, **options)
    return [ep.combine_recv(handle) for ep, handle in zip(ranks, handles, strict=True)]


@contextlib.contextmanager
def forked(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """Within it `streams` run side by side, after the current stream's earlier work and before its later."""
    current = torch.cuda.current_stream()
    for stream in streams:
        stream.wait_stream(current)
    try:
        yield
    finally:
        for stream in streams:
            current.wait_stream(stream)
