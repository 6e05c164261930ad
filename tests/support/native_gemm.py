"""What the tests of the native GEMM share."""

import re

import torch
from machine_code import clobbered_wgmma_operands

from moeyard.matmul import api
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.space import Problem
from moeyard.runtime.cpp.binary import disassemble
from moeyard.runtime.cpp.compiler import compile_with_log
from moeyard.runtime.ops import planned

prepare = planned(api.prepare)

SERVED = [
    ("bf16", "mxfp4"),
    ("fp8_row", "mxfp4"),
    ("fp8_group", "fp8_block"),
    ("bf16", "fp8_block"),
    ("bf16", "nvfp4"),
    ("bf16", "int4"),
    ("bf16", "bf16"),
]


def problem(rows, n=4096, k=7168, a_format="bf16", w_format="mxfp4", experts=1, scale_range=(127, 5)):
    grouping = "dense" if experts == 1 else "offsets"
    formats = a_format, w_format, torch.bfloat16, "hopper"
    return Problem(rows * experts, n, k, experts, grouping, rows, *formats, ScaleRange(*scale_range), False)


def assert_compiles_cleanly(source):
    cubin, log = compile_with_log(source, "sm_90")
    assert not clobbered_wgmma_operands(disassemble(cubin))
    assert "0 bytes stack frame, 0 bytes spill stores" in log
    assert not re.search(r"warning|C75\d\d", log)  # C75xx: the assembler serialized the wgmma
