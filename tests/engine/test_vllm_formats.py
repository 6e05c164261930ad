"""Each published format in single layers of vLLM: loaded, sharded and reloaded, against float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from small_checkpoints import quantization_settings, stored_tensors

import moeyard as my
from moeyard.integrations.vllm.storage import MOST_16_BIT_ROWS
from moeyard.moe.samples import LAYER_LIMIT
from moeyard.runtime.accuracy import worst_row_error

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(torch.cuda.is_available(), reason="they run on a CPU")]
SOURCES = [
    *(("fp8", format) for format in ("fp8_block", "fp8_tensor")),
    *(("modelopt", format) for format in ("nvfp4", "fp8_tensor", "fp8_row")),
    *(("compressed-tensors", format) for format in ("fp8_block", "fp8_tensor", "nvfp4", "int4")),
]
HIDDEN, INNER = 256, 352  # two ranks cut 352 inside a block of every format but nvfp4
SHAPES = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
FP8_LIMIT = 0.05  # E4M3 rounds a value by up to 1/16


def matrix(shape, stored, format):
    """Its tensors and its values. Its scales differ from those of any other, and among themselves."""
    values = (
        torch.randn(shape, dtype=torch.float32)
        * (1 + 3 * torch.rand(()))
        / 32
        * torch.linspace(0.5, 1, shape[1])
    )
    if stored is None:
        return {"weight": values.bfloat16()}, values.bfloat16().double()
    if format == "fp8_tensor":
        scale = values.abs().max() / 448
        q = my.QuantizedTensor((values / scale).to(torch.float8_e4m3fn), scale.expand(shape[0], 1), "fp8_row")
    else:
        q = my.quantize(values, format)
    tensors = stored_tensors(q, stored, format)
    if "weight_global_scale" in tensors:
        q = my.QuantizedTensor(q.data, q.scales, format, global_scale=1 / tensors["weight_global_scale"])
    return tensors, q.dequantize(torch.float64)


def loads(layer):
    """Twice: the first load, and a reload, which must end with its last tensor and keep the addresses."""
    from vllm.model_executor.model_loader.reload import layerwise

    layerwise.record_metadata_for_reloading(layer)
    yield
    addresses = [each.data_ptr() for each in layer.parameters()]
    layerwise.initialize_layerwise_reload(layer)
    yield
    assert [each.data_ptr() for each in layer.parameters()] == addresses


def load(layer, tensors):
    """`tensors` has the name, the tensor and, in a fused layer, the part."""
    for name, tensor, *part in tensors:
        assert not any("row_tops" in each for each, _ in layer.named_parameters()), "it was packed too soon"
        if hasattr(layer, "moe_config"):
            assert list(layer.load_weights([(name, tensor)]))
        else:
            getattr(layer, name).weight_loader(getattr(layer, name), tensor, *part)
    layer.quant_method.process_weights_after_loading(layer)


def values_of(packed):
    plain = packed.unpack()
    return plain.double() if isinstance(plain, torch.Tensor) else plain.dequantize(torch.float64)


def random_experts(stored, format):
    found = {key: matrix(SHAPES[key[1]], stored, format) for key in itertools.product(range(8), SHAPES)}
    named = [
        (f"{e}.{part}.{name}", each) for (e, part), (some, _) in found.items() for name, each in some.items()
    ]
    return named, [torch.stack([found[expert, part][1] for expert in range(8)]) for part in SHAPES]


def through_experts(layer, x):
    """Token t takes expert t % 8 alone."""
    ids = torch.stack((torch.arange(len(x)) % 8, torch.full((len(x),), -1)), 1).int()
    return layer.quant_method.apply(layer, x, torch.ones(ids.shape, dtype=torch.float32), ids)


@pytest.mark.parametrize(("stored", "format"), [*SOURCES, (None, "bf16")])
def test_the_last_ranks_experts_hold_the_stored_values(start_worker, monkeypatch, stored, format):
    worker = start_worker(stored and quantization_settings(stored, format))
    worker.pose_as_rank(monkeypatch, 1, 2)
    layer = worker.experts(tp_size=2)
    own = slice(256 if format == "fp8_block" else 192, INNER)
    torch.manual_seed(0)
    for _ in loads(layer):
        tensors, (gate, up, down) = random_experts(stored, format)
        load(layer, tensors)
        gate, up, down, width = gate[:, own], up[:, own], down[..., own], own.stop - own.start
        held = layer.quant_method.experts_for(1)
        halves = values_of(held.gate_up.packed).unflatten(1, (2, -1))
        assert (
            torch.equal(halves[:, :, :width], torch.stack((gate, up), 1)) and not halves[:, :, width:].any()
        )
        assert torch.equal(values_of(held.down.packed)[..., :width], down)
        x = torch.randn(8, HIDDEN, 1, dtype=torch.bfloat16)
        expected = down @ (F.silu(gate @ x.double()) * (up @ x.double()))
        limit = 2 * FP8_LIMIT if format == "fp8_row" else LAYER_LIMIT
        assert worst_row_error(through_experts(layer, x[..., 0]), expected[..., 0]) < limit


@pytest.mark.parametrize(("stored", "format"), SOURCES)
def test_the_last_ranks_linear_layers_hold_the_stored_values(start_worker, monkeypatch, stored, format):
    worker = start_worker(quantization_settings(stored, format))
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

    worker.pose_as_rank(monkeypatch, 1, 2)
    options = {"bias": False, "quant_config": worker.config.quant_config, "prefix": "model.layers.0.mlp.proj"}
    merged, row = linear.MergedColumnParallelLinear, linear.RowParallelLinear
    cases = [  # a layer, its parts in the checkpoint, this rank's share of them, and the format of fp8 blocks
        (
            merged(256, [352, 352], **options),
            {0: 352, 1: 352},
            lambda *w: [each[176:] for each in w],
            "fp8_group",
        ),
        (merged(256, [352, 352], **options), {None: 704}, lambda w: [w[176:352], w[528:]], "fp8_group"),
        (merged(256, [128, 192], disable_tp=True, **options), {0: 128, 1: 192}, lambda *w: w, "fp8_block"),
        (merged(256, [192, 128], disable_tp=True, **options), {0: 192, 1: 128}, lambda *w: w, "fp8_group"),
        (
            linear.QKVParallelLinear(256, 64, 4, 1, **options),
            {"q": 256, "k": 64, "v": 64},
            lambda q, k, v: [q[128:], k, v],
            "fp8_group",
        ),
        (row(352, 200, reduce_results=False, **options), {None: 200}, lambda w: [w[:, 176:]], "fp8_block"),
        (linear.ReplicatedLinear(352, 200, **options), {None: 200}, lambda w: [w], "fp8_block"),
    ]
    torch.manual_seed(0)
    for layer, parts, share, block_format in cases:
        for _ in loads(layer):
            found = {part: matrix((rows, layer.input_size), stored, format) for part, rows in parts.items()}
            load(
                layer,
                [
                    (name, tensor, *[part] * (part is not None))
                    for part, (tensors, _) in found.items()
                    for name, tensor in tensors.items()
                ],
            )
            expected = torch.cat(share(*(values for _, values in found.values())))
            packed = layer.quant_method.matrix.packed
            first = layer.quant_method.padding[0]
            assert torch.equal(values_of(packed)[:, first : first + expected.shape[1]], expected)
            assert format != "fp8_block" or packed.format == block_format
            # MLA gets its absorbed weights this way, from as many rows as the layer has columns.
            absorbed = get_and_maybe_dequant_weights(layer, torch.bfloat16)
            torch.testing.assert_close(absorbed.double(), expected, rtol=2**-8, atol=0)


@pytest.mark.parametrize("is_invariant", [False, True])
def test_only_many_rows_are_rounded_to_fp8_and_never_in_invariant_mode(
    start_worker, monkeypatch, is_invariant
):
    worker = start_worker(quantization_settings("fp8", "fp8_block"))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_invariant)))
    dense, experts = worker.linear(), worker.experts()
    torch.manual_seed(0)
    load(dense, matrix((64, HIDDEN), "fp8", "fp8_block")[0].items())
    load(experts, random_experts("fp8", "fp8_block")[0])
    tokens_for_each_row = 8 // 2
    for run, most in (
        (lambda x: dense(x)[0], MOST_16_BIT_ROWS),
        (lambda x: through_experts(experts, x), MOST_16_BIT_ROWS * tokens_for_each_row),
    ):
        x = torch.randn(most + 1, HIDDEN, dtype=torch.bfloat16)
        apart = worst_row_error(run(x)[:most], run(x[:most]))
        assert apart == 0 if is_invariant else LAYER_LIMIT < apart < 2 * FP8_LIMIT


def test_deepseek_v4_gets_our_experts_with_their_limit_and_keeps_its_linear_layers(start_worker, offer):
    settings = quantization_settings("fp8", "fp8_block") | {"quant_method": "deepseek_v4_fp8"}
    worker = start_worker(settings)
    worker.serving._own_packages = {"deepseek_v4"}  # vLLM refuses its sparse attention on a CPU
    assert "kernels of its own" in offer("linear", worker, worker.linear)
    layer = worker.experts(swiglu_limit=0.5, ckpt_names=("w1", "w2", "w3"))
    torch.manual_seed(0)
    shapes = {"w1": (INNER, HIDDEN), "w3": (INNER, HIDDEN), "w2": (HIDDEN, INNER)}
    found = {
        key: my.quantize(torch.randn(shapes[key[1]]) / 16, "mxfp4")
        for key in itertools.product(range(8), shapes)
    }
    for (expert, part), q in found.items():
        stored = {"weight": q.data.view(torch.int8), "weight_scale": q.scales.view(torch.float8_e8m0fnu)}
        assert (
            len(list(layer.load_weights((f"{expert}.{part}.{name}", t) for name, t in stored.items()))) == 2
        )
    layer.quant_method.process_weights_after_loading(layer)
    gate, up, down = (torch.stack([found[e, part].dequantize() for e in range(8)]) for part in shapes)
    x = torch.randn(8, HIDDEN, 1, dtype=torch.bfloat16)
    expected = down @ (F.silu((gate @ x.float()).clamp(max=0.5)) * (up @ x.float()).clamp(-0.5, 0.5))
    assert worst_row_error(through_experts(layer, x[..., 0]), expected[..., 0]) < LAYER_LIMIT


def test_each_layer_of_a_mixed_checkpoint_gets_its_own_format(start_worker, offer):
    algorithms = {"model.layers.1.mlp.experts": "NVFP4", "model.layers.0.mlp.up_proj": "FP8"}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    worker = start_worker(
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    )
    assert [str(layer.quant_method.scheme) for layer in (worker.experts(), worker.linear())] == [
        "nvfp4 as stored, 16-bit activations in place of rounded ones, which need no input_scale",
        f"fp8_row as stored, 16-bit activations up to {MOST_16_BIT_ROWS} rows and fp8_row ones above, "
        "which need no input_scale",
    ]
    assert (
        offer("linear", worker, lambda: worker.linear("model.layers.0.o_proj"))
        == "the weights are not quantized"
    )


def test_16_bit_experts_are_converted_only_on_request(start_worker):
    worker = start_worker(quantization="fp8_per_block", quantization_config={"ignore": ["re:.*layers.2.*"]})
    plain, converted = worker.experts("model.layers.2.mlp.experts"), worker.experts()
    assert str(plain.quant_method.scheme) == "bf16 as stored, 16-bit activations"
    torch.manual_seed(0)
    tensors, (_, _, down) = random_experts(None, "bf16")
    load(converted, tensors)
    held = values_of(converted.quant_method.experts_for(1).down.packed)
    assert torch.equal(held[..., :INNER], my.quantize(down.bfloat16(), "fp8_block").dequantize(torch.float64))


def test_the_sparse_indexer_can_dequantize_a_layer_that_we_built(start_worker):
    worker = start_worker(quantization_settings("fp8", "fp8_block"))
    from vllm.model_executor.layers.quantization.dequant_linear import _dequantize

    layer, (tensors, values) = worker.linear(), matrix((64, HIDDEN), "fp8", "fp8_block")
    for name, tensor in tensors.items():
        getattr(layer, name).weight_loader(getattr(layer, name), tensor)
    assert torch.equal(_dequantize(layer), values.float().bfloat16())


@pytest.mark.parametrize(
    ("format", "name", "tensor", "message"),
    [
        (
            "fp8_block",
            "0.up_proj.weight",
            torch.ones(INNER, HIDDEN),
            "is torch.float32, and does not fit",
        ),
        ("fp8_block", "gate_up_proj.weight_scale", torch.ones(8, 6, 2), "rows of both gate and up"),
        (
            "fp8_block",
            "0.up_proj.weight",
            torch.ones(INNER, HIDDEN).to(torch.float8_e5m2),
            "is torch.float8_e5m2",
        ),
        ("int4", "0.down_proj.weight_shape", torch.tensor([HIDDEN, 340]), "gives 340 columns"),
        ("int4", "0.up_proj.weight_scale", torch.full((INNER, 8), 0.1), "does not fit the torch.bfloat16"),
    ],
)
def test_a_tensor_that_would_change_as_it_loads_is_refused(start_worker, format, name, tensor, message):
    layer = start_worker(quantization_settings("compressed-tensors", format)).experts()
    with pytest.raises(ValueError, match=message):
        list(layer.load_weights([(name, tensor)]))
