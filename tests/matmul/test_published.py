"""The GEMM's contract on block fp8, NVFP4, INT4 and 16-bit weights, on every backend."""

import math

import pytest
import torch

import moeyard as my
from moeyard.formats.numbers import ALL_FORMATS, formats_for
from moeyard.matmul.samples import (
    FORMAT_PAIRS,
    error_limit,
    grouped_error,
    in_format,
    offsets_of,
    product_error,
    random_values,
    select,
)

SERVED = [
    ("fp8_group", "fp8_block"),
    ("bf16", "fp8_block"),
    ("bf16", "nvfp4"),
    ("bf16", "int4"),
    ("bf16", "bf16"),
]
served = pytest.mark.parametrize(("a_format", "w_format"), SERVED)


def operands(device, m, n, k, a_format, w_format):
    a, w = random_values(m, k, device=device), random_values(n, k, device=device)
    return in_format(a, a_format), in_format(w, w_format)


def product(a, w, backend, **options):
    return my.gemm(a, my.pack_weight(w), out_dtype=torch.float32, backend=backend, **options)


@pytest.mark.parametrize("w_format", ["fp8_block", "fp8_group"])
@pytest.mark.parametrize("a_format", ["fp8_group", "bf16"])
def test_partial_blocks(device, backend, a_format, w_format):
    m, n, k = (300, 576, 704) if device.type == "cuda" else (3, 192, 176)
    a, w = operands(device, m, n, k, a_format, w_format)
    w.scales.mul_(torch.rand_like(w.scales).mul(8).exp2())  # so that a neighbour's scale shows
    bias = torch.randn(n, device=device)
    assert product_error(product(a, w, backend, bias=bias), a, w, bias) <= error_limit(
        a_format, k, torch.float32
    )


@pytest.mark.parametrize("a_format", ["bf16", "fp16"])
def test_nvfp4_decodes_every_code_under_every_scale(device, backend, a_format):
    data = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(32, 8)
    scales = torch.arange(256, dtype=torch.uint8).view(32, 8)
    scales[(scales & 0x7F) == 0x7F] = 0
    factors = torch.arange(32.0).sub(16).exp2()[:, None]
    w = my.QuantizedTensor(data, scales, "nvfp4", global_scale=factors).to(device)
    identity = in_format(torch.eye(128, device=device), a_format)
    assert torch.equal(product(identity, w, backend), w.dequantize().T)


@pytest.mark.parametrize("a_format", ["bf16", "fp16"])
@pytest.mark.parametrize("w_format", ["int4", "int4_bf16_128", "int4_fp16_64", "bf16", "fp16"])
def test_16_bit_values_reach_the_product_unchanged(device, backend, a_format, w_format):
    w = in_format(random_values(24, 128, device=device), w_format)
    values = w.float() if isinstance(w, torch.Tensor) else w.dequantize()
    assert torch.equal(product(in_format(torch.eye(128, device=device), a_format), w, backend), values.T)


@pytest.mark.parametrize(("a_format", "w_format"), [*SERVED, ("fp8_group", "fp8_group")])
def test_nan_stays_in_its_row_or_column(device, backend, a_format, w_format):
    tokens, weights = random_values(4, 256, device=device), random_values(16, 256, device=device)
    tokens[1, 200] = math.nan
    is_shared = ALL_FORMATS[w_format].block_rows > 1  # a NaN scale would then reach every row
    weights[5, 130] = 0 if is_shared else math.nan
    a, w = in_format(tokens, a_format), in_format(weights, w_format)
    if is_shared:
        w.data[5, 130] = math.nan
    expected = torch.zeros(4, 16, dtype=torch.bool, device=device)
    expected[1], expected[:, 5] = True, True
    assert torch.equal(product(a, w, backend).isnan(), expected)


@pytest.mark.parametrize("a_format", ["fp8_group", "bf16"])
def test_all_positive_block_fp8(device, backend, a_format):
    a = in_format(torch.rand(8, 7168, device=device), a_format)
    w = in_format(torch.rand(16, 7168, device=device), "fp8_block")
    assert product_error(product(a, w, backend), a, w) <= error_limit(a_format, 7168, torch.float32)


