"""GPU kernels for serving DeepSeek-style models."""

from moeyard.ep.api import ExpertParallel
from moeyard.ep.config import EPConfig
from moeyard.ep.errors import PeerTimeout, RoutingError
from moeyard.formats.tensor import QuantizedTensor
from moeyard.mla.api import mla_append, mla_decode
from moeyard.mla.layouts import pack_rope_split2, unpack_rope_split2
from moeyard.quant.api import quantize

__version__ = "0.1.0"

__all__ = [
    "EPConfig",
    "ExpertParallel",
    "PeerTimeout",
    "QuantizedTensor",
    "RoutingError",
    "mla_append",
    "mla_decode",
    "pack_rope_split2",
    "quantize",
    "unpack_rope_split2",
]
