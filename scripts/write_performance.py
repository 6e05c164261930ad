"""Runs the benchmarks, and rewrites the tables of docs/performance.md and the README's chart from them.

    python scripts/write_performance.py

It needs a Hopper GPU, matplotlib, and the peers that the page lists. Each report is kept in `--reports`
and is not measured again, so an interrupted run resumes. Empty that folder for a new run.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
MARKER = "<!-- scripts/write_performance.py writes all that follows. -->"
COMMANDS = {
    "gemm": "bench gemm",
    "mla": "bench mla",
    "moe": "bench moe",
    "ep": "bench ep",
    "ep-triton": "bench ep --backend triton",
    "ep-hybrid": "bench ep --backend hybrid",
    "quantize": "bench quantize",
    "demo": "demo",
}
TITLES = {"gemm": "GEMM", "mla": "MLA decode", "moe": "The MoE layer", "quantize": "quantize"}
OTHER_LIBRARIES = ("Humming", "DeepGEMM", "cuBLAS bf16", "FlashMLA", "Humming, GEMMs alone")

Report = dict[str, Any]


def report(name: str, folder: Path) -> Report:
    path = folder / f"{name}.json"
    if not path.exists():
        command = [sys.executable, "-m", "moeyard", *COMMANDS[name].split(), "--json"]
        path.write_bytes(subprocess.check_output(command))
    return json.loads(path.read_bytes())


def table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    first, *rest = [f"| {' | '.join(row)} |" for row in (headers, *rows)]
    return "\n".join([first, "|" + "---|" * (first.count("|") - 1), *rest])


def comparisons(reports: dict[str, Report]) -> Iterator[tuple[str, str, Report]]:
    """Each group that was timed beside another library, with its label and that library."""
    for name in TITLES:
        for group in reports[name]["groups"]:
            prefix = {"gemm": "GEMM, ", "moe": "MoE layer, "}.get(name, "")
            for peer in filter(OTHER_LIBRARIES.__contains__, group["speedups"]):
                yield prefix + group["name"], peer, group


def summary(reports: dict[str, Report]) -> str:
    rows = [
        (label, peer, *(f"{group['speedups'][peer][key]:.2f}x" for key in ("geometric_mean", "worst")))
        for label, peer, group in comparisons(reports)
    ]
    return table(("case", "against", "geometric mean", "worst shape"), rows)


def shape_columns(group: Report) -> tuple[list[str], list[str], list[list[str]]]:
    """What all shapes share, the headers of what differs, and each shape's cells under them."""
    shapes = [shape["shape"] for shape in group["shapes"]]
    if not group["name"].startswith("MLA"):
        return [], ["shape"], [[shape] for shape in shapes]
    shared, columns = [], {}
    for index, parts in enumerate(zip(*(shape.split(", ") for shape in shapes), strict=True)):
        if len(set(parts)) == 1:
            shared.append(parts[0])
        elif index == 0:
            columns["formats"] = list(parts)
        else:
            columns[parts[0].split()[0]] = [part.split()[1] for part in parts]
    return shared, list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)]


def group_table(group: Report) -> str:
    def beside(shape: Report, peer: str) -> str:
        time = shape["peers_us"].get(peer)
        return "" if time is None else f"{time:.1f} ({shape['speedups'][peer]:.2f}x)"

    peers = group["speedups"]
    shared, headers, cells = shape_columns(group)
    rows = [
        [
            *own,
            f"{shape['time_us']:.1f}",
            f"{shape['floor_us']:.1f}",
            *(beside(shape, peer) for peer in peers),
        ]
        for own, shape in zip(cells, group["shapes"], strict=True)
    ]
    if peers:
        means = [f"{each['geometric_mean']:.2f}x" for each in peers.values()]
        rows.append(["geometric mean", *[""] * (len(headers) + 1), *means])
    caption = f"All have {', '.join(shared)}.\n\n" if shared else ""
    return caption + table((*headers, "ours", "floor", *peers), rows)


def ep_table(reports: dict[str, Report]) -> str:
    rows = []
    for groups in zip(*(reports[name]["groups"] for name in ("ep", "ep-triton", "ep-hybrid")), strict=True):
        for native, *others in zip(*(group["shapes"] for group in groups), strict=True):
            times = [native["floor_us"], native["time_us"], *(each["time_us"] for each in others)]
            cells = [f"{time:.1f}" for time in times]
            cells[1] += f" ({native['over_floor']:.2f})"
            rows.append([groups[0]["name"].partition(" (")[0], native["shape"], *cells])
    return table(("leg", "size", "floor", "native (over the floor)", "triton", "hybrid"), rows)


def sections(reports: dict[str, Report]) -> Iterator[str]:
    first = reports["gemm"]
    yield f"## Summary\n\nOn one {first['device']}, with torch {first['torch']}."
    yield summary(reports)
    for name, title in TITLES.items():
        yield f"## {title}\n\n`moeyard {COMMANDS[name]}`"
        for group in reports[name]["groups"]:
            yield f"### {group['name']}\n\n{group_table(group)}"
    yield f"## Dispatch and combine\n\n`moeyard bench ep`, with 8 ranks on one {first['device']}."
    yield ep_table(reports)
    yield "## A decode step\n\n`moeyard demo`, with 8 ranks on the same card."
    stages = [
        (each["stage"], each["backend"], f"{each['time_us']:.1f}") for each in reports["demo"]["stages"]
    ]
    yield table(("stage", "backend", "time"), stages)


def draw_chart(reports: dict[str, Report], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    listed = list(comparisons(reports))
    figure = Figure(figsize=(8.5, 0.3 * len(listed) + 1), layout="constrained")
    axes = figure.subplots()
    for row, (_, peer, group) in enumerate(listed):
        speedups = [shape["speedups"][peer] for shape in group["shapes"] if peer in shape["speedups"]]
        colors = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
        axes.scatter(speedups, [row] * len(speedups), 16, colors, alpha=0.6, linewidths=0)
        axes.scatter(group["speedups"][peer]["geometric_mean"], row, 160, "black", marker="|")
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(listed)), [f"{label} / {peer}" for label, peer, _ in listed], fontsize=9)
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.minorticks_off()
    ticks = (0.7, 1, 1.5, 2, 2.5)
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlabel("speedup: a dot for each shape, a bar for the geometric mean", fontsize=9)
    axes.set_title(reports["gemm"]["device"], fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moeyard"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--reports", type=Path, default=ROOT / "build/reports")
    folder = parser.parse_args().reports
    folder.mkdir(parents=True, exist_ok=True)
    reports = {name: report(name, folder) for name in COMMANDS}
    page = ROOT / "docs/performance.md"
    method = page.read_text(encoding="utf-8").partition(MARKER)[0]
    page.write_text("\n\n".join([method + MARKER, *sections(reports)]) + "\n", encoding="utf-8")
    draw_chart(reports, ROOT / "docs/speed.svg")
