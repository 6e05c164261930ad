"""FlashMLA's decode and sparse prefill: `from moeyard.compat import flash_mla`."""

import math
from typing import Any

import torch

from moeyard.attention.decode.api import mla_decode
from moeyard.attention.sparse.api import sparse_mla
from moeyard.compat.shared import refuse_unless_default, scale_if_fp8, single_head
from moeyard.runtime.checks import INDEX_DTYPES, check_tensor

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_FORMAT_BYTES = {"V32": 656, "V4": 584}  # of a token, by `kv_format`


class FlashMLASchedMeta:
    """Holds nothing, and so is never stale: each call divides its own work."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Takes the arguments of any FlashMLA release."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: torch.Tensor | None = None,
    descale_k: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes q [batch, queries, heads, width] and k_cache [pages, page_size, 1, width].

    Returns out [batch, queries, heads, head_dim_v] and the natural-log lse [batch, heads, queries].
    As in FlashMLA, a query that sees no key has an lse of +inf, and a scale applies only to an fp8 tensor.
    The cache's format is read from the tensor, whatever `is_fp8_kvcache` says.
    With `indices` [batch, queries, k] attention is sparse, and needs no block table or lengths of requests.
    """
    batch, queries, _, width = check_tensor("q", q, shape=("batch", "queries", "heads", "width")).shape
    rows, kv = q.flatten(0, 1), single_head("k_cache", k_cache)
    options: dict[str, Any] = {
        "softmax_scale": width**-0.5 if softmax_scale is None else softmax_scale,
        "q_scale": scale_if_fp8(q, descale_q),
        "kv_scale": scale_if_fp8(k_cache, descale_k),
        "latent_dim": head_dim_v,
        "batch_invariant": enable_batch_invariant,
    }
    if indices is None:
        refuse_unless_default(
            attn_sink=(attn_sink, None),
            extra_k_cache=(extra_k_cache, None),
            extra_indices_in_kvcache=(extra_indices_in_kvcache, None),
            topk_length=(topk_length, None),
            extra_topk_length=(extra_topk_length, None),
            kv_format=(kv_format, None),
        )
        table = check_tensor("block_table", block_table)
        lengths = check_tensor("cache_seqlens", cache_seqlens, shape=(batch,))
        out, lse = mla_decode(rows, kv, table, lengths, causal=causal, **options)
    else:
        refuse_unless_default(causal=(causal, False))
        if kv_format is not None and _FORMAT_BYTES.get(kv_format) != kv.shape[2]:
            raise ValueError(
                f"kv_format is {kv_format!r}, for {kv.shape[2]} bytes a token; "
                "expected None, 'V32' for 656 or 'V4' for 584"
            )
        if extra_k_cache is not None:
            options["extra_kv"] = single_head("extra_k_cache", extra_k_cache)
        if extra_indices_in_kvcache is not None:
            options["extra_indices"] = _lists(
                "extra_indices_in_kvcache", extra_indices_in_kvcache, batch, queries
            )
        out, lse = sparse_mla(
            rows,
            kv,
            _lists("indices", indices, batch, queries),
            lengths=_for_each_query("topk_length", topk_length, batch, queries),
            extra_lengths=_for_each_query("extra_topk_length", extra_topk_length, batch, queries),
            sinks=attn_sink,
            **options,
        )
    return out.unflatten(0, (batch, queries)), _marked(lse).unflatten(0, (batch, queries)).mT.contiguous()


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Takes q [queries, heads, width], kv [keys, 1, width] and indices [queries, 1, k].

    Returns out [queries, heads, d_v], and each row's largest logit and its lse, [queries, heads]. Those two
    are natural logarithms; `return_log2_lse=True` puts them in base 2, and False leaves them out.
    """
    if use_legacy not in (None, False, True):  # some builds of FlashMLA have indexer_topk in its place
        raise ValueError(f"use_legacy is {use_legacy!r}; expected a bool. indexer_topk is not supported")
    queries = len(check_tensor("q", q, shape=("queries", "heads", "width")))
    out, lse, *max_logits = sparse_mla(
        q,
        check_tensor("kv", kv, shape=("keys", 1, "width")),  # as pages of one token
        _lists("indices", indices, queries, 1),
        softmax_scale=sm_scale,
        lengths=topk_length,
        sinks=attn_sink,
        latent_dim=d_v,
        return_max_logits=return_log2_lse is not False,
    )
    if not max_logits:
        return out, None, None
    if return_log2_lse:
        return out, max_logits[0] / math.log(2), _marked(lse) / math.log(2)
    return out, max_logits[0], _marked(lse)


def _lists(name: str, indices: torch.Tensor, outer: int, inner: int) -> torch.Tensor:
    return check_tensor(name, indices, shape=(outer, inner, "k"), dtypes=INDEX_DTYPES).flatten(0, 1)


def _for_each_query(name: str, lengths: torch.Tensor | None, batch: int, queries: int) -> torch.Tensor | None:
    if lengths is None:
        return None
    return check_tensor(name, lengths, shape=(batch,))[:, None].expand(batch, queries).flatten()


def _marked(lse: torch.Tensor) -> torch.Tensor:
    """With +inf for a query that sees no key."""
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)
