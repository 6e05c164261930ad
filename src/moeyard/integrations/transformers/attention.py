"""Decode steps of transformers' MLA modules through `mla_decode`. Prefill stays with transformers."""

import warnings
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, StaticLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from moeyard.attention.cache.api import mla_append
from moeyard.attention.decode.api import mla_decode
from moeyard.integrations.as_built import is_from
from moeyard.integrations.transformers.ambient import refusing_backward, why_mixed_precision
from moeyard.integrations.transformers.changes import why_changed, why_not_as_built, why_not_plain_linear
from moeyard.integrations.transformers.latent_cache import (
    LatentLayer,
    PagedLatentLayer,
    StaticLatentLayer,
    StepIndices,
    pages_of,
)
from moeyard.integrations.transformers.modules import AbsorbedLinear
from moeyard.integrations.transformers.reading import (
    HIDES,
    argument_names,
    cache_among,
    is_in_graph,
    modeling_of,
)

KV_CACHES = (None, "fp8")
_PLAIN_ATTENTIONS = ("eager", "sdpa", "flash_attention", "flex_attention", "kernels-community/")


class PagedAttention:
    """Takes the place of an attention module's `forward`, and leaves its weights where they are."""

    def __init__(self, module: Any, kv_cache: str | None) -> None:
        self.module, self.kv_cache = module, kv_cache
        self.argument_names = argument_names(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.argument_names, args, strict=False)) | kwargs
        hidden, mask = given["hidden_states"], given.get("attention_mask")
        cache = cache_among(given)
        if cache is not None:
            is_step = hidden.shape[1] == 1
            if is_step and getattr(cache, "moeyard_is_unpadded", False):
                mask = None  # it hides only what lies past the cache's length
            reason = self._why_unserved(cache, mask, kwargs) or why_mixed_precision(self.module, hidden)
            if reason := reason or (self.why_cannot_absorb(mask) if is_step else None):
                warn_unserved(reason)
            else:
                layer = self.paged_layer(cache, hidden.dtype)
                if is_step:
                    out, others = self._decode(given, cache, layer, mask), [None]
                else:
                    out, *others = type(self.module).forward(self.module, *args, **kwargs)
                return refusing_backward(out, self.module, hidden), *others
        return type(self.module).forward(self.module, *args, **kwargs)

    def _why_unserved(self, cache: Any, mask: Any, options: dict[str, Any]) -> str | None:
        layers, index = getattr(cache, "layers", None), self.module.layer_idx
        if layers is None or getattr(cache, "offloading", False):
            return "the cache is offloaded, or not made of layers"
        kind = type(layers[index]) if index < len(layers) else cache.layer_class_to_replicate
        if kind not in (DynamicLayer, PagedLatentLayer, StaticLayer, StaticLatentLayer):
            name = getattr(kind, "__name__", kind)
            return f"the cache has a {name}, and only a plain dynamic or static one can be paged"
        if options.get("output_attentions", self.module.config.output_attentions):
            return "output_attentions needs weights that mla_decode never forms"
        if mask is not None and not (
            isinstance(mask, torch.Tensor) and (mask.dim() == 2 or mask.shape[1] == 1)
        ):
            return "the mask is not one tensor for all heads"
        if self.module.training and torch.is_grad_enabled():
            return "the model is in training, and no gradient passes through a paged cache"
        return None

    def why_cannot_absorb(self, mask: torch.Tensor | None) -> str | None:
        """Asked at each step, since adapters and hooks come and go."""
        module, linear = self.module, self.module.kv_b_proj
        is_packed = isinstance(linear, AbsorbedLinear)
        if reason := why_not_as_built(linear, "moeyard") if is_packed else why_not_plain_linear(linear):
            return f"kv_b_proj {reason}, and decoding would read only its weight"
        if not is_from(type(module).forward, "transformers") or why_changed(
            module, "transformers", ("expand_kv",)
        ):
            return "the attention module's own code has been replaced"
        if not (name := module.config._attn_implementation or "eager").startswith(_PLAIN_ATTENTIONS):
            return f"the attention implementation is {name!r}"
        if "/" not in name and not is_from(ALL_ATTENTION_FUNCTIONS.get(name), "transformers"):
            return f"another function is registered as the attention {name!r}"
        if module.training and module.attention_dropout:
            return "the model is in training, with attention dropout"
        if mask is not None and mask.dim() == 4 and mask.is_floating_point():
            if is_in_graph(mask):
                return "a graph cannot tell whether an additive mask adds a bias; use the sdpa attention"
            if not ((mask == 0) | (mask <= HIDES)).all():
                return "the mask adds a bias to some keys"
        return None

    def paged_layer(self, cache: Any, dtype: torch.dtype) -> LatentLayer:
        index = self.module.layer_idx
        while len(cache.layers) <= index:
            cache.layers.append(DynamicLayer())
        if type(plain := cache.layers[index]) in (DynamicLayer, StaticLayer):
            paged = StaticLatentLayer if isinstance(plain, StaticLayer) else PagedLatentLayer
            cache.layers[index] = paged(plain, torch.float8_e4m3fn if self.kv_cache == "fp8" else dtype)
        return cache.layers[index]

    def empty_key(self, like: torch.Tensor, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The latent and the RoPE part of one token for each request, from which a cache takes its sizes."""
        widths = self.module.kv_lora_rank, self.module.qk_rope_head_dim
        return like.new_empty(batch, 1, 1, widths[0]), like.new_empty(batch, 1, 1, widths[1])

    @torch.no_grad()
    def _decode(
        self, given: dict[str, Any], cache: Any, layer: LatentLayer, mask: torch.Tensor | None
    ) -> torch.Tensor:
        """The cache's bookkeeping, and then a block that sees only tensors."""
        module, hidden = self.module, given["hidden_states"]
        indices = layer.start_step(*self.empty_key(hidden, len(hidden)), mask)
        if isinstance(layer, StaticLatentLayer) and module.layer_idx + 1 < len(cache.layers):
            layer.hand_on(cache.layers[module.layer_idx + 1], mask, indices)
        return self._attend(given, layer.rows, indices)

    def _attend(self, given: dict[str, Any], rows: torch.Tensor, indices: StepIndices) -> torch.Tensor:
        """From the normed hidden states to the output projection. It writes the new token to `rows`."""
        module, hidden, batch = self.module, given["hidden_states"], len(given["hidden_states"])
        if module.q_lora_rank is None:
            q = module.q_proj(hidden)
        else:
            q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden)))
        q_plain, q_rope = q.view(batch, module.num_heads, 1, -1).tensor_split(
            [module.qk_nope_head_dim], dim=-1
        )
        latent, rope = (
            module.kv_a_proj_with_mqa(hidden).unsqueeze(1).tensor_split([module.kv_lora_rank], dim=-1)
        )
        q_rope, rope = self._rotated(q_rope, rope, given["position_embeddings"])
        if (factor := self._query_factor(given)) is not None:
            q_plain, q_rope = (part * factor.to(part.dtype) for part in (q_plain, q_rope))
        latent = module.kv_a_layernorm(latent)
        mla_append(pages_of(rows), latent.flatten(0, 2), rope.flatten(0, 2), indices.slots)

        to_keys, to_values = self._absorbed_weights()
        q_latent = torch.einsum("bhd,hdl->bhl", q_plain.squeeze(2), to_keys)
        attended, _ = mla_decode(
            torch.cat((q_latent, q_rope.squeeze(2).to(q_latent.dtype)), dim=-1),
            pages_of(rows, indices.page_size),
            indices.block_table,
            indices.seq_lens,
            softmax_scale=module.scaling,
            latent_dim=module.kv_lora_rank,
            expected_context=indices.expected_context,
        )
        return module.o_proj(torch.einsum("bhl,hvl->bhv", attended, to_values).reshape(batch, 1, -1))

    def _absorbed_weights(self) -> tuple[torch.Tensor, ...]:
        """Keys and values are linear in the latent, so their matrices move to the query and the output."""
        module, linear = self.module, self.module.kv_b_proj
        weight = linear.matrix.plain if isinstance(linear, AbsorbedLinear) else linear.weight
        by_head = weight.view(module.num_heads, -1, module.kv_lora_rank)
        return by_head.tensor_split([module.qk_nope_head_dim], dim=1)

    def _query_factor(self, given: dict[str, Any]) -> torch.Tensor | None:
        """Mistral's queries grow with their position."""
        factor_at = getattr(modeling_of(self.module), "get_llama_4_attn_scale", None)
        if factor_at is None:
            return None
        rope = self.module.config.rope_parameters
        settings = (rope.get(key) for key in ("llama_4_scaling_beta", "original_max_position_embeddings"))
        return factor_at(given["position_ids"], *settings)

    def _rotated(self, q: torch.Tensor, k: torch.Tensor, position_embeddings: Any) -> Any:
        modeling = modeling_of(self.module)
        if isinstance(position_embeddings, torch.Tensor):  # deepseek_v2 has complex factors
            return modeling.apply_rotary_emb(q, k, position_embeddings.to(q.device))
        if self.module.config.rope_interleave:
            return modeling.apply_rotary_pos_emb_interleave(q, k, *position_embeddings)
        return modeling.apply_rotary_pos_emb(q, k, *position_embeddings)


@torch.compiler.assume_constant_result  # so that it runs while a graph is traced, and does not break it
def warn_unserved(reason: str) -> None:
    warnings.warn(f"attention stays with transformers: {reason}", RuntimeWarning, stacklevel=1)
