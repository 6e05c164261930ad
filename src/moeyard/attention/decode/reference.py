"""The torch backend: one request at a time, in fp32. It defines what bad values on the device give."""

import itertools
import math

import torch

from moeyard.attention.cache.layouts import LatentViews, dequantized_rows
from moeyard.attention.decode.arguments import DecodeArguments


def mla_decode(call: DecodeArguments) -> None:
    call.out.zero_()
    call.lse.fill_(-math.inf)
    if not (call.batch and call.out.numel()):
        return
    latent_dim = call.out.shape[2]
    requests = zip(call.seq_lens.tolist(), _query_ranges(call), _page_lists(call), strict=True)
    for request, (length, tokens, pages) in enumerate(requests):
        keys = _keys(call.kv, pages, length)
        queries = torch.cat((call.q.latent[tokens].float(), call.q.rope[tokens].float()), dim=2)
        if not (len(keys) and len(queries)):
            continue
        if call.q_scale is not None:
            queries *= call.q_scale[request]
        if call.kv_scale is not None:
            keys *= call.kv_scale[request]
        logits = queries @ keys.T * call.softmax_scale
        if call.causal:
            hidden = torch.ones_like(logits[:, 0], dtype=torch.bool).triu(len(keys) - len(queries) + 1)
            logits.masked_fill_(hidden[:, None], -math.inf)
        lse = logits.logsumexp(dim=2)
        weights = logits.softmax(dim=2).masked_fill(lse[..., None] == -math.inf, 0)
        call.out[tokens] = weights @ keys[:, :latent_dim]
        call.lse[tokens] = lse


def _clamped_ranges(indptr: torch.Tensor, total: int, longest: int) -> list[slice]:
    bounds = indptr.long().clamp(0, total).tolist()
    return [slice(start, min(stop, start + longest)) for start, stop in itertools.pairwise(bounds)]


def _query_ranges(call: DecodeArguments) -> list[slice]:
    indptr = call.qo_indptr
    if indptr is None:
        indptr = torch.arange(call.batch + 1, device="cpu") * call.max_queries
    return _clamped_ranges(indptr, len(call.out), call.max_queries)


def _page_lists(call: DecodeArguments) -> list[torch.Tensor]:
    table = call.block_table
    if call.table_indptr is None:
        return list(table)
    return [table[pages] for pages in _clamped_ranges(call.table_indptr, len(table), len(table))]


def _keys(kv: LatentViews, pages: torch.Tensor, length: int) -> torch.Tensor:
    """The length stops at the end of the table, and a page outside the cache holds zeros."""
    page_count, page_size, _ = kv.latent.shape
    positions = torch.arange(max(0, min(length, len(pages) * page_size)), device=pages.device)
    page = pages[positions // page_size].long()
    present = (page >= 0) & (page < page_count)
    rows = dequantized_rows(kv, page[present], positions[present] % page_size)
    keys = rows.new_zeros(len(positions), sum(kv.widths))
    keys[present] = rows
    return keys
