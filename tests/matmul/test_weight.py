import copy
import itertools
import pickle

import pytest
import torch

import moeyard as my
from moeyard.formats.numbers import ALL_FORMATS
from moeyard.formats.tensor import record_of
from moeyard.matmul import weight
from moeyard.matmul.layouts import GFX1250, HOPPER, LAYOUTS, layout_for
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.selection import space_of
from moeyard.matmul.space import Problem
from moeyard.matmul.weight import pack_as
from moeyard.runtime.arithmetic import round_up
from moeyard.runtime.device import H100
from moeyard.runtime.trees import tensors_in


def random_bytes(format, *shape):
    *leading, k = shape
    format = ALL_FORMATS[format]
    data = torch.randint(256, (*leading, format.data_width(k)), dtype=torch.uint8)
    if format.scale is None:
        return data.view(format.data_dtype)
    *outer, width = format.scale_shape(shape)
    scales = torch.randint(256, (*outer, width * format.scale_dtype.itemsize), dtype=torch.uint8)
    factors = torch.rand(*leading, 1) if format.has_global_scale else None
    return my.QuantizedTensor(data, scales.view(format.scale_dtype), format.name, global_scale=factors)


def assert_same_bytes(first, second):
    assert (record_of(first), first.shape) == (record_of(second), second.shape)
    for one, other in zip(tensors_in(first), tensors_in(second), strict=True):
        assert torch.equal(one.view(torch.uint8).cpu(), other.view(torch.uint8).cpu())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("shape", [(1, 32), (64, 128), (3, 70, 160), (2, 330, 704)])
