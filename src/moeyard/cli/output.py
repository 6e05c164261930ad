"""What the commands share: consoles, tables and common options."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Markup and emoji codes are off, so that users' text stays text.
console = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DeviceOption = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. The default is the GPU, if there is one.")
]
BackendOption = Annotated[
    str | None,
    typer.Option("--backend", help="torch, triton, native, or for ep hybrid. The default is the fastest."),
]
NoOverlapOption = Annotated[
    bool, typer.Option("--no-overlap", help="Do not let our kernels start while the one before them runs.")
]


def print_json(result: Any) -> None:
    """NaN and infinity, which JSON lacks, become null."""
    print(json.dumps(_finite(result), indent=2))


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    # A pipe has no width to fit.
    (console if console.is_terminal else Console(width=1000)).print(table)


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def is_first_rank() -> bool:
    """Under torchrun every rank computes the result, and one prints it."""
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
