"""What only the native GEMM has: its routes, its configurations and its machine code."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from native_gemm import SERVED, assert_compiles_cleanly, prepare, problem

import moeyard as my
from moeyard.formats.elements import BF16, E4M3, FP16
from moeyard.matmul import selection
from moeyard.matmul.native import gemm, space, widen
from moeyard.matmul.native.route import Route, route_for
from moeyard.matmul.samples import (
    ACTIVATION_FORMATS,
    FORMAT_PAIRS,
    grouped_error,
    in_format,
    offsets_of,
    product_error,
    random_values,
    select,
)
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.cpp.compiler import compile_kernel
from moeyard.runtime.device import H100, device_info
from moeyard.runtime.ops import planned

launch = planned(gemm.launch)

RARER = [("fp8_group", "fp8_group"), ("fp8_group", "mxfp4"), ("fp8_row", "fp8_block"), ("bf16", "fp16")]


@pytest.mark.parametrize(
    ("a_format", "w_format", "scale_range", "expected"),
    [
        ("fp8_row", "mxfp4", (127, 26), Route(E4M3, False, 1, True)),
        ("fp8_row", "mxfp4", (127, 27), Route(BF16, True, 1, True)),
        ("fp8_row", "mxfp8", (127, 0), Route(BF16, True, 1, True)),
        ("fp16", "mxfp8_e5m2", (127, 8), Route(FP16, False, 1, True)),
        ("fp16", "mxfp8_e5m2", (127, 9), Route(BF16, True, 2, True)),
        ("bf16", "mxfp4", (126, 126), Route(BF16, False, 1, True)),
        ("bf16", "mxfp4", (127, 127), Route(BF16, False, 1, False)),
        ("mxfp4", "mxfp4", (200, 0), Route(BF16, True, 1, False)),
    ],
)
def test_a_fold_is_used_only_where_it_is_exact(a_format, w_format, scale_range, expected):
    assert route_for(problem(1, a_format=a_format, w_format=w_format, scale_range=scale_range)) == expected


@pytest.mark.parametrize(("a_format", "w_format"), SERVED)
@pytest.mark.parametrize(
    ("rows", "experts"), [(1, 1), (16, 1), (128, 1), (4096, 1), (4, 32), (32, 32), (256, 32)]
)
def test_default_configurations_compile_without_spills(a_format, w_format, rows, experts):
    case = problem(rows, a_format=a_format, w_format=w_format, experts=experts)
    assert_compiles_cleanly(gemm.kernel_source(case, selection.choose("native", case, H100).config))


@pytest.mark.parametrize(
    ("a_format", "w_format", "top"),
    [
        *((a, w, 127) for a, w in FORMAT_PAIRS if not a.startswith("mx")),  # those are widened to bf16
        *(("bf16", w, 250) for w in ("mxfp4", "mxfp8", "mxfp8_e5m2")),
    ],
)
def test_every_decode_compiles(a_format, w_format, top):
    case = problem(24, a_format=a_format, w_format=w_format, scale_range=(top, 0))
    assert_compiles_cleanly(gemm.kernel_source(case, space.choose(case, H100), paired=False))


@pytest.mark.parametrize("a_format", ACTIVATION_FORMATS[1:])
def test_widening_compiles(a_format):
    assert_compiles_cleanly(widen.kernel_source(a_format))


@pytest.mark.parametrize("w_format", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("rows", [1, 100, 1 << 14])
@pytest.mark.parametrize(("n", "k", "experts"), [(1, 32, 1), (129_280, 7168, 1), (2880, 2880, 1024)])
def test_every_problem_has_an_invariant_configuration(w_format, rows, n, k, experts):
    case = problem(rows, n, k, w_format=w_format, experts=experts)._replace(batch_invariant=True)
    assert {config.slices for config in space.candidates(case, H100)} == {1}


def compiled_candidates(case, device):
    """All, for MXFP4 under the activations that take each kind of main loop. For other pairs, a sample."""
    configs = space.candidates(case, device_info(device))
    if (case.a_format, case.w_format) not in SERVED[:2]:
        sample = random.Random(0).sample(configs, min(len(configs), 8))
        configs = [each for each in configs if each.columns or each in sample]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda config: compile_kernel(gemm.kernel_source(case, config), "sm_90"), configs))
    return configs


@pytest.mark.hopper
@pytest.mark.parametrize(("a_format", "w_format"), SERVED + RARER)
def test_every_configuration_runs_on_one_packed_weight(device, a_format, w_format):
    w = in_format(random_values(328, 4256, device=device), w_format)
    packed, bias, tried = my.pack_weight(w), torch.randn(328, device=device), set()
    for m in (5, 300):
        a = in_format(random_values(m, 4256, device=device), a_format)
        case, _, out = prepare(a, packed)
        for config in compiled_candidates(case, device):
            my.gemm(a, packed, bias=bias, out=out.fill_(math.nan), config=str(config))
            assert product_error(out, a, w, bias) <= 5e-3, config
            tried.add(config)
    assert len(tried) >= 16


@pytest.mark.hopper
@pytest.mark.parametrize(("a_format", "w_format"), SERVED[:4])
def test_every_grouped_configuration_over_many_waves(device, a_format, w_format):
    counts = [700, 0, 33, 256, 1, 1500, 129]
    w = in_format(random_values(len(counts), 4288, 416, device=device), w_format)
    a = in_format(random_values(sum(counts), 416, device=device), a_format)
    packed, offsets = my.pack_weight(w), offsets_of(counts, device)
    case, _, out = prepare(a, packed, grouping="offsets", row_index=offsets)
    first = my.grouped_gemm(a, packed, offsets=offsets, backend="native")
    assert grouped_error(first, a, w, counts) <= 5e-3
    for config in compiled_candidates(case, device):
        my.grouped_gemm(a, packed, offsets=offsets, out=out.fill_(math.nan), config=str(config))
        assert torch.equal(out, first), config  # none of them cuts K, so even the bits agree


@pytest.mark.hopper
@pytest.mark.parametrize("expected_rows", [40, 128])
@pytest.mark.parametrize(
    ("a_format", "w_format", "k"),
    [
        ("bf16", "mxfp4", 96),
        ("fp8_row", "mxfp4", 672),
        ("fp16", "mxfp8", 672),
        ("fp8_group", "fp8_block", 1424),
    ],
)
def test_tiles_of_every_width_touch_only_their_experts_rows(device, a_format, w_format, k, expected_rows):
    counts = torch.tensor([0, *range(1, 260, 16), 96, 256, 300, 513], device=device)
    is_used = torch.arange(520, device=device) < counts[:, None]
    w = in_format(random_values(len(counts), 328, k, device=device), w_format)
    a = in_format(random_values(*is_used.shape, k, device=device), a_format)
    packed, bias = my.pack_weight(w), torch.randn(len(counts), 328, device=device)
    expected = my.grouped_gemm(a, packed, counts=counts, bias=bias, out_dtype=torch.float32, backend="torch")
    (a.scales if isinstance(a, my.QuantizedTensor) else a)[~is_used] = math.nan
    case, _, out = prepare(a, packed, grouping="counts", row_index=counts, expected_rows=expected_rows)
    for config in compiled_candidates(case, device):
        options = {"out": out.fill_(7), "expected_rows": expected_rows, "config": str(config)}
        my.grouped_gemm(a, packed, counts=counts, bias=bias, **options)
        assert worst_row_error(out[is_used], expected[is_used]) <= 5e-3, config
        assert (out[~is_used] == 7).all(), config


@pytest.mark.hopper
@pytest.mark.parametrize(("a_format", "w_format"), SERVED + RARER[:1])
@pytest.mark.parametrize(("counts", "n", "k"), [([5, 0, 11], 384, 2080), ([700, 33, 256], 4224, 416)])
def test_every_configuration_gathers_and_gates(device, a_format, w_format, counts, n, k):
    w = in_format(random_values(len(counts), n, k, device=device) / 8, w_format)
    a = in_format(random_values(sum(counts), k, device=device), a_format)
    packed, offsets = my.pack_weight(w), offsets_of(counts, device)
    sources = torch.randperm(sum(counts), dtype=torch.int32, device=device)
    product = my.grouped_gemm(select(a, sources), packed, offsets=offsets, out_dtype=torch.float32)
    gate, up = product.double().chunk(2, dim=-1)
    case, operands, out = prepare(a, packed, grouping="offsets", row_index=offsets, output="gated")
    case = case._replace(gathered=True)
    for config in compiled_candidates(case, device):
        out.fill_(math.nan)
        launch(case, operands._replace(sources=sources), config)
        assert worst_row_error(out, gate * gate.sigmoid() * up) <= 5e-3, config


@pytest.mark.hopper
@pytest.mark.parametrize(("a_format", "w_format"), [*SERVED, ("fp16", "mxfp8"), ("fp8_row", "fp8_row")])
def test_tiles_that_share_a_pair_of_strips_give_the_same_bits(device, a_format, w_format):
    counts = [5, 0, 19, 1] * 8
    a = in_format(random_values(sum(counts), 384, device=device), a_format)
    sources = torch.randperm(sum(counts), dtype=torch.int32, device=device)
    for pairs in (1, 11, 12):  # each remainder of three
        w = in_format(random_values(len(counts), 128 * pairs, 384, device=device) / 8, w_format)
        options = {"row_index": offsets_of(counts, device), "bias": torch.randn(w.shape[:2], device=device)}
        case, operands, out = prepare(a, my.pack_weight(w), grouping="offsets", output="gated", **options)
        case, results = case._replace(gathered=True), []
        plain = [each for each in space.candidates(case, H100) if each.tokens == 16 and each.slices == 1]
        for groups in (2, 3):
            out.fill_(math.nan)
            config = next(each for each in plain if each.row_groups == groups)
            launch(case, operands._replace(sources=sources), config)
            results.append(out.clone())
        assert torch.equal(*results)


@planned
def launch_twice(plan, case, operands, other_out, config):
    """After the first, all that the second reads early is final."""
    gemm.launch(plan, case, operands, config)
    gemm.launch(plan, case, operands._replace(out=other_out), config)
    assert [step.params["loads_early"] for step in plan.steps] == [False, True]


@pytest.mark.hopper
@pytest.mark.parametrize(("a_format", "w_format"), SERVED[:4])
@pytest.mark.parametrize("kind", ["dense", "grouped", "gathered"])
@pytest.mark.parametrize("k", [160, 2080])  # fewer panels than stages, and more
def test_loading_early_gives_the_same_bits(device, a_format, w_format, kind, k):
    counts = [16] if kind == "dense" else [5, 0, 11]
    a = in_format(random_values(16, k, device=device), a_format)
    w = in_format(random_values(*[3] * (kind != "dense"), 384, k, device=device) / 8, w_format)
    options = {} if kind == "dense" else {"grouping": "offsets", "row_index": offsets_of(counts, device)}
    output = "gated" if kind == "gathered" else "plain"
    case, operands, _ = prepare(a, my.pack_weight(w), output=output, **options)
    if kind == "gathered":
        sources = torch.randperm(16, dtype=torch.int32, device=device)
        case, operands = case._replace(gathered=True), operands._replace(sources=sources)
    for config in random.Random(0).sample(space.candidates(case, device_info(device)), 6):
        early = torch.full_like(operands.out, math.nan)
        launch_twice(case, operands, early, config)
        assert torch.equal(early, operands.out), config


@pytest.mark.hopper
@pytest.mark.parametrize("experts", [33, 257, 1024])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_table_finds_each_of_many_experts(device, experts, dtype):
    counts = (torch.randint(20, (experts,)) * torch.randint(2, (experts,))).tolist()
    a = random_values(sum(counts), 128, device=device).bfloat16()
    w = in_format(random_values(experts, 64, 128, device=device), "mxfp4")
    out = my.grouped_gemm(
        a, my.pack_weight(w), offsets=offsets_of(counts, device).to(dtype), backend="native"
    )
    assert grouped_error(out, a, w, counts) <= 5e-3


@pytest.mark.hopper
@pytest.mark.parametrize("k", [96, 256, 384, 512, 7168])
@pytest.mark.parametrize("outlier", [1, 100, 1000])
def test_fp8_sums_keep_small_terms_after_an_outlier(device, k, outlier):
    """The tensor cores truncate each term to the size of the running sum, and here all err the same way."""
    values = torch.randn(600, k, device=device).abs()
    values[:, ::500] *= outlier
    a = in_format(values, "fp8_row")
    w = in_format(torch.randn(264, k, device=device).abs(), "mxfp4")
    assert product_error(my.gemm(a, my.pack_weight(w), backend="native"), a, w) <= 5e-3


@pytest.mark.hopper
@pytest.mark.parametrize("trait", ["split", "multicast"])
def test_clusters_in_a_graph_give_the_bits_of_eager_calls(device, trait):
    a = random_values(64, 1024, device=device).bfloat16()
    packed = my.pack_weight(in_format(random_values(1024, 1024, device=device) / 32, "mxfp4"))
    config = next(c for c in space.candidates(prepare(a, packed)[0], H100) if getattr(c, trait) > 1)

    def chain():  # each product reads what the last one wrote, while their launches overlap
        x = a
        for _ in range(8):
            x = my.gemm(x, packed, config=str(config))
        return x

    stepwise = a
    for _ in range(8):
        stepwise = my.gemm(stepwise, packed, config=str(config))
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = chain()
    graph.replay()
    assert torch.equal(replayed, stepwise) and torch.equal(chain(), stepwise)


@pytest.mark.parametrize("output", ["gated", "scattered"])
@pytest.mark.parametrize("a_format", ["bf16", "fp8_row"])
@pytest.mark.parametrize(("rows", "experts"), [(1, 1), (8, 32), (1024, 32)])
def test_fused_epilogues_compile_without_spills(output, a_format, rows, experts):
    case = problem(rows, a_format=a_format, experts=experts)
    case = case._replace(output=output, gathered=output == "gated" and experts > 1)
    assert_compiles_cleanly(gemm.kernel_source(case, space.choose(case, H100)))
