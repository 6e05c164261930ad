"""One side of the benchmark: a vLLM engine with random weights, in a process of its own."""

import functools
import math
import os
import random
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from moeyard.integrations.vllm.wrapping import around
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import FLOAT_DTYPES, HALF_DTYPES

_SHORT, _LONG = 8, 136  # tokens to generate: the difference in time is that of the steps between
MOST_NEW_TOKENS = _LONG
_RANDOM_E4M3_SIZE = 100  # the root mean square of vLLM's random codes
_GAIN = 1.5  # of a matrix, at which the layers move the logits, but their rounding does so only a little
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that this process can reach the weights
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def serve(pipe: Connection, parts: str, options: dict[str, Any], log_file: Path) -> None:
    """Answers each (method, arguments) with the result of that method of the Engine."""
    with log_file.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(_ENVIRONMENT, MOEYARD_VLLM=parts)
    engine = Engine(options)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(engine, method)(*arguments))


class Engine:
    def __init__(self, options: dict[str, Any]) -> None:
        from vllm import LLM

        _fix_the_scales()
        self._llm = LLM(load_format="dummy", skip_tokenizer_init=True, **options)
        self._llm.apply_model(functools.partial(_spread_the_routing, dtype=self._llm.model_config.dtype))
        self._vocabulary = self._llm.model_config.get_vocab_size()

    def likeliest(self, context: int) -> list[dict[int, float]]:
        """The best log-probabilities of a prefill and of the decode step after it."""
        (request,) = self._generate(self._prompts(1, context, seed=0), 2, logprobs=10)
        steps = request.outputs[0].logprobs
        return [{token: entry.logprob for token, entry in step.items()} for step in steps]

    def fill_cache(self, batch: int, context: int) -> None:
        cache = self._llm.llm_engine.vllm_config.cache_config
        if batch * ceil_div(context + _LONG, cache.block_size) >= cache.num_gpu_blocks:
            raise ValueError(
                f"the cache holds {cache.num_gpu_blocks * cache.block_size} tokens, too few for {batch} "
                f"requests of {context}; raise kv_cache_memory_bytes in --engine-options"
            )
        self._llm.reset_prefix_cache()
        self._cached = self._prompts(batch, context, seed=1)
        self._generate(self._cached, _SHORT)

    def step_seconds(self) -> float:
        short = self._seconds(self._cached, _SHORT)
        return (self._seconds(self._cached, _LONG) - short) / (_LONG - _SHORT)

    def prefill_seconds(self, batch: int, context: int) -> float:
        self._llm.reset_prefix_cache()
        return self._seconds(self._prompts(batch, context, seed=2), 1)

    def step_bytes(self, batch: int, context: int) -> float:
        return self._llm.apply_model(lambda model: _bytes_read(model, batch, context))[0]

    def _prompts(self, batch: int, context: int, seed: int) -> list[dict[str, list[int]]]:
        draw = random.Random(seed)
        return [{"prompt_token_ids": draw.choices(range(self._vocabulary), k=context)} for _ in range(batch)]

    def _seconds(self, prompts: list[Any], tokens: int) -> float:
        start = time.perf_counter()
        self._generate(prompts, tokens)
        return time.perf_counter() - start

    def _generate(self, prompts: list[Any], tokens: int, **options: Any) -> list[Any]:
        from vllm import SamplingParams

        greedy = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
        )
        return self._llm.generate(prompts, greedy, use_tqdm=False)


def _fix_the_scales() -> None:
    """vLLM's random scales follow their parameter's shape, in which the sides may differ."""
    from vllm.model_executor.model_loader import dummy_loader

    hidden = 1  # of the model that is loading

    @around(dummy_loader, "initialize_single_dummy_weight")
    def draw(original: Any, weight: torch.Tensor, **options: Any) -> None:
        """vLLM's 16-bit matrices are so small that no layer would move the logits, nor would its faults."""
        if weight.dim() > 1 and weight.dtype in HALF_DTYPES:
            bound = _GAIN * math.sqrt(3 / hidden)
            options |= {"low": -bound, "high": bound}
        original(weight, **options)

    @around(dummy_loader.DummyModelLoader, "load_weights")
    def load_weights(original: Any, loader: Any, model: torch.nn.Module, config: Any) -> None:
        nonlocal hidden
        hidden = config.get_hidden_size()
        original(loader, model, config)
        scale = _GAIN / (_RANDOM_E4M3_SIZE * math.sqrt(hidden))
        for name, weight in model.named_parameters():
            if name.endswith(".gate.weight"):
                weight.data.copy_(weight.to(config.dtype))  # as in a checkpoint, where vLLM widens the router
            if "lm_head" in name:  # before the plugin packs it
                weight.data.normal_(std=0.02, generator=torch.Generator(weight.device).manual_seed(0))
            method = getattr(model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
            if method is None or method.uses_meta_device:  # or its scales are those of its own values
                continue
            if "weight_global_scale" in name:  # it divides
                weight.data.fill_(1 / scale)
            elif "weight_scale" in name and weight.dtype in (*FLOAT_DTYPES, torch.float8_e4m3fn):
                weight.data.fill_(1 if weight.itemsize == 1 else scale)


@torch.no_grad()
def _spread_the_routing(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """vLLM's dummy weights send every token to the same experts, which no real model does."""
    for seed, (name, weight) in enumerate(sorted(_shared_by_both_sides(model).items())):
        generator = torch.Generator(weight.device).manual_seed(seed)
        if "norm" in name:
            weight.fill_(1)
        elif name.endswith("bias"):
            weight.zero_()
        else:
            weight.normal_(std=100 if "embed_tokens" in name else 0.02, generator=generator)
            weight.copy_(weight.to(dtype))  # a router in float32 has a checkpoint's 16 bits


def _shared_by_both_sides(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    parts = ("norm", "embed_tokens", ".gate.", ".router.")
    return {name: weight for name, weight in model.named_parameters() if any(part in name for part in parts)}


def _bytes_read(model: torch.nn.Module, batch: int, context: int) -> float:
    """What a step must read: the weights, of the experts those that even routing reaches, and the cache."""
    total, seen = 0.0, set()
    for name, layer in model.named_modules():
        is_absorbed = hasattr(layer, "W_UK_T")  # a copy of kv_b_proj, which counts as it is stored
        share = 0.0 if "embed_tokens" in name or is_absorbed else 1.0
        if hasattr(layer, "global_num_experts"):
            share = 1 - (1 - layer.top_k / layer.global_num_experts) ** batch
        for weight in layer.parameters(recurse=False):
            if share and (address := weight.data_ptr()) not in seen:
                seen.add(address)
                total += share * weight.nbytes
        if isinstance(cache := getattr(layer, "kv_cache", None), torch.Tensor):
            token_bytes = cache[0].nbytes / cache.shape[-2]  # a page has its tokens on that axis
            total += batch * min(context, layer.sliding_window or context) * token_bytes
    return total
