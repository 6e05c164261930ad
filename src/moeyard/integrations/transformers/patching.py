"""`patch`: our kernels into a model that is already loaded."""

from typing import Any, TypeVar

import torch

from moeyard.checkpoints.experts import ExpertWeights
from moeyard.checkpoints.families import Family
from moeyard.checkpoints.rounding import Rounding, rounding_named, size_step
from moeyard.formats.numbers import Format, check_pair, format_named
from moeyard.integrations.transformers.ambient import default_modes
from moeyard.integrations.transformers.attention import KV_CACHES, PagedAttention
from moeyard.integrations.transformers.building import family_of_model
from moeyard.integrations.transformers.interface import (
    Layout,
    activations_of,
    check_unchanged,
    experts_modules,
    sizes_of,
    tensors_of,
)
from moeyard.integrations.transformers.modules import AbsorbedLinear, PackedExperts
from moeyard.integrations.transformers.saving import teach_to_save
from moeyard.integrations.transformers.sparse_patching import replace_forwards, sparse_forwards
from moeyard.runtime.checks import HALF_DTYPES, check_choice

Model = TypeVar("Model", bound=torch.nn.Module)


@default_modes()
def patch(
    model: Model,
    *,
    experts: str | None = "mxfp4",
    kv_cache: str | None = None,
    rule: str | None = None,
    activation_format: str | None = None,
    indexer: str | None = "fp8",
) -> Model:
    """Packs the routed experts in the format `experts`, and sends MLA decode steps to `mla_decode`, in place.

    "bf16" or "fp16" serves a model of that dtype as it is. `rule` is that of `quantize`, for an MX format.
    `activation_format` is that of `MoE`.
    `experts=None` leaves the experts alone. `kv_cache="fp8"` keeps an MLA model's cache in E4M3.
    Sparse attention goes to `sparse_mla`, and its indexer's keys are E4M3; `indexer=None` leaves that alone.
    A model that cannot be served raises ValueError or TypeError, and is left as it was.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    rounding = check_options(experts, rule, kv_cache, activation_format)
    if any(isinstance(module, PackedExperts) for module in model.modules()) and experts is not None:
        raise ValueError("the model's experts are packed already")
    family = family_of_model(model)
    check_cache(family, kv_cache)
    if experts is None and activation_format is not None:
        raise ValueError(
            f"activation_format is {activation_format!r}, but with experts=None nothing is packed"
        )
    if experts is None and not (family.has_mla or family.sparse_attention):
        raise ValueError("experts is None and the model has no MLA, so there is nothing to patch")
    for name, parameter in model.named_parameters():
        if parameter.is_meta or hasattr(parameter, "device_mesh"):
            raise ValueError(
                f"{name} is offloaded or split by transformers; use load() for a model this large"
            )
    if model.dtype not in HALF_DTYPES:
        raise TypeError(f"the model has dtype {model.dtype}; load it with dtype=torch.bfloat16")
    attentions, forwards = mla_modules(model, family), sparse_forwards(model, family, kv_cache, indexer)
    # Everything that can fail happens before the first change.
    packed = {} if rounding is None else _packed_experts(model, rounding, activation_format)
    for name, module in packed.items():
        model.set_submodule(name, module)
    for module in attentions:
        module.forward = PagedAttention(module, kv_cache)
    replace_forwards(forwards)
    teach_to_save(model)
    return model


def check_options(
    experts: str | None, rule: str | None, kv_cache: str | None, activation_format: str | None
) -> Rounding | None:
    rounding = rounding_named(experts, rule)
    check_choice("kv_cache", kv_cache, KV_CACHES)
    if activation_format is not None:
        format_named(activation_format, "activation_format", "activations")
    if rounding is not None:
        check_activations(activation_format, rounding.record)
    return rounding


def check_activations(activation_format: str | None, weights: Format) -> None:
    if activation_format is not None:
        check_pair(activation_format, weights, "activation_format")


def check_cache(family: Family, kv_cache: str | None) -> None:
    if kv_cache is not None and not family.caches_latents:
        raise ValueError(
            f"kv_cache is {kv_cache!r}, but only a model with MLA that we decode has a cache of ours; "
            "this one's stays with transformers"
        )


def check_sizes(name: str, module: Any, record: Format) -> None:
    _, hidden, inner = sizes_of(module)
    if hidden % (step := size_step(record)) or inner % step:
        raise ValueError(f"{name} is {hidden} x {inner}; expected multiples of {step}")


def mla_modules(model: Any, family: Family) -> list[Any]:
    if not family.has_mla:
        return []
    # A vision tower's attention has the same name.
    modules = {
        name: module
        for name, module in model.named_modules()
        if name.endswith(".self_attn") and hasattr(module, "kv_b_proj")
    }
    for name, module in modules.items():
        if (kind := type(module.kv_b_proj)) not in (torch.nn.Linear, AbsorbedLinear):
            raise ValueError(
                f"{name}.kv_b_proj is a {kind.__module__}.{kind.__name__}; expected a torch.nn.Linear. "
                "Merge an adapter first, or add it after patching"
            )
        if not isinstance(vars(module).get("forward"), PagedAttention | None):
            raise ValueError(f"another library has replaced the forward of {name}, as device_map does")
    return list(modules.values())


def _packed_experts(
    model: Any, rounding: Rounding, activation_format: str | None
) -> dict[str, PackedExperts]:
    originals, packed = experts_modules(model), {}
    for name, module in originals.items():
        check_unchanged(name, module)
        check_sizes(name, module, rounding.record)
    for name, activation in activations_of(originals).items():
        module = originals[name]
        plain = Layout.of(module).weights(tensors_of(module))
        rounded = rounding.gate_up([plain.gate_up]), rounding.matrix(plain.down)
        weights = ExpertWeights(*rounded, plain.gate_up_bias, plain.down_bias)
        packed[name] = PackedExperts(module, weights, activation, activation_format=activation_format)
        packed[name].train(module.training)
    return packed
