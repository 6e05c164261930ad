"""Compiles the sparse kernels with no GPU, and reads what came out.

Triton compiles nothing in a process that interprets, so this file runs itself in another.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from machine_code import clobbered_wgmma_operands

import moeyard as my
from moeyard.attention.sparse.inputs import Inputs, Shape
from moeyard.matmul.triton.hardware import hardware_of
from moeyard.runtime.cpp.binary import disassemble, resources_of
from moeyard.runtime.cpp.compiler import compile_with_log
from moeyard.runtime.cpp.params import param_layout
from moeyard.runtime.device import H100, TARGETS
from moeyard.runtime.plan import Plan
from moeyard.runtime.triton_hooks import compile_launch, specialization

TRITON_SHAPES = [
    Shape(2, 128, (64, 256), tables=True),
    Shape(2, 128, (256,), "fp8_656"),
    Shape(2, 128, (128, 256), "fp8_584", lengths=True, sinks=True),
]


def launches(info, shape, **options):
    plan = Plan(info)
    plan.add(my.sparse_mla, **plan.stand_ins(Inputs(shape, torch.device("cpu")).arguments), **options)
    return plan.steps


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (Shape(1, 64, (256,)), {"config": "rows=64", "return_max_logits": True}),
        (Shape(1, 16, (256,), tables=True), {"return_max_logits": True}),
        (Shape(1, 64, (256,), "fp8_656"), {"config": "rows=64,splits=2"}),
        (Shape(1, 64, (128, 256), "fp8_584", tables=True), {"config": "rows=64,splits=1"}),
        (Shape(1, 8, (128, 2048), "fp8_584"), {}),
    ],
    ids=str,
)
def test_the_hopper_kernels_neither_spill_nor_serialize_their_products(shape, options):
    for source, params, geometry in launches(H100, shape, backend="native", **options):
        cubin, log = compile_with_log(source, "sm_90")
        assert " 0 bytes stack frame" in log and "warning" not in log and "Performance Loss" not in log, log
        if source.entry == "sparse_mla":  # with fewer, a warpgroup would wait for ever for its share
            assert f"Used {65536 // geometry.threads // 8 * 8} registers" in log
        assert not clobbered_wgmma_operands(disassemble(cubin))
        assert len(param_layout(source).template(params)) and geometry.shared_bytes <= H100.shared_memory


@pytest.mark.parametrize("arch", TARGETS)
def test_the_triton_kernels_fit_each_gpu(arch):
    if not hardware_of(arch).pipelines:
        pytest.skip(f"this Triton cannot build for {arch}")
    command, environment = [sys.executable, __file__, arch], os.environ | {"TRITON_INTERPRET": "0"}
    report = json.loads(subprocess.check_output(command, env=environment))
    assert len(report) == 2 * len(TRITON_SHAPES)
    assert [each for each in report if each["spilled"] or each["shared"] > TARGETS[arch].shared_memory] == []


def triton_report(arch):
    sizes = [Shape(2, 16, (k, k), page_sizes=(1, 1), lengths=True, tables=True) for k in (1, 7, 16)]
    kernels = {
        specialization(launches(TARGETS[arch], each, backend="triton", config="splits=2")[0], arch)
        for each in sizes
    }
    assert len(kernels) == 1, "the sizes of lists, tables and caches must not need kernels of their own"
    for shape in TRITON_SHAPES:
        for launch in launches(TARGETS[arch], shape, backend="triton", config="splits=2"):
            kernel = compile_launch(launch, arch)
            spilled = resources_of(kernel.kernel, kernel.name).spilled_bytes
            yield {
                "case": f"{kernel.name} {shape.cache}",
                "spilled": spilled,
                "shared": kernel.metadata.shared,
            }


if __name__ == "__main__":
    print(json.dumps([*triton_report(sys.argv[1])]))
