import pytest
import torch

from moeyard.attention.cache.layouts import cache_views
from moeyard.bench import mla as bench
from moeyard.runtime.ops import OPS
from moeyard.runtime.trees import tensors_in
from moeyard.verify import forced_arch, sweep
from moeyard.verify.calls import on_backend, run

CPU = torch.device("cpu")
NAMES = ["mla_decode", "mla_append", "merge_states"]


@pytest.mark.parametrize(("name", "least"), [("mla_decode", 40), ("mla_append", 8), ("merge_states", 24)])
def test_the_samples_pass(device, backend, name, least):
    if name == "mla_decode" and backend == "triton":
        pytest.skip("test_decode.py covers these shapes, which are slow to compile or to interpret")
    checks = list(sweep.checks(name, device, backend))
    assert len(checks) >= least and [check for check in checks if not check.passed] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_result_fails_every_check(name):
    op = OPS[name]
    sample = next(iter(op.samples(CPU)))
    right = run(op, on_backend(op, sample.arguments, "torch"))
    wrong = right * 1.02 if isinstance(right, torch.Tensor) else (right[0] * 1.02, right[1] + 0.01)
    assert all(error.size == 0 for error in op.compare(right, right, sample.arguments))
    errors = [*sample.judge(wrong), *op.compare(wrong, right, sample.arguments)]
    assert len(errors) >= 3 and all(error.size > error.limit for error in errors)


def test_the_samples_have_every_cache_with_8_and_16_bit_queries():
    calls = [sample.arguments for sample in OPS["mla_decode"].samples(CPU)]
    seen = {
        (cache_views(call["kv"], (512, 64)).kind, tensors_in(call["q"])[0].element_size())
        for call in calls
        if isinstance(call["q"], torch.Tensor) and call["q"].shape[2] == 576
    }
    assert seen == {(cache, size) for cache in ("bf16", "fp16", "fp8", "fp8_656") for size in (1, 2)}


def test_the_gfx1250_sweep_passes_interpreted():
    checks = list(forced_arch.checks("gfx1250", CPU))
    assert len(checks) == 10 and all(check.passed and "rope-split2" in check.case for check in checks)


def test_the_benchmark_checks_all_that_it_times():
    measurements = list(bench.measure(CPU, None, quick=False))
    assert {"MLA decode, bf16", "MLA, small pages", "MLA, ragged lengths", "MLA, ragged queries"} <= {
        each.group for each in measurements
    }
    assert all(each.passed and each.time_us > 0 for each in measurements)


def test_ragged_lengths_keep_the_total():
    lengths = bench.ragged(bench.standard_shape(32, 1, 16, 4096, "bf16")).lengths
    assert sum(lengths) == 32 * 4096 and max(lengths) > 10 * min(lengths)
