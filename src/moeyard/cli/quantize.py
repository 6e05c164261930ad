"""`moeyard quantize`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from moeyard.cli.output import DeviceOption, JsonOption, console, print_json, print_table
from moeyard.cli.progress import progress_bar


def quantize(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or a folder. It is only read.")],
    out: Annotated[Path, typer.Argument(help="A new folder, which appears only once it is whole.")],
    format: Annotated[Literal["mxfp4", "mxfp8"], typer.Option(help="The experts' format.")] = "mxfp4",
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model again with MX experts, as a compressed-tensors checkpoint."""
    from moeyard.checkpoints.hub import open_checkpoint
    from moeyard.checkpoints.writer import write_quantized
    from moeyard.runtime.device import resolve_device

    where, source = resolve_device(device), open_checkpoint(model)
    with progress_bar("Quantizing layers") as report:
        layers = write_quantized(source, out, format, where, report)
    size = sum(path.stat().st_size for path in out.expanduser().iterdir())
    if as_json:
        print_json({"out": str(out), "format": format, "bytes": size, "layers": list(map(asdict, layers))})
        return
    rows = [(layer.layer, layer.experts, f"{layer.error:.2%}") for layer in layers]
    print_table(f"Experts in {format}", ("layer", "experts", "relative L2 error"), rows)
    console.print(f"Wrote {out} ({size / 1e6:,.1f} MB)", soft_wrap=True)
