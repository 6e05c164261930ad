"""What the plugin knows of one worker."""

import functools
from dataclasses import dataclass, field
from typing import Any

from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.platforms import current_platform

from moeyard import ExpertParallel

# Of the packages in `vllm.models`, these reach their weights only through the layers' methods.
_PLAIN_MODELS = ("deepseek_v32", "minicpm5_moe", "mistral", "qwen3_5")
_PLAIN_EXPERTS = ("deepseek_v4",)  # and these their experts, but for their code for AMD's GPUs


class Declined(Exception):
    """A layer stays with vLLM. The message says why, as the start-up line will."""


@dataclass
class Serving:
    parts: tuple[str, ...]
    config: Any  # vLLM's
    reasons: dict[tuple[str, str], str] = field(default_factory=dict)  # by part and layer name
    exchanges: dict[tuple[int, int, int], ExpertParallel] = field(default_factory=dict)
    decoders: list[Any] = field(default_factory=list)  # of the part `layers`

    def require(self, part: str) -> None:
        if part not in self.parts:
            raise Declined("not in MOEYARD_VLLM")
        if part != "attention" and self._own_packages - self._plain_packages(part):
            raise Declined("this model's code has kernels of its own, which may read the weights")

    def refuse_known_faults(self, layers: list[Any]) -> None:
        """vLLM's DeepSeek layer tells a rank's share of the tokens from all of them by the count of rows.

        For a single token the counts are equal. Compiled code keeps the branch that it traced, and is right.
        """
        splits_tokens = any(
            type(layer).__name__ == "DeepseekV2DecoderLayer" and layer.use_sequence_parallel_moe
            for layer in layers
        )
        if splits_tokens and not self.config.compilation_config.mode:
            raise RuntimeError(
                "with data, tensor and expert parallelism all on, vLLM's DeepSeek layer gives wrong results "
                "in eager steps of one token; drop --enforce-eager, or one of the three"
            )

    @functools.cached_property
    def _own_packages(self) -> set[str]:
        """Those of `vllm.models` that the model's class comes from."""
        paths = (each.__module__.split(".") for each in get_model_cls(self.config.model_config).__mro__)
        return {path[2] for path in paths if path[:2] == ["vllm", "models"]}

    @staticmethod
    def _plain_packages(part: str) -> set[str]:
        takes_experts = part != "linear" and not current_platform.is_rocm()
        return {*_PLAIN_MODELS, *_PLAIN_EXPERTS * takes_experts}


def decline_if(objections: dict[str, object]) -> None:
    """Raises the first reason whose condition holds."""
    for reason, holds in objections.items():
        if holds:
            raise Declined(reason)
