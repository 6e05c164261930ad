import pytest
import torch

import moeyard as my
from moeyard.formats.numbers import FORMATS, formats_for
from moeyard.matmul.weight import pack_weight
from moeyard.moe import parallel
from moeyard.moe.samples import (
    FP8_LAYER_LIMIT,
    LAYER_LIMIT,
    Experts,
    moe_samples,
    over_local_ranks,
    part_of,
    random_routing,
)
from moeyard.runtime import memo
from moeyard.runtime.accuracy import worst_row_error

HIDDEN, INNER = 96, 64


def batch(tokens, experts, device, dtype=torch.bfloat16):
    return torch.randn(tokens, HIDDEN, dtype=dtype, device=device), *random_routing(
        tokens, experts, 2, device
    )


def shared_pair(experts):
    return pack_weight(part_of(experts.gate_up, 0)), pack_weight(part_of(experts.down, 0))


def everyone_to_the_first(x):
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device=x.device)
    return ids, torch.ones_like(ids, dtype=torch.float32)


def test_the_shipped_checks_cover_every_format(device):
    """tests/verify runs them on each backend."""
    layers = [sample.arguments["experts"] for sample in moe_samples(device)]
    assert {layer.weights[0].format for layer in layers} == set(formats_for("weights"))
    assert {layer.activation_format for layer in layers} == {
        None,
        *FORMATS.keys() & formats_for("activations"),
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shared_expert_and_odd_ids(device, backend, dtype):
    experts, shared = Experts.random(3, HIDDEN, INNER, device), Experts.random(1, HIDDEN, 32, device)
    x, _, weights = batch(4, 3, device, dtype)
    ids = torch.tensor([[0, 2], [2, 2], [-1, 3], [-7, 0]], device=device)
    x[0, 0] = torch.nan
    out = experts.layer(shared=shared_pair(shared), backend=backend)(x, ids, weights)
    assert out.dtype == dtype
    expected = experts.exact(x, ids, weights) + shared.exact(x, *everyone_to_the_first(x))
    assert worst_row_error(out, expected) < LAYER_LIMIT


def test_no_tokens(device, backend):
    layer = Experts.random(3, HIDDEN, INNER, device).layer(backend=backend)
    assert layer(*batch(0, 3, device)).shape == (0, HIDDEN)


def test_batch_invariance(device, backend):
    layer = Experts.random(3, HIDDEN, INNER, device).layer(batch_invariant=True, backend=backend)
    inputs = batch(21, 3, device)
    assert torch.equal(layer(*inputs)[5:6], layer(*(part[5:6] for part in inputs)))


@pytest.mark.hopper
@pytest.mark.parametrize("format", [None, "fp8_row"])
def test_batch_invariance_where_more_rows_change_the_launches(device, format):
    layer = Experts.random(3, HIDDEN, INNER, device).layer(batch_invariant=True, activation_format=format)
    inputs = batch(600, 3, device)
    whole = layer(*inputs)
    for tokens in (9, 150):  # gathered, and sorted first
        assert torch.equal(layer(*(part[:tokens] for part in inputs)), whole[:tokens])


@pytest.mark.hopper
@pytest.mark.parametrize(("tokens", "fuses"), [(48, True), (49, False), (384, False), (385, True)])
def test_fp8_rows_leave_the_activation_out_of_a_middling_gemm(device, tokens, fuses):
    experts = Experts.random(3, HIDDEN, INNER, device)
    layer, inputs = experts.layer(activation_format="fp8_row"), batch(tokens, 3, device)
    steps = layer.plan_call(*inputs)[0].steps
    assert any(dict(step.source.constants).get("GATED") for step in steps) == fuses
    assert worst_row_error(layer(*inputs), experts.exact(*inputs, "fp8_row")) < FP8_LAYER_LIMIT


@pytest.mark.parametrize(
    ("layout", "format"), [("tokens", None), ("experts", None), ("sorted", None), ("tokens", "fp8_row")]
)
def test_over_ranks(device, backend, layout, format):
    experts = Experts.random(4, HIDDEN, INNER, device, "gpt_oss")
    config = my.EPConfig(
        hidden=HIDDEN, num_experts=4, top_k=2, max_tokens=5, layout=layout, dispatch_format=format
    )
    layers = experts.local_ranks(config, 2, activation_format=format, backend=backend)
    inputs = [batch(4, 4, device), batch(0, 4, device)]
    inputs[0][1][0] = -1
    for out, own in zip(over_local_ranks(layers, inputs), inputs, strict=True):
        assert worst_row_error(out, experts.exact(*own, format)) < (
            FP8_LAYER_LIMIT if format else LAYER_LIMIT
        )


@pytest.mark.hopper
@pytest.mark.parametrize("layout", ["sorted", "experts"])
def test_the_down_gemm_scatters_what_combine_would(device, layout, monkeypatch):
    experts = Experts.random(8, HIDDEN, INNER, device, "gpt_oss")
    config = my.EPConfig(
        hidden=HIDDEN, num_experts=8, top_k=2, max_tokens=70, layout=layout, combine_mode="scatter"
    )
    inputs = [batch(tokens, 8, device) for tokens in (70, 0, 3, 33)]
    layers = experts.local_ranks(config, 4, batch_invariant=True)
    with monkeypatch.context() as patches:
        patches.setattr(parallel, "scattered_product", lambda *args, **options: False)
        staged = torch.cat(over_local_ranks(layers, inputs))
    memo.forget()
    monkeypatch.setattr(parallel, "grouped_gemm", None)  # the down GEMM must now be the fused one
    inputs.reverse()  # so that what the first run left in the arena is of no help
    fused = torch.cat(over_local_ranks(layers, inputs)[::-1])
    assert torch.equal(fused, staged)
    assert worst_row_error(fused, torch.cat([experts.exact(*own) for own in inputs[::-1]])) < LAYER_LIMIT


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("options", "launches"),
    [({}, 4), ({"activation_format": "fp8_row"}, 5), ({"shared": True}, 6), ({"fuse": False}, 5)],
)
def test_launches(device, options, launches):
    experts = Experts.random(3, HIDDEN, INNER, device)
    layer = experts.layer(**options | {"shared": shared_pair(experts) if "shared" in options else None})
    x, ids, weights = batch(9, 3, device)
    out = layer(x, ids, weights)
    assert len(layer.plan_call(x, ids, weights)[0].steps) == launches
    expected = experts.exact(x, ids, weights, layer.activation_format)
    if "shared" in options:
        expected += experts.exact(x, *everyone_to_the_first(x))
    assert worst_row_error(out, expected) < (FP8_LAYER_LIMIT if layer.activation_format else LAYER_LIMIT)


