"""The model families that we know by name. transformers tells us of any other."""

from dataclasses import dataclass
from typing import Any, Literal

USUAL_STEMS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_STEMS = ("w1", "w3", "w2")
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_k",
    "moe_top_k",
)


@dataclass(frozen=True)
class Family:
    activation: str = "swiglu"
    scoring: str = "softmax"
    has_mla: bool = False  # dense MLA, which `mla_decode` computes; sparse attention is not that
    sparse_attention: Literal["indexed", "compressed"] | None = None  # as DeepSeek-V3.2's, or as V4's
    interleaved: bool = False  # gate and up rows alternate
    transposed: bool = False  # stacked 16-bit weights are [E, K, N]
    always_stacked: bool = False  # transformers reads its experts only as stacks
    expert_stems: tuple[str, str, str] = USUAL_STEMS  # as checkpoints name them
    is_listed: bool = True  # if not, these facts are guesses until transformers has built the model

    @property
    def caches_latents(self) -> bool:
        """Whether our attention takes `kv_b_proj` apart, and so reads latents from the cache."""
        return self.has_mla or self.sparse_attention == "indexed"


FAMILIES = {
    "deepseek_v2": Family(has_mla=True),
    "deepseek_v3": Family(scoring="sigmoid", has_mla=True),
    "deepseek_v32": Family(scoring="sigmoid", sparse_attention="indexed"),
    "deepseek_v4": Family(scoring="sqrtsoftplus", sparse_attention="compressed", expert_stems=NUMBERED_STEMS),
    "glm4_moe": Family(scoring="sigmoid"),
    "glm4_moe_lite": Family(scoring="sigmoid", has_mla=True),
    "glm_moe_dsa": Family(scoring="sigmoid", sparse_attention="indexed"),
    "gpt_oss": Family(activation="gpt_oss", interleaved=True, transposed=True, always_stacked=True),
    "granitemoe": Family(always_stacked=True),
    "kimi_k2": Family(scoring="sigmoid", has_mla=True),
    "minimax_m2": Family(scoring="sigmoid", expert_stems=NUMBERED_STEMS),
    "mistral4": Family(has_mla=True, always_stacked=True),
    "mixtral": Family(expert_stems=NUMBERED_STEMS),
    "qwen3_5_moe_text": Family(),
    "qwen3_moe": Family(),
}
UNLISTED = Family(is_listed=False)
# `moeyard generate` decodes these on `DecoderLayer`, for up to so many requests: warm-up builds each count.
WHOLE_LAYER_TYPES = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2")
MOST_WHOLE_LAYER_REQUESTS = 32


def family_of(language: dict[str, Any], owner: str) -> Family:
    """Refuses a config that tells of no experts."""
    model_type = language.get("model_type")
    if isinstance(model_type, str):
        if model_type in FAMILIES:
            return FAMILIES[model_type]
        if any("expert" in key and value for key, value in language.items()):
            return UNLISTED
    raise unserved(model_type, owner)


def unserved(model_type: object, owner: str) -> ValueError:
    return ValueError(
        f"{owner} has model_type {model_type!r}; expected one of {', '.join(FAMILIES)}, "
        "or another whose experts follow transformers' interface"
    )


def language_config(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that describes the language model, which may be wrapped in a larger one."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config
