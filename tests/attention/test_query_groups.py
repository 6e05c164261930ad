"""Ragged and long queries on `native`. Without a GPU, decode_shim.py runs all but the products' pipeline."""

import contextlib
import itertools
import math
import shutil
from unittest import mock

import cuda_shim
import pytest
import torch
from decode_shim import decode_on_cpu
from hypothesis import given, settings
from hypothesis import strategies as st

import moeyard as my
from moeyard.attention.decode import api, groups
from moeyard.attention.decode.groups import Batch, Sizes
from moeyard.attention.decode.inputs import Inputs, Shape
from moeyard.attention.decode.native import decode as native
from moeyard.attention.decode.space import Problem, candidates
from moeyard.attention.decode.splits import SplitRule
from moeyard.attention.registry import HOPPER_WIDTHS, Case, find_variant
from moeyard.runtime import memo
from moeyard.runtime.device import H100
from moeyard.runtime.plan import META, NativeLaunch, Plan
from moeyard.tune.measuring import check_tunable
from moeyard.tune.mla_shapes import DecodeShape

NARROW = (256, 32)
FORMATS = [("bf16", "bf16"), ("fp16", "fp16"), ("bf16", "fp8"), ("fp8", "fp8"), ("fp8", "fp8_656")]
SPLITS = [{}, {"num_splits": 1}, {"num_splits": 3}, {"batch_invariant": True}]
each_sizes = pytest.mark.parametrize("sizes", [Sizes(3), Sizes(8, 2)], ids=str)


@pytest.fixture(params=["shim", pytest.param("gpu", marks=pytest.mark.hopper)])
def hopper(request):
    if request.param == "gpu":
        yield
        return
    if torch.cuda.is_available() or not shutil.which(cuda_shim.COMPILER):
        pytest.skip(f"for a machine with {cuda_shim.COMPILER} and no GPU")
    with decode_on_cpu():
        yield


@contextlib.contextmanager
def groups_of(sizes):
    """None is the plain launch."""
    memo.forget()
    with mock.patch.object(groups, "choose_sizes", lambda *_: sizes):
        yield
    memo.forget()


def run(inputs, sizes, **options):
    with groups_of(sizes):
        return inputs.run(backend="native", **options)


def assert_close(inputs, result):
    errors = inputs.errors(result)
    assert errors.out <= inputs.shape.limit and errors.lse <= inputs.shape.lse_limit, (inputs.shape, errors)


