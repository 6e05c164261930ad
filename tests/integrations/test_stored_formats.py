"""Quantized checkpoints stay as stored. The oracles are their writers' libraries, and plain arithmetic."""

import copy
import json
import pickle
import re

import pytest
import torch
import transformers
from published import publish
from safetensors.torch import load_file, save_file

import moeyard as my
from moeyard.checkpoints.hub import open_checkpoint
from moeyard.checkpoints.writer import write_quantized
from moeyard.integrations.transformers import attention, load, patch
from moeyard.integrations.transformers.modules import AbsorbedLinear, PackedExperts, PackedLinear

IDS = torch.arange(1, 25).view(2, 12)
CPU = torch.device("cpu")
# Gate ends within a block of 128, and each matrix has a partial one.
CUT_BLOCKS = {"hidden_size": 192, "moe_intermediate_size": 160}
WHOLE_BLOCKS = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32}

pytestmark = pytest.mark.filterwarnings(
    "ignore:open this checkpoint with", "ignore:stored scales of", "ignore:only the config's settings"
)


def packed_weights(model):
    """Each packed weight, under the name that the unpatched model has for it."""
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear):
            found[f"{name}.weight"] = module.matrix.packed
        elif isinstance(module, PackedExperts):
            found |= {f"{name}.{key}_proj": getattr(module.moe, key).packed for key in ("gate_up", "down")}
    return found


def values_in(model):
    return {
        name: packed.unpack().dequantize().flatten(0, -2) for name, packed in packed_weights(model).items()
    }


def oracle_of(model, folder, values):
    """transformers' own model in fp32, from the tensors that a checkpoint stands for."""
    model.save_pretrained(folder)
    save_file(values, folder / "model.safetensors", {"format": "pt"})
    return type(model).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def last_steps(model):
    """The logits of a prefill, and of one decode step for the same tokens."""
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5]}
    return torch.stack(model.generate(IDS.to(model.device), **options, **forced).logits).cpu()


def assert_close(actual, expected, limit):
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median(dim=1).values.max() < limit


def assert_round_trips(model, folder):
    model.save_pretrained(folder)
    again = load(folder, device="cpu", dtype=model.dtype)
    torch.testing.assert_close(values_in(again), values_in(model), rtol=0, atol=0)
    assert torch.equal(last_steps(again), last_steps(model))


def as_deepseek_v4_names_it(name):
    """transformers saves most of the published names, and these few not."""
    for own, published in (("model.", ""), ("embed_tokens.", "embed."), ("hc_head.hc_", "hc_head_")):
        name = name.replace(own, published)
    return name


