"""Further families, multimodal wrappers and unlisted families, each against transformers' own model."""

import copy
import inspect
import json
import re
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.moe import use_experts_implementation

from moeyard.checkpoints.hub import open_checkpoint
from moeyard.integrations.transformers import load, patch
from moeyard.integrations.transformers.building import narrow_fp32_norms
from moeyard.integrations.transformers.interface import experts_modules
from moeyard.integrations.transformers.modules import PackedExperts

IDS = torch.arange(1, 41).view(2, 20)
OPTIONS = {"device": "cpu", "dtype": torch.float16}

pytestmark = pytest.mark.filterwarnings("ignore:open this checkpoint with")


def steps(model):
    """The logits of a prefill's last token and of each decode step, with the cache that the model makes."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    ids = IDS.to(model.device)
    outputs = [model(ids[:, :15], use_cache=True)]
    for position in range(15, ids.shape[1]):
        cache = next(value for value in outputs[-1].values() if isinstance(value, transformers.Cache))
        outputs.append(model(ids[:, position, None], use_cache=True, **{keyword: cache}))
    return torch.stack([output.logits[:, -1] for output in outputs], dim=1)


def assert_close(actual, expected):
    """In the median token, since rounding may send the odd one to another expert."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.median() < 4 * torch.finfo(actual.dtype).eps


def reloaded(model, folder):
    """from_pretrained keeps some tensors in fp32, and from_config does not."""
    model.save_pretrained(folder)
    read = type(model).from_pretrained(folder, dtype=model.dtype).requires_grad_(False)
    narrow_fp32_norms(read, model.dtype)  # or DeepSeek-V4 does not run in transformers 5.17
    return read


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_patch_load_and_save(tiny_model, further_family, tmp_path, decodes):
    dtype = (
        torch.bfloat16 if further_family == "deepseek_v4" else torch.float16
    )  # transformers' fails in fp16
    original = reloaded(tiny_model(further_family, dtype), tmp_path / "plain")
    # Rounded index keys would choose other tokens, which test_sparse_models.py allows for.
    expected, patched = steps(original), patch(copy.deepcopy(original), indexer=None)
    assert {type(module) for module in experts_modules(patched).values()} == {PackedExperts}
    assert_close(actual := steps(patched), expected)
    assert bool(decodes) == (further_family == "mistral4")  # sparse attention is not dense MLA

    with warnings.catch_warnings(action="error", category=UserWarning):
        plain = load(tmp_path / "plain", device="cpu", dtype=dtype, indexer=None)
    # Without a cache, sparse attention too is transformers' own.
    assert torch.equal(plain(IDS, use_cache=False).logits, original(IDS, use_cache=False).logits)
    patched.save_pretrained(tmp_path / "packed")
    assert torch.equal(steps(load(tmp_path / "packed", device="cpu", dtype=dtype, indexer=None)), actual)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mistral4", "deepseek_v4"])
def test_on_the_gpu(tiny_model, name, tmp_path, device):
    expected = steps(reloaded(tiny_model(name, torch.bfloat16), tmp_path).to(device))
    assert_close(steps(load(tmp_path, experts="bf16")), expected)


def test_deepseek_v4_has_no_cache_of_ours(tiny_model):
    with pytest.raises(ValueError, match="stays with transformers"):
        patch(tiny_model("deepseek_v4"), kv_cache="fp8")


def test_kimi_k2_is_built_as_deepseek_v3(tiny_model, tmp_path, decodes):
    expected = steps(reloaded(tiny_model("deepseek_v3"), tmp_path))
    edit_config(tmp_path, lambda config: config.update(model_type="kimi_k2", auto_map={"AutoConfig": "a.B"}))
    assert_close(steps(load(tmp_path, experts="fp16", **OPTIONS)), expected)
    assert decodes


