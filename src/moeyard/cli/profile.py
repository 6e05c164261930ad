"""`moeyard profile`: a timeline of an op, for Perfetto or chrome://tracing."""

import enum
import os
from pathlib import Path
from typing import Annotated

import typer

from moeyard.cli.output import BackendOption, DeviceOption, JsonOption, print_json, print_table


class Op(enum.StrEnum):
    EP = "ep"


def profile(
    op: Annotated[Op, typer.Argument(help="What to trace.")],
    output: Annotated[
        Path, typer.Option(help="The trace file. Under torchrun each rank adds its number to the name.")
    ] = Path("moeyard-ep-trace.json"),
    tokens: Annotated[
        int | None, typer.Option(min=1, help="Tokens a rank: 128 on a GPU, 4 on a CPU.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Rounds of dispatch and combine.")] = 4,
    backend: BackendOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Trace rounds of dispatch and combine, in one process or under torchrun."""
    from moeyard.bench.ep_trace import trace
    from moeyard.runtime.device import resolve_device

    if not output.parent.is_dir() or output.is_dir() or not os.access(output.parent, os.W_OK):
        raise ValueError(f"--output is {output}; expected a file in a folder that can be written to")
    result = trace(resolve_device(device), backend, tokens, rounds, output)
    if as_json:
        spans = [{"name": name, "calls": calls, "mean_us": us} for name, calls, us in result.spans]
        print_json({"op": op.value, "backend": result.backend, "trace": str(result.path), "spans": spans})
    else:
        rows = [(name, calls, f"{us:.1f}") for name, calls, us in result.spans]
        print_table(f"{result.backend}: wrote {result.path}", ("span", "calls", "mean us"), rows)
