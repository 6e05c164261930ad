"""Measures an op's candidates, for a table to train on or for pins."""

import itertools
import multiprocessing
import os
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moeyard.attention.decode.space import MOST_PLAIN_QUERIES
from moeyard.runtime.cpp import cache
from moeyard.runtime.cpp.compiler import cache_key, compile_kernel
from moeyard.runtime.device import DeviceInfo, device_info
from moeyard.select import pins
from moeyard.select.model import Model
from moeyard.select.selector import BACKENDS
from moeyard.tune.table import Table, extending
from moeyard.tune.workloads import (
    AnyShape,
    brief_time_us,
    times_in_turns_us,
    workload_of,
    workload_type,
)

Progress = Callable[[int, int], None]

_MOST_COMPILERS = 16  # each is a process that imports torch


class Found(NamedTuple):
    shape: AnyShape
    config: str
    time_us: float
    analytic_us: float | None
    measured: int


def tunable_backend(shapes: Sequence[AnyShape], device: torch.device, named: str | None) -> str:
    """The first shape's backend, which must take the others too."""
    backend = shapes[0].backend(device, named)
    for shape in shapes:
        check_tunable(shape, shape.backend(device, backend))
    return backend


def check_tunable(shape: AnyShape, backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError("the torch backend has no configurations; use a GPU, or name another with --backend")
    if backend != "native" and getattr(shape, "output", None) == "gated":
        raise ValueError(f"only the native backend has gated products, and this is {backend}")
    if backend == "native" and getattr(shape, "queries", 0) > MOST_PLAIN_QUERIES:
        raise ValueError(f"native cuts over {MOST_PLAIN_QUERIES} queries into groups, which cannot be tuned")


def collect(
    path: Path,
    shapes: Sequence[AnyShape],
    device: torch.device,
    backend: str,
    most: int | None,
    tell: Progress,
) -> Table:
    """Adds to the table at `path` whatever it lacks, with up to `most` candidates for each shape.

    `tell` hears of the kernels that were compiled, and then of the candidates that were timed.
    """
    info, selector = device_info(device), shapes[0].selector
    with extending(path, Table(info, backend, selector.kernel_version(backend), selector.op)) as (
        table,
        record,
    ):
        missing = {}
        for shape in shapes:
            timed = table.times_us.get(shape, {})
            if configs := [each for each in sampled(shape, backend, info)[:most] if str(each) not in timed]:
                missing[shape] = configs
        compile_ahead(missing, backend, info, tell)
        done, total = itertools.count(1), sum(map(len, missing.values()))
        for shape, configs in missing.items():
            workload = workload_of(shape, device, backend)
            for config in map(str, configs):
                passes = workload.passes(config)
                record(shape, config, brief_time_us(workload.calls(config), device) if passes else None)
                _stop_if_faulted(device)
                tell(next(done), total)
            del workload  # before the next takes its memory
    return table


def sampled(shape: AnyShape, backend: str, info: DeviceInfo) -> list[Any]:
    """All candidates, in an order of which any start is a fair sample that likely holds the best.

    After the analytic choice, these take turns: the next best prediction as a call sees the shape, the next
    best for the scenario that is timed, and a random one.
    """
    selector, problem = shape.selector, shape.problem(info)
    model = selector.serving_model(backend, problem, info, None)
    rankings = [selector.ranked(backend, problem, info, model, known) for known in (None, shape.scenario)]
    likely = [[config for config, _ in ranking] for ranking in rankings]
    listed = selector.candidates(backend, problem, info)
    shuffled = random.Random(str(shape)).sample(listed, len(listed))  # alike in every run
    turns = itertools.chain.from_iterable(zip(*likely, shuffled, strict=True))
    return list(dict.fromkeys([selector.analytic(backend, problem, info), *turns]))


def compile_ahead(
    wanted: Mapping[AnyShape, Sequence[Any]], backend: str, info: DeviceInfo, tell: Progress
) -> None:
    """Fills the disk cache on all cores. A kernel that fails here fails again, and is reported, when run."""
    if backend != "native":
        return
    needed = {
        workload_type(shape).native_source(shape, config, info)
        for shape, configs in wanted.items()
        for config in configs
    }
    if not (sources := [each for each in needed if cache.load(cache_key(each, info.arch)) is None]):
        return
    workers = min(len(os.sched_getaffinity(0)), len(sources), _MOST_COMPILERS)
    # A forked process would inherit the CUDA context.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        jobs = [pool.submit(compile_kernel, source, info.arch) for source in sources]
        for done, _ in enumerate(as_completed(jobs), 1):
            tell(done, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def likeliest(shape: AnyShape, backend: str, info: DeviceInfo, top: int, named: Model | None) -> list[Any]:
    """The analytic choice and then the `top` best predictions; all candidates, if nothing predicts."""
    selector, problem = shape.selector, shape.problem(info)
    ranking = selector.ranked(backend, problem, info, selector.serving_model(backend, problem, info, named))
    likely = [config for place, (config, time) in enumerate(ranking) if place < top or time is None]
    return list(dict.fromkeys([selector.analytic(backend, problem, info), *likely]))


def pin_fastest(
    path: Path, shape: AnyShape, configs: Sequence[Any], device: torch.device, backend: str
) -> Found:
    """`configs` starts with the analytic choice."""
    times = careful_times_us(shape, list(map(str, configs)), device, backend)
    passed = {config: time for config, time in times.items() if time is not None}
    if not passed:
        raise RuntimeError(f"no candidate gave the right result on {shape}")
    best, info = min(passed, key=passed.__getitem__), device_info(device)
    key = shape.selector.pin_key(backend, shape.problem(info), info)
    pins.add(path, key, pins.Pin(shape.selector.kernel_version(backend), best))
    return Found(shape, best, passed[best], times[str(configs[0])], len(times))


def careful_times_us(
    shape: AnyShape, configs: Sequence[str], device: torch.device, backend: str
) -> dict[str, float | None]:
    """A candidate that fails its check has no time."""
    workload = workload_of(shape, device, backend)
    passed = [config for config in configs if workload.passes(config)]
    times: dict[str, float | None] = dict.fromkeys(configs)
    times.update(zip(passed, times_in_turns_us([*map(workload.calls, passed)], device), strict=True))
    _stop_if_faulted(device)
    return times


def _stop_if_faulted(device: torch.device) -> None:
    """After one kernel faults every later one fails too, and must not be blamed."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
