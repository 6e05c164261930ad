"""The head of a model whose layers are ours, on `gemm`.

At a small batch such a step waits for the host, and one call of cuBLAS takes a tenth of the host's time.
"""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from moeyard.formats.numbers import MX_BLOCK
from moeyard.integrations.vllm import linear


class MoeyardHeadMethod(linear.MoeyardLinearMethod):
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """The head lies outside vLLM's compiled graph, so it needs no operator."""
        self.matrix.check_held(layer)
        return self.multiply(x, bias)


def take(config: Any, loaded: Any) -> None:
    """Packs the head, unless a draft or a cast may read its weight. vLLM ties none of these models' heads."""
    if config.speculative_config or config.model_config.head_dtype != config.model_config.dtype:
        return
    for head in loaded.modules():
        if (
            type(head) is ParallelLMHead
            and type(head.quant_method) in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
            and head.weight.dim() == 2
            and head.weight.shape[1] % MX_BLOCK == 0
        ):
            linear.take_loaded(head, MoeyardHeadMethod)
