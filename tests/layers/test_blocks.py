import copy
import functools
from dataclasses import replace

import pytest
import torch
from ep_rounds import AMBIENT_STATES
from layer_checks import RESIDUAL_DTYPES, same_bits
from transformers import DeepseekV3Config, DeepseekV3Model

import moeyard as my
from moeyard.layers.samples import ATTENTION_LIMIT, FP8_ATTENTION_LIMIT, exact_attention, exact_moe
from moeyard.layers.synthetic import SMALL, Batch, LayerWeights, empty_cache, random_norm, random_rows
from moeyard.moe.samples import FP8_LAYER_LIMIT, LAYER_LIMIT
from moeyard.runtime import memo
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.device import device_info
from moeyard.runtime.ops import OPS
from moeyard.verify import sweep

HIDDEN, INNER, HEADS = SMALL.hidden, SMALL.inner, SMALL.heads
YARN = {"factor": 8.0, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 0.5}


def model_of(device, query_latent, interleaved):
    """A dense layer and an MoE one, in float64, with weights that bf16 holds exactly."""
    config = DeepseekV3Config(
        vocab_size=8,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        moe_intermediate_size=INNER,
        num_hidden_layers=2,
        first_k_dense_replace=1,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=query_latent,
        n_routed_experts=8,
        n_shared_experts=1,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        rope_interleave=interleaved,
        max_position_embeddings=512,
        rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, **YARN},
        attn_implementation="eager",
        experts_implementation="eager",
    )
    model = DeepseekV3Model(config).requires_grad_(False)
    torch.manual_seed(2)  # its own initialization draws more or fewer numbers from release to release
    for weight in model.parameters():
        drawn = torch.randn(weight.shape)
        weight.copy_((1 + drawn / 4 if weight.dim() == 1 else drawn / weight.shape[-1] ** 0.5).bfloat16())
    model.layers[1].mlp.gate.e_score_correction_bias.normal_(std=0.1)
    return model.to(device, torch.float64)


def packed(*weights):
    return my.pack_weight(torch.cat(weights, dim=-2).bfloat16())


def attention_of(model, source, backend):
    options = {"factor": 8.0, "original_length": 64, "attention_factor": model.rotary_emb.attention_scaling}
    query = {}
    if source.q_lora_rank:
        query = {
            "query_norm": source.q_a_layernorm.weight.bfloat16(),
            "query_up": packed(source.q_b_proj.weight),
        }
    return my.MLABlock(
        packed((source.q_a_proj if query else source.q_proj).weight, source.kv_a_proj_with_mqa.weight),
        source.kv_b_proj.weight.bfloat16(),
        packed(source.o_proj.weight),
        heads=HEADS,
        latent_norm=source.kv_a_layernorm.weight.bfloat16(),
        rope_table=my.rope_table(32, 64, device=model.device, **options),
        softmax_scale=source.scaling,
        interleaved=model.config.rope_interleave,
        backend=backend,
        **query,
    )


def feed_forward_of(layer, stacks, backend):
    norm, mlp = layer.post_attention_layernorm.weight.bfloat16(), layer.mlp
    dense = getattr(mlp, "shared_experts", mlp)
    pair = torch.cat((dense.gate_proj.weight, dense.up_proj.weight)), dense.down_proj.weight
    if dense is mlp:
        return my.MLPBlock(norm, *map(packed, pair), backend=backend)
    routed = mlp.experts.gate_up_proj, mlp.experts.down_proj
    if stacks:
        stacked = (torch.cat((some, one[None])) for some, one in zip(routed, pair, strict=True))
        experts = my.MoE(*map(packed, stacked), backend=backend)
    else:
        experts = my.MoE(*map(packed, routed), shared=tuple(map(packed, pair)), backend=backend)
    routing = {
        "top_k": 2,
        "scoring": "sigmoid",
        "scale": 2.5,
        "bias": mlp.gate.e_score_correction_bias.float(),
    }
    return my.MoEBlock(norm, mlp.gate.weight.bfloat16(), experts, stacked_shared=int(stacks), **routing)


