"""Autocast, gradients and the default device, around a model that is patched or loaded."""

import contextlib
import copy
import warnings

import pytest
import torch
from ep_rounds import AMBIENT_STATES
from published import publish
from stepping import batch, stepwise_logits, typical_error

from moeyard.integrations.transformers import load, patch
from moeyard.integrations.transformers.building import narrow_fp32_norms

CPU = torch.device("cpu")
BF16_LIMIT = 3e-2  # four times its step

pytestmark = pytest.mark.filterwarnings("ignore:only the config's settings", "ignore:open this checkpoint")


@pytest.fixture
def block_fp8(tiny_model, tmp_path):
    tiny_model("deepseek_v3", torch.bfloat16).save_pretrained(tmp_path / "fp8")
    publish(tmp_path / "fp8", "fp8_block")
    return tmp_path / "fp8"


@pytest.mark.parametrize("state", AMBIENT_STATES)
def test_patching_saving_and_loading_in_a_state_give_the_usual_model(tiny_model, tmp_path, state):
    model, inputs = tiny_model("gpt_oss", torch.bfloat16), batch(CPU, 4)
    expected = patch(copy.deepcopy(model), experts="int4")(*inputs).logits
    model.save_pretrained(tmp_path / "plain")
    with AMBIENT_STATES[state](CPU):
        patch(model, experts="int4").save_pretrained(tmp_path / "packed")
        loaded = [load(tmp_path / name, experts="int4", device=CPU) for name in ("plain", "packed")]
    assert all(torch.equal(each(*inputs).logits, expected) for each in (model, *loaded))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_packed_linears", [False, True])
def test_a_model_runs_under_autocast(tiny_model, block_fp8, dtype, has_packed_linears):
    model = load(block_fp8, device=CPU) if has_packed_linears else patch(tiny_model("deepseek_v3").bfloat16())
    inputs = batch(CPU, 12)
    expected = stepwise_logits(model, *inputs, prefill=5)
    with (
        torch.autocast("cpu", dtype),
        warnings.catch_warnings(action="error"),
        contextlib.nullcontext() if dtype == model.dtype else pytest.warns(RuntimeWarning, match="autocast"),
    ):
        assert typical_error(stepwise_logits(model, *inputs, prefill=5), expected) < BF16_LIMIT


@pytest.mark.parametrize(
    ("name", "experts", "tokens", "owner"),
    [
        ("mixtral", "mxfp4", 4, "PackedExperts"),
        ("deepseek_v3", None, 4, "Attention"),
        ("deepseek_v3", None, 1, "Attention"),
        ("deepseek_v32", None, 4, "Attention"),
        ("deepseek_v4", None, 4, "Attention"),
    ],
)
def test_a_backward_pass_raises_where_it_would_be_wrong(tiny_model, name, experts, tokens, owner):
    narrow_fp32_norms(model := tiny_model(name, torch.bfloat16), torch.bfloat16)
    ids = batch(CPU, tokens)[0]
    expected = patch(model, experts=experts)(ids).logits
    logits = model.requires_grad_()(ids).logits
    assert torch.equal(logits, expected)
    with pytest.raises(RuntimeError, match=f"{owner} ran on moeyard's kernels, which have no gradients"):
        logits.sum().backward()


@pytest.mark.parametrize(("name", "experts"), [("mixtral", "mxfp4"), ("deepseek_v3", None)])
def test_a_compiled_backward_pass_raises_too(tiny_model, name, experts):
    model, ids = patch(tiny_model(name, first_k_dense_replace=2), experts=experts), batch(CPU, 4)[0]
    expected = model(ids).logits
    logits = torch.compile(model.requires_grad_(), backend="aot_eager", fullgraph=True)(ids).logits
    assert torch.equal(logits, expected)
    with pytest.raises(RuntimeError, match="ran on moeyard's kernels, which have no gradients"):
        logits.sum().backward()


def test_a_packed_linear_layer_refuses_only_the_gradients_that_pass_through_it(block_fp8):
    model, x = load(block_fp8, device=CPU), torch.ones(1, 64, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(RuntimeError, match="PackedLinear ran on"):
        model.model.layers[0].mlp.up_proj(x).sum().backward()
    weight = model.model.norm.weight.requires_grad_()
    model.model(batch(CPU, 4)[0]).last_hidden_state.sum().backward()
    assert weight.grad.any()
