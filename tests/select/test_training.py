import dataclasses
from pathlib import Path

import numpy as np
import pytest

from moeyard.matmul import api, selection
from moeyard.matmul.features import DENSE, VECTOR_WIDTH
from moeyard.matmul.routings import typical_counts
from moeyard.runtime.device import H100
from moeyard.select import model
from moeyard.tune import training
from moeyard.tune.gemm_shapes import Shape, standard_shapes
from moeyard.tune.table import Table, read_table, write_table

STORED = Path(__file__).with_name("model_without_tdm.json")


def test_a_trained_model_learns_the_times_and_then_chooses(command, synthetic_table):
    found = command("tune", "train", synthetic_table, "--rounds", 60, "--json")
    for engine in ("dense", "grouped"):
        rated = found["efficiency"][engine]
        assert rated["model"]["shapes"] == 8
        assert rated["model"]["mean"] > max(0.95, rated["analytic"]["mean"])
    chosen = api._choose_config("native", Shape(64, 5120, 3072).problem(H100), H100, None)
    assert (chosen.tokens, chosen.consumers, chosen.cluster) == (64, 1, 1)


def test_a_model_predicts_times_and_not_only_their_order(synthetic_table):
    table = read_table(synthetic_table)
    samples = [
        each._replace(times_us={config: each.shape.k * time for config, time in each.times_us.items()})
        for each in training.samples_by_engine(table)[DENSE]
    ]
    trained = training.train(table, DENSE, samples, 120)
    for each in samples:
        assert trained.predict_us(each.features).min() == pytest.approx(min(each.times_us.values()), rel=0.1)


def test_cross_validation_holds_out_whole_families(synthetic_table, monkeypatch):
    table = read_table(synthetic_table)
    samples, train, trained_on = training.samples_by_engine(table)[DENSE], training.train, []

    def spy(table, engine, samples, rounds):
        trained_on.append({(sample.shape.n, sample.shape.k) for sample in samples})
        return train(table, engine, samples, rounds)

    monkeypatch.setattr(training, "train", spy)
    rated = []
    for sample, _ in training.cross_validated(table, DENSE, samples, 2):
        assert (sample.shape.n, sample.shape.k) not in trained_on[-1]
        rated.append(sample.shape)
    assert sorted(rated) == sorted(sample.shape for sample in samples)


def test_efficiency_is_the_best_time_over_the_picked_one():
    first = training.Sample(Shape(1, 1, 32), "", {"a": 1.0, "b": 2.0, "c": 4.0}, None, "c")
    second = training.Sample(Shape(2, 1, 32), "", {"a": 5.0, "b": 4.0}, None, "untimed")
    picks = [(first, "b"), (second, "b")]
    assert training.efficiencies(picks) == {"model": [0.5, 1], "analytic": [0.25], "best single": [1, 0.8]}
    retimed = training.efficiencies(picks, lambda shape, configs: dict.fromkeys(configs, 3.0))
    assert retimed["model"] == [1, 1]


def test_evaluate_plots_and_refuses_shapes_that_the_model_saw(command, synthetic_table, folder):
    few = synthetic_table, "--engine", "dense", "--rounds", 2
    assert "best single" in command("tune", "evaluate", *few, "--plot", folder / "plot.png")
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")
    (saved,) = command("tune", "train", *few, "--json")["saved"]
    with pytest.raises(ValueError, match="none is held out"):
        command("tune", "evaluate", *few, "--model", saved)
    with pytest.raises(ValueError, match="--retime needs native GEMM kernels synthetic"):
        command("tune", "evaluate", *few, "--retime")


def test_a_warm_start_adds_trees_if_the_encoding_is_accepted(command, folder):
    def table_for(info):
        table, space = Table(info, "triton", "synthetic"), selection.space_of("triton")
        for shape in (Shape(16, 512, 512), Shape(16, 1024, 512)):
            configs = space.candidates(shape.problem(H100), H100)
            table.times_us[shape] = {str(config): float(config.block_m) for config in configs}
        write_table(folder / "table", table)
        return folder / "table"

    options = "--warm-start", STORED, "--rounds", 3, "--json"
    (saved,) = command("tune", "train", table_for(H100), *options)["saved"]
    warm = model.load(Path(saved), VECTOR_WIDTH, "triton", "sm_90")
    assert warm.booster.num_trees() == 2 + 3 and "4096,7168" in warm.families
    with pytest.raises(ValueError, match="for sm_90, not gfx950"):
        command("tune", "train", table_for(dataclasses.replace(H100, arch="gfx950")), *options)


def test_the_standard_shapes_have_each_routing_and_mostly_empty_buffers():
    shapes = list(standard_shapes(H100, "bf16", "mxfp4"))
    assert len(set(shapes)) == len(shapes)
    for shape in shapes:
        assert sum(shape.counts) == shape.rows * shape.experts
        assert shape.problem(H100).m >= shape.needed_rows
    assert any(max(shape.counts) > 10 * min(shape.counts) for shape in shapes)
    assert any(shape.rows < max(shape.counts) < 1.3 * shape.rows for shape in shapes)
    assert any(shape.capacity >= 4 * shape.needed_rows for shape in shapes)


@pytest.mark.parametrize(("mean", "experts"), [(8, 33), (64, 32), (1000, 256)])
def test_random_routing_has_the_quantiles_of_a_balanced_router(mean, experts):
    draws = np.random.default_rng(0).multinomial(mean * experts, [1 / experts] * experts, size=400)
    expected, counts = np.sort(draws).mean(axis=0), np.array(typical_counts(mean, "random", experts))
    assert counts.sum() == mean * experts and abs(counts - expected).mean() < 0.15 * mean**0.5
