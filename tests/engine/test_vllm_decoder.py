"""The part `layers` in a whole model with no engine around it, which lets a CPU take a graph's steps."""

import copy
import functools
import importlib
import random

import pytest
import torch
from small_checkpoints import VOCABULARY, assert_matches, random_model, save

import moeyard as my
from moeyard.runtime.accuracy import worst_row_error

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(torch.cuda.is_available(), reason="they run on a CPU")]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
NO_TIES = {"num_experts_per_tok": 8}  # every token takes every expert


@pytest.fixture
def load(start_worker, tmp_path, monkeypatch):
    def load(model, stored=None, format="mxfp4", is_offered=True, **options):
        options = {"speculative_config": NGRAM, "compilation_config": {"custom_ops": ["none"]}} | options
        worker = start_worker(folder=save(model, tmp_path / "model", stored, format), **options)
        worker.serving.parts += ("layers",)
        monkeypatch.setattr("vllm.model_executor.layers.utils.check_cpu_sgl_kernel", lambda *_: False)
        for name in ("empty_cache", "synchronize"):
            monkeypatch.setattr(torch.accelerator, name, lambda: None)
        return importlib.import_module("vllm_steps").Stepper(worker, is_offered)

    return load


@pytest.fixture
def calls(monkeypatch):
    """The activations' format in each call of one of our layers."""
    formats, forward = [], my.DecoderLayer.forward

    def noting(layer, x, *args, **kwargs):
        formats.append(getattr(x, "format", None))
        return forward(layer, x, *args, **kwargs)

    monkeypatch.setattr(my.DecoderLayer, "forward", noting)
    return formats


def with_drawn_norms(model):
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
    return model


def scored(stepper, *steps):
    """Feeds random tokens. A step has each request's count of them, and the count of padding requests."""
    draw, texts, logprobs = random.Random(0), {}, {}
    for counts, padding in steps:
        requests = [draw.choices(range(VOCABULARY), k=count) for count in counts]
        rows = stepper.model.compute_logits(stepper.step(requests, padding)[: sum(counts)])
        assert rows.isfinite().all()
        for index, own in enumerate(rows.float().log_softmax(-1).split(counts)):
            texts.setdefault(index, []).extend(requests[index])
            best = own.topk(10)
            pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            logprobs.setdefault(index, []).extend(list(zip(*pair, strict=True)) for pair in pairs)
    return [
        {"prompt": text[:1], "tokens": [*text[1:], 0], "logprobs": logprobs[index]}
        for index, text in texts.items()
    ]


STEPS = ([4, 4, 4], 1), ([1, 3, 2], 0), ([1, 1, 1], 5), ([4, 4, 4], 0), ([2, 4, 1], 0)


@pytest.mark.parametrize(
    ("family", "stored", "format", "settings"),
    [
        ("glm4_moe_lite", "compressed-tensors", "mxfp4", {}),
        ("deepseek_v2", None, None, {}),
        ("deepseek_v3", "modelopt", "nvfp4", {"q_lora_rank": None, "n_shared_experts": 2, "topk_group": 1}),
    ],
)
def test_speculated_ragged_and_padded_steps(load, calls, family, stored, format, settings):
    model = with_drawn_norms(random_model(family, **settings))
    stepper = load(model, stored, format)
    assert_matches(model, scored(stepper, *STEPS))
    assert len(calls) == 3 * len(STEPS), set(stepper.serving.reasons.values())


@pytest.mark.parametrize(
    ("options", "is_packed"),
    [
        ({"speculative_config": None}, True),
        ({"speculative_config": NGRAM}, False),
        ({"speculative_config": None, "hf_overrides": {"head_dtype": "float32"}}, False),
    ],
)
def test_the_head_is_packed_unless_something_else_reads_it(load, options, is_packed):
    model = random_model("deepseek_v3")
    stepper = load(model, **options)
    assert hasattr(stepper.model.lm_head, "row_tops") == is_packed
    assert_matches(model, scored(stepper, *[([1, 1, 1], 0)] * 6))


def test_block_fp8_rounds_activations_only_in_large_steps(load, calls):
    model = random_model("deepseek_v3", q_lora_rank=None)
    stepper = load(model, "fp8", "fp8_block")
    assert_matches(model, scored(stepper, ([4] * 16, 0)))
    stepper.forget()
    assert_matches(model, scored(stepper, ([4] * 17, 0)), coarser=16)  # E4M3 beside bf16
    assert calls == [None] * 3 + ["fp8_group"] * 3