SMALL_TOWER = {"hidden_size": 32, "intermediate_size": 32}
WRAPPERS = {
    "kimi_k25": (
        "deepseek_v3",
        {"num_hidden_layers": 1, "num_attention_heads": 2, "pos_emb_height": 4, "pos_emb_width": 4},
        {"projection_hidden_size": 32},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16},
        {},
    ),
    "mistral3": (
        "mistral4",
        {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
        {},
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_multimodal_wrapper(tiny_model, tiny_config, wrapper, tmp_path, decodes):
    family, tower, settings = WRAPPERS[wrapper]
    parts = {"text_config": tiny_config(family).to_dict(), "vision_config": SMALL_TOWER | tower}
    config = transformers.AutoConfig.for_model(wrapper, **parts, **settings)
    original = reloaded(tiny_model(config), tmp_path / "plain")
    # Rounded index keys would choose other tokens, which test_sparse_models.py allows for.
    expected, patched = steps(original), patch(copy.deepcopy(original), indexer=None)
    assert_close(actual := steps(patched), expected)
    assert bool(decodes) == (wrapper != "qwen3_5_moe")
    patched.save_pretrained(tmp_path / "packed")
    if wrapper == "kimi_k25":  # as it is published
        edit_config(tmp_path / "packed", lambda config: config["text_config"].update(model_type="kimi_k2"))

    with pytest.warns(UserWarning, match="no place for these tensors"):
        assert_close(steps(load(tmp_path / "packed", **OPTIONS)), expected)
    whole = load(tmp_path / "packed", multimodal=True, **OPTIONS)
    assert type(whole).__name__ == type(original).__name__ and torch.equal(steps(whole), actual)
    for tensors in (lambda model: model.state_dict(), lambda model: dict(model.named_buffers())):
        torch.testing.assert_close(tensors(whole), tensors(patched), rtol=0, atol=0)


def test_layers_that_draft_tokens_may_count_from_zero(tiny_model, tmp_path):
    original = reloaded(tiny_model("qwen3_5_moe_text"), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    drafts = {re.sub(r".*layers\.1", "mtp.layers.0", k): -v for k, v in tensors.items() if "layers.1." in k}
    save_file(drafts | tensors, tmp_path / "model.safetensors")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert torch.equal(load(tmp_path, **OPTIONS)(IDS).logits, original(IDS).logits)


def in_transformers(function):
    function.__module__ = "transformers.models.novel"
    return function


@pytest.mark.parametrize(
    "gate",
    [
        lambda gate, up: torch.nn.functional.gelu(gate) * up,
        lambda gate, up: torch.nn.functional.silu(up) * gate,
        lambda gate, up: torch.nn.functional.silu(gate.clamp(max=30)) * up,
        lambda gate, up: torch.nn.functional.silu(gate) * up * 1.05,
    ],
    ids=["gelu", "up first", "a limit that no attribute tells", "a factor"],
)
def test_experts_that_compute_something_else_are_refused(tiny_model, gate):
    @in_transformers
    def forward(self, x, ids, weights):
        rows = torch.einsum("th,tknh->tkn", x, self.gate_up_proj[ids])
        return torch.einsum("tki,tkhi,tk->th", gate(*rows.chunk(2, -1)), self.down_proj[ids], weights)

    model = tiny_model("olmoe")
    experts = model.model.layers[1].mlp.experts
    experts.__class__ = use_experts_implementation(type("Novel", (type(experts),), {"forward": forward}))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts is a Novel, whose results differ"):
        patch(model)


def test_experts_with_further_weights_are_refused(tiny_model):
    model = tiny_model("olmoe")
    model.model.layers[0].mlp.experts.norm = torch.nn.LayerNorm(64)
    with pytest.raises(ValueError, match=r"also has norm\.weight"):
        patch(model)


def test_the_trial_leaves_torchs_generator_alone(tiny_model):
    model, state = tiny_model("olmoe"), torch.get_rng_state()
    patch(model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama", "num_experts": 4}, "model_type 'llama'; expected one of"),
        (
            {"model_type": "novel", "num_experts": 4},
            "model_type 'novel', which transformers .* does not have",
        ),
        ({"model_type": "deepseek_v4"}, "only in torch.bfloat16"),
        ({"model_type": "nemotron_h", "n_routed_experts": 4}, "has no gate matrices"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_family_is_refused_before_its_weights_travel(config, message, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    hub = inspect.getmodule(open_checkpoint)
    monkeypatch.setattr(hub, "_download", lambda *args, **options: tmp_path)
    monkeypatch.setattr(hub, "_download_weights", lambda *args: pytest.fail("weights were asked for"))
    with pytest.raises(ValueError, match=message):
        load("owner/name", **OPTIONS)
