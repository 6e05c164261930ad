import pytest
import torch

import moeyard as my
from moeyard.formats.encode import encode
from moeyard.moe.samples import exact_swiglu
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error


@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss"])
@pytest.mark.parametrize(
    ("dtype", "inner"), [(torch.bfloat16, 2880), (torch.float16, 72), (torch.bfloat16, 4104)]
)
def test_matches_the_oracle(device, backend, activation, dtype, inner):
    h = (5 * torch.randn(2, 3, 2 * inner + 8, device=device)).to(dtype)[..., 8:]
    h[0, 0, :2] = torch.tensor([-200.0, 200.0])
    h[1, 0, 5] = h[1, 1, inner + 5] = torch.nan
    out = my.swiglu(h, activation=activation, backend=backend)
    assert out.dtype == dtype
    assert worst_row_error(out, exact_swiglu(h, activation)) < ROUNDING_LIMIT


def test_a_limit_caps_the_gate_and_clamps_up(device, backend):
    h = torch.tensor([[50.0] * 8 + [-50.0] * 8], dtype=torch.float16, device=device)
    assert my.swiglu(h, limit=10, backend=backend).tolist() == [[-100.0] * 8]


@pytest.mark.parametrize(
    ("format", "inner"),
    [("fp8_row", 2880), ("fp8_row", 4104), ("fp8_group", 704), ("fp8_group", 4104), ("mxfp8", 64)],
)
def test_quantized_output_has_the_bits_of_quantize(device, backend, format, inner):
    h = torch.randn(5, 2 * inner, dtype=torch.bfloat16, device=device)
    h[1], h[2, 3] = 0, torch.nan
    out = my.swiglu(h, out_format=format, backend=backend)
    expected = encode(my.swiglu(h, backend=backend), format)
    assert torch.equal(out.data.view(torch.uint8), expected.data.view(torch.uint8))
    torch.testing.assert_close(out.scales, expected.scales, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_counts_name_the_rows_in_use(device, backend, dtype):
    h = torch.randn(4, 70, 64, dtype=torch.bfloat16, device=device)
    counts = [3, 0, 10**6, -5]
    out = my.swiglu(h, counts=torch.tensor(counts, dtype=dtype, device=device), backend=backend)
    for group, count in enumerate(counts):
        used = slice(max(count, 0))
        assert worst_row_error(out[group, used], exact_swiglu(h[group, used])) < ROUNDING_LIMIT


def test_no_rows(device, backend):
    h = torch.empty(0, 64, dtype=torch.bfloat16, device=device)
    assert my.swiglu(h, backend=backend).shape == (0, 32)
    assert my.swiglu(h, out_format="fp8_row", backend=backend).shape == (0, 32)


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (7, {}, "multiple of 2"),
        (32, {"out_format": "mxfp4"}, "multiple of 64"),
        (32, {"out_format": "int4"}, "out_format is 'int4'"),
        (32, {"activation": "gelu"}, "activation is 'gelu'"),
        (32, {"limit": -1}, "limit is -1"),
        (32, {"counts": torch.tensor([1, 2])}, "counts has shape"),
    ],
)
def test_refusals(width, options, message):
    with pytest.raises(ValueError, match=message):
        my.swiglu(torch.zeros(2, width, dtype=torch.bfloat16), **options)


def test_a_limit_that_is_no_number_is_named():
    with pytest.raises(TypeError, match="limit is a str"):
        my.swiglu(torch.zeros(2, 8, dtype=torch.bfloat16), limit="7")
