"""Compiles the default Triton kernels for GPUs that are not here, and reads their machine code.

Triton compiles nothing in a process that interprets, so this file runs itself in another.
"""

import dataclasses
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from machine_code import FNUZ_INSTRUCTION, clobbered_wgmma_operands, triton_resources

import moeyard as my
from moeyard.matmul.api import prepare
from moeyard.matmul.layouts import layout_for
from moeyard.matmul.samples import in_format
from moeyard.matmul.triton import gemm, space
from moeyard.matmul.triton.hardware import hardware_of
from moeyard.matmul.weight import pack_as
from moeyard.runtime.cpp.binary import disassemble
from moeyard.runtime.device import TARGETS
from moeyard.runtime.plan import Plan
from moeyard.runtime.triton_hooks import compile_launch

CASES = {"decode": ("bf16", "mxfp4", 4), "a8w4": ("mxfp8", "mxfp4", 64), "fp4": ("mxfp4", "mxfp4", 512)}
# The instructions that each case must use, as patterns.
WANTED = {
    "sm_80": dict.fromkeys(CASES, (r"HMMA\.\w+\.F32\.BF16", "LDGSTS")),
    "sm_90": {"decode": ("HGMMA",), "a8w4": ("HGMMA",), "fp4": ("HGMMA", "UTMALDG")},
    "sm_100": {"decode": ("UTCHMMA",), "a8w4": ("UTCQMMA",), "fp4": ("UTCOMMA", "UTMALDG")},
    "sm_120": {"decode": ("HMMA",), "a8w4": ("HMMA",), "fp4": (r"OMMA\.SF",)},
    "gfx942": dict.fromkeys(CASES, (r"v_mfma_f32_\w+_bf16",)),
    "gfx950": {"decode": (r"v_mfma_f32_\w+_bf16",), "a8w4": ("v_mfma_scale",), "fp4": ("v_mfma_scale",)},
    "gfx1250": {
        "decode": (r"v_wmma_f32_\w+_bf16",),
        "a8w4": ("v_wmma_scale",),
        "fp4": ("v_wmma_scale", "tensor_load_to_lds"),
    },
}
# One for each way of decoding, at its most demanding tile. Each is built for few architectures, to save time.
DECODES = {
    "block": (
        ("fp8_group", "fp8_block", 512),
        {"sm_90": (r"QGMMA\S+E4M3\.E4M3", "UTMALDG"), "gfx942": ("v_mfma",)},
    ),
    "group": (("fp8_group", "mxfp4", 512), {"sm_90": (r"QGMMA\S+E5M2\.E4M3",), "sm_100": ("UTCQMMA",)}),
    "nvfp4": (("bf16", "nvfp4", 512), {"sm_100": ("UTCHMMA",), "gfx1250": ("tensor_load_to_lds",)}),
    "int4": (("bf16", "int4_bf16_128", 512), {"sm_90": (r"LDSM\.16\.MT88\.4",), "sm_120": ("HMMA",)}),
    "mixed": (("fp16", "int4", 512), {"sm_80": ("HMMA",), "gfx950": (r"v_mfma_f32_\w+_bf16",)}),
    "row scales": (("bf16", "fp8_row", 4), {"sm_120": ("HMMA",)}),
    "two terms": (("bf16", "fp16", 4), {"sm_100": ("UTCHMMA",), "sm_80": ("HMMA",), "sm_120": ("HMMA",)}),
}
for name, (case, patterns_by_arch) in DECODES.items():
    CASES[name] = case
    for arch, patterns in patterns_by_arch.items():
        WANTED[arch][name] = patterns
DESCRIPTOR_STORES = {"sm_90": "UTMASTG", "gfx1250": "tensor_store_from_lds"}


def describe(kernel):
    code = kernel.asm["amdgcn"] if "amdgcn" in kernel.asm else disassemble(kernel.asm["cubin"])
    _, shared, spilled = triton_resources(kernel)
    words = " ".join(sorted(set(re.findall(r"[\w.]+", code))))
    clobbered = clobbered_wgmma_operands(code) if "GMMA" in code else []
    return {"words": words, "clobbered": clobbered, "spilled": spilled, "shared": shared}


def compile_gemm(arch, a_format, w_format, rows, wanted=None):
    info = dataclasses.replace(TARGETS[arch], sm_count=4)
    a = in_format(torch.randn(4 * rows, 512), a_format)
    w = pack_as(in_format(torch.randn(4, 512, 512), w_format), layout_for(arch))
    plan = Plan(info)
    a, w, offsets = plan.stand_ins((a, w, torch.arange(5) * rows))
    problem, operands, _ = prepare(plan, a, w, grouping="offsets", row_index=offsets)
    config = next(filter(wanted, space.candidates(problem, info))) if wanted else space.choose(problem, info)
    gemm.launch(plan, problem, operands, config)
    return describe(compile_launch(plan.steps[0], arch)) | {"estimate": space.shared_bytes(problem, config)}


def compile_quantize(arch):
    plan = Plan(TARGETS[arch])
    for format in ("mxfp4", "fp8_row"):
        plan.add(my.quantize, plan.empty((4, 512), torch.bfloat16), format, backend="triton")
    return [describe(compile_launch(launch, arch)) for launch in plan.steps]


def compile_all(arch):
    report = {name: compile_gemm(arch, *CASES[name]) for name in WANTED[arch]}
    if arch in DESCRIPTOR_STORES:
        report["store"] = compile_gemm(
            arch, *CASES["a8w4"], wanted=lambda config: config.epilogue != "direct"
        )
    return report | {"quantize": compile_quantize(arch)}


@pytest.fixture(scope="module")
def reports():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def report_of(reports, arch):
    if arch not in reports:
        pytest.skip(f"this Triton cannot build for {arch}")
    return reports[arch]


@pytest.mark.parametrize(("arch", "case"), [(arch, case) for arch in TARGETS for case in WANTED[arch]])
def test_the_default_uses_the_hardware_and_fits_it(reports, arch, case):
    kernel = report_of(reports, arch)[case]
    assert [pattern for pattern in WANTED[arch][case] if not re.search(pattern, kernel["words"])] == []
    assert kernel["spilled"] == 0
    assert kernel["shared"] <= kernel["estimate"] <= TARGETS[arch].shared_memory


def test_gfx942_keeps_ocp_fp8_from_its_fnuz_instructions(reports):
    kernels = [reports["gfx942"]["a8w4"], reports["gfx942"]["block"], *reports["gfx942"]["quantize"]]
    assert not any(re.search(FNUZ_INSTRUCTION, kernel["words"]) for kernel in kernels)


@pytest.mark.parametrize("case", WANTED["sm_90"])
def test_no_hopper_product_outlives_the_registers_that_it_reads(reports, case):
    assert reports["sm_90"][case]["clobbered"] == []


@pytest.mark.parametrize("arch", DESCRIPTOR_STORES)
def test_descriptor_epilogues_use_the_copy_engine(reports, arch):
    assert DESCRIPTOR_STORES[arch] in report_of(reports, arch)["store"]["words"]


@pytest.mark.parametrize("arch", TARGETS)
def test_quantize_builds_without_spills(reports, arch):
    assert [kernel["spilled"] for kernel in report_of(reports, arch)["quantize"]] == [0, 0]


if __name__ == "__main__":
    print(json.dumps({arch: compile_all(arch) for arch in TARGETS if hardware_of(arch).pipelines}))
