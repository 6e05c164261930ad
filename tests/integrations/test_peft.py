"""PEFT's adapters on a patched model are honoured or refused."""

import copy
from types import SimpleNamespace

import pytest
import torch
from stepping import FP16_LIMIT, batch, stepwise_logits, typical_error

from moeyard.integrations.transformers import patch

REFUSAL = r"targets model\.layers\.1\.mlp\.experts\.(0\.)?down_proj, which is packed"

pytestmark = pytest.mark.filterwarnings("ignore:target_parameters=")


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def test_a_config_that_names_packed_experts_is_refused(tiny_model):
    model = patch(tiny_model("deepseek_v3"))
    model.peft_config = {"router": SimpleNamespace(target_parameters=["gate.weight"])}
    with pytest.raises(ValueError, match=f"'new' {REFUSAL}"):
        model.peft_config = {"new": SimpleNamespace(target_parameters=["experts.down_proj"])}
    assert list(model.peft_config) == ["router"]


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["o_proj"], "target_parameters": ["experts.down_proj"]},
        {"target_modules": ["down_proj"]},  # which the shared expert has too, so PEFT does not even warn
    ],
)
def test_an_adapter_for_packed_experts_is_refused(tiny_model, tmp_path, peft, targets):
    model = tiny_model("deepseek_v3")
    peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**targets)).save_pretrained(tmp_path)
    for attach in (
        lambda model: peft.get_peft_model(model, peft.LoraConfig(**targets)),
        lambda model: model.add_adapter(peft.LoraConfig(**targets)),
        lambda model: model.load_adapter(str(tmp_path)),
    ):
        with pytest.raises(ValueError, match=REFUSAL):
            attach(patch(copy.deepcopy(model)))


def test_a_further_adapter_for_packed_experts_is_refused_until_it_is_deleted(tiny_model, peft):
    model = peft.get_peft_model(patch(tiny_model("deepseek_v3")), peft.LoraConfig(target_modules=["o_proj"]))
    tokens = torch.arange(5)[None]
    expected = model(tokens).logits
    model.add_adapter("further", peft.LoraConfig(target_modules=["down_proj"]))
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match=f"'further' {REFUSAL}"):
            each(tokens)
    model.delete_adapter("further")
    assert torch.equal(model(tokens).logits, expected)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["q_b_proj", "shared_experts.down_proj"]},
        {"target_modules": ["layers.0.mlp.down_proj"]},
    ],
)
def test_an_adapter_for_other_layers_is_honoured(tiny_model, peft, targets):
    model, inputs = tiny_model("deepseek_v3"), batch("cpu", 12)
    unchanged, patched = stepwise_logits(model, *inputs, prefill=5), patch(copy.deepcopy(model))
    for each in (model, patched):
        torch.manual_seed(1)
        peft.inject_adapter_in_model(peft.LoraConfig(**targets, init_lora_weights=False), each).eval()
    expected = stepwise_logits(model, *inputs, prefill=5)
    assert typical_error(stepwise_logits(patched, *inputs, prefill=5), expected) < FP16_LIMIT
    assert typical_error(unchanged, expected) > 10 * FP16_LIMIT
