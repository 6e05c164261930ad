"""A patched DeepSeek model's decode step on `DecoderLayer`, for the graphs of `moeyard generate`."""

from collections.abc import Iterator
from typing import Any

import torch

from moeyard.checkpoints.families import MOST_WHOLE_LAYER_REQUESTS, WHOLE_LAYER_TYPES
from moeyard.checkpoints.joining import join_rows
from moeyard.integrations.as_built import has_global_hooks
from moeyard.integrations.transformers.attention import PagedAttention
from moeyard.integrations.transformers.changes import why_changed, why_hooked, why_not_plain_linear
from moeyard.integrations.transformers.latent_cache import StaticLatentLayer, pages_of
from moeyard.integrations.transformers.modules import AbsorbedLinear, PackedExperts, PackedLinear
from moeyard.layers.attention import MLABlock
from moeyard.layers.decoder import DecoderLayer
from moeyard.layers.mlp import MLPBlock
from moeyard.layers.moe import MoEBlock
from moeyard.layers.norm import rms_norm
from moeyard.matmul.weight import PackedWeight, pack_weight
from moeyard.moe.layer import MoE
from moeyard.runtime.trees import tensors_in

_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the sequence's length
_MOST_OF_FREE_MEMORY = 0.25  # for the packed copies; prefill and the cache need the rest


class WholeLayers:
    """It has packed copies of the projections, so it lives for one `generate`, in which no weight changes."""

    def __init__(self, model: Any) -> None:
        self._model, self._theirs = model, list(model.model.layers)
        norms = [*(layer.input_layernorm for layer in self._theirs), model.model.norm]
        _common_eps(*norms, *(layer.post_attention_layernorm for layer in self._theirs))
        self._first_norm, table = norms[0], self._rope_table(1)
        self._layers = [
            DecoderLayer(_attention_block(layer.self_attn, table), _feed_forward_block(layer), norm.weight)
            for layer, norm in zip(self._theirs, norms[1:], strict=True)
        ]

    @classmethod
    def of(cls, model: Any, batch: int) -> "WholeLayers | None":
        """None if the model does anything that the blocks do not."""
        if batch > MOST_WHOLE_LAYER_REQUESTS or not _is_as_built(model) or not _copies_fit(model):
            return None
        try:
            return cls(model)
        except (TypeError, ValueError):  # such as sizes or mixed formats that a block does not take
            return None

    def prepare(self, cache: Any, batch: int, positions: int) -> None:
        """Allocates an empty static cache, and lets RoPE reach so many positions."""
        table, like = self._rope_table(positions), self._first_norm.weight
        for ours, theirs in zip(self._layers, self._theirs, strict=True):
            ours.attention.rope_table = table
            paged = theirs.self_attn.forward.paged_layer(cache, like.dtype)
            paged.lazy_initialization(*theirs.self_attn.forward.empty_key(like, batch))

    def reorder(self, cache: Any) -> None:
        """transformers' `rope_interleave` stores the even values first. Ours stay in their places."""
        if getattr(self._model.config, "rope_interleave", False):
            for layer in cache.layers:
                layer.values = layer.values.unflatten(-1, (2, -1)).mT.flatten(-2).clone()

    def logits(
        self, cache: Any, tokens: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None
    ) -> torch.Tensor:
        """Of the tokens that follow `tokens` [batch, 1]. Only the cache's first layer counts its length."""
        first: StaticLatentLayer = cache.layers[0]
        residual, norm = self._model.model.embed_tokens(tokens)[:, 0], self._first_norm
        latent, rope = self._theirs[0].self_attn.forward.empty_key(residual, len(tokens))
        step = first.start_step(latent, rope, mask)
        places = torch.empty_like(step.slots)
        places.copy_(first.cumulative_length - 1 if positions is None else positions[:, 0])
        indices = places, step.slots, step.block_table, step.seq_lens
        x = rms_norm(residual, norm.weight.data, eps=norm.variance_epsilon)
        for layer, cached in zip(self._layers, cache.layers, strict=True):
            kv = pages_of(cached.rows, step.page_size)
            x, residual = layer(x, residual, kv, *indices, expected_context=step.expected_context)
        return self._model.lm_head(x[:, None])[:, 0]

    def _rope_table(self, positions: int) -> torch.Tensor:
        like = self._model.model.norm.weight.float()
        factors = self._model.model.rotary_emb(like, torch.arange(positions, device=like.device)[None])
        if isinstance(factors, torch.Tensor):  # deepseek_v2's are complex
            return torch.cat((factors.real[0], factors.imag[0]), dim=-1)
        return torch.cat([each[0].chunk(2, dim=-1)[0] for each in factors], dim=-1)


