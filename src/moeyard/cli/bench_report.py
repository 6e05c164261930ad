"""The tables and the JSON of `moeyard bench`."""

import dataclasses
import statistics
from typing import Any

import torch

from moeyard.bench.results import Measurement
from moeyard.cli.output import console, print_json, print_table
from moeyard.runtime.device import device_info


def report(results: list[Measurement], device: torch.device, as_json: bool) -> None:
    groups: dict[str, list[Measurement]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    name = device_info(device).name
    if as_json:
        listed = [
            {"name": title, "speedups": _summary(group), "shapes": [_as_json(result) for result in group]}
            for title, group in groups.items()
        ]
        print_json({"device": name, "torch": torch.__version__, "groups": listed})
        return
    for title, group in groups.items():
        _print_group(f"{title}, on {name}, in microseconds", group)
    if "H100" not in name:
        console.print("Floors that come from bytes and FLOPs are an H100's.")


def _speedups(result: Measurement) -> dict[str, float]:
    return {peer: time / result.time_us for peer, time in result.peers_us.items()}


def _summary(group: list[Measurement]) -> dict[str, dict[str, float]]:
    by_peer: dict[str, list[float]] = {}
    for result in group:
        for peer, speedup in _speedups(result).items():
            by_peer.setdefault(peer, []).append(speedup)
    return {
        peer: {"geometric_mean": statistics.geometric_mean(each), "worst": min(each)}
        for peer, each in by_peer.items()
    }


def _as_json(result: Measurement) -> dict[str, Any]:
    derived = {
        "over_floor": result.time_us / result.floor_us,
        "speedups": _speedups(result),
        "passed": result.passed,
    }
    return dataclasses.asdict(result) | derived


def _print_group(title: str, group: list[Measurement]) -> None:
    summary = _summary(group)
    headers = ["shape", "backend", "ours", "floor", "ours/floor"]
    headers += [header for peer in summary for header in (peer, "speedup")]
    rows = []
    for result in group:
        row = [result.shape, result.backend, f"{result.time_us:.1f}", f"{result.floor_us:.1f}"]
        row.append(f"{result.time_us / result.floor_us:.2f}")
        for peer in summary:
            time = result.peers_us.get(peer)
            row += ("-", "-") if time is None else (f"{time:.1f}", f"{time / result.time_us:.2f}x")
        rows.append([*row, f"{result.error:.1e}" + ("" if result.error <= result.limit else " MISMATCH")])
    print_table(title, [*headers, "error"], rows)
    for peer, speedup in summary.items():
        console.print(
            f"  Over {peer}: geometric mean {speedup['geometric_mean']:.2f}x, worst {speedup['worst']:.2f}x"
        )
    for result in group:
        for peer, error in result.wrong_peers.items():
            console.print(f"  MISMATCH: {peer} is off by {error:.1e} on {result.shape}, so it has no time")
    console.print()
