"""Makes our blocks from one of vLLM's loaded DeepSeek layers. Both then read the same weights."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers import linear as vllm_linear
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.mla_attention import split_kv_b_proj
from vllm.model_executor.layers.fused_moe import GateLinear, RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding, RotaryEmbedding
from vllm.model_executor.models import deepseek_v2, glm4_moe_lite

from moeyard import MLABlock, MLPBlock, MoE, MoEBlock, PackedWeight
from moeyard.formats.numbers import HALF_FORMATS, MX_BLOCK
from moeyard.integrations.vllm import changes, linear
from moeyard.integrations.vllm.attention import MoeyardMLAImpl
from moeyard.integrations.vllm.experts import MoeyardMoEMethod
from moeyard.integrations.vllm.matrix import can_join
from moeyard.integrations.vllm.serving import Declined, decline_if
from moeyard.integrations.vllm.stacking import StackedExperts
from moeyard.integrations.vllm.storage import MOST_16_BIT_ROWS, Scheme
from moeyard.layers.attention import Attention, absorbed
from moeyard.matmul.weight import Weight

# A block does these modules' work without calling them, so a subclass will not do.
_DENSE = (deepseek_v2.DeepseekV2MLP, glm4_moe_lite.Glm4MoeLiteMLP)
_KNOWN = (
    *_DENSE,
    deepseek_v2.DeepseekV2DecoderLayer,
    deepseek_v2.DeepseekV2MLAAttention,
    deepseek_v2.DeepseekV2MoE,
    deepseek_v2.DeepSeekV2FusedQkvAProjLinear,
    glm4_moe_lite.Glm4MoeLiteDecoderLayer,
    glm4_moe_lite.Glm4MoeLiteMLAAttention,
    glm4_moe_lite.Glm4MoeLite,
    glm4_moe_lite.Glm4MoeMLP,
    vllm_linear.ColumnParallelLinear,
    vllm_linear.MergedColumnParallelLinear,
    vllm_linear.ReplicatedLinear,
    vllm_linear.RowParallelLinear,
    DeepseekScalingRotaryEmbedding,
    GateLinear,
    MLAAttention,
    MoERunner,
    MultiHeadLatentAttentionWrapper,
    RMSNorm,
    RotaryEmbedding,
    RoutedExperts,
)
_PLAIN_ROUTERS = ("CPURouter", "FusedTopKBiasRouter", "FusedTopKRouter", "GroupedTopKRouter")


class Blocks:
    """Those of one layer. Each is a pair: for few rows, and for many, which may take other activations."""

    def __init__(self, layer: Any, may_stack: bool) -> None:
        """Call `check` first. From here on the layer's 16-bit projections are packed, for prefill too."""
        wrapper, mlp = layer.self_attn.mla_attn, layer.mlp
        for each in (*_projections(wrapper), *_dense_pair(mlp)):
            if type(each.quant_method) is vllm_linear.UnquantizedLinearMethod:
                linear.take_loaded(each)
        self.cached, self._downs = wrapper.mla_attn, _down_projections(wrapper)
        self._gate: Any = None if isinstance(mlp, _DENSE) else mlp.gate
        self.attention = _for_few_and_many(_attention_block(wrapper), _projections(wrapper))
        norm = layer.post_attention_layernorm
        self.feed_forward: tuple[Any, Any]
        self._stacked: StackedExperts | None = None
        self.copied = [wrapper.kv_b_proj]  # the blocks share every other module's weights
        if self._gate is None:
            dense = MLPBlock(norm.weight, *map(_packed, _dense_pair(mlp)), eps=norm.variance_epsilon)
            self.feed_forward = _for_few_and_many(dense, _dense_pair(mlp))
        else:
            routed, shared = mlp.experts.routed_experts, [*map(_packed, _dense_pair(mlp))]
            self._stacked = StackedExperts.of(routed, shared) if may_stack else None
            apart = _moe_block(norm, mlp, None)
            self.feed_forward = _moe_block(norm, mlp, self._stacked) if self._stacked else apart, apart
            self.copied += [self._gate, *(_dense_pair(mlp) if self._stacked else ())]

    def refresh(self) -> None:
        """Follows a change of weights, in place."""
        block = self.attention[0].description()
        for each in self._downs:
            block.down.assume_range(block.down.range_with(_packed(each).scale_range))
        _refresh_absorbed(block, self.cached)
        if self._stacked:
            self._stacked.refresh()
        for each in set(self.feed_forward) if self._gate is not None else ():
            routed = each.description()
            router = self._gate.weight.to(routed.router.dtype)
            if not _is_exact(self._gate.weight, router.dtype):
                raise ValueError(
                    f"{self._gate.prefix} now has weights that {router.dtype} cannot hold; "
                    "leave layers out of MOEYARD_VLLM"
                )
            routed.packed_router.update(router)


