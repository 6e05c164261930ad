"""How ops are timed, and the floors that no kernel can beat."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from moeyard.runtime.arithmetic import ceil_div

COLD_BYTES = 256 << 20  # several times any L2 cache
MOST_COPIES = 512  # smaller data stays in L2, but its launch then takes most of the time
REPLAYS = 15
WARM_UP_REPLAYS = 3
LEAST_CALLS = 4  # in one graph, so that the cost of starting it is shared
TURNS, REPLAYS_IN_TURN = 6, 3  # the first replay of a turn is dropped
_CPU_TURNS = 2

# Measured on an H100 80GB HBM3: a bare streaming read, and the best matrix rates seen.
FLOOR_LATENCY_US = 1.7
FLOOR_BYTES_PER_US = 3.11e6
FLOOR_FLOPS_PER_US = {16: 790e6, 8: 1400e6}

Calls = Sequence[Callable[[], Any]]  # one for each copy of the data


class Timed(NamedTuple):
    us: float  # of one call
    result: Any  # of the first call, as the timed graph left it


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int
    result: Any = None  # of the first call


def floor_us(moved_bytes: int, flops: int, operand_bits: int = 16) -> float:
    """The least time that an H100 could take."""
    return max(FLOOR_LATENCY_US + moved_bytes / FLOOR_BYTES_PER_US, flops / FLOOR_FLOPS_PER_US[operand_bits])


def cold_copies(bytes_each: int) -> int:
    """How many copies of its data an op must cycle through to find none of it in L2."""
    return min(ceil_div(COLD_BYTES, bytes_each), MOST_COPIES)


def cold_clones(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor, and on a GPU the other `cold_copies` of it."""
    others = cold_copies(tensor.nbytes) - 1 if tensor.is_cuda else 0
    return [tensor, *(tensor.clone() for _ in range(others))]


def time_in_turns(rivals: Sequence[Calls], device: torch.device) -> list[Timed]:
    """The rivals take turns, since a warming card drifts by more than they differ."""
    if device.type != "cuda":
        results = [calls[0]() for calls in rivals]
        turns = [[statistics.median(map(_wall_us, calls)) for calls in rivals] for _ in range(_CPU_TURNS)]
        return [*map(Timed, typical_times(turns), results)]
    with torch.cuda.device(device):
        for call in itertools.chain.from_iterable(rivals):
            call()  # compiles and loads
        torch.cuda.empty_cache()  # a capture that runs out of memory cannot do this
        graphs = [capture(calls, device) for calls in rivals]
        return [*map(Timed, replays_in_turns_us(graphs), (each.result for each in graphs))]


def capture(calls: Calls, device: torch.device) -> Captured:
    """Their kernels must be loaded."""
    first, *others = list(calls) * ceil_div(LEAST_CALLS, len(calls))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # `torch.cuda.graph` would free all cached memory first, which takes longer than the timing.
    with torch.cuda.stream(_capture_stream(device)):
        graph.capture_begin()
        try:
            result = first()
            for call in others:
                call()
        finally:
            graph.capture_end()
    return Captured(graph, 1 + len(others), result)


def replays_in_turns_us(rivals: Sequence[Captured]) -> list[float]:
    """The time of one call of each.

    A rival that draws much power slows the clock for the next, so the turns go round in both directions.
    """
    turns = np.zeros((TURNS, len(rivals)))
    for turn, step in np.ndindex(turns.shape):
        place = -step if turn % 2 else step
        turns[turn, place] = replay_us(rivals[place].graph, REPLAYS_IN_TURN, warm_ups=1) / rivals[place].calls
    return typical_times(turns.tolist())


def typical_times(turns: Sequence[Sequence[float]]) -> list[float]:
    """Each rival's share of its turn decides. Plain medians could straddle a step in the clock."""
    totals = np.sum(turns, axis=1, keepdims=True)
    return (np.median(np.array(turns) / totals, axis=0) * np.median(totals)).tolist()


def replay_us(graph: torch.cuda.CUDAGraph, replays: int = REPLAYS, warm_ups: int = WARM_UP_REPLAYS) -> float:
    """The median time of one replay."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    times = [1e3 * marks[index].elapsed_time(marks[index + 1]) for index in range(replays)]
    return statistics.median(times[warm_ups:])


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _wall_us(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
