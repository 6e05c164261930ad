"""`moeyard warmup`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

import torch
import typer

from moeyard.cli.output import DeviceOption, JsonOption, console, print_json, print_table
from moeyard.cli.progress import progress_bar
from moeyard.ep.config import LAYOUTS
from moeyard.runtime.checks import check_choice
from moeyard.runtime.device import TARGETS
from moeyard.warmup import api
from moeyard.warmup.builder import Progress
from moeyard.warmup.model import model_named
from moeyard.warmup.workload import MOST_TOKENS

ARCH_HELP = f"One of {', '.join(TARGETS)}. No GPU is needed."
JobsOption = Annotated[int | None, typer.Option(help="Compilers at once. The default is one for each core.")]
TokensOption = Annotated[str, typer.Option(help="The token counts of a step, as in 1-64,128,256.")]


def warmup(
    model: Annotated[str, typer.Argument(help="A folder, a config.json, a Hugging Face id or deepseek-v3.")],
    tokens: TokensOption = "1-256",
    dtype: Annotated[Literal["bf16", "fp16"], typer.Option(help="Of the activations.")] = "bf16",
    weight_format: Annotated[
        str, typer.Option(help="Of the experts, if they are not served as stored.")
    ] = "mxfp4",
    activation_format: Annotated[str | None, typer.Option(help="As in MoE().")] = None,
    world: Annotated[int, typer.Option(help="Ranks that share the experts.")] = 1,
    layout: Annotated[
        str, typer.Option(help="As in EPConfig(), whose max_tokens is the top count.")
    ] = "tokens",
    heads: Annotated[
        int | None, typer.Option(help="Attention heads on this rank. The default is all.")
    ] = None,
    queries: Annotated[int, typer.Option(help="New tokens of each request.")] = 1,
    kv_cache: Annotated[str | None, typer.Option(help="fp8 or fp8_656. The default is --dtype.")] = None,
    fp8_queries: Annotated[bool, typer.Option("--fp8-queries", help="Queries come in fp8.")] = False,
    page_size: Annotated[int, typer.Option(help="Tokens in a page of the cache.")] = 64,
    max_context: Annotated[int, typer.Option(help="The tokens that a block table spans.")] = 1 << 17,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="As in the ops.")] = False,
    transformers: Annotated[
        bool | None,
        typer.Option(help="Add a patched model's calls. On for all but deepseek-v3.", show_default=False),
    ] = None,
    device: DeviceOption = None,
    arch: Annotated[str | None, typer.Option(help=ARCH_HELP)] = None,
    sm_count: Annotated[int | None, typer.Option(help="Of the GPU that --arch names.")] = None,
    jobs: JobsOption = None,
    json: JsonOption = False,
) -> None:
    """Compile the kernels that a model needs into the cache."""
    counts, half = parse_counts(tokens), torch.bfloat16 if dtype == "bf16" else torch.float16
    check_choice("--layout", layout, LAYOUTS)
    ep = (
        model_named(model).ep_config(max_tokens=max(counts), dtype=half, layout=layout) if world > 1 else None
    )
    with stage_bars(shown=not json) as progress:
        report = api.warmup(
            model,
            tokens=counts,
            device=device,
            arch=arch,
            sm_count=sm_count,
            jobs=jobs,
            progress=progress,
            transformers=transformers,
            dtype=half,
            weight_format=weight_format,
            activation_format=activation_format,
            ep=ep,
            world=world,
            heads=heads,
            queries=queries,
            kv_cache=kv_cache,
            fp8_queries=fp8_queries,
            page_size=page_size,
            max_context=max_context,
            batch_invariant=batch_invariant,
        )
    if json:
        print_json(dataclasses.asdict(report))
    elif report.arch == "cpu":
        console.print("A CPU runs the torch backend, which has no kernels. --arch names a GPU to build for.")
    else:
        print_table(f"Kernels for {report.arch}", ("kernel", "variants"), report.kernels.items())
        console.print(f"{sum(report.kernels.values())} kernels are ready, after {report.seconds:.0f} s.")


def parse_counts(text: str) -> list[int]:
    counts: set[int] = set()
    for item in text.split(","):
        ends = [int(end) if end.strip().isdecimal() else 0 for end in item.split("-")]
        if len(ends) > 2 or not 1 <= ends[0] <= ends[-1] <= MOST_TOKENS:
            raise ValueError(
                f"--tokens is {text!r}; expected counts of 1 to {MOST_TOKENS}, as in 1-64,128,256"
            )
        counts.update(range(ends[0], ends[-1] + 1))
    return sorted(counts)


@contextlib.contextmanager
def stage_bars(*, shown: bool) -> Iterator[Progress]:
    """One progress bar for each stage in turn."""
    bars: dict[str, Callable[[int, int], None]] = {}
    with contextlib.ExitStack() as current:

        def report(stage: str, done: int, total: int) -> None:
            if stage not in bars:
                current.close()
                bars[stage] = current.enter_context(progress_bar(f"{stage.title()} kernels", shown=shown))
            bars[stage](done, total)

        yield report
