"""Single layers of vLLM under the plugin: what they load, and what they decline."""

import functools
import itertools

import pytest
import torch
from small_checkpoints import quantization_settings

import moeyard as my
from moeyard.moe.samples import LAYER_LIMIT
from moeyard.runtime.accuracy import worst_row_error

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(torch.cuda.is_available(), reason="they run on a CPU")]
FP8_ROWS = quantization_settings("compressed-tensors", "fp8_row")
MXFP4 = quantization_settings("compressed-tensors", "mxfp4")
FP8_BLOCKS = quantization_settings("fp8", "fp8_block")
NVFP4 = quantization_settings("modelopt", "nvfp4")


def int4_with(**changes):
    settings = quantization_settings("compressed-tensors", "int4")
    settings["config_groups"]["all"]["weights"] = settings["config_groups"]["all"]["weights"] | changes
    return settings


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("source", ["online", "reload"])
def test_a_padded_shard_gets_every_expert(start_worker, monkeypatch, source, rank):
    """vLLM ends a layer's load when its loaders have copied as many values as the layer holds."""
    worker = start_worker(quantization="mxfp8") if source == "online" else start_worker(MXFP4)
    from vllm.model_executor.model_loader.reload import layerwise

    worker.pose_as_rank(monkeypatch, rank, 2)
    layer = worker.experts(tp_size=2)
    if source == "reload":
        layerwise.record_metadata_for_reloading(layer)
        layer.quant_method.process_weights_after_loading(layer)
        layerwise.initialize_layerwise_reload(layer)
    torch.manual_seed(0)
    shapes, parameters, exact = (
        {"w1": (352, 256), "w3": (352, 256), "w2": (256, 352)},
        dict(layer.named_parameters()),
        {},
    )
    for expert, shard in itertools.product(range(8), shapes):
        assert not hasattr(layer, "w2_row_tops"), "the layer was packed before its last weight came"
        q = my.quantize(torch.randn(shapes[shard]) / 16, "mxfp4")
        exact[expert, shard] = values = q.dequantize().float()
        stored = (
            {"weight": values} if source == "online" else {"weight_packed": q.data, "weight_scale": q.scales}
        )
        for suffix, tensor in stored.items():
            name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
            parameters[name].weight_loader(parameters[name], tensor, name, shard, expert)
    x, own = torch.randn(8, 256, dtype=torch.bfloat16), slice(192 * rank, 192 * rank + 192)
    ids = torch.stack((torch.arange(8), torch.full((8,), -1)), 1).int()
    y = layer.quant_method.apply(layer, x, torch.ones(8, 2), ids)
    expected = [
        exact[e, "w2"][:, own]
        @ (torch.nn.functional.silu(exact[e, "w1"][own] @ row) * (exact[e, "w3"][own] @ row))
        for e, row in enumerate(x.float())
    ]
    assert worst_row_error(y, torch.stack(expected)) < LAYER_LIMIT


def test_a_reload_in_kernel_format_is_refused_before_it_writes(start_worker):
    worker = start_worker(MXFP4)
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    layer = worker.linear()
    layer.quant_method.process_weights_after_loading(layer)
    with pytest.raises(ValueError, match="cannot reload them in kernel format"):
        reload_weights(worker.config, layer, [("weight", torch.ones_like(layer.weight))], None, False)
    assert not layer.weight.any()


def test_deepseeks_first_projection_goes_through_its_method(start_worker):
    """At the real sizes on Hopper, vLLM gives a weight that began in 16 bits to a kernel of its own."""
    worker = start_worker(quantization="mxfp8")
    from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear

    layer = DeepSeekV2FusedQkvAProjLinear(256, [64, 32], worker.config.quant_config, "fused_qkv_a_proj")
    layer._use_min_latency_gemm = True
    weight = my.quantize(torch.randn(96, 256), "mxfp4").dequantize().bfloat16()
    for shard, rows in enumerate(weight.split(64)):
        layer.weight.weight_loader(layer.weight, rows, shard)
    x = torch.randn(3, 256)
    assert worst_row_error(layer(x)[0], x.float() @ weight.float().T) < LAYER_LIMIT


