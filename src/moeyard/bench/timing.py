"""How ops are timed, and the floors that no kernel can beat."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from moeyard.runtime.arithmetic import ceil_div

COLD_BYTES = 256 << 20  # several times any L2 cache
MOST_COPIES = 512  # smaller data stays in L2, but its launch then takes most of the time
REPLAYS = 15
WARM_UP_REPLAYS = 3
LEAST_CALLS = 4  # in one graph, so that the cost of starting it is shared

# Measured on an H100 80GB HBM3: a bare streaming read, and the best matrix rates seen.
FLOOR_LATENCY_US = 1.7
FLOOR_BYTES_PER_US = 3.11e6
FLOOR_FLOPS_PER_US = {16: 790e6, 8: 1400e6}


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


def time_us(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The median time of one call. `calls` has one for each copy of the data."""
    for call in calls:
        call()  # compiles and loads
    if device.type != "cuda":
        return statistics.median(_wall_us(call) for call in calls)
    calls = list(calls) * ceil_div(LEAST_CALLS, len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return replay_us(graph) / len(calls)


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


def _wall_us(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
