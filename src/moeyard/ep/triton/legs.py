"""The Triton kernels as legs."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from moeyard.ep.config import FP8, Problem
from moeyard.ep.legs import Arguments, Constants, LaunchSize, Leg
from moeyard.ep.triton.combine import combine
from moeyard.ep.triton.dispatch import dispatch
from moeyard.ep.triton.expand import expand
from moeyard.formats.elements import BF16, E4M3, FP16, FP32
from moeyard.formats.numbers import FORMATS
from moeyard.runtime.arithmetic import next_power_of_two
from moeyard.runtime.plan import AddressOf, Plan

# By element code. fp8 is handled as bytes.
_DTYPES = {FP32.code: tl.float32, BF16.code: tl.bfloat16, FP16.code: tl.float16, E4M3.code: tl.uint8}
_MOST_TILE_ROWS = 8
_TILE_BYTES = 32768  # copied at a time
_SUMMED_BYTES = 16384  # of a token at a time


class _Sizes:
    """Constants as attributes. Triton tells compiled kernels apart by the repr."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._digest = hashlib.sha256(repr(sorted(values.items())).encode()).hexdigest()[:24]
        for name, value in values.items():
            setattr(self, name, value if triton.knobs.runtime.interpret else tl.constexpr(value))

    def __repr__(self) -> str:
        return f"Sizes_{self._digest}"


@functools.cache
def _sizes(items: tuple[tuple[str, int], ...], threads: int) -> _Sizes:
    """The constants, with the sizes of the kernels' tensors, which are powers of two."""
    values: dict[str, Any] = dict(items)
    ranks, choices = next_power_of_two(values["WORLD"]), next_power_of_two(values["TOP_K"])
    bins, hidden = (
        max(next_power_of_two(values["LOCAL_EXPERTS"] + 1), 64),
        next_power_of_two(values["HIDDEN"]),
    )
    tile = min(next_power_of_two(values["MAX_TOKENS"]), _MOST_TILE_ROWS)
    format = (None, *FORMATS)[values["WIRE_FORMAT"]]
    # Quantizing takes registers, and most where each group's scale is found by division.
    piece = (
        _TILE_BYTES
        // max(tile, 2)
        // (1 if not format else 4 if FORMATS[format].has_fp32_block_scales else 2)
    )
    for name in ("X", "OUT", "WIRE"):
        kind = values[f"{name}_TYPE"]
        values |= {f"{name}_DTYPE": _DTYPES[kind], f"{name}_BYTES": _DTYPES[kind].primitive_bitwidth // 8}
    return _Sizes(
        values
        | {
            "FORMAT": format,
            "CAPACITY": values["WORLD"] * values["MAX_TOKENS"],
            "TERMS": values["TOP_K" if values["EXPANDS"] else "WORLD"],
            "RANKS": ranks,
            "CHOICES": choices,
            "BINS": bins,
            "POLLERS": max(threads, ranks * ranks),
            "FILL": 4 * threads,
            "COUNTED": min(
                next_power_of_two(values["MAX_TOKENS"]), max(4 * threads // max(ranks, choices), 1)
            ),
            "TILE": tile,
            "EXPAND_TILE": min(max(16 * threads // (choices * bins), 1), tile),
            "PIECE_BYTES": min(piece, max(4 * hidden, 128)),
            "SUMMED": min(_SUMMED_BYTES // max(values["OUT_BYTES"], 2), hidden),
        }
    )


@functools.cache
def _kernel(function: Callable[..., None]) -> Any:
    """With no argument specialized, no call after the first compiles anything."""
    names = [name for name in inspect.signature(function).parameters if name != "C"]
    return triton.jit(function, do_not_specialize=names)


def _launch(
    function: Callable[..., None], plan: Plan, constants: Constants, threads: int, arguments: Arguments
) -> None:
    given = {
        name: AddressOf(value) if isinstance(value, torch.Tensor) else value or 0
        for name, value in arguments.items()
    }
    # The kernel finds its peers' addresses in its own section.
    base, blocks = arguments["peers"][arguments["rank"]], arguments["blocks"]
    del given["peers"], given["blocks"]
    plan.launch_triton(
        _kernel(function),
        (blocks,),
        base=base,
        **given,
        C=_sizes(tuple(constants.items()), threads),
        num_warps=threads // plan.info.wave_size,
        num_stages=1,
        enable_fp_fusion=False,
    )


def _refuse_fp8(problem: Problem) -> str | None:
    if problem.config.output_dtype == FP8:
        return f"combine_dtype is {FP8}; Triton's combine takes bf16, fp16 and fp32"
    return None


def _refuse_fp8_and_scatter(problem: Problem) -> str | None:
    if problem.config.combine_mode != "gather":
        return f"combine_mode is {problem.config.combine_mode!r}; its combine is a gather"
    return _refuse_fp8(problem)


DISPATCH = Leg(
    "triton dispatch",
    functools.partial(_launch, dispatch),
    # Every warp repeats the routing's arithmetic, so fewer of them end sooner.
    {1: LaunchSize(1, 256), 8: LaunchSize(4, 256), 32: LaunchSize(16, 256), 256: LaunchSize(128, 256)},
    resets_counters=True,
)
EXPAND = Leg(
    "triton expand",
    functools.partial(_launch, expand),
    {8: LaunchSize(4, 512), 64: LaunchSize(32, 512), 256: LaunchSize(128, 512)},
    resets_counters=True,
)
COMBINE = Leg(
    "triton combine",
    functools.partial(_launch, combine),
    {1: LaunchSize(1, 512), 4: LaunchSize(4, 512), 16: LaunchSize(16, 512), 128: LaunchSize(128, 512)},
    resets_counters=True,
    stages=True,
    why_unsupported=_refuse_fp8,
)
GATHER_COMBINE = dataclasses.replace(COMBINE, why_unsupported=_refuse_fp8_and_scatter)
