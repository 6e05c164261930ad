"""What a layer at a model's sizes launches on an H100, planned and compiled without one."""

import functools
import re

import pytest
import torch
from layer_checks import RESIDUAL_DTYPES

from moeyard.bench.launches import Launch, Span, names_in, typical_launches
from moeyard.bench.layer import SIZES
from moeyard.layers.attention import Attention, absorbed, mla_block
from moeyard.layers.by_head import gemm_by_head
from moeyard.layers.moe import Routed, moe_block
from moeyard.matmul.api import gemm
from moeyard.matmul.space import Gate
from moeyard.moe.experts import Experts
from moeyard.quant.api import quantize
from moeyard.runtime.cpp.compiler import compile_with_log
from moeyard.runtime.device import H100
from moeyard.runtime.plan import NativeLaunch, Plan
from moeyard.runtime.trees import mapped
from moeyard.warmup import stand_ins

OWN_KERNELS = ("rms_norm", "mla_prepare", "gemm_by_head", "moe_route_and_sort")
ATTENTION = ["mla_prepare", "mla_decode", "mla_merge", "gemm_by_head"]
half = functools.partial(stand_ins.empty, dtype=torch.bfloat16)
whole = functools.partial(stand_ins.empty, dtype=torch.int32)


def plan_of(model, tokens, stored, dense, format=None, residual_dtype=torch.bfloat16):
    sizes, plan = SIZES[model], Plan(H100)
    hidden, heads, rank, stacked = (
        sizes.hidden,
        sizes.heads,
        sizes.query_latent,
        sizes.shared * (stored == dense),
    )

    def packed(format, *shape):
        return stand_ins.packed(format, shape, H100.arch)

    def pair(format, inner, *count):
        return packed(format, *count, 2 * inner, hidden), packed(format, *count, hidden, inner)

    query = (half(rank), packed(dense, heads * 192, rank)) if rank else (None, None)
    by_head = half(512), None, None
    down, output = packed(dense, (rank or heads * 192) + 576, hidden), packed(dense, hidden, heads * 128)
    attention = Attention(
        down, *query, *by_head, output, stand_ins.empty(99, 64), 0.1, True, 1e-6, format, False, None
    )
    kv_up = half(heads * 256, 512)
    kv_up = Plan(H100).add(quantize, kv_up, dense) if dense == "fp8_block" else kv_up
    by_head = absorbed(kv_up, heads, 128, torch.bfloat16)
    attention = attention._replace(**mapped(by_head, torch.Tensor.contiguous))
    weights = pair(stored, sizes.inner, sizes.experts + stacked) + (
        () if stacked else pair(dense, sizes.shared * sizes.inner)
    )
    experts = Experts(weights, None, None, Gate(), format, False, True, None)
    router = (
        half(sizes.experts, hidden),
        packed("bf16", sizes.experts, hidden),
        stand_ins.empty(sizes.experts),
    )
    rule = "sigmoid", sizes.groups, sizes.top_groups, True, 2.5
    routed = Routed(half(hidden), *router, experts, sizes.top_k, rule, 1e-6, None)

    x, residual = half(tokens, hidden), stand_ins.empty(tokens, hidden, dtype=residual_dtype)
    if format:
        x = Plan(H100).add(quantize, x, format)
    cache = half(999, 64, 576), whole(tokens), whole(tokens), whole(tokens, 32), whole(tokens)
    attended = plan.add(mla_block, attention, x, *cache)
    plan.add(moe_block, routed, attended, residual, next_norm=half(hidden), out_format=format)
    assert all(isinstance(step, NativeLaunch) and step.geometry.overlap for step in plan.steps)
    return plan


def test_a_small_batch_takes_eleven_launches():
    assert names_in([plan_of("moonlight", 8, "bf16", "bf16")]) == [
        "gemm 3648 x 2048",
        *ATTENTION,
        "gemm 2048 x 2048",
        "rms_norm + router",
        "moe_route_and_sort",
        "grouped_gemm 2816 x 2048",
        "grouped_gemm 2048 x 1408",
        "weighted sum + rms_norm",
    ]


@pytest.mark.parametrize(
    ("case", "early"),
    [
        # The sort comes right before the experts, or a separate shared expert's GEMM lies between them.
        (("moonlight", 8, "bf16", "bf16"), [True, True, False, True]),
        (("moonlight", 8, "mxfp4", "bf16"), [True] * 6),
    ],
)
def test_a_gemm_loads_early_unless_its_rows_may_yet_be_written(case, early):
    params = [step.params for step in plan_of(*case).steps]
    assert [each["loads_early"] for each in params if "loads_early" in each] == early
    assert [each["has_final_weights"] for each in params if "has_final_weights" in each] == [True, True]


def test_an_op_on_its_own_reads_nothing_early():
    plans = Plan(H100), Plan(H100)
    plans[0].add(gemm, half(8, 256), stand_ins.packed("mxfp4", (128, 256), H100.arch))
    plans[1].add(gemm_by_head, half(8, 2, 512), half(2, 128, 512))
    assert not plans[0].steps[0].params["loads_early"] and not plans[1].steps[0].params["has_final_weights"]


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        (("moonlight", 1, "mxfp4", "bf16"), 13),
        (("moonlight", 32, "fp8_block", "fp8_block", "fp8_group"), 12),
        (("moonlight", 128, "mxfp4", "bf16"), 15),
        (("deepseek-v3", 1, "fp8_block", "fp8_block", "fp8_group"), 14),
        (("deepseek-v3", 1, "fp8_block", "fp8_block"), 13),
        (("deepseek-v3", 128, "bf16", "bf16"), 15),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", RESIDUAL_DTYPES)
def test_the_kernels_between_the_products_compile_cleanly_and_do_not_spill(case, launches, dtype):
    plan = plan_of(*case, residual_dtype=dtype)
    assert len(plan.steps) == launches
    for source in {step.source for step in plan.steps if step.source.entry in OWN_KERNELS}:
        _, log = compile_with_log(source, H100.arch)
        assert "warning" not in log.lower()
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}


def test_overlapping_launches_are_each_given_what_they_add():
    spans = [
        Span(10 * call + start, 10 * call + end, name)
        for call in range(3)
        for start, end, name in ((0, 7, "a"), (2, 11, "b"))
    ]
    assert typical_launches(spans[::-1], 3) == [Launch("a", 6, 7), Launch("b", 4, 9)]
    with pytest.raises(RuntimeError, match="the profiler saw 5 kernels"):
        typical_launches(spans[1:], 3)
