"""The plugin in the real engine, against transformers. They run on a CPU, and on a GPU if there is one."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download
from small_checkpoints import (
    add_draft_layer,
    assert_matches,
    distance,
    generating,
    random_model,
    replayed,
    round_index_products,
    save,
)

pytestmark = pytest.mark.vllm
two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
ONLINE = {"quantization": "online", "quantization_config": {"moe": {"weight": "mxfp4", "activation": None}}}
WITHOUT_LAYERS = {"MOEYARD_VLLM": "experts,attention,linear"}
COUNTING = {"worker_extension_cls": "vllm_counting.Counting"}


@pytest.fixture(scope="module")
def deepseek():
    return random_model("deepseek_v3")


def test_one_rank_with_chunks_a_cached_prefix_and_a_reload(launch, deepseek, tmp_path):
    other = random_model("deepseek_v3", seed=1)
    step, reloaded = generating(3, 41, 150), save(other, tmp_path / "other", "compressed-tensors")
    steps = [step, step, {"reload": str(reloaded)}, step]
    result = launch(
        save(deepseek, tmp_path / "model", "compressed-tensors"),
        steps,
        WITHOUT_LAYERS,
        max_num_batched_tokens=64,
    )()
    assert result["line"].startswith(
        "serves experts in 2 layers (mxfp4 as stored, 16-bit activations in place"
    )
    assert "attention in 3 layers (MLA decode, 16-bit cache); linear in 18 layers" in result["line"]
    first, again, after = result["outputs"]
    assert again[2]["cached"] == 128
    for model, outputs in ((deepseek, first), (deepseek, again), (other, after)):
        assert_matches(model, outputs)
    assert distance(after, replayed(deepseek, after)) > 10 * distance(after, replayed(other, after))


def test_whole_layers_with_a_draft_chunks_a_cached_prefix_and_a_reload(launch, tmp_path):
    """As in Moonlight: no query latent, and only the experts are quantized."""
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}
    settings = {"q_lora_rank": None, "rope_parameters": yarn | {"mscale": 1.0, "mscale_all_dim": 0.7}}
    model, other = (random_model("deepseek_v3", seed, **settings) for seed in (0, 1))
    for name, tensor in other.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
    step = generating(3, 41, 150)
    steps = [
        step,
        step,
        {"reload": str(save(other, tmp_path / "other"))},
        step,
        {"reverse_experts": True},
        step,
    ]
    options = ONLINE | COUNTING | {"max_num_batched_tokens": 64, "enforce_eager": False}
    options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
    add_draft_layer(folder := save(model, tmp_path / "model"))
    result = launch(folder, steps, **options)()
    assert (
        "linear in 15 layers (bf16 as stored, 16-bit activations); layers in 3 layers (decode"
        in result["line"]
    )
    assert {call["tokens"] for call in result["layer_calls"][0]} >= {3, 6}
    assert "layers in 1 layer (it is a draft's" in result["line"]
    first, again, after, moved = result["outputs"]
    assert again[2]["cached"] >= 64
    for each, outputs in ((model, first), (model, again), (other, after), (other, moved)):
        assert_matches(each, outputs)


@pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs four GPUs, or none")
def test_whole_layers_in_block_fp8_on_two_stages_of_two_ranks(launch, tmp_path):
    model = random_model("deepseek_v3", intermediate_size=512, moe_intermediate_size=256)
    options = COUNTING | {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    result = launch(save(model, tmp_path / "model", "fp8", "fp8_block"), [generating(5, 40)], **options)()
    assert len(result["layer_calls"]) == 4 and all(len(calls) >= 10 for calls in result["layer_calls"])
    assert_matches(model, *result["outputs"])


@two_ranks
@pytest.mark.parametrize("stored", ["compressed-tensors", None])
def test_two_tensor_parallel_ranks_cut_blocks(launch, deepseek, tmp_path, stored):
    options = {} if stored else ONLINE
    result = launch(
        save(deepseek, tmp_path / "model", stored), [generating(5, 70)], tensor_parallel_size=2, **options
    )()
    assert "serves experts in 2 layers" in result["line"]
    assert_matches(deepseek, *result["outputs"])


@two_ranks
def test_block_fp8_on_two_ranks_that_cut_blocks_and_a_reload(launch, deepseek, tmp_path):
    other, step = random_model("deepseek_v3", seed=1), generating(5, 40)
    first, second = (
        save(model, tmp_path / name, "fp8", "fp8_block") for name, model in (("a", deepseek), ("b", other))
    )
    result = launch(first, [step, {"reload": str(second)}, step], tensor_parallel_size=2)()
    assert result["line"].startswith(
        "serves experts in 2 layers (fp8_block as stored, 16-bit activations up to"
    )
    assert "linear in 3 layers (fp8_group as stored" in result["line"]  # each gate_up_proj
    assert_matches(deepseek, result["outputs"][0])
    assert_matches(other, result["outputs"][1])


@two_ranks
def test_two_ranks_share_the_experts_in_a_spawned_engine(launch, deepseek, tmp_path):
    spawned = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    options = {
        "tensor_parallel_size": 2,
        "enable_expert_parallel": True,
        "expert_placement_strategy": "round_robin",
    }
    result = launch(save(deepseek, tmp_path / "model", "quark"), [generating(5, 70)], spawned, **options)()
    assert "serves experts in 2 layers (mxfp4 as stored" in result["line"]
    assert_matches(deepseek, *result["outputs"])


@two_ranks
def test_two_pipeline_stages_in_float16_which_layers_declines(launch, deepseek, tmp_path):
    folder = save(deepseek, tmp_path / "model", "compressed-tensors")
    result = launch(folder, [generating(5, 70)], pipeline_parallel_size=2, dtype="float16", **COUNTING)()
    assert result["log"].count("serves experts in 1 layer (mxfp4") == 2
    assert result["log"].count("(vLLM rescales the residual in float16)") == 2
    assert result["layer_calls"] == [[], []]
    assert_matches(deepseek, *result["outputs"])


def on_two_data_parallel_ranks(launch, folder, port, parts, **options):
    ranks = []
    for rank, step in enumerate((generating(9, 70, 4), generating(20, seed=1))):  # the second goes idle
        variables = {"MOEYARD_VLLM": parts, "VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_DP_SIZE": "2"}
        variables |= {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)}
        variables |= {"VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_DP_MASTER_PORT": str(port)}
        ranks.append(launch(folder, [step], variables, enable_expert_parallel=True, **options))
    return [wait() for wait in ranks]


@pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs four GPUs, or none")
def test_tokens_that_tensor_parallel_ranks_split_are_dispatched(launch, tmp_path, free_port):
    """Not on DeepSeek, where vLLM's own layers mistake half of a step of one token for all of it."""
    model = random_model("gpt_oss", num_local_experts=8)
    folder = save(model, tmp_path / "model", "gpt-oss")
    results = on_two_data_parallel_ranks(launch, folder, free_port, "1", tensor_parallel_size=2)
    assert all("4 ranks" in result["line"] for result in results)
    # The second rank alone has only four steps at which no router all but ties.
    assert_matches(model, [output for result in results for output in result["outputs"][0]])