@pytest.mark.parametrize(
    ("backend", "query_latent", "interleaved", "stacks"),
    [
        ("torch", None, False, False),
        ("torch", 128, True, True),
        ("triton", 128, True, True),
        ("native", None, False, False),
        ("native", 128, True, True),
    ],
    indirect=["backend"],
)
@pytest.mark.parametrize("dtype", RESIDUAL_DTYPES)
def test_two_layers_are_the_model_of_transformers(device, backend, query_latent, interleaved, stacks, dtype):
    model, length = model_of(device, query_latent, interleaved), 4
    residual = torch.randn(length, HIDDEN).to(device, torch.bfloat16)
    attended, routed, gate = [], [], model.layers[1].mlp.gate
    gate.register_forward_hook(lambda _, inputs, __: routed.append(inputs[0].view(length, HIDDEN)))
    model.layers[0].self_attn.register_forward_hook(lambda *call: attended.append(call[2][0][0]))
    expected = model(inputs_embeds=residual[None].double(), use_cache=False).last_hidden_state[0]
    best = ((routed[0] @ gate.weight.T).sigmoid() + gate.e_score_correction_bias).topk(3).values
    assert (best[:, 1] - best[:, 2]).min() > 0.01, "with this seed, rounding could change the router's choice"

    norms = [
        each.weight.bfloat16() for each in (*(layer.input_layernorm for layer in model.layers), model.norm)
    ]
    layers = [
        my.DecoderLayer(
            attention_of(model, layer.self_attn, backend), feed_forward_of(layer, stacks, backend), norm
        )
        for layer, norm in zip(model.layers, norms[1:], strict=True)
    ]
    caches = [empty_cache("bf16", 2, 64, 576, device).fill_(torch.nan) for _ in layers]
    table, positions = torch.tensor([[1]], device=device), torch.arange(length, device=device)
    for new in (slice(0, length - 1), slice(length - 1, length)):  # a prompt, and then a step of decode
        requests = positions[new], 64 + positions[new], table, positions[new][-1:] + 1
        state = my.rms_norm(residual[new], norms[0], backend=backend), residual[new].to(dtype)
        if new.start:
            alone = layers[0].attention(state[0], caches[0], *requests)
            assert worst_row_error(alone, attended[0][new]) < ATTENTION_LIMIT
        for layer, kv in zip(layers, caches, strict=True):
            state = layer(*state, kv, *requests)
        assert worst_row_error(state[0], expected[new]) < ATTENTION_LIMIT and state[1].dtype == dtype


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.family == "layers"])
def test_the_native_kernels_pass_every_sample(device, native, name):
    checks = list(sweep.checks(name, device, native))
    assert checks and [check for check in checks if not check.passed] == []


@pytest.mark.parametrize(
    ("stored", "format"),
    [("mxfp4", None), ("nvfp4", None), ("int4", None), ("fp8_row", "fp8_row"), ("mxfp8", "mxfp8")],
)
def test_the_blocks_take_each_weight_format(device, native, stored, format):
    weights, batch = (
        LayerWeights.random(SMALL, device, dense=stored, experts=stored),
        Batch.random(SMALL, 2, 9, device),
    )
    layer, (x, residual) = weights.layer(activation_format=format), random_rows(2, 2, HIDDEN, device=device)
    limits = (FP8_ATTENTION_LIMIT, FP8_LAYER_LIMIT) if format else (ATTENTION_LIMIT, LAYER_LIMIT)
    assert worst_row_error(layer.attention(x, *batch), exact_attention(weights, x, batch)) < limits[0]
    assert (
        worst_row_error(layer.feed_forward(x, residual)[0], exact_moe(weights, x + residual, format))
        < limits[1]
    )


@pytest.mark.parametrize("stacks", [False, True])
def test_many_tokens_take_separate_launches_to_the_same_result(device, native, stacks):
    weights = LayerWeights.random(SMALL, device, stacks=stacks)
    x, residual = random_rows(2, 33, HIDDEN, device=device)
    block = weights.moe_block(batch_invariant=True)
    y, summed = block(x, residual)
    assert worst_row_error(y, exact_moe(weights, x + residual)) < LAYER_LIMIT
    assert same_bits(block(x[5:7], residual[5:7]), (y[5:7], summed[5:7]))