@pytest.mark.parametrize(
    ("stored", "named", "experts", "linear"),
    [
        (FP8_ROWS, {"moe": {"activation": None}}, None, "fp8_row"),
        (FP8_ROWS, {"targets": {"re:.*up_proj": {"activation": None}}}, "fp8_row", None),
        (MXFP4, {"moe": {"activation": "fp8_per_token"}}, "fp8_row", None),
    ],
)
def test_activations_that_the_user_names_replace_the_checkpoints(
    start_worker, stored, named, experts, linear
):
    worker = start_worker(stored, quantization_config=named)
    assert worker.experts().quant_method.scheme.activation_format(1) == experts
    assert worker.linear().quant_method.scheme.activation_format(1) == linear


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"stored": FP8_ROWS}, None),
        ({"stored": FP8_ROWS | {"format": "dense"}}, "we do not read fp8_row stored as dense"),
        ({"stored": MXFP4 | {"format": "naive-quantized"}}, "we do not read mxfp4 stored as naive-quantized"),
        ({"stored": FP8_BLOCKS | {"weight_block_size": [32, 32]}}, "we do not run fp8 blocks of [32, 32]"),
        ({"stored": NVFP4 | {"group_size": 32}}, "we do not run nvfp4 in groups of 32"),
        ({"stored": NVFP4 | {"weight_scale_encoding": "csf"}}, "the scales are encoded as csf"),
        ({"stored": NVFP4 | {"quant_algo": "FP8_PB_WO"}}, "we do not run ModelOpt's FP8_PB_WO"),
        ({"stored": int4_with(symmetric=False)}, "we do not run int4 with zero points"),
        (
            {"stored": int4_with(group_size=256)},
            "we do not run int4 with torch.bfloat16 scales for groups of 256",
        ),
        ({"stored": MXFP4, "dtype": "float32"}, "we do not run it in torch.float32"),
        ({"stored": MXFP4, "load_format": "sharded_state"}, "the load format is sharded_state"),
        ({"stored": MXFP4, "weight_transfer_config": {"backend": "nccl"}}, None),
        (
            {"stored": MXFP4, "weight_transfer_config": {"backend": "sparse_nccl"}},
            "weights are updated by sparse_nccl",
        ),
        (
            {"stored": MXFP4, "architecture": "KimiLinearForCausalLM", "enable_prefix_caching": False},
            "this model's code has kernels of its own, which may read the weights",
        ),
    ],
)
def test_weights_that_we_would_misread_are_declined(start_worker, offer, options, reason):
    worker = start_worker(**options)
    assert offer("experts", worker, worker.experts) == reason
    assert offer("linear", worker, worker.linear) == reason


@pytest.mark.parametrize("options", [{"quantization": "mxfp8"}, {"stored": MXFP4}])
def test_gpt_oss_is_declined_where_its_loader_expects_16_bits(start_worker, offer, options):
    worker = start_worker(**options)
    reason = offer("experts", worker, lambda: worker.experts(activation="swigluoai", has_bias=True))
    assert reason == "we run gpt-oss's experts only from its own or Quark's MXFP4"


def test_attention_is_offered_with_the_layers_own_settings(start_worker, offer):
    worker = start_worker()
    for options, reason in [
        ({}, None),
        ({"non_causal_multi_token_decode": True}, "it is not causal"),
        ({"latent": 576, "rope": 32}, "we do not run keys of 576 + 32 values"),
    ]:
        assert offer("attention", worker, functools.partial(worker.attention, **options)) == reason


def test_the_line_has_layers_that_a_model_runs_in_its_own_way(start_worker, monkeypatch):
    worker = start_worker(FP8_ROWS)
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.quantization.dequant_linear import DequantLinearMethod

    from moeyard.integrations.vllm import report

    attention = type("LatentAttention", (AttentionLayerBase,), {})
    attention.__abstractmethods__ = frozenset()
    linear, lines = worker.linear(), []
    assert DequantLinearMethod.wrap(linear)  # as DeepSeek-V3.2's indexer does
    monkeypatch.setattr(report._logger, "warning", lambda _, line: lines.append(line))
    report.log_start_up(worker.serving, [attention(), linear])
    assert lines[0].endswith(
        "vLLM keeps attention in 1 layer (the model has its own attention layer); "
        "linear in 1 layer (the model picks its own method)."
    )


def test_eager_steps_that_vllm_would_get_wrong_are_refused(start_worker):
    serving = start_worker().serving
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer

    layer = DeepseekV2DecoderLayer.__new__(DeepseekV2DecoderLayer)
    layer.use_sequence_parallel_moe = False
    serving.refuse_known_faults([layer])
    layer.use_sequence_parallel_moe = True
    with pytest.raises(RuntimeError, match="drop --enforce-eager"):
        serving.refuse_known_faults([layer])
