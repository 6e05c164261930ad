"""Forces each method, tile, pipeline, epilogue and layout of the Triton GEMM, and checks it in float64."""

import pytest
import torch
from triton_traits import HALVES, UNWRITTEN, assert_close, exact, methods_of, multiply, operand, ragged

import moeyard as my
from moeyard.formats.numbers import FORMATS
from moeyard.matmul.layouts import LAYOUTS
from moeyard.matmul.samples import FORMAT_PAIRS
from moeyard.matmul.triton import space
from moeyard.matmul.weight import pack_as
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.device import device_info


@pytest.mark.parametrize("layout", ["plain", "hopper"])
@pytest.mark.parametrize(("a_format", "w_format"), FORMAT_PAIRS)
def test_every_format_pair_by_every_method(device, a_format, w_format, layout):
    k = ragged(144, a_format, w_format)
    a, q = operand(a_format, 5, k, device=device), operand(w_format, 71, k, device=device)
    for method in methods_of(a, q, layout):
        assert_close(multiply(a, q, layout, method=method), exact(a) @ exact(q).T, method)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tile", space.TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_every_tile_reads_every_layout(device, layout, tile):
    a, q = operand("bf16", 19, 288, device=device), operand("mxfp4", 136, 288, device=device)
    assert_close(multiply(a, q, layout, **tile._asdict()), exact(a) @ exact(q).T)


