"""Chooses a GEMM's configuration: a pin, else a trained model, else the backend's analytic rule."""

import functools
import hashlib
import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moeyard.matmul.layouts import PANEL_K, STRIP_ROWS
from moeyard.matmul.space import Config, Problem, row_bytes
from moeyard.runtime import source
from moeyard.runtime.device import DeviceInfo
from moeyard.select.features import DENSE, GROUPED, VECTOR_WIDTH, Engine, Tiling, Work
from moeyard.select.installed import installed_model, installed_pins, warn_once
from moeyard.select.model import Model
from moeyard.select.pins import PinKey

if TYPE_CHECKING:
    from moeyard.matmul.native.config import NativeConfig
    from moeyard.matmul.triton.space import TritonConfig

BACKENDS = ("native", "triton")  # those with configurations
_CHOOSING_FILES = ("cost.py", "space.py")  # a change to these alters no configuration's time


class Choice(NamedTuple):
    config: Config
    source: str  # "pin", "model" or "analytic"


def choose(backend: str, problem: Problem, info: DeviceInfo, named: Model | None = None) -> Choice:
    """Times nothing. `named` takes the place of the installed model."""
    if pinned := _pinned(backend, problem, info):
        return Choice(pinned, "pin")
    if model := serving_model(backend, problem, info, named):
        configs = space_of(backend).candidates(problem, info)
        if configs:
            return Choice(configs[model.predict_us(features(problem, configs, info)).argmin()], "model")
    return Choice(space_of(backend).choose(problem, info), "analytic")


def serving_model(backend: str, problem: Problem, info: DeviceInfo, named: Model | None) -> Model | None:
    # Only a backend's own rule knows which choices keep the order of a row's sum.
    if problem.batch_invariant:
        return None
    model = named or installed_model(engine_for(backend, problem), backend, info.arch)
    return model if model and kind_of(problem) in model.kinds else None


def ranked(
    backend: str, problem: Problem, info: DeviceInfo, model: Model | None
) -> list[tuple[Config, float | None]]:
    """The candidates with their predicted times, fastest first. Triton's analytic rule predicts none."""
    configs = space_of(backend).candidates(problem, info)
    if model:
        times = model.predict_us(features(problem, configs, info)).tolist()
    elif backend == "native":
        from moeyard.matmul.native.cost import estimated_us

        times = [estimated_us(problem, config, info) for config in configs]
    else:
        return [(config, None) for config in configs]
    return [(configs[index], times[index]) for index in np.argsort(times, kind="stable")]


def space_of(backend: str) -> ModuleType:
    return importlib.import_module(f"moeyard.matmul.{backend}.space")


def engine_for(backend: str, problem: Problem) -> Engine:
    if problem.grouping != "dense":
        return GROUPED
    return DENSE if backend == "native" else VECTOR_WIDTH


def kind_of(problem: Problem) -> str:
    out = str(problem.out_dtype).removeprefix("torch.")
    return f"gemm {problem.grouping} {problem.a_format} x {problem.w_format} to {problem.output} {out}"


def pin_key(backend: str, problem: Problem, info: DeviceInfo) -> PinKey:
    # Without the capacity, which changes from call to call while the expected rows stay.
    shape = f"{problem.expected_rows},{problem.n},{problem.k},{problem.experts}"
    return PinKey(info.name, backend, kind_of(problem), shape)


@functools.cache
def kernel_version(backend: str) -> str:
    """A digest of the backend's sources, so that no one has to remember to raise it."""
    folder = Path(__file__).with_name(backend)
    paths = [path for path in folder.glob("*.py") if path.name not in _CHOOSING_FILES]
    if backend == "native":
        paths += [*folder.glob("*.cuh"), *Path(source.__file__).with_name("include").glob("*.cuh")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


def features(problem: Problem, configs: Sequence[Config], info: DeviceInfo) -> np.ndarray:
    """For candidates of one backend."""
    backend = configs[0].backend
    tiling: Any = _native_tiling if backend == "native" else _triton_tiling
    work = Work(
        rows=problem.expected_rows,
        n=problem.n,
        k=problem.k,
        groups=problem.experts,
        capacity=problem.m * (problem.experts if problem.grouping == "counts" else 1),
        a_row_bytes=row_bytes(problem.a_format, problem.k),
        w_row_bytes=row_bytes(problem.w_format, problem.k),
        out_item_bytes=problem.out_dtype.itemsize,
        traits={name: getattr(problem, name) for name in ("a_format", "w_format", "grouping", "output")},
    )
    return engine_for(backend, problem).encode(work, [tiling(problem, config) for config in configs], info)


def _pinned(backend: str, problem: Problem, info: DeviceInfo) -> Config | None:
    pin = None if problem.batch_invariant else installed_pins().get(pin_key(backend, problem, info))
    if pin is None:
        return None
    if pin.kernel_version != kernel_version(backend):
        warn_once(f"pins for an earlier {backend} GEMM are ignored; run `moeyard tune search` again")
        return None
    for config in space_of(backend).candidates(problem, info):
        if str(config) == pin.config:
            return config
    warn_once(f"the pin {pin.config!r} does not fit this call; choosing another configuration")
    return None


def _native_tiling(problem: Problem, config: "NativeConfig") -> Tiling:
    from moeyard.matmul.native.config import shared_bytes
    from moeyard.matmul.native.route import route_for

    is_split = config.slices > 1
    return Tiling(
        rows=config.tokens,
        columns=config.tile_strips * STRIP_ROWS,
        depth=PANEL_K,
        warps=4 * config.consumers,
        stages=config.stages,
        blocks_along_k=config.split,
        slices_in_block=config.k_groups,
        multicast=config.multicast,
        blocks_per_sm=config.blocks,
        shared_bytes=shared_bytes(problem, config),
        traits={
            "pipeline": "warp_specialized",
            "epilogue": "shared_sum" if is_split else config.epilogue,
            "scheduler": "split_k" if is_split else "persistent",
            "operand": route_for(problem).operand.removesuffix("_row"),
        },
    )


def _triton_tiling(problem: Problem, config: "TritonConfig") -> Tiling:
    from moeyard.matmul.triton.space import shared_bytes

    is_split = config.split_k > 1
    return Tiling(
        rows=config.block_m,
        columns=config.block_n,
        depth=config.block_k,
        warps=config.warps,
        stages=config.stages,
        blocks_along_k=config.split_k,
        slices_in_block=1,
        multicast=1,
        blocks_per_sm=1,  # only the compiler knows how many fit
        shared_bytes=shared_bytes(problem, config),
        traits={
            "pipeline": config.pipeline,
            "epilogue": "workspace_sum" if is_split else config.epilogue,
            "scheduler": "split_k" if is_split else "tiles",
            "operand": config.method,
        },
    )
