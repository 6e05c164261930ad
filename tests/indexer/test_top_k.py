import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moeyard as my
from moeyard.attention.indexer.accuracy import exact_top_k
from moeyard.attention.indexer.inputs import SCORE_KINDS, random_scores


def check(scores, k, backend, lengths=None):
    """What lies past a row's length is NaN, which would win if it were read."""
    if lengths is not None:
        lengths = torch.tensor(lengths, device=scores.device)
        scores.masked_fill_(torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None], math.nan)
    positions = my.top_k(scores, k, lengths=lengths, backend=backend)
    assert positions.dtype == torch.int32 and torch.equal(positions, exact_top_k(scores, k, lengths))


def test_the_order_of_special_values_and_ties(device, backend):
    scores = torch.tensor([[-0.0, -math.inf, 0.0, math.inf, 2.0, -math.nan, 2.0, -1.0]], device=device)
    best_first = [5, 3, 4, 6, 0, 2, 7, 1]
    for k in range(1, 10):
        expected = sorted(best_first[:k]) + [-1] * (k - 8)
        assert my.top_k(scores, k, backend=backend).tolist() == [expected]
        assert exact_top_k(scores, k).tolist() == [expected]


@pytest.mark.parametrize("kind", SCORE_KINDS)
def test_rows_of_every_length(device, backend, kind):
    lengths = [20000, 16385, 5001, 2049, 2048, 7, 0, -3, 1 << 40]
    check(random_scores(kind, len(lengths), 20000, device), 2048, backend, lengths)


@pytest.mark.parametrize("kind", SCORE_KINDS)
def test_short_rows_in_a_wide_table(device, backend, kind):
    """Each length is at the edge of what some path keeps in registers."""
    lengths = [8192, 8193, 16384, 16385, 513, 50001]
    check(random_scores(kind, len(lengths), 50001, device), 500, backend, lengths)


@pytest.mark.parametrize("kind", SCORE_KINDS)
@pytest.mark.parametrize("sms", [4, 16])  # of the shim: clusters of 4 and of 8
def test_long_rows_are_shared_by_blocks(device, backend, kind, sms):
    check(random_scores(kind, 2, 72000 if sms == 4 else 18000, device), 4096, backend, [1 << 20, 8195])


@pytest.mark.parametrize("kind", ["random", "crowded"])
@pytest.mark.parametrize("backend", ["shim"], indirect=True)
def test_the_longest_row(device, backend, kind):
    check(random_scores(kind, 1, 1 << 20, device), 4096, backend)


@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan, 0.0])
def test_a_row_of_one_special_value(device, backend, value):
    check(torch.full((2, 9000), value, device=device), 1500, backend, [9000, 1501])


@pytest.mark.parametrize("step", [1, -1])
def test_winners_that_all_lie_at_one_end(device, backend, step):
    check(torch.arange(34000.0, device=device)[None] * step, 4095, backend)


@settings(max_examples=12)
@given(st.integers(1, 3000), st.integers(1, 4096), st.integers(0, 31), st.integers(0, 99))
def test_any_bits_in_any_span(device, backend, columns, k, span_bits, seed):
    generator = torch.Generator().manual_seed(seed)
    start = torch.randint(-(1 << 31), 1 << 31, (2, 1), generator=generator)
    bits = start + torch.randint(1 << span_bits, (2, columns), generator=generator)
    check(bits.int().view(torch.float32).to(device), k % (columns + 9) + 1, backend)


def test_views_are_read_and_written(device, backend):
    wide, out = (
        random_scores("random", 3, 1200, device),
        torch.full((3, 70), 7, dtype=torch.int32, device=device),
    )
    for scores in (wide[:, :1001], wide[:, 1:], wide[:, ::2], wide[:1].expand(3, -1)):
        assert my.top_k(scores, 65, out=out[:, 1:66], backend=backend).equal(exact_top_k(scores, 65))
    assert (out[:, 0] == 7).all() and (out[:, 66:] == 7).all()


@pytest.mark.parametrize(("rows", "columns", "k"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_empty_calls(device, backend, rows, columns, k):
    check(torch.zeros(rows, columns, device=device), k, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SCORE_KINDS)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1 << 20), (33, 131072), (300, 32768), (140, 70000)])
def test_large_calls(device, backend, kind, rows, columns):
    scores = random_scores(kind, rows, columns, device)
    positions = my.top_k(scores, 4096, backend=backend)
    assert positions.equal(my.top_k(scores, 4096, backend="torch"))
    assert positions[-1:].equal(exact_top_k(scores[-1:], 4096))
