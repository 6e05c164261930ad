"""GPU kernels for serving DeepSeek-style models."""

from moeyard.ep.api import ExpertParallel
from moeyard.ep.config import EPConfig
from moeyard.ep.errors import PeerTimeout, RoutingError
from moeyard.formats.tensor import QuantizedTensor
from moeyard.quant.api import quantize

__version__ = "0.1.0"

__all__ = [
    "EPConfig",
    "ExpertParallel",
    "PeerTimeout",
    "QuantizedTensor",
    "RoutingError",
    "quantize",
]
