"""Compiles the indexer's kernels with no GPU, and reads what came out.

Triton compiles nothing in a process that interprets, so this file runs itself in another.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from machine_code import clobbered_wgmma_operands, triton_resources

import moeyard as my
from moeyard.attention.indexer.inputs import Shape, random_call
from moeyard.matmul.triton.hardware import hardware_of
from moeyard.runtime.cpp.binary import disassemble
from moeyard.runtime.cpp.compiler import compile_with_log
from moeyard.runtime.device import TARGETS
from moeyard.runtime.plan import Plan
from moeyard.runtime.triton_hooks import compile_launch

CPU = torch.device("cpu")
TOP_K = {"scores": torch.empty(2, 20000), "k": 2048, "lengths": torch.arange(2)}
APPEND = {
    "cache": torch.empty(2, 64, 132, dtype=torch.uint8),
    "keys": torch.empty(3, 128).bfloat16(),
    "slots": torch.arange(3),
}


def launches(arch, backend, op, arguments):
    plan = Plan(TARGETS[arch])
    plan.add(op, **plan.stand_ins(arguments), backend=backend)
    return plan.steps


def clean_machine_code(op, arguments):
    [launch] = launches("sm_90", "native", op, arguments)
    cubin, log = compile_with_log(launch.source, "sm_90")
    assert " 0 bytes stack frame" in log and "warning" not in log and "Performance Loss" not in log, log
    return disassemble(cubin)


@pytest.mark.parametrize(
    "shape",
    [
        Shape((9,)),
        Shape((9,), 64, 8),
        Shape((9,), 32, 8, page_size=1),
        Shape((9,), 16, 8, "bf16", page_size=16),
    ],
    ids=str,
)
def test_scores_neither_spill_nor_serialize_their_products(shape):
    sass = clean_machine_code(my.index_scores, random_call(shape, CPU))
    assert ("QGMMA" if shape.q == "fp8" else "HGMMA") in sass and not clobbered_wgmma_operands(sass)


def test_top_k_loads_vectors_and_merges_a_warps_equal_counts():
    sass = clean_machine_code(my.top_k, TOP_K)
    assert "LDG.E.128" in sass and "ATOMS.POPC.INC" in sass


def test_append_does_not_spill():
    clean_machine_code(my.index_append, APPEND)


def triton_misfits(arch):
    shapes = Shape((9,), 32, (8,), page_size=16), Shape((9,), 64, 8, "bf16")
    calls = {str(shape): (my.index_scores, random_call(shape, CPU)) for shape in shapes}
    calls |= {
        "top_k": (my.top_k, TOP_K | {"scores": torch.empty(2, 131072)}),
        "append": (my.index_append, APPEND),
    }
    for name, call in calls.items():
        for launch in launches(arch, "triton", *call):
            used = triton_resources(compile_launch(launch, arch))
            if used.spilled_bytes or used.shared_bytes > TARGETS[arch].shared_memory:
                yield f"{name}: {used}"


def test_the_triton_kernels_fit_every_architecture():
    command, environment = [sys.executable, __file__], os.environ | {"TRITON_INTERPRET": "0"}
    misfits = json.loads(subprocess.check_output(command, env=environment))
    assert misfits.keys() | {"gfx1250"} == TARGETS.keys() and not any(misfits.values()), misfits


if __name__ == "__main__":
    archs = [arch for arch in TARGETS if hardware_of(arch).pipelines]  # an older Triton lacks gfx1250
    print(json.dumps({arch: list(triton_misfits(arch)) for arch in archs}))