@two_ranks
@pytest.mark.parametrize("parts", ["1", "dispatch", "experts,linear"])
def test_two_data_parallel_ranks(launch, deepseek, tmp_path, free_port, parts):
    folder = save(deepseek, tmp_path / "model", None if parts == "dispatch" else "compressed-tensors")
    for result in on_two_data_parallel_ranks(launch, folder, free_port, parts):
        served, _, _ = result["line"].partition("vLLM keeps")
        assert ("dispatch in 2 layers" in served) == (parts != "experts,linear")
        assert ("experts in 2 layers" in served) == (parts != "dispatch")
        assert_matches(deepseek, *result["outputs"])


def test_gpt_oss_as_it_is_published_and_with_its_experts_moved(launch, tmp_path):
    model = random_model("gpt_oss")
    result = launch(
        save(model, tmp_path / "model", "gpt-oss"),
        [generating(5, 40), {"reverse_experts": True}, generating(5, 40, seed=1)],
    )()
    assert result["line"].startswith("serves experts in 2 layers (mxfp4 as stored, 16-bit activations).")
    assert "attention in 2 layers (it is not MLA)" in result["line"]
    for outputs in result["outputs"]:
        assert_matches(model, outputs)


def test_nvfp4_from_modelopt_and_with_its_experts_moved(launch, deepseek, tmp_path):
    step = generating(5, 40)
    result = launch(
        save(deepseek, tmp_path / "model", "modelopt", "nvfp4"), [step, {"reverse_experts": True}, step]
    )()
    for part in ("experts in 2", "linear in 18"):
        assert f"{part} layers (nvfp4 as stored" in result["line"]
    for outputs in result["outputs"]:
        assert_matches(deepseek, outputs)


