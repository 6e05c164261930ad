"""The part `attention`: vLLM's MLA decode on `mla_decode`. Prefill stays with vLLM's prefill backend."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from moeyard import mla_append, mla_decode
from moeyard.attention.registry import PORTABLE_WIDEST
from moeyard.integrations.vllm.serving import Serving, decline_if
from moeyard.runtime.arithmetic import ceil_div

_FP8_CACHES = ("fp8", "fp8_e4m3")
_WIDEST_LATENT, _WIDEST_ROPE = PORTABLE_WIDEST
_WHOLE_TILE_PAGE = 64  # smaller pages work too, a few percent slower


def backend_for(
    serving: Serving,
    layer: Any,
    head_size: int,
    dtype: torch.dtype,
    kv_cache_dtype: str,
    *,
    has_sliding_window: bool,
    **_: Any,
) -> type["MoeyardMLABackend"]:
    config, backend = serving.config, MoeyardMLABackend
    parallel, speculation = config.parallel_config, config.speculative_config
    latent, rope = layer.kv_lora_rank, layer.qk_rope_head_dim
    decline_if(
        {
            "it has a sliding window": has_sliding_window or config.model_config.rswa_window,
            "it is not causal": layer.non_causal_multi_token_decode
            or config.attention_config.use_non_causal
            or config.model_config.is_mm_prefix_lm,
            f"we do not run it in {dtype}": dtype not in backend.supported_dtypes,
            f"we do not read a cache in {kv_cache_dtype}": kv_cache_dtype
            not in backend.supported_kv_cache_dtypes,
            f"we do not run keys of {latent} + {rope} values": latent > _WIDEST_LATENT or rope > _WIDEST_ROPE,
            "context parallelism is on": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "verification is adaptive": speculation and speculation.enable_adaptive_verification,
        }
    )
    return backend


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    qo_indptr: torch.Tensor | None = None  # only where the requests differ in their counts of queries
    max_queries: int | None = None
    is_for_full_graph: bool = False  # its capture, or the warm-up before that


class MoeyardMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Nothing is derived from the lengths: the kernels read vLLM's own tensors."""

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)
        if metadata.decode is not None:
            metadata.decode.is_for_full_graph = True
        return metadata

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        query_start_loc_cpu: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        **_: Any,
    ) -> DecodeMetadata:
        metadata = DecodeMetadata(block_table_tensor, seq_lens_device, None)
        requests = len(seq_lens_device)
        if max_query_len == 1 and num_decode_tokens == requests:
            return metadata
        counts = query_start_loc_cpu.diff().tolist()
        most = max(*counts, 1)
        # A graph's padding requests come last. They have rows, but neither queries nor context.
        is_uniform = counts == [most] * counts.count(most) + [0] * counts.count(0)
        if not (is_uniform and num_decode_tokens == most * requests):
            metadata.qo_indptr, metadata.max_queries = query_start_loc_device, most
        return metadata


class MoeyardMLAImpl(MLACommonImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False  # queries keep their 16 bits over an fp8 cache
        self.has_fp8_cache = self.kv_cache_dtype in _FP8_CACHES
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT
        self._model_config = get_current_vllm_config().model_config  # its length may yet be cut to fit

    def forward_mqa(
        self, q: Any, cache: torch.Tensor, metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        return self.attend(q, cache, metadata.decode, layer._k_scale), None

    def attend(self, q: Any, cache: torch.Tensor, step: DecodeMetadata, scale: torch.Tensor) -> torch.Tensor:
        out, _ = mla_decode(
            q,
            self.typed(cache),
            step.block_table,
            step.seq_lens,
            softmax_scale=self.scale,
            latent_dim=self.kv_lora_rank,
            batch_invariant=self._batch_invariant,
            **self.options(step, scale),
        )
        return out

    def options(self, step: DecodeMetadata, scale: torch.Tensor) -> dict[str, Any]:
        return {
            "qo_indptr": step.qo_indptr,
            "max_queries": step.max_queries,
            "kv_scale": scale if self.has_fp8_cache else None,
            # A graph cannot know the lengths that it will meet, so it takes the middle of their range.
            # Eager steps then share its kernels.
            "expected_context": ceil_div(self._model_config.max_model_len, 2),
        }

    def do_kv_cache_update(
        self,
        latent: torch.Tensor,
        rope: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
        kv_cache_dtype: str,
        scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if not cache.numel():  # a profiling run
            return
        slots = slots.flatten()
        if len(latent) > len(slots):  # the activations are padded to a graph's size
            latent, rope = latent[: len(slots)], rope[: len(slots)]
        kv_scale = scale if self.has_fp8_cache else None
        mla_append(self.typed(cache), latent, rope.squeeze(1), slots, kv_scale=kv_scale)

    def typed(self, cache: torch.Tensor) -> torch.Tensor:
        return cache.view(torch.float8_e4m3fn) if self.has_fp8_cache else cache


class MoeyardMLABackend(MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16", *_FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "MOEYARD_MLA"

    @staticmethod
    def get_builder_cls() -> type[MoeyardMLAMetadataBuilder]:
        return MoeyardMLAMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type[MoeyardMLAImpl]:
        return MoeyardMLAImpl

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return _WHOLE_TILE_PAGE

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
