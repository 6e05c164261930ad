import contextlib
import copy
import functools

import pytest
import torch
import transformers
from stepping import FP16_LIMIT, batch, cache_keyword, stepwise_logits, typical_error
from torch.nn.utils import parametrize, prune

from moeyard.integrations.transformers import patch
from moeyard.integrations.transformers.modules import PackedExperts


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


def test_a_mode_that_cannot_be_paged_says_why(tiny_model, decodes):
    model, ids = tiny_model("deepseek_v3", attn_implementation="eager"), batch("cpu", 5)[0]
    options = {"output_attentions": True, "max_new_tokens": 3, "return_dict_in_generate": True}
    expected = model.generate(ids, **options).sequences
    with pytest.warns(RuntimeWarning, match="stays with transformers: output_attentions"):
        assert torch.equal(patch(model, experts=None).generate(ids, **options).sequences, expected)
    assert not decodes


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"dtype": torch.float32}, {}, "load it with dtype=torch.bfloat16"),
        ({"hidden_act": "gelu"}, {}, "hidden_act 'gelu'"),
        ({}, {"experts": "int8"}, "experts is 'int8'"),
        ({}, {"experts": "int4", "rule": "rceil"}, "chooses an MX format's scales"),
        ({}, {"experts": "int4", "activation_format": "fp8_row"}, "which int4 weights do not take"),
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