def test_an_fp8_cache_and_a_drafts_hidden_states_are_as_in_vllms_layers(load, calls):
    """A hook that comes after the start sends the steps back to vLLM's modules."""
    stepper = load(with_drawn_norms(random_model("deepseek_v3", **NO_TIES)))
    stepper.model.set_aux_hidden_state_layers((1, 3))
    for each in stepper.attention:
        each.kv_cache_dtype = each.impl.kv_cache_dtype = "fp8"
        each.impl.has_fp8_cache = True
        each._k_scale.fill_(0.05)

    def results():
        stepper.forget()
        stepper.step([[5, 6, 7], [8]])
        hidden, auxiliary = stepper.step([[9], [10, 11]])
        keys = stepper.attention[0].kv_cache.view(torch.float8_e4m3fn)[1:3, :3].flatten(0, 1).float()
        return hidden, *auxiliary, keys

    ours, hooked = results(), []
    stepper.model.model.layers[1].mlp.register_forward_hook(lambda *_: hooked.append(1))
    theirs = results()
    assert (len(calls), len(hooked), len(ours)) == (6, 2, 4)
    for mine, other in zip(ours, theirs, strict=True):
        assert worst_row_error(mine, other.float()) < 2**-4  # a key may round to the next E4M3 value


def test_with_graphs_only_a_full_graphs_steps_are_ours(load, calls, monkeypatch):
    """The eager run before a piecewise capture must warm vLLM's compiled model up."""
    stepper = load(random_model("deepseek_v3"))
    from vllm.config import CUDAGraphMode

    stepper.step([[6], [1, 2, 3, 4, 5]])  # it has a prefill
    stepper.config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    stepper.step([[1], [2]])
    assert not calls
    rows = stepper.step([[1], [2]], padding=2, for_full_graph=True)
    assert len(calls) == 3 and rows.any(dim=1).tolist() == [True, True, False, False]

    from moeyard.integrations.vllm import report

    stepper.config.compilation_config.cudagraph_mode, lines = CUDAGraphMode.PIECEWISE, []
    monkeypatch.setattr(report._logger, "warning", lambda _, line: lines.append(line))
    report.log_idle_layers(stepper.serving)
    assert lines == ["moeyard's part layers will take no step after all (CUDA graphs are only piecewise)."]


@pytest.mark.parametrize("stored", [None, "fp8"])
@pytest.mark.usefixtures("fp8_with_few_heads")
def test_a_reload_keeps_every_address_and_no_projection_has_two_copies(load, calls, tmp_path, stored):
    model, other = (with_drawn_norms(random_model("deepseek_v3", seed, q_lora_rank=None)) for seed in (0, 1))
    stepper = load(model, stored, "fp8_block")
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    (decoder,) = stepper.serving.decoders
    ours = {
        name: tensor
        for name, tensor in torch.nn.ModuleList(decoder.layers_for(1)).named_buffers()
        if tensor.numel()
    }

    def addresses():
        return {name: (each.data_ptr(), each.stride()) for name, each in stepper.model.named_parameters()}

    before = addresses()
    reload_weights(
        stepper.config, stepper.model, None, str(save(other, tmp_path / "other", stored, "fp8_block")), True
    )
    assert addresses() == before
    shared = {each.untyped_storage().data_ptr() for each in stepper.model.parameters()}
    apart = [name for name, each in ours.items() if each.untyped_storage().data_ptr() not in shared]
    own = ("router", "rope_table", *["attention.key_", "attention.value_"] * (stored == "fp8"))
    assert all(any(part in name for part in own) for name in apart), apart
    assert decoder.layers_for(1)[0].attention.key_up.itemsize == (1 if stored else 2)
    assert_matches(other, scored(stepper, *STEPS))
    assert len(calls) == 3 * len(STEPS)


@pytest.mark.parametrize(("stored", "format"), [(None, None), ("fp8", "fp8_block"), ("modelopt", "nvfp4")])
def test_shared_experts_are_stacked_for_few_tokens_and_follow_a_reload(load, calls, tmp_path, stored, format):
    sizes = {"n_shared_experts": 2, "moe_intermediate_size": 128}
    model, other = (random_model("deepseek_v3", seed, **sizes) for seed in (0, 1))
    later = str(save(other, tmp_path / "other", stored, format))
    stepper = load(model, stored, format)
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    (decoder,) = stepper.serving.decoders
    few, many = (decoder.layers_for(tokens)[1].feed_forward.experts for tokens in (1, 128))
    assert (few.experts, many.experts) == (10, 8)
    assert few.down.packed_data.data_ptr() == many.down.packed_data.data_ptr()
    assert_matches(model, scored(stepper, *STEPS))
    reload_weights(stepper.config, stepper.model, None, later, True)
    stepper.forget()
    assert_matches(other, scored(stepper, *STEPS))
    assert len(calls) == 2 * 3 * len(STEPS)


