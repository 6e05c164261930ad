"""`index_scores` and `index_top_k`. In every random call, page 0 and each slot with no key hold NaN."""

import math

import pytest
import torch

import moeyard as my
from moeyard.attention.indexer import api
from moeyard.attention.indexer.accuracy import choice_errors, exact_rows, score_errors
from moeyard.attention.indexer.inputs import Shape, random_call

UNTOUCHED = 12345.0
CONTEXTS = (130, 0, 3, 321)


def check_scores(call, backend):
    columns = call.get("max_context", call["block_table"].shape[1] * call["cache"].shape[1])
    memory = torch.full((len(call["q"]) + 2, columns + 3), UNTOUCHED, device=call["q"].device)
    scores = my.index_scores(**call, out=memory[1:-1, 1:-2], backend=backend)
    [error] = score_errors(call, scores)
    assert error.size <= error.limit
    assert (memory != UNTOUCHED).sum() == sum(len(row.scores) for row in exact_rows(call))
    return scores


def check_choice(call, k, backend):
    positions = my.index_top_k(**call, k=k, backend=backend)
    [error] = choice_errors(call, positions)
    assert positions.shape == (len(call["q"]), k) and error.size <= error.limit
    return positions


def test_scores_from_appended_keys_follow_the_formula(device, backend):
    """Small whole numbers are exact in E4M3, under a scale that is a power of two."""
    keys, q = (torch.randint(-7, 8, size, device=device).float() for size in ((100, 128), (2, 64, 128)))
    weights, table = torch.randn(2, 64, device=device), torch.tensor([[2, 0]], device=device)
    cache = torch.full((3, 64, 132), 255, dtype=torch.uint8, device=device)
    slots = torch.arange(128, 228, device=device) % 192
    my.index_append(cache, keys, slots, power_of_two_scales=True, backend=backend)
    lens = torch.tensor([100], device=device)
    scores = my.index_scores(q.to(torch.float8_e4m3fn), weights, cache, table, lens, backend=backend)
    expected = torch.einsum("th,thk->tk", weights.double(), (q.double() @ keys.double().T).relu())
    assert (scores[:, :99] - expected[:, :99]).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    "shape",
    [
        Shape((1500, 64, 0, 65)),
        Shape(CONTEXTS, 50, 2, page_size=128),
        Shape((1300, 5), queries=5),
        Shape(CONTEXTS, 32, (9, 1, 5, 0), page_size=16),
        Shape(CONTEXTS, 16, 3, page_size=1),
        Shape(CONTEXTS, 64, 2, "bf16"),
        Shape(CONTEXTS, 5, 1, "fp16", page_size=7),
    ],
    ids=str,
)
def test_shapes(device, backend, shape):
    check_scores(random_call(shape, device), backend)


def test_masks(device, backend):
    call = random_call(Shape(CONTEXTS, queries=3), device)
    check_scores(call | {"causal": False}, backend)
    lengths = torch.tensor([0, 64, 65, 9, 9, 9, -1, 2, 1 << 40, 1, 320, 200], device=device)
    check_scores(call | {"causal": False, "lengths": lengths}, backend)
    check_scores(call | {"max_context": 70}, backend)


@pytest.mark.parametrize("requests", [32, 33])
def test_as_many_requests_as_a_warp_has_lanes(device, backend, requests):
    check_scores(random_call(Shape(tuple(index * 37 % 200 for index in range(requests))), device), backend)


def test_more_requests_than_a_block_has_threads(device, backend):
    contexts = tuple(3 * (request % 37 == 0) + 70 * (request == 399) for request in range(400))
    check_scores(random_call(Shape(contexts), device), backend)


