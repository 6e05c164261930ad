"""`moeyard bench`: our time beside each installed peer's and the floor, and what a call costs the host."""

import contextlib
import sys
from types import ModuleType
from typing import Annotated, Any

import torch
import typer
from typer.core import TyperGroup

from moeyard.bench.results import Measurement
from moeyard.cli.bench_generate import generate
from moeyard.cli.bench_layer import layer
from moeyard.cli.bench_report import report
from moeyard.cli.bench_vllm import vllm
from moeyard.cli.output import (
    BackendOption,
    DeviceOption,
    JsonOption,
    NoOverlapOption,
    errors,
    is_first_rank,
    print_json,
    print_table,
)
from moeyard.cli.shapes import (
    GEMM_SHAPE_HELP,
    MLA_SHAPE_HELP,
    AFormatOption,
    H100Option,
    KVFormatOption,
    PageSizeOption,
    QFormatOption,
    WFormatOption,
    WidthsOption,
    given,
    selection_target,
)
from moeyard.runtime import overlap
from moeyard.runtime.checks import check_choice
from moeyard.runtime.device import device_info, resolve_device
from moeyard.tune import gemm_shapes

QuickOption = Annotated[bool, typer.Option("--quick", help="Time only a few of the standard shapes.")]
_STANDARD = "The default is a standard set."


class _OpAnywhere(TyperGroup):
    """Lets options stand before the op, as in `moeyard bench --quick gemm`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if op := next(filter(self.commands.__contains__, args), None):
            args.remove(op)
            args.insert(0, op)
        elif args and not args[0].startswith("-"):
            check_choice("op", args[0], self.commands)
        return super().parse_args(ctx, args)


bench = typer.Typer(cls=_OpAnywhere, no_args_is_help=True, help="Time an op beside its peers and its floor.")


@bench.command()
def gemm(
    shapes: Annotated[list[str] | None, typer.Argument(help=f"{GEMM_SHAPE_HELP} {_STANDARD}")] = None,
    a_format: AFormatOption = None,
    w_format: WFormatOption = None,
    routing: Annotated[
        str | None, typer.Option(help="How rows fall to experts: equal (the default), random or uneven.")
    ] = None,
    backend: BackendOption = None,
    quick: QuickOption = False,
    no_overlap: NoOverlapOption = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Dense and grouped GEMM."""
    from moeyard.bench import gemm as op

    options = given(a_format=a_format, w_format=w_format, routing=routing)
    _run(op, shapes, options, backend, quick, no_overlap, device, json)


