import copy
import inspect

import pytest
import torch
import transformers

from moeyard.integrations.transformers import attention, patch
from moeyard.integrations.transformers.modules import PackedExperts

FP16_LIMIT = 1e-2


def typical_error(actual, expected):
    """The median over tokens, since rounding may send the odd token to another expert."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.isfinite().all()
    return errors.median(dim=-1).values.max().item()


def stepwise_logits(model, ids, mask, prefill, cache=None):
    """The logits of the last prefilled token, and then of each decode step."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    positions, logits, start = (mask.cumsum(1) - 1).clamp(min=0), [], 0
    for end in range(prefill, ids.shape[1] + 1):
        step = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end], keyword: cache}
        logits.append(model(ids[:, start:end], **step).logits[:, -1])
        start = end
    return torch.stack(logits, dim=1)


def batch(device, length, padding=0):
    ids = torch.randint(1, 97, (3, length), device=device)
    mask = torch.ones_like(ids)
    mask[1, :padding] = mask[2, : padding // 2] = 0
    return ids, mask


@pytest.fixture
def decodes(monkeypatch):
    """The cache that each call of mla_decode was given."""
    caches, decode = [], attention.mla_decode
    monkeypatch.setattr(
        attention, "mla_decode", lambda *args, **kw: caches.append(args[1]) or decode(*args, **kw)
    )
    return caches


@pytest.mark.parametrize("padding", [0, 50])
def test_matches_the_unpatched_model(tiny_model, family, device, padding, decodes):
    model = tiny_model(family).to(device)
    ids, mask = batch(device, 68, padding)  # the cache outgrows its first page
    expected = stepwise_logits(model, ids, mask, prefill=61)
    assert patch(model, experts="mxfp4") is model
    assert typical_error(stepwise_logits(model, ids, mask, prefill=61), expected) < FP16_LIMIT
    assert isinstance(next(m for name, m in model.named_modules() if name.endswith("experts")), PackedExperts)
    assert len(decodes) == (7 * 2 if hasattr(model.config, "kv_lora_rank") else 0)


def test_an_additive_mask_with_a_hole(tiny_model, device, decodes):
    model = tiny_model("deepseek_v3", attn_implementation="eager").to(device)
    ids, mask = batch(device, 14, padding=3)
    mask[0, 2:6] = 0
    expected = stepwise_logits(model, ids, mask, prefill=9)
    assert typical_error(stepwise_logits(patch(model, experts=None), ids, mask, 9), expected) < FP16_LIMIT
    assert decodes


def test_an_fp8_cache(tiny_model, device, decodes):
    model = tiny_model("deepseek_v2").to(device)
    ids, mask = batch(device, 68, padding=9)
    expected = stepwise_logits(model, ids, mask, prefill=61)
    patch(model, kv_cache="fp8")
    assert typical_error(stepwise_logits(model, ids, mask, prefill=61), expected) < 0.15  # E4M3 steps by 1/8
    assert {cache.dtype for cache in decodes} == {torch.float8_e4m3fn}
    assert model.generate(ids, attention_mask=mask, max_new_tokens=3, num_beams=2).shape == (3, 71)


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generation_modes_that_rearrange_the_cache(tiny_model, device, mode, decodes):
    model = tiny_model("deepseek_v3").to(device)
    ids = torch.randint(1, 97, (1, 30), device=device).repeat(1, 2)
    options = mode | {"max_new_tokens": 8, "eos_token_id": 96}
    expected = model.generate(ids, **options)
    assert torch.equal(copy.deepcopy(patch(model)).generate(ids, **options), expected)
    assert decodes or "prompt_lookup_num_tokens" in mode  # whose steps have several tokens, as a prefill does


@pytest.mark.parametrize(
    ("mode", "reason"),
    [({"cache_implementation": "static"}, "StaticLayer"), ({"output_attentions": True}, "output_attentions")],
)
def test_a_mode_that_cannot_be_paged_says_why(tiny_model, mode, reason, decodes):
    model = tiny_model("deepseek_v3", attn_implementation="eager")
    ids, options = batch("cpu", 5)[0], mode | {"max_new_tokens": 3, "return_dict_in_generate": True}
    expected = model.generate(ids, **options).sequences
    with pytest.warns(RuntimeWarning, match=f"stays with transformers.*{reason}"):
        assert torch.equal(patch(model, experts=None).generate(ids, **options).sequences, expected)
    assert not decodes


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"dtype": torch.float32}, {}, "load it with dtype=torch.bfloat16"),
        ({"hidden_act": "gelu"}, {}, "hidden_act 'gelu'"),
        ({}, {"experts": "int4"}, "experts is 'int4'"),
        ({}, {"experts": None}, "nothing to patch"),
        ({}, {"kv_cache": "fp8"}, "only a model with MLA"),
    ],
)
def test_a_refused_model_is_untouched(tiny_model, settings, options, message):
    model = tiny_model("mixtral", **settings)
    modules = list(model.modules())
    with pytest.raises((ValueError, TypeError), match=message):
        patch(model, **options)
    assert list(model.modules()) == modules


def test_a_fault_in_the_last_layer_leaves_the_first_alone(tiny_model):
    model = tiny_model("deepseek_v2")
    model.model.layers[1].mlp.experts.down_proj.data = torch.zeros(4, 64, 40, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts is 64 x 40"):
        patch(model)
    assert not any(isinstance(m, PackedExperts) or "forward" in vars(m) for m in model.modules())


def test_other_refusals(tiny_model):
    config = transformers.LlamaConfig(hidden_size=8, num_attention_heads=1, num_hidden_layers=0, vocab_size=4)
    with pytest.raises(ValueError, match="model_type 'llama'; expected one of deepseek_v2"):
        patch(transformers.LlamaModel(config))
    model = patch(tiny_model("mixtral"))
    with pytest.raises(ValueError, match="packed already"):
        patch(model)
    with pytest.raises(RuntimeError, match="no gradients"):
        model.train()(batch("cpu", 2)[0])