def test_unpack_returns_every_bit(layout, format, shape, monkeypatch):
    monkeypatch.setattr(weight, "_ELEMENTS_AT_ONCE", 2 * 70 * 160)
    q = random_bytes(format, *shape[:-1], round_up(shape[-1], ALL_FORMATS[format].column_step))
    assert_same_bytes(pack_as(q, LAYOUTS[layout]).unpack(), q)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_hopper_layout_is_as_documented(format):
    q = random_bytes(format, 128, 256)
    panels, data = pack_as(q, HOPPER).storage.data[0], q.data.view(torch.uint8)
    for row, k in torch.stack((torch.randint(128, (300,)), torch.randint(256, (300,))), 1).tolist():
        panel, warp, group, odd = panels[row // 64, k // 128], row % 64 // 16, row % 16 // 2, row % 2
        block, half, pair, second = k % 128 // 32, k % 32 // 16, k % 16 // 2, k % 2
        within = odd * 128 + pair * 16 + group * 2 + second
        if format == "mxfp4":
            assert (
                panel[(warp * 4 + block) * 256 + within] >> 4 * half & 15
                == data[row, k // 2] >> 4 * second & 15
            )
        else:
            assert panel[((warp * 4 + block) * 2 + half) * 256 + within] == data[row, k]
        assert panel[-256:][row % 64 * 4 + block] == q.scales[row, k // 32]


@pytest.mark.parametrize("format", ["int4", "bf16", "fp8_block", "fp8_group"])
def test_the_other_hopper_orders_are_as_documented(format):
    q = random_bytes(format, 256, 256)
    panels, scales = (part[0] for part in pack_as(q, HOPPER).storage)
    for row, k in torch.randint(256, (300, 2)).tolist():
        panel, warp, group, odd = panels[row // 64, k // 128], row % 64 // 16, row % 16 // 2, row % 2
        block, quarter, place = k % 128 // 32, k % 32 // 8, k % 8
        if format == "int4":
            unit = panel.view(torch.int16)[:2048].view(4, 4, 2, 8, 8)[warp, block, odd, place, group]
            assert unit >> 4 * quarter & 15 == q.data[row, k // 2] >> 4 * (k % 2) & 15
            assert (
                panel.view(torch.int16)[2048:].view(64, 4)[row % 64, block]
                == q.scales.view(torch.int16)[row, k // 32]
            )
        elif format == "bf16":
            units = panel.view(torch.int16).view(4, 4, 4, 2, 8, 8)
            assert units[warp, block, quarter, odd, place, group] == q.view(torch.int16)[row, k]
        else:
            assert (
                panel.view(4, 2, 8, 8, 16)[warp, odd, k % 128 // 16, group, k % 16]
                == q.data.view(torch.uint8)[row, k]
            )
            place, source = (row % 64, row) if format == "fp8_group" else (row % 4, row // 128)
            assert (
                scales.view(torch.int32)[row // 64, k // 128, place]
                == q.scales.view(torch.int32)[source, k // 128]
            )


def test_gfx1250_scales_lie_where_the_instruction_reads_them():
    q = random_bytes("mxfp4", 70, 2880)
    packed, padded_blocks = pack_as(q, GFX1250).storage.scales.flatten(), 92
    r, s = torch.arange(70)[:, None], torch.arange(90)
    assert torch.equal(
        packed[(r // 32) * 32 * padded_blocks + (s // 4) * 128 + (r % 32) * 4 + s % 4], q.scales
    )


@pytest.mark.parametrize("arch", ["cpu", "sm_90", "gfx1250"])
@pytest.mark.parametrize("shape", [(2880, 2880), (7168, 2048), (1024, 512)])
def test_packing_adds_at_most_three_percent(arch, shape):
    q = random_bytes("mxfp4", *shape)
    assert pack_as(q, layout_for(arch)).nbytes <= 1.03 * (q.data.nbytes + q.scales.nbytes)


def test_scale_range_ignores_zero_blocks_and_nan_rows():
    data = torch.full((3, 48), 0x11, dtype=torch.uint8)
    data[1, :16] = 0x88  # negative zeros
    scales = torch.tensor([[127, 110, 120], [0, 130, 129], [255, 1, 254]], dtype=torch.uint8)
    w = my.pack_weight(my.QuantizedTensor(data, scales, "mxfp4"))
    assert w.scale_range == (130, 17)
    assert w.row_tops[0, :3].tolist() == [127, 130, 255]


def test_packed_weight_shares_no_memory(device):
    q = random_bytes("mxfp4", 4, 64)
    source = copy.deepcopy(q).to(device)
    w = my.pack_weight(source)
    source.data.zero_()
    w.unpack().data.zero_()
    assert_same_bytes(w.unpack(), q)


def test_moving_and_pickling_repack(device):
    q = random_bytes("mxfp8", 2, 70, 96)
    w = my.pack_weight(q).to(device)
    assert w.to(device) is w
    assert w.to("cpu").layout.name == "plain"
    assert_same_bytes(w.to("cpu").unpack(), q)
    restored = pickle.loads(pickle.dumps(pack_as(q, HOPPER)))
    assert restored.layout.name == "plain"
    assert_same_bytes(restored.unpack(), q)


@pytest.mark.parametrize("shape", [(32,), (0, 32), (1, 1, 1, 32), (1025, 1, 32)])
def test_bad_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="q has shape"):
        my.pack_weight(random_bytes("mxfp4", *shape))


def test_a_plain_tensor_is_refused():
    with pytest.raises(TypeError, match="expected a QuantizedTensor"):
        my.pack_weight(torch.zeros(4, 32))


@pytest.mark.parametrize("backend", ["native", "triton"])
@pytest.mark.parametrize("w_format", ["mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_row"])
@pytest.mark.parametrize("a_format", ["bf16", "fp16", "fp8_row", "mxfp8"])
def test_rounding_a_range_up_keeps_its_kernels(backend, w_format, a_format):
    def path(scale_range):
        formats = a_format, w_format, torch.bfloat16, "hopper", scale_range
        return space_of(backend).decode_path(Problem(1, 64, 128, 1, "dense", 1, *formats, False), H100)

    for top, spread in itertools.product([0, *range(120, 180), 254], [*range(30), 64, 65, 254]):
        assert path(ScaleRange(top, spread).rounded_up()) == path(ScaleRange(top, spread))
