"""Builds a checkpoint's model on the meta device, from its config alone."""

import dataclasses
import warnings
from typing import Any

import torch
import transformers

from moeyard.checkpoints.config import CONFIG, QUANTIZATION_KEYS, WEIGHTS_KEY, Description
from moeyard.checkpoints.families import FAMILIES, TOP_K_KEYS, UNLISTED, Family, unserved
from moeyard.checkpoints.json_files import CheckpointError, read_json
from moeyard.integrations.transformers.interface import (
    Layout,
    check_interface,
    experts_modules,
    has_interface,
)
from moeyard.integrations.transformers.modules import PackedExperts
from moeyard.integrations.transformers.renaming import expert_stems_of

GENERATION_CONFIG = "generation_config.json"

_BUILT_AS = {"kimi_k2": "deepseek_v3"}  # transformers has no class of its own for these


def empty_model(described: Description, dtype: torch.dtype, *, multimodal: bool = False) -> Any:
    """The language model. With `multimodal`, or if that has no class of its own, the model around it."""
    is_wrapped = described.language is not described.config
    if multimodal and not is_wrapped:
        raise CheckpointError(described.folder / CONFIG, "it has no text_config, so it is not multimodal")
    config = config_of(described)
    if config.model_type == "deepseek_v4" and dtype != torch.bfloat16:
        raise ValueError(f"dtype is {dtype}, but transformers runs deepseek_v4 only in torch.bfloat16")
    builders = (
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
        (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.AutoModelForImageTextToText),
    )
    builder = next((auto for known, auto in builders if type(config) in known), None)
    if is_wrapped and (multimodal or builder is None):
        config, builder = _config_from(described, described.config), None
    try:
        with torch.device("meta"):
            model = (builder or builders[is_wrapped][1]).from_config(
                config, dtype=dtype, trust_remote_code=False
            )
    except Exception as error:  # a bad value may fail anywhere in transformers
        raise _refusal(described, CONFIG, error) from error
    model.config.name_or_path = model.name_or_path = str(described.folder)
    family_of_model(model, str(described.folder / CONFIG))
    for name, module in experts_modules(model).items():
        check_interface(name, module)
    return model


def family_of_model(model: Any, owner: str = "the model") -> Family:
    model_type = getattr(text_config_of(model), "model_type", None)
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    layouts = (
        module.layout if isinstance(module, PackedExperts) else Layout.of(module)
        for module in model.modules()
        if isinstance(module, PackedExperts) or has_interface(module)
    )
    if (layout := next(layouts, None)) is None:
        raise unserved(model_type, owner)
    stems = expert_stems_of(model)
    return dataclasses.replace(
        UNLISTED,
        interleaved=layout.interleaved,
        transposed=layout.transposed,
        always_stacked=stems is None,
        expert_stems=stems or UNLISTED.expert_stems,
    )


def text_config_of(model: Any) -> Any:
    return getattr(model.config, "text_config", None) or model.config


def top_k_of(model: Any) -> int:
    config = text_config_of(model)
    for key in TOP_K_KEYS:
        if isinstance(top_k := getattr(config, key, None), int):
            return top_k
    raise ValueError(f"the model's config has no {' or '.join(TOP_K_KEYS)}")


def config_of(described: Description) -> Any:
    """That of the language model."""
    return _config_from(described, described.language)


def generation_config_of(described: Description) -> Any:
    """As from_pretrained has it: without a file that can be read, the model's config has the settings."""
    name, settings = GENERATION_CONFIG, None
    if (described.folder / name).is_file():
        try:
            settings = read_json(described.folder / name)
        except CheckpointError as error:
            warnings.warn(f"{error}, so it is not used", stacklevel=4)
    try:
        if settings is None:
            name = CONFIG
            return transformers.GenerationConfig.from_model_config(dict(described.language))
        return transformers.GenerationConfig.from_dict(settings)
    except Exception as error:
        raise _refusal(described, name, error) from error


def compute_buffers(module: Any, device: torch.device, owner: Any = None) -> None:
    """Fills the buffers that follow from the config and are in no checkpoint, such as RoPE's frequencies.

    It must come before any weight is loaded, since it initializes the whole of each module that has one.
    """
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    for child in module.children():
        compute_buffers(child, device, owner)
    names = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
    for name in names:
        module._buffers[name] = torch.empty_like(module._buffers[name], device=device)
    if names:
        owner._init_weights(module)


def narrow_fp32_norms(model: Any, dtype: torch.dtype) -> None:
    """In transformers 5.17 DeepSeek-V4's norms, which it keeps in fp32, give fp32 to 16-bit linear layers."""
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm" and module(module.weight.to(dtype)).dtype != dtype:
            module.to(dtype)


def _config_from(described: Description, settings: dict[str, Any]) -> Any:
    decoded = transformers.PreTrainedConfig._decode_special_floats  # JSON has no infinity

    def plain(part: dict[str, Any]) -> dict[str, Any]:
        ours = (*QUANTIZATION_KEYS, WEIGHTS_KEY, "auto_map")
        kept = {key: value for key, value in decoded(part).items() if key not in ours}
        return kept | {"model_type": _BUILT_AS.get(part["model_type"], part["model_type"])}

    try:
        inner = {"text_config": plain(described.language)} if settings is not described.language else {}
        if (model_type := plain(settings)["model_type"]) in transformers.CONFIG_MAPPING:
            return transformers.AutoConfig.for_model(**plain(settings) | inner)
    except Exception as error:
        raise _refusal(described, CONFIG, error) from error
    cause = f"it has model_type {model_type!r}, which transformers {transformers.__version__} does not have"
    raise CheckpointError(described.folder / CONFIG, cause)


def _refusal(described: Description, file: str, error: Exception) -> CheckpointError:
    cause = " ".join(str(error).split())
    if isinstance(error, KeyError):  # which gives only the name that it looked up
        keys = [key for key, value in described.language.items() if (value,) == error.args]
        cause = f"it does not know the {keys[0] if keys else 'name'} {cause}"
    return CheckpointError(described.folder / file, f"transformers refuses it: {cause:.300}")