def _is_as_built(model: Any) -> bool:
    family = type(model).__module__
    if model.config.model_type not in WHOLE_LAYER_TYPES or not family.startswith("transformers."):
        return False
    inner = model.model
    return (
        not has_global_hooks()
        and not torch.is_autocast_enabled(model.device.type)
        and len(inner.layers) == model.config.num_hidden_layers
        and getattr(inner.rotary_emb, "rope_type", None) in _FIXED_ROPES
        and all(_is_plain(module, family) for module in (model, inner, *_replaced(model)))
    )


def _replaced(model: Any) -> Iterator[Any]:
    """The modules whose work the blocks do."""
    return iter(
        torch.nn.ModuleList([*model.model.layers, model.model.norm, model.model.rotary_emb]).modules()
    )


def _is_plain(module: Any, family: str) -> bool:
    kind = type(module)
    if kind is torch.nn.ModuleList:
        return True
    if why_hooked(module):
        return False
    if isinstance(forward := vars(module).get("forward"), PagedAttention):
        return kind.__module__ == family and not forward.why_cannot_absorb(None)
    if kind is torch.nn.Linear:
        return not why_not_plain_linear(module)
    if kind.__module__.startswith("moeyard."):
        extras = "bias", "activation_format", "sharding"
        return forward is None and all(getattr(module, name, None) is None for name in extras)
    if kind.__name__ in ("SiLU", "SiLUActivation"):
        return forward is None
    is_attention = hasattr(module, "kv_b_proj")  # which `patch` has not seen
    return kind.__module__ == family and not is_attention and not why_changed(module, "transformers")


def _copies_fit(model: Any) -> bool:
    if (device := model.device).type != "cuda":
        return True
    linears = [each for each in _replaced(model) if isinstance(each, torch.nn.Linear | PackedLinear)]
    most = sum(each.nbytes for each in tensors_in([[*m.parameters(), *m.buffers()] for m in linears]))
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return most <= _MOST_OF_FREE_MEMORY * (torch.cuda.mem_get_info(device)[0] + unused)


def _packed(*linears: Any) -> PackedWeight:
    """Their rows as one weight."""
    if len(linears) == 1 and isinstance(linears[0], PackedLinear):
        return linears[0].matrix.packed
    parts = [
        each.matrix.packed.unpack() if isinstance(each, PackedLinear) else each.weight for each in linears
    ]
    return pack_weight(join_rows(parts))


def _common_eps(*norms: Any) -> float:
    if len({norm.variance_epsilon for norm in norms}) > 1:
        raise ValueError("the norms differ in eps")
    return norms[0].variance_epsilon


def _pair(mlp: Any) -> tuple[PackedWeight, PackedWeight]:
    return _packed(mlp.gate_proj, mlp.up_proj), _packed(mlp.down_proj)


def _attention_block(module: Any, rope_table: torch.Tensor) -> MLABlock:
    norm, query_norm, kv_up = module.kv_a_layernorm, module.q_a_layernorm, module.kv_b_proj
    return MLABlock(
        _packed(module.q_a_proj if query_norm else module.q_proj, module.kv_a_proj_with_mqa),
        kv_up.matrix.plain if isinstance(kv_up, AbsorbedLinear) else kv_up.weight,
        _packed(module.o_proj),
        heads=module.num_heads,
        latent_norm=norm.weight,
        rope_table=rope_table,
        softmax_scale=module.scaling,
        query_norm=query_norm and query_norm.weight,
        query_up=query_norm and _packed(module.q_b_proj),
        interleaved=getattr(module.config, "rope_interleave", True),
        eps=_common_eps(norm, query_norm or norm),
    )


def _feed_forward_block(layer: Any) -> MLPBlock | MoEBlock:
    mlp, norm = layer.mlp, layer.post_attention_layernorm
    if not hasattr(mlp, "experts"):
        return MLPBlock(norm.weight, *_pair(mlp), eps=norm.variance_epsilon)
    if not isinstance(mlp.experts, PackedExperts):
        raise TypeError("the experts are not packed")
    gate, routed = mlp.gate, mlp.experts.moe
    experts = MoE(routed.gate_up.packed, routed.down.packed, shared=_pair(mlp.shared_experts))
    router = gate.weight.to(norm.weight.dtype)
    if not torch.equal(router.to(gate.weight.dtype), gate.weight):
        raise ValueError("the router's weights need more than 16 bits")
    if experts.description()[1:] != routed.description()[1:]:
        raise ValueError("the experts have options of their own")
    return MoEBlock(norm.weight, router, experts, eps=norm.variance_epsilon, **_routing(gate))


def _routing(gate: Any) -> dict[str, Any]:
    rule = {"top_k": gate.top_k, "scale": gate.routed_scaling_factor}
    groups = {"groups": gate.num_group, "top_groups": gate.topk_group}
    if hasattr(gate, "topk_method"):  # deepseek_v2's, which transformers never normalizes
        return rule | {"normalize": False} | ({} if gate.topk_method == "greedy" else groups)
    bias = gate.e_score_correction_bias.float()
    return rule | groups | {"scoring": "sigmoid", "bias": bias, "normalize": bool(gate.norm_topk_prob)}
