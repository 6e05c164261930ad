"""GPU kernels for serving DeepSeek-style models."""

from moeyard.attention.cache.api import mla_append
from moeyard.attention.cache.layouts import pack_rope_split2, unpack_rope_split2
from moeyard.attention.decode.api import mla_decode
from moeyard.attention.decode.mla_plan import MLAPlan
from moeyard.attention.indexer.api import index_append, index_scores, index_top_k, top_k
from moeyard.attention.merge.api import merge_states
from moeyard.attention.sparse.api import sparse_mla
from moeyard.ep.api import ExpertParallel
from moeyard.ep.batch import Dispatched, Handle
from moeyard.ep.config import EPConfig
from moeyard.ep.errors import PeerTimeout, RoutingError
from moeyard.ep.placement import Placement
from moeyard.formats.tensor import QuantizedTensor
from moeyard.layers.attention import MLABlock
from moeyard.layers.by_head import gemm_by_head
from moeyard.layers.decoder import DecoderLayer
from moeyard.layers.mlp import MLPBlock
from moeyard.layers.moe import MoEBlock
from moeyard.layers.norm import rms_norm
from moeyard.layers.prepare import mla_prepare
from moeyard.layers.rope import rope_table
from moeyard.matmul.api import gemm, grouped_gemm
from moeyard.matmul.weight import PackedWeight, pack_weight
from moeyard.moe.api import route, swiglu
from moeyard.moe.layer import MoE
from moeyard.quant.api import quantize
from moeyard.runtime.backends import BackendError
from moeyard.runtime.cpp.source import CompileError
from moeyard.runtime.precompile import precompile
from moeyard.runtime.workspace import workspace_bytes

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "CompileError",
    "DecoderLayer",
    "Dispatched",
    "EPConfig",
    "ExpertParallel",
    "Handle",
    "MLABlock",
    "MLAPlan",
    "MLPBlock",
    "MoE",
    "MoEBlock",
    "PackedWeight",
    "PeerTimeout",
    "Placement",
    "QuantizedTensor",
    "RoutingError",
    "gemm",
    "gemm_by_head",
    "grouped_gemm",
    "index_append",
    "index_scores",
    "index_top_k",
    "merge_states",
    "mla_append",
    "mla_decode",
    "mla_prepare",
    "pack_rope_split2",
    "pack_weight",
    "precompile",
    "quantize",
    "rms_norm",
    "rope_table",
    "route",
    "sparse_mla",
    "swiglu",
    "top_k",
    "unpack_rope_split2",
    "workspace_bytes",
]