@pytest.mark.parametrize("backend", ["torch", "native"], indirect=True)
def test_a_padding_row_of_nan_changes_no_other_and_no_rows_are_legal(device, backend):
    layer, batch = (
        LayerWeights.random(SMALL, device).layer(backend=backend, batch_invariant=True),
        Batch.random(SMALL, 3, 9, device),
    )
    x, residual = random_rows(2, 3, HIDDEN, device=device)
    batch.slots[1], batch.seq_lens[1] = -1, 0
    clean, cache = layer(x, residual, *batch), batch.kv.clone()
    x[1] = residual[1] = torch.nan
    assert same_bits([rows[::2] for rows in layer(x, residual, *batch)], [rows[::2] for rows in clean])
    assert same_bits(batch.kv, cache)
    nothing = layer(x[:0], residual[:0], batch.kv, *(part[:0] for part in batch[1:]))
    assert [rows.shape for rows in nothing] == [(0, HIDDEN)] * 2


def test_a_scaled_fp8_cache_and_ragged_requests_pass_through(device):
    weights, batch = LayerWeights.random(SMALL, device), Batch.random(SMALL, 2, 9, device)
    block, x = weights.mla_block(), random_rows(2, HIDDEN, device=device)
    scale, starts = torch.tensor(0.02, device=device), torch.arange(3, device=device)
    scaled = (batch.kv / scale).to(torch.float8_e4m3fn)
    out = block(x, scaled, *batch[1:], kv_scale=scale, qo_indptr=starts, max_queries=1, expected_context=9)
    assert worst_row_error(out, exact_attention(weights, x, batch)) < FP8_ATTENTION_LIMIT


def test_two_ranks_of_tensor_parallelism_add_up_to_the_whole():
    device = torch.device("cpu")
    whole, batch = LayerWeights.random(SMALL, device), Batch.random(SMALL, 3, 9, device)

    def shard(rank):
        def rows(weight):
            return weight.chunk(2)[rank]

        def pair(gate_up, down):
            return gate_up.unflatten(-2, (2, 2, -1))[..., rank, :, :].flatten(-3, -2), down.chunk(2, dim=-1)[
                rank
            ]

        held = whole.attention
        cut = {
            "query_up": rows(held["query_up"]),
            "kv_up": rows(held["kv_up"]),
            "output": rows(held["output"].T).T,
        }
        parts = {"attention": held | cut, "experts": pair(*whole.experts), "shared": pair(*whole.shared)}
        return replace(whole, sizes=replace(SMALL, heads=1), **parts).layer()

    own, other, (x, residual) = shard(0), shard(1), random_rows(2, 3, HIDDEN, device=device)
    sums = []

    def all_reduce(part):
        theirs = other.feed_forward(sums[0], residual)[0] if sums else other.attention(x, *batch)
        sums.append(part.add_(theirs))
        return part

    own.all_reduce = all_reduce
    for actual, expected in zip(own(x, residual, *batch), whole.layer()(x, residual, *batch), strict=True):
        assert worst_row_error(actual, expected) < LAYER_LIMIT
    assert len(sums) == 2


@pytest.mark.parametrize(
    ("format", "heads", "nope", "element_bytes"),
    [("fp8_block", 17, 128, 1), ("fp8_block", 16, 128, 2), ("fp8_block", 17, 192, 2), ("mxfp4", 17, 128, 2)],
)
def test_a_quantized_kv_up_gives_the_bits_of_its_rounded_values(device, format, heads, nope, element_bytes):
    sizes = replace(SMALL, heads=heads, nope=nope)
    weights, batch = LayerWeights.random(sizes, device), Batch.random(sizes, 2, 9, device)
    stored, x = my.quantize(weights.attention["kv_up"], format), random_rows(2, HIDDEN, device=device)
    backend = None if device_info(device).arch == "sm_90" else "torch"  # Triton may order the sums otherwise
    forms = stored, stored.dequantize(x.dtype)
    block, plain = (weights.mla_block(kv_up=each, backend=backend).bfloat16() for each in forms)
    assert block.key_up.itemsize == block.value_up.itemsize == element_bytes
    assert same_bits(block(x, *batch), plain(x, *batch))


@pytest.mark.parametrize("dense", ["bf16", "fp8_block"])
@pytest.mark.usefixtures("fp8_with_few_heads")
def test_a_state_dict_carries_every_weight(device, dense):
    first, second = (
        LayerWeights.random(SMALL, device, dense=dense, experts="mxfp4").layer() for _ in range(2)
    )
    call = *random_rows(2, 3, HIDDEN, device=device), *Batch.random(SMALL, 3, 9, device)
    second.load_state_dict(first.state_dict())
    assert same_bits([second(*call), copy.deepcopy(first)(*call)], [first(*call)] * 2)


