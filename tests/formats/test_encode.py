"""The reference encoder, against ml_dtypes and the scale rules worked out in exact arithmetic."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from moeyard.formats import encode as encoding
from moeyard.formats.encode import SCALE_RULES, encode, encode_elements
from moeyard.formats.numbers import FORMATS
from moeyard.formats.tensor import QuantizedTensor
from moeyard.quant.samples import awkward_values, differing_share

ELEMENTS = {
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def oracle_bytes(values, element):
    limits = ml_dtypes.finfo(element)
    codes = np.clip(values, -float(limits.max), float(limits.max)).astype(element).view(np.uint8)
    return codes if limits.bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4


def oracle_scale(largest, element, rule):
    if not math.isfinite(largest):
        return 255
    if largest == 0:
        return 0
    limits = ml_dtypes.finfo(element)
    if rule == "rceil":
        return next(byte for byte in range(255) if largest <= float(limits.max) * 2.0 ** (byte - 127))
    if rule == "even":
        step = 2.0 ** (math.floor(math.log2(largest)) - limits.nmant)
        largest = round(largest / step) * step
    exponent = (math.ceil if rule == "ceil" else math.floor)(math.log2(largest))
    return max(exponent - math.floor(math.log2(float(limits.max))) + 127, 0)


def around(values):
    return np.concatenate([np.nextafter(values, np.float32(0)), values, np.nextafter(values, np.inf)])


@pytest.mark.parametrize("format", ELEMENTS)
def test_elements_round_as_ml_dtypes_does(format):
    every_bf16 = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32)  # these include every tie
    values = np.concatenate([around(every_bf16), -around(every_bf16)])
    codes = encode_elements(torch.from_numpy(values), FORMATS[format].element)
    np.testing.assert_array_equal(codes, oracle_bytes(values, ELEMENTS[format]))


@pytest.mark.parametrize("rule", SCALE_RULES)
@pytest.mark.parametrize("format", ELEMENTS)
def test_scales_step_exactly_where_the_rule_says(format, rule):
    steps = np.outer(2.0 ** np.array([-140, -127, -126, -125, -119, -112, 0, 127]), 1 + np.arange(16) / 16)
    largest = around(steps.flatten().astype(np.float32))
    x = torch.zeros(len(largest), 32)
    x[:, 7] = -torch.from_numpy(largest)
    expected = [oracle_scale(float(each), ELEMENTS[format], rule) for each in largest]
    assert encode(x, format, rule).scales.flatten().tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", SCALE_RULES)
@pytest.mark.parametrize("format", ELEMENTS)
def test_mx_blocks(format, rule, dtype):
    x = awkward_values(dtype).reshape(-1, 32)
    blocks = x.double().numpy()
    scales = np.array([[oracle_scale(each, ELEMENTS[format], rule)] for each in np.abs(blocks).max(axis=1)])
    scaled = np.where(scales == 255, 0, blocks / 2.0 ** (scales - 127))
    q = encode(x, format, rule)
    np.testing.assert_array_equal(q.scales, scales)
    np.testing.assert_array_equal(q.data.view(torch.uint8), oracle_bytes(scaled, ELEMENTS[format]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_rows(dtype):
    x = awkward_values(dtype, columns=77)
    rows = x.float().numpy()
    largest = np.abs(rows).max(axis=1, keepdims=True)
    scales = np.where(np.isfinite(largest), np.maximum(largest / np.float32(448), 2.0**-126), np.nan)
    scaled = np.where(np.isnan(scales), 0, rows / scales)
    q = encode(x, "fp8_row")
    np.testing.assert_array_equal(q.scales, scales)
    np.testing.assert_array_equal(q.data.view(torch.uint8), oracle_bytes(scaled, ml_dtypes.float8_e4m3fn))


@pytest.mark.parametrize(("format", "height"), [("fp8_group", 1), ("fp8_block", 128)])
def test_each_fp8_block_is_rounded_as_one_row_would_be(format, height):
    x = torch.randn(2, 130, 200) * torch.rand(2, 130, 1)
    x[0, 129, 199], x[1, :128, :128] = torch.inf, 0
    q = encode(x, format)
    for matrix, band, index in np.ndindex(q.scales.shape):
        block = matrix, slice(band * height, (band + 1) * height), slice(index * 128, (index + 1) * 128)
        ours = QuantizedTensor(q.data[block].flatten(), q.scales[matrix, band, index, None], "fp8_row")
        assert differing_share(ours, encode(x[block].flatten(), "fp8_row")) == 0


@pytest.mark.parametrize("key", ["nvfp4", "int4", "int4_fp16_32"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_4_bit_weights_are_finite_just_where_their_block_was(key, dtype):
    x = awkward_values(dtype)
    q = encode(
        torch.cat(
            [x, torch.finfo(dtype).min * torch.linspace(0.9, 1, 96).view(3, 32).repeat(1, 3).to(dtype)]
        ),
        key,
    )
    finite = q.dequantize(torch.float64).isfinite().unflatten(1, (-1, q.record.block))
    assert torch.equal(
        finite[:-3], x.isfinite().view(len(x), -1, q.record.block).all(-1, True).expand_as(finite[:-3])
    )
    assert finite[-3:].all()


def test_a_global_scale_is_that_of_its_own_matrix_and_ignores_nan():
    x = torch.zeros(3, 2, 16)
    x[0, 1, 5], x[0, 0, 0], x[1, 0, 3], x[1, 1, 1] = -6 * 448, torch.nan, 3 * 448, torch.inf
    assert encode(x, "nvfp4").global_scale.flatten().tolist() == [1, 0.5, 2.0**-117]


@pytest.mark.parametrize("format", FORMATS)
def test_chunks_leave_no_seams(format, monkeypatch):
    x = torch.randn(2, 131, 96)
    whole = encode(x, format)
    monkeypatch.setattr(encoding, "_CPU_CHUNK", 230)
    assert differing_share(encode(x, format), whole) == 0


@pytest.mark.parametrize("format", ELEMENTS)
def test_encoding_decoded_values_loses_nothing_more(format):
    once = encode(torch.randn(64, 64), format).dequantize()
    assert torch.equal(encode(once, format).dequantize(), once)
