"""What only a GPU shows: compiled and captured steps, padding rows, and stock vLLM's own kernels."""

import pytest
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

pytestmark = [pytest.mark.vllm, pytest.mark.hopper]
MXFP4 = {"quantization": "online", "quantization_config": {"moe": {"weight": "mxfp4", "activation": None}}}
LENGTHS = (3, 17, 40, 64, 65, 130, 200, 9, 31, 77, 300)  # batches of 11, 7 and 3 are padded to a graph's size
COUNTING = {"worker_extension_cls": "vllm_counting.Counting", "count_kernels": True}
CASES = {
    "plain": {"max_num_batched_tokens": 256},
    "fp8 cache": {"kv_cache_dtype": "fp8"},
    "mtp": {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
    "ngram": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}},
}


@pytest.mark.parametrize("case", CASES)
def test_we_agree_with_stock_as_closely_as_it_does_with_float32(launch, tmp_path, case):
    model = random_model(
        "deepseek_v3", num_attention_heads=16, num_key_value_heads=16, moe_intermediate_size=384
    )
    folder, step = save(model, tmp_path / "model"), generating(*LENGTHS)
    if case == "mtp":
        add_draft_layer(folder)
    options = MXFP4 | CASES[case] | {"moe_backend": "humming", "disable_log_stats": False}
    waits = (
        launch(folder, [step], **options, **COUNTING),
        launch(folder, [step], {"MOEYARD_VLLM": ""}, **options),
    )
    result, stock_result = (wait() for wait in waits)
    assert "serves experts in" in result["line"] and "(MLA decode" in result["line"]
    assert any(call["is_captured"] for call in result["layer_calls"][0])
    assert result["kernels"]["after"] == result["kernels"]["ready"]
    if "speculative_config" in options:
        assert result["metrics"]["vllm:spec_decode_num_accepted_tokens"] > 0
    (ours,), (stock,) = result["outputs"], stock_result["outputs"]
    exact = replayed(model, stock)
    apart, stock_error = distance(ours, stock, exact), distance(stock, exact, ours)
    our_error = distance(ours, exact, stock)
    print(f"{case}: from stock {apart:.4f}; from float32: stock {stock_error:.4f}, ours {our_error:.4f}")
    assert apart <= stock_error


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_graphs_follow_a_reload_and_no_kernel_loads_late(launch, tmp_path, format):
    models = [random_model("deepseek_v3", seed) for seed in (0, 1)]
    first, second = (
        save(model, tmp_path / str(index), "compressed-tensors", format) for index, model in enumerate(models)
    )
    step = generating(*LENGTHS)
    result = launch(first, [step, {"reload": str(second)}, step], count_kernels=True)()
    assert "linear in 18 layers" in result["line"]
    assert result["kernels"]["after"] == result["kernels"]["ready"]
    for model, outputs in zip(models, result["outputs"], strict=True):
        assert_matches(model, outputs)


def test_block_fp8_is_as_close_to_float32_as_stock_and_no_kernel_loads_late(launch, tmp_path):
    """Prefill rounds its activations, and decode does not. Stock vLLM takes only whole blocks."""
    model = random_model(
        "deepseek_v3", num_attention_heads=16, num_key_value_heads=16, moe_intermediate_size=384
    )
    folder, step = save(model, tmp_path / "model", "fp8", "fp8_block"), generating(*LENGTHS)
    waits = launch(folder, [step], count_kernels=True), launch(folder, [step], {"MOEYARD_VLLM": ""})
    result, stock_result = (wait() for wait in waits)
    for part in ("experts in 2", "linear in 18"):
        assert f"{part} layers (fp8_block as stored" in result["line"]
    assert result["kernels"]["after"] == result["kernels"]["ready"]
    (ours,), (stock,) = result["outputs"], stock_result["outputs"]
    our_error, stock_error = (distance(each, replayed(model, each)) for each in (ours, stock))
    print(f"from float32: stock {stock_error:.4f}, ours {our_error:.4f}")
    assert our_error < 1.5 * stock_error


@pytest.mark.parametrize(
    ("stored", "format", "coarser"),  # E4M3 activations beside bf16 ones
    [("modelopt", "nvfp4", 1), ("compressed-tensors", "int4", 1), ("compressed-tensors", "fp8_row", 16)],
)
def test_other_published_formats_run_as_stored_in_graphs(launch, tmp_path, stored, format, coarser):
    model = random_model("deepseek_v3")
    result = launch(
        save(model, tmp_path / "model", stored, format), [generating(*LENGTHS)], count_kernels=True
    )()
    for part in ("experts in 2", "linear in 18"):
        assert f"{part} layers ({format} as stored" in result["line"]
    assert result["kernels"]["after"] == result["kernels"]["ready"]
    assert_matches(model, *result["outputs"], coarser=coarser)


