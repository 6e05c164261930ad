"""Dispatch and combine beside a device copy of the bytes that each must move."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from moeyard.bench.results import Measurement
from moeyard.bench.timing import replay_us, time_us
from moeyard.ep.api import ExpertParallel
from moeyard.ep.batch import Dispatched
from moeyard.ep.config import EPConfig
from moeyard.runtime.device import device_info
from moeyard.testing.accuracy import worst_row_error
from moeyard.testing.ep import error_limit, exact_output
from moeyard.testing.ep_ranks import (
    Batch,
    combine_in_halves,
    dispatch_in_halves,
    forked,
    launched_group,
    open_ranks,
    random_batch,
    run_experts,
)

LOCAL_WORLD = 8
DISPATCH, COMBINE, STAGED, ROUND = "dispatch", "combine", "combine, staged", "dispatch + combine"
_TOKENS = (1, 128, 4096)
# A graph runs on several ops in turn, so that L2 is cold and the cost of starting it is shared.
_MOST_OPS = 16
_ARENAS_BYTES = 4 << 30
_EAGER_ROUNDS = 3
_CHECKED_TOKENS = 64


@dataclass
class Timings:
    us: dict[str, float]
    outs: list[list[torch.Tensor]]  # of each timed combine, for each rank here


def standard_config(device: torch.device, world: int, tokens: int, backend: str | None) -> EPConfig:
    """DeepSeek-V3's sizes on a GPU, and small ones on a CPU."""
    hidden, experts = (7168, 256) if device.type == "cuda" else (256, 32)
    experts = max(experts // world, 1) * world
    return EPConfig(hidden=hidden, num_experts=experts, top_k=8, max_tokens=tokens, backend=backend)


def measure(device: torch.device, backend: str | None, quick: bool) -> Iterator[Measurement]:
    """Under torchrun the ranks are its processes; otherwise eight share this device."""
    group, device = launched_group(device)
    world = group.size() if group else LOCAL_WORLD
    for tokens in (_TOKENS if device.type == "cuda" else (1, 4, 16))[: 2 if quick else None]:
        yield from measure_config(standard_config(device, world, tokens, backend), world, device, group)


def measure_config(
    config: EPConfig, world: int, device: torch.device, group: dist.ProcessGroup | None = None
) -> list[Measurement]:
    with contextlib.ExitStack() as stack:
        ops = [[stack.enter_context(ep) for ep in open_ranks(config, world, device, group)]]
        backend = ops[0][0].backend
        batches = [random_batch(config, config.max_tokens, device, ep.rank) for ep in ops[0]]
        arrived = dispatch_in_halves(ops[0], batches)
        rows = sum(config.max_tokens + int(got.count) for got in arrived)
        ys = [run_experts(ep, got) for ep, got in zip(ops[0], arrived, strict=True)]
        combine_in_halves(ops[0], ys, arrived)
        if device.type == "cuda" and backend != "torch":
            count = min(
                max(_ARENAS_BYTES // (world * ExpertParallel.arena_bytes(config, world)), 1), _MOST_OPS
            )
            for _ in range(count - 1):
                ops.append([stack.enter_context(ep) for ep in open_ranks(config, world, device, group)])
            timings = _time_graphs(ops, batches, ys)
        else:
            timings = _time_eagerly(ops[0], batches, ys)
        for ranks in ops:
            for ep in ranks:
                ep.check()
    error = max(_error(config, b, out) for outs in timings.outs for b, out in zip(batches, outs, strict=True))
    floor = _copy_us(rows * config.hidden * config.dtype.itemsize // 2, len(ops), device)
    place = f"{world} processes" if group else f"{world} ranks on one {device_info(device).name}"
    return [
        Measurement(
            f"{leg} ({place})",
            f"{config.max_tokens} tokens a rank",
            backend,
            us,
            2 * floor if leg == ROUND else floor,
            error,
            error_limit(config),
        )
        for leg, us in timings.us.items()
    ]


def _time_graphs(ops: list[list[ExpertParallel]], batches: list[Batch], ys: list[torch.Tensor]) -> Timings:
    """Each rank has a stream. A graph holds one leg of every op, and so can be replayed by itself."""
    streams = [torch.cuda.Stream(ep.device) for ep in ops[0]]
    arrived: dict[ExpertParallel, Dispatched] = {}
    outs: dict[ExpertParallel, torch.Tensor] = {}
    copies = {
        ep: y.clone() if op else y for op, ranks in enumerate(ops) for ep, y in zip(ranks, ys, strict=True)
    }
    timings = Timings({}, [])

    def dispatch(ep: ExpertParallel, batch: Batch) -> None:
        arrived[ep] = ep.dispatch(batch.x, batch.ids, batch.weights)

    def combine(ep: ExpertParallel, batch: Batch) -> None:
        outs[ep] = ep.combine(ep.combine_buffer(arrived[ep].handle), arrived[ep].handle)

    def combine_staged(ep: ExpertParallel, batch: Batch) -> None:
        outs[ep] = ep.combine(copies[ep], arrived[ep].handle)

    def time_leg(name: str, *steps: Callable[[ExpertParallel, Batch], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), forked(streams):
            for ranks, own_batches in zip(ops, inputs, strict=True):
                for ep, batch, stream in zip(ranks, own_batches, streams, strict=True):
                    with torch.cuda.stream(stream):
                        for step in steps:
                            step(ep, batch)
        timings.us[name] = replay_us(graph) / len(ops)
        if name != DISPATCH:
            timings.outs.append([_sample(outs[ep]) for ep in ops[-1]])
        return graph

    inputs = [[Batch(b.x.clone(), b.ids, b.weights) for b in batches] for _ in ops]
    # The first graph owns the routing of its handles, so it must outlive the second.
    graphs = [time_leg(DISPATCH, dispatch)]
    for ranks in ops:
        for ep, y in zip(ranks, ys, strict=True):
            ep.combine_buffer(arrived[ep].handle).copy_(
                run_experts(ep, arrived[ep]) if ranks is ops[-1] else y
            )
    graphs += [time_leg(COMBINE, combine), time_leg(ROUND, dispatch, combine)]
    for ranks in ops:
        arrived |= zip(ranks, dispatch_in_halves(ranks, batches), strict=True)
        for ep in ranks:
            ep.combine_buffer(arrived[ep].handle).fill_(torch.nan)
    time_leg(STAGED, combine_staged)
    return timings


def _time_eagerly(ranks: list[ExpertParallel], batches: list[Batch], ys: list[torch.Tensor]) -> Timings:
    def now_us() -> float:
        ranks[0].check()  # waits for the device
        return 1e6 * time.perf_counter()

    times = []
    for _ in range(_EAGER_ROUNDS):
        start = now_us()
        arrived = dispatch_in_halves(ranks, batches)
        middle = now_us()
        outs = combine_in_halves(ranks, ys, arrived)
        times.append((middle - start, now_us() - middle))
    dispatch, staged = map(statistics.median, zip(*times, strict=True))
    return Timings({DISPATCH: dispatch, STAGED: staged, ROUND: dispatch + staged}, [list(map(_sample, outs))])


def _copy_us(size: int, copies: int, device: torch.device) -> float:
    sources = [torch.randint(256, (size,), dtype=torch.uint8, device=device) for _ in range(copies)]
    return time_us([functools.partial(torch.empty_like(each).copy_, each) for each in sources], device)


def _sample(rows: torch.Tensor) -> torch.Tensor:
    return rows[:: max(len(rows) // _CHECKED_TOKENS, 1)].clone()


def _error(config: EPConfig, batch: Batch, sampled_out: torch.Tensor) -> float:
    sampled = Batch(_sample(batch.x), _sample(batch.ids), _sample(batch.weights))
    return worst_row_error(sampled_out, exact_output(config, sampled))