def assert_as_torch(result, inputs, **options):
    out, lse = inputs.run(backend="torch", **options)
    torch.testing.assert_close(result[0], out, atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(result[1], lse, atol=2e-3, rtol=0)


def indptr(counts, device, first=0):
    return torch.tensor([*itertools.accumulate(counts, initial=first)], dtype=torch.int32, device=device)


# ---- Results


@settings(max_examples=40)
@given(
    requests=st.lists(
        st.tuples(
            st.sampled_from([0, 1, 63, 64, 65]) | st.integers(0, 300), st.integers(0, 3) | st.integers(0, 40)
        ),
        min_size=1,
        max_size=5,
    ),
    heads=st.sampled_from([1, 5]),
    sizes=st.sampled_from([Sizes(1), Sizes(3), Sizes(3, 2), Sizes(12, 1), Sizes(25, 3)]),
    causal=st.booleans(),
    options=st.sampled_from(SPLITS),
)
def test_any_batch_in_groups_of_any_size(device, hopper, requests, heads, sizes, causal, options):
    lengths, queries = zip(*requests, (70, sizes.wide), strict=True)
    inputs = Inputs(Shape(lengths, heads, queries, widths=NARROW, causal=causal, spread=4), device)
    assert_close(inputs, run(inputs, sizes, **options))


@pytest.mark.parametrize(
    ("lengths", "heads", "queries"),
    [
        ((130, 130, 0, 130), 16, (1, 17, 2, 0)),
        ((150, 140), 2, 140),  # the mask crosses tiles of keys, and there is no qo_indptr
        ((20, 70), 3, (90, 1)),  # the first queries see no key
        ((66, 9), 96, (17, 1)),  # one query fills more than a block
    ],
)
def test_the_sizes_that_a_call_chooses(device, hopper, lengths, heads, queries):
    inputs = Inputs(Shape(lengths, heads, queries, spread=4), device)
    assert_close(inputs, inputs.run(backend="native"))


@each_sizes
def test_more_requests_and_groups_than_a_block_has_threads(device, hopper, sizes):
    queries = (1, 0, 4, 2, 11) * 120
    inputs = Inputs(
        Shape(tuple(index % 23 + 70 * (index % 97 == 0) for index in range(600)), 1, queries, widths=NARROW),
        device,
    )
    assert_close(inputs, run(inputs, sizes))


@each_sizes
def test_a_group_has_its_requests_scales_and_pages_of_a_flat_table(device, hopper, sizes):
    inputs = Inputs(Shape((70, 200, 130), 5, (9, 1, 20), widths=NARROW, page_size=16), device)
    inputs.options["q_scale"] = torch.tensor([0.5, 1, 2], device=device)
    inputs.options["kv_scale"] = torch.tensor([3, 0.25, 1], device=device)
    flat = torch.cat([row[:pages] for row, pages in zip(inputs.block_table, (5, 13, 9), strict=True)])
    tables = {"block_table": flat, "table_indptr": indptr((5, 13, 9), device)}
    assert_close(inputs, run(inputs, sizes, **tables, qo_indptr=inputs.options["qo_indptr"].long()))


@each_sizes
@pytest.mark.parametrize("num_splits", [None, 1])
@pytest.mark.parametrize("starts", [(2, 3, 21, 25), (-5, 0, 0, 99), (7, 7, 7, 7)])
def test_tokens_of_no_request_get_the_empty_result(device, hopper, starts, num_splits, sizes):
    inputs = Inputs(Shape((70, 200, 9), 5, 10, widths=NARROW), device)
    options = {"qo_indptr": torch.tensor(starts, device=device), "max_queries": 10, "num_splits": num_splits}
    wide = torch.full((5, 30, 264), math.nan, dtype=torch.bfloat16, device=device)
    assert_as_torch(run(inputs, sizes, out=wide[..., :256].transpose(0, 1), **options), inputs, **options)
    assert wide[..., 256:].isnan().all()


@pytest.mark.parametrize(("batch", "heads", "columns"), [(0, 2, 1), (2, 0, 1), (2, 2, 0)])
def test_empty_is_legal(device, hopper, batch, heads, columns):
    q = torch.ones(40, heads, 576, dtype=torch.bfloat16, device=device)
    table = torch.zeros(batch, columns, dtype=torch.int32, device=device)
    operands = q, q.new_ones(2, 64, 576), table, table.new_ones(batch)
    ragged = {"qo_indptr": indptr([20] * batch, device), "max_queries": 20}
    out, lse = my.mla_decode(*operands, softmax_scale=1, backend="native", **ragged)
    assert out.shape == (40, heads, 512) and (out == 0).all() and (lse == -math.inf).all()


@each_sizes
def test_a_qo_indptr_that_decreases_stays_within_the_lists(device, hopper, sizes):
    inputs = Inputs(Shape((70,) * 40, 1, (20, *[0] * 39), widths=NARROW), device)
    # Every other request claims all the tokens, and has the same keys.
    table, starts = inputs.block_table[:1].expand(40, -1), torch.tensor([0, 20] * 20 + [0], device=device)
    assert_close(inputs, run(inputs, sizes, block_table=table, qo_indptr=starts, num_splits=1))


@pytest.mark.parametrize("heads", [5, 40])
def test_batch_invariant_bits_ignore_the_groups_and_the_other_requests(device, hopper, heads):
    # The first request's mask starts before the end of a tile, and of a piece. Its later groups' does not.
    inputs = Inputs(Shape((517, 70, 0), heads, (9, 2, 1), widths=NARROW), device)
    plain = run(inputs, None, batch_invariant=True)
    assert_close(inputs, plain)
    for sizes in (Sizes(1), Sizes(4, 1)):
        assert all(map(torch.equal, plain, run(inputs, sizes, batch_invariant=True)))
    first = {"q": inputs.q[:9], "block_table": inputs.block_table[:1], "seq_lens": inputs.seq_lens[:1]}
    alone = inputs.run(**first, qo_indptr=None, backend="native", batch_invariant=True)
    assert all(torch.equal(own, part[:9]) for own, part in zip(alone, plain, strict=True))


STEPS = [
    ((1, 1, 20, 2), (130, 9, 300, 70)),
    ((6,) * 4, (64, 0, 3, 70)),
    ((0,) * 4, (9,) * 4),
    ((0, 20, 0, 1), (1, 299, 9, 9)),
]


def take_step(inputs, queries, lengths):
    inputs.options["qo_indptr"].copy_(indptr(queries, inputs.device))
    inputs.seq_lens.copy_(torch.tensor(lengths))


@each_sizes
def test_one_plan_serves_every_qo_indptr(device, hopper, sizes):
    inputs = Inputs(Shape((300,) * 4, 5, STEPS[0][0], widths=NARROW), device)
    with groups_of(sizes), mock.patch.object(native, "launch_groups", wraps=native.launch_groups) as planner:
        for step in STEPS:
            take_step(inputs, *step)
            assert_as_torch(inputs.run(backend="native"), inputs)
    assert planner.call_count == 1


@pytest.mark.hopper
@each_sizes
def test_a_graph_replays_with_a_new_qo_indptr(device, sizes):
    inputs, graph = Inputs(Shape((300,) * 4, 16, STEPS[0][0]), device), torch.cuda.CUDAGraph()
    with groups_of(sizes):
        inputs.run(backend="native")
        with torch.cuda.graph(graph):
            result = inputs.run(backend="native")
    for step in STEPS:
        take_step(inputs, *step)
        graph.replay()
        assert_as_torch(result, inputs)


@pytest.mark.hopper
@pytest.mark.parametrize(("q", "cache"), FORMATS)
@pytest.mark.parametrize("page_size", [16, 64])
@pytest.mark.parametrize(
    ("heads", "sizes"), [(16, Sizes(2)), (16, Sizes(8, 1)), (20, Sizes(9, 2)), (128, Sizes(1))]
)
def test_every_format_and_shape_of_block(device, heads, sizes, page_size, q, cache):
    shape = Shape((3000, 0, 70, 9000, 900), heads, (1, 3, 0, 75, 17), q, cache, page_size=page_size, spread=4)
    inputs = Inputs(shape, device)
    for options in ({}, {"batch_invariant": True}):
        assert_close(inputs, run(inputs, sizes, **options))


@pytest.mark.hopper
@pytest.mark.parametrize("widths", HOPPER_WIDTHS)
@pytest.mark.parametrize(("heads", "queries"), [(16, 17), (16, 2000), (128, 128)])
def test_a_long_request_among_decodes_repeats_its_bits(device, heads, queries, widths):
    inputs = Inputs(Shape((4096,) * 64, heads, (*[1] * 40, queries, *[1] * 23), widths=widths), device)
    result = inputs.run(backend="native")
    assert_close(inputs, result)
    assert all(all(map(torch.equal, result, inputs.run(backend="native"))) for _ in range(5))


# ---- Plans


def planned(batch, tokens, max_queries, heads=16, columns=64, **options):
    """From tensors that have no values, so no plan can wait for the device."""
    plan, half, ints = (
        Plan(H100),
        {"dtype": torch.bfloat16, "device": META},
        {"dtype": torch.int32, "device": META},
    )
    plan.add(
        my.mla_decode,
        torch.empty(tokens, heads, 576, **half),
        torch.empty(100, 64, 576, **half),
        torch.empty(batch, columns, **ints),
        torch.empty(batch, **ints),
        softmax_scale=1,
        qo_indptr=torch.empty(batch + 1, **ints),
        max_queries=max_queries,
        backend="native",
        **options,
    )
    assert all(isinstance(step, NativeLaunch) for step in plan.steps)
    return plan


def has_groups(plan):
    return plan.steps[0].source.entry == "mla_query_groups"


@pytest.mark.parametrize(
    ("batch", "tokens", "max_queries", "heads", "expected"),
    [
        (64, 64 * 16, 16, 16, False),
        (64, 64 * 16 - 9, 16, 16, False),
        (64, 79, 16, 16, True),
        (64, 65, 2, 16, False),
        (64, 65, 2, 128, True),
        (1, 16, 16, 128, False),
        (64, 80, 17, 16, True),
        (1, 17, 17, 16, True),
        (1, 1 << 20, 1 << 20, 128, True),
    ],
)
def test_queries_are_grouped_if_they_are_many_or_padding_costs_more(
    batch, tokens, max_queries, heads, expected
):
    assert has_groups(planned(batch, tokens, max_queries, heads)) == expected


def test_a_named_configuration_is_of_the_plain_launch():
    config = str(planned(64, 64 * 16, 16).notes["config"])
    assert not has_groups(planned(64, 79, 16, config=config))
    with pytest.warns(RuntimeWarning, match="not used with over 16 queries"):
        assert has_groups(planned(64, 80, 17, config=config))


def test_a_pinned_shape_keeps_the_plain_launch():
    with mock.patch.object(api, "MLA", mock.Mock(**{"pin_for.return_value": "a pin"})):
        assert not has_groups(planned(64, 79, 16))


@pytest.mark.parametrize(("batch", "queries", "heads"), [(5, 16, 16), (40, 3, 16), (70, 2, 128)])
def test_a_few_token_counts_launch_the_kernels_of_all(batch, queries, heads):
    def kernels(counts):
        return {step.source for count in counts for step in planned(batch, count, queries, heads).steps}

    levels = [*groups.token_levels(batch, queries), batch * queries]
    assert len(levels) <= 6 and kernels(range(queries, batch * queries + 1)) == kernels(levels)


def test_tuning_refuses_a_shape_that_only_groups_can_run():
    check_tunable(DecodeShape(4, 16, 16, 4096), "native")
    with pytest.raises(ValueError, match="cannot be tuned"):
        check_tunable(DecodeShape(4, 17, 16, 4096), "native")


def test_groups_with_too_many_tiles_to_number_are_refused():
    with pytest.raises(my.BackendError, match="over 2\\^30 tiles"):
        planned(1, 1 << 20, 1 << 20, heads=128, columns=1 << 13)


@settings(max_examples=200)
@given(
    queries=st.lists(st.integers(0, 3) | st.integers(0, 3000), min_size=1, max_size=70).filter(any),
    spare=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    heads=st.sampled_from([16, 128]) | st.integers(1, 128),
    cache=st.sampled_from(["bf16", "fp8", "fp8_656"]),
    page_size=st.sampled_from([1, 64]),
    invariant=st.booleans(),
)
def test_the_chosen_lists_hold_the_batch(queries, spare, heads, cache, page_size, invariant):
    tokens = sum(queries) + spare[0]
    case = Case("sm_90", "bf16", cache, (512, 64), heads, min(max(queries) + spare[1], tokens))
    problem = Problem(case, len(queries), page_size, 4096, SplitRule.of(None, invariant, heads))
    batch, variant = Batch(problem, tokens, 4096), find_variant("native", case)
    if (sizes := groups.choose_sizes(batch, H100)) is None:
        assert case.queries <= 16
        return
    lists = [*groups.group_lists(batch, sizes, variant, H100)]
    needed = [*map(sum, zip(*map(sizes.groups_of, queries), strict=True))]
    assert not any(needed[len(lists) :])
    for each, count in zip(lists, needed, strict=False):
        assert max(count, 1) <= each.capacity <= tokens and each.problem.rows <= 512
        assert each.config.prefetch == 0 and each.config in candidates(each.problem, variant, H100)
        assert (
            invariant
            or problem.rule.slots(each.capacity, each.config.parts) * each.problem.rows * 1040 < 18e6
        )
