"""The Triton GEMM on formats whose scales are not powers of two, and on 16-bit weights."""

import math

import pytest
import torch
from triton_traits import (
    HALVES,
    INTERPRETER,
    UNWRITTEN,
    assert_close,
    exact,
    methods_of,
    multiply,
    operand,
    prepare,
    ragged,
)

import moeyard as my
from moeyard.matmul.layouts import LAYOUTS
from moeyard.matmul.triton import space
from moeyard.matmul.weight import pack_as


def assert_decodes_exactly(q, a_format, layout):
    identity = torch.eye(q.shape[-1], device=q.device, dtype=HALVES[a_format])
    for method in methods_of(identity, q, layout):
        out = multiply(identity, q, layout, method=method, block_m=64, block_n=64)
        assert torch.equal(out.T.double(), exact(q)), method


def every_nibble(rows, k, device):
    """Each row has every code in both nibbles within any 32 elements."""
    low = (torch.arange(rows)[:, None] + torch.arange(k // 2)) % 16
    return (low | (low * 7 + 3) % 16 << 4).to(device, torch.uint8)


@pytest.mark.parametrize("layout", ["plain", "hopper"])
@pytest.mark.parametrize("a_format", HALVES)
def test_nvfp4_is_exact_under_every_finite_scale(device, a_format, layout):
    codes = torch.arange(256, device=device).to(torch.uint8)
    scales = codes.where(codes & 0x7F != 0x7F, 0).view(64, 4).repeat_interleave(2, dim=1)
    factors = torch.arange(-32, 32, device=device).exp2()[:, None]
    q = my.QuantizedTensor(every_nibble(64, 128, device), scales, "nvfp4", global_scale=factors)
    assert_decodes_exactly(q, a_format, layout)


@pytest.mark.parametrize("layout", ["plain", "hopper"])
@pytest.mark.parametrize("a_format", HALVES)
@pytest.mark.parametrize("scale_format", HALVES)
def test_int4_is_rounded_once_to_its_scales_type(device, scale_format, a_format, layout):
    sizes = torch.arange(-22, 10, device=device).exp2()[:, None]  # from fp16's subnormals up
    scales = (torch.randn(32, 2, device=device) * sizes).to(HALVES[scale_format])
    data = every_nibble(32, 64, device)
    q = my.QuantizedTensor(data, scales, "int4")
    codes = torch.stack((data & 15, data >> 4), dim=-1).flatten(1).to(scales.dtype)
    assert torch.equal(exact(q), ((codes - 8) * scales.repeat_interleave(32, dim=1)).double())
    assert_decodes_exactly(q, a_format, layout)


@pytest.mark.parametrize("layout", ["plain", "hopper"])
@pytest.mark.parametrize("a_format", HALVES)
def test_block_fp8_is_exact_for_every_finite_code(device, a_format, layout):
    codes = torch.arange(256, device=device).to(torch.uint8)
    data = codes.where(codes & 0x7F != 0x7F, 0)[torch.randperm(256, device=device)].view(8, 32)
    scales = torch.full((1, 1), 1 + 2.0**-15, device=device)  # more bits than a 16-bit operand has
    assert_decodes_exactly(my.QuantizedTensor(data, scales, "fp8_block"), a_format, layout)


@pytest.mark.parametrize(("a_format", "w_format"), [("bf16", "fp16"), ("fp16", "bf16")])
def test_neither_of_a_mixed_pair_is_rounded_to_the_other(device, a_format, w_format):
    values = {
        "bf16": torch.tensor([2.0**-60 * 129, 2.0**60 * 255, -1.0, 3.0]),
        "fp16": torch.tensor([2.0**-24 * 1023, 65504.0, -1025.0, 2.0**-24]),
    }
    a, w = (torch.zeros(4, 16, dtype=HALVES[each], device=device) for each in (a_format, w_format))
    a[:, 5], w[:, 5] = values[a_format], values[w_format]
    assert torch.equal(multiply(a, w, "hopper").double(), exact(a) @ exact(w).T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("pipeline", "split_k", "a_format", "w_format"),
    [
        ("tma", 1, "fp8_group", "fp8_block"),
        ("async", 2, "fp8_group", "fp8_group"),
        ("tma", 2, "fp8_group", "mxfp4"),
        ("tma", 1, "fp16", "fp8_block"),
        ("async", 1, "fp16", "nvfp4"),
        ("tma", 2, "bf16", "int4"),
        ("async", 1, "bf16", "int4_bf16_128"),
        ("tma", 2, "bf16", "bf16"),
    ],
)
def test_ragged_experts_with_partial_blocks(device, layout, pipeline, split_k, a_format, w_format):
    k = ragged(272, w_format)
    a, q = operand(a_format, 24, k, device=device), operand(w_format, 3, 136, k, device=device)
    offsets, bias = [2, 19, 19, 22], torch.randn(3, 136, device=device)
    options = {"grouping": "offsets", "row_index": torch.tensor(offsets, device=device), "bias": bias}
    method = methods_of(a, q, layout, **options)[0]
    out = multiply(a, q, layout, options, method=method, pipeline=pipeline, split_k=split_k, stages=3)
    for expert, rows in enumerate(map(slice, offsets, offsets[1:])):
        assert_close(out[rows], exact(a)[rows] @ exact(q)[expert].T + bias[expert], method)
    assert (out[:2] == UNWRITTEN).all() and (out[22:] == UNWRITTEN).all()


@pytest.mark.parametrize("layout", ["plain", "hopper"])
@pytest.mark.parametrize("k", [384, 512])
@pytest.mark.parametrize("w_format", ["nvfp4", "int4", "int4_fp16_64", "int4_fp16_128", "fp16"])
def test_steps_of_two_panels(device, w_format, k, layout):
    a, q = operand("fp16", 3, k, device=device), operand(w_format, 70, k, device=device)
    out = multiply(a, q, layout, method=methods_of(a, q, layout)[0], block_n=64, block_k=256)
    assert_close(out, exact(a) @ exact(q).T)


def test_group_scales_are_read_with_any_strides_and_only_for_used_rows(device):
    a, q = operand("fp8_group", 2, 6, 272, device=device), operand("fp8_block", 2, 40, 272, device=device)
    expected = exact(a) @ exact(q).mT
    expected[0, 3:] = UNWRITTEN
    scales = torch.full((4, 2, 7), math.nan, device=device)[:3, :, 1:].permute(1, 2, 0).copy_(a.scales)
    scales[0, 3:] = math.nan
    options = {"grouping": "counts", "row_index": torch.tensor([3, 6], device=device)}
    out = multiply(my.QuantizedTensor(a.data, scales, a.format), q, "hopper", options, method="fp8")
    assert_close(out, expected, "fp8")


def test_two_block_scales_whose_product_underflows(device):
    data = torch.full((2, 128), 448.0, device=device).to(torch.float8_e4m3fn)
    q = my.QuantizedTensor(data, torch.full((2, 1), 1.3 * 2.0**-74, device=device), "fp8_group")
    assert_close(multiply(q, q, "hopper"), exact(q) @ exact(q).T)


@pytest.mark.parametrize(
    ("a_format", "w_format", "part"),
    [
        ("fp8_group", "fp8_group", "scales"),
        ("bf16", "fp8_block", "data"),
        ("fp16", "nvfp4", "scales"),
        ("bf16", "int4_fp16_128", "scales"),
        ("bf16", "fp16", None),
    ],
)
def test_nan_stays_in_its_row_or_column(device, a_format, w_format, part):
    a, q = operand(a_format, 4, 256, device=device), operand(w_format, 20, 256, device=device)
    getattr(a, "scales", a)[1, 1] = math.nan
    (getattr(q, part) if part else q)[13, 1:2].view(torch.uint8).fill_(0xFF)
    expected = torch.zeros(4, 20, dtype=torch.bool, device=device)
    expected[1], expected[:, 13] = True, True
    for method in methods_of(a, q, "hopper"):
        assert torch.equal(multiply(a, q, "hopper", method=method).isnan(), expected)


def test_rows_of_eight_bytes_take_no_descriptor(device):
    a, q = operand("bf16", 64, 16, device=device), operand("nvfp4", 8, 16, device=device)
    for layout, descriptors in (("plain", {False}), ("hopper", {False, True})):
        problem = prepare(a, pack_as(q, LAYOUTS[layout]))[0]
        assert {each.loads_by_descriptor for each in space.candidates(problem, INTERPRETER)} == descriptors


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("a_format", "w_format"),
    [
        ("fp8_group", "fp8_block"),
        ("fp8_group", "mxfp4"),
        ("bf16", "int4"),
        ("bf16", "bf16"),
        ("bf16", "fp16"),
    ],
)
def test_large_default_tiles_are_accurate_and_do_not_race(device, a_format, w_format):
    a, q = operand(a_format, 2048, 2048, device=device), operand(w_format, 4096, 2048, device=device)
    weight = my.pack_weight(q)
    first, *others = (my.gemm(a, weight, out_dtype=torch.float32, backend="triton") for _ in range(5))
    assert_close(first, exact(a) @ exact(q).T, "fp8" if a_format == "fp8_group" else "bf16")
    assert all(torch.equal(first, other) for other in others)