def test_vllm_sizes_the_cache_and_no_kernel_loads_late(launch, tmp_path):
    """To size it, vLLM captures graphs on a small cache before our attention has warmed up."""
    model = random_model("deepseek_v3")
    folder = save(model, tmp_path / "model", "compressed-tensors")
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.5, "max_model_len": -1}
    result = launch(folder, [generating(*LENGTHS)], count_kernels=True, **options)()
    assert result["kernels"]["after"] == result["kernels"]["ready"]
    assert_matches(model, *result["outputs"])


@pytest.mark.parametrize(
    ("family", "cache", "coarser"),  # E4M3 beside bf16
    [("glm_moe_dsa", "auto", 1), ("glm_moe_dsa", "fp8_ds_mla", 16), ("deepseek_v32", "auto", 1)],
)
def test_sparse_attention_in_graphs(launch, tmp_path, monkeypatch, family, cache, coarser):
    from vllm.utils.import_utils import has_deep_gemm

    if not has_deep_gemm():
        pytest.skip("vLLM builds no sparse model without DeepGEMM")
    model = random_model(family)
    options = {"kv_cache_dtype": cache, "max_num_batched_tokens": 256}
    result = launch(save(model, tmp_path / "model"), [generating(*LENGTHS)], count_kernels=True, **options)()
    assert "attention in 2 layers (sparse MLA" in result["line"]
    assert result["kernels"]["after"] == result["kernels"]["ready"]
    round_index_products(model, monkeypatch)
    assert_matches(model, *result["outputs"], coarser=coarser)


def test_a_request_has_the_same_bits_in_any_batch(launch, tmp_path):
    model, together = random_model("deepseek_v3"), generating(*LENGTHS)
    alone = {name: values[5:6] for name, values in together.items()}
    folder, invariant = save(model, tmp_path / "model", "compressed-tensors"), {"VLLM_BATCH_INVARIANT": "1"}
    outputs, (single,) = launch(folder, [together, alone], invariant, enable_prefix_caching=False)()[
        "outputs"
    ]
    assert single["logprobs"] == outputs[5]["logprobs"]
    assert_matches(model, outputs)


@pytest.mark.parametrize(
    ("family", "heads", "case"),
    [
        ("deepseek_v3", 16, "plain"),
        ("deepseek_v3", 32, "block fp8"),  # heads enough for kv_b_proj to stay in fp8
        ("deepseek_v3", 16, "eager"),
        ("deepseek_v2", 16, "graphs"),
        ("glm4_moe_lite", 20, "graphs"),
    ],
)
def test_whole_layers_are_as_close_to_float32_as_the_other_parts(launch, tmp_path, family, heads, case):
    """The plain case has no query latent, and its graphs must follow a reload."""
    if family == "glm4_moe_lite":
        pytest.importorskip("cutlass", reason="vLLM builds no float32 router on Hopper without CuTe DSL")
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "moe_intermediate_size": 384}
    sizes |= {"q_lora_rank": None} if case == "plain" else {}
    stored, step = ("fp8", "fp8_block") if case == "block fp8" else (), generating(*LENGTHS)
    models = [random_model(family, seed, **sizes) for seed in range(1 + (case == "plain"))]
    folder, *others = (save(model, tmp_path / str(index), *stored) for index, model in enumerate(models))
    steps = [step, *(each for other in others for each in ({"reload": str(other)}, step))]
    options = ({} if stored else MXFP4) | CASES.get(case, {}) | {"enforce_eager": case == "eager"}
    waits = (
        launch(folder, steps, **options, **COUNTING),
        launch(folder, steps, {"MOEYARD_VLLM": "experts,attention,linear"}, **options),
    )
    result, without = (wait() for wait in waits)
    assert "layers in 3 layers (decode steps" in result["line"]
    assert any(call["is_captured"] != (case == "eager") for call in result["layer_calls"][0])
    assert result["kernels"]["after"] == result["kernels"]["ready"]
    for model, *runs in zip(models, result["outputs"], without["outputs"], strict=True):
        our_error, other_error = (distance(each, replayed(model, each)) for each in runs)
        print(f"{case}: from float32: without layers {other_error:.4f}, with {our_error:.4f}")
        assert our_error < 1.5 * other_error
