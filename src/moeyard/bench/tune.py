"""Measures a GEMM's candidates, for a table to train on or for pins."""

import functools
import math
import random
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from moeyard.bench import timing
from moeyard.bench.gemm import _weights
from moeyard.bench.tune_shapes import Shape
from moeyard.bench.tune_table import Table, extending
from moeyard.matmul import api, selection
from moeyard.runtime.device import device_info
from moeyard.select import pins
from moeyard.select.model import Model
from moeyard.testing.accuracy import worst_row_error
from moeyard.testing.gemm import error_limit, in_format, offsets_of

Progress = Callable[[int, int], None]


class Found(NamedTuple):
    shape: Shape
    config: str
    time_us: float
    analytic_us: float | None
    measured: int


class Workload:
    """Random operands of one shape, and the result that each candidate must give."""

    def __init__(self, shape: Shape, device: torch.device, backend: str) -> None:
        self.shape, self.device, self.backend = shape, device, backend
        is_dense = shape.grouping == "dense"
        _, self.copies = _weights(0 if is_dense else shape.experts, shape.n, shape.k, shape.w_format, device)
        m, offsets = shape.capacity or shape.needed_rows, offsets_of(shape.counts, device)
        rows = (shape.experts, m) if shape.grouping == "counts" else (m,)
        prepare = functools.partial(
            api.prepare,
            in_format(torch.randn(*rows, shape.k, device=device), shape.a_format),
            self.copies[0],
            grouping=shape.grouping,
            row_index={"offsets": offsets, "counts": offsets.diff()}.get(shape.grouping),
            expected_rows=shape.rows,
        )
        self.problem, self.operands, self.out = prepare()
        exact_problem, exact_operands, self.expected = prepare(out_dtype=torch.float32)
        self.expected.fill_(math.nan)  # which stays in the rows that no kernel may write
        api.run(exact_problem, exact_operands, "torch", None)

    def time_us(self, config: str) -> float | None:
        """With a cold cache. A candidate that fails, or gives a wrong result, has no time."""
        calls = [
            functools.partial(api.run, self.problem, self.operands._replace(w=w), self.backend, config)
            for w in self.copies
        ]
        self.out.fill_(math.nan)
        try:
            calls[0]()
            error = worst_row_error(self.out, self.expected)
        except (torch.OutOfMemoryError, MemoryError):  # no fault of the candidate's
            raise
        except Exception as fault:  # compilers and drivers share no narrower class
            warnings.warn(f"{config} failed on {self.shape}: {fault}", RuntimeWarning, stacklevel=2)
            return None
        if not error <= error_limit(self.shape.a_format, self.shape.k, self.out.dtype):
            warnings.warn(f"{config} is off by {error:.2g} on {self.shape}", RuntimeWarning, stacklevel=2)
            return None
        return timing.time_us(calls, self.device)


def tunable_backend(shape: Shape, device: torch.device, named: str | None) -> str:
    backend = api.resolve_backend(shape.problem(device_info(device)), device, named)
    if backend not in selection.BACKENDS:
        raise ValueError("the torch backend has no configurations; use a GPU, or name another with --backend")
    return backend


def collect(
    path: Path, shapes: Sequence[Shape], device: torch.device, backend: str, most: int | None, tell: Progress
) -> Table:
    """Adds to the table at `path` whatever it lacks, with up to `most` candidates for each shape."""
    info, space = device_info(device), selection.space_of(backend)
    with extending(path, Table(info, backend, selection.kernel_version(backend))) as (table, record):
        for done, shape in enumerate(shapes):
            tell(done, len(shapes))
            problem = shape.problem(info)
            configs = [str(config) for config in space.candidates(problem, info)]
            random.Random(str(shape)).shuffle(configs)  # alike in a run that resumes
            wanted = list(dict.fromkeys([str(space.choose(problem, info)), *configs]))[:most]
            if missing := [config for config in wanted if config not in table.times_us.get(shape, {})]:
                workload = Workload(shape, device, backend)
                for config in missing:
                    record(shape, config, workload.time_us(config))
                    _stop_if_faulted(device)
    return table


def search(
    path: Path, shape: Shape, device: torch.device, backend: str, top: int, named: Model | None
) -> Found:
    """Pins the fastest of the analytic choice and the `top` best predictions; of all, with no prediction."""
    info = device_info(device)
    problem = shape.problem(info)
    ranking = selection.ranked(backend, problem, info, selection.serving_model(backend, problem, info, named))
    analytic = str(selection.space_of(backend).choose(problem, info))
    likely = [str(config) for place, (config, time) in enumerate(ranking) if place < top or time is None]
    workload = Workload(shape, device, backend)
    times = {config: workload.time_us(config) for config in dict.fromkeys([analytic, *likely])}
    _stop_if_faulted(device)
    passed = {config: time for config, time in times.items() if time is not None}
    if not passed:
        raise RuntimeError(f"no candidate gave the right result on {shape}")
    best = min(passed, key=passed.__getitem__)
    pin = pins.Pin(selection.kernel_version(backend), best)
    pins.add(path, selection.pin_key(backend, workload.problem, info), pin)
    return Found(shape, best, passed[best], times[analytic], len(times))


def _stop_if_faulted(device: torch.device) -> None:
    """After one kernel faults every later one fails too, and must not be blamed."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
