"""The indexer's results in float64, worked out apart from the torch backend, and a result's errors."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from moeyard.attention.cache.layouts import FP8
from moeyard.attention.indexer.arguments import WIDTH
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.ops import Error

Call = Mapping[str, Any]  # an op's arguments, by name


class ExactRow(NamedTuple):
    token: int
    scores: torch.Tensor  # of the keys that the token sees
    sizes: torch.Tensor  # what each score would come to if none of its terms cancelled


def score_limit(q: torch.Tensor) -> float:
    """As for a GEMM with fp32 results. Tensor cores add fp8 products with fewer bits."""
    return 1e-3 if q.dtype == FP8 else 1e-5


def exact_rows(call: Call, tokens: Collection[int] | None = None) -> Iterator[ExactRow]:
    """For each token that has a request, or for those among `tokens`."""
    q, table, lengths = call["q"], call["block_table"], call.get("lengths")
    capacity = table.shape[1] * call["cache"].shape[1]
    columns = capacity if call.get("max_context") is None else call["max_context"]
    for request, own in enumerate(_tokens_by_request(call)):
        if not (wanted := [token for token in own if tokens is None or token in tokens]):
            continue
        context = min(max(int(call["seq_lens"][request]), 0), capacity)
        keys = stored_keys(call["cache"], table[request, : math.ceil(context / call["cache"].shape[1])])
        for token in wanted:
            seen = context - (own.stop - 1 - token if call.get("causal", True) else 0)
            seen = max(min(seen, columns, seen if lengths is None else int(lengths[token])), 0)
            heads, weights = q[token].double(), call["weights"][token].double()
            scores = weights @ (heads @ keys[:seen].T).relu()
            yield ExactRow(token, scores, (weights**2 @ heads**2 @ keys[:seen].T ** 2).sqrt())


def stored_keys(cache: torch.Tensor, pages: torch.Tensor) -> torch.Tensor:
    """The values in some pages, [keys, 128]. A page outside the cache holds zeros."""
    is_present, page_size = (pages >= 0) & (pages < len(cache)), cache.shape[1]
    stored = cache.new_zeros(len(pages), *cache.shape[1:])
    stored[is_present] = cache[pages[is_present]]
    codes, scales = (part.flatten().clone() for part in stored.flatten(1).split(page_size * WIDTH, dim=1))
    return codes.view(FP8).double().view(-1, WIDTH) * scales.view(torch.float32).double()[:, None]


def score_errors(call: Call, scores: torch.Tensor, tokens: Collection[int] | None = None) -> Iterator[Error]:
    errors = [
        worst_row_error(scores[token, : len(exact)], exact, least_norm=sizes.nan_to_num(0).norm())
        for token, exact, sizes in exact_rows(call, tokens)
    ]
    yield Error("", max(errors, default=0.0), score_limit(call["q"]))


def choice_errors(
    call: Call, positions: torch.Tensor, tokens: Collection[int] | None = None
) -> Iterator[Error]:
    """Scores within rounding of each other may change places. So this measures by how much a key that was
    left out beats one that was chosen. A list of the wrong length or order counts as inf."""
    rows = {row.token: row for row in exact_rows(call, tokens)}
    regrets = [
        _regret(rows[token], positions[token]) if token in rows else _unless((positions[token] == -1).all())
        for token in (range(len(positions)) if tokens is None else tokens)
    ]
    yield Error("", max(regrets, default=0.0), 2 * score_limit(call["q"]))


def exact_top_k(scores: torch.Tensor, k: int, lengths: torch.Tensor | None = None) -> torch.Tensor:
    best = np.full((len(scores), k), -1, dtype=np.int32)
    ends = [scores.shape[1]] * len(scores) if lengths is None else lengths.clamp(min=0).tolist()
    for row, (values, end) in enumerate(zip(scores.detach().cpu().numpy(), ends, strict=True)):
        is_number = ~np.isnan(values[:end])
        winners = np.lexsort((np.where(is_number, -values[:end], 0), is_number))[:k]  # a stable sort
        best[row, : len(winners)] = np.sort(winners)
    return torch.from_numpy(best).to(scores.device)


def _tokens_by_request(call: Call) -> list[range]:
    tokens, batch = len(call["q"]), len(call["seq_lens"])
    if call.get("qo_indptr") is None:
        return [range(request * tokens // batch, (request + 1) * tokens // batch) for request in range(batch)]
    bounds = itertools.pairwise(call["qo_indptr"].clamp(0, tokens).tolist())
    return [range(start, min(end, start + call["max_queries"])) for start, end in bounds]


def _regret(row: ExactRow, positions: torch.Tensor) -> float:
    seen = len(row.scores)
    chosen, padding = positions[:seen].long(), positions[seen:]
    is_listed = (
        (chosen.diff() > 0).all() and ((chosen >= 0) & (chosen < seen)).all() and (padding == -1).all()
    )
    if not is_listed or len(chosen) in (0, seen):
        return _unless(is_listed)
    scores = row.scores.nan_to_num(math.inf, math.inf, -math.inf)
    worst_in, best_out = scores[chosen].min(), scores.index_fill(0, chosen, -math.inf).max()
    if worst_in >= best_out:
        return 0.0
    size = torch.maximum(row.sizes, row.scores.abs()).nan_to_num(0, 0).max()
    return float((best_out - worst_in) / size)


def _unless(is_right: object) -> float:
    return 0.0 if is_right else math.inf
