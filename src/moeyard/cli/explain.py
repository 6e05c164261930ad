"""`moeyard explain`: a call's candidates, their predicted times, the choice and where it came from."""

from pathlib import Path
from typing import Annotated

import typer

from moeyard.bench.tune import tunable_backend
from moeyard.bench.tune_shapes import Shape, parse_shape
from moeyard.cli.output import BackendOption, DeviceOption, JsonOption, console, print_json, print_table
from moeyard.matmul import selection
from moeyard.runtime.checks import check_choice
from moeyard.runtime.device import H100, DeviceInfo, device_info, resolve_device
from moeyard.select import model

SHAPE_HELP = "M,N,K, or M,N,K,EXPERTS with M rows expected for each expert."
AFormatOption = Annotated[str, typer.Option("--a-format", help="The format of the activations.")]
WFormatOption = Annotated[str, typer.Option("--w-format", help="The format of the weights.")]
CapacityOption = Annotated[
    int | None, typer.Option("--capacity", help="Group by counts, with room for this many rows an expert.")
]
ModelOption = Annotated[Path | None, typer.Option("--model", help="A model file to use.")]

_SOURCES = {"pin": "a pin", "model": "a trained model", "analytic": "the analytic rule"}

explain = typer.Typer(no_args_is_help=True, help="Show how a kernel's configuration is chosen.")


@explain.command()
def gemm(
    shape: Annotated[str, typer.Argument(help=SHAPE_HELP)],
    a_format: AFormatOption = "bf16",
    w_format: WFormatOption = "mxfp4",
    capacity: CapacityOption = None,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="As in gemm().")] = False,
    model_file: ModelOption = None,
    top: Annotated[int, typer.Option("--top", min=1, help="How many candidates to list.")] = 10,
    h100: Annotated[bool, typer.Option("--h100", help="Answer for an H100, on any machine.")] = False,
    backend: BackendOption = None,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """List a GEMM's candidates and the choice among them. Nothing is run."""
    parsed = parse_shape(shape, a_format, w_format, capacity)
    if h100:
        info, backend = H100, backend or "native"
        check_choice("--backend", backend, selection.BACKENDS)
    else:
        target = resolve_device(device)
        info, backend = device_info(target), tunable_backend(parsed, target, backend)
    problem = parsed.problem(info)._replace(batch_invariant=batch_invariant)
    named = named_model(model_file, parsed, backend, info)
    choice = selection.choose(backend, problem, info, named)
    serving = selection.serving_model(backend, problem, info, named)
    ranking = selection.ranked(backend, problem, info, serving)
    if ranking[0][1] is None:
        ranking.sort(key=lambda entry: entry[0] != choice.config)
    if json:
        listed = [{"config": str(config), "predicted_us": time} for config, time in ranking]
        chosen = {"config": str(choice.config), "source": choice.source}
        print_json({"device": info.name, "backend": backend, **chosen, "candidates": listed})
        return
    rows = [
        ("*" * (config == choice.config), config, "-" if time is None else f"{time:.1f}")
        for place, (config, time) in enumerate(ranking)
        if place < top or config == choice.config
    ]
    title = f"{parsed}, on {info.name}: {len(rows)} of {len(ranking)} candidates"
    print_table(title, ["", "configuration", f"{'model' if serving else 'analytic'}, us"], rows)
    console.print(f"Chosen by {_SOURCES[choice.source]}: {choice.config}", soft_wrap=True)
    if serving and serving.spec.kernel_version != selection.kernel_version(backend):
        console.print("The model was trained on another version of these kernels.")
    if named and not serving:
        console.print("The model does not serve batch-invariant calls, or kinds that it was not trained on.")


def named_model(path: Path | None, shape: Shape, backend: str, info: DeviceInfo) -> model.Model | None:
    engine = selection.engine_for(backend, shape.problem(info))
    return model.load(path, engine, backend, info.arch) if path else None
