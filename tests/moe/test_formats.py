"""The layer with weights of every format, and of several at once."""

import copy
import pickle

import pytest
import torch

import moeyard as my
from moeyard.formats.numbers import formats_for
from moeyard.moe.samples import LAYER_LIMIT, Experts, part_of, random_routing
from moeyard.runtime.accuracy import worst_row_error

HIDDEN, INNER = 256, 192  # the up rows start within a block of 128
FORMATS = [(each, each) for each in formats_for("weights")]
FORMATS += [("fp8_group", "fp8_block"), ("int4_fp16_128", "int4_bf16_64"), ("nvfp4", "bf16")]


def experts_in(device, *formats, count=3):
    return Experts.random(count, HIDDEN, INNER, device).stored_as(*formats)


def packed_first(experts):
    return tuple(my.pack_weight(part_of(each, 0)) for each in (experts.gate_up, experts.down))


def batch(device):
    return torch.randn(6, HIDDEN, dtype=torch.bfloat16, device=device), *random_routing(6, 3, 2, device)


def bits_of(layer):
    return {
        name: (tensor.dtype, tensor.shape, tensor.cpu().view(torch.uint8).numpy().tobytes())
        for name, tensor in layer.state_dict().items()
    }


@pytest.mark.parametrize("formats", FORMATS, ids="-".join)
def test_every_copy_has_the_same_bits(device, formats):
    experts = experts_in(device, *formats)
    layer, inputs = experts.layer(), batch(device)
    loaded, assigned, updated = (experts_in(device, *formats).layer() for _ in range(3))
    addresses = [buffer.data_ptr() for buffer in loaded.buffers()]
    loaded.load_state_dict({name: tensor.cpu() for name, tensor in layer.state_dict().items()})
    assert [buffer.data_ptr() for buffer in loaded.buffers()] == addresses
    assigned.load_state_dict(layer.state_dict(), assign=True)
    for index in range(3):
        updated.update_expert(index, part_of(experts.gate_up, index), part_of(experts.down, index))
    moved = copy.deepcopy(layer).half().cpu().float().to(device)
    out = layer(*inputs)
    assert worst_row_error(out, experts.exact(*inputs)) < LAYER_LIMIT
    for each in (loaded, assigned, updated, moved, pickle.loads(pickle.dumps(layer))):
        assert bits_of(each) == bits_of(layer)
        assert [*map(id, each.buffers())] == [
            *map(id, each.gate_up.packed.tensors + each.down.packed.tensors)
        ]
        assert torch.equal(each(*inputs), out)


def test_a_state_dict_holds_what_was_packed(device):
    experts = experts_in(device, "nvfp4", "bf16")
    layer, state = experts.layer(), experts.layer().state_dict()
    assert list(state) == ["gate_up.data", "gate_up.scales", "gate_up.global_scale", "down.data"]
    assert torch.equal(state["down.data"], experts.down)
    assert torch.equal(state["gate_up.global_scale"], experts.gate_up.global_scale)
    for changes, message in (
        ({"gate_up.global_scale": None}, "Missing key.*gate_up.global_scale"),
        ({"down.scales": torch.ones(1)}, "Unexpected key.*down.scales"),
        ({"down.data": experts.down.float()}, "down.data has dtype torch.float32"),
        ({"down.data": experts.down.half()}, "down: .*'fp16'.*'bf16'"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(
                {name: each for name, each in (state | changes).items() if each is not None}
            )


def test_shared_and_routed_experts_of_different_formats(device, backend):
    routed, shared = experts_in(device, "int4"), experts_in(device, "bf16", "fp8_block", count=1)
    x, ids, weights = batch(device)
    out = routed.layer(shared=packed_first(shared), backend=backend)(x, ids, weights)
    first = torch.zeros_like(ids[:, :1])
    expected = routed.exact(x, ids, weights) + shared.exact(x, first, first + 1.0)
    assert worst_row_error(out, expected) < LAYER_LIMIT


def test_formats_that_the_weights_do_not_take_are_refused(device):
    blocks, mixed = experts_in(device, "fp8_block"), experts_in(device, "fp8_block", "nvfp4")
    with pytest.raises(ValueError, match=r"activation_format is 'mxfp8', which gate_up .* fp8_block weights"):
        blocks.layer(activation_format="mxfp8")
    with pytest.raises(ValueError, match=r"activation_format is 'fp8_group', which down .* nvfp4 weights"):
        mixed.layer(activation_format="fp8_group")
    with pytest.raises(ValueError, match=r"which shared gate_up .* bf16 weights"):
        blocks.layer(activation_format="fp8_group", shared=packed_first(experts_in(device, "bf16")))
    with pytest.raises(ValueError, match="activation_format is 'fp8_block', which is for weights only"):
        blocks.layer(activation_format="fp8_block")
    narrow = (my.pack_weight(my.quantize(torch.ones(1, *shape), "fp8_row")) for shape in ((32, 32), (32, 16)))
    with pytest.raises(ValueError, match="multiple of 32; down has rows of 16"):
        my.MoE(*narrow, activation_format="mxfp8")


def test_tokens_that_the_weights_do_not_take_are_refused_before_they_travel(device):
    experts, (x, ids, weights) = experts_in(device, "nvfp4"), batch(device)
    shape = {"hidden": HIDDEN, "num_experts": 3, "top_k": 2, "max_tokens": 6, "backend": "torch"}
    with pytest.raises(ValueError, match=r"dispatch_format is 'fp8_row', which gate_up .* nvfp4 weights"):
        experts.local_ranks(my.EPConfig(**shape, dispatch_format="fp8_row"), 1)
    for layer in (experts.layer(), *experts.local_ranks(my.EPConfig(**shape), 1)):
        with pytest.raises(ValueError, match="x's format is 'fp8_row', which gate_up"):
            layer(my.quantize(x, "fp8_row"), ids, weights)
        assert worst_row_error(layer(x, ids, weights), experts.exact(x, ids, weights)) < LAYER_LIMIT
