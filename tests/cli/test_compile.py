import json
import shutil

import pytest
from typer.testing import CliRunner

from moeyard.cli import compile as command
from moeyard.cli.main import app
from moeyard.matmul.triton.hardware import hardware_of
from moeyard.runtime.device import TARGETS
from moeyard.warmup.model import DEEPSEEK_V3


def invoke(*arguments):
    return CliRunner().invoke(app, ["compile", *arguments], catch_exceptions=False)


@pytest.mark.skipif(not shutil.which("ld.lld-22"), reason="needs clang-22 and lld-22")
def test_kernels_are_reported_and_held_to_the_chips_shared_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEYARD_BACKEND", "gemm=torch,mla=torch")  # their own tests build them for each GPU
    small = {"hidden_size": 256, "moe_intermediate_size": 32, "n_shared_experts": 0}
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3 | small))
    arguments = ("--arch", "gfx950", "--model", str(tmp_path), "--tokens", "2", "--jobs", "2")
    build_all, results = command.build_all, []
    monkeypatch.setattr(command, "build_all", lambda *given: results.append(build_all(*given)) or results[0])
    result = invoke(*arguments, "--json")
    report = json.loads(result.stdout)
    kernels = {row["kernel"]: row for row in report["kernels"]}
    assert result.exit_code == 0 and report["on_torch"] == ["gemm", "mla"]
    assert kernels.keys() >= {"dispatch", "expand", "combine", "route_kernel", "place_kernel"}
    assert all(0 < row["registers"] <= 255 and row["spilled_bytes"] == 0 for row in report["kernels"])
    assert 0 < kernels["dispatch"]["shared_bytes"] <= report["shared_limit"]

    greedy = results[0].kernels[0]._replace(launch_bytes=TARGETS["gfx950"].shared_memory + 1)
    monkeypatch.setattr(command, "build_all", lambda *_: results[0]._replace(kernels=[greedy]))
    result = invoke(*arguments)
    assert (
        result.exit_code == 1 and "spilled bytes" in result.stdout and "more shared memory" in result.stderr
    )


@pytest.mark.skipif(not hardware_of("gfx1250").pipelines, reason="checked from Triton 3.8 on")
@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])  # where tensor cores take every operand from registers
def test_deepseek_sizes_do_not_spill(arch):
    result = invoke("--arch", arch, "--tokens", "256", "--json")
    spilled = {(row["kernel"], row["spilled_bytes"]) for row in json.loads(result.stdout)["kernels"]}
    assert result.exit_code == 0 and {("gemm_kernel", 0), ("decode_kernel", 0)} <= spilled
    assert {size for _, size in spilled} == {0}


def test_an_unknown_architecture_is_named():
    with pytest.raises(ValueError, match="arch is 'gfx90a'; expected one of 'sm_80'"):
        invoke("--arch", "gfx90a")
