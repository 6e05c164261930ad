"""Turns the JSON reports of `moeyard bench` and `moeyard demo` into the pages under docs/performance/."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Report = dict[str, Any]
Reports = dict[str, Report]  # by name

NOTICE = "<!-- scripts/write_performance.py writes this page. -->"
_RATIOS = "A ratio beside another time is our speedup over it, so one under 1x is a loss."


class Page(NamedTuple):
    name: str  # of its file
    title: str
    conditions: str  # one line, which the summary repeats
    sections: list[str]
    unit: str = "microseconds"

    def text(self, command: str) -> str:
        parts = (
            f"# {self.title}",
            NOTICE,
            self.conditions,
            f"`moeyard {command}` measures these. "
            f"Times are in {self.unit}; see [the method](../performance.md).",
        )
        return "\n\n".join([*parts, *self.sections]) + "\n"


class Benchmark(NamedTuple):
    commands: dict[str, str]  # by the name of the report that each gives
    pages: Callable[[Reports], Iterable[Page]]


def table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    first, *rest = [f"| {' | '.join(row)} |" for row in (headers, *rows)]
    return "\n".join([first, "|" + "---|" * (first.count("|") - 1), *rest])


def conditions(report: Report) -> str:
    return (
        f"On one {report['device']}, with torch {report['torch']}. "
        "The sides were timed in turns, and every output was checked."
    )


def _page_of_groups(name: str, title: str, report: Report, groups: list[Report]) -> Iterator[Page]:
    if sections := [f"## {group['name']}\n\n{_group_table(group)}" for group in groups]:
        has_peers = any(group["speedups"] for group in groups)
        yield Page(name, title, conditions(report), [_RATIOS] * has_peers + sections)


def _one_page(name: str, title: str) -> Benchmark:
    return Benchmark(
        {name: f"bench {name}"},
        lambda reports: _page_of_groups(name, title, reports[name], reports[name]["groups"]),
    )


def _mla_pages(reports: Reports) -> Iterator[Page]:
    """A report made with --quick has all of the first page, and leaves the second alone."""
    report = reports["mla"]
    standard = [group for group in report["groups"] if group["name"].startswith("MLA decode")]
    others = [group for group in report["groups"] if group not in standard]
    yield from _page_of_groups("mla", "MLA decode", report, standard)
    yield from _page_of_groups("mla-variations", "MLA decode's variations", report, others)


def _ep_pages(reports: Reports) -> Iterator[Page]:
    rows = []
    for groups in zip(*(report["groups"] for report in reports.values()), strict=True):
        for native, *others in zip(*(group["shapes"] for group in groups), strict=True):
            times = [native["floor_us"], native["time_us"], *(each["time_us"] for each in others)]
            cells = [f"{time:.1f}" for time in times]
            cells[1] += f" ({native['over_floor']:.2f})"
            rows.append([groups[0]["name"].partition(" (")[0], native["shape"], *cells])
    headers = "leg", "size", "floor", "native (over the floor)", "triton", "hybrid"
    note = "The 8 ranks share that card. Each backend has a run of its own, with `--backend`."
    yield Page("ep", "Dispatch and combine", conditions(reports["ep"]), [note, table(headers, rows)])


def _vllm_page(name: str, title: str, options: str) -> Benchmark:
    def pages(reports: Reports) -> Iterator[Page]:
        report = reports[name]
        *steps, prefill = report["timings"]
        rows = [
            [
                f"{each['batch']}, {each['context']}",
                f"{each['ours_ms']:.2f}",
                f"{each['floor_ms']:.2f}",
                f"{each['stock_ms']:.2f} ({each['stock_ms'] / each['ours_ms']:.2f}x)",
            ]
            for each in steps
        ]
        rows.append(["geometric mean", "", "", f"{report['decode_speedup']:.2f}x"])
        ours, stock = prefill["ours_ms"], prefill["stock_ms"]
        sections = [
            _RATIOS,
            f"## {title}",
            table(("batch, context", "ours", "floor", "stock vLLM"), rows),
            f"A prefill of {prefill['batch']} prompts of {prefill['context']} tokens takes {ours:.0f}, "
            f"and in stock vLLM {stock:.0f}: a speedup of {stock / ours:.2f}.",
        ]
        yield Page(name, "A decode step in vLLM", conditions(report), sections, "milliseconds")

    return Benchmark({name: f"bench vllm {options}".strip()}, pages)


def _generate_pages(reports: Reports) -> Iterator[Page]:
    report = reports["generate"]
    rows = [
        (
            f"{each['batch']}, {each['context']}",
            *(f"{each[name]:.2f}" for name in ("eager_ms", "graph_ms", "floor_ms")),
            f"{each['graph_ms'] / each['floor_ms']:.2f}",
        )
        for each in report["timings"]
    ]
    where = f"On one {report['device']}, for {report['model']} with {report['experts']} experts."
    headers = "batch, context", "eager", "one graph a token", "floor", "over the floor"
    yield Page("generate", "A step of moeyard generate", where, [table(headers, rows)], "milliseconds")


def _layer_pages(reports: Reports) -> Iterator[Page]:
    groups = [group for report in reports.values() for group in report["groups"]]
    yield from _page_of_groups("layer", "One decoder layer", reports["layer"], groups)


def _demo_pages(reports: Reports) -> Iterator[Page]:
    report = reports["demo"]
    rows = [(each["stage"], each["backend"], f"{each['time_us']:.1f}") for each in report["stages"]]
    where = f"With 8 ranks on one {report['device']}."
    yield Page("demo", "A decode step", where, [table(("stage", "backend", "time"), rows)])


def _host_pages(reports: Reports) -> Iterator[Page]:
    report = reports["host"]
    rows = [(call, f"{time:.1f}") for call, time in report["host_us"].items()]
    where = f"On the host of one {report['device']}, with torch {report['torch']}."
    yield Page("host", "Host time", where, [table(("call", "time"), rows)])


def _selection_pages(reports: Reports) -> Iterator[Page]:
    report = reports["selection"]
    rows = [
        (op, f"{each['new_median_us']:,.0f}", f"{each['new_most_us']:,.0f}", f"{each['seen_us']:.1f}")
        for op, each in report["selection"].items()
    ]
    headers = "op", "a new shape, median", "a new shape, most", "a seen shape"
    where = f"For the {report['backend']} backend, on the host of one {report['device']}."
    yield Page("selection", "Selection time", where, [table(headers, rows)])


def _shape_columns(group: Report) -> tuple[list[str], list[str], list[list[str]]]:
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


def _group_table(group: Report) -> str:
    def beside(shape: Report, peer: str) -> str:
        time = shape["peers_us"].get(peer)
        return "" if time is None else f"{time:.1f} ({shape['speedups'][peer]:.2f}x)"

    peers = group["speedups"]
    shared, headers, cells = _shape_columns(group)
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


_BLOCK_FP8 = "--weight-format fp8_block --dense-format fp8_block"
BENCHMARKS = {
    "vllm": _vllm_page("vllm", "Moonlight's sizes, MXFP4 experts", ""),
    "vllm-fp8": _vllm_page("vllm-fp8", "Moonlight's sizes, block fp8", "--weights fp8_block"),
    "vllm-v3": _vllm_page(
        "vllm-v3", "DeepSeek-V3's first four layers, block fp8", "deepseek-v3-4-layers --weights fp8_block"
    ),
    "generate": Benchmark({"generate": "bench generate"}, _generate_pages),
    "layer": Benchmark({"layer": "bench layer", "layer-fp8": f"bench layer {_BLOCK_FP8}"}, _layer_pages),
    "gemm": _one_page("gemm", "GEMM"),
    "mla": Benchmark({"mla": "bench mla"}, _mla_pages),
    "sparse": _one_page("sparse", "Sparse MLA"),
    "indexer": _one_page("indexer", "The indexer"),
    "moe": _one_page("moe", "The MoE layer"),
    "ep": Benchmark(
        {
            "ep": "bench ep",
            "ep-triton": "bench ep --backend triton",
            "ep-hybrid": "bench ep --backend hybrid",
        },
        _ep_pages,
    ),
    "quantize": _one_page("quantize", "quantize"),
    "demo": Benchmark({"demo": "demo"}, _demo_pages),
    "host": Benchmark({"host": "bench host"}, _host_pages),
    "selection": Benchmark({"selection": "bench selection"}, _selection_pages),
}