@pytest.mark.parametrize(("heads", "page_size"), [(64, 64), (32, 16)])
def test_pages_outside_the_cache_score_zero(device, backend, heads, page_size):
    call = random_call(Shape((320, 200), heads, 5, page_size=page_size), device)
    table = call["block_table"] = call["block_table"].long()
    table[0, [0, 2, 320 // page_size - 1]] = -1
    table[1, :3] = torch.tensor([len(call["cache"]), (1 << 32) + 1, -(1 << 40)], device=device)
    scores = check_scores(call, backend)
    assert (scores[:5, :page_size] == 0).all() and (scores[5:, : 3 * page_size] == 0).all()


def test_lengths_out_of_range_are_clamped(device, backend):
    call = random_call(Shape((128, 128, 128), spare_columns=0), device)
    check_scores(call | {"seq_lens": torch.tensor([-5, 1 << 40, 129], device=device)}, backend)


@pytest.mark.parametrize("starts", [[2, 3, 3, 9], [-4, 0, 11, 99]])
def test_tokens_of_no_request_choose_nothing(device, backend, starts):
    call = random_call(Shape((130, 70, 90), queries=(4, 4, 4)), device)
    call["qo_indptr"] = torch.tensor(starts, device=device)
    check_scores(call, backend)
    assert (check_choice(call, 80, backend)[8:11] == -1).all()


def test_query_starts_that_fall_stay_within_the_results(device, backend):
    call = random_call(Shape((130, 70, 90), queries=(4, 4, 4)), device)
    call["qo_indptr"] = torch.tensor([9, 2, 7, 1], device=device)
    positions = my.index_top_k(**call, k=80, backend=backend)
    assert positions.min() >= -1 and positions.max() < 130


def test_a_nan_stays_in_its_row_or_column(device, backend):
    call = random_call(Shape((130,), queries=4), device)
    call["q"].view(torch.uint8)[1, 3, 5], call["weights"][2, 63] = 255, math.nan
    call["cache"].flatten(1)[call["block_table"][0, 0], 128 * 7] = 255
    is_nan = check_scores(call, backend)[:, :127].isnan()
    assert is_nan.sum(dim=1).tolist() == [1, 127, 127, 1] and is_nan[:, 7].all()


def test_strided_arguments(device, backend):
    call = random_call(Shape(CONTEXTS, queries=3), device)
    pages = torch.full((len(call["cache"]), 3, 64, 132), 255, dtype=torch.uint8, device=device)
    views = {name: call[name].transpose(0, 1).contiguous().transpose(0, 1) for name in ("q", "weights")}
    views |= {"cache": pages[:, 1].copy_(call["cache"]), "block_table": call["block_table"].T.contiguous().T}
    check_scores(call | views, backend)


@pytest.mark.parametrize(
    "shape", [Shape((0, 0)), Shape((9,), queries=0), Shape((0,), spare_columns=0)], ids=str
)
def test_empty_calls(device, backend, shape):
    call = random_call(shape, device)
    check_scores(call, backend)
    assert (check_choice(call, 4, backend) == -1).all()


@pytest.mark.parametrize("queries", [5, (3, 0, 1, 14)])
def test_index_top_k_is_top_k_of_the_scores_in_any_windows(device, backend, queries, monkeypatch):
    call = random_call(Shape(CONTEXTS, queries=queries), device)
    monkeypatch.setattr(api, "_WINDOW_BYTES", 8 * 4 * 448)
    lengths = torch.tensor([len(row.scores) for row in exact_rows(call)], device=device)
    expected = my.top_k(my.index_scores(**call, backend=backend), 100, lengths=lengths, backend="torch")
    assert check_choice(call, 100, backend).equal(expected)


def test_the_checks_notice_a_wrong_result(device):
    call = random_call(Shape((130,)), device)
    scores, positions = my.index_scores(**call, backend="torch"), my.index_top_k(**call, k=9, backend="torch")
    wrong_lists = (
        torch.arange(9, device=device)[None],
        positions.flip(1),
        positions.clamp(max=positions[0, -2]),
    )
    errors = [*score_errors(call, scores.roll(1)), *(next(choice_errors(call, each)) for each in wrong_lists)]
    assert all(error.size > 10 * error.limit for error in errors)


# ---- On a GPU


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        Shape((131072, 1, 70001)),
        Shape((9000,), queries=2050),
        Shape((5000, 20000, 300), 32, (700, 1, 300), page_size=16),
        Shape((30000, 9000), 64, 2, "bf16"),
    ],
    ids=str,
)
def test_large_calls(device, backend, shape):
    call = random_call(shape, device)
    tokens = {*range(0, len(call["q"]), 1 + len(call["q"]) // 41), len(call["q"]) - 1}
    positions = my.index_top_k(**call, k=2048, backend=backend)
    scores = my.index_scores(**call, backend=backend)
    for error in (*score_errors(call, scores, tokens), *choice_errors(call, positions, tokens)):
        assert error.size <= error.limit
    assert all(my.index_top_k(**call, k=2048, backend=backend).equal(positions) for _ in range(3))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("native", marks=pytest.mark.hopper)])
def test_a_graph_replays_with_new_lengths_and_pages(device, backend):
    call = random_call(Shape((40000,) * 3, queries=(4, 4, 4)), device)
    my.index_top_k(**call, k=512, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        positions = my.index_top_k(**call, k=512, backend=backend)
    for contexts, starts in (([40000, 0, 513], [0, 4, 8, 12]), ([2, 9001, 33333], [0, 3, 4, 7])):
        call["seq_lens"].copy_(torch.tensor(contexts))
        call["qo_indptr"].copy_(torch.tensor(starts))
        call["block_table"].copy_(call["block_table"].roll(1, dims=0))
        graph.replay()
        [error] = choice_errors(call, positions)
        assert error.size <= error.limit


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "page_size"), [(64, 64), (32, 16)])
def test_a_cache_past_4_gib(device, backend, heads, page_size):
    call = random_call(Shape((320,), heads, 5, page_size=page_size), device)
    first_page = (1 << 32) // (132 * page_size) + 1
    cache = torch.empty(first_page + len(call["cache"]), page_size, 132, dtype=torch.uint8, device=device)
    table, keys = call["block_table"] + first_page, torch.randn(320, 128, device=device)
    slots = (call["block_table"][0, :-1, None] * page_size + torch.arange(page_size, device=device)).flatten()
    my.index_append(call["cache"], keys, slots, backend="torch")
    my.index_append(cache, keys, slots + first_page * page_size, backend=backend)
    scores = check_scores(call | {"cache": cache, "block_table": table}, backend)
    assert scores.equal(check_scores(call, backend))
