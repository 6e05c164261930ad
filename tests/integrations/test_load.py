"""Checkpoints are written by transformers, and then respelled by hand as each publisher has them."""

import codecs
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import moeyard as my
from moeyard.checkpoints.hub import open_checkpoint
from moeyard.checkpoints.writer import write_quantized
from moeyard.integrations.transformers import load, patch
from moeyard.integrations.transformers.modules import PackedLinear

IDS = torch.arange(1, 25).view(2, 12)
OPTIONS = {"device": "cpu", "dtype": torch.float16}


def respell(folder, respelled):
    """`respelled(name, tensor)` gives the tensors that take the place of one."""
    path = folder / "model.safetensors"
    tensors = {
        new: part.clone() for item in load_file(path).items() for new, part in respelled(*item).items()
    }
    save_file(tensors, path)


def assert_same_model(loaded, expected):
    assert torch.equal(loaded(IDS).logits, expected(IDS).logits)


def from_pretrained(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)


@pytest.mark.parametrize("original_names", [True, False])
def test_gives_what_transformers_loads_and_patch_packs(tiny_model, family, tmp_path, original_names):
    tiny_model(family).save_pretrained(tmp_path, max_shard_size="100KB", save_original_format=original_names)
    expected = from_pretrained(tmp_path)
    assert_same_model(load(tmp_path, **OPTIONS), expected)
    assert_same_model(load(tmp_path, experts="mxfp4", **OPTIONS), patch(expected))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_reads_what_quantize_writes(tiny_model, family, tmp_path, format):
    tiny_model(family).save_pretrained(tmp_path / "in")
    write_quantized(open_checkpoint(tmp_path / "in"), tmp_path / "out", format, torch.device("cpu"))
    assert_same_model(
        load(tmp_path / "out", **OPTIONS), patch(from_pretrained(tmp_path / "in"), experts=format)
    )


def test_gpt_oss_blocks_as_transformers_decodes_them(tiny_model, tmp_path):
    model = tiny_model("gpt_oss")
    model.save_pretrained(tmp_path)
    published = {}

    def as_blocks(name, tensor):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: tensor}
        experts, columns, rows = tensor.shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
        published[name] = blocks.flatten(2), scales
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    respell(tmp_path, as_blocks)
    loaded = load(tmp_path, **OPTIONS)
    experts, state = loaded.model.layers[1].mlp.experts, loaded.state_dict()
    for part, stored in zip(
        ("data", "scales"), published["model.layers.1.mlp.experts.gate_up_proj"], strict=True
    ):
        expected = torch.cat((stored[:, ::2], stored[:, 1::2]), dim=1)
        assert torch.equal(state[f"model.layers.1.mlp.experts.moe.gate_up.{part}"], expected)
    inputs = torch.randn(5, 64).half() * 4, torch.tensor([[0, 3]] * 5), torch.rand(5, 2).half()
    actual, expected = experts(*inputs).float(), model.model.layers[1].mlp.experts(*inputs).float()
    assert (actual - expected).norm() / expected.norm() < 5e-3


def deepseek_v4(stem, q):
    for old, new in (
        ("model.", ""),
        ("mlp", "ffn"),
        ("gate_proj", "w1"),
        ("up_proj", "w3"),
        ("down_proj", "w2"),
    ):
        stem = stem.replace(old, new)
    return {f"{stem}.weight": q.data.view(torch.int8), f"{stem}.scale": q.scales.view(torch.float8_e8m0fnu)}


SPELLINGS = {
    "compressed-tensors": lambda stem, q: {f"{stem}.weight_packed": q.data, f"{stem}.weight_scale": q.scales},
    "quark": lambda stem, q: {f"{stem}.weight": q.data, f"{stem}.weight_scale": q.scales},
    "deepseek-v4": deepseek_v4,
}


def quantizing(pattern, spelling):
    def respelled(name, tensor):
        if not re.search(pattern, name):
            return {name: tensor}
        return SPELLINGS[spelling](name.removesuffix(".weight"), my.quantize(tensor, "mxfp4", rule="ceil"))

    return respelled


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_published_mxfp4_arrives_bit_for_bit(tiny_model, tmp_path, spelling):
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    respell(tmp_path, quantizing(r"\.experts\.", spelling))
    state = load(tmp_path, **OPTIONS).state_dict()
    for name in ("gate_up", "down"):
        # Quantizing again would choose other scales, since these came from another rule.
        stored = my.quantize(getattr(model.model.layers[1].mlp.experts, f"{name}_proj"), "mxfp4", rule="ceil")
        assert torch.equal(state[f"model.layers.1.mlp.experts.moe.{name}.data"], stored.data)
        assert torch.equal(state[f"model.layers.1.mlp.experts.moe.{name}.scales"], stored.scales)


