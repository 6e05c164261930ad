"""The start-up line: which layers we serve, and why the others stay with vLLM."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

import moeyard
from moeyard.integrations.vllm.attention import MoeyardMLAImpl
from moeyard.integrations.vllm.experts import MoeyardMoEMethod
from moeyard.integrations.vllm.head import MoeyardHeadMethod
from moeyard.integrations.vllm.linear import MoeyardLinearMethod
from moeyard.integrations.vllm.schemes import NOT_QUANTIZED
from moeyard.integrations.vllm.serving import Serving
from moeyard.integrations.vllm.sparse import MoeyardSparseImpl
from moeyard.integrations.vllm.switch import PARTS

_logger = init_logger("vllm.moeyard")


def log_start_up(serving: Serving, layers: list[Any]) -> None:
    served: Counter[tuple[str, str]] = Counter()
    left: Counter[tuple[str, str]] = Counter()
    for layer in layers:
        for part, name, how, default_reason in (*_roles(layer), *_decoder_role(serving, layer)):
            if how:
                served[part, how] += 1
            else:
                off = None if part in serving.parts else "not in MOEYARD_VLLM"
                left[part, off or serving.reasons.get((part, name), default_reason)] += 1
    line = f"moeyard {moeyard.__version__} serves {_listed(served) or 'no layer'}."
    if overridden := _overridden_options(serving.config, {part for part, _ in served}):
        line += f" That overrides {' and '.join(overridden)}."
    if left:
        line += f" vLLM keeps {_listed(left)}."
    if get_tensor_model_parallel_rank() == 0:
        (_logger.info if served else _logger.warning)("%s", line)


def log_idle_layers(serving: Serving) -> None:
    for decoder in serving.decoders:
        if reason := decoder.why_idle():
            _logger.warning("%s", f"moeyard's part layers will take no step after all ({reason}).")


def _roles(layer: Any) -> Iterator[tuple[str, str, str | None, str]]:
    """Each part that could serve the layer, its name, how we serve it, and the reason if none was noted."""
    method = getattr(layer, "quant_method", None)
    scheme = str(method.scheme) if isinstance(method, MoeyardMoEMethod | MoeyardLinearMethod) else None
    if isinstance(layer, RoutedExperts):
        yield "experts", layer.layer_name, scheme, "the model picks its own method"
        ep = layer.moeyard_ep
        if ep and layer.quant_method.is_monolithic:
            raise RuntimeError(
                f"{layer.quant_method.method_name} routes inside its own kernel, so moeyard cannot dispatch "
                "for it; leave dispatch out of MOEYARD_VLLM"
            )
        how = ep and f"{ep.backend} backend, {ep.world} ranks, rounds of {ep.config.max_tokens} tokens"
        yield "dispatch", layer.layer_name, how, ""
    elif isinstance(layer, LinearBase):
        is_plain = isinstance(method, UnquantizedLinearMethod)
        yield "linear", layer.prefix, scheme, NOT_QUANTIZED if is_plain else "the model picks its own method"
    elif isinstance(method, MoeyardHeadMethod):
        yield "linear", "", "the head", ""
    elif isinstance(layer, MLAAttention):
        how = None
        if isinstance(layer.impl, MoeyardMLAImpl | MoeyardSparseImpl):
            what = "sparse MLA" if layer.use_sparse else "MLA decode"
            how = f"{what}, {'fp8' if layer.impl.has_fp8_cache else '16-bit'} cache"
        yield "attention", layer.layer_name, how, "the model picks its own backend"
    elif isinstance(layer, Attention):
        yield "attention", layer.layer_name, None, "it is not MLA"
    elif isinstance(layer, AttentionLayerBase) and "Attention" in type(layer).__name__:  # not a bare cache
        yield "attention", "", None, "the model has its own attention layer"


def _decoder_role(serving: Serving, layer: Any) -> Iterator[tuple[str, str, str | None, str]]:
    """Each attention layer stands for its decoder layer."""
    if "layers" in serving.parts and any(part == "attention" for part, *_ in _roles(layer)):
        owners = (each for each in serving.decoders if any(own.cached is layer for own in each.blocks))
        how, name = next(map(str, owners), None), getattr(layer, "layer_name", "")
        yield "layers", name, how, "it is a draft's, or not of DeepSeek-V2's or V3's architecture"


def _listed(counts: Counter[tuple[str, str]]) -> str:
    in_order = sorted(counts.items(), key=lambda entry: PARTS.index(entry[0][0]))
    return "; ".join(f"{part} in {n} layer{'s' * (n > 1)} ({text})" for (part, text), n in in_order)


def _overridden_options(config: Any, parts: set[str]) -> list[str]:
    attention = config.attention_config.backend_per_kind.get("mla_attention", config.attention_config.backend)
    all2all = config.parallel_config.all2all_backend
    named = {
        "experts": ("--moe-backend", config.kernel_config.moe_backend),
        "attention": ("--attention-backend", attention and attention.name),
        "linear": ("--linear-backend", config.kernel_config.linear_backend),
        "dispatch": ("--all2all-backend", all2all),
    }
    defaults = (None, "auto", "allgather_reducescatter")
    return [
        f"{flag} {value}" for part, (flag, value) in named.items() if part in parts and value not in defaults
    ]