@pytest.mark.parametrize("way", ["update", "its own state", "the block's state", "assigned", "set"])
def test_both_forms_of_the_router_follow_a_change(device, way):
    """The norm's kernel reads the plain one at a few tokens, and a GEMM the packed one at more."""
    block, other = (LayerWeights.random(SMALL, device).layer().feed_forward for _ in range(2))
    block = copy.deepcopy(block).to(device)
    before, new = block.description().router, other.router.packed.unpack()
    if way == "update":
        block.router.packed.update(new.cpu())
    elif way == "set":
        block.router.packed = my.pack_weight(new)
    elif way == "its own state":
        block.router.load_state_dict(other.router.state_dict())
    else:
        block.load_state_dict(other.state_dict(), assign=way == "assigned")
    after = block.description()
    assert torch.equal(after.router, new) and torch.equal(after.packed_router.unpack(), new)
    assert (after.router is before) == (way not in ("assigned", "set"))  # as a captured graph needs


def small_moe_block(device, dtype=torch.bfloat16, **options):
    generator = torch.Generator().manual_seed(0)
    shapes = (HIDDEN,), (8, HIDDEN), (8, 64, HIDDEN), (8, HIDDEN, 32)
    norm, router, *experts = (
        torch.randn(each, generator=generator).div(8).to(device, dtype) for each in shapes
    )
    return my.MoEBlock(
        norm, router, my.MoE(*map(my.pack_weight, experts)), **{"top_k": 2, "groups": 2} | options
    )


def test_an_assigned_state_brings_its_dtype(device):
    block, other = small_moe_block(device), small_moe_block(device, torch.float16)
    rows = [each.half() for each in random_rows(2, 3, HIDDEN, device=device)]
    block.norm = other.norm
    with pytest.raises(TypeError, match="router"):
        block(*rows)
    block.load_state_dict(other.state_dict(), assign=True)
    assert same_bits(block(*rows), other(*rows))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("top_k", 3, 9),
        ("scoring", "sigmoid", "best"),
        ("top_groups", 1, 3),
        ("normalize", False, None),
        ("scale", 2.5, "2"),
    ],
)
def test_an_option_set_later_is_honoured_or_refused(device, name, good, bad):
    block, rows = small_moe_block(device), random_rows(2, 9, HIDDEN, device=device)
    before = block(*rows)
    setattr(block, name, good)
    assert same_bits(block(*rows), small_moe_block(device, **{name: good})(*rows))
    assert not same_bits(block(*rows), before)
    if bad is not None:
        setattr(block, name, bad)
        with pytest.raises((TypeError, ValueError), match=name):
            block(*rows)


def test_a_functional_call_with_other_packed_weights_is_refused(device):
    block, rows = small_moe_block(device), random_rows(2, 3, HIDDEN, device=device)
    with pytest.raises(AttributeError, match="data is packed"):
        torch.func.functional_call(block, block.state_dict(), tuple(rows))


@pytest.mark.parametrize("state", AMBIENT_STATES)
@pytest.mark.usefixtures("fp8_with_few_heads")
def test_a_layer_built_and_run_in_a_state_gives_the_usual_bits(device, state):
    weights = LayerWeights.random(SMALL, device, dense="fp8_block", experts="nvfp4")
    rows, batch = random_rows(2, 3, HIDDEN, device=device), Batch.random(SMALL, 3, 9, device)
    cache, table = batch.kv.clone(), my.rope_table(9, 8, device=device)
    expected = weights.layer()(*rows, *batch)
    memo.forget()
    with AMBIENT_STATES[state](device):
        actual = weights.layer()(*rows.requires_grad_(), cache, *batch[1:])
        assert torch.equal(my.rope_table(9, 8, device=device), table)
    assert same_bits((actual, cache), (expected, batch.kv))
    assert not any(each.requires_grad for each in (*actual, cache))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda moe: moe.register_forward_hook(lambda _, x, y: -y), "a forward hook"),
        (lambda moe: moe.register_forward_pre_hook(lambda _, x: x), "a forward hook"),
        (lambda moe: setattr(moe, "forward", lambda x, *_: x), "a forward of its own"),
        (
            lambda moe: setattr(moe, "__class__", type("Own", (my.MoE,), {"forward": id})),
            "a forward of its own",
        ),
    ],
)
def test_a_change_to_the_experts_that_a_block_would_skip_is_refused(device, change, message):
    weights = LayerWeights.random(SMALL, device)
    block = weights.moe_block()
    change(block.experts)
    with pytest.raises(ValueError, match=message):
        block(*random_rows(2, 3, HIDDEN, device=device))
    with pytest.raises(ValueError, match=message):
        my.MoEBlock(weights.norm, weights.router, block.experts, top_k=2)


