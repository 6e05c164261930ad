"""DeepSeek-V3.2, GLM-5 and DeepSeek-V4 with our attention and indexer, against transformers' own."""

import copy
import warnings
from collections import Counter

import pytest
import torch
import transformers
from stepping import cache_keyword

from moeyard.integrations.transformers import indexers, load, patch, sparse_attention
from moeyard.integrations.transformers.building import narrow_fp32_norms

pytestmark = pytest.mark.filterwarnings("error:attention stays with transformers")

INDEXED = {"index_head_dim": 128, "first_k_dense_replace": 2}  # no experts, whose choice may flip
SETTINGS = {
    "deepseek_v32": INDEXED | {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "glm_moe_dsa": INDEXED | {"indexer_types": ["full", "shared"], "index_head_dim": 64},
    "deepseek_v4": {"head_dim": 512, "partial_rotary_factor": 0.125, "index_head_dim": 128, "index_topk": 3},
}
PROMPT, TOKENS = 21, 33
# Of a layer's output. Most of it is the projections' rounding.
LIMITS = {torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(params=SETTINGS)
def name(request):
    return request.param


@pytest.fixture
def original(tiny_model, name, device):
    model = tiny_model(name, torch.bfloat16 if name == "deepseek_v4" else torch.float16, **SETTINGS[name])
    narrow_fp32_norms(model, model.dtype)
    for key, tensor in model.state_dict().items():
        if key.endswith(("sinks", "position_bias")):
            tensor.normal_(mean=1)
    return model.to(device)


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(module, op):
        function = getattr(module, op)
        monkeypatch.setattr(module, op, lambda *args, **kw: counts.update([op]) or function(*args, **kw))

    count(sparse_attention, "sparse_mla")
    count(indexers, "index_append")
    return counts


def patched(model, **options):
    return patch(copy.deepcopy(model), experts=None, **options)


def new_cache(model, is_static=False):
    if not is_static:
        return transformers.DynamicCache(config=model.config)
    if not model._can_compile_fullgraph:
        pytest.skip("this release of transformers has no static cache for the family")
    return transformers.StaticCache(config=model.config, max_cache_len=TOKENS + 7)


def batch(model, is_padded=False):
    ids = torch.randint(1, 97, (2, TOKENS), generator=torch.Generator().manual_seed(0)).to(model.device)
    mask = torch.ones_like(ids)
    if is_padded:
        mask[0, :5] = mask[1, 9] = 0
    return ids, mask


@torch.no_grad()
def run(model, ids, mask, cache, forward=None, ends=(PROMPT, PROMPT + 3, *range(PROMPT + 4, TOKENS + 1))):
    """A prefill, a step of three tokens, and steps of one."""
    logits, positions = [], (mask.cumsum(dim=1) - 1).clamp(min=0)
    for start, end in zip((0, *ends), ends, strict=False):
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        call = model if forward is None or end - start > 1 else forward
        logits.append(
            call(ids[:, start:end], **inputs, **{cache_keyword(model): cache}, use_cache=True).logits
        )
    return torch.cat(logits, dim=1)


def errors(actual, expected):
    return (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


def round_index_keys(model, cache):
    """Makes transformers' indexers score keys in E4M3, as DeepSeek's own code does."""

    def rounded(keys):
        scales = keys.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-4) / 448
        return (keys.float() / scales).to(torch.float8_e4m3fn).float() * scales

    if model.config.model_type == "deepseek_v4":
        for path, module in model.named_modules():
            if path.endswith(".indexer.scorer"):
                module.register_forward_pre_hook(lambda _, args: (args[0], rounded(args[1]), *args[2:]))
    else:
        method = "update_indexer" if hasattr(cache, "update_indexer") else "update_compressed_states"
        update = getattr(cache, method)
        setattr(cache, method, lambda *args: rounded(update(*args)))


def outputs_on_the_same_inputs(original, ours, part, is_padded, is_static=False):
    """Of both models' modules whose names end in `part`. Attention gets the original's inputs in both."""
    inputs, outputs, (ids, mask) = [], ({}, {}), batch(original, is_padded)

    def record_input(_, args, kwargs):
        inputs.append(args[0] if args else kwargs["hidden_states"])

    def replace_input(_, args, kwargs):
        hidden = inputs.pop(0)
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

    for model, hook, seen in zip((original, ours), (record_input, replace_input), outputs, strict=True):
        for path, module in model.named_modules():
            if path.endswith(".self_attn"):
                module.register_forward_pre_hook(hook, with_kwargs=True)
            if path.endswith(part):
                steps = seen[path] = []
                module.register_forward_hook(lambda _, __, result, steps=steps: steps.append(result))
        cache = new_cache(model, is_static)
        if model is original and part == ".indexer":
            round_index_keys(model, cache)
        run(model, ids, mask, cache)
    return [(outputs[1][path], outputs[0][path]) for path in outputs[0]], mask.bool()


@pytest.mark.parametrize(("is_padded", "is_static"), [(False, False), (True, False), (True, True)])
def test_each_attention_layer_agrees_in_every_token(original, is_padded, is_static, calls):
    ours = patched(original, indexer=None)
    layers, is_token = outputs_on_the_same_inputs(original, ours, ".self_attn", is_padded, is_static)
    assert calls == {"sparse_mla": len(layers) * len(layers[0][0])} and len(layers) == len(ours.model.layers)
    for sides in layers:
        actual, expected = (torch.cat([step[0] for step in steps], dim=1) for steps in sides)
        assert errors(actual, expected)[is_token].max() < LIMITS[original.dtype]


@pytest.mark.parametrize(("is_padded", "is_static"), [(False, False), (True, False), (True, True)])
def test_the_indexer_chooses_as_transformers_does(original, is_padded, is_static, calls):
    layers, is_token = outputs_on_the_same_inputs(
        original, patched(original), ".indexer", is_padded, is_static
    )
    assert calls["index_append"] and layers
    for sides in layers:
        for request, token in is_token.nonzero().tolist():
            actual, expected = (
                {*[row for step in steps for row in step[request]][token].tolist()} for steps in sides
            )
            if original.config.model_type != "deepseek_v4":  # transformers 5.17 fills a list with hidden keys
                shown = {*is_token[request, : token + 1].nonzero()[:, 0].tolist()}
                actual, expected = actual & shown, expected & shown
            assert actual - {-1} == expected - {-1}


def test_steps_give_what_one_prefill_does(original):
    model, (ids, mask) = patched(original), batch(original)
    with torch.no_grad():
        at_once = model(ids, use_cache=False).logits
    assert errors(run(model, ids, mask, new_cache(model)), at_once).median() < LIMITS[model.dtype]


@pytest.mark.parametrize(("name", "layer"), [("deepseek_v32", 0), ("deepseek_v4", 1)])
def test_a_step_on_a_static_cache_is_one_graph(original, layer):
    torch.compiler.reset()
    model, (ids, mask), ends = patched(original), batch(original, is_padded=True), (PROMPT, PROMPT + 1)
    expected = run(model, ids, mask, new_cache(model, is_static=True), ends=ends)

    def step(*args, **kwargs):
        module = model.model.layers[layer].self_attn
        module.forward = torch.compile(module.forward, fullgraph=True, backend="eager")
        return model(*args, **kwargs)

    assert torch.equal(run(model, ids, mask, new_cache(model, is_static=True), step, ends), expected)


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
class TestIndexed:
    def test_a_cache_can_be_cropped_and_reordered(self, original):
        model, (ids, mask) = patched(original), batch(original, is_padded=True)
        expected = run(model, ids, mask, cache := new_cache(model), ends=(TOKENS - 2, TOKENS))[:, -2:]
        cache.crop(-2)
        cache.reorder_cache(torch.tensor([1, 0], device=model.device))
        ids, mask = ids.flip(0), mask.flip(0)
        inputs = {"attention_mask": mask, "position_ids": mask.cumsum(dim=1)[:, -2:] - 1}
        actual = model(ids[:, -2:], **inputs, **{cache_keyword(model): cache}).logits
        assert errors(actual.flip(0), expected).max() < LIMITS[model.dtype]

    def test_an_fp8_cache(self, original):
        model = patched(original, kv_cache="fp8", indexer=None)
        layers, _ = outputs_on_the_same_inputs(original, model, ".self_attn", is_padded=False)
        actual, expected = (torch.cat([step[0] for step in steps], dim=1) for steps in layers[0])
        assert LIMITS[model.dtype] < errors(actual, expected).max() < 0.15

    def test_a_cache_that_transformers_cannot_read_is_refused(self, original):
        model, (ids, mask) = patched(original, kv_cache="fp8"), batch(original)
        run(model, ids, mask, cache := new_cache(model), ends=(PROMPT,))
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
        with pytest.raises(RuntimeError, match=r"kv_b_proj has a forward hook.*start with a new one"):
            model(ids[:, :1], **{cache_keyword(model): cache})

    def test_a_cache_that_the_unpatched_model_filled_goes_on(self, original):
        (ids, mask), logits = batch(original), []
        for model in (original, patched(original)):
            run(original, ids, mask, cache := new_cache(original), ends=(PROMPT,))
            with warnings.catch_warnings(action="ignore"):  # transformers 5.17 keeps expanded keys
                logits.append(model(ids[:, :1], **{cache_keyword(model): cache}).logits)
        assert errors(*logits).max() < 2 * LIMITS[original.dtype]

    def test_a_hook_on_kv_b_proj_is_not_skipped(self, original):
        model, ids = patched(original, indexer=None), batch(original)[0]
        for each in (original, model):
            each.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda *seen: 2 * seen[2])
        with pytest.warns(RuntimeWarning, match="kv_b_proj has a forward hook"):
            assert errors(model(ids).logits, original(ids).logits).median() < LIMITS[model.dtype]


def test_attention_weights_and_gradients_come_from_transformers(original):
    original.set_attn_implementation("eager")
    model, ids = patched(original, indexer=None), batch(original)[0]
    with pytest.warns(RuntimeWarning, match="output_attentions"):
        weights = model(ids, output_attentions=True).attentions
    assert torch.equal(weights[-1], original(ids, output_attentions=True).attentions[-1])
    weight = model.model.layers[0].self_attn.q_b_proj.weight.requires_grad_()
    model(ids, use_cache=False).logits.float().square().mean().backward()
    assert weight.grad.abs().sum() > 0


@pytest.mark.parametrize("name", ["deepseek_v4"])
@pytest.mark.parametrize(("bias", "message"), [(-1.0, "adds a bias"), (0.0, "more keys than sliding_window")])
def test_a_mask_that_lists_cannot_hold_stays_with_transformers(original, bias, message):
    def replace_mask(_, args, kwargs):
        given = kwargs["attention_mask"]
        mask = torch.full((1, 1, TOKENS, TOKENS), bias, dtype=original.dtype, device=original.device)
        return args, kwargs | {
            "attention_mask": given | {"sliding_attention": mask} if isinstance(given, dict) else mask
        }

    model = patched(original)
    model.model.layers[0].self_attn.register_forward_pre_hook(replace_mask, with_kwargs=True)
    with pytest.warns(RuntimeWarning, match=message):
        model(batch(model)[0])


def test_load_serves_as_patch_does(original, tmp_path, calls):
    original.save_pretrained(tmp_path)
    model, (ids, mask) = load(tmp_path, device=original.device, dtype=original.dtype), batch(original)
    actual = run(model, ids, mask, new_cache(model))
    assert calls["sparse_mla"] and calls["index_append"]
    assert (
        errors(actual, run(patched(original), ids, mask, new_cache(model))).median() < 2 * LIMITS[model.dtype]
    )


def test_patching_again_can_give_the_indexer_back(original, calls):
    patch(patched(original), experts=None, indexer=None)(batch(original)[0])
    assert calls.keys() == {"sparse_mla"}


def test_what_the_indexer_cannot_take_is_named(tiny_model):
    with pytest.raises(ValueError, match="indexer is 'int4'"):
        patch(tiny_model("deepseek_v32"), indexer="int4")
    model = tiny_model("deepseek_v32", index_head_dim=256)
    with pytest.raises(ValueError, match=r"indexer has keys of 256 values.*or indexer=None"):
        patch(model)
    assert not any("forward" in vars(module) for module in model.modules())
