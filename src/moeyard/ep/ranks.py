"""Opens ranks and takes them through rounds, for `moeyard verify ep`, `bench ep` and `profile ep`.

Its experts only scale their rows, each by its own factor, so a row that goes astray shows in the result.
"""

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from moeyard.ep.api import ExpertParallel
from moeyard.ep.batch import Dispatched
from moeyard.ep.config import EPConfig
from moeyard.ep.peers import from_every_rank, machine_name
from moeyard.ep.reference import saturating_cast
from moeyard.formats.tensor import values_of


@dataclass
class Batch:
    x: Any  # a tensor or a QuantizedTensor
    ids: torch.Tensor
    weights: torch.Tensor


def launched_group(device: torch.device) -> tuple[dist.ProcessGroup | None, torch.device]:
    """Under torchrun, the group of its processes and this one's device. Otherwise None and `device`."""
    if not dist.is_available() or not (dist.is_initialized() or dist.is_torchelastic_launched()):
        return None, device
    if not dist.is_initialized():
        dist.init_process_group("gloo")  # and kept: a second one could meet this one's keys in the store
        atexit.register(_end_groups)
    if device.type != "cuda":
        return dist.group.WORLD, device
    device = torch.device("cuda", dist.get_node_local_rank(dist.get_rank()) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return _group_for_gpus(dist.group.WORLD, device), device


def _end_groups() -> None:
    """gloo's threads end with the last reference to their group. One that outlives Python can abort it."""
    dist.destroy_process_group()
    _group_for_gpus.cache_clear()


@functools.cache
def _group_for_gpus(world: Any, device: torch.device) -> dist.ProcessGroup:
    """The same ranks over NCCL, unless some share a GPU, which NCCL refuses.

    A rank that sees one GPU may have it alone or share it, so the ranks compare their GPUs' identities.
    """
    if dist.get_backend(world) != "gloo":
        return world
    gpus = from_every_rank((machine_name(), str(torch.cuda.get_device_properties(device).uuid)), world)
    return dist.new_group(backend="cpu:gloo,cuda:nccl") if len(set(gpus)) == len(gpus) else world


def open_ranks(
    config: EPConfig, world: int, device: torch.device, group: dist.ProcessGroup | None
) -> list[ExpertParallel]:
    """The ranks that this process drives."""
    if group is None:
        return ExpertParallel.local(config, world, device)
    return [ExpertParallel(config, group, device=device)]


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


def run_experts(ep: ExpertParallel, got: Dispatched, held: torch.Tensor | None = None) -> torch.Tensor:
    """What the rank's experts make of `got`, with NaN in the unused rows. It never waits for the device.

    Under a placement, `held` is its experts, on the device.
    """
    config, local = ep.config, ep.local_experts

    def gain_of(slots: torch.Tensor) -> torch.Tensor:
        return expert_gain(slots if held is None else held.flatten()[slots % held.numel()], config)

    x = values_of(got.tokens, torch.float32)
    rows = torch.arange(x.shape[-2], device=ep.device)
    if got.counts is not None:
        gain = gain_of(torch.arange(local, device=ep.device)[:, None] + ep.rank * local)
        used = rows < got.counts[:, None]
    elif got.offsets is not None:
        gain = gain_of(torch.searchsorted(got.offsets[1:], rows, right=True) + ep.rank * local)
        used = rows < got.offsets[-1]
    else:
        is_mine = got.topk_ids // local == ep.rank
        gain = torch.where(is_mine, got.topk_weights * gain_of(got.topk_ids), 0).sum(1)
        used = rows < got.count
    return saturating_cast(x * torch.where(used, gain, torch.nan)[..., None], config.output_dtype)


def dispatch_in_halves(ranks: Sequence[ExpertParallel], batches: Sequence[Batch]) -> list[Dispatched]:
    handles = [ep.dispatch_send(b.x, b.ids, b.weights) for ep, b in zip(ranks, batches, strict=True)]
    return [ep.dispatch_recv(handle) for ep, handle in zip(ranks, handles, strict=True)]


def combine_in_halves(
    ranks: Sequence[ExpertParallel],
    ys: Sequence[torch.Tensor],
    arrived: Sequence[Dispatched],
    **options: bool,
) -> list[Any]:
    for ep, y, got in zip(ranks, ys, arrived, strict=True):
        ep.combine_send(y, got.handle, **options)
    return [ep.combine_recv(got.handle) for ep, got in zip(ranks, arrived, strict=True)]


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


def on_streams(
    streams: Sequence[torch.cuda.Stream], step: Callable[..., Any], *columns: Sequence[Any]
) -> list[Any]:
    """Like `map`, with each call on its own stream.

    Issue one step on every rank before the next: streams may share a hardware queue, where a kernel
    that is held up holds up all those behind it.
    """
    results = []
    for stream, *arguments in zip(streams, *columns, strict=True):
        with torch.cuda.stream(stream):
            results.append(step(*arguments))
    return results


def dispatch_whole(ep: ExpertParallel, batch: Batch) -> Dispatched:
    return ep.dispatch(batch.x, batch.ids, batch.weights)


def combine_in_place(ep: ExpertParallel, got: Dispatched) -> torch.Tensor:
    return ep.combine(ep.combine_buffer(got.handle), got.handle)
