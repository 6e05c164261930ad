"""`moeyard bench layer`: one decoder layer beside its floor, with no engine."""

from typing import Annotated

import typer

from moeyard.bench.sizes import positive_sizes
from moeyard.bench.vllm.presets import CASES, Case
from moeyard.cli.bench_report import report
from moeyard.cli.output import BackendOption, DeviceOption, JsonOption, NoOverlapOption, errors, print_table
from moeyard.runtime import overlap
from moeyard.runtime.device import resolve_device

_CPU_CASES = (Case(1, 64), Case(4, 128))


def layer(
    cases: Annotated[
        list[str] | None, typer.Argument(help="BATCH,CONTEXT. The default is five standard cases.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="moonlight (the default on a GPU), deepseek-v3 or small.")
    ] = None,
    weight_format: Annotated[str, typer.Option(help="Of the routed experts.")] = "mxfp4",
    dense_format: Annotated[str, typer.Option(help="Of the projections and the shared experts.")] = "bf16",
    activation_format: Annotated[
        str | None, typer.Option(help="What goes into each packed weight, such as fp8_group.")
    ] = None,
    kv_cache: Annotated[str, typer.Option(help="bf16, fp16, fp8 or fp8_656.")] = "bf16",
    no_stack: Annotated[
        bool,
        typer.Option("--no-stack", help="Launch the shared experts apart, even in the routed ones' format."),
    ] = False,
    launches: Annotated[bool, typer.Option("--launches", help="Also give the time of each launch.")] = False,
    backend: BackendOption = None,
    no_overlap: NoOverlapOption = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """One decoder layer with random weights, in a CUDA graph."""
    from moeyard.bench.layer import Setup, measure

    target = resolve_device(device)
    usual_model, usual_cases = ("moonlight", CASES) if target.type == "cuda" else ("small", _CPU_CASES)
    chosen = [Case(*positive_sizes(text, "BATCH,CONTEXT")) for text in cases or []] or usual_cases
    stacks = weight_format == dense_format and not no_stack
    setup = Setup(model or usual_model, weight_format, dense_format, activation_format, kv_cache, stacks)
    with overlap.allowed(not no_overlap), errors.status("Timing"):
        results = list(measure(setup, chosen, target, backend, launches))
    report([*results], target, json)
    for result in results if launches and not json else ():
        rows = [(name, f"{added:.1f}", f"{running:.1f}") for name, added, running in result.launches]
        print_table(f"Launches at {result.shape}, in microseconds", ("launch", "adds", "runs for"), rows)
    if not all(result.passed for result in results):
        raise typer.Exit(1)
