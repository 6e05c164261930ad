"""The steps of `moeyard generate` that run on `DecoderLayer`, against the unpatched model."""

import copy

import pytest
import torch
from small_checkpoints import random_model, save
from stepping import FP16_LIMIT, batch, eagerly, logits_of, typical_error

import moeyard as my
from moeyard.integrations.transformers import load, patch, static_steps
from moeyard.integrations.transformers.replaying import generate_in_graphs

pytestmark = pytest.mark.filterwarnings("error:.*decodes without a CUDA graph")
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 8}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
TRUE_WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
CASES = {
    "softmax": ("deepseek_v2", {"norm_topk_prob": True, "rope_parameters": YARN}),
    "softmax in groups": ("deepseek_v2", GROUPS | {"topk_method": "group_limited_greedy"}),
    "sigmoid in groups": ("deepseek_v3", GROUPS | {"rope_parameters": YARN | {"mscale_all_dim": 0.7}}),
    "not normalized": ("deepseek_v3", {"norm_topk_prob": False, "q_lora_rank": None, "rms_norm_eps": 0.01}),
    "rope by halves": ("glm4_moe_lite", {"n_shared_experts": 2}),
}


@pytest.fixture
def layer_calls(monkeypatch):
    calls, forward = [], my.DecoderLayer.forward
    monkeypatch.setattr(my.DecoderLayer, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    return calls


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_the_models_while_the_cache_grows(
    tiny_model, case, padding, device, layer_calls, monkeypatch
):
    monkeypatch.setattr(static_steps, "LEAST_ROOM", 1)
    family, settings = CASES[case]
    model, inputs = tiny_model(family, **TRUE_WIDTHS | settings), batch("cpu", 18, padding)
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
    expected = logits_of(eagerly, model, *inputs, prompt=6)
    moved = patch(model.to(device)), *(each.to(device) for each in inputs)
    actual = logits_of(generate_in_graphs, *moved, prompt=6)
    assert layer_calls and typical_error(actual.cpu(), expected) < FP16_LIMIT


@pytest.mark.parametrize(("stored", "format"), [("fp8", "fp8_block"), ("modelopt", "nvfp4")])
def test_projections_stay_as_stored(tmp_path, stored, format, device, layer_calls):
    model, inputs = random_model("deepseek_v3"), batch("cpu", 12)
    expected = logits_of(eagerly, model, *inputs, prompt=4)
    loaded = load(save(model, tmp_path, stored, format), device=device), *(each.to(device) for each in inputs)
    actual = logits_of(generate_in_graphs, *loaded, prompt=4)
    assert layer_calls and typical_error(actual.cpu(), expected) < 10 * torch.finfo(torch.bfloat16).eps


def halving(_, __, result):
    return result / 2


class Halved(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


CHANGES = {
    "a hook on a norm": lambda layer: layer.input_layernorm.register_forward_hook(halving),
    "a hook on the experts": lambda layer: layer.mlp.experts.moe.register_forward_hook(halving),
    "a forward": lambda layer: setattr(layer.mlp, "forward", torch.sin),
    "an adapter": lambda layer: setattr(layer.self_attn.o_proj, "__class__", Halved),
    "a bias": lambda layer: setattr(
        layer.self_attn.o_proj, "bias", torch.nn.Parameter(torch.ones(64).half())
    ),
    "an activation": lambda layer: setattr(layer.mlp.shared_experts, "act_fn", torch.nn.ReLU()),
    "a norm's eps": lambda layer: setattr(layer.post_attention_layernorm, "variance_epsilon", 1.0),
    "a latent's eps": lambda layer: setattr(layer.self_attn.q_a_layernorm, "variance_epsilon", 1.0),
    "a finer router": lambda layer: setattr(layer.mlp.gate.weight, "data", torch.randn(4, 64)),
    "rounded activations": lambda layer: setattr(layer.mlp.experts.moe, "activation_format", "fp8_row"),
    "unfused experts": lambda layer: setattr(layer.mlp.experts.moe, "fuse", False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_the_blocks_would_ignore_keeps_transformers_modules(tiny_model, change, layer_calls):
    model, inputs = patch(tiny_model("deepseek_v3")), batch("cpu", 8)
    CHANGES[change](model.model.layers[1])
    actual = logits_of(generate_in_graphs, model, *inputs, prompt=4)
    assert not layer_calls
    assert typical_error(actual, logits_of(eagerly, model, *inputs, prompt=4)) < FP16_LIMIT


def test_a_weight_that_changes_between_calls_is_followed(tiny_model, layer_calls):
    original, inputs = tiny_model("deepseek_v3"), batch("cpu", 8)
    model = patch(copy.deepcopy(original))
    logits_of(generate_in_graphs, model, *inputs, prompt=4)
    for each in (model, original):
        each.model.layers[0].self_attn.o_proj.weight.neg_()
    actual = logits_of(generate_in_graphs, model, *inputs, prompt=4)
    assert layer_calls and typical_error(actual, logits_of(eagerly, original, *inputs, prompt=4)) < FP16_LIMIT
