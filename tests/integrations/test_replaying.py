"""`generate` with one graph a token. Off a GPU the step that would be captured runs eagerly."""

import copy
import json
import warnings
import weakref
from unittest import mock

import pytest
import torch
import transformers
from recording import Recording
from stepping import batch, cache_keyword, eagerly, logits_of, typical_error
from typer.testing import CliRunner

from moeyard.bench.generate import bytes_read, random_model
from moeyard.bench.vllm import presets
from moeyard.cli.bench import bench
from moeyard.integrations.transformers import capturing, patch, static_steps
from moeyard.integrations.transformers.building import narrow_fp32_norms
from moeyard.integrations.transformers.replaying import generate_in_graphs

EAGERLY = "decodes without a CUDA graph"
FAMILIES = [
    *(
        "deepseek_v2",
        "deepseek_v3",
        "glm4_moe_lite",
        "mistral4",
        "deepseek_v32",
        "glm_moe_dsa",
        "deepseek_v4",
    ),
    *("glm4_moe", "gpt_oss", "granitemoe", "minimax_m2", "mixtral", "qwen3_moe", "qwen3_5_moe_text"),
]
CASES = [(name, 3) for name in FAMILIES] + [(name, 0) for name in ("deepseek_v3", "deepseek_v32", "gpt_oss")]
TRUE_WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
V4_HAS_A_STATIC_CACHE = hasattr(transformers.cache_utils, "StaticCompressedLayer")

pytestmark = pytest.mark.filterwarnings(f"error:.*{EAGERLY}", "error:attention stays with transformers")


@pytest.fixture
def runnable(tiny_model):
    def build(name, **settings):
        if name != "deepseek_v4":
            return tiny_model(name, **settings)
        if not V4_HAS_A_STATIC_CACHE:
            pytest.skip("this transformers has no static cache for deepseek_v4")
        narrow_fp32_norms(model := tiny_model(name, torch.bfloat16, **settings), torch.bfloat16)
        return model

    return build


@pytest.fixture
def small_caches(monkeypatch):
    """A cache then has room for only as many new tokens as came before."""
    monkeypatch.setattr(static_steps, "LEAST_ROOM", 1)


@pytest.fixture
def recordings(monkeypatch):
    """For each capture, an entry for each replay. Recording is slow, so only the first and sixth have one."""
    captures = []

    def recorded(step, device):
        def replay():
            if len(replays) not in (0, 5) or len(captures) > 1:
                replays.append(None)
                return step()
            with Recording().started() as recording, capturing.ScalarsOnDevice():
                replays.append(recording)
                return step()

        step()
        captures.append(replays := [])
        return replay

    monkeypatch.setattr(static_steps, "captured", recorded)
    return captures


@pytest.mark.parametrize(("name", "padding"), CASES)
def test_a_familys_steps_are_right_and_could_be_replayed(runnable, name, padding, small_caches, recordings):
    model, inputs = runnable(name), batch("cpu", 18, padding)  # which is past each window, and each top-k
    expected = logits_of(eagerly, model, *inputs, prompt=6)
    actual = logits_of(generate_in_graphs, patch(model), *inputs, prompt=6)
    assert typical_error(actual, expected) < 10 * torch.finfo(model.dtype).eps
    assert [len(replays) for replays in recordings] == [6, 5]
    first, *_, last = recordings[0]
    assert first.syncs == []
    assert [pair for pair in zip(first.launches, last.launches, strict=True) if pair[0] != pair[1]][:1] == []


def test_the_recording_sees_what_a_graph_cannot_hold():
    x = torch.ones(3)

    def record(step):
        with Recording().started() as recording:
            step()
        return recording

    for step in (x.tolist, x.nonzero, lambda: x[x > 0], lambda: x[[0]], lambda: torch.tensor(0.0)):
        assert record(step).syncs
    assert record(lambda: x + 1).launches == record(lambda: x + 1).launches != record(lambda: x + 2).launches
    assert record(x.neg).launches != record(x.clone().neg).launches


