"""The part `attention` for DeepSeek-V3.2 and GLM-5: prefill and decode on `index_top_k` and `sparse_mla`.

The model's own kernel writes both caches, in layouts that ours read in place.
"""

import functools
import importlib
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, MultipleOf

from moeyard import index_top_k, sparse_mla
from moeyard.attention.indexer.arguments import MOST_COLUMNS, MOST_HEADS, MOST_K, WIDTH
from moeyard.attention.registry import PORTABLE_WIDEST
from moeyard.integrations.vllm.serving import Serving, decline_if
from moeyard.integrations.vllm.wrapping import around
from moeyard.runtime.arithmetic import next_power_of_two

_MODEL = "vllm.models.deepseek_v32.attention"
_SCALED_CACHE = "fp8_ds_mla"  # 656-byte rows


def backend_for(
    serving: Serving, layer: Any, head_size: int, dtype: torch.dtype, kv_cache_dtype: str, **_: Any
) -> type["MoeyardSparseBackend"]:
    config, backend = serving.config, MoeyardSparseBackend
    decline_if(
        {"it is sparse, and not vLLM's DeepSeek-V3.2 layer for CUDA": type(layer).__module__ != _MODEL}
    )
    parallel, model = config.parallel_config, config.model_config.hf_text_config
    widths = layer.kv_lora_rank, layer.qk_rope_head_dim
    decline_if(
        {
            f"we do not run it in {dtype}": dtype not in backend.supported_dtypes,
            f"we read a sparse cache in 16 bits or {_SCALED_CACHE}, not {kv_cache_dtype}": kv_cache_dtype
            not in backend.supported_kv_cache_dtypes,
            f"we do not run keys of {widths[0]} + {widths[1]} values": any(
                width > most for width, most in zip(widths, PORTABLE_WIDEST, strict=True)
            ),
            "its indexer or its context is larger than ours": model.index_head_dim != WIDTH
            or model.index_n_heads > MOST_HEADS
            or model.index_topk > MOST_K
            or config.model_config.max_model_len > MOST_COLUMNS,
            "context parallelism is on": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "it is sparse, and decoding is speculative": config.speculative_config,
            "its cache is partly on the host": config.attention_config.hisparse_config,
        }
    )
    _hook_indexer()
    return backend


@functools.cache
def _hook_indexer() -> None:
    @around(importlib.import_module(_MODEL), "sparse_attn_indexer")
    def choose_keys(original: Any, *args: Any, **kwargs: Any) -> Any:
        _, cache_name, cache, q, _, _, weights, *_ = args
        context, name = get_forward_context(), cache_name.removesuffix("indexer.k_cache") + "attn"
        impl = context.no_compile_layers[name].impl
        # In a profiling run vLLM sets memory aside for scores, and more than we need.
        if not isinstance(impl, MoeyardSparseImpl) or not isinstance(context.attn_metadata, dict):
            return original(*args, **kwargs)
        step, table = context.attn_metadata[name], context.attn_metadata[cache_name].block_table
        if tokens := step.num_actual_tokens:
            operands = q[:tokens], weights[:tokens], cache, table, step.seq_lens
            impl.choose_keys(*operands, starts=step.query_start_loc, most_queries=step.max_query_len)
        return impl.topk_indices_buffer


class MoeyardSparseMetadataBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(1)


class MoeyardSparseImpl(SparseMLACommonImpl):
    supports_dense_mha_prefill = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False
        self.has_fp8_cache = self.kv_cache_dtype == _SCALED_CACHE
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT
        self._model_config = get_current_vllm_config().model_config  # its length may yet be cut to fit

    def record_logical_topk_ready(self) -> None:
        """No other stream turns the positions into slots."""

    def choose_keys(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: torch.Tensor,
        table: torch.Tensor,
        seq_lens: torch.Tensor,
        *,
        starts: torch.Tensor,
        most_queries: int,
    ) -> None:
        """A graph's padding rows have no request, and get no keys."""
        index_top_k(
            q,
            weights,
            cache,
            table,
            seq_lens,
            self._model_config.hf_text_config.index_topk,
            qo_indptr=starts,
            max_queries=next_power_of_two(most_queries),
            max_context=self._model_config.max_model_len,
            out=self._positions(len(q)),
        )

    def forward_mqa(
        self, q: Any, cache: torch.Tensor, metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        return self.attend(q, cache, metadata.block_table, metadata.req_id_per_token), None

    def attend(
        self, q: Any, cache: torch.Tensor, table: torch.Tensor, request_ids: torch.Tensor
    ) -> torch.Tensor:
        out, _ = sparse_mla(
            q,
            cache,
            self._positions(len(q[0])),
            softmax_scale=self.scale,
            block_table=table,
            request_ids=request_ids[: len(q[0])],
            batch_invariant=self._batch_invariant,
        )
        return out

    def _positions(self, tokens: int) -> torch.Tensor:
        """All layers share them, so one without an indexer has those of the layer before it."""
        return self.topk_indices_buffer[:tokens, : self._model_config.hf_text_config.index_topk]


class MoeyardSparseBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16", _SCALED_CACHE]

    @staticmethod
    def get_name() -> str:
        return "MOEYARD_MLA_SPARSE"

    @staticmethod
    def get_builder_cls() -> type[MoeyardSparseMetadataBuilder]:
        return MoeyardSparseMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type[MoeyardSparseImpl]:
        return MoeyardSparseImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(64)]  # the indexer's cache has such pages

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
