import pytest
import torch

from moeyard import quantize
from moeyard.checkpoints.rounding import WEIGHT_FORMATS, Rounding, values_of
from moeyard.formats.encode import encode


@pytest.mark.parametrize("format", [name for name in WEIGHT_FORMATS if name not in ("bf16", "fp16")])
def test_a_quantized_matrix_converts_to_every_format(format):
    stored = quantize(torch.randn(32, 128), "mxfp8_e5m2" if format == "mxfp4" else "mxfp4")
    expected = encode(stored.dequantize(), format, rule="rceil" if format.startswith("mxfp8") else "floor")
    converted = Rounding(format).for_quantized().matrix(stored)
    assert converted.format == format
    assert torch.equal(values_of(converted), expected.dequantize())