@torch.inference_mode()
def _refresh_absorbed(block: Attention, cached: Any) -> None:
    """Ours and vLLM's. Where both have 16 bits they are one copy."""
    dtype, heads, nope = block.latent_norm.dtype, cached.num_heads, cached.qk_nope_head_dim
    if block.key_scales is None:
        cached.W_UK_T.data, cached.W_UV.data = block.key_up.mT, block.value_up.mT
    else:
        for name, new in absorbed(_kv_up(cached), heads, nope, dtype).items():
            getattr(block, name).copy_(new)
    keys, values = split_kv_b_proj(
        cached.kv_b_proj, dtype, cached.kv_lora_rank, heads, nope, cached.v_head_dim
    )
    cached.W_UK_T.copy_(keys.permute(1, 2, 0))
    cached.W_UV.copy_(values.transpose(0, 1))


def _kv_up(cached: Any) -> Weight:
    """As it is stored if that is our block fp8, and otherwise as vLLM has dequantized it."""
    method = cached.kv_b_proj.quant_method
    if (
        type(method) is linear.MoeyardLinearMethod
        and method.scheme.format == "fp8_block"
        and not any(method.padding)
    ):
        return _packed(cached.kv_b_proj).unpack()
    return torch.cat((cached.W_UK_T, cached.W_UV.mT), dim=1).flatten(0, 1)


def check(layer: Any) -> None:
    """Declines a layer that does anything which the blocks do not. It changes nothing."""
    _check_known(layer)
    decline_if({"attention is not MLA": not hasattr(layer.self_attn, "mla_attn")})
    wrapper, mlp = layer.self_attn.mla_attn, layer.mlp
    decline_if({"attention is sparse": wrapper.is_sparse})
    _check_known(layer.self_attn, mlp, wrapper, wrapper.mla_attn, wrapper.rotary_emb, wrapper.kv_b_proj)
    norms = layer.input_layernorm, layer.post_attention_layernorm
    check_norms(*norms, *filter(None, (wrapper.q_a_layernorm, wrapper.kv_a_layernorm)))
    decline_if(
        {
            "vLLM keeps attention": type(wrapper.mla_attn.impl) is not MoeyardMLAImpl,
            "layers share a cache": wrapper.mla_attn.kv_sharing_target_layer_name,
            "attention has a gate": wrapper.g_proj is not None,
            "RoPE turns only a part of its values": wrapper.rotary_emb.rotary_dim != wrapper.qk_rope_head_dim,
            "vLLM has quantized the absorbed products": not hasattr(wrapper.mla_attn, "W_UK_T"),
            "a projection has a bias": wrapper.kv_b_proj.bias is not None,
        }
    )
    changes.check_countable(wrapper.kv_b_proj)
    if not isinstance(mlp, _DENSE):
        _check_experts(mlp, layer.input_layernorm.weight.dtype)
        changes.check_countable(mlp.gate)
    for each in (*_projections(wrapper), *_dense_pair(mlp)):
        _check_linear(each)
    first, *others = _down_projections(wrapper)
    for other in others:
        formats = (_scheme(each).record for each in (first, other))
        decline_if(
            {
                "we cannot join q_proj and kv_a_proj_with_mqa": not can_join(
                    first.output_size_per_partition, *formats
                )
            }
        )


def check_norms(*norms: Any) -> None:
    _check_known(*norms)
    decline_if(
        {
            "the norms differ in eps": len({norm.variance_epsilon for norm in norms}) > 1,
            "a norm reads only a part of its row": any(norm.variance_size_override for norm in norms),
        }
    )


def _check_known(*modules: Any) -> None:
    for module in modules:
        decline_if({f"we do not know what {type(module).__name__} does": type(module) not in _KNOWN})


def _check_linear(layer: Any) -> None:
    _check_known(layer)
    method = layer.quant_method
    if type(method) is linear.MoeyardLinearMethod:
        is_padded = any(method.padding)
    elif type(method) is vllm_linear.UnquantizedLinearMethod and layer.weight.dim() == 2:
        is_padded = layer.weight.shape[1] % MX_BLOCK > 0
    else:
        raise Declined("vLLM keeps a projection in a form of its own")
    decline_if(
        {
            "a projection has a bias": layer.bias is not None,
            "a projection's columns end inside a block": is_padded,
        }
    )


