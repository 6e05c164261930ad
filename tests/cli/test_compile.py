import json
import shutil

import pytest
from typer.testing import CliRunner

from moeyard.cli import compile as command
from moeyard.cli.main import app
from moeyard.formats.numbers import formats_for
from moeyard.matmul.samples import FORMAT_PAIRS
from moeyard.matmul.triton.hardware import hardware_of
from moeyard.runtime.cpp.binary import resources_of
from moeyard.runtime.device import TARGETS
from moeyard.runtime.ops import OPS
from moeyard.runtime.plan import TritonLaunch
from moeyard.warmup.builder import Result, build_all
from moeyard.warmup.kernels import plan_of
from moeyard.warmup.model import DEEPSEEK_V3, model_named
from moeyard.warmup.workload import Workload


def invoke(*arguments):
    return CliRunner().invoke(app, ["compile", *arguments], catch_exceptions=False)


@pytest.mark.skipif(not shutil.which("ld.lld-22"), reason="needs clang-22 and lld-22")
def test_kernels_are_reported_and_held_to_the_chips_shared_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEYARD_BACKEND", "gemm=torch,mla=torch")  # their own tests build them for each GPU
    small = {"hidden_size": 256, "moe_intermediate_size": 32, "n_shared_experts": 0}
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3 | small))
    arguments = ("--arch", "gfx950", "--model", str(tmp_path), "--tokens", "2", "--jobs", "2")
    results = []
    monkeypatch.setattr(command, "build_all", lambda *given: results.append(build_all(*given)) or results[0])
    result = invoke(*arguments, "--json")
    report = json.loads(result.stdout)
    kernels = {row["kernel"]: row for row in report["kernels"]}
    assert result.exit_code == 0 and report["on_torch"] == ["gemm", "mla"]
    assert kernels.keys() >= {"dispatch", "expand", "combine", "route_kernel", "place_kernel"}
    assert any((row["sample"] or "").startswith("swiglu, ") for row in report["kernels"])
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
    model = model_named("deepseek-v3")
    ranks = {"ep": model.ep_config(max_tokens=256, layout="sorted"), "world": 8}
    workloads = [
        Workload(model, (256,), merges_states=True),
        Workload(model, (256,), activation_format="mxfp8", kv_cache="fp8", fp8_queries=True, **ranks),
        Workload(model, (256,), activation_format="fp8_row", kv_cache="fp8"),
    ]
    built = build_all(workloads, TARGETS[arch], None, None).kernels
    spilled = {(kernel.name, resources_of(kernel.code, kernel.name).spilled_bytes) for kernel in built}
    assert {("gemm_kernel", 0), ("decode_kernel", 0)} <= spilled
    assert {size for _, size in spilled} == {0}


def test_every_op_and_format_is_reached(monkeypatch):
    launches = {"model": [], "samples": []}

    def plan_only(workloads, target, *_):
        for workload in workloads:
            plans = [plan_of(call, target) for step in workload.steps for call in workload.calls(step)]
            steps = [step for plan in plans for step in plan.steps if isinstance(step, TritonLaunch)]
            launches["model" if isinstance(workload, Workload) else "samples"] += steps
        assert {workload.op for workload in workloads if not isinstance(workload, Workload)} == set(OPS)
        return Result([], [], [])

    def of(kind, kernel):
        return [launch for launch in launches[kind] if launch.kernel.fn.__name__ == kernel]

    def format_pairs(kind):
        tilings = (launch.args[-1] for launch in of(kind, "gemm_kernel"))
        return {(tiling.a_format.value, tiling.w_format.value) for tiling in tilings}

    monkeypatch.setattr(command, "build_all", plan_only)
    assert invoke("--arch", "sm_80", "--tokens", "1").exit_code == 0
    activations, weights = formats_for("activations"), formats_for("weights")
    assert format_pairs("samples") == set(FORMAT_PAIRS)
    assert format_pairs("model") >= {(a, "mxfp4") for a in activations} | {("bf16", w) for w in weights}
    assert ("fp8_group", "fp8_block") in format_pairs("model")
    caches = {launch.options["kv"][0] for launch in of("model", "decode_kernel")}
    row_bytes = {(cache.element_size(), cache.stride(1) * cache.element_size()) for cache in caches}
    assert row_bytes == {(2, 1152), (1, 576), (1, 656)}


def test_an_unknown_architecture_is_named():
    with pytest.raises(ValueError, match="arch is 'gfx90a'; expected one of 'sm_80'"):
        invoke("--arch", "gfx90a")
