import json
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from moeyard.cli.main import app
from moeyard.runtime import ops
from moeyard.runtime.ops import OPS, Error, Sample
from moeyard.verify import sweep

CPU = torch.device("cpu")


def verify(*arguments):
    result = CliRunner().invoke(app, ["verify", *arguments, "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)["checks"]


@pytest.mark.parametrize("name", [*OPS, "ep"])
def test_every_op_has_samples_that_its_reference_passes(name):
    checks = list(sweep.checks(name, CPU, "torch"))
    assert checks and [check for check in checks if not check.passed] == []


@pytest.mark.parametrize("name", ["gemm", "grouped_gemm", "route", "swiglu", "moe"])
@pytest.mark.parametrize("backend", ["triton", pytest.param("native", marks=pytest.mark.hopper)])
def test_the_kernels_pass_every_sample(device, backend, name):
    checks = list(sweep.checks(name, device, backend))
    assert len(checks) == len(list(OPS[name].samples(device)))
    assert [check for check in checks if not check.passed] == []


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        (["gemm"], {"gemm", "grouped_gemm"}),
        (["mla"], {"mla_decode", "sparse_mla", "mla_append", "merge_states"}),
        (["moe", "route"], {"route", "swiglu", "moe"}),
        (["ep", "quantize", "swiglu"], {"ep", "quantize", "swiglu"}),
        (sweep.names(), {*OPS, "ep"}),
    ],
)
def test_a_name_is_a_family_or_an_op(named, expected):
    assert sorted(sweep.work_for(named, "torch", CPU)) == sorted((name, "torch") for name in expected)


@pytest.mark.parametrize(("fill", "status"), [(1.0, 0), (float("nan"), 1)])
def test_a_new_op_is_checked_and_replayed_from_its_record_alone(monkeypatch, tmp_path, fill, status):
    def filled(plan, x, *, backend=None):
        plan.choose_backend("quantize", backend, lambda _: "it has no kernel")
        out = plan.empty(x.shape, x.dtype)
        plan.compute(torch.Tensor.fill_, out, fill)
        return out

    def samples(device):
        yield Sample(
            "row", {"x": torch.zeros(1, 4)}, lambda out: [Error("sum", abs(out.sum().item() - 4), 0)]
        )

    monkeypatch.setattr(ops, "Operator", mock.Mock())  # torch would keep it for good
    monkeypatch.setitem(OPS, "filled", None)  # so that it goes when the test ends
    ops.op("quantize", empty_results=torch.empty_like, samples=samples)(filled)
    with monkeypatch.context() as patch:
        patch.setenv("MOEYARD_DEBUG_DUMP", str(tmp_path))
        exit_code, (check,) = verify("filled", "--device", "cpu")
    assert (exit_code, check["op"], check["case"]) == (status, "quantize", "filled, row, sum")
    exit_code, checks = verify("--replay", str(tmp_path), "--device", "cpu")
    assert (exit_code, [check["op"] for check in checks]) == (0, ["filled"] * 2)
