"""The torch backend: one token at a time, in fp32. It defines what bad values on the device give."""

import math

import torch

from moeyard.attention.cache.layouts import dequantized_rows
from moeyard.attention.merge.api import share_beside_sinks
from moeyard.attention.sparse.arguments import KeyList, SparseArguments


def sparse_mla(call: SparseArguments) -> None:
    call.out.zero_()
    call.lse.fill_(-math.inf)
    if call.max_logits is not None:
        call.max_logits.fill_(-math.inf)
    tokens, _, latent_dim = call.out.shape
    requests = [token // call.request_tokens for token in range(tokens)]
    for token, request in enumerate(requests if call.request_ids is None else call.request_ids.tolist()):
        if call.requests is not None and not 0 <= request < call.requests:
            continue
        keys = torch.cat([_listed_keys(each, token, request) for each in call.lists])
        if not len(keys):
            continue
        queries = torch.cat((call.q.latent[token].float(), call.q.rope[token].float()), dim=1)
        if call.q_scale is not None:
            queries *= call.q_scale
        if call.kv_scale is not None:
            keys *= call.kv_scale
        logits = queries @ keys.T * call.softmax_scale
        lse = logits.logsumexp(dim=1)
        out = logits.softmax(dim=1).masked_fill(lse[:, None] == -math.inf, 0) @ keys[:, :latent_dim]
        call.out[token] = out if call.sinks is None else out * share_beside_sinks(lse, call.sinks)[:, None]
        call.lse[token] = lse
        if call.max_logits is not None:
            call.max_logits[token] = logits.amax(dim=1)


def _listed_keys(keys: KeyList, token: int, request: int) -> torch.Tensor:
    entries = keys.indices[token].long()
    if keys.lengths is not None:
        entries = entries[: min(max(int(keys.lengths[token]), 0), len(entries))]
    entries = entries[(entries >= 0) & (entries < keys.index_end)]
    pages, rows = entries // keys.page_size, entries % keys.page_size
    if keys.block_table is not None:
        pages = keys.block_table[request, pages].long()
    present = (pages >= 0) & (pages < len(keys.kv.latent))
    return dequantized_rows(keys.kv, pages[present], rows[present])
