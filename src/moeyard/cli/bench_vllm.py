"""`moeyard bench vllm`: whole steps of a model, in stock vLLM and with the plugin."""

import dataclasses
import json
from typing import Annotated, Any

import torch
import typer

from moeyard.bench.sizes import positive_sizes
from moeyard.bench.vllm import presets, steps
from moeyard.checkpoints.hub import read_config
from moeyard.cli.output import JsonOption, errors, print_json, print_table
from moeyard.integrations.vllm import switch
from moeyard.runtime.checks import check_choice


def vllm(
    model: Annotated[
        str,
        typer.Argument(
            help=f"{' or '.join(presets.MODELS)}, or a config.json, a folder or a Hugging Face id. "
            "Only the config is read: the weights are random."
        ),
    ] = "moonlight",
    case: Annotated[
        list[str] | None,
        typer.Option(help="BATCH,CONTEXT, once for each. The default is five standard cases."),
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(
            help="mxfp4 (experts), fp8_block (experts and dense layers, as in DeepSeek-V3), or "
            "as-configured. The default is mxfp4 unless the config is quantized."
        ),
    ] = None,
    parts: Annotated[
        str, typer.Option(help="The value of MOEYARD_VLLM on our side, such as experts,attention.")
    ] = "1",
    engine_options: Annotated[
        str, typer.Option(help='Options of vllm.LLM for both sides, as JSON: {"kv_cache_dtype": "fp8"}.')
    ] = "{}",
    as_json: JsonOption = False,
) -> None:
    """Whole steps of a model in vLLM: stock beside ours. Both must fit on the GPU at once."""
    config = presets.MODELS.get(model) or read_config(model)
    cases = [presets.Case(*positive_sizes(text, "BATCH,CONTEXT")) for text in case or []] or presets.CASES
    weights = weights or ("as-configured" if config.get("quantization_config") else "mxfp4")
    check_choice("--weights", weights, presets.WEIGHTS)
    config = config | presets.STORED.get(weights, {})
    options = presets.MODEL_OPTIONS.get(model, {}) | presets.WEIGHTS[weights] | _parsed(engine_options)
    if not switch.parse_parts(parts, "--parts"):
        raise ValueError(f"--parts is {parts!r}, which turns on nothing")
    if reason := switch.why_unusable():
        raise RuntimeError(f"the plugin cannot run: {reason}")
    if not torch.cuda.is_available():
        raise RuntimeError("bench vllm needs a GPU, and torch sees none")
    with errors.status("Starting both engines, and timing them; this takes a few minutes"):
        report = steps.measure(config, cases, parts, options)
    (_print_json if as_json else _print_text)(report, model, weights)
    if not report.passed:
        raise RuntimeError(
            f"the sides' log-probabilities are {report.logprob_distance:.3g} apart, so one is wrong"
        )


def _parsed(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"--engine-options is not JSON: {error}") from None
    if not isinstance(options, dict):
        raise ValueError(f"--engine-options is {text}; expected a JSON object")
    return options


def _print_json(report: steps.Report, model: str, weights: str) -> None:
    facts = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "model": model,
        "weights": weights,
    }
    print_json(facts | dataclasses.asdict(report) | {"decode_speedup": report.decode_speedup})


def _print_text(report: steps.Report, model: str, weights: str) -> None:
    errors.print(report.served, markup=False)
    rows: list[tuple[object, ...]] = [
        (
            each.kind,
            f"{each.batch}, {each.context}",
            *(f"{time:.2f}" if time else "" for time in (each.stock_ms, each.ours_ms, each.floor_ms)),
            f"{each.speedup:.2f}x",
        )
        for each in report.timings
    ]
    rows.append(("decode", "geometric mean", "", "", "", f"{report.decode_speedup:.2f}x"))
    title = f"{model} ({weights}) on {torch.cuda.get_device_name()}, in milliseconds"
    print_table(title, ("step", "batch, context", "stock", "moeyard", "H100 floor", "speedup"), rows)
