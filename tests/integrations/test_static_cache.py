"""A patched MLA model on a static cache, and under `torch.compile(fullgraph=True)`."""

import copy

import pytest
import torch
import transformers
from stepping import FP16_LIMIT, batch, cache_keyword, stepwise_logits, typical_error

from moeyard.integrations.transformers import attention, patch

MLA_FAMILIES = ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "mistral4"]

pytestmark = pytest.mark.filterwarnings("error:attention stays with transformers")


def static_cache(model, tokens):
    return transformers.StaticCache(config=model.config, max_cache_len=tokens)


@pytest.mark.parametrize("name", MLA_FAMILIES)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_matches_the_unpatched_model(tiny_model, name, implementation, decodes):
    model, (ids, mask) = tiny_model(name, attn_implementation=implementation), batch("cpu", 68, padding=50)
    mask[0, 2:6] = 0
    expected = stepwise_logits(model, ids, mask, prefill=62)
    actual = stepwise_logits(patch(model), ids, mask, 62, static_cache(model, 70))
    assert typical_error(actual, expected) < FP16_LIMIT and len(decodes) == 6 * 2


@pytest.mark.parametrize("kv_cache", attention.KV_CACHES)
@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, {"prefill_chunk_size": 4}], ids=str)
def test_generates_as_on_a_dynamic_cache(tiny_model, mode, kv_cache, decodes):
    model, (ids, mask) = patch(tiny_model("deepseek_v3"), kv_cache=kv_cache), batch("cpu", 8, padding=3)
    options = mode | {"attention_mask": mask, "max_new_tokens": 5}
    actual = model.generate(ids, cache_implementation="static", **options)
    assert {cache.dtype for cache in decodes} == {torch.float8_e4m3fn if kv_cache else model.dtype}
    assert torch.equal(actual, model.generate(ids, **options))


def test_a_cache_may_be_filled_before_patching_and_reset_after(tiny_model):
    model, (ids, mask) = tiny_model("deepseek_v3"), batch("cpu", 9)
    expected, cache = stepwise_logits(model, ids, mask, prefill=8), static_cache(model, 12)
    model(ids[:, :8], **{cache_keyword(model): cache})
    actual = patch(model)(ids[:, 8:], **{cache_keyword(model): cache}).logits
    assert typical_error(actual, expected[:, 1:]) < FP16_LIMIT
    cache.reset()
    assert typical_error(stepwise_logits(model, ids, mask, 8, cache), expected) < FP16_LIMIT


def test_a_layer_that_transformers_serves_shares_the_cache(tiny_model, decodes):
    model, inputs = tiny_model("deepseek_v3", num_hidden_layers=3), batch("cpu", 9, padding=3)
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda _, x, y: -y)
    expected = stepwise_logits(model, *inputs, prefill=5)
    with pytest.warns(RuntimeWarning, match="has a forward hook"):
        actual = stepwise_logits(patch(model), *inputs, 5, static_cache(model, 9))
    assert typical_error(actual, expected) < FP16_LIMIT and len(decodes) == 4 * 2


def test_a_cache_refuses_what_does_not_fit(tiny_model):
    model, (ids, mask) = patch(tiny_model("deepseek_v3")), batch("cpu", 6)
    stepwise_logits(model, ids, mask, 5, cache := static_cache(model, 6))
    with pytest.raises(ValueError, match="the batch is 2, but the static cache holds 3"):
        model(ids[:2, :1], **{cache_keyword(model): cache})
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        model(ids[:, :1], **{cache_keyword(model): cache})


@pytest.fixture
def graphs():
    """The operators in each graph that `graphs.backend` compiles."""

    class Graphs(list):
        compiler = "aot_eager"

        def backend(self, graph, inputs):
            self.append([str(node.target) for node in graph.graph.nodes])
            return torch._dynamo.lookup_backend(self.compiler)(graph, inputs)

    torch.compiler.reset()
    return Graphs()


def compiled(model, backend):
    twin = copy.copy(model)
    twin.forward = torch.compile(model.forward, fullgraph=True, backend=lambda *given: backend(*given))
    return twin


@pytest.mark.parametrize(
    ("name", "kv_cache"), [("deepseek_v2", None), ("deepseek_v3", "fp8"), ("mistral4", None)]
)
def test_one_compiled_graph_serves_every_step(tiny_model, name, kv_cache, graphs):
    model, (ids, mask) = patch(tiny_model(name), kv_cache=kv_cache), batch("cpu", 5, padding=3)
    options = {"attention_mask": mask, "max_new_tokens": 5, "cache_implementation": "static"}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **options).logits
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda *given: graphs.backend(*given), mode=None
    )
    config._compile_all_devices = True
    torch.testing.assert_close(model.generate(ids, compile_config=config, **options).logits, expected)
    (graph,) = graphs
    assert graph.count("moeyard.mla_decode.default") == 2


@pytest.mark.parametrize("is_static", [True, False])
def test_a_compiled_prefill_and_its_steps(tiny_model, is_static, graphs):
    model = tiny_model("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0)
    inputs, graphs.compiler = batch("cpu", 67, padding=3), "eager"  # symbolic sizes are slow to compile
    expected = stepwise_logits(model, *inputs, prefill=60)
    cache = static_cache(model, 70) if is_static else None
    actual = stepwise_logits(compiled(patch(model), graphs.backend), *inputs, 60, cache)
    assert typical_error(actual, expected) < FP16_LIMIT
    assert len(graphs) <= 3 and all("moeyard.mla_decode.default" in graph for graph in graphs[1:])


def test_a_compiled_step_honours_a_mask_that_adds_a_bias(tiny_model, graphs):
    model, ids = tiny_model("deepseek_v3", num_hidden_layers=1), batch("cpu", 6)[0]

    def step(model, forward):
        given = {cache_keyword(model): static_cache(model, 6)}
        model(ids[:, :5], **given)
        bias = torch.linspace(-2, 0, 6).half().expand(3, 1, 1, 6)
        return forward(ids[:, 5:], attention_mask=bias, **given).logits

    expected = step(model, model)
    with pytest.warns(RuntimeWarning, match="a graph cannot tell"):
        actual = step(patch(model, experts=None), compiled(model, graphs.backend))
    assert typical_error(actual, expected) < FP16_LIMIT


@pytest.mark.gpu
def test_a_compiled_step_on_the_gpu(tiny_model, device, graphs):
    model = tiny_model("deepseek_v3", num_hidden_layers=1, kv_lora_rank=512, qk_rope_head_dim=64).to(device)
    ids, mask = batch(device, 6, padding=3)
    expected = stepwise_logits(model, ids, mask, prefill=5)[:, 1:]
    stepwise_logits(patch(model, experts=None), ids[:, :5], mask[:, :5], 5, cache := static_cache(model, 70))
    step = {
        "attention_mask": mask,
        "position_ids": mask.sum(1, keepdim=True) - 1,
        cache_keyword(model): cache,
    }
    assert typical_error(compiled(model, graphs.backend)(ids[:, 5:], **step).logits, expected) < FP16_LIMIT
    assert "moeyard.mla_decode.default" in graphs[0]
