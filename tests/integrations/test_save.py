"""`save_pretrained` on a model with packed weights."""

import copy
import gc
import json
import pickle
import re
import warnings
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.torch_version import TorchVersion

import moeyard as my
from moeyard.checkpoints.hub import open_checkpoint
from moeyard.checkpoints.writer import write_quantized
from moeyard.integrations.transformers import load, patch

IDS = torch.arange(1, 25).view(2, 12)
OPTIONS = {"device": "cpu", "dtype": torch.float16}

pytestmark = pytest.mark.filterwarnings("ignore:open this checkpoint with")


def assert_loads_as(folder, model):
    assert torch.equal(load(folder, **OPTIONS)(IDS).logits, model(IDS).logits)


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
def test_round_trips(tiny_model, family, tmp_path, format):
    model = patch(tiny_model(family), experts=format)
    names = list(model.state_dict())
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_loads_as(tmp_path, model)
    assert list(model.state_dict()) == names and not hasattr(model.config, "quantization_config")


def test_writes_what_quantize_writes(tiny_model, family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "plain")
    write_quantized(open_checkpoint(tmp_path / "plain"), tmp_path / "quantized", "mxfp4", torch.device("cpu"))
    patch(model).save_pretrained(tmp_path / "saved")
    saved, quantized = (
        load_file(*(tmp_path / name).glob("*.safetensors")) for name in ("saved", "quantized")
    )
    torch.testing.assert_close(saved, quantized, rtol=0, atol=0)
    assert settings_in(tmp_path / "saved") == settings_in(tmp_path / "quantized")


def test_from_pretrained_reads_it_or_a_warning_says_not(tiny_model, family, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny_model(family, torch.bfloat16)
    with warnings.catch_warnings(record=True, action="always") as warned:
        patch(copy.deepcopy(model)).save_pretrained(tmp_path)
    if family in ("granitemoe", "gpt_oss"):
        assert any("from_pretrained would fill" in str(each.message) for each in warned)
    elif TorchVersion(transformers.__version__) >= "5.27":
        read = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
        name = "model.layers.1.mlp.experts.gate_up_proj"
        assert torch.equal(read.get_parameter(name), model.get_parameter(name))


@pytest.mark.parametrize(
    ("name", "format", "fault"),
    [
        ("mixtral", "nvfp4", "drop its experts' global scales"),
        ("granitemoe", "mxfp4", "fill its experts at random"),
        ("gpt_oss", "int4", "fill its experts at random"),
    ],
)
def test_from_pretrained_raises_where_it_would_misread(tiny_model, tmp_path, name, format, fault):
    model = tiny_model(name)
    model.save_pretrained(tmp_path / "plain")
    with pytest.warns(UserWarning, match=fault):
        write_quantized(open_checkpoint(tmp_path / "plain"), tmp_path / "quantized", format, model.device)
    with pytest.warns(UserWarning, match=fault):
        patch(model, experts=format).save_pretrained(tmp_path / "saved")
    pytest.importorskip("compressed_tensors")
    for folder in (tmp_path / "quantized", tmp_path / "saved"):
        assert_loads_as(folder, model)
        with pytest.raises(ValueError, match="open them with moeyard"):
            transformers.AutoModelForCausalLM.from_pretrained(folder)
    with pytest.warns(UserWarning, match="were converted"):
        load(tmp_path / "saved", experts="fp16", **OPTIONS).save_pretrained(tmp_path / "saved")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").dtype == torch.float16


@pytest.fixture
def mixed(tiny_model, tmp_path):
    """One layer's experts in MXFP4, the other's in 16 bits, and a linear layer in MXFP8."""
    tiny_model("qwen3_moe", attention_bias=True).save_pretrained(tmp_path / "in")
    tensors = load_file(tmp_path / "in/model.safetensors")
    for name in list(tensors):
        if found := re.search(r"(0\.mlp\.experts.*|1\.self_attn\.o_proj)\.weight", name):
            q = my.quantize(tensors[name], "mxfp4" if "experts" in found[1] else "mxfp8")
            tensors |= {name: q.data, f"{name}_scale": q.scales}
    save_file(tensors, tmp_path / "in/model.safetensors")
    return load(tmp_path / "in", **OPTIONS)


def test_each_layer_keeps_its_format(mixed, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    mixed.save_pretrained(tmp_path / "out", state_dict=mixed.state_dict())
    assert_loads_as(tmp_path / "out", mixed)
    groups = library.QuantizationConfig(**settings_in(tmp_path / "out")).config_groups.values()
    for name, tensor in load_file(tmp_path / "out/model.safetensors").items():
        stem, _, last = name.rpartition(".")
        bits = [
            g.weights.num_bits for g in groups if any(library.utils.match_name(stem, t) for t in g.targets)
        ]
        if last in ("weight", "weight_packed"):
            assert bits == {torch.uint8: [4], torch.float8_e4m3fn: [8]}.get(tensor.dtype, [])


def save_as_a_state_dict(model, folder):
    """What `save_pretrained` wrote in release 0.1."""
    type(model).__mro__[3].save_pretrained(model, folder)
    assert any(name.endswith("moe.down.data") for name in load_file(folder / "model.safetensors"))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e5m2"])
def test_a_saved_state_dict_opens(tiny_model, family, tmp_path, format):
    model = patch(tiny_model(family), experts=format)
    save_as_a_state_dict(model, tmp_path)
    assert_loads_as(tmp_path, model)


def test_a_saved_state_dict_with_packed_linear_layers_opens(mixed, tmp_path):
    save_as_a_state_dict(mixed, tmp_path / "out")
    assert_loads_as(tmp_path / "out", mixed)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_too(tiny_model, tmp_path, duplicate):
    model = patch(tiny_model("mixtral"))
    duplicate(model).save_pretrained(tmp_path)
    assert settings_in(tmp_path)["format"] == "mxfp4-pack-quantized"
    assert open_checkpoint(tmp_path).config["architectures"] == ["MixtralForCausalLM"]
    assert_loads_as(tmp_path, model)


def test_a_model_that_is_dropped_frees_its_weights_at_once(tiny_model):
    gc.disable()
    try:
        model = weakref.ref(patch(tiny_model("mixtral")))
        assert model() is None
    finally:
        gc.enable()


def test_one_rank_does_not_save_its_share(tiny_model, tmp_path):
    model = patch(tiny_model("mixtral"))
    model.model.layers[0].mlp.experts.sharding = object()
    with pytest.raises(ValueError, match="only its share"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_saves_from_the_gpu(tiny_model, tmp_path, device):
    model = patch(tiny_model("gpt_oss").to(device))
    model.save_pretrained(tmp_path)
    assert torch.equal(
        load(tmp_path, dtype=torch.float16)(IDS.to(device)).logits, model(IDS.to(device)).logits
    )


def test_no_upload_starts_before_the_config_is_whole(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        transformers.PreTrainedModel, "save_pretrained", lambda *_, **__: pytest.fail("it saved")
    )
    with (
        pytest.warns(UserWarning, match="at random"),
        pytest.raises(ValueError, match=r"call model\.push_to_hub"),
    ):
        patch(tiny_model("granitemoe")).save_pretrained(tmp_path, push_to_hub=True)