def test_online_quantization_with_small_pages_and_a_reload(launch, deepseek, tmp_path):
    other, step = random_model("deepseek_v3", seed=1), generating(5, 40)
    steps = [step, {"reload": str(save(other, tmp_path / "other"))}, step]
    result = launch(save(deepseek, tmp_path / "model"), steps, quantization="mxfp8", block_size=8)()
    for part in ("experts in 2", "linear in 18"):
        assert f"{part} layers (mxfp8 quantized as they load" in result["line"]
    assert "linear in 1 layer (the head)" in result["line"]
    assert_matches(deepseek, result["outputs"][0])
    assert_matches(other, result["outputs"][1])


def test_16_bit_experts_of_another_family_and_a_reload(launch, tmp_path):
    models, step = [random_model("glm4_moe", seed) for seed in (0, 1)], generating(5, 40)
    first, second = (save(model, tmp_path / str(index)) for index, model in enumerate(models))
    result = launch(first, [step, {"reload": str(second)}, step])()
    assert result["line"].startswith("serves experts in 2 layers (bf16 as stored, 16-bit activations).")
    for model, outputs in zip(models, result["outputs"], strict=True):
        assert_matches(model, outputs)


def test_fp8_rows_alone_while_attention_is_off(launch, deepseek, tmp_path):
    folder = save(deepseek, tmp_path / "model", "compressed-tensors", "fp8_row")
    result = launch(folder, [generating(5, 40)], {"MOEYARD_VLLM": "experts,linear"})()
    assert "linear in 18 layers (fp8_row as stored, fp8_row activations)" in result["line"]
    assert "vLLM keeps attention in 3 layers (not in MOEYARD_VLLM)" in result["line"]
    # E4M3 rounds an activation 16 times as coarsely as bf16 does.
    assert_matches(deepseek, *result["outputs"], coarser=16)


def test_a_request_through_vllm_serve(serve, deepseek, tmp_path):
    (prompt,) = generating(30)["prompts"]
    options = "--skip-tokenizer-init", "--return-tokens-as-token-ids"
    post, server = serve(save(deepseek, tmp_path / "model", "compressed-tensors"), *options)
    request = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "logprobs": 10, "return_token_ids": True}
    (choice,) = post("completions", request)["choices"]
    steps = choice["logprobs"]["top_logprobs"]
    logprobs = [
        [(int(name.removeprefix("token_id:")), value) for name, value in step.items()] for step in steps
    ]
    assert server.start_up_line.startswith("serves experts in 2 layers")
    assert_matches(deepseek, [{"prompt": prompt, "tokens": choice["token_ids"], "logprobs": logprobs}])


@pytest.mark.model
@pytest.mark.timeout(1800)
def test_granite_answers_through_vllm_serve(serve):
    folder = snapshot_download(
        "ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    post, server = serve(
        folder, "--quantization=online", f"--quantization-config={json.dumps(ONLINE['quantization_config'])}"
    )
    question = {"role": "user", "content": "What is the capital of France?"}
    (choice,) = post("chat/completions", {"messages": [question], "max_tokens": 10, "temperature": 0})[
        "choices"
    ]
    assert server.start_up_line.startswith("serves experts in 24 layers (mxfp4")
    assert "Paris" in choice["message"]["content"]


def test_without_the_switch_nothing_is_imported(launch, deepseek, tmp_path):
    result = launch(save(deepseek, tmp_path / "model"), [generating(5)], {"MOEYARD_VLLM": ""})()
    assert result["imported"] == ["moeyard_vllm"]
    assert result["line"] is None


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_attention_in_chunks_and_steps(launch, tmp_path, monkeypatch, family):
    model = random_model(family)
    result = launch(save(model, tmp_path / "model"), [generating(5, 70)], max_num_batched_tokens=64)()
    assert "attention in 2 layers (sparse MLA, 16-bit cache)" in result["line"]
    round_index_products(model, monkeypatch)
    assert_matches(model, *result["outputs"])
