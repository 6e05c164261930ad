"""`moeyard quantize`."""

import importlib.util
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from moeyard.cli.output import DeviceOption, JsonOption, console, print_json, print_table
from moeyard.cli.progress import progress_bar

RuleOption = Annotated[
    Literal["floor", "rceil", "even", "ceil"] | None,
    typer.Option(help="How an MX block gets its scale. By default floor, or rceil from quantized to mxfp8."),
]


def quantize(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or a folder. It is only read.")],
    out: Annotated[
        Path, typer.Argument(help="A new or empty folder, which is filled only once all is written.")
    ],
    format: Annotated[
        Literal["mxfp4", "mxfp8", "fp8_block", "fp8_row", "nvfp4", "int4"],
        typer.Option(help="The experts' format."),
    ] = "mxfp4",
    rule: RuleOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model again with quantized experts, as a compressed-tensors checkpoint."""
    import torch

    from moeyard.checkpoints.hub import open_checkpoint
    from moeyard.checkpoints.rounding import rounding_named
    from moeyard.checkpoints.writer import write_quantized
    from moeyard.runtime.device import resolve_device

    rounding_named(format, rule, "--format")
    where = resolve_device(device)
    if importlib.util.find_spec("transformers"):  # which alone knows all the tensors that a model needs
        from moeyard.integrations.transformers import building, matching

        source = open_checkpoint(model, lambda described: building.empty_model(described, torch.bfloat16))
        matching.match(source, torch.bfloat16)
    else:
        source = open_checkpoint(model)
    with progress_bar("Quantizing layers") as report:
        layers = write_quantized(source, out, format, where, report, rule=rule)
    size = sum(path.stat().st_size for path in out.expanduser().rglob("*") if path.is_file())
    if as_json:
        print_json({"out": str(out), "format": format, "bytes": size, "layers": list(map(asdict, layers))})
        return
    rows = [(layer.layer, layer.experts, f"{layer.error:.2%}") for layer in layers]
    print_table(f"Experts in {format}", ("layer", "experts", "relative L2 error"), rows)
    console.print(f"Wrote {out} ({size / 1e6:,.1f} MB)", soft_wrap=True)