def test_quantized_linear_layers_stay_packed(tiny_model, tmp_path):
    model = tiny_model("deepseek_v3", attention_bias=True)
    model.save_pretrained(tmp_path)
    pattern = r"proj(_with_mqa)?\.weight$"
    respell(tmp_path, quantizing(pattern, "compressed-tensors"))
    for name, weight in model.named_parameters():
        if re.search(pattern, name) or name.endswith("proj"):
            weight.copy_(my.quantize(weight, "mxfp4", rule="ceil").dequantize())
    loaded = load(tmp_path, **OPTIONS)
    assert isinstance(loaded.model.layers[0].self_attn.o_proj, PackedLinear)
    assert torch.equal(loaded.generate(IDS, max_new_tokens=4), model.generate(IDS, max_new_tokens=4))


def test_block_fp8_is_converted_on_request(tiny_model, tmp_path):
    tiny_model("qwen3_moe", moe_intermediate_size=160).save_pretrained(tmp_path)
    values = {}

    def as_block_fp8(name, tensor):
        if not name.endswith("proj.weight"):
            return {name: tensor}
        data = (100 * torch.randn(tensor.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = torch.rand([-(-size // 128) for size in tensor.shape]) / 100
        values[name] = data.float() * torch.kron(scales, torch.ones(128, 128))[: len(data), : data.shape[1]]
        return {name: data, f"{name}_scale_inv": scales}

    respell(tmp_path, as_block_fp8)
    with pytest.warns(UserWarning, match=r"converted to mxfp8, with a relative L2 error of [23]\.\d+%"):
        layer = load(tmp_path, experts="mxfp8", **OPTIONS).model.layers[0]
    expected = my.quantize(
        values["model.layers.0.mlp.experts.2.down_proj.weight"], "mxfp8", rule="rceil"
    ).dequantize()
    assert torch.equal(layer.mlp.experts.moe.down.packed.unpack().dequantize()[2], expected)
    assert torch.equal(layer.self_attn.q_proj.weight, values["model.layers.0.self_attn.q_proj.weight"].half())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(tiny_model, tmp_path, encoding):
    model = tiny_model("mixtral")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    for path in tmp_path.glob("*.json"):
        path.write_bytes(codecs.encode(path.read_text().replace("\n", "\r\n"), encoding))
    loaded = load(tmp_path, experts="mxfp4", **OPTIONS)
    assert loaded.generation_config.max_new_tokens == 7
    assert_same_model(loaded, patch(model))


def test_a_language_model_inside_a_larger_config(tiny_model, tmp_path):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    inner = json.loads((tmp_path / "config.json").read_text())
    inner["quantization_config"] = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "wrapper", "text_config": inner}))
    respell(tmp_path, lambda name, tensor: {f"language_model.{name}": tensor})
    assert_same_model(load(tmp_path, experts="mxfp4", **OPTIONS), patch(model))


@pytest.mark.parametrize(
    ("dropped", "settings", "message"),
    [
        ("model.norm.weight", {}, "model.safetensors: the tensor 'model.norm.weight' is missing"),
        (r"experts\.3\.", {}, "layer 0 has 3 experts, but config.json says 4"),
        (r"experts\.1\.w3", {}, r"experts\.1\.w3\.weight' is missing"),
        ("^$", {"intermediate_size": 32}, r"are \[64, 96\], but config.json says \[64, 32\]"),
        ("^$", {"vocab_size": 50}, r"holds shape \[97, 64\], but config.json needs \[50, 64\]"),
        ("^$", {"hidden_act": "SILU"}, "does not know the hidden_act 'SILU'"),
        ("^$", {"num_experts_per_tok": 5}, "num_experts_per_tok 5; expected 1 to 4"),
        ("^$", {"hidden_size": "wide"}, "config.json: transformers refuses it"),
    ],
)
def test_weights_that_do_not_fit_the_config(tiny_model, tmp_path, dropped, settings, message):
    tiny_model("mixtral").save_pretrained(tmp_path)
    respell(tmp_path, lambda name, tensor: {} if re.search(dropped, name) else {name: tensor})
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(ValueError, match=message) as raised:
        load(tmp_path, experts="mxfp4", **OPTIONS)
    assert "\n" not in str(raised.value)


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def without_its_head(model, folder):
    model.model.save_pretrained(folder)


def with_only_the_tied_head(model, folder):
    model.save_pretrained(folder)
    respell(folder, lambda name, tensor: {"lm_head.weight" if "embed_tokens" in name else name: tensor})


def in_float64(model, folder):
    model.double().save_pretrained(folder)


def under_another_name(model, folder):
    model.save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(transformers_weights="tuned.safetensors"))


def with_a_stale_index(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")

    def spoil(index):
        shards = index["weight_map"]
        del shards["model.norm.weight"]
        shards["lm_head.weight"] = shards["model.embed_tokens.weight"] = max(shards.values())

    edit_json(folder / "model.safetensors.index.json", spoil)


def with_sampling_in_the_config(model, folder):
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", lambda config: config.update(repetition_penalty=1.5))


@pytest.mark.parametrize(
    "save",
    [
        without_its_head,
        with_only_the_tied_head,
        in_float64,
        under_another_name,
        with_a_stale_index,
        with_sampling_in_the_config,
    ],
)
def test_opens_what_from_pretrained_opens(tiny_model, tmp_path, save):
    save(tiny_model("qwen3_moe", tie_word_embeddings=True), tmp_path)
    loaded, expected = load(tmp_path, **OPTIONS), from_pretrained(tmp_path)
    assert_same_model(loaded, expected)
    assert loaded.generation_config.repetition_penalty == expected.generation_config.repetition_penalty


@pytest.mark.parametrize("settings", [{"hidden_act": "gelu"}, {"mlp_only_layers": [0, 1]}], ids=str)
def test_experts_that_are_not_packed_may_be_of_any_kind(tiny_model, tmp_path, settings):
    tiny_model("qwen3_moe", **settings).save_pretrained(tmp_path)
    assert_same_model(load(tmp_path, **OPTIONS), from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("file", "message"),
    [("generation_config.json", "not valid JSON"), ("adapter_config.json", "not applied")],
)
def test_a_file_that_is_not_used_is_reported(tiny_model, tmp_path, file, message):
    tiny_model("mixtral").save_pretrained(tmp_path)
    (tmp_path / file).write_text("{")
    with pytest.warns(UserWarning, match=f"{file}.*{message}"):
        load(tmp_path, **OPTIONS)


def save_with(model, folder, *names):
    model.save_pretrained(folder)
    extras = dict.fromkeys(names, torch.ones(64))
    respell(folder, lambda name, tensor: {name: tensor} | (extras if name == "lm_head.weight" else {}))


@pytest.mark.parametrize(
    "name",
    [
        "self_attn.o_proj.input_rotation",
        "self_attn.o_proj.bias",
        "self_attn.o_proj.lora_A.weight",
        "mlp.gate.bias",
    ],
)
def test_a_tensor_that_would_change_one_of_the_models_modules(tiny_model, tmp_path, name):
    save_with(tiny_model("qwen3_moe"), tmp_path, f"model.layers.1.{name}")
    with pytest.raises(ValueError, match=f"{name}' belongs to a weight"):
        load(tmp_path, **OPTIONS)


def test_tensors_of_other_modules_are_reported(tiny_model, tmp_path):
    expected = ["model.layers.2.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    save_with(tiny_model("deepseek_v3"), tmp_path, "v_head.weight", "model.layers.3.norm.weight", *expected)
    edit_json(tmp_path / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    with pytest.warns(UserWarning, match=r"these tensors: model\.layers\.3\.norm\.weight, v_head\.weight$"):
        load(tmp_path, **OPTIONS)


def test_a_layer_of_mixed_formats_is_rounded_only_on_request(tiny_model, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    respell(tmp_path, quantizing(r"experts\.\d+\.down_proj", "quark"))
    with pytest.raises(ValueError, match=r"float and mxfp4 experts.*converted only on request"):
        load(tmp_path, **OPTIONS)


def test_settings_that_are_not_applied_are_reported(tiny_model, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "novelty": 3}
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings))
    with pytest.warns(UserWarning, match="not applied: activation_scheme, novelty"):
        load(tmp_path, **OPTIONS)


def test_two_ranks_with_unequal_batches(tiny_model, tmp_path, sharded_logits):
    tiny_model("granitemoe", torch.bfloat16).save_pretrained(tmp_path / "model")
    batches = [torch.randint(97, (2, 150)), torch.randint(97, (1, 1))]  # the first needs two dispatches
    whole = load(tmp_path / "model", experts="mxfp4", device="cpu", batch_invariant=True)
    all_experts = whole.state_dict()["model.layers.0.block_sparse_moe.experts.moe.down.data"]
    results = sharded_logits(tmp_path / "model", batches)
    for ids, (logits, held), own in zip(batches, results, all_experts.chunk(2), strict=True):
        assert torch.equal(logits, whole(ids).logits.float())
        assert torch.equal(held, own)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_loads_onto_the_gpu(tiny_model, family, tmp_path, device):
    tiny_model(family).save_pretrained(tmp_path)
    loaded = load(tmp_path, experts="mxfp4", dtype=torch.float16)
    expected, ids = patch(from_pretrained(tmp_path).to(device)), IDS.to(device)
    assert torch.equal(loaded.generate(ids, max_new_tokens=4), expected.generate(ids, max_new_tokens=4))


def test_batch_invariant_without_packed_experts_is_reported(tiny_model, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="batch_invariant is not applied") as caught:
        load(tmp_path, batch_invariant=True, **OPTIONS)
    assert caught[0].filename == __file__
