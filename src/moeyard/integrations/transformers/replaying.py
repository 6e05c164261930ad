"""`generate` with one CUDA graph a token. transformers still prepares inputs, scores and stops."""

import functools
import inspect
import warnings
from typing import Any

import torch

from moeyard.integrations.transformers.building import text_config_of
from moeyard.integrations.transformers.modules import PackedExperts
from moeyard.integrations.transformers.static_steps import NotCapturableError, StaticSteps

_MODES = ("greedy_search", "sample")
_INPUTS_OF_A_STEP = {"position_ids", "use_cache"}
_ONLY_IN_THEIR_LOOP = ("prefill_chunk_size", "stop_strings", "token_healing")


def generate_in_graphs(
    model: Any,
    ids: torch.Tensor,
    *,
    attention_mask: torch.Tensor,
    streamer: Any = None,
    synced_gpus: bool = False,
    tokenizer: Any = None,
    **settings: Any,
) -> torch.Tensor:
    """The tokens of `model.generate` with one beam. `settings` are those of a GenerationConfig.

    A model whose step cannot be captured gets a warning, and transformers' own loop.
    """
    settings = dict(**settings, num_beams=1, return_dict_in_generate=False)
    if reason := _why_not_our_loop(model, settings, synced_gpus):
        _warn_of_eager_steps(model, reason)
        settings |= {"synced_gpus": synced_gpus, "tokenizer": tokenizer}
    else:
        settings["custom_generate"] = functools.partial(_loop, streamer=streamer)
    return model.generate(ids, attention_mask=attention_mask, streamer=streamer, **settings)


def _loop(
    model: Any,
    ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any,
    **inputs: Any,
) -> torch.Tensor:
    rules = logits_processor, stopping_criteria, generation_config
    try:
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        steps = StaticSteps(model, ids, mask, positions, generation_config.max_length)
        logits = steps.prefill()
    except NotCapturableError as error:
        _warn_of_eager_steps(model, str(error))
    else:
        return _decode(steps, ids, logits, *rules, streamer)
    return model._sample(ids, *rules, synced_gpus=False, streamer=streamer, **inputs)


def _why_not_our_loop(model: Any, settings: dict[str, Any], synced_gpus: bool) -> str | None:
    """Asked first, since `generate` checks less, and hands on less, once it has a loop of ours."""
    if synced_gpus or any(isinstance(each, PackedExperts) and each.sharding for each in model.modules()):
        return "its ranks agree on each step's size through the host"
    others = dict(settings)
    config, _ = model._prepare_generation_config(others.pop("generation_config", None), **others)
    if (mode := config.get_generation_mode(settings.get("assistant_model"))) not in _MODES:
        return f"its settings ask for {mode.value}"
    if config.cache_implementation not in (None, "dynamic", "static"):
        return f"cache_implementation is {config.cache_implementation!r}"
    if not config.use_cache:
        return "use_cache is off"
    inputs = {*inspect.signature(model.forward).parameters, "past_key_values"} - _INPUTS_OF_A_STEP
    unserved = [name for name in _ONLY_IN_THEIR_LOOP if getattr(config, name, None)]
    unserved += [name for name, value in settings.items() if name in inputs and value is not None]
    return f"{unserved[0]} is set" if unserved else None


def _warn_of_eager_steps(model: Any, reason: str) -> None:
    message = f"{text_config_of(model).model_type} decodes without a CUDA graph, and so more slowly: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _decode(
    steps: StaticSteps,
    ids: torch.Tensor,
    logits: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    config: Any,
    streamer: Any,
) -> torch.Tensor:
    running = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
    has_end = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
    padding = config._pad_token_tensor.to(ids.device) if has_end else None
    arrived = torch.get_device_module(ids.device).Event()
    while True:
        scores = logits_processor(ids, logits.to(torch.float32, copy=True))
        tokens = torch.multinomial(scores.softmax(dim=-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        if padding is not None:
            tokens = tokens.where(running, padding)
        ids = torch.cat((ids, tokens[:, None]), dim=1)
        running &= ~stopping_criteria(ids, None)
        host_tokens, host_running = (each.to("cpu", non_blocking=True) for each in (tokens, running))
        arrived.record(torch.get_device_module(ids.device).current_stream(ids.device))
        # The next step starts before the host knows that it is needed, so the GPU never waits for the host.
        is_last = ids.shape[1] >= config.max_length
        if not is_last:
            logits = steps.advance(tokens)
        arrived.synchronize()
        if streamer is not None:
            streamer.put(host_tokens)
        if is_last or not host_running.any():
            break
    if streamer is not None:
        streamer.end()
    return ids
