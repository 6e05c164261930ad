"""Compiles the kernels with no GPU, and reads what came out."""

import json
import os
import subprocess
import sys

import pytest
import torch
import triton
from machine_code import clobbered_wgmma_operands

from moeyard.attention.cache.api import append_source
from moeyard.attention.decode.native.decode import decode_source, listing_source, merge_source
from moeyard.attention.decode.selection import choose_config
from moeyard.attention.decode.space import Problem, config_for_groups
from moeyard.attention.decode.splits import SplitRule
from moeyard.attention.merge.api import states_source
from moeyard.attention.registry import Case, find_variant
from moeyard.runtime.cpp.binary import disassemble
from moeyard.runtime.cpp.compiler import compile_with_log
from moeyard.runtime.device import H100


def assert_compiles_cleanly(source):
    cubin, log = compile_with_log(source, "sm_90")
    assert " 0 bytes spill stores" in log and "warning" not in log and "Performance Loss" not in log, log
    return disassemble(cubin)


@pytest.mark.parametrize(
    ("q", "cache", "widths", "heads", "page_size"),
    [
        ("bf16", "bf16", (512, 64), 16, 64),
        ("bf16", "bf16", (512, 64), 128, 64),
        ("bf16", "bf16", (512, 64), 16, 1),
        ("bf16", "bf16", (512, 64), 32, 64),
        ("bf16", "bf16", (512, 64), 64, 1),
        ("fp16", "fp16", (512, 0), 16, 64),
        ("bf16", "bf16", (256, 32), 16, 64),
        ("fp8", "fp8", (512, 64), 16, 64),
        ("fp8", "fp8", (512, 64), 128, 64),
        ("fp8", "fp8", (512, 64), 64, 16),
        ("bf16", "fp8", (512, 64), 128, 64),
        ("bf16", "fp8", (512, 64), 128, 1),
        ("fp16", "fp8", (256, 64), 96, 64),
        ("bf16", "fp8_656", (512, 64), 128, 64),
        ("fp16", "fp8_656", (512, 64), 16, 1),
    ],
)
def test_decode_neither_spills_nor_serializes_its_products(q, cache, widths, heads, page_size):
    case = Case("sm_90", q, cache, widths, heads, queries=1)
    problem = Problem(case, 128, page_size, 4096, SplitRule())
    config = choose_config(problem, find_variant("native", case), H100, None)
    sass = assert_compiles_cleanly(
        decode_source(case, config, page_size, not problem.has_whole_tiles, even_split=True)
    )
    assert "HGMMA" in sass and ("UTMALDG" if problem.has_whole_tiles else "LDGSTS") in sass
    assert not clobbered_wgmma_operands(sass)


@pytest.mark.parametrize(
    ("q", "cache", "latent", "rows", "heads", "page_size", "num_splits"),
    [
        ("bf16", "bf16", 512, 32, 32, 64, 0),
        ("bf16", "bf16", 512, 64, 128, 64, 0),
        ("bf16", "bf16", 512, 64, 64, 16, 4),
        ("fp16", "fp16", 256, 64, 64, 64, 4),
        ("fp8", "fp8", 512, 64, 128, 64, 0),
        ("bf16", "fp8", 512, 48, 48, 64, 4),
        ("bf16", "fp8_656", 512, 64, 64, 1, 0),
    ],
)
def test_decode_of_query_groups_is_as_clean(q, cache, latent, rows, heads, page_size, num_splits):
    case = Case("sm_90", q, cache, (latent, 64), heads, queries=1)
    problem = Problem(case, 128, page_size, 4096, SplitRule(num_splits))
    config = config_for_groups(problem, rows, find_variant("native", case), H100)
    source = decode_source(case, config, page_size, not problem.has_whole_tiles, not num_splits, grouped=True)
    sass = assert_compiles_cleanly(source)
    assert "HGMMA" in sass and not clobbered_wgmma_operands(sass)
    # The list is not yet written when the kernel starts.
    assert sass.index("ACQBULK") < sass.index("LDG.") and ".CONSTANT" not in sass


def test_the_listing_of_query_groups_compiles():
    assert_compiles_cleanly(listing_source())


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("ways", "units"), [(1, 1), (1, 2), (4, 1), (32, 1)])
def test_merge_compiles(ways, units, grouped):
    assert_compiles_cleanly(merge_source(512, ways, units, grouped))


@pytest.mark.parametrize("cache", ["bf16", "fp8", "fp8_656"])
def test_append_compiles(cache):
    assert_compiles_cleanly(append_source((512, 64), cache, "bf16", "fp32"))


@pytest.mark.parametrize(("dtype", "vector"), [(torch.bfloat16, 8), (torch.float16, 1), (torch.float32, 4)])
def test_merge_states_compiles(dtype, vector):
    assert ("LDG.E.128" in assert_compiles_cleanly(states_source(dtype, vector))) == (vector > 1)


COMPILE_WITH_TRITON = """
import dataclasses, json, sys, torch
import moeyard as my
from moeyard.attention.decode.inputs import Inputs, Shape
from moeyard.runtime.cpp.binary import resources_of
from moeyard.runtime.device import H100
from moeyard.runtime.plan import Plan, TritonLaunch
from moeyard.runtime.triton_hooks import compile_launch

arch, shared, q, cache = sys.argv[1:]
plan = Plan(dataclasses.replace(H100, arch=arch, shared_memory=int(shared)))
inputs = Inputs(Shape((99,), 128, (1,), q, cache, rope_split2=q == cache), torch.device("cpu"))
plan.add(my.mla_decode, **plan.stand_ins(inputs.arguments), backend="triton")
kernels = [compile_launch(launch, arch) for launch in plan.steps if isinstance(launch, TritonLaunch)]
shared = max(each.metadata.shared for each in kernels)
spilled = max(resources_of(each.kernel, each.name).spilled_bytes for each in kernels)
print(json.dumps([shared, spilled, kernels[1].asm["amdgcn" if plan.info.is_amd else "ptx"]]))
"""
IS_RECENT = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)
RECENT = pytest.mark.skipif(not IS_RECENT, reason="older Triton lacks gfx1250")


@pytest.mark.parametrize(
    ("arch", "shared_kib", "q", "cache", "instructions"),
    [
        ("sm_80", 163, "bf16", "fp8", ["mma.sync"]),
        ("sm_86", 99, "fp8", "fp8", ["mma.sync"]),
        ("sm_100", 227, "bf16", "bf16", ["mma"]),
        ("sm_120", 99, "bf16", "fp8_656", ["mma.sync"]),
        pytest.param("sm_120", 99, "fp8", "fp8_656", ["mma.sync"], marks=RECENT),
        ("gfx942", 64, "bf16", "bf16", ["v_mfma"]),
        ("gfx950", 160, "fp8", "fp8", ["v_mfma"]),
        pytest.param("gfx1250", 320, "fp8", "fp8", ["tensor_load_to_lds", "fp8_fp8"], marks=RECENT),
    ],
)
def test_the_portable_kernels_fit_other_gpus(arch, shared_kib, q, cache, instructions):
    # Triton compiles nothing in a process where it interprets.
    command = [sys.executable, "-c", COMPILE_WITH_TRITON, arch, str(shared_kib << 10), q, cache]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    shared, spilled, code = json.loads(output)
    assert shared <= shared_kib << 10
    assert spilled == 0
    assert [each for each in instructions if each not in code] == []
