"""GPU kernels for serving DeepSeek-style models."""

from moeyard.formats.tensor import QuantizedTensor
from moeyard.quant.api import quantize

__version__ = "0.1.0"

__all__ = [
    "QuantizedTensor",
    "quantize",
]
