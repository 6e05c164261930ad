import json

import pytest
from typer.testing import CliRunner

from moeyard.cli.main import app
from moeyard.layers import by_head

FP8 = ["--weight-format", "fp8_block", "--dense-format", "fp8_block", "--activation-format", "fp8_group"]


def bench(*arguments):
    command = ["bench", "layer", "--model", "small", "--json", *arguments]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)["groups"][0]


@pytest.mark.parametrize(
    ("options", "shared"), [([], "separate"), ([*FP8, "--kv-cache", "fp8_656"], "stacked")]
)
def test_each_case_is_timed_and_checked(options, shared):
    status, group = bench("1,70", "4,9", "--device", "cpu", *options)
    assert status == 0 and f"{shared} shared experts" in group["name"]
    one, four = group["shapes"]
    assert (one["shape"], four["shape"]) == ("batch 1, context 70", "batch 4, context 9")
    assert 0 < one["floor_us"] < four["floor_us"]  # four tokens use more experts


def test_a_wrong_result_fails(monkeypatch):
    from moeyard.layers.triton import by_head as portable

    monkeypatch.setattr(
        portable, "launch", lambda plan, a, w, out: plan.compute(by_head._reference, a, w[:1], out)
    )
    monkeypatch.setenv("MOEYARD_BACKEND", "layers=triton")
    status, group = bench("1,9")
    assert status == 1 and not group["shapes"][0]["passed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1"], "expected BATCH,CONTEXT"),
        (["--dense-format", "fp4"], "--dense-format is 'fp4'"),
        (["--launches"], "CUDA graph"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bench("--device", "cpu", *arguments)


@pytest.mark.hopper
def test_the_launches_are_named_from_the_plan():
    status, group = bench("2,70", "--launches")
    names = [name for name, _, _ in group["shapes"][0]["launches"]]
    assert status == 0 and "mla_prepare" in names and names[-1] == "weighted sum + rms_norm"