@bench.command()
def mla(
    shapes: Annotated[list[str] | None, typer.Argument(help=f"{MLA_SHAPE_HELP} {_STANDARD}")] = None,
    q_format: QFormatOption = None,
    kv_format: KVFormatOption = None,
    page_size: PageSizeOption = None,
    widths: WidthsOption = None,
    backend: BackendOption = None,
    quick: QuickOption = False,
    no_overlap: NoOverlapOption = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """MLA decode."""
    from moeyard.bench import mla as op

    options = given(q_format=q_format, kv_format=kv_format, page_size=page_size, widths=widths)
    _run(op, shapes, options, backend, quick, no_overlap, device, json)


@bench.command()
def sparse(
    shapes: Annotated[
        list[str] | None, typer.Argument(help=f"TOKENS,HEADS,K, and for a second list ,K. {_STANDARD}")
    ] = None,
    kv_cache: Annotated[
        str | None, typer.Option(help="fp8_656 (the default), fp8_584, bf16, fp16 or fp8.")
    ] = None,
    config: Annotated[
        list[str] | None, typer.Option(help="A configuration to time as well, such as rows=32,splits=4.")
    ] = None,
    backend: BackendOption = None,
    quick: QuickOption = False,
    no_overlap: NoOverlapOption = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Sparse MLA, in decode and prefill."""
    from moeyard.bench import sparse as op

    _run(
        op, shapes, given(kv_cache=kv_cache, configs=config or None), backend, quick, no_overlap, device, json
    )


@bench.command()
def moe(
    shapes: Annotated[
        list[str] | None, typer.Argument(help=f"TOKENS,HIDDEN,INNER,EXPERTS,TOP_K. {_STANDARD}")
    ] = None,
    activation_format: Annotated[
        str | None, typer.Option(help="What the layer quantizes its activations to, such as fp8_row.")
    ] = None,
    backend: BackendOption = None,
    quick: QuickOption = False,
    no_overlap: NoOverlapOption = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """The MoE layer, with MXFP4 experts."""
    from moeyard.bench import moe as op

    _run(op, shapes, given(activation_format=activation_format), backend, quick, no_overlap, device, json)


@bench.command()
def ep(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(help=f"TOKENS,HIDDEN,EXPERTS,TOP_K, with the tokens of one rank. {_STANDARD}"),
    ] = None,
    backend: BackendOption = None,
    quick: QuickOption = False,
    no_overlap: NoOverlapOption = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Dispatch and combine, over 8 ranks or those of torchrun."""
    from moeyard.bench import ep as op

    _run(op, shapes, {}, backend, quick, no_overlap, device, json)


@bench.command()
def quantize(
    shapes: Annotated[list[str] | None, typer.Argument(help=f"ROWS,COLUMNS. {_STANDARD}")] = None,
    backend: BackendOption = None,
    quick: QuickOption = False,
    no_overlap: NoOverlapOption = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """From bf16 to each format."""
    from moeyard.bench import quantize as op

    _run(op, shapes, {}, backend, quick, no_overlap, device, json)


@bench.command()
def indexer(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(help=f"BATCH,QUERIES,HEADS,CONTEXT for scores; ROWS,CONTEXT,K for top-k. {_STANDARD}"),
    ] = None,
    backend: BackendOption = None,
    quick: QuickOption = False,
    no_overlap: NoOverlapOption = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """The scores and the top-k of sparse attention's indexer."""
    from moeyard.bench import indexer as op

    _run(op, shapes, {}, backend, quick, no_overlap, device, json)


@bench.command()
def host(
    backend: BackendOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Make only a few calls.")] = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """The host's time for a repeated eager call of each op."""
    from moeyard.bench import host_time

    target = resolve_device(device)
    with errors.status("Timing"):
        times = host_time.measure(target, backend, quick)
    name = device_info(target).name
    if json:
        print_json({"device": name, "torch": torch.__version__, "host_us": times})
        return
    title = f"Host time, on {name}" if target.type == "cuda" else "Whole calls, on a CPU"
    print_table(title, ("call", "us"), [(op, f"{time:.1f}") for op, time in times.items()])


@bench.command()
def selection(
    h100: H100Option = False,
    backend: BackendOption = None,
    quick: QuickOption = False,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """The time that it takes to choose a configuration."""
    from moeyard.tune import selection_time

    info, backend = selection_target(gemm_shapes.Shape(1, 64, 64), h100, device, backend)
    with errors.status("Timing"):
        times = selection_time.measure(info, backend, quick)
    if json:
        by_op = {op: each._asdict() for op, each in times.items()}
        print_json({"device": info.name, "backend": backend, "selection": by_op})
        return
    headers = "op", "shapes", "a new shape, median", "a new shape, most", "a seen shape"
    rows = [(op, shapes, *(f"{time:.1f}" for time in each)) for op, (shapes, *each) in times.items()]
    print_table(f"Choosing for the {backend} backend on {info.name}, in microseconds", headers, rows)


bench.command()(layer)
bench.command()(vllm)
bench.command()(generate)


def _run(
    op: ModuleType,
    shapes: list[str] | None,
    options: dict[str, Any],
    backend: str | None,
    quick: bool,
    no_overlap: bool,
    device: str | None,
    as_json: bool,
) -> None:
    """`op` has `measure` for its standard shapes, and `measure_shapes` for the user's."""
    if shapes and quick:
        raise ValueError("--quick picks among the standard shapes; leave it out to time your own")
    if options and not shapes:
        raise ValueError(
            "the standard shapes have formats and layouts of their own; give shapes to apply options to"
        )
    target = resolve_device(device)
    results: list[Measurement] = []
    # Some peers log to stdout, which is for the report.
    with (
        overlap.allowed(not no_overlap),
        contextlib.redirect_stdout(sys.stderr),
        errors.status("Timing") as status,
    ):
        for result in (
            op.measure_shapes(shapes, target, backend, **options)
            if shapes
            else op.measure(target, backend, quick)
        ):
            results.append(result)
            status.update(f"Timed {len(results)} shapes")
    if is_first_rank():
        report(results, target, as_json)
    if not all(result.passed for result in results):
        raise typer.Exit(1)
