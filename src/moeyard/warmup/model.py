"""The sizes of a model that decide its kernels, read from its config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moeyard.checkpoints.families import family_of, language_config
from moeyard.checkpoints.hub import read_config
from moeyard.checkpoints.quantization import quantization_of
from moeyard.ep.config import EPConfig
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
_SIGMOID_ROUTERS = ("deepseek_v3", "glm4_moe_lite")

ModelName = str | os.PathLike[str] | Mapping[str, Any]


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
    heads: int  # 0 without MLA
    latent: int
    rope: int
    stored_formats: tuple[str, ...] = ()  # of its checkpoint's quantized weights

    def ep_config(self, **options: Any) -> EPConfig:
        return EPConfig(hidden=self.hidden, num_experts=self.experts, top_k=self.top_k, **options)


def model_named(model: ModelName) -> Model:
    if isinstance(model, Mapping):
        return _model_of(dict(model), "the config")
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model is a {type(model).__name__}; expected a name, a path or a config as a dict")
    return _model_of(DEEPSEEK_V3 if model == BUILT_IN else read_config(model), str(model))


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
    inner = size("moe_intermediate_size", "intermediate_size")
    groups = 1 if config.get("topk_method") == "greedy" else size("n_group", default=1)
    return Model(
        hidden=size("hidden_size"),
        inner=inner,
        shared_inner=inner * size("n_shared_experts", least=0, default=0),
        experts=size("n_routed_experts", "num_local_experts", "num_experts"),
        top_k=size("num_experts_per_tok"),
        activation=family.activation,
        scoring="sigmoid" if config["model_type"] in _SIGMOID_ROUTERS else "softmax",
        groups=groups,
        top_groups=size("topk_group", default=groups) if groups > 1 else 1,
        normalize=bool(config.get("norm_topk_prob", True)),
        heads=size("num_attention_heads") if family.has_mla else 0,
        latent=size("kv_lora_rank") if family.has_mla else 0,
        rope=size("qk_rope_head_dim", least=0) if family.has_mla else 0,
        stored_formats=tuple(sorted(quantization_of(settings).formats)),
    )
