import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moeyard as my
from moeyard.bench.quantize import measure
from moeyard.formats.encode import SCALE_RULES, encode
from moeyard.formats.numbers import FORMATS
from moeyard.quant.rows import Rows, rows_of
from moeyard.quant.samples import differing_share, on_the_cpu
from moeyard.verify.sweep import checks


def assert_matches_reference(x, format, backend, **options):
    actual = my.quantize(x, format, backend=backend, **options)
    assert differing_share(actual, on_the_cpu(x, format, **options)) == 0


def test_awkward_values_give_the_same_bits(device, backend):
    results = list(checks("quantize", device, backend))
    assert len(results) == 60
    assert [check for check in results if not check.passed] == []


@pytest.mark.parametrize("format", FORMATS)
def test_every_bf16_value(device, backend, format):
    values = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.bfloat16)
    # Neighbours share a scale, and values 16 apart span a few binades.
    x = torch.cat([values, values.view(-1, 32, 16).mT.flatten()])
    assert_matches_reference(x.view(-1, max(FORMATS[format].block or 0, 32)), format, backend)


@given(
    leading=st.lists(st.integers(0, 4), max_size=2),
    blocks=st.sampled_from([0, 1, 3, 90, 129]),
    format=st.sampled_from(list(FORMATS)),
    rule=st.sampled_from(SCALE_RULES),
)
def test_any_shape(device, backend, leading, blocks, format, rule):
    x = torch.randn(*leading, 32 * blocks, device=device).half()
    options = {"rule": rule} if format.startswith("mx") else {}
    assert_matches_reference(torch.atleast_2d(x) if format == "fp8_block" else x, format, backend, **options)


@pytest.mark.parametrize("format", ["fp8_group", "fp8_block"])
def test_partial_blocks(device, backend, format):
    x = torch.randn(2, 576, 704, device=device).bfloat16()
    assert_matches_reference(x if x.is_cuda or backend == "torch" else x[:, :136, :192], format, backend)


@pytest.mark.parametrize("shape", [(), (3, 1, 1), (5, 1), (3, 5, 1)], ids=str)
def test_a_given_global_scale_broadcasts_and_is_copied(device, backend, shape):
    x, factor = torch.randn(3, 5, 48, device=device), torch.rand(shape, device=device) / 100
    assert_matches_reference(x, "nvfp4", backend, global_scale=factor)
    kept = my.quantize(x, "nvfp4", global_scale=factor, backend=backend).global_scale
    assert torch.equal(kept, factor) and kept.data_ptr() != factor.data_ptr()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_int4_scales_follow_the_input(dtype):
    for group_size, scales in ((None, 8), (64, 4), (128, 2)):
        q = my.quantize(torch.ones(256, dtype=dtype), "int4", group_size=group_size)
        assert (len(q.scales), q.scales.dtype) == (scales, dtype if dtype.itemsize == 2 else torch.bfloat16)


VIEWS = {
    "padded rows": lambda x: x.view(-1, 128)[:, 32:96],
    "misaligned rows": lambda x: x.view(-1, 128)[:, 1:65],
    "columns": lambda x: x.view(-1, 128).T[:, :64],
    "swapped axes": lambda x: x.view(4, 4, 4, 128).permute(2, 0, 1, 3)[:3, 1:, :3, :64],
    "six axes": lambda x: x.view(2, 2, 2, 2, 2, 2, 128).permute(5, 4, 3, 2, 1, 0, 6)[..., :64],
    "repeated row": lambda x: x[:64].expand(5, 64),
}


@pytest.mark.parametrize("format", ["mxfp4", "fp8_row", "fp8_group", "fp8_block", "nvfp4"])
@pytest.mark.parametrize("view", VIEWS)
def test_views_amid_nan(device, backend, view, format):
    memory = torch.full((8192,), torch.nan, dtype=torch.bfloat16, device=device)
    owned = VIEWS[view](torch.arange(8192, device=device)).unique()
    memory[owned] = torch.randn(len(owned), device=device).bfloat16()
    assert_matches_reference(VIEWS[view](memory), format, backend)