@pytest.mark.parametrize(("padding", "page_size"), [(0, 64), (3, 1)])
def test_mla_reads_whole_pages_without_padding(tiny_model, padding, page_size, decodes, recordings):
    logits_of(generate_in_graphs, patch(tiny_model("mistral4")), *batch("cpu", 7, padding), prompt=5)
    assert {cache.shape[1] for cache in decodes} == {page_size}
    sorts = [name for name, *_ in recordings[0][0].launches if "sort" in name]
    assert len(sorts) == bool(padding)  # once for all layers


class Collected(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


SETTINGS = {
    "greedy": {},
    "sampled": {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.3},
    "several samples": {"do_sample": True, "num_return_sequences": 2},
    "one token": {"max_new_tokens": 1},
}


def streamed(generate, model, ids, mask, **settings):
    torch.manual_seed(1)
    options = {"attention_mask": mask, "max_new_tokens": 10, "streamer": (stream := Collected())} | settings
    return generate(model, ids, **options).tolist(), stream, torch.rand(1, device=ids.device).item()


@pytest.mark.parametrize("case", SETTINGS)
def test_gives_the_tokens_of_generate(tiny_model, case, small_caches):
    given = (
        patch(tiny_model("deepseek_v3"), kv_cache="fp8" if case == "greedy" else None),
        *batch("cpu", 5, 3),
    )
    expected = streamed(eagerly, *given, **SETTINGS[case])
    assert streamed(generate_in_graphs, *given, **SETTINGS[case]) == expected


def test_requests_end_one_by_one_as_in_generate(tiny_model, device):
    given = patch(tiny_model("deepseek_v3", **TRUE_WIDTHS).to(device)), *batch(device, 5, padding=3)
    endless, *_ = streamed(eagerly, *given, do_sample=True)
    settings = {"do_sample": True, "eos_token_id": [endless[0][5], endless[1][8], endless[2][10]]}
    expected = streamed(eagerly, *given, **settings)
    assert streamed(generate_in_graphs, *given, **settings) == expected
    assert 6 < len(expected[0][0]) < 15 and set(expected[0][0][6:]) == {0}  # the first is padded


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text"])
def test_a_prompt_of_one_token(tiny_model, name, small_caches):
    model, inputs = patch(tiny_model(name)), batch("cpu", 5)
    expected = logits_of(eagerly, model, *inputs, prompt=1)
    assert typical_error(logits_of(generate_in_graphs, model, *inputs, prompt=1), expected) < 1e-2


def test_a_full_caches_graph_ends_before_the_next_is_captured(tiny_model, small_caches, monkeypatch):
    graphs, alive = weakref.WeakSet(), []

    def captured(step, device):
        alive.append(len(graphs))
        graphs.add(replay := lambda: step())
        return replay

    monkeypatch.setattr(static_steps, "captured", captured)
    logits_of(generate_in_graphs, patch(tiny_model("mixtral")), *batch("cpu", 7), prompt=2)
    assert alive == [0, 0]


def assert_falls_back(model, reason, **settings):
    given = model, *batch(model.device, 5, padding=3)
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = streamed(generate_in_graphs, *given, do_sample=True, **settings)
    (message,) = (str(each.message) for each in caught if EAGERLY in str(each.message))
    assert reason in message and actual == streamed(eagerly, *given, do_sample=True, **settings)


def test_a_cache_that_counts_on_the_host_falls_back(tiny_model, monkeypatch):
    monkeypatch.setattr(static_steps, "_WITHOUT_WINDOW", {})
    assert_falls_back(patch(tiny_model("gpt_oss")), "changes cache.layers[0].cumulative_length_int")


def test_ranks_in_step_fall_back(tiny_model):
    model, (ids, mask) = patch(tiny_model("mixtral")), batch("cpu", 5)
    with (
        mock.patch.object(type(model), "_sample", return_value=ids) as loop,
        pytest.warns(RuntimeWarning, match=f"mixtral {EAGERLY}.*its ranks agree"),
    ):
        generate_in_graphs(model, ids, attention_mask=mask, max_new_tokens=2, synced_gpus=True)
    assert loop.call_args.kwargs["synced_gpus"]


@pytest.mark.parametrize(
    "setting",
    [{"prefill_chunk_size": 2}, {"use_cache": False}, {"inputs_embeds": torch.ones(3, 5, 64).half()}],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_needs_transformers_loop_falls_back(tiny_model, setting):
    assert_falls_back(patch(tiny_model("mixtral")), *setting, **setting)


def test_a_cache_that_is_given_is_used(tiny_model):
    model, (ids, mask) = patch(tiny_model("mixtral")), batch("cpu", 5)
    given = {cache_keyword(model): (cache := transformers.DynamicCache(config=model.config))}
    with pytest.warns(RuntimeWarning, match=f"{EAGERLY}.* is set"):
        generate_in_graphs(model, ids, attention_mask=mask, max_new_tokens=2, **given)
    assert cache.get_seq_length() == 6


def test_another_kind_of_search_does_not_become_a_greedy_one(tiny_model):
    model, (ids, mask) = patch(tiny_model("mixtral")), batch("cpu", 5)
    model.generation_config.update(penalty_alpha=0.6, top_k=4)
    with pytest.warns(RuntimeWarning, match="contrastive"), pytest.raises(ValueError, match="Contrastive"):
        generate_in_graphs(model, ids, attention_mask=mask, max_new_tokens=2)


@pytest.mark.skipif(V4_HAS_A_STATIC_CACHE, reason="this transformers has a static cache for deepseek_v4")
def test_a_family_without_a_static_cache_falls_back(tiny_model):
    narrow_fp32_norms(model := tiny_model("deepseek_v4", torch.bfloat16), torch.bfloat16)
    assert_falls_back(patch(model), "static cache")


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(0) or replay(graph))
    return graphs


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "padding"), CASES)
def test_replays_one_graph_a_token(runnable, name, padding, device, small_caches, replays):
    is_mla = name in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")
    model, inputs = runnable(name, **TRUE_WIDTHS if is_mla else {}), batch("cpu", 18, padding)
    expected = logits_of(eagerly, model, *inputs, prompt=6)
    on_gpu = patch(copy.deepcopy(model).to(device)), *(each.to(device) for each in inputs)
    actual = logits_of(generate_in_graphs, *on_gpu, prompt=6)
    assert typical_error(actual.cpu(), expected) < 10 * torch.finfo(model.dtype).eps
    assert len(replays) == 11


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_falls_back(tiny_model, device, replays):
    model = patch(tiny_model("mixtral").to(device))
    model.model.norm.register_forward_hook(lambda _, x, y: y * bool(y.any()))
    assert_falls_back(model, "synchronizing")
    assert not replays and torch.cuda.get_sync_debug_mode() == 0


def test_the_benchmark_times_both_sides_beside_the_floor(tiny_config, monkeypatch):
    settings = tiny_config("deepseek_v3", num_hidden_layers=3, **TRUE_WIDTHS).to_dict()
    monkeypatch.setitem(presets.MODELS, "moonlight", settings)
    result = CliRunner().invoke(
        bench, ["generate", "--case", "2,5", "--steps", "3", "--json"], catch_exceptions=False
    )
    (timing,) = json.loads(result.stdout)["timings"]
    assert (timing["batch"], timing["context"]) == (2, 5) and timing["error"] < 2e-2

    model = random_model(settings, "mxfp4", torch.device("cpu"))
    one_expert = 3 * 64 * 32 * 17 / 32  # half a byte a weight, and a scale for each 32
    more = bytes_read(model, presets.Case(2, 5)) - bytes_read(model, presets.Case(1, 5))
    assert more == pytest.approx(2 * one_expert + 3 * 5 * 576 * 2, rel=0.05)
    assert len({layer.mlp.experts.moe.down.packed_data.data_ptr() for layer in model.model.layers[1:]}) == 2
