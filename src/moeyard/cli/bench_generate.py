"""`moeyard bench generate`: whole steps of a patched transformers model."""

import dataclasses
from typing import Annotated

import typer

from moeyard.bench.sizes import positive_sizes
from moeyard.bench.vllm import presets
from moeyard.cli.output import DeviceOption, JsonOption, print_json, print_table
from moeyard.runtime.checks import check_choice
from moeyard.runtime.device import device_info, resolve_device


def generate(
    model: Annotated[str, typer.Argument(help=f"{' or '.join(presets.MODELS)}.")] = "moonlight",
    case: Annotated[
        list[str] | None, typer.Option(help="BATCH,CONTEXT, once for each. The default is 1,1024.")
    ] = None,
    experts: Annotated[str, typer.Option(help="A format of weights.")] = "mxfp4",
    steps: Annotated[int, typer.Option(min=1, max=1000, help="How many to time.")] = 128,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Steps of `moeyard generate` on a model with random weights: replayed, eager, and the floor."""
    check_choice("MODEL", model, presets.MODELS)
    cases = [presets.Case(*positive_sizes(text, "BATCH,CONTEXT")) for text in case or []] or presets.CASES[:1]
    where = resolve_device(device)
    try:
        from moeyard.bench import generate as bench
    except ModuleNotFoundError as error:
        raise RuntimeError(str(error)) from error

    built = bench.random_model(presets.MODELS[model], experts, where)
    timings, name = [bench.measure(built, each, steps) for each in cases], device_info(where).name
    if as_json:
        facts = {"device": name, "model": model, "experts": experts}
        print_json(facts | {"timings": [dataclasses.asdict(each) for each in timings]})
    else:
        rows = [
            (
                f"{each.batch}, {each.context}",
                *(f"{time:.2f}" for time in (each.eager_ms, each.graph_ms, each.floor_ms)),
                f"{each.graph_ms / each.floor_ms:.1f}x",
                f"{each.error:.1e}",
            )
            for each in timings
        ]
        headers = "batch, context", "eager", "graph", "H100 floor", "graph / floor", "error"
        print_table(f"A step of {model} ({experts} experts) on {name}, in milliseconds", headers, rows)
    if wrong := [each.error for each in timings if not each.error <= bench.MOST_ERROR]:
        raise RuntimeError(f"the graph's logits are {wrong[0]:.3g} from the eager ones, so one is wrong")