@pytest.mark.parametrize("k", [256, 352])
def test_gfx1250_scales_are_read_from_their_documented_bytes(device, k):
    a, q = operand("mxfp8", 3, k, device=device), operand("mxfp4", 70, k, device=device)
    weight = pack_as(q, LAYOUTS["gfx1250"])
    padded = -(-k // 128) * 4
    r, s = torch.arange(70)[:, None], torch.arange(k // 32)
    packed = weight.storage.scales.view(-1).zero_()
    packed[r // 32 * 32 * padded + s // 4 * 128 + r % 32 * 4 + s % 4] = q.scales
    for method in methods_of(a, q, "gfx1250"):
        assert_close(multiply(a, weight, method=method), exact(a) @ exact(q).T, method)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("pipeline", "stages", "epilogue", "a_format", "w_format"),
    [
        ("pointers", 1, "direct", "bf16", "mxfp4"),
        ("async", 3, "direct", "mxfp8", "mxfp8"),
        ("tma", 3, "direct", "mxfp4", "mxfp8"),
        ("tma", 3, "tma", "bf16", "mxfp4"),
        ("tdm", 2, "tdm", "fp8_row", "mxfp4"),
        ("tdm_deep", 4, "tdm", "fp8_row", "fp8_row"),
    ],
)
def test_pipelines_and_epilogues_on_ragged_experts(
    device, layout, pipeline, stages, epilogue, a_format, w_format
):
    a, q = operand(a_format, 44, 288, device=device), operand(w_format, 3, 72, 288, device=device)
    offsets, bias = [2, 35, 35, 40], torch.randn(3, 72, device=device)
    options = {"grouping": "offsets", "row_index": torch.tensor(offsets, device=device), "bias": bias}
    method = methods_of(a, q, layout, **options)[0]
    out = multiply(a, q, layout, options, method=method, pipeline=pipeline, stages=stages, epilogue=epilogue)
    for expert, rows in enumerate(map(slice, offsets, offsets[1:])):
        assert_close(out[rows], exact(a)[rows] @ exact(q)[expert].T + bias[expert], method)
    assert (out[:2] == UNWRITTEN).all() and (out[40:] == UNWRITTEN).all()


@pytest.mark.parametrize("first_column", [0, 1])
def test_a_descriptor_epilogue_stays_inside_a_view(device, first_column):
    a, q = operand("bf16", 5, 128, device=device), operand("mxfp4", 24, 128, device=device)
    memory = torch.zeros(8, 32, device=device)
    out = memory[:5, first_column : first_column + 24]
    multiply(a, q, options={"out": out}, pipeline="tma", epilogue="tma")
    assert_close(out, exact(a) @ exact(q).T)
    assert memory.count_nonzero() == out.count_nonzero()


@pytest.mark.parametrize("split_k", [2, 8])
def test_split_k_repeats_its_bits_and_skips_unused_rows(device, split_k):
    a, q = operand("bf16", 2, 6, 608, device=device), operand("mxfp4", 2, 40, 608, device=device)
    a[0, 3:] = torch.nan
    bias = torch.randn(2, 40, device=device).bfloat16()
    options = {"grouping": "counts", "row_index": torch.tensor([3, 6], device=device), "bias": bias}
    out = multiply(a, q, "hopper", options, split_k=split_k)
    expected = (exact(a) @ exact(q).mT + bias[:, None]).nan_to_num(UNWRITTEN)
    assert_close(out, expected)
    assert torch.equal(out, multiply(a, q, "hopper", options, split_k=split_k))


def test_programs_loop_when_the_hint_is_far_too_low(device):
    rows = 16 * 4 * device_info(device).sm_count + 21
    a, q = operand("bf16", rows, 32, device=device), operand("mxfp4", 2, 8, 32, device=device)
    options = {
        "grouping": "offsets",
        "row_index": torch.tensor([0, 0, rows], device=device),
        "expected_rows": 1,
    }
    assert_close(multiply(a, q, options=options), exact(a) @ exact(q)[1].T)


def test_wild_offsets_are_clamped(device):
    a, q = operand("bf16", 9, 32, device=device), operand("mxfp4", 3, 8, 32, device=device)
    offsets = torch.tensor([-(2**40), 4, 2**40, -1], device=device)
    out = multiply(a, q, options={"grouping": "offsets", "row_index": offsets})
    assert_close(out, torch.cat([exact(a)[:4] @ exact(q)[0].T, exact(a)[4:] @ exact(q)[1].T]))


def every_finite_code(format, scales, device):
    """A row for each row of `scales`. It holds every finite code once for each of that row's scales."""
    codes = torch.arange(256).to(torch.uint8)
    if format != "mxfp4":
        codes *= codes.view(FORMATS[format].data_dtype).float().isfinite()
    scales = torch.tensor(scales, dtype=torch.uint8)
    blocks = scales.repeat_interleave(256 // FORMATS[format].data_width(32), dim=1)
    return my.QuantizedTensor(codes.repeat(scales.shape), blocks, format).to(device)


def decoded_by_the_kernel(q, a_format, method):
    identity = torch.eye(q.shape[-1], device=q.device)
    a = identity.to(HALVES.get(a_format, torch.float8_e4m3fn))
    if a_format == "fp8_row":
        a = my.QuantizedTensor(a, identity.sum(1, keepdim=True), a_format)
    return multiply(a, q, "hopper", method=method, block_m=128, block_n=64, block_k=256).T


@pytest.mark.parametrize(
    ("method", "a_format", "w_format", "spread"),
    [
        ("fp16", "fp16", "mxfp4", 24),
        ("fp16", "fp16", "mxfp8", 22),
        ("fp16", "fp16", "mxfp8_e5m2", 8),
        ("fp8", "fp8_row", "mxfp4", 16),
    ],
)
def test_a_fold_is_offered_exactly_as_far_as_it_is_exact(device, method, a_format, w_format, spread):
    for extra in (0, 1):
        q = every_finite_code(w_format, [[140, 140 - spread - extra]], device)
        a = operand(a_format, 1, q.shape[-1], device=device)
        is_exact = torch.equal(decoded_by_the_kernel(q, a_format, method).double(), exact(q))
        assert (method in methods_of(a, q, "hopper")) == is_exact == (extra == 0)


@pytest.mark.parametrize(
    ("format", "scales"),
    [
        ("mxfp4", [2, 100, 128]),
        ("mxfp4", [2, 129, 252]),
        ("mxfp8", [10, 134]),
        ("mxfp8", [135, 246]),
        ("mxfp8_e5m2", [17, 142]),
        ("mxfp8_e5m2", [143, 239]),
    ],
)
def test_widening_is_exact_wherever_values_are_normal(device, format, scales):
    q = every_finite_code(format, [[scale] for scale in scales], device)
    assert torch.equal(decoded_by_the_kernel(q, "bf16", "bf16").double(), exact(q))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2"])
def test_special_activations_stay_in_their_rows(device, format):
    data = torch.zeros(258, 32, dtype=torch.uint8)
    data[:256, 3] = torch.arange(256)
    data[257] = 0x70
    scales = torch.tensor([127] * 256 + [255, 0], dtype=torch.uint8)[:, None]
    a = my.QuantizedTensor(data, scales, format).to(device)
    q = my.quantize(torch.ones(1, 32, device=device), "mxfp4", backend="torch")
    out = multiply(a, q, block_m=128)
    torch.testing.assert_close(out.double(), exact(a).sum(1, keepdim=True), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("a_format", ["bf16", "fp16", "fp8_row"])
def test_long_positive_sums_by_every_method(device, a_format):
    x, q = torch.rand(16, 7168, device=device), my.quantize(torch.rand(128, 7168, device=device), "mxfp4")
    a = x.to(HALVES[a_format]) if a_format in HALVES else my.quantize(x, a_format)
    for method in methods_of(a, q, "hopper"):
        error = worst_row_error(multiply(a, q, "hopper", method=method), exact(a) @ exact(q).T)
        assert error <= (1e-3 if method == "fp8" else 3.5e-5), method


@pytest.mark.gpu
@pytest.mark.parametrize("pipeline", ["async", "tma"])
@pytest.mark.parametrize(("method", "a_format"), [("bf16", "bf16"), ("fp16", "fp16"), ("fp8", "fp8_row")])
def test_programs_that_contend_for_the_tensor_cores_do_not_race(device, method, a_format, pipeline):
    a, q = operand(a_format, 4096, 2048, device=device), operand("mxfp4", 4096, 2048, device=device)
    traits = {"method": method, "block_m": 128, "block_n": 64, "stages": 3, "pipeline": pipeline}
    first, *others = (multiply(a, q, "hopper", **traits) for _ in range(5))
    assert_close(first, exact(a) @ exact(q).T, method)
    assert all(torch.equal(first, other) for other in others)