@pytest.mark.parametrize("w_format", ["fp8_block", "mxfp4"])
def test_group_scales_may_have_any_strides(device, backend, w_format):
    a, w = operands(device, 9, 16, 704, "fp8_group", w_format)
    canvas = torch.full((14, 23), math.nan, device=device)
    scales = canvas.T[1:19:2, 1:13:2].copy_(a.scales)
    assert torch.equal(
        product(my.QuantizedTensor(a.data, scales, a.format), w, backend), product(a, w, backend)
    )


@served
def test_batch_invariance(device, backend, a_format, w_format):
    m, n, k = (2100, 2048, 1408) if device.type == "cuda" else (20, 16, 256)
    a, w = operands(device, m, n, k, a_format, w_format)
    whole = product(a, w, backend, batch_invariant=True)
    for rows in (slice(3, 4), slice(5, 75)):
        assert torch.equal(product(select(a, rows), w, backend, batch_invariant=True), whole[rows])


@served
@pytest.mark.parametrize("grouping", ["offsets", "counts"])
def test_uneven_experts_among_unused_nan_rows(device, backend, grouping, a_format, w_format):
    counts, n, k = ([333, 0, 1, 129], 328, 704) if device.type == "cuda" else ([17, 0, 1], 24, 160)
    sizes = torch.arange(len(counts), device=device).exp2()[:, None, None]  # each has its own global scale
    w = in_format(sizes * random_values(len(counts), n, k, device=device), w_format)
    index = offsets_of(counts, device)
    if grouping == "offsets":
        unused = torch.arange(sum(counts) + 7, device=device) >= sum(counts)
    else:
        index = index.diff()
        unused = torch.arange(max(counts) + 7, device=device) >= index[:, None]
    a = in_format(
        random_values(*unused.shape, k, device=device).masked_fill(unused[..., None], math.nan), a_format
    )
    out = torch.full((*unused.shape, n), 7.0, device=device)
    my.grouped_gemm(a, my.pack_weight(w), out=out, backend=backend, **{grouping: index})
    assert grouped_error(out, a, w, counts) <= error_limit(a_format, k, torch.float32)
    assert (out[unused] == 7).all()


@pytest.mark.parametrize("w_format", formats_for("weights"))
def test_a_pair_that_makes_no_sense_is_refused_by_name(w_format):
    w = my.pack_weight(in_format(torch.ones(8, 128), w_format))
    for a_format in formats_for("activations"):
        a = in_format(torch.ones(1, 128), a_format)
        if (a_format, w_format) in FORMAT_PAIRS:
            assert my.gemm(a, w)[0, 0].item() == pytest.approx(128, rel=0.1)
        else:
            with pytest.raises(ValueError, match=f"a is {a_format}, which {w_format} weights do not take"):
                my.gemm(a, w)


@pytest.mark.parametrize("a_format", ["bf16", "fp8_group"])
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)])
def test_leading_axes_are_as_in_linear(device, backend, leading, a_format):
    a, w = (
        in_format(random_values(*leading, 128, device=device), a_format),
        in_format(random_values(24, 128, device=device), "fp8_block"),
    )
    bias = torch.randn(24, device=device)
    values = a.double() if a_format == "bf16" else a.dequantize(torch.float64)
    expected = torch.nn.functional.linear(values, w.dequantize(torch.float64), bias.double())
    out = product(a, w, backend, bias=bias)
    assert out.shape == expected.shape
    assert (out - expected).norm() <= error_limit(a_format, 128, torch.float32) * expected.norm()


def test_leading_axes_may_have_any_strides(device, backend):
    a, w = operands(device, 6, 24, 64, "bf16", "bf16")
    out = torch.empty(3, 2, 24, device=device).transpose(0, 1)
    assert product(a.view(3, 2, 64).transpose(0, 1), w, backend, out=out) is out
    assert torch.equal(out.transpose(0, 1).flatten(0, 1), product(a, w, backend))