WRITES = {
    "in place": lambda weight, values: weight.copy_(values),
    "through data": lambda weight, values: weight.data[:].copy_(values),
    "in inference mode": torch.inference_mode()(lambda weight, values: weight.data.copy_(values)),
    "by its loader": lambda weight, values: weight.weight_loader(weight, values),
}


@pytest.mark.parametrize("name", ["mlp.gate.weight", "kv_b_proj.weight"])
def test_a_write_to_a_weight_that_the_blocks_copy_is_followed(load, calls, name):
    model = random_model("deepseek_v3")
    stepper = load(model)
    for seed, write in enumerate(WRITES.values(), start=1):
        for key, values in random_model("deepseek_v3", seed).state_dict().items():
            if key.endswith(name):
                model.state_dict()[key].copy_(values)
                write(stepper.model.get_parameter(key), values)
        stepper.forget()
        assert_matches(model, scored(stepper, *STEPS))
    assert len(calls) == len(WRITES) * 3 * len(STEPS)


def test_a_write_to_stacked_shared_experts_is_followed_once(load, monkeypatch):
    model = random_model("deepseek_v3", n_shared_experts=2, moe_intermediate_size=128)
    stepper, refreshes = load(model), []
    (decoder,) = stepper.serving.decoders
    refresh = decoder.refresh
    monkeypatch.setattr(decoder, "refresh", lambda: refreshes.append(refresh()))
    for each in (model, stepper.model):
        each.model.layers[1].mlp.shared_experts.down_proj.weight.data.zero_()
    assert_matches(model, scored(stepper, *STEPS))
    assert len(refreshes) == 1


@pytest.mark.parametrize("replaced", ["memory", "parameter", "module", "last norm"])
def test_an_eager_step_is_vllms_once_something_is_replaced(load, calls, replaced):
    model = random_model("deepseek_v3")
    stepper = load(model)
    name = "model.norm" if replaced == "last norm" else "model.layers.1.post_attention_layernorm"
    values, norm = model.get_submodule(name).weight.data.uniform_(-2, 2), stepper.model.get_submodule(name)
    if replaced not in ("memory", "parameter"):
        stepper.model.set_submodule(name, norm := copy.deepcopy(norm))
    if replaced == "parameter":
        norm.weight = torch.nn.Parameter(values.bfloat16(), requires_grad=False)
    else:
        norm.weight.data = values.bfloat16()
    assert_matches(model, scored(stepper, *STEPS))
    assert not calls


@pytest.mark.parametrize("changed", ["the model", "a class", "every module"])
def test_an_eager_step_is_vllms_once_other_code_would_run(load, calls, monkeypatch, request, changed):
    stepper, seen = load(random_model("deepseek_v3")), []
    owner = stepper.model.model if changed == "the model" else type(stepper.model.model.layers[0].mlp)
    if changed == "every module":
        request.addfinalizer(
            torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.append(1)).remove
        )
    else:
        forward = owner.forward
        noting = functools.wraps(forward)(lambda *args, **kwargs: seen.append(1) or forward(*args, **kwargs))
        monkeypatch.setattr(owner, "forward", noting)
    stepper.step([[1], [2]])
    assert seen and not calls


PACKED = [
    "lm_head.weight",
    "model.layers.1.self_attn.o_proj.weight",
    "model.layers.1.mlp.experts.routed_experts.w2_weight",
]


def test_arithmetic_on_a_packed_16_bit_weight_is_honoured(load, calls):
    model = random_model("deepseek_v3")
    stepper = load(model, speculative_config=None)
    for name in PACKED:
        stepper.model.get_parameter(name).data.mul_(-2)
        model.get_parameter(name.replace("routed_experts.w2_weight", "down_proj")).data.mul_(-2)
    assert_matches(model, scored(stepper, *[([1, 1, 1], 0)] * 6))
    assert len(calls) == 18


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_weight_that_is_replaced_is_refused(load, name):
    stepper = load(random_model("deepseek_v3"), speculative_config=None)
    weight = stepper.model.get_parameter(name)
    weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match="has packed was replaced"):
        scored(stepper, ([1, 1], 0))


