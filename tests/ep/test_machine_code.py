"""What the kernels compile to. One GPU cannot show a missing system-scope fence, but the code can."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from machine_code import FNUZ_INSTRUCTION

import moeyard as my
from moeyard.ep.config import Problem
from moeyard.ep.legs import kernel_constants
from moeyard.ep.native import legs
from moeyard.ep.samples import CASES
from moeyard.runtime.cpp import clang
from moeyard.runtime.cpp.binary import disassemble, resources_of
from moeyard.runtime.cpp.compiler import compile_with_log

DEEPSEEK = {"hidden": 7168, "num_experts": 256, "top_k": 8, "max_tokens": 4096}
KERNELS = [
    (entry, case)
    for case, options in enumerate(CASES)
    for entry in ("dispatch", "combine", "expand")
    if entry != "expand" or "layout" in options
]


def source_of(entry, case):
    leg, problem = getattr(legs, entry.upper()), Problem(my.EPConfig(**DEEPSEEK | CASES[case]), 8)
    return legs.kernel_source(
        entry, kernel_constants(problem, leg), max(size.threads for size in leg.sizes.values())
    )


@pytest.mark.parametrize(("entry", "case"), KERNELS)
def test_hopper_builds_have_no_spills(entry, case):
    _, log = compile_with_log(source_of(entry, case), "sm_90")
    assert "0 bytes stack frame, 0 bytes spill stores" in log
    assert "warning" not in log


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("entry", ["dispatch", "combine"])
def test_nvidia_code(entry, arch):
    cubin, _ = compile_with_log(source_of(entry, 0), arch)
    code = disassemble(cubin)
    assert resources_of(cubin, entry).spilled_bytes == 0
    assert re.search(r"(?s)MEMBAR\.\w+\.SYS.*STG\.E\.64\.STRONG\.SYS", code)
    assert re.search(r"(?s)LDG\.E\.64\.STRONG\.SYS.*CCTL\.IVALL", code)
    assert ("UBLKCP" in code) == (arch != "sm_80")


@pytest.mark.skipif(shutil.which("ld.lld-22") is None, reason="needs clang-22 and lld-22")
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1250"])
@pytest.mark.parametrize(("entry", "case"), [("dispatch", 2), ("dispatch", 4), ("combine", 0), ("expand", 1)])
def test_amd_code(entry, case, arch):
    assembly, log = clang.build(source_of(entry, case), arch, "-S")
    code, has_tdm = assembly.decode(), arch == "gfx1250"
    assert "warning" not in log and not (arch == "gfx942" and re.search(FNUZ_INSTRUCTION, code))
    assert ".private_segment_fixed_size: 0" in code
    assert f".wavefront_size: {32 if has_tdm else 64}" in code
    assert ("tensor_load_to_lds" in code) == ("tensor_store_from_lds" in code) == has_tdm
    if entry != "expand":
        assert ("global_wb scope:SCOPE_SYS" if has_tdm else "buffer_wbl2 sc0 sc1") in code
        assert ("global_inv scope:SCOPE_SYS" if has_tdm else "buffer_inv sc0 sc1") in code


COMPILE_TRITON = """
import sys
import moeyard as my
from moeyard.ep.config import Problem
from moeyard.ep.planned_rank import PlannedRank
from moeyard.runtime.device import TARGETS
from moeyard.runtime.plan import Plan
from moeyard.runtime.triton_hooks import compile_launch
from machine_code import triton_resources

plan = Plan(target := TARGETS[sys.argv[1]])
config = my.EPConfig(hidden=2880, num_experts=8, top_k=2, max_tokens=8, layout="sorted")
PlannedRank(plan, Problem(config, 2), "triton").load_kernels()
for step in plan.steps:
    kernel = compile_launch(step, target.arch)
    used = triton_resources(kernel)
    assert used.spilled_bytes == 0 and used.shared_bytes <= target.shared_memory, (kernel.name, used)
    print("KERNEL", kernel.name, kernel.asm.get("ptx") or kernel.asm["amdgcn"])
"""


@pytest.mark.parametrize(
    ("arch", "wide_store", "release", "acquire"),
    [
        ("sm_90", "st.global.v4", "atom.global.sys.release.exch", "atom.global.sys.acquire"),
        ("gfx950", "store_dwordx4", "buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1"),
    ],
    ids=["sm_90", "gfx950"],
)
def test_triton_code(arch, wide_store, release, acquire):
    command, environment = (
        [sys.executable, "-c", COMPILE_TRITON, arch],
        os.environ | {"TRITON_INTERPRET": "0"},
    )
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    kernels = dict(each.split(maxsplit=1) for each in done.stdout.split("KERNEL ")[1:])
    assert kernels.keys() == {"dispatch", "expand", "combine"}
    assert all(wide_store in code for code in kernels.values())
    assert all(release in kernels[name] and acquire in kernels[name] for name in ("dispatch", "combine"))
