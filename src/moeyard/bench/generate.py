"""The steps of `moeyard generate` on a model with random weights, beside eager steps and the floor."""

import functools
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from moeyard.bench.timing import floor_us
from moeyard.bench.vllm.presets import Case
from moeyard.integrations.transformers import building, patch
from moeyard.integrations.transformers.interface import experts_modules
from moeyard.integrations.transformers.replaying import generate_in_graphs

MOST_ERROR = 0.1  # between the sides' logits; rounding alone may send a token to another expert
_UNTIMED = 4  # the first tokens, which hold the prefill, the capture and the loading of kernels
_MOST_EAGER_STEPS = 8


@dataclass(frozen=True)
class Timing:
    batch: int
    context: int
    eager_ms: float
    graph_ms: float
    floor_ms: float
    error: float  # of the graph's logits against the eager ones, in the median step


def random_model(settings: dict[str, Any], experts: str, device: torch.device) -> Any:
    """Patched, and in bf16. It never holds more than one layer's experts in 16 bits."""
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    building.compute_buffers(model, device)
    generator, drawn, weights = torch.Generator(device).manual_seed(0), {}, {}
    for name, tensor in model.state_dict().items():
        # All layers' experts start as one stack. Packing gives each layer memory of its own.
        if (key := name.rpartition(".experts.")[2]) not in drawn:
            drawn[key] = _filled(name, torch.empty_like(tensor, device=device), generator)
        weights[name] = drawn[key]
    model.load_state_dict(weights, assign=True)
    return patch(model.eval().requires_grad_(False), experts=experts)


def measure(model: Any, case: Case, steps: int) -> Timing:
    draw = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, case, generator=draw).to(model.device)
    eager = _Run(model.generate, ids, min(steps, _MOST_EAGER_STEPS))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* decodes without a CUDA graph")
        graph = _Run(functools.partial(generate_in_graphs, model), ids, steps, following=eager)
    actual, expected = torch.stack(graph.logits[1:]), torch.stack(eager.logits[1:])
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
    floor_ms = floor_us(int(bytes_read(model, case)), flops=0) / 1e3
    return Timing(*case, eager.step_ms, graph.step_ms, floor_ms, error)


def bytes_read(model: Any, case: Case) -> float:
    """What a step must read: the weights, of the experts those that even routing reaches, and the cache."""
    config, unread = model.config, 0.0
    for module in experts_modules(model).values():
        missed = (1 - building.top_k_of(model) / module.num_experts) ** case.batch
        unread += missed * _bytes_of(module)
    cached = (
        case.batch * case.context * (config.kv_lora_rank + config.qk_rope_head_dim) * model.dtype.itemsize
    )
    return (
        _bytes_of(model)
        - unread
        - _bytes_of(model.get_input_embeddings())
        + config.num_hidden_layers * cached
    )


class _Run(transformers.LogitsProcessor):
    """One greedy `generate`. It keeps the first steps' logits, and then takes the tokens of `following`."""

    def __init__(
        self, generate: Callable[..., Any], ids: torch.Tensor, steps: int, following: "_Run | None" = None
    ) -> None:
        self.logits: list[torch.Tensor] = []
        self._following, self._moments = following, list[float]()
        options = {"max_new_tokens": _UNTIMED + steps, "do_sample": False, "eos_token_id": None}
        with torch.inference_mode():
            generate(
                ids, attention_mask=torch.ones_like(ids), logits_processor=[self], streamer=self, **options
            )
        self.step_ms = 1e3 * (self._moments[-1] - self._moments[-1 - steps]) / steps

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if (step := len(self.logits)) == _UNTIMED:
            return scores
        self.logits.append(scores)
        return scores if self._following is None else self._following.logits[step]

    def put(self, tokens: torch.Tensor) -> None:
        self._moments.append(time.perf_counter())

    def end(self) -> None:
        pass


def _filled(name: str, tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if "norm" in name:
        return tensor.fill_(1)
    if name.endswith("bias"):
        return tensor.zero_()
    # Large embeddings keep tokens apart, so that they go to different experts.
    tensor.normal_(std=4 if "embed_tokens" in name else 0.02, generator=generator)
    return tensor.copy_(tensor.bfloat16())  # a router in float32 has a checkpoint's 16 bits


def _bytes_of(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
