"""The native GEMM's tile heights, and the tiles that its producer posts for the consumers."""

import dataclasses
import math

import pytest
import torch
from native_gemm import SERVED, assert_compiles_cleanly, prepare, problem

import moeyard as my
from moeyard.matmul.api import MAX_ROWS
from moeyard.matmul.native import gemm, space
from moeyard.matmul.samples import grouped_error, in_format, offsets_of, product_error, random_values
from moeyard.matmul.weight import MAX_N
from moeyard.runtime.device import H100
from moeyard.runtime.plan import Plan
from moeyard.warmup import stand_ins

TALL_HEIGHTS = [96, *range(104, 209, 8), 224, 240, 256]


def plain_tile(case, tokens, epilogue="direct"):
    wanted = {"tokens": tokens, "row_groups": 2, "strips": 1, "slices": 1, "cluster": 1, "blocks": 1}
    wanted |= {"epilogue": epilogue}
    return next(
        each for each in space.candidates(case, H100) if all(getattr(each, k) == v for k, v in wanted.items())
    )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(100, {104}), (200, {104, 200}), (600, {104, 120, 152, 200}), (1900, {240}), (4096, set())],
)
def test_a_snug_height_is_offered_only_where_a_lower_needs_more_tiles(rows, expected):
    heights = {each.tokens for each in space.candidates(problem(rows, a_format="fp8_row"), H100)}
    of_block_fp8 = space.candidates(problem(rows, a_format="fp8_group", w_format="fp8_block"), H100)
    assert heights - {each.tokens for each in of_block_fp8} == expected


@pytest.mark.parametrize("tokens", TALL_HEIGHTS)
def test_tall_tiles_of_4_bit_weights_compile_without_spills(tokens):
    case = problem(2 * tokens, a_format="fp8_row")
    assert_compiles_cleanly(gemm.kernel_source(case, plain_tile(case, tokens)))


@pytest.mark.parametrize(("a_format", "w_format"), [*SERVED, ("fp8_row", "fp8_row")])
@pytest.mark.parametrize("experts", [1, 32, 64, 512])
def test_posted_tiles_fit_shared_memory(a_format, w_format, experts):
    case = space.representative(problem(64, a_format=a_format, w_format=w_format, experts=experts))
    for config in space.fitting(case, H100):
        taken = dict(gemm.kernel_source(case, config).constants)["SHARED_BYTES"]
        assert config.blocks * (taken + 1024) <= 228 * 1024, config


def test_a_released_configuration_keeps_its_stages_where_no_tile_can_be_posted():
    case = problem(96, a_format="fp8_row", w_format="fp8_row", experts=512)
    config = plain_tile(case, 96, "tma")
    assert config.stages == 7 and not dict(gemm.kernel_source(case, config).constants)["POSTS_TILES"]


@pytest.mark.parametrize(
    ("w_format", "rows", "tiles", "blocks"),
    [
        ("fp8_block", 8, 100, 100),
        ("fp8_block", 8, 133, 67),
        ("fp8_block", 8, 288, 96),
        ("bf16", 8, 400, 100),
        ("bf16", 8, 529, 132),  # too many waves
        ("bf16", 16, 144, 132),  # two tiles read each weight
        ("mxfp4", 8, 288, 132),
    ],
)
def test_a_few_waves_that_memory_bounds_have_one_size(w_format, rows, tiles, blocks):
    n, plan = 128 * tiles, Plan(H100)
    config = plain_tile(problem(rows, n, 256, w_format=w_format), 8)
    a, w = stand_ins.empty(rows, 256, dtype=torch.bfloat16), stand_ins.packed(w_format, (n, 256), H100.arch)
    plan.add(my.gemm, a, w, config=str(config))
    assert plan.steps[0].geometry.grid == (blocks,)


@pytest.mark.hopper
@pytest.mark.parametrize(("a_format", "w_format"), [SERVED[2], SERVED[3], SERVED[6]])
@pytest.mark.parametrize("multicast", [1, 2])
def test_even_waves_leave_out_no_tile(device, a_format, w_format, multicast):
    """Each busy expert has 22 tiles, so 6 fill a wave."""
    experts, n, k = 26, 2816, 256
    w = in_format(random_values(experts, n, k, device=device), w_format)
    packed, case = my.pack_weight(w), problem(20, n, k, a_format, w_format, experts)
    config = dataclasses.replace(plain_tile(case, 32), multicast=multicast)
    assert config in space.candidates(case, H100)
    for busy in (6, 7, 12, 13, 19, 24, 25):
        counts = [20] * busy + [0] * (experts - busy)
        a, offsets = (
            in_format(random_values(sum(counts), k, device=device), a_format),
            offsets_of(counts, device),
        )
        out = torch.full((sum(counts), n), math.nan, dtype=torch.bfloat16, device=device)
        my.grouped_gemm(a, packed, offsets=offsets, expected_rows=20, out=out, config=str(config))
        assert grouped_error(out, a, w, counts) <= 5e-3, busy


@pytest.mark.hopper
@pytest.mark.parametrize("tokens", TALL_HEIGHTS)
def test_tall_tiles_of_4_bit_weights_give_the_bits_of_short_ones(device, tokens):
    for k in (96, 256, 384, 1440):  # the loop may end after either of two turns
        a = in_format(random_values(2 * tokens - 3, k, device=device), "fp8_row")
        w = in_format(random_values(9000, k, device=device), "mxfp4")
        packed = my.pack_weight(w)
        case, _, out = prepare(a, packed)
        expected = my.gemm(a, packed, config=str(plain_tile(case, 64)))
        assert product_error(expected, a, w) <= 5e-3
        for epilogue in ("direct", "tma"):
            my.gemm(a, packed, out=out.fill_(math.nan), config=str(plain_tile(case, tokens, epilogue)))
            assert torch.equal(out, expected), (k, epilogue)


@pytest.mark.hopper
@pytest.mark.parametrize(("a_format", "w_format"), SERVED[:3])
@pytest.mark.parametrize("rows", [4, 200])
def test_a_producer_many_tiles_ahead_overwrites_none(device, a_format, w_format, rows):
    """With one panel to a tile, the ring holds a tile in each stage."""
    counts = torch.randint(2 * rows, (96,)).tolist()
    a = in_format(random_values(sum(counts), 128, device=device), a_format)
    w = in_format(random_values(len(counts), 8192, 128, device=device), w_format)
    out = my.grouped_gemm(a, my.pack_weight(w), offsets=offsets_of(counts, device), backend="native")
    assert grouped_error(out, a, w, counts) <= 5e-3


@pytest.mark.hopper
@pytest.mark.parametrize(("m", "n"), [(MAX_ROWS, 8), (8, MAX_N)])
def test_a_posted_tile_reaches_the_last_row_and_column(device, m, n):
    a = torch.randn(m, 32, dtype=torch.bfloat16, device=device)
    w = my.quantize(torch.randn(1, n, 32, dtype=torch.bfloat16, device=device), "mxfp4")
    out = my.grouped_gemm(a, my.pack_weight(w), offsets=offsets_of([m], device), backend="native")
    last = my.QuantizedTensor(w.data[0, -300:], w.scales[0, -300:], "mxfp4")
    assert product_error(out[-300:, -300:], a[-300:], last) <= 5e-3
