"""The model families whose experts we know."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    activation: str = "swiglu"
    has_mla: bool = False
    interleaved: bool = False  # gate and up rows alternate
    transposed: bool = False  # stacked 16-bit weights are [E, K, N]
    renames: tuple[tuple[str, str], ...] = ()  # from a checkpoint's names to transformers' own


FAMILIES = {
    "deepseek_v2": Family(has_mla=True),
    "deepseek_v3": Family(has_mla=True),
    "glm4_moe_lite": Family(has_mla=True),
    "gpt_oss": Family(activation="gpt_oss", interleaved=True, transposed=True),
    "granitemoe": Family(renames=((".router.layer.", ".router."),)),
    "mixtral": Family(renames=((".block_sparse_moe.", ".mlp."),)),
    "qwen3_moe": Family(),
}


def family_named(model_type: object, owner: str) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"{owner} has model_type {model_type!r}; expected one of {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def language_config(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that describes the language model, which may be wrapped in a larger one."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config
