"""Rewrites benchmarks' pages under docs/performance/, the summary in docs/performance.md and the chart.

    python scripts/write_performance.py                        # every benchmark
    python scripts/write_performance.py mla --reports FOLDER   # from FOLDER/mla.json alone

A report is what a benchmark prints with --json. One that the folder lacks is measured and kept there, which
needs a Hopper GPU and the peers; so an interrupted run resumes, and a new run needs an empty folder. The
summary and the chart are read from the pages, so other benchmarks keep their figures. It needs matplotlib.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from performance_pages import BENCHMARKS, Report, table

ROOT = Path(__file__).parents[1]
SUMMARY_START = "<!-- scripts/write_performance.py writes from here... -->"
SUMMARY_END = "<!-- ...to here. -->"
# In the summary's order, with what goes before a table's name.
SUMMARIZED_PAGES = {
    **dict.fromkeys(("vllm", "vllm-fp8", "vllm-v3"), "A decode step, "),
    "gemm": "GEMM, ",
    "mla": "",
    "sparse": "",
    "indexer": "",
    "moe": "MoE layer, ",
}
OTHER_LIBRARIES = (
    "stock vLLM",
    "vLLM",
    "torch.topk",
    "Humming",
    "DeepGEMM",
    "cuBLAS bf16",
    "FlashMLA",
    "FlashAttention-3",
    "Humming, GEMMs alone",
)


class Comparison(NamedTuple):
    """One table's shapes, beside one other library."""

    conditions: str
    label: str
    peer: str
    speedups: list[float]
    geometric_mean: float


def load_report(path: Path, command: str) -> Report:
    if not path.exists():
        if not torch.cuda.is_available():
            sys.exit(f"{path} is missing, and measuring it needs a GPU")
        measured = subprocess.check_output([sys.executable, "-m", "moeyard", *command.split(), "--json"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(measured)
    report = json.loads(path.read_bytes())
    checked = [
        *report.get("stages", ()),
        *(each for group in report.get("groups", ()) for each in group["shapes"]),
    ]
    if report["device"] == "CPU" or not all(each["passed"] for each in checked):
        sys.exit(f"{path} is from a CPU or has a wrong result, so nothing was written")
    return report


def comparisons(docs: Path) -> Iterator[Comparison]:
    for name, prefix in SUMMARIZED_PAGES.items():
        if not (page := docs / "performance" / f"{name}.md").exists():
            continue
        head, *sections = page.read_text(encoding="utf-8").split("\n## ")
        conditions = next(line for line in head.splitlines() if line.startswith("On one "))
        for section in sections:
            title, *lines = section.splitlines()
            if "Triton against" in title:  # its other peers were timed beside the slower backend
                continue
            rows = [[cell.strip() for cell in line.split("|")] for line in lines if line.startswith("| ")]
            for peer, *cells in zip(*rows, strict=True):
                if peer in OTHER_LIBRARIES:
                    *speedups, mean = map(float, re.findall(r"([\d.]+)x", " ".join(cells)))
                    yield Comparison(conditions, prefix + title, peer, speedups, mean)


def summary(listed: list[Comparison]) -> str:
    """A table for each set of conditions."""
    parts = []
    for conditions in dict.fromkeys(each.conditions for each in listed):
        rows = [
            (each.label, each.peer, f"{each.geometric_mean:.2f}x", f"{min(each.speedups):.2f}x")
            for each in listed
            if each.conditions == conditions
        ]
        parts += conditions, table(("case", "against", "geometric mean", "worst shape"), rows)
    return "\n\n".join(parts)


def draw_chart(listed: list[Comparison], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.27 * len(listed) + 1), layout="constrained")
    axes = figure.subplots()
    for row, each in enumerate(listed):
        colors = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in each.speedups]
        axes.scatter(each.speedups, [row] * len(each.speedups), 16, colors, alpha=0.6, linewidths=0)
        axes.scatter(each.geometric_mean, row, 160, "black", marker="|")
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    devices = [each.conditions.removeprefix("On one ").partition(",")[0] for each in listed]
    usual = statistics.mode(devices)
    labels = [
        f"{each.label} / {each.peer}" + f" ({device})" * (device != usual)
        for each, device in zip(listed, devices, strict=True)
    ]
    axes.set_yticks(range(len(listed)), labels, fontsize=9)
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.minorticks_off()
    least, most = axes.get_xlim()
    ticks = [tick for tick in (0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10) if least <= tick <= most]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlabel("speedup: a dot for each shape, a bar for the geometric mean", fontsize=9)
    axes.set_title(usual + ", unless a row names another card" * (len(set(devices)) > 1), fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moeyard"}):
        figure.savefig(path, metadata={"Date": None})


def write(names: list[str], reports: Path, docs: Path) -> None:
    overview = docs / "performance.md"
    parts = re.split(
        f"{re.escape(SUMMARY_START)}|{re.escape(SUMMARY_END)}", overview.read_text(encoding="utf-8")
    )
    if len(parts) != 3:
        sys.exit(f"{overview} must have {SUMMARY_START} and {SUMMARY_END} once each")
    texts = {}
    for name in names:
        commands, pages = BENCHMARKS[name]
        loaded = {each: load_report(reports / f"{each}.json", command) for each, command in commands.items()}
        texts |= {page.name: page.text(commands[name]) for page in pages(loaded)}
    for name, text in texts.items():
        (docs / "performance" / f"{name}.md").write_text(text, encoding="utf-8")
    listed, (before, _, after) = list(comparisons(docs)), parts
    overview.write_text(
        f"{before}{SUMMARY_START}\n\n{summary(listed)}\n\n{SUMMARY_END}{after}", encoding="utf-8"
    )
    if texts.keys() & SUMMARIZED_PAGES:
        draw_chart(listed, docs / "speed.svg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; the default is all")
    parser.add_argument("--reports", type=Path, default=ROOT / "build/reports", help="a folder of NAME.json")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", help="the manual's folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.benchmarks) - set(BENCHMARKS):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(BENCHMARKS)}")
    write(arguments.benchmarks or list(BENCHMARKS), arguments.reports, arguments.docs)