@pytest.mark.parametrize(
    ("name", "settings", "form", "formats"),
    [
        ("deepseek_v3", CUT_BLOCKS, "fp8_block", {"fp8_block", "fp8_group"}),
        ("deepseek_v32", {}, "fp8_block", {"fp8_block", "fp8_group"}),
        ("deepseek_v4", {}, "deepseek_v4", {"fp8_block", "mxfp4"}),
        ("mistral4", CUT_BLOCKS, "mistral", {"fp8_row"}),
        ("minimax_m2", {}, "nvfp4", {"nvfp4"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_published_form(tiny_model, tmp_path, device, name, settings, form, formats):
    model = tiny_model(name, torch.bfloat16, **settings)
    model.save_pretrained(tmp_path / "in")
    if name == "deepseek_v4":
        tensors = load_file(path := tmp_path / "in/model.safetensors")
        tensors = {as_deepseek_v4_names_it(key): value for key, value in tensors.items()}
        assert {"embed.weight", "head.weight", "hc_head_fn", "layers.1.ffn.gate.bias"} <= tensors.keys()
        assert {"layers.0.attn.wo_a.weight", "layers.0.ffn.experts.3.w3.weight"} <= tensors.keys()
        save_file(tensors, path)
    oracle = oracle_of(model, tmp_path / "oracle", publish(tmp_path / "in", form))
    loaded = load(tmp_path / "in", device=device)
    assert {packed.format for packed in packed_weights(loaded).values()} == formats
    plain = [key for key, value in loaded.named_parameters() if re.search(r"layers.*_proj(\.weight)?$", key)]
    assert all("compressor" in key or "indexer" in key for key in plain)
    for key, actual in values_in(loaded).items():
        assert torch.equal(actual.cpu(), oracle.get_parameter(key).flatten(0, -2)), key
    assert_close(last_steps(loaded), last_steps(oracle), 3e-2)  # four times bf16's step
    assert_round_trips(loaded.cpu(), tmp_path / "out")


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_block_fp8_as_transformers_writes_and_reads_it(tiny_model, tmp_path, scale_fmt):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = type(
        "Quantizer", (), {"quantization_config": transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)}
    )
    tiny_model("qwen3_moe", **WHOLE_BLOCKS | {"hidden_size": 256}).save_pretrained(
        tmp_path, save_original_format=False
    )
    tensors, expected = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if "_proj" in name]:
        tensors |= (parts := Fp8Quantize(quantizer).convert({name: tensors[name]}))
        values = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
        expected[name] = values.flatten(0, -2)
    save_file(tensors, tmp_path / "model.safetensors")
    loaded = load(tmp_path, device="cpu")
    assert {packed.format for packed in packed_weights(loaded).values()} == {"fp8_block"}
    torch.testing.assert_close(values_in(loaded), expected, rtol=0, atol=0)


def compress(folder, preset, **changes):
    """As compressed-tensors calibrates and stores each linear layer."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import utils

    scheme = library.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    packing = {"NVFP4": "nvfp4-pack-quantized", "W4A16": "pack-quantized"}.get(preset, "float-quantized")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        weight = tensors.pop(name)
        parts = {"weight": weight}
        rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        ends = (blocks.amin((1, 3)), blocks.amax((1, 3))) if args.strategy != "tensor" else weight.aminmax()
        if preset == "NVFP4":
            parts["weight_global_scale"] = utils.generate_gparam(*weight.aminmax())
        parts["weight_scale"], _ = utils.calculate_qparams(*ends, args, parts.get("weight_global_scale"))
        stored = library.BaseCompressor.get_value_from_registry(packing).compress(parts, scheme)
        tensors |= {name.removesuffix("weight") + key: value for key, value in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    settings = library.QuantizationConfig(config_groups={"all": scheme}, format=packing, ignore=["lm_head"])
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings.model_dump()}
    (folder / "config.json").write_text(json.dumps(config))


def decompressed(folder):
    """The checkpoint's tensors, with each matrix as compressed-tensors decodes it."""
    library = pytest.importorskip("compressed_tensors")
    config = library.QuantizationConfig(
        **json.loads((folder / "config.json").read_text())["quantization_config"]
    )
    tensors = {
        name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()
    }
    for stem in [name.removesuffix("weight_scale") for name in tensors if name.endswith("weight_scale")]:
        (scheme,) = (
            group
            for group in config.config_groups.values()
            if any(each == "Linear" or library.utils.match_name(stem[:-1], each) for each in group.targets)
        )
        parts = {
            name.removeprefix(stem): tensors.pop(name) for name in list(tensors) if name.startswith(stem)
        }
        compressor = library.BaseCompressor.get_value_from_registry(scheme.format or config.format)
        tensors[f"{stem}weight"] = compressor.decompress(parts, scheme)["weight"]
    return tensors


def assert_decodes_alike(loaded, model, folder):
    """That library rounds its products to 16 bits, which only for INT4 is part of the format."""
    oracle = oracle_of(model, folder.with_suffix(".oracle"), decompressed(folder))
    for name, actual in values_in(loaded).items():
        rtol = 0 if packed_weights(loaded)[name].format == "int4" else 2**-7
        torch.testing.assert_close(actual, oracle.get_parameter(name).flatten(0, -2), rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("preset", "changes", "format"),
    [
        ("FP8", {}, "fp8_row"),
        ("FP8_DYNAMIC", {}, "fp8_row"),
        ("FP8_BLOCK", {}, "fp8_block"),
        ("NVFP4", {}, "nvfp4"),
        ("W4A16", {"group_size": 32}, "int4"),
        ("W4A16", {"strategy": "channel", "group_size": None}, "int4"),
    ],
    ids=str,
)
def test_what_compressed_tensors_writes(tiny_model, tmp_path, preset, changes, format):
    model = tiny_model(
        "qwen3_moe", torch.bfloat16, num_hidden_layers=1, **WHOLE_BLOCKS | {"hidden_size": 256}
    )
    model.save_pretrained(tmp_path / "in")
    compress(tmp_path / "in", preset, **changes)
    loaded = load(tmp_path / "in", device="cpu")
    assert [packed.format for packed in packed_weights(loaded).values()] == [format] * 6
    assert_decodes_alike(loaded, model, tmp_path / "in")
    assert_round_trips(loaded, tmp_path / "out")
    assert_decodes_alike(loaded, model, tmp_path / "out")


@pytest.mark.parametrize("format", ["fp8_block", "fp8_row", "nvfp4", "int4"])
def test_patch_load_and_quantize_round_alike(tiny_model, tmp_path, format):
    model = tiny_model("qwen3_moe", num_hidden_layers=1, **CUT_BLOCKS)
    model.save_pretrained(tmp_path / "in")
    write_quantized(open_checkpoint(tmp_path / "in"), tmp_path / "out", format, CPU)
    patched = patch(copy.deepcopy(model), experts=format)
    for loaded in (load(tmp_path / "in", experts=format, device=CPU), load(tmp_path / "out", device=CPU)):
        torch.testing.assert_close(values_in(loaded), values_in(patched), rtol=0, atol=0)
    assert_round_trips(patched, tmp_path / "saved")
    settings = [open_checkpoint(tmp_path / name).config["quantization_config"] for name in ("out", "saved")]
    assert settings[0] == settings[1] and len(settings[0]["config_groups"]) == 1


@pytest.mark.parametrize("name", ["gpt_oss", "mixtral"])
def test_16_bit_experts_are_served_and_saved_as_they_are(tiny_model, tmp_path, name):
    model = tiny_model(name)
    patched = patch(copy.deepcopy(model), experts="fp16")
    assert_close(last_steps(patched), last_steps(model), 4e-3)
    patched.save_pretrained(tmp_path)
    read = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(read.state_dict(), model.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert torch.equal(
        last_steps(load(tmp_path, experts="fp16", device=CPU, dtype=model.dtype)), last_steps(patched)
    )


def test_converting_to_mxfp8_does_not_clip(tiny_model, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "in")
    tensors = load_file(path := tmp_path / "in/model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        codes = torch.randint(0x68, 0x78, tensors[name].shape, dtype=torch.uint8)  # 64 to 240
        codes[:, 1::2] -= 0x30
        tensors |= {name: codes.view(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((1, 1), 2.0**-12)}
    save_file(tensors, path)
    stored = values_in(load(tmp_path / "in", device=CPU))
    with pytest.warns(UserWarning, match=r"error of 0\.00%"):
        converted = load(tmp_path / "in", experts="mxfp8", device=CPU)
    torch.testing.assert_close(values_in(converted), stored, rtol=0, atol=0)
    reports = write_quantized(open_checkpoint(tmp_path / "in"), tmp_path / "out", "mxfp8", CPU)
    assert {report.error for report in reports} == {0}
    with pytest.warns(UserWarning, match=r"error of [1-9]\.\d+%"):
        load(tmp_path / "in", experts="mxfp8", rule="floor", device=CPU)


def test_a_rule_chooses_the_scales(tiny_model, tmp_path):
    model = tiny_model("qwen3_moe")
    down = model.model.layers[0].mlp.experts.down_proj.normal_()
    model.save_pretrained(tmp_path / "in")
    write_quantized(open_checkpoint(tmp_path / "in"), tmp_path / "out", "mxfp4", CPU, rule="ceil")
    loaded = (
        load(tmp_path / "in", experts="mxfp4", rule="ceil", device=CPU),
        load(tmp_path / "out", device=CPU),
    )
    for each in (*loaded, patch(model, rule="ceil")):
        scales = each.state_dict()["model.layers.0.mlp.experts.moe.down.scales"]
        assert torch.equal(scales, my.quantize(down, "mxfp4", rule="ceil").scales)


@pytest.fixture
def block_fp8(tiny_model, tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    publish(tmp_path, "fp8_block")
    return tmp_path


def test_activations_are_rounded_only_on_request(block_fp8):
    plain, rounding = (load(block_fp8, activation_format=each, device=CPU) for each in (None, "fp8_group"))
    x = torch.randn(3, 5, 96).bfloat16()
    for model, operand in ((plain, x), (rounding, my.quantize(x, "fp8_group"))):
        layer = model.model.layers[1]
        assert torch.equal(layer.self_attn.o_proj(x), my.gemm(operand, layer.self_attn.o_proj.matrix.packed))
        assert layer.mlp.experts.moe.activation_format == getattr(operand, "format", None)
    with pytest.raises(ValueError, match=r"activation_format is mxfp4, which fp8_.* weights do not take"):
        load(block_fp8, activation_format="mxfp4", device=CPU)


@pytest.mark.parametrize("way", ["load_state_dict", "update"])
def test_decoding_follows_a_packed_kv_b_proj(block_fp8, monkeypatch, way):
    model, decodes, decode = load(block_fp8, device=CPU), [], attention.mla_decode
    monkeypatch.setattr(attention, "mla_decode", lambda *args, **kw: decodes.append(1) or decode(*args, **kw))
    before, linear = last_steps(model), model.model.layers[0].self_attn.kv_b_proj
    assert isinstance(linear, AbsorbedLinear) and len(decodes) == 2
    if way == "update":
        weight = linear.matrix.packed.unpack()
        weight.scales.mul_(2)
        linear.matrix.packed.update(weight)
    else:
        state = model.state_dict()
        state["model.layers.0.self_attn.kv_b_proj.matrix.scales"] *= 2
        model.load_state_dict(state)
    doubled = last_steps(model)
    linear.register_forward_hook(lambda _, x, y: y)
    with pytest.warns(RuntimeWarning, match="kv_b_proj has a forward hook"):
        assert_close(doubled, last_steps(model), 3e-2)
    assert (doubled - before).norm() > 0.1 * before.norm()
    assert torch.equal(linear.half().matrix.plain, linear.matrix.packed.unpack().dequantize(torch.half))


def test_a_copy_of_packed_layers_computes_the_same(block_fp8):
    model = load(block_fp8, device=CPU)
    assert torch.equal(last_steps(pickle.loads(pickle.dumps(model))), last_steps(model))


def test_a_weight_that_cannot_stay_packed_is_reported(tiny_model, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    values = publish(tmp_path, "fp8_block", re.compile("embed_tokens"))
    with pytest.warns(UserWarning, match=r"rounded to torch\.bfloat16: model\.embed_tokens\.weight"):
        loaded = load(tmp_path, device=CPU)
    assert torch.equal(loaded.model.embed_tokens.weight, values["model.embed_tokens.weight"].bfloat16())


def test_e5m2_with_float_scales_is_converted_only_on_request(tiny_model, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= {name: (4 * tensors[name]).to(torch.float8_e5m2), f"{name}_scale": torch.tensor(0.25)}
    save_file(tensors, path)
    with pytest.raises(ValueError, match=r"e5m2 experts.*converted only on request"):
        load(tmp_path, device=CPU)
    with pytest.warns(UserWarning, match=r"converted to mxfp8_e5m2, .* 0\.00%"):
        load(tmp_path, experts="mxfp8_e5m2", device=CPU)
