"""Where the time of a captured graph goes, launch by launch."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from moeyard.bench.timing import Captured
from moeyard.matmul.layouts import PANEL_K
from moeyard.runtime.plan import NativeLaunch, Plan, TritonLaunch

_REPLAYS = 5


class Span(NamedTuple):
    """One run of a kernel, in microseconds."""

    start: float
    end: float
    name: str


class Launch(NamedTuple):
    name: str
    added_us: float  # from the end of the launch before it to its own. These add up to the call's time
    running_us: float  # from its start, which includes its wait for the launch before it


def profile(captured: Captured, plans: Sequence[Plan]) -> list[Launch]:
    """`plans` are those of one call, and give the launches fuller names."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(_REPLAYS):
            captured.graph.replay()
        torch.cuda.synchronize()
    events = [
        event for event in profiler.events() or () if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    spans = [Span(event.time_range.start, event.time_range.end, event.name) for event in events]
    launches, names = typical_launches(spans, _REPLAYS * captured.calls), names_in(plans)
    if len(names) != len(launches):  # torch has launched some of them
        return launches
    return [launch._replace(name=name) for launch, name in zip(launches, names, strict=True)]


def typical_launches(spans: Sequence[Span], calls: int) -> list[Launch]:
    """The median over `calls` equal calls, of which the first only gives the second its start."""
    spans, (count, spare) = sorted(spans, key=lambda span: span.end), divmod(len(spans), calls)
    if not count or spare:
        raise RuntimeError(
            f"the profiler saw {len(spans)} kernels; expected as many for each of {calls} calls"
        )
    launches = []
    for place in range(count):
        runs = range(count + place, len(spans), count)
        added = statistics.median(spans[run].end - spans[run - 1].end for run in runs)
        running = statistics.median(spans[run].end - spans[run].start for run in runs)
        launches.append(Launch(spans[place].name, added, running))
    return launches


def names_in(plans: Sequence[Plan]) -> list[str]:
    return [
        _name(step) for plan in plans for step in plan.steps if isinstance(step, NativeLaunch | TritonLaunch)
    ]


def _name(step: NativeLaunch | TritonLaunch) -> str:
    if isinstance(step, TritonLaunch):
        return step.kernel.fn.__name__
    entry, params, constants = step.source.entry, step.params, dict(step.source.constants)
    if entry == "gemm":
        n, k = params["n"] * (1 + constants["GATED"]), params["weight_panels"] * PANEL_K
        return f"{'grouped_' * (params['row_index'] is not None)}gemm {n} x {k}"
    if entry == "rms_norm":
        return "weighted sum + " * bool(constants["TERMS"]) + entry + " + router" * bool(constants["ROUTED"])
    return entry
