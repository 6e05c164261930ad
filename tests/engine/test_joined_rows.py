import pytest
import torch

import moeyard as my
from moeyard.checkpoints.joining import split_mlp
from moeyard.integrations.vllm.matrix import can_join, join_rows, with_more_experts
from moeyard.matmul.layouts import LAYOUTS
from moeyard.matmul.weight import pack_as

FORMATS = ["bf16", "mxfp4", "mxfp8", "nvfp4", "int4", "fp8_row", "fp8_group", "fp8_block"]


def drawn(*shape, format):
    values = torch.randn(shape, dtype=torch.bfloat16)
    return values if format == "bf16" else my.quantize(values, format)


def values_of(weight):
    return weight if isinstance(weight, torch.Tensor) else weight.dequantize()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", FORMATS)
def test_a_joined_weight_follows_its_parts(layout, format):
    first, second, later = (drawn(rows, 384, format=format) for rows in (256, 80, 80))
    packed = [pack_as(each, LAYOUTS[layout]) for each in (first, second)]
    assert can_join(256, packed[0].record, packed[1].record)
    whole, (upper, lower) = join_rows(packed)
    assert all(tensor.is_contiguous() for each in (whole, upper, lower) for tensor in each.tensors)
    assert torch.equal(values_of(whole.unpack()), torch.cat((values_of(first), values_of(second))))
    lower.update(later)
    assert torch.equal(values_of(whole.unpack()), torch.cat((values_of(upper.unpack()), values_of(later))))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", FORMATS)
def test_stacked_parts_of_an_mlp_add_up_to_it(layout, format):
    routed, gate_up, down = (
        drawn(2, 384, 128, format=format),
        drawn(512, 384, format=format),
        drawn(384, 256, format=format),
    )
    whole, own = with_more_experts(pack_as(routed, LAYOUTS[layout]), 2)
    x, total = torch.randn(384, dtype=torch.float64), 0

    def mlp(first, second):
        gate, up = (values_of(first).double() @ x).chunk(2)
        return values_of(second).double() @ (torch.nn.functional.silu(gate) * up)

    for index, (rows, columns) in enumerate(split_mlp(gate_up, down, 2), start=2):
        whole.update(columns, expert=index)
        total += mlp(rows, whole.expert(index))
    assert torch.allclose(total, mlp(gate_up, down))
    assert torch.equal(values_of(own.unpack()), values_of(routed))


def test_rows_that_end_inside_a_strip_or_a_block_are_not_joined():
    plain, blocks = (
        my.pack_weight(drawn(128, 384, format=format)).record for format in ("bf16", "fp8_block")
    )
    assert can_join(192, plain, plain)
    assert not any((can_join(96, plain, plain), can_join(192, blocks, blocks), can_join(128, plain, blocks)))