class Lora(torch.nn.Module):
    """As PEFT's, it shows the weight of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, x):
        return self.base(x) + x[..., :1] * torch.linspace(-2, 2, len(self.weight)).to(x)


class Negated(torch.nn.Module):
    def forward(self, weight):
        return -weight


def halving_attention(module, query, *args, **options):
    return transformers.AttentionInterface()["sdpa"](module, query / 2, *args, **options)


def with_own_attention(module):
    transformers.AttentionInterface.register("halving", halving_attention)
    module.config._attn_implementation = "halving"


def with_own_expansion(module):
    module.expand_kv = lambda latent, rope: type(module).expand_kv(module, -latent, rope)


SEEN_BY_DECODE = {
    "a weight changed in place": lambda m: m.kv_b_proj.weight.neg_(),
    "a new weight": lambda m: setattr(m.kv_b_proj, "weight", torch.nn.Parameter(-m.kv_b_proj.weight)),
    "a parametrization": lambda m: parametrize.register_parametrization(m.kv_b_proj, "weight", Negated()),
    "a LoRA elsewhere": lambda m: setattr(m, "kv_a_proj_with_mqa", Lora(m.kv_a_proj_with_mqa)),
}
LEFT_TO_TRANSFORMERS = {
    "a LoRA": lambda m: setattr(m, "kv_b_proj", Lora(m.kv_b_proj)),
    "a hook": lambda m: m.kv_b_proj.register_forward_hook(lambda _, x, y: -y),
    "a pre-hook": lambda m: m.kv_b_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "a forward": lambda m: setattr(m.kv_b_proj, "forward", lambda x: -x @ m.kv_b_proj.weight.T),
    "a bias": lambda m: setattr(m.kv_b_proj, "bias", torch.nn.Parameter(m.kv_b_proj.weight[:, 0] * 20)),
    "pruning": lambda m: prune.l1_unstructured(m.kv_b_proj, "weight", 0.8),
    "an attention function": with_own_attention,
    "an expansion": with_own_expansion,
}


@pytest.mark.parametrize("change", SEEN_BY_DECODE | LEFT_TO_TRANSFORMERS)
def test_a_change_to_attention_after_patching_is_honoured(tiny_model, change, decodes):
    model, inputs = tiny_model("deepseek_v3"), batch("cpu", 12)
    patched = patch(copy.deepcopy(model), experts=None)
    unchanged = stepwise_logits(model, *inputs, prefill=5)
    for layer in (*model.model.layers, *patched.model.layers):
        (SEEN_BY_DECODE | LEFT_TO_TRANSFORMERS)[change](layer.self_attn)
    expected = stepwise_logits(model, *inputs, prefill=5)
    is_seen = change in SEEN_BY_DECODE
    with (
        contextlib.nullcontext() if is_seen else pytest.warns(RuntimeWarning, match="stays with transformers")
    ):
        assert typical_error(stepwise_logits(patched, *inputs, prefill=5), expected) < FP16_LIMIT
    assert typical_error(unchanged, expected) > 10 * FP16_LIMIT and bool(decodes) == is_seen


@pytest.mark.parametrize("changed", ["a wrapped method", "sdpa"])
def test_a_change_to_transformers_own_code_is_honoured(tiny_model, monkeypatch, changed, decodes):
    model, inputs = tiny_model("deepseek_v3", attn_implementation="sdpa"), batch("cpu", 12)
    patched = patch(copy.deepcopy(model), experts=None)
    kind, registered = type(model.model.layers[0].self_attn), transformers.AttentionInterface._global_mapping
    original = registered["sdpa"] if changed == "sdpa" else kind.expand_kv

    @functools.wraps(original)
    def negating(module, first, *others, **options):
        return original(module, -first, *others, **options)

    if changed == "sdpa":
        monkeypatch.setitem(registered, "sdpa", negating)
    else:
        monkeypatch.setattr(kind, "expand_kv", negating)
    expected = stepwise_logits(model, *inputs, prefill=5)
    with pytest.warns(RuntimeWarning, match="stays with transformers"):
        assert typical_error(stepwise_logits(patched, *inputs, prefill=5), expected) < FP16_LIMIT
    assert not decodes


def test_a_mask_that_adds_a_bias_is_honoured(tiny_model):
    model, ids = tiny_model("deepseek_v3", attn_implementation="eager"), batch("cpu", 6)[0]

    def step(model):
        given = {cache_keyword(model): transformers.DynamicCache(config=model.config)}
        model(ids[:, :5], **given)
        return model(
            ids[:, 5:], attention_mask=torch.linspace(-1, 0, 6).half().expand(3, 1, 1, 6), **given
        ).logits

    expected = step(model)
    with pytest.warns(RuntimeWarning, match="the mask adds a bias"):
        assert typical_error(step(patch(model, experts=None)), expected) < FP16_LIMIT


def test_training_keeps_its_gradients(tiny_model):
    model, ids = tiny_model("deepseek_v3").train(), batch("cpu", 6)[0]
    weight = model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight.requires_grad_()
    expected = torch.autograd.grad(model(ids, labels=ids).loss, weight)
    with pytest.warns(RuntimeWarning, match="in training"):
        loss = patch(model, experts=None)(ids, labels=ids).loss
    torch.testing.assert_close(torch.autograd.grad(loss, weight), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.register_forward_hook(lambda _, x, y: -y), "has a forward hook"),
        (lambda m: prune.l1_unstructured(m, "down_proj", 0.5), "has a forward hook"),
        (lambda m: parametrize.register_parametrization(m, "down_proj", Negated()), "has a parametrization"),
        (lambda m: setattr(m, "forward", lambda *inputs: inputs[0]), "has had its forward replaced"),
        (lambda m: setattr(m, "_apply_gate", lambda rows: rows), "has had its _apply_gate replaced"),
        (
            lambda m: setattr(m, "__class__", type("Own", (type(m),), {"forward": Lora.forward})),
            "Own, whose forward",
        ),
        (lambda m: setattr(m, "act_fn", torch.nn.GELU()), "act_fn has been changed"),
        (lambda m: m.act_fn.register_forward_hook(lambda _, x, y: -y), "or hooked"),
    ],
)
def test_changed_experts_are_not_packed(tiny_model, change, message):
    model = tiny_model("qwen3_moe")
    change(model.model.layers[1].mlp.experts)
    with pytest.raises(ValueError, match=message):
        patch(model)


def test_packed_experts_refuse_the_changes_that_they_would_not_see(tiny_model):
    model = tiny_model("qwen3_moe")
    weights = model.state_dict()
    experts = patch(model).model.layers[0].mlp.experts
    with pytest.raises(RuntimeError, match=r"experts\.down_proj cannot change"):
        model.load_state_dict(weights, strict=False)
    with pytest.raises(RuntimeError, match=r"lora_A\.weight cannot change"):
        model.load_state_dict({"model.layers.0.mlp.experts.lora_A.weight": torch.ones(1)}, strict=False)
    for name, value in (
        ("down_proj", torch.nn.Parameter(torch.ones(1))),
        ("act_fn", torch.nn.GELU()),
        ("limit", 3),
    ):
        with pytest.raises(AttributeError, match=f"{name} cannot change"):
            setattr(experts, name, value)
    assert not model.load_state_dict(model.state_dict()).unexpected_keys


def test_a_cache_filled_under_inference_mode_serves_outside_it(tiny_model, device):
    model, ids = patch(tiny_model("deepseek_v3").to(device)), batch(device, 9)[0]
    given = {cache_keyword(model): transformers.DynamicCache(config=model.config)}
    with torch.inference_mode():
        model(ids[:, :8], **given)
    assert torch.equal(model.generate(ids, max_new_tokens=3, **given), model.generate(ids, max_new_tokens=3))


@pytest.mark.parametrize("edit", [lambda k, v: (k, -v), lambda k, v: (k[:, :, ::2], v[:, :, ::2])])
def test_edits_to_the_cache_are_honoured(tiny_model, edit):
    model, ids = tiny_model("deepseek_v3"), batch("cpu", 9)[0]

    def step(model):
        given = {cache_keyword(model): (cache := transformers.DynamicCache(config=model.config))}
        model(ids[:, :8], **given)
        for layer in cache.layers:
            layer.keys, layer.values = edit(layer.keys, layer.values)
        return model(ids[:, 8:], **given).logits

    expected = step(model)
    assert typical_error(step(patch(model, experts=None)), expected) < FP16_LIMIT


def test_a_wrapped_projection_is_named_in_full(tiny_model):
    model = tiny_model("deepseek_v3")
    wrapper = type("Linear", (torch.nn.Module,), {"__module__": "adapters"})  # as PEFT calls its LoRA
    model.model.layers[0].self_attn.kv_b_proj = wrapper()
    with pytest.raises(ValueError, match=r"kv_b_proj is a adapters\.Linear; expected a torch\.nn\.Linear"):
        patch(model)
