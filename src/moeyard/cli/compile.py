"""`moeyard compile`: an architecture's kernels, built with no GPU, and what each takes of the chip."""

import functools
import math
from typing import Annotated, Any

import torch
import typer

from moeyard.cli.output import JsonOption, console, errors, print_json, print_table
from moeyard.cli.warmup import ARCH_HELP, JobsOption, TokensOption, parse_counts, stage_bars
from moeyard.formats.numbers import FORMATS, formats_for
from moeyard.runtime.cpp.binary import resources_of
from moeyard.runtime.cpp.compiler import CompileError, compiler_version
from moeyard.runtime.ops import OPS
from moeyard.runtime.settings import disabled_backends
from moeyard.warmup.api import target_named
from moeyard.warmup.builder import build_all
from moeyard.warmup.kernels import Built, Calls
from moeyard.warmup.model import Model, model_named
from moeyard.warmup.samples import OpSamples, SampleName
from moeyard.warmup.workload import KV_CACHES, Workload

_RANKS = 8


def compile(
    arch: Annotated[str, typer.Option(help=ARCH_HELP)],
    model: Annotated[str, typer.Option(help="Whose shapes to build for, as in warmup.")] = "deepseek-v3",
    tokens: TokensOption = "1,256",
    jobs: JobsOption = None,
    json: JsonOption = False,
) -> None:
    """Build the kernels that a GPU would use. Exits with 1 if one needs more shared memory than it has."""
    target, counts, sizes = target_named(arch), tuple(parse_counts(tokens)), model_named(model)
    if "native" not in disabled_backends():
        try:
            compiler_version(arch)
        except CompileError as error:
            raise CompileError(f"{error}; MOEYARD_DISABLE=native leaves out the C++ kernels") from None
    with stage_bars(shown=not json) as progress:
        result = build_all([*_workloads(sizes, counts), *map(OpSamples, OPS)], target, jobs, progress)

    rows = sorted(map(_describe, result.kernels), key=lambda row: (row["backend"], row["kernel"]))
    too_large = sum(row["shared_bytes"] > target.shared_memory for row in rows)
    if json:
        print_json(
            {"arch": arch, "shared_limit": target.shared_memory, "kernels": rows, "on_torch": result.on_torch}
        )
    else:
        headers = ("backend", "kernel", "at tokens", "registers", "shared bytes", "spilled bytes")
        print_table(f"Kernels for {arch}", headers, map(_cells, rows))
        spilling = sum(row["spilled_bytes"] > 0 for row in rows)
        console.print(
            f"{len(rows)} kernels; {spilling} spill. A block may have {target.shared_memory} shared bytes."
        )
        if result.on_torch:
            console.print(f"The torch backend runs {', '.join(result.on_torch)}.")
    if too_large:
        errors.print(f"error: {too_large} kernels need more shared memory than {arch} has")
        raise typer.Exit(1)


def _workloads(model: Model, tokens: tuple[int, ...]) -> list[Calls]:
    """The model's sizes on one rank and on several, and in each format of weights, activations and cache."""
    ranks: dict[str, Any] = {
        "ep": model.ep_config(max_tokens=max(tokens), layout="sorted"),
        "world": math.gcd(_RANKS, model.experts),
    }
    sized = functools.partial(Workload, model, tokens)
    return [
        sized(merges_states=True),
        sized(activation_format="mxfp8", kv_cache="fp8", fp8_queries=True, **ranks),
        sized(dtype=torch.float16),
        *(sized(weight_format=name) for name in formats_for("weights")),
        *(sized(activation_format=name) for name in formats_for("activations") if name in FORMATS),
        sized(weight_format="fp8_block", activation_format="fp8_group"),
        *(sized(kv_cache=name) for name in KV_CACHES),
    ]


def _describe(kernel: Built) -> dict[str, Any]:
    resources = resources_of(kernel.code, kernel.name)
    is_sample = isinstance(kernel.step, SampleName)
    return {
        "backend": kernel.backend,
        "kernel": kernel.name,
        "tokens": 0 if is_sample else kernel.step,
        "registers": resources.registers,
        "shared_bytes": resources.shared_bytes + kernel.launch_bytes,
        "spilled_bytes": resources.spilled_bytes,
        "constants": dict(kernel.source.constants) if kernel.source else None,
        "sample": str(kernel.step) if is_sample else None,
    }


def _cells(row: dict[str, Any]) -> list[Any]:
    tokens = "sample" if row["sample"] else row["tokens"]
    return [
        row["backend"],
        row["kernel"],
        tokens,
        row["registers"],
        row["shared_bytes"],
        row["spilled_bytes"],
    ]
