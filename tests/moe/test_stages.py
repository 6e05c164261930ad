from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeyard.formats.encode import encode
from moeyard.matmul.samples import select
from moeyard.moe import stages
from moeyard.moe.spec import data_and_scales
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error
from moeyard.runtime.ops import planned

sort_by_expert, weighted_sum = planned(stages.sort_by_expert), planned(stages.weighted_sum)


def assert_sorted(result, expected_rows, ids, experts, used):
    """Python's own stable sort is the oracle."""
    pairs = [
        (id, token, slot) for token, row in enumerate(ids[:used].tolist()) for slot, id in enumerate(row)
    ]
    pairs = sorted(pair for pair in pairs if pair[0] in experts)
    sizes = torch.tensor([id - experts.start for id, _, _ in pairs], dtype=torch.int64).bincount(
        minlength=len(experts)
    )
    assert result.offsets.tolist() == [0, *sizes.cumsum(0).tolist()]
    positions = [[-1] * ids.shape[1] for _ in range(used)]
    for row, (_, token, slot) in enumerate(pairs):
        positions[token][slot] = row
    assert result.positions[:used].tolist() == positions
    tokens = [token for _, token, _ in pairs]
    for actual, expected in zip(data_and_scales(result.rows), data_and_scales(expected_rows), strict=True):
        if expected is not None:
            assert torch.equal(actual.view(torch.uint8)[: len(pairs)], expected.view(torch.uint8)[tokens])


@settings(max_examples=10)
@given(
    tokens=st.integers(0, 20),
    top_k=st.integers(1, 6),
    first=st.integers(0, 3),
    experts=st.integers(1, 9),
    count=st.none() | st.integers(-1, 22),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_sort_skips_foreign_ids_and_keeps_repeats(
    device, backend, tokens, top_k, first, experts, count, dtype
):
    x = torch.randn(tokens, 72, dtype=torch.bfloat16, device=device)[:, 8:]
    ids = torch.randint(-2, first + experts + 2, (tokens, top_k), dtype=dtype, device=device)
    ids[:1, :1] = 2**32 + first if dtype == torch.int64 else -(2**31)
    here = range(first, first + experts)
    on_device = None if count is None else torch.tensor([count], device=device)
    result = sort_by_expert(x, ids, here, backend, count=on_device)
    assert_sorted(result, x, ids, here, tokens if count is None else min(max(count, 0), tokens))


@pytest.mark.parametrize(
    ("format", "beforehand"),
    [("fp8_row", False), ("fp8_row", True), ("fp8_group", False), ("fp8_group", True), ("mxfp4", False)],
)
def test_sort_moves_quantized_rows_with_their_scales(device, backend, format, beforehand):
    x = torch.randn(5, 4256, dtype=torch.bfloat16, device=device)
    ids = torch.randint(-1, 3, (5, 2), device=device)
    quantized = encode(x, format)
    result = sort_by_expert(quantized if beforehand else x, ids, range(3), backend, format=format)
    assert_sorted(result, quantized, ids, range(3), 5)


@pytest.mark.hopper
@pytest.mark.parametrize("format", [None, "fp8_row", "fp8_group"])
@pytest.mark.parametrize("tokens", [1, 700])
def test_sort_can_list_each_rows_token_instead(device, tokens, format):
    x = torch.randn(tokens, 2880, dtype=torch.bfloat16, device=device)
    ids = torch.randint(-1, 9, (tokens, 4), device=device)
    result = sort_by_expert(x, ids, range(9), "native", format=format, move=False)
    rows = select(result.rows, result.sources[: result.offsets[-1]])
    assert_sorted(replace(result, rows=rows), encode(x, format) if format else x, ids, range(9), tokens)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "format"),
    [(3001, 8, 32, None), (700, 32, 1000, None), (999, 4, 70, "fp8_row"), (999, 4, 70, "fp8_group")],
)
def test_sort_of_many_tokens(device, backend, tokens, top_k, experts, format):
    x = torch.randn(tokens, 7168, dtype=torch.bfloat16, device=device)
    ids = torch.randint(-1, experts, (tokens, top_k), device=device)
    result = sort_by_expert(x, ids, range(experts), backend, format=format)
    assert_sorted(result, encode(x, format) if format else x, ids, range(experts), tokens)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights_dtype", [torch.bfloat16, torch.float32])
def test_sum_reads_nothing_of_skipped_pairs(device, backend, dtype, weights_dtype):
    y, addend = (torch.randn(rows, 1056, dtype=dtype, device=device) for rows in (9, 4))
    y[0] = y[8] = torch.nan
    positions = torch.tensor(
        [[1, 2, 3], [-1, 7, -1], [-1, -1, -1], [4, 5, 6]], dtype=torch.int32, device=device
    )
    weights = torch.rand(4, 3, dtype=weights_dtype, device=device).masked_fill(positions < 0, torch.nan)
    terms = (y[positions].double() * weights.unsqueeze(-1)).nan_to_num(0)
    out = weighted_sum(y, positions, weights, backend, addend=addend)
    assert worst_row_error(out, terms.sum(1) + addend) < ROUNDING_LIMIT
    out = weighted_sum(y, positions, weights, backend, count=torch.tensor([3], device=device))
    assert worst_row_error(out[:3], terms.sum(1)[:3]) < ROUNDING_LIMIT
