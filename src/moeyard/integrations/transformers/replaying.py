"""`generate` with one CUDA graph a token. transformers still prepares inputs, scores and stops."""

import functools
import warnings
from typing import Any

import torch

from moeyard.integrations.transformers.building import text_config_of
from moeyard.integrations.transformers.modules import PackedExperts
from moeyard.integrations.transformers.static_steps import NotCapturableError, StaticSteps


def generate_in_graphs(
    model: Any,
    ids: torch.Tensor,
    *,
    attention_mask: torch.Tensor,
    streamer: Any = None,
    synced_gpus: bool = False,
    **settings: Any,
) -> torch.Tensor:
    """The tokens of `model.generate` with one beam. `settings` are those of a GenerationConfig.

    A model whose step cannot be captured gets a warning, and transformers' own loop.
    """
    loop = functools.partial(_loop, streamer=streamer, synced_gpus=synced_gpus)
    fixed = {"num_beams": 1, "return_dict_in_generate": False, "custom_generate": loop}
    return model.generate(ids, attention_mask=attention_mask, streamer=streamer, **fixed, **settings)


def _loop(
    model: Any,
    ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool,
    streamer: Any,
    **inputs: Any,
) -> torch.Tensor:
    rules = logits_processor, stopping_criteria, generation_config
    try:
        _check_settings(model, generation_config, synced_gpus)
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        steps = StaticSteps(model, ids, mask, positions, generation_config.max_length)
        logits = steps.prefill()
    except NotCapturableError as error:
        family = text_config_of(model).model_type
        message = f"{family} decodes without a CUDA graph, and so more slowly: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    else:
        return _decode(steps, ids, logits, *rules, streamer)
    return model._sample(ids, *rules, synced_gpus=synced_gpus, streamer=streamer, **inputs)


def _check_settings(model: Any, config: Any, synced_gpus: bool) -> None:
    if synced_gpus or any(isinstance(each, PackedExperts) and each.sharding for each in model.modules()):
        raise NotCapturableError("its ranks agree on each step's size through the host")
    if config.cache_implementation not in (None, "dynamic", "static"):
        raise NotCapturableError(f"cache_implementation is {config.cache_implementation!r}")
    if config.prefill_chunk_size is not None:
        raise NotCapturableError("prefill_chunk_size is set")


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
