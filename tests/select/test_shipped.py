"""The models in the package, and the tables that they were trained on."""

import statistics
import time
import timeit
from pathlib import Path

import pytest

from moeyard.bench import tune_mla_shapes, tune_shapes
from moeyard.bench.tune_table import read_table
from moeyard.matmul import api
from moeyard.mla.registry import find_variant
from moeyard.mla.selection import ENGINE, choose_config
from moeyard.runtime.device import H100
from moeyard.select import installed, model
from moeyard.select.gemm_features import DENSE, GROUPED

SHIPPED = installed.SHIPPED
TIMINGS = Path(__file__).parents[2] / "timings"
ops = pytest.mark.parametrize("op", ["gemm", "mla"])


@pytest.fixture(autouse=True)
def shipped(folder, monkeypatch):
    monkeypatch.setattr(installed, "SHIPPED", SHIPPED)


def test_the_models_are_accepted_and_small():
    paths = {SHIPPED / model.file_name(each, "native", "sm_90"): each for each in (DENSE, GROUPED, ENGINE)}
    assert set(SHIPPED.iterdir()) == set(paths)
    for path, engine in paths.items():
        assert model.load(path, engine, "native", "sm_90").spec.feature_names == list(engine.feature_names)
    assert sum(path.stat().st_size for path in paths) < 3e6


@ops
def test_the_choices_are_fast_in_the_table(op):
    """The models saw these shapes, so this catches a feature that has changed its meaning."""
    table, rated = read_table(TIMINGS / f"{op}-native-sm_90.parquet"), []
    assert len(table.times_us) >= 300 and all(all(times.values()) for times in table.times_us.values())
    for shape, times in table.times_us.items():
        config, source = table.selector.choose("native", shape.problem(H100), H100)
        assert source == "model"
        if str(config) in times:
            rated.append(min(times.values()) / times[str(config)])
    assert len(rated) > 0.8 * len(table.times_us) and statistics.fmean(rated) > 0.99


@pytest.mark.hopper
@ops
def test_selection_time(op, capsys):
    if op == "gemm":
        choose = api._choose_config
        shapes = tune_shapes.standard_shapes(H100)
        calls = [("native", shape.problem(H100), H100, None) for shape in shapes]
    else:
        choose = choose_config
        problems = [shape.problem(H100) for shape in tune_mla_shapes.standard_shapes(H100)]
        calls = [(each, find_variant("native", each.case), H100, None) for each in problems]

    def new_ms(call):
        choose.cache_clear()
        start = time.perf_counter()
        choose(*call)
        return 1e3 * (time.perf_counter() - start)

    new = [min(new_ms(call) for _ in range(3)) for call in calls]  # the first may load a model
    seen_us = min(timeit.repeat(lambda: choose(*calls[0]), number=1000, repeat=3)) * 1e3
    with capsys.disabled():
        print(
            f"\n{op}: median {statistics.median(new):.2f} ms, most {max(new):.2f} ms, seen {seen_us:.2f} us"
        )
    assert max(new) < 2 and seen_us < 5