@pytest.mark.parametrize("with_shared", [False, True])
def test_a_call_drives_its_ep(device, with_shared):
    experts = Experts.random(3, HIDDEN, INNER, device)
    (ep,) = my.ExpertParallel.local(
        my.EPConfig(hidden=HIDDEN, num_experts=3, top_k=2, max_tokens=8), 1, device
    )
    x, ids, weights = batch(6, 3, device)
    out = experts.layer(ep=ep, shared=shared_pair(experts) if with_shared else None)(x, ids, weights)
    expected = experts.exact(x, ids, weights) + with_shared * experts.exact(x, *everyone_to_the_first(x))
    assert worst_row_error(out, expected) < LAYER_LIMIT


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("native", marks=pytest.mark.hopper)])
def test_one_graph_replays_with_new_routing(device, backend):
    experts = Experts.random(16, HIDDEN, INNER, device)
    layer = experts.layer(backend=backend)
    x, logits = batch(50, 16, device)[0], torch.randn(50, 16, device=device)
    layer(x, *my.route(logits, 4, backend=backend))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        routing = my.route(logits, 4, backend=backend)
        out = layer(x, *routing)
    for favour in (0, 100):
        logits.normal_()[:, 3] += favour
        graph.replay()
        assert worst_row_error(out, experts.exact(x, *routing)) < LAYER_LIMIT


def test_state_dict_holds_the_unpacked_bytes(device):
    first, second = (Experts.random(3, HIDDEN, INNER, device, "gpt_oss") for _ in range(2))
    source, target = first.layer(), second.layer()
    state = source.state_dict()
    assert torch.equal(state["gate_up.data"], first.gate_up.data)
    assert torch.equal(state["down.scales"], first.down.scales)
    target.load_state_dict(state)
    inputs = batch(4, 3, device)
    assert torch.equal(target(*inputs), source(*inputs))
    with pytest.raises(RuntimeError, match=r"down\.data holds shape"):
        target.load_state_dict(
            state | {"down.data": state["down.data"][:2], "down.scales": state["down.scales"][:2]}
        )


@pytest.mark.gpu
def test_moving_the_module_repacks(device):
    experts = Experts.random(3, HIDDEN, INNER, torch.device("cpu"))
    inputs = batch(4, 3, "cpu")
    out = experts.layer().to(device)(*(part.to(device) for part in inputs))
    assert worst_row_error(out, experts.exact(*inputs)) < LAYER_LIMIT


def test_refusals():
    cpu = torch.device("cpu")
    experts = Experts.random(3, HIDDEN, INNER, cpu)
    gate_up, down = pack_weight(experts.gate_up), pack_weight(experts.down)
    with pytest.raises(TypeError, match="gate_up is a QuantizedTensor"):
        my.MoE(experts.gate_up, down)
    with pytest.raises(ValueError, match=r"expected \[3, 128, 96\]"):
        my.MoE(down, down)
    with pytest.raises(ValueError, match="down_bias has shape"):
        my.MoE(gate_up, down, down_bias=torch.zeros(HIDDEN))
    with pytest.raises(ValueError, match="shared gate_up has shape"):
        my.MoE(gate_up, down, shared=(gate_up, down))
    ep = my.ExpertParallel.local(my.EPConfig(hidden=HIDDEN, num_experts=4, top_k=2, max_tokens=1), 2, cpu)[0]
    with pytest.raises(ValueError, match="ep has num_experts 4; these weights on 2 ranks need 6"):
        my.MoE(gate_up, down, ep=ep)
    x, ids, weights = batch(2, 3, cpu)
    with pytest.raises(TypeError, match=r"x has dtype torch\.float32"):
        my.MoE(gate_up, down)(x.float(), ids, weights)
    with pytest.raises(ValueError, match="topk_weights has shape"):
        my.MoE(gate_up, down)(x, ids, weights[:, :1])


def test_an_unknown_backend_is_refused_at_once():
    with pytest.raises(ValueError, match="backend is 'cutlass'"):
        Experts.random(2, 64, 32, torch.device("cpu")).layer(backend="cutlass")
