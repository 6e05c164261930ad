"""The benchmark and the trace."""

import json

import pytest

from moeyard.bench import ep as bench
from moeyard.bench.ep_trace import trace


def test_the_benchmark_checks_what_it_times(native, device):
    results = bench.measure_config(bench.standard_config(device, 2, 3, native), 3, 2, device)
    assert {bench.DISPATCH, bench.STAGED, bench.ROUND} <= {result.group.split(" (")[0] for result in results}
    assert all(
        result.passed and result.error > 0 and result.time_us > 0 < result.floor_us for result in results
    )


@pytest.mark.parametrize("name", [None, "torch"])
def test_a_trace_shows_both_legs(device, tmp_path, name):
    result = trace(device, name, 2, 2, tmp_path / "trace.json")
    assert sorted(name for name, _, _ in result.spans) == ["combine", "dispatch"]
    assert {"dispatch", "combine"} <= {
        event["name"] for event in json.loads(result.path.read_text())["traceEvents"]
    }
    assert list(tmp_path.iterdir()) == [result.path]
