"""Runs a transformers model token by token, and compares the logits."""

import inspect

import torch
import transformers

FP16_LIMIT = 1e-2


def typical_error(actual, expected):
    """The median over tokens, since rounding may send the odd token to another expert."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.isfinite().all()
    return errors.median(dim=-1).values.max().item()


def cache_keyword(model):
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def stepwise_logits(model, ids, mask, prefill, cache=None):
    """The logits of the last prefilled token, and then of each decode step."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    keyword = cache_keyword(model)
    positions, logits, start = (mask.cumsum(1) - 1).clamp(min=0), [], 0
    for end in range(prefill, ids.shape[1] + 1):
        step = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
        step["position_ids"] = positions[:, start:end]
        step = {name: each.clone(memory_format=torch.contiguous_format) for name, each in step.items()}
        logits.append(model(**step, **{keyword: cache}).logits[:, -1])
        start = end
    return torch.stack(logits, dim=1)


def batch(device, length, padding=0):
    ids = torch.randint(1, 97, (3, length), device=device)
    mask = torch.ones_like(ids)
    mask[1, :padding] = mask[2, : padding // 2] = 0
    return ids, mask


class Forced(transformers.LogitsProcessor):
    """Keeps the logits, and makes `tokens` win, so that rounding cannot part two runs."""

    def __init__(self, tokens):
        self.tokens, self.logits = tokens, []

    def __call__(self, ids, scores):
        self.logits.append(scores.clone())
        return scores.scatter(1, self.tokens[:, ids.shape[1], None], torch.inf)


def logits_of(generate, model, ids, mask, prompt):
    forced, new_tokens = Forced(ids), ids.shape[1] - prompt
    options = {"attention_mask": mask[:, :prompt], "max_new_tokens": new_tokens, "logits_processor": [forced]}
    with torch.inference_mode():
        assert torch.equal(generate(model, ids[:, :prompt], **options), ids)
    return torch.stack(forced.logits, dim=1)


def eagerly(model, *args, **options):
    return model.generate(*args, **options)