@pytest.mark.parametrize("format", [None, "fp8_group"])
@pytest.mark.parametrize("dtype", RESIDUAL_DTYPES)
@pytest.mark.usefixtures("fp8_with_few_heads")
def test_a_layer_compiles_as_one_graph(device, format, dtype):
    stored = "fp8_block" if format else "bf16"
    layer = LayerWeights.random(SMALL, device, dense=stored, experts=stored).layer(activation_format=format)
    batch, residual = Batch.random(SMALL, 3, 9, device), random_rows(3, HIDDEN, device=device)

    def step(residual, *cache):
        normed = my.rms_norm(residual, layer.next_norm, out_format=format)
        x, summed = layer(normed, residual.to(dtype), *cache, expected_context=9)
        _, again = my.rms_norm(residual, layer.next_norm, residual=summed)
        assert summed.dtype == again.dtype == dtype  # while tracing, too
        return x, summed, again

    traced_kv = batch.kv.clone()
    traced = torch.compile(step, fullgraph=True, backend="aot_eager")(residual, traced_kv, *batch[1:])
    assert same_bits((traced, traced_kv), (step(residual, *batch), batch.kv))


@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [1, 40])
def test_one_graph_replays_with_new_tokens_to_the_bits_of_an_eager_call(device, tokens):
    layer = LayerWeights.random(SMALL, device, experts="mxfp4").layer(backend="native")
    held = *random_rows(2, tokens, HIDDEN, device=device), *Batch.random(SMALL, tokens, 100, device)
    layer(*held)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(*layer(*held), *held[2:])
    for context in (70, 128):
        new = *random_rows(2, tokens, HIDDEN, device=device), *Batch.random(SMALL, tokens, context, device)
        for target, source in zip(held, new, strict=True):
            target.copy_(source)
        graph.replay()
        assert same_bits((results, held[2]), (layer(*layer(*new), *new[2:]), new[2]))


def test_a_wrong_weight_or_call_is_named():
    cpu = torch.device("cpu")
    weights, batch, x = (
        LayerWeights.random(SMALL, cpu),
        Batch.random(SMALL, 2, 9, cpu),
        random_rows(2, HIDDEN, device=cpu),
    )
    layer, cache = weights.layer(), batch.kv.clone()
    moe = functools.partial(my.MoEBlock, weights.norm, weights.router, layer.feed_forward.experts)
    for call, message in (
        (lambda: weights.mla_block(heads=3), "for 3 heads"),
        (lambda: weights.mla_block(query_norm=None), "expected both or neither"),
        (
            lambda: weights.mla_block(query_norm=None, query_up=None),
            r"down has shape \[704, 256\]; expected \[960, 256\]",
        ),
        (lambda: weights.mla_block(activation_format="fp8_row"), "which down does not take"),
        (lambda: moe(top_k=9), "top_k is 9"),
        (lambda: moe(top_k=2, stacked_shared=1), r"router has shape \[8, 256\]; expected \[7, 256\]"),
        (
            lambda: my.DecoderLayer(layer.attention, layer.feed_forward, random_norm(8, cpu)),
            "next_norm has shape",
        ),
        (lambda: layer.feed_forward(x, x, out_format="fp8_row"), "out_format came without next_norm"),
        (lambda: layer(x, x[:1], *batch), "residual has shape"),
        (lambda: layer(x, x, *batch, kv_scale=torch.ones(2)), "kv_scale has 2 values; expected 1"),
        (lambda: layer(x, x, *batch[:4], batch.seq_lens[:1]), "block_table has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert same_bits(batch.kv, cache)
