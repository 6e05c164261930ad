"""Every place where the plugin steps into the building of a vLLM model."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from vllm.model_executor.layers import linear as vllm_linear
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.reload import direct, inplace

from moeyard.integrations.vllm import attention, dispatch, experts, linear, sparse
from moeyard.integrations.vllm.serving import Declined, Serving
from moeyard.integrations.vllm.wrapping import around

_loading: ContextVar[Serving | None] = ContextVar("loading", default=None)
_attention_layer: ContextVar[Any] = ContextVar("attention_layer")


@contextlib.contextmanager
def taking_layers(serving: Serving) -> Iterator[None]:
    """Each layer that is built inside is offered to its part."""
    _install()
    token = _loading.set(serving)
    try:
        yield
    finally:
        _loading.reset(token)


def _offer(part: str, name: str, take: Any, *args: Any, **kwargs: Any) -> Any:
    """What `take` makes for the layer, or None if that stays with vLLM."""
    if (serving := _loading.get()) is None:
        return None
    try:
        serving.require(part)
        return take(serving, *args, **kwargs)
    except Declined as reason:
        serving.reasons[part, name] = str(reason)
        return None


@functools.cache
def _install() -> None:
    _hook_weights()
    _hook_attention()
    _hook_dispatch()


def _hook_weights() -> None:
    @around(vllm_linear, "resolve_quant_method")
    def linear_method(original: Any, config: Any, layer: Any, prefix: str) -> Any:
        return _offer("linear", prefix, linear.method_for, config, layer) or original(config, layer, prefix)

    @around(routed_experts.RoutedExperts, "_get_quant_method")
    def experts_method(original: Any, layer: Any, prefix: str, config: Any, moe: Any) -> Any:
        ours = _offer("experts", prefix, experts.method_for, config, layer)
        return ours or original(layer, prefix, config, moe)

    @around(direct, "direct_reload_refusal")
    def why_not_direct(original: Any, config: Any) -> str | None:
        """A direct reload writes a checkpoint's bytes over the packed ones. vLLM's other way suits us."""
        parts = serving.parts if (serving := _loading.get()) else ()
        packs = config.quant_config and {"experts", "linear"} & set(parts)
        packs = packs or ("experts" in parts and config.model_config.is_moe)
        return "moeyard's packed weights" if packs else original(config)

    @around(inplace, "reload_weights_from_iterator")
    def reload(original: Any, config: Any, model: Any, weights: Any, is_checkpoint_format: bool) -> None:
        ours = experts.MoeyardMoEMethod, linear.MoeyardLinearMethod
        methods = (getattr(layer, "quant_method", None) for layer in model.modules())
        if not is_checkpoint_format and any(isinstance(method, ours) for method in methods):
            raise ValueError(
                "moeyard packs weights in its own way, so it cannot reload them in kernel format; "
                "use is_checkpoint_format=True, or leave experts and linear out of MOEYARD_VLLM"
            )
        original(config, model, weights, is_checkpoint_format)


def _hook_attention() -> None:
    @around(mla_attention.MLAAttention, "__init__")
    def build_attention(original: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        token = _attention_layer.set(layer)  # vLLM does not say which layer asks for a backend
        try:
            original(layer, *args, **kwargs)
        finally:
            _attention_layer.reset(token)

    @around(mla_attention, "get_attn_backend")
    def attention_backend(original: Any, *args: Any, **kwargs: Any) -> Any:
        layer = _attention_layer.get()
        take = sparse.backend_for if kwargs["use_sparse"] else attention.backend_for
        ours = _offer("attention", layer.layer_name, take, layer, *args, **kwargs)
        return ours or original(*args, **kwargs)


def _hook_dispatch() -> None:
    routed_experts.RoutedExperts.moeyard_ep = None

    @around(routed_experts.RoutedExperts, "__init__")
    def build_experts(
        original: Any, layer: Any, name: str, dtype: Any, config: Any, *args: Any, **kwargs: Any
    ) -> None:
        ep = _offer("dispatch", name, dispatch.exchange_for, layer, config)
        if ep is None:
            original(layer, name, dtype, config, *args, **kwargs)
            return
        _hook_exchange()
        own_config = dispatch.without_exchange(config, ep)
        original(layer, name, dtype, own_config, *args, **kwargs)
        layer.moeyard_ep = ep
        # The layer may have padded its sizes, which its runner reads from the first config.
        config.hidden_dim = own_config.hidden_dim
        config.intermediate_size_per_partition = own_config.intermediate_size_per_partition


@functools.cache
def _hook_exchange() -> None:
    """These run in every step, so only a model that dispatches gets them."""

    @around(routed_experts.RoutedExperts, "forward_modular")
    def run_experts(
        original: Any, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, *shared: Any, **named: Any
    ) -> Any:
        if layer.moeyard_ep is None:
            return original(layer, x, topk_weights, topk_ids, *shared, **named)
        return dispatch.run_across_ranks(layer, x, topk_ids, topk_weights)

    @around(MoERunner, "do_naive_dispatch_combine")
    def gathers_tokens(original: Any, runner: Any) -> bool:
        return runner.routed_experts.moeyard_ep is None and original(runner)

    @around(MoERunner, "_fused_output_is_reduced")
    def output_is_whole(original: Any, runner: Any) -> bool:
        return runner.routed_experts.moeyard_ep is not None or original(runner)
