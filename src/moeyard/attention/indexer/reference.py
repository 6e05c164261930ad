"""The torch backend of the indexer. It defines what bad values on the device give."""

import itertools
from collections.abc import Iterator

import torch

from moeyard.attention.cache.layouts import FP8, FP8_LARGEST
from moeyard.attention.indexer.arguments import LEAST_LARGEST, IndexCache, ScoreArguments, Window

_MOST_LOGITS = 1 << 26  # at a time


def append(cache: IndexCache, keys: torch.Tensor, slots: torch.Tensor, power_of_two_scales: bool) -> None:
    kept = (slots >= 0) & (slots.long() < cache.scales.numel())
    keys, slots = keys[kept].float(), slots[kept].long()
    largest = keys.abs().amax(dim=1).clamp(min=LEAST_LARGEST)
    scales = largest / torch.full_like(largest, FP8_LARGEST)  # torch would multiply by a number's inverse
    if power_of_two_scales:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    is_finite = largest.isfinite()
    codes = (keys / scales[:, None]).clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8).view(torch.uint8)
    place = slots // cache.page_size, slots % cache.page_size
    cache.keys[place] = codes * is_finite[:, None]
    cache.scales[place] = scales.where(is_finite, torch.nan)


def scores(call: ScoreArguments, window: Window) -> None:
    """It computes in the type of the window's scores."""
    dtype = window.scores.dtype
    if window.visible is not None:
        window.visible.zero_()
    for request, tokens, visible in _requests(call, window):
        rows = slice(tokens.start - window.first_token, tokens.stop - window.first_token)
        if window.visible is not None:
            window.visible[rows] = visible
        positions = torch.arange(int(visible.max()), device=visible.device)
        keys, scales = _keys(call.cache, call.block_table[request], positions, dtype)
        step = max(_MOST_LOGITS // (call.heads * max(len(keys), 1)), 1)
        parts = call.q[tokens], call.weights[tokens], visible, window.scores[rows, : len(keys)]
        for q, weights, seen, out in zip(*(part.split(step) for part in parts), strict=True):
            sums = ((q.to(dtype) @ keys.T).relu_() * weights[:, :, None]).sum(dim=1)
            out.copy_(torch.where(positions < seen[:, None], sums * scales, out))


def top_k(scores: torch.Tensor, lengths: torch.Tensor | None, out: torch.Tensor) -> None:
    columns = scores.shape[1]
    # Not every sort puts a NaN with its sign bit set first, or takes -0 as equal to 0.
    scores = torch.where(scores.isnan(), torch.nan, scores + 0.0)
    ends = columns if lengths is None else lengths[:, None]
    scores.masked_fill_(torch.arange(columns, device=out.device) >= ends, -torch.inf)
    best = scores.sort(dim=1, descending=True, stable=True).indices[:, : out.shape[1]].sort(dim=1).values
    out.fill_(-1)
    out[:, : best.shape[1]] = best.where(best < ends, -1)


def _requests(call: ScoreArguments, window: Window) -> Iterator[tuple[int, slice, torch.Tensor]]:
    """Each request that has tokens in the window, those tokens, and how many keys each of them sees."""
    if call.qo_indptr is None:
        bounds = [request * call.max_queries for request in range(call.batch + 1)]
    else:
        bounds = call.qo_indptr.clamp(0, call.tokens).tolist()
    contexts = call.seq_lens.clamp(0, call.capacity).tolist()
    for request, (start, end) in enumerate(itertools.pairwise(bounds)):
        end = min(end, start + call.max_queries)
        tokens = slice(max(start, window.first_token), min(end, window.end_token))
        if tokens.start < tokens.stop:
            later_queries = end - 1 - torch.arange(tokens.start, tokens.stop, device=call.q.device)
            visible = contexts[request] - later_queries * call.causal
            if call.lengths is not None:
                visible = visible.minimum(call.lengths[tokens])
            yield request, tokens, visible.clamp(0, call.columns)


def _keys(
    cache: IndexCache, table: torch.Tensor, positions: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """A page outside the cache reads as zeros."""
    pages = table[positions // cache.page_size].long()
    present = (pages >= 0) & (pages < cache.pages)
    place = pages[present], positions[present] % cache.page_size
    keys = cache.keys.new_zeros(len(positions), cache.keys.shape[2])
    scales = cache.scales.new_zeros(len(positions))
    keys[present], scales[present] = cache.keys[place], cache.scales[place]
    return keys.view(FP8).to(dtype), scales