def test_axes_that_follow_on_are_merged():
    x = torch.empty(2, 3, 1, 5, 64)
    assert rows_of(x, join=True) == Rows(1920, (1,), (0,))
    assert rows_of(x, join=False) == Rows(64, (30,), (64,))
    assert rows_of(x[:, :2, :, :, :32], join=True) == Rows(32, (10, 2), (64, 960))


def test_a_row_longer_than_any_tile(device, backend):
    x = torch.randn(2, 70_000, device=device)
    x[0, 5], x[1, -1] = 100, -100
    assert_matches_reference(x, "fp8_row", backend)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("columns", [1, 77])
@pytest.mark.parametrize("format", ["fp8_row", "fp8_group", "fp8_block"])
def test_fp8_rows_of_any_length(device, backend, format, columns):
    assert_matches_reference(torch.randn(5, columns, device=device), format, backend)


def test_a_parameter_is_read_and_left_alone(device, backend):
    weight = torch.nn.Parameter(torch.randn(4, 64, device=device))
    before = weight.clone()
    assert not my.quantize(weight, "fp8_row", backend=backend).scales.requires_grad
    assert torch.equal(weight, before)


@pytest.mark.parametrize(
    ("x", "format", "options", "error", "message"),
    [
        (torch.ones(2, 48), "mxfp4", {}, ValueError, r"x has shape \[2, 48\].*multiple of 32"),
        (torch.ones(()), "fp8_row", {}, ValueError, "x has no axes"),
        (torch.ones(32).double(), "mxfp4", {}, TypeError, "x has dtype torch.float64"),
        ([1.0] * 32, "mxfp4", {}, TypeError, "x is a list"),
        (torch.ones(32), "int3", {}, ValueError, "format is 'int3'"),
        (torch.ones(32), "fp8_block", {}, ValueError, "x has one axis"),
        (torch.ones(24), "nvfp4", {}, ValueError, "multiple of 16"),
        (torch.ones(96), "int4", {"group_size": 64}, ValueError, "multiple of 64"),
        (torch.ones(96), "int4", {"group_size": 48}, ValueError, "group_size is 48; .* 32, 64, 128"),
        (torch.ones(96), "int4", {"group_size": 0}, ValueError, "group_size is 0"),
        (torch.ones(128), "fp8_group", {"group_size": 64}, ValueError, "fp8_group has no choice"),
        (torch.ones(32), "nvfp4", {"rule": "rceil"}, ValueError, "rule is 'rceil', but nvfp4"),
        (torch.ones(32), "mxfp4", {"global_scale": torch.ones(())}, ValueError, "mxfp4 has none"),
        (torch.ones(32), "nvfp4", {"global_scale": 0.5}, TypeError, "global_scale is a float"),
        (torch.ones(2, 32), "nvfp4", {"global_scale": torch.ones(2)}, ValueError, r"broadcasts to \[2, 1\]"),
        (torch.ones(32), "mxfp4", {"rule": "round"}, ValueError, "rule is 'round'"),
        (torch.ones(32), "mxfp4", {"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
)
def test_bad_arguments_are_named(x, format, options, error, message):
    with pytest.raises(error, match=message):
        my.quantize(x, format, **options)


def test_the_benchmark_checks_what_it_times():
    results = list(measure(torch.device("cpu"), "torch", quick=True))
    assert [each.passed and each.peers_us["copy"] > 0 for each in results] == [True] * len(FORMATS)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "fp8_row", "fp8_group", "fp8_block", "nvfp4", "int4"])
def test_a_graph_replays_on_new_values(device, backend, format):
    x = torch.randn(33, 2880, device=device).bfloat16()
    my.quantize(x, format, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = my.quantize(x * 2, format, backend=backend)
    x.normal_()
    graph.replay()
    assert differing_share(q, encode(x.cpu() * 2, format)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp8", "fp8_row", "fp8_group"])
@pytest.mark.parametrize("backend", ["triton", pytest.param("native", marks=pytest.mark.hopper)])
def test_offsets_past_32_bits(device, backend, format):
    x = torch.randn(4096, device=device).bfloat16().expand(2**19 + 3, 4096)
    q = my.quantize(x, format, backend=backend)
    assert differing_share(my.QuantizedTensor(q.data[-5:], q.scales[-5:], format), encode(x[:5], format)) == 0
