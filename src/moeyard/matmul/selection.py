"""Describes each GEMM backend's problems and configurations to the selector."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from moeyard.matmul.features import DENSE, GROUPED, VECTOR_WIDTH, Tiling, Work
from moeyard.matmul.layouts import PANEL_K
from moeyard.matmul.routings import typical_counts
from moeyard.matmul.space import Config, Problem, row_bytes
from moeyard.runtime.device import DeviceInfo
from moeyard.select.features import Engine
from moeyard.select.model import Scenarios
from moeyard.select.selector import Selector

if TYPE_CHECKING:
    from moeyard.matmul.native.config import NativeConfig
    from moeyard.matmul.triton.space import TritonConfig

_FOLDER = Path(__file__).parent
_MOST_TYPICAL = 32  # experts that stand for all


class GemmSelector(Selector[Problem, Config]):
    op = "gemm"
    kernel_files: ClassVar = {
        "native": (_FOLDER / "native/gemm.cuh",),
        "triton": (_FOLDER / "triton/kernel.py",),
    }

    def candidates(self, backend: str, problem: Problem, info: DeviceInfo) -> Sequence[Config]:
        return space_of(backend).candidates(problem, info)

    def analytic(self, backend: str, problem: Problem, info: DeviceInfo) -> Config:
        return space_of(backend).choose(problem, info)

    def estimates_us(
        self, backend: str, problem: Problem, configs: Sequence[Any], info: DeviceInfo
    ) -> np.ndarray | None:
        if backend != "native":
            return None
        return backend_module(backend, "cost").estimates_us(problem, configs, info)

    def engine_for(self, backend: str, problem: Problem) -> Engine:
        if problem.grouping != "dense":
            return GROUPED
        return DENSE if backend == "native" else VECTOR_WIDTH

    def scenarios(
        self,
        backend: str,
        problem: Problem,
        configs: Sequence[Config],
        info: DeviceInfo,
        known: str | None = None,
    ) -> Scenarios:
        """A scenario is a routing: a way in which the rows may fall to the experts."""
        weights = {known: 1.0} if known else _routing_weights(problem)
        typical = min(problem.experts, _MOST_TYPICAL)
        work = Work(
            rows=problem.expected_rows,
            n=problem.n,
            k=problem.k,
            groups=min(problem.experts, problem.m) if problem.grouping == "offsets" else problem.experts,
            capacity=_capacity(problem),
            typical_rows=np.array([typical_counts(problem.expected_rows, each, typical) for each in weights]),
            a_row_bytes=row_bytes(problem.a_format, problem.k),
            w_row_bytes=row_bytes(problem.w_format, problem.k),
            out_item_bytes=problem.out_dtype.itemsize,
            traits={
                "a_format": problem.a_format,
                "w_format": problem.weights.name,
                "output": problem.output,
                "grouping": _grouping(problem),
            },
        )
        engine = self.engine_for(backend, problem)
        if backend == "native":
            fitting = _coded_native(engine, space_of(backend).representative(problem), info)
            coded = [fitting[config] for config in configs]
        else:
            coded = [_coded_triton(engine, problem.sizeless, config) for config in configs]
        estimates = self.estimates_us(backend, problem, configs, info) if engine.reads_estimate else None
        return Scenarios([*weights.values()], engine.encode(work, np.array(coded), info, estimates))

    def kind_of(self, problem: Problem) -> str:
        out = str(problem.out_dtype).removeprefix("torch.")
        return f"gemm {_grouping(problem)} {problem.a_format} x {problem.w_format} to {problem.output} {out}"

    def shape_of(self, problem: Problem) -> str:
        # Without the capacity, which changes from call to call while the expected rows stay.
        return f"{problem.expected_rows},{problem.n},{problem.k},{problem.experts}"

    def has_fixed_order(self, problem: Problem) -> bool:
        return problem.batch_invariant


GEMM = GemmSelector()
choose = GEMM.choose


def _routing_weights(problem: Problem) -> dict[str, float]:
    """How much a choice should suit each routing."""
    if problem.grouping == "dense" or problem.expected_rows == 1:
        return {"equal": 1}
    if _capacity(problem) >= 2 * problem.experts * problem.expected_rows:  # since the counts vary
        return {"random": 0.5, "uneven": 0.5}
    return {"equal": 0.2, "random": 0.4, "uneven": 0.4}


def _capacity(problem: Problem) -> int:
    return problem.m * (problem.experts if problem.grouping == "counts" else 1)


def _grouping(problem: Problem) -> str:
    return "gathered" if problem.gathered else problem.grouping


@functools.cache
def backend_module(backend: str, name: str) -> ModuleType:
    """Backends are imported on first use, and never when they are disabled."""
    return importlib.import_module(f"moeyard.matmul.{backend}.{name}")


def space_of(backend: str) -> ModuleType:
    return backend_module(backend, "space")


@functools.cache
def _coded_native(engine: Engine, problem: Problem, info: DeviceInfo) -> dict[Config, np.ndarray]:
    configs = space_of("native").fitting(problem, info)
    return {config: engine.encode_candidate(_native_tiling(problem, config)) for config in configs}


@functools.lru_cache(maxsize=8192)
def _coded_triton(engine: Engine, problem: Problem, config: "TritonConfig") -> np.ndarray:
    return engine.encode_candidate(_triton_tiling(problem, config))


def _native_tiling(problem: Problem, config: "NativeConfig") -> Tiling:
    from moeyard.matmul.native.config import shared_bytes, width_step
    from moeyard.matmul.native.route import route_for

    is_split, operand = config.slices > 1, route_for(problem).operand
    return Tiling(
        rows=config.tokens,
        row_step=width_step(problem, config),
        columns=config.tile_columns,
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
            "operand": "fp8_token_major" if config.columns else "fp8" if operand.bits == 8 else operand.name,
        },
    )


def _triton_tiling(problem: Problem, config: "TritonConfig") -> Tiling:
    from moeyard.matmul.triton.space import shared_bytes

    is_split = config.split_k > 1
    return Tiling(
        rows=config.block_m,
        row_step=config.block_m,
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