def test_the_warm_up_runs_each_kind_of_layer_and_leaves_the_cache_alone(load, calls):
    stepper = load(random_model("deepseek_v3"), max_num_seqs=2)
    from vllm.config import CUDAGraphMode

    from moeyard.integrations.vllm import warming

    stepper.forget()
    for each in stepper.attention:
        each.kv_cache.fill_(1)

    def warmed_counts():
        warm_ups = list(warming._decoder_calls(stepper.serving, *stepper.serving.decoders))
        for call in warm_ups:
            call()
        return {call.args[-1] for call in warm_ups}

    assert warmed_counts() == set(range(1, 9))
    assert len(calls) == 2 * 8  # the dense layer, and one of the two with experts
    compilation = stepper.config.compilation_config
    compilation.cudagraph_mode, compilation.max_cudagraph_capture_size = CUDAGraphMode.FULL_DECODE_ONLY, 8
    compilation.decode_cudagraph_capture_request_sizes = [1, 2, 4]
    assert warmed_counts() == {4, 8}
    assert all((each.kv_cache == 1).all() for each in stepper.attention)


def test_what_the_blocks_would_ignore_is_declined_and_nothing_is_packed(load, monkeypatch):
    stepper = load(random_model("deepseek_v3", topk_group=1), is_offered=False)
    from vllm.config import CUDAGraphMode, LoRAConfig

    from moeyard.integrations.vllm import layers

    config, inner = stepper.config, stepper.model.model
    attention, mlp, parallel = inner.layers[2].self_attn, inner.layers[2].mlp, stepper.config.parallel_config
    fine = torch.nn.Parameter(mlp.gate.weight.float() * 1.001)

    class Subclass(torch.nn.Parameter):
        pass

    for owner, name, value, reason in [
        (config, "lora_config", LoRAConfig(), "LoRA is on"),
        (config, "kv_transfer_config", object(), "a KV connector follows each layer"),
        (parallel, "enable_expert_parallel", True, "expert parallelism is on"),
        (parallel, "data_parallel_size", 2, "data parallelism is on"),
        (config.aux_output_config, "enable_return_routed_experts", True, "the chosen experts are returned"),
        (
            config.compilation_config,
            "cudagraph_mode",
            CUDAGraphMode.PIECEWISE,
            "CUDA graphs are only piecewise",
        ),
        (inner.config, "llama_4_scaling", {"beta": 0.1}, "queries are scaled by their position"),
        (inner.norm, "variance_epsilon", 1e-3, "the norms differ in eps"),
        (inner.norm, "_forward_pre_hooks", {0: print}, "a module has a hook"),
        (attention.o_proj, "bias", torch.nn.Parameter(torch.ones(256)), "a projection has a bias"),
        (attention.o_proj, "quant_method", object(), "vLLM keeps a projection in a form of its own"),
        (attention.mla_attn, "g_proj", attention.o_proj, "attention has a gate"),
        (attention.mla_attn, "rotary_emb", torch.nn.Identity(), "we do not know what Identity does"),
        (attention.mla_attn.mla_attn, "impl", object(), "vLLM keeps attention"),
        (mlp.gate, "weight", fine, "the router's weights need more than torch.bfloat16"),
        (mlp.gate, "weight", Subclass(mlp.gate.weight.data), "we cannot follow writes to a Subclass"),
        (mlp.gate, "e_score_correction_bias", None, "vLLM scores the experts' groups in another way"),
        (mlp.experts.routed_experts, "quant_method", None, "vLLM keeps the experts"),
        (mlp.experts, "router", torch.nn.Softmax(), "we do not know what Softmax does"),
    ]:
        before = getattr(owner, name, None)
        setattr(owner, name, value)
        layers.take(stepper.serving, stepper.model)
        setattr(owner, name, before)
        line = stepper.start_up_line(monkeypatch)
        assert (
            line.endswith(f"layers in 3 layers ({reason}).")
            and "bf16 as stored" not in line.partition("; attention")[2]
        )
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        layers.take(stepper.serving, stepper.model)
    assert stepper.start_up_line(monkeypatch).endswith("(VLLM_BATCH_INVARIANT is set).")
    layers.take(stepper.serving, stepper.model)
    assert "layers in 3 layers (decode steps of up to 128 tokens)" in stepper.start_up_line(monkeypatch)
    mlp.gate.weight = fine
    with pytest.raises(ValueError, match=r"mlp\.gate now has weights that torch\.bfloat16 cannot hold"):
        layers.refresh(inner)
