"""The contract of gemm and grouped_gemm, on every backend."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moeyard as my
from moeyard.formats.numbers import ALL_FORMATS, FORMATS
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
from moeyard.runtime.arithmetic import round_up

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def operands(device, m, n, k, a_format="bf16", w_format="mxfp4"):
    return in_format(random_values(m, k, device=device), a_format), in_format(
        random_values(n, k, device=device), w_format
    )


def assert_product(a, w, backend, bias=None, out_dtype=torch.float32):
    out = my.gemm(a, my.pack_weight(w), bias=bias, out_dtype=out_dtype, backend=backend)
    a_format = a.format if isinstance(a, my.QuantizedTensor) else "bf16"
    assert out.dtype == out_dtype
    assert product_error(out, a, w, bias) <= error_limit(a_format, a.shape[-1], out_dtype)
    return out


def with_scales(w, scales):
    scales = torch.as_tensor(scales, dtype=torch.uint8, device=w.device).expand_as(w.scales)
    return my.QuantizedTensor(w.data, scales.clone(), w.format)


def followed_by_ff(tensor):
    """The same values, with 0xFF in the bytes after each row."""
    raw = tensor.view(torch.uint8)
    wider = torch.full((*raw.shape[:-1], raw.shape[-1] + 16), 0xFF, dtype=torch.uint8, device=tensor.device)
    wider[..., :-16] = raw
    return wider[..., :-16].view(tensor.dtype)


@pytest.mark.parametrize(("a_format", "w_format"), FORMAT_PAIRS)
def test_every_pair_of_formats(device, backend, a_format, w_format):
    k = round_up(272, math.lcm(ALL_FORMATS[a_format].column_step, ALL_FORMATS[w_format].column_step))
    assert_product(*operands(device, 19, 72, k, a_format, w_format), backend)


@pytest.mark.parametrize("w_format", ["mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_row", "fp8_group"])
@pytest.mark.parametrize("a_format", ["bf16", "fp16", "fp8_row"])
def test_every_finite_code_decodes_exactly(device, backend, a_format, w_format):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    if w_format != "mxfp4":
        codes = codes.where(codes.view(FORMATS[w_format].data_dtype).float().isfinite(), 0)
    data = codes[torch.randperm(256, device=device)].view(-1, FORMATS[w_format].data_width(64))
    scales = (
        torch.tensor([125, 130], dtype=torch.uint8) if w_format.startswith("mx") else torch.tensor([0.25])
    )
    w = my.QuantizedTensor(data, scales.to(device).expand(len(data), -1), w_format)
    identity = in_format(448 * torch.eye(64, device=device), a_format)
    out = my.gemm(identity, my.pack_weight(w), out_dtype=torch.float32, backend=backend)
    assert torch.equal(out, 448 * w.dequantize().T)


@settings(max_examples=12)
@given(
    m=st.integers(1, 70),
    n=st.integers(1, 140),
    blocks=st.integers(1, 20),
    a_format=st.sampled_from(("bf16", "fp8_row", "mxfp8")),
    out_dtype=st.sampled_from(DTYPES),
    bias_dtype=st.sampled_from((None, *DTYPES)),
)
def test_any_shape_bias_and_output(device, backend, m, n, blocks, a_format, out_dtype, bias_dtype):
    bias = bias_dtype and torch.randn(n, device=device).to(bias_dtype)
    assert_product(*operands(device, m, n, 32 * blocks, a_format), backend, bias, out_dtype)


@pytest.mark.parametrize("a_format", ["bf16", "mxfp4", "mxfp8"])
def test_nothing_past_a_row_is_read(device, backend, a_format):
    a, w = operands(device, 5, 16, 2880, a_format)
    w = my.QuantizedTensor(followed_by_ff(w.data), followed_by_ff(w.scales), w.format)
    if a_format == "bf16":
        a = followed_by_ff(a)
    else:
        a = my.QuantizedTensor(followed_by_ff(a.data), followed_by_ff(a.scales), a_format)
    assert assert_product(a, w, backend).isfinite().all()


@pytest.mark.parametrize("w_format", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize(("scale", "size"), [(0, 2.0**100), (20, 2.0**70), (140, 1.0), (230, 2.0**-90)])
def test_scales_far_from_one(device, backend, w_format, scale, size):
    a, w = operands(device, 3, 16, 64, w_format=w_format)
    assert assert_product(a * size, with_scales(w, scale), backend).abs().max() > 0


@pytest.mark.parametrize("w_format", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize("a_format", ["bf16", "fp16", "fp8_row"])
@pytest.mark.parametrize("spread", [8, 17, 21, 26, 27, 110])
def test_small_blocks_survive_beside_large_ones(device, backend, w_format, a_format, spread):
    values = random_values(4, 64, device=device)
    values[:2, :32] = 0  # these rows see only the small block
    w = with_scales(in_format(random_values(16, 64, device=device), w_format), [127, 127 - spread])
    assert_product(in_format(values, a_format), w, backend)


@pytest.mark.parametrize("a_format", ["bf16", "fp16", "fp8_row"])
@pytest.mark.parametrize("w_format", ["mxfp4", "mxfp8"])
def test_a_zero_block_may_have_any_small_scale(device, backend, a_format, w_format):
    a, w = operands(device, 4, 128, 64, a_format, w_format)
    w.data.view(torch.uint8)[:, : w.data.shape[1] // 2] = 0
    w.scales[:, 0] = torch.arange(128)
    assert_product(a, w, backend)


@pytest.mark.parametrize("a_format", ["bf16", "fp8_row", "mxfp8"])
def test_nan_stays_in_its_row_or_column(device, backend, a_format):
    a, w = operands(device, 4, 16, 128, a_format)
    w.scales[5, 2] = 255
    if a_format == "bf16":
        a[1, 7] = math.nan
    else:
        a.scales[1, -1] = 255 if a_format == "mxfp8" else math.nan
    expected = torch.zeros(4, 16, dtype=torch.bool, device=device)
    expected[1], expected[:, 5] = True, True
    assert torch.equal(assert_product(a, w, backend).isnan(), expected)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    ("a_format", "w_format"), [("bf16", "mxfp4"), ("fp8_row", "mxfp4"), ("fp8_row", "fp8_row")]
)
def test_all_positive_operands(device, backend, a_format, w_format, batch_invariant):
    a = in_format(torch.rand(8, 7168, device=device), a_format)
    w = in_format(torch.rand(16, 7168, device=device), w_format)
    out = my.gemm(
        a, my.pack_weight(w), out_dtype=torch.float32, backend=backend, batch_invariant=batch_invariant
    )
    assert product_error(out, a, w) <= error_limit(a_format, 7168, torch.float32)


def test_no_rows(device, backend):
    a, w = operands(device, 1, 24, 64)
    assert my.gemm(a[:0], my.pack_weight(w), backend=backend).shape == (0, 24)
    experts = my.pack_weight(in_format(random_values(2, 24, 64, device=device), "mxfp4"))
    assert my.grouped_gemm(a[:0], experts, offsets=offsets_of([0, 0], device), backend=backend).shape == (
        0,
        24,
    )


@pytest.mark.parametrize("start", [0, 1])
def test_strided_input_and_output(device, backend, start):
    a, w = operands(device, 9, 40, 64)
    spread_a = torch.full((9, 3, 72), math.nan, dtype=a.dtype, device=device)[:, 1, start : start + 64].copy_(
        a
    )
    canvas = torch.full((11, 56), 7.0, dtype=torch.bfloat16, device=device)
    out = canvas[1:10, start : start + 40]
    assert my.gemm(spread_a, my.pack_weight(w), out=out, backend=backend) is out
    assert product_error(out, a, w) <= 5e-3
    out.fill_(7)
    assert (canvas == 7).all()


@pytest.mark.parametrize("a_format", ["bf16", "fp8_row"])
def test_batch_invariance(device, backend, a_format):
    m, n, k = (700, 512, 7168) if device.type == "cuda" else (40, 16, 512)
    a, w = operands(device, m, n, k, a_format)
    options = {"out_dtype": torch.float32, "backend": backend, "batch_invariant": True}
    whole = my.gemm(a, my.pack_weight(w), **options)
    for rows in (slice(3, 4), slice(5, 35)):
        assert torch.equal(my.gemm(select(a, rows), my.pack_weight(w), **options), whole[rows])


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("a_format", ["bf16", "fp8_row", "mxfp4"])
@pytest.mark.parametrize("grouping", ["offsets", "counts"])
def test_uneven_experts_among_unused_nan_rows(device, backend, grouping, a_format, index_dtype):
    counts, n, k = [33, 0, 1, 9, 0], 72, 160
    w = in_format(random_values(5, n, k, device=device), "mxfp4")
    bias = torch.randn(5, n, device=device)
    index = offsets_of(counts, device).to(index_dtype)
    if grouping == "offsets":
        unused = torch.arange(50, device=device) >= sum(counts)
    else:
        index = index.diff()
        unused = torch.arange(40, device=device) >= index[:, None]
    a = in_format(
        random_values(*unused.shape, k, device=device).masked_fill(unused[..., None], math.nan), a_format
    )
    out = torch.full((*unused.shape, n), 7.0, device=device)
    my.grouped_gemm(a, my.pack_weight(w), bias=bias, out=out, backend=backend, **{grouping: index})
    assert grouped_error(out, a, w, counts, bias) <= error_limit(a_format, k, torch.float32)
    assert (out[unused] == 7).all()


@pytest.mark.parametrize("expected_rows", [0, 1, 10_000])
def test_a_wrong_hint_changes_no_result(device, backend, expected_rows):
    counts = [0] * 33 + [70, 0, 2]
    a, w = (
        random_values(72, 64, device=device).bfloat16(),
        in_format(random_values(36, 16, 64, device=device), "mxfp4"),
    )
    offsets = offsets_of(counts, device)
    out = my.grouped_gemm(a, my.pack_weight(w), offsets=offsets, expected_rows=expected_rows, backend=backend)
    assert grouped_error(out, a, w, counts) <= 5e-3


def test_indices_out_of_range_are_clamped(device, backend):
    a, w = (
        random_values(3, 8, 64, device=device).bfloat16(),
        in_format(random_values(3, 16, 64, device=device), "mxfp4"),
    )
    packed = my.pack_weight(w)
    counts = torch.tensor([-5, 2**40, 3], device=device)
    assert grouped_error(my.grouped_gemm(a, packed, counts=counts, backend=backend), a, w, [0, 8, 3]) <= 5e-3
    offsets = torch.tensor([-9, 5, 2**40, -1], device=device)
    assert (
        grouped_error(my.grouped_gemm(a[0], packed, offsets=offsets, backend=backend), a[0], w, [5, 3, 0])
        <= 5e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("native", marks=pytest.mark.hopper)])
def test_a_graph_replays_with_new_offsets(device, backend):
    a, w = (
        random_values(96, 512, device=device).bfloat16(),
        in_format(random_values(3, 256, 512, device=device), "mxfp4"),
    )
    packed, offsets = my.pack_weight(w), offsets_of([32, 32, 32], device)
    my.grouped_gemm(a, packed, offsets=offsets, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = my.grouped_gemm(a, packed, offsets=offsets, backend=backend)
    for counts in ([0, 96, 0], [1, 2, 50], [0, 0, 0]):
        offsets.copy_(offsets_of(counts, device))
        out.fill_(math.nan)
        graph.replay()
        assert grouped_error(out, a, w, counts) <= 5e-3
        assert out[sum(counts) :].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("native", marks=pytest.mark.hopper)])
def test_an_output_of_more_than_two_billion_elements(device, backend):
    a, w = operands(device, 270_000, 8192, 32)
    out = my.gemm(a, my.pack_weight(w), backend=backend)
    assert product_error(out[-300:], a[-300:], w) <= 5e-3
