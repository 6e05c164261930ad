"""The sizes of a model that decide its kernels, read from its config."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moeyard.checkpoints.config import Description
from moeyard.checkpoints.encodings import ENCODINGS
from moeyard.checkpoints.families import EXPERT_COUNT_KEYS, Family, family_of, language_config
from moeyard.checkpoints.hub import read_config
from moeyard.checkpoints.quantization import quantization_of
from moeyard.ep.config import EPConfig
from moeyard.formats.elements import BF16, FP16, INT4
from moeyard.runtime.checks import check_int

BUILT_IN = "deepseek-v3"
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "num_attention_heads": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}

_HEAVY_RATE = 128  # DeepSeek-V4's, unless its config has another

ModelName = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class SparseSizes:
    heads: int
    latent: int
    rope: int
    index_heads: int
    top_k: int
    window: int = 0  # only DeepSeek-V4 has one, and compressed rows
    heavy_rate: int = 0  # the tokens in one of its heavily compressed rows


@dataclass(frozen=True)
class Model:
    hidden: int
    inner: int
    shared_inner: int  # 0 with no shared expert
    experts: int
    top_k: int
    activation: str
    scoring: str
    groups: int
    top_groups: int
    normalize: bool
    heads: int  # 0 without dense MLA
    latent: int
    rope: int
    limit: float | None = None  # of the activation
    has_biases: bool = False
    routes_by_table: bool = False  # in some of its layers
    output_groups: int = 1  # of DeepSeek-V4's first output projection
    stored_formats: tuple[str, ...] = ()  # the keys of the records that its config names
    sparse: SparseSizes | None = None

    @property
    def cached_widths(self) -> tuple[int, int]:
        """Of the latent and RoPE parts of a row that `mla_append` writes; (0, 0) if it writes none."""
        sizes = self if self.sparse is None or self.sparse.window else self.sparse
        return sizes.latent, sizes.rope

    def ep_config(self, **options: Any) -> EPConfig:
        return EPConfig(hidden=self.hidden, num_experts=self.experts, top_k=self.top_k, **options)


def model_named(model: ModelName) -> Model:
    return _model_of(config_named(model), "the config" if isinstance(model, Mapping) else str(model))


def config_named(model: ModelName) -> dict[str, Any]:
    if isinstance(model, Mapping):
        return dict(model)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model is a {type(model).__name__}; expected a name, a path or a config as a dict")
    return DEEPSEEK_V3 if model == BUILT_IN else read_config(model)


def _model_of(whole: dict[str, Any], owner: str) -> Model:
    config = language_config(whole)
    family = family_of(config, owner)

    def size(*names: str, least: int = 1, default: int | None = None) -> int:
        """Families name the same size differently."""
        for name in names:
            if config.get(name) is not None:
                check_int(f"{name} of {owner}", config[name], least=least, most=1 << 24)
                return int(config[name])
        if default is None:
            raise ValueError(f"{owner} has no {' or '.join(names)}")
        return default

    settings = whole.get("quantization_config") or config.get("quantization_config")
    layer = _listed_layer(config, family, size) if family.is_listed else _built_layer(whole, owner)
    groups = 1 if config.get("topk_method") == "greedy" else size("n_group", default=1)
    return Model(
        **layer,
        shared_inner=layer["inner"] * size("n_shared_experts", least=0, default=0),
        scoring=family.scoring,
        groups=groups,
        top_groups=size("topk_group", default=groups) if groups > 1 else 1,
        normalize=bool(config.get("norm_topk_prob", True)),
        heads=size("num_attention_heads") if family.has_mla else 0,
        latent=size("kv_lora_rank") if family.has_mla else 0,
        rope=size("qk_rope_head_dim", least=0) if family.has_mla else 0,
        routes_by_table=config["model_type"] == "deepseek_v4",
        output_groups=size("o_groups", default=1),
        stored_formats=_stored_formats(settings, config.get("dtype") or config.get("torch_dtype")),
        sparse=_sparse_sizes(config, family, size),
    )


def _sparse_sizes(config: dict[str, Any], family: Family, size: Callable[..., int]) -> SparseSizes | None:
    if family.sparse_attention is None:
        return None
    heads, indexer = size("num_attention_heads"), (size("index_n_heads"), size("index_topk"))
    if family.sparse_attention == "indexed":
        return SparseSizes(heads, size("kv_lora_rank"), size("qk_rope_head_dim", least=0), *indexer)
    rate = (config.get("compress_rates") or {}).get("heavily_compressed_attention", _HEAVY_RATE)
    check_int("the rate of heavily_compressed_attention", rate, least=1)
    return SparseSizes(heads, size("head_dim"), 0, *indexer, size("sliding_window"), rate)


def _listed_layer(config: dict[str, Any], family: Family, size: Callable[..., int]) -> dict[str, Any]:
    return {
        "inner": size("moe_intermediate_size", "intermediate_size"),
        "hidden": size("hidden_size"),
        "experts": size(*EXPERT_COUNT_KEYS),
        "top_k": size("num_experts_per_tok"),
        "activation": family.activation,
        "limit": config.get("swiglu_limit"),
        "has_biases": family.activation == "gpt_oss",
    }


def _built_layer(whole: dict[str, Any], owner: str) -> dict[str, Any]:
    """Only transformers knows which of such a config's sizes are the experts', and what they compute."""
    try:
        from moeyard.integrations.transformers import building, interface
    except ModuleNotFoundError as error:
        raise ValueError(f"{owner} is of a family that only transformers knows, and {error}") from None

    model = building.empty_model(Description(Path(owner), whole), torch.bfloat16)
    name, module = next(iter(interface.experts_modules(model).items()))
    interface.check_unchanged(name, module)
    experts, hidden, inner = interface.sizes_of(module)
    activation, limit = interface.activations_of({name: module})[name]
    sizes = {"hidden": hidden, "inner": inner, "experts": experts, "top_k": building.top_k_of(model)}
    return sizes | {"activation": activation, "limit": limit, "has_biases": module.has_bias}


def _stored_formats(settings: Any, dtype: object) -> tuple[str, ...]:
    """The scales of INT4 have the dtype of the model that was quantized."""
    named = quantization_of(settings)
    records = [each.record for each in ENCODINGS if each.record and each.name in named.formats]
    scale = FP16 if dtype == "float16" else BF16
    int4 = [record for record in records if record.element is INT4 and record.scale is scale]
    kept = [record for record in records if record.element is not INT4]
    kept += [next(each for each in int4 if group % each.column_step == 0) for group in named.int4_groups]
    return tuple(sorted({record.key for record in kept}))