def _check_experts(mlp: Any, dtype: torch.dtype) -> None:
    runner, gate = mlp.experts, mlp.gate
    decline_if({"vLLM keeps the experts": type(runner.routed_experts.quant_method) is not MoeyardMoEMethod})
    _check_known(runner, runner.routed_experts, gate, *filter(None, [mlp.shared_experts]))
    routed, router = runner.routed_experts, type(runner.router).__name__
    groups = routed.num_expert_group
    is_grouped, has_bias = routed.topk_group != groups, gate.e_score_correction_bias is not None
    decline_if(
        {
            f"we do not know what {router} does": router not in _PLAIN_ROUTERS
            or routed.custom_routing_function,
            "the router is quantized": not gate.is_unquantized or gate.weight.dim() != 2,
            "a projection has a bias": gate.bias is not None or routed.moe_config.has_bias,
            # vLLM counts a group's best two if there is a bias, and `route` does unless it takes a softmax.
            "vLLM scores the experts' groups in another way": is_grouped
            and (has_bias == (routed.scoring_func == "softmax") or groups >= routed.global_num_experts),
        }
    )
    decline_if({f"the router's weights need more than {dtype}": not _is_exact(gate.weight, dtype)})


def _is_exact(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    """vLLM widens GLM's router to float32. Its logits are ours too, if the checkpoint had 16 bits."""
    return weight.dtype == dtype or torch.equal(weight.to(dtype).to(weight.dtype), weight)


def _down_projections(wrapper: Any) -> list[Any]:
    return list(filter(None, (wrapper.fused_qkv_a_proj, wrapper.q_proj, wrapper.kv_a_proj_with_mqa)))


def _projections(wrapper: Any) -> list[Any]:
    return [*_down_projections(wrapper), *filter(None, (wrapper.q_b_proj, wrapper.o_proj))]


def _dense_pair(mlp: Any) -> list[Any]:
    """A dense layer's two projections, or the shared experts'."""
    dense = mlp if isinstance(mlp, _DENSE) else mlp.shared_experts
    return [] if dense is None else [dense.gate_up_proj, dense.down_proj]


def _packed(layer: Any) -> PackedWeight:
    return layer.quant_method.matrix.packed


def _scheme(layer: Any) -> Scheme:
    return getattr(layer.quant_method, "scheme", None) or Scheme(HALF_FORMATS[layer.params_dtype], None)


def _common_format(layers: Iterable[Any], rows: int) -> str | None:
    """A block has one format for all its activations, so where its weights disagree it keeps 16 bits."""
    first, *others = {_scheme(layer).activation_format(rows) for layer in layers}
    return None if others else first


def _for_few_and_many(block: Any, layers: list[Any]) -> tuple[Any, Any]:
    few, many = block, copy.copy(block)  # with the same tensors
    few.activation_format = _common_format(layers, 1)
    many.activation_format = _common_format(layers, MOST_16_BIT_ROWS + 1)
    return few, many


def _attention_block(wrapper: Any) -> MLABlock:
    cached, rope, has_query_latent = wrapper.mla_attn, wrapper.rotary_emb, wrapper.q_b_proj is not None
    return MLABlock(
        linear.joined(_down_projections(wrapper)),
        _kv_up(cached),
        _packed(wrapper.o_proj),
        heads=cached.num_heads,
        latent_norm=wrapper.kv_a_layernorm.weight,
        rope_table=rope.cos_sin_cache,
        softmax_scale=cached.impl.scale,
        query_norm=wrapper.q_a_layernorm.weight if has_query_latent else None,
        query_up=_packed(wrapper.q_b_proj) if has_query_latent else None,
        interleaved=not rope.is_neox_style,
        eps=wrapper.kv_a_layernorm.variance_epsilon,
    )


def _moe_block(norm: Any, mlp: Any, stacked: StackedExperts | None) -> MoEBlock:
    """A decode step gives an expert few rows, so the block keeps the activations that suit those."""
    routed, shared = mlp.experts.routed_experts, _dense_pair(mlp)
    theirs = routed.quant_method.experts_for(1)
    gate_up, down = stacked.weights if stacked else (theirs.gate_up.packed, theirs.down.packed)
    experts = MoE(
        gate_up,
        down,
        shared=(_packed(shared[0]), _packed(shared[1])) if shared and not stacked else None,
        activation_format=_common_format([routed, *shared], 1),
    )
    decline_if(
        {"the experts' activation is not the shared experts'": experts.activation != theirs.activation}
    )
    return MoEBlock(
        norm.weight,
        mlp.gate.weight.to(norm.weight.dtype),
        experts,
        eps=norm.variance_epsilon,
        stacked_shared=stacked.count if stacked else 0,
        top_k=routed.top_k,
        scoring=routed.scoring_func,
        bias=mlp.gate.e_score_correction_bias,
        groups=routed.num_expert_group,
        top_groups=routed.topk_group,
        normalize=routed.renormalize,
        scale=routed.routed_scaling_factor * mlp.experts.routed_scaling_factor,  # one of them is 1
    )
