"""`patch`: our kernels into a model that is already loaded."""

from typing import Any, TypeVar

import torch
from transformers.activations import SiLUActivation

from moeyard.checkpoints.experts import ExpertWeights
from moeyard.checkpoints.families import Family, family_named
from moeyard.checkpoints.joining import deinterleaved
from moeyard.checkpoints.rounding import MX_FORMATS as WEIGHT_FORMATS
from moeyard.checkpoints.rounding import Rounding
from moeyard.formats.numbers import MX_BLOCK
from moeyard.integrations.transformers.attention import KV_CACHES, PagedAttention
from moeyard.integrations.transformers.changes import is_from, why_changed, why_hooked
from moeyard.integrations.transformers.modules import PackedExperts, experts_modules
from moeyard.integrations.transformers.saving import teach_to_save
from moeyard.moe.spec import activation_named
from moeyard.runtime.checks import HALF_DTYPES, check_choice

Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model, *, experts: str | None = "mxfp4", kv_cache: str | None = None) -> Model:
    """Rounds the routed experts to an MX format, and sends MLA decode steps to `mla_decode`, in place.

    `experts=None` leaves the experts alone. `kv_cache="fp8"` keeps an MLA model's cache in E4M3.
    A model that cannot be served raises ValueError or TypeError, and is left as it was.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    family = family_named(getattr(model.config, "model_type", None), "the model")
    check_options(family, experts, kv_cache)
    if experts is None and not family.has_mla:
        raise ValueError("experts is None and the model has no MLA, so there is nothing to patch")
    for name, parameter in model.named_parameters():
        if parameter.is_meta or hasattr(parameter, "device_mesh"):
            raise ValueError(
                f"{name} is offloaded or split by transformers; use load() for a model this large"
            )
    if model.dtype not in HALF_DTYPES:
        raise TypeError(f"the model has dtype {model.dtype}; load it with dtype=torch.bfloat16")
    attentions = mla_modules(model, family)
    originals = {} if experts is None else experts_modules(model)
    for name, module in originals.items():
        check_can_pack(name, module, model.config, family)
    # Everything that can fail happens before the first change.
    packed = {
        name: PackedExperts(module, _quantized(module, family, experts), family).train(module.training)
        for name, module in originals.items()
        if experts is not None
    }
    for name, module in packed.items():
        model.set_submodule(name, module)
    for module in attentions:
        module.forward = PagedAttention(module, kv_cache)
    teach_to_save(model)
    return model


def check_options(family: Family, experts: str | None, kv_cache: str | None) -> None:
    check_choice("experts", experts, (None, *WEIGHT_FORMATS))
    check_choice("kv_cache", kv_cache, KV_CACHES)
    if kv_cache is not None and not family.has_mla:
        raise ValueError(f"kv_cache is {kv_cache!r}, but only a model with MLA has a latent cache")


def check_can_pack(name: str, module: Any, config: Any, family: Family) -> None:
    """Raises unless `MoE` computes what transformers' experts module does."""
    if isinstance(module, PackedExperts):
        raise ValueError("the model's experts are packed already")
    if reason := _why_experts_changed(module):
        raise ValueError(f"{name} {reason}, which packing would lose; merge or remove that first")
    down = getattr(module, "down_proj", None)
    if not isinstance(down, torch.Tensor) or down.dtype not in HALF_DTYPES:
        raise ValueError(f"{name} has no 16-bit weights; load() reads quantized checkpoints")
    if down.shape[1] % MX_BLOCK or down.shape[2] % MX_BLOCK:
        raise ValueError(f"{name} is {down.shape[1]} x {down.shape[2]}; expected multiples of {MX_BLOCK}")
    if family.activation == "swiglu":
        if config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"the model has hidden_act {config.hidden_act!r}; expected 'silu'")
        act_fn = module.act_fn
        is_silu = act_fn is torch.nn.functional.silu or (
            type(act_fn) in (torch.nn.SiLU, SiLUActivation)
            and "forward" not in vars(act_fn)
            and not why_hooked(act_fn)
        )
        if not is_silu:
            raise ValueError(
                f"{name}.act_fn has been changed to {act_fn!r}, or hooked; expected a plain SiLU"
            )
    alpha = activation_named(family.activation).alpha
    if getattr(module, "alpha", alpha) != alpha:
        raise ValueError(f"{name} has a SwiGLU alpha of {module.alpha}; expected {alpha}")


def _why_experts_changed(module: Any) -> str | None:
    # device_map wraps `forward` only to move its inputs to where the weights are.
    is_placed = type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    if is_placed and is_from(type(module).forward, "transformers"):
        return why_changed(module, "transformers", ("_apply_gate",)) or why_hooked(module)
    return why_changed(module, "transformers", ("forward", "_apply_gate")) or why_hooked(module)


def mla_modules(model: Any, family: Family) -> list[Any]:
    if not family.has_mla:
        return []
    modules = {name: module for name, module in model.named_modules() if name.endswith(".self_attn")}
    for name, module in modules.items():
        if (kind := type(module.kv_b_proj)) is not torch.nn.Linear:
            raise ValueError(
                f"{name}.kv_b_proj is a {kind.__module__}.{kind.__name__}; expected a torch.nn.Linear. "
                "Merge an adapter first, or add it after patching"
            )
        if not isinstance(vars(module).get("forward"), PagedAttention | None):
            raise ValueError(f"another library has replaced the forward of {name}, as device_map does")
    return list(modules.values())


def _quantized(module: Any, family: Family, format: str) -> ExpertWeights:
    gate_up, down = module.gate_up_proj.detach(), module.down_proj.detach()
    gate_up_bias = getattr(module, "gate_up_proj_bias", None)
    if family.transposed:
        gate_up, down = gate_up.mT, down.mT
    if family.interleaved:
        gate_up = deinterleaved(gate_up, axis=1)
        gate_up_bias = None if gate_up_bias is None else deinterleaved(gate_up_bias, axis=1)
    biases = gate_up_bias, getattr(module, "down_proj_bias", None)
    return ExpertWeights(Rounding(format).gate_up([gate_up]), Rounding(format).matrix(down), *biases)
