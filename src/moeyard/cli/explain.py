"""`moeyard explain`: a call's candidates, their predicted times, the choice and where it came from."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from moeyard.bench import tune_mla_shapes, tune_shapes
from moeyard.bench.tune import check_tunable, tunable_backend
from moeyard.bench.tune_workloads import AnyShape
from moeyard.cli.output import BackendOption, DeviceOption, JsonOption, console, print_json, print_table
from moeyard.mla.splits import SplitRule
from moeyard.runtime.checks import check_choice
from moeyard.runtime.device import H100, DeviceInfo, device_info, resolve_device
from moeyard.runtime.settings import disabled_backends
from moeyard.select import model
from moeyard.select.selector import BACKENDS

GEMM_SHAPE_HELP = "M,N,K, or M,N,K,EXPERTS with M rows expected for each expert."
MLA_SHAPE_HELP = "BATCH,QUERIES,HEADS,CONTEXT."

# These have no defaults here, so that `tune` can refuse one op's options for the other.
AFormatOption = Annotated[
    str | None,
    typer.Option("--activation-format", help="GEMM: the activations' format. The default is bf16."),
]
WFormatOption = Annotated[
    str | None, typer.Option("--weight-format", help="GEMM: the weights' format. The default is mxfp4.")
]
CapacityOption = Annotated[
    int | None, typer.Option("--capacity", help="GEMM: group by counts, with this many rows an expert.")
]
GatedOption = Annotated[
    bool | None, typer.Option("--gated", help="GEMM: the MoE layer's first product, with its activation.")
]
GatheredOption = Annotated[
    bool | None, typer.Option("--gathered", help="GEMM: gated, and reading unsorted tokens.")
]
QFormatOption = Annotated[
    str | None, typer.Option("--q-format", help="MLA: bf16 (the default), fp16 or fp8.")
]
KVFormatOption = Annotated[
    str | None, typer.Option("--kv-cache", help="MLA: bf16 (the default), fp16, fp8 or fp8_656.")
]
PageSizeOption = Annotated[int | None, typer.Option("--page-size", help="MLA: tokens. The default is 64.")]
WidthsOption = Annotated[
    str | None, typer.Option("--widths", help="MLA: LATENT,ROPE. The default is 512,64.")
]
ModelOption = Annotated[Path | None, typer.Option("--model", help="A model file to use.")]

_InvariantOption = Annotated[bool, typer.Option("--batch-invariant", help="As in the call.")]
_TopOption = Annotated[int, typer.Option("--top", min=1, help="How many candidates to list.")]
_H100Option = Annotated[bool, typer.Option("--h100", help="Answer for an H100, on any machine.")]
_SOURCES = {"pin": "a pin", "model": "a trained model", "analytic": "the analytic rule"}

explain = typer.Typer(no_args_is_help=True, help="Show how a kernel's configuration is chosen.")


@explain.command()
def gemm(
    shape: Annotated[str, typer.Argument(help=GEMM_SHAPE_HELP)],
    a_format: AFormatOption = None,
    w_format: WFormatOption = None,
    capacity: CapacityOption = None,
    gated: GatedOption = None,
    gathered: GatheredOption = None,
    batch_invariant: _InvariantOption = False,
    model_file: ModelOption = None,
    top: _TopOption = 10,
    h100: _H100Option = False,
    backend: BackendOption = None,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """List a GEMM's candidates and the choice among them. Nothing is run."""
    options = given(a_format=a_format, w_format=w_format, capacity=capacity, gated=gated, gathered=gathered)
    parsed = tune_shapes.parse_shape(shape, **options)
    info, backend = _target(parsed, h100, device, backend)
    problem = parsed.problem(info)._replace(batch_invariant=batch_invariant)
    _explain(parsed, problem, info, backend, model_file, top, json)


@explain.command()
def mla(
    shape: Annotated[str, typer.Argument(help=MLA_SHAPE_HELP)],
    q_format: QFormatOption = None,
    kv_format: KVFormatOption = None,
    page_size: PageSizeOption = None,
    widths: WidthsOption = None,
    batch_invariant: _InvariantOption = False,
    model_file: ModelOption = None,
    top: _TopOption = 10,
    h100: _H100Option = False,
    backend: BackendOption = None,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """List a decode call's candidates and the choice among them. Nothing is run."""
    options = given(q_format=q_format, kv_format=kv_format, page_size=page_size, widths=widths)
    parsed = tune_mla_shapes.parse_shape(shape, **options)
    info, backend = _target(parsed, h100, device, backend)
    rule = SplitRule.of(None, batch_invariant, parsed.heads)
    _explain(
        parsed, dataclasses.replace(parsed.problem(info), rule=rule), info, backend, model_file, top, json
    )


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def named_model(path: Path | None, shape: AnyShape, backend: str, info: DeviceInfo) -> model.Model | None:
    engine = shape.selector.engine_for(backend, shape.problem(info))
    return model.load(path, engine, backend, info.arch) if path else None


def _target(shape: AnyShape, h100: bool, device: str | None, backend: str | None) -> tuple[DeviceInfo, str]:
    if not h100:
        target = resolve_device(device)
        return device_info(target), tunable_backend([shape], target, backend)
    backend = backend or "native"
    check_choice("--backend", backend, BACKENDS)
    if backend in disabled_backends():
        raise ValueError(f"MOEYARD_DISABLE turns off the {backend} backend; name another with --backend")
    check_tunable(shape, backend)
    return H100, backend


def _explain(
    shape: AnyShape, problem: Any, info: DeviceInfo, backend: str, path: Path | None, top: int, json: bool
) -> None:
    selector, named = shape.selector, named_model(path, shape, backend, info)
    choice = selector.choose(backend, problem, info, named)
    serving = selector.serving_model(backend, problem, info, named)
    ranking = selector.ranked(backend, problem, info, serving)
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
    title = f"{shape}, on {info.name}: {len(rows)} of {len(ranking)} candidates"
    print_table(title, ["", "configuration", f"{'model' if serving else 'analytic'}, us"], rows)
    console.print(f"Chosen by {_SOURCES[choice.source]}: {choice.config}", soft_wrap=True)
    if serving and serving.spec.kernel_version != selector.kernel_version(backend):
        console.print("The model was trained on another version of these kernels.")
    if named and not serving:
        console.print("The model does not serve batch-invariant calls, or kinds that it was not trained on.")
