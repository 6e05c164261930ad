import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

from moeyard import QuantizedTensor
from moeyard.formats.encode import encode
from moeyard.formats.numbers import FORMATS
from moeyard.quant.samples import differing_share

BYTES = np.arange(256, dtype=np.uint8)
NIBBLES = np.stack([BYTES & 15, BYTES >> 4], axis=1).flatten()


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("format", "element", "codes"),
    [
        ("mxfp4", ml_dtypes.float4_e2m1fn, NIBBLES),
        ("mxfp8", ml_dtypes.float8_e4m3fn, BYTES),
        ("mxfp8_e5m2", ml_dtypes.float8_e5m2, BYTES),
    ],
)
def test_every_code_under_every_scale(format, element, codes):
    scales = torch.from_numpy(BYTES)[:, None].repeat(1, len(codes) // 32)
    q = QuantizedTensor(torch.from_numpy(BYTES).repeat(256, 1), scales, format)
    with np.errstate(all="ignore"):
        powers = BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
        expected = np.outer(powers, codes.view(element).astype(np.float64))
        np.testing.assert_array_equal(q.dequantize(torch.float64), expected)
        np.testing.assert_array_equal(q.dequantize(torch.float32), expected.astype(np.float32))


def test_every_nvfp4_code_under_every_scale():
    scales, factors = torch.from_numpy(BYTES)[:, None].repeat(1, 32), torch.rand(256, 1)
    q = QuantizedTensor(torch.from_numpy(BYTES).repeat(256, 1), scales, "nvfp4", global_scale=factors)
    elements = NIBBLES.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    expected = np.outer(BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float64), elements) * factors.numpy()
    np.testing.assert_array_equal(q.dequantize(torch.float64), expected)


@pytest.mark.parametrize(
    ("dtype", "rounded"), [(torch.bfloat16, ml_dtypes.bfloat16), (torch.float16, np.float16)]
)
def test_int4_products_are_rounded_to_the_scales_type(dtype, rounded):
    scales = torch.randn(9, 8).to(dtype)
    q = QuantizedTensor(torch.from_numpy(BYTES).repeat(9, 1), scales, "int4")
    products = scales.double().numpy().repeat(64, axis=1) * (NIBBLES - 8.0)
    np.testing.assert_array_equal(q.dequantize(torch.float64), products.astype(rounded).astype(np.float64))


@pytest.mark.parametrize("format", FORMATS)
def test_copies_keep_every_part(format):
    q = encode(torch.randn(2, 3, 64), format)
    for each in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q), q.to("cpu")):
        assert differing_share(each, q) == 0


def test_row_scales_multiply_their_rows():
    data = torch.tensor([[1.0, -2.0, 448.0], [0.5, 0.0, 3.0]]).to(torch.float8_e4m3fn)
    q = QuantizedTensor(data, torch.tensor([[0.25], [3.0]]), "fp8_row")
    assert q.dequantize().tolist() == [[0.25, -0.5, 112.0], [1.5, 0.0, 9.0]]


@pytest.mark.parametrize("data_dtype", [torch.uint8, torch.int8, torch.float4_e2m1fn_x2])
@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_checkpoint_dtypes_are_viewed_in_place(data_dtype, scale_dtype):
    data = zeros(2, 3, 32).view(data_dtype)
    q = QuantizedTensor(data, zeros(2, 3, 2).view(scale_dtype), "mxfp4")
    assert (q.shape, q.data.dtype, q.scales.dtype) == ((2, 3, 64), torch.uint8, torch.uint8)
    assert q.data.data_ptr() == data.data_ptr()


@pytest.mark.parametrize(
    ("data", "scales", "format", "error", "message"),
    [
        (zeros(2, 16), zeros(2, 1), "nf4", ValueError, "format is 'nf4'"),
        (zeros(2, 16), zeros(2, 2), "nvfp4", TypeError, "global_scale is a NoneType"),
        (zeros(2, 16), zeros(2, 2, dtype=torch.float16), "int4", ValueError, "each 32, 64, 128"),
        (zeros(2, 16), zeros(2, 1, dtype=torch.float32), "int4", TypeError, "scales has dtype"),
        (zeros(129, 136), torch.ones(1, 1), "fp8_block", ValueError, r"expected \[2, 2\]"),
        (zeros(128), torch.ones(1), "fp8_block", ValueError, "one axis"),
        (zeros(2, 136), torch.ones(2, 1), "fp8_group", ValueError, r"expected \[2, 2\]"),
        (zeros(2, 16), zeros(2, 2), "mxfp4", ValueError, r"scales has shape \[2, 2\]; expected \[2, 1\]"),
        (zeros(2, 20), zeros(2, 1), "mxfp4", ValueError, "rows of 40 elements"),
        (zeros(2, 32, dtype=torch.float8_e5m2), zeros(2, 1), "mxfp8", TypeError, "data has dtype"),
        (zeros(2, 32), zeros(2, 1), "fp8_row", TypeError, "scales has dtype"),
        (zeros(2, 32), zeros(2, 1).to("meta"), "mxfp8", ValueError, "scales is on meta"),
        (zeros(), zeros(), "mxfp4", ValueError, "no axes"),
        ([0], zeros(1), "mxfp4", TypeError, "data is a list"),
    ],
)
def test_bad_parts_are_refused(data, scales, format, error, message):
    with pytest.raises(error, match=message):
        QuantizedTensor(data, scales, format)


def test_to_moves_both_parts_and_refuses_a_dtype():
    q = QuantizedTensor(zeros(2, 16), zeros(2, 1), "mxfp4")
    assert q.to("meta").data.is_meta and q.to("meta").scales.is_meta
    with pytest.raises(TypeError):
        q.to(torch.float16)
