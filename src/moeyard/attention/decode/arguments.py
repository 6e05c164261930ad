"""Checks the arguments of `mla_decode`, and allocates its results."""

import math
from dataclasses import dataclass

import torch

from moeyard.attention.arguments import MOST_INDEX, check_indices, scale_for_each
from moeyard.attention.cache.layouts import (
    FP8,
    LatentViews,
    TensorOrPair,
    cache_views,
    latent_width,
    query_views,
)
from moeyard.runtime.checks import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    check_int,
    check_limit,
    check_no_overlap,
    check_tensor,
)
from moeyard.runtime.plan import Plan

# Kernels count in 32 bits: the tokens times the heads, and the requests times their pieces.
MOST_TOKENS = 1 << 20


@dataclass(frozen=True)
class DecodeArguments:
    """A call's arguments after their checks, and its results, in the form that every backend takes."""

    q: LatentViews
    kv: LatentViews
    block_table: torch.Tensor  # [batch, columns], or flat with `table_indptr`
    table_indptr: torch.Tensor | None  # where each request's pages start in a flat table
    seq_lens: torch.Tensor
    qo_indptr: torch.Tensor | None
    max_queries: int
    softmax_scale: float
    causal: bool
    q_scale: torch.Tensor | None  # [batch]; a single value has stride 0
    kv_scale: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor

    @property
    def batch(self) -> int:
        return self.seq_lens.shape[0]

    @property
    def heads(self) -> int:
        return self.q.latent.shape[1]

    @property
    def capacity(self) -> int:
        """The longest context that the table can describe."""
        return self.block_table.shape[-1] * self.kv.latent.shape[1]

    @property
    def log2_scale(self) -> float:
        return self.softmax_scale / math.log(2)


def checked_arguments(
    plan: Plan,
    q: TensorOrPair,
    kv: TensorOrPair,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    softmax_scale: float,
    causal: bool,
    qo_indptr: torch.Tensor | None,
    max_queries: int | None,
    table_indptr: torch.Tensor | None,
    q_scale: torch.Tensor | None,
    kv_scale: torch.Tensor | None,
    latent_dim: int | None,
    out: torch.Tensor | None,
) -> DecodeArguments:
    queries = query_views(q, latent_width(latent_dim, q, kv))
    cache = cache_views(kv, queries.widths)
    tokens, heads, _ = queries.latent.shape
    check_limit("q", tokens, "tokens", MOST_TOKENS)
    check_limit("kv", len(cache.latent), "pages", MOST_INDEX)
    seq_lens = check_indices(plan, "seq_lens", seq_lens, ("batch",))
    batch = len(seq_lens)
    check_limit("seq_lens", batch, "requests", MOST_TOKENS)
    if table_indptr is None:
        block_table = check_indices(plan, "block_table", block_table, (batch, "pages a request"))
    else:
        block_table = check_indices(plan, "block_table", block_table, ("pages of all requests",))
        table_indptr = check_indices(plan, "table_indptr", table_indptr, (batch + 1,))
    if qo_indptr is not None:
        qo_indptr = check_indices(plan, "qo_indptr", qo_indptr, (batch + 1,))
    if not isinstance(softmax_scale, int | float):
        raise TypeError(f"softmax_scale is a {type(softmax_scale).__name__}; expected a float")
    if not math.isfinite(softmax_scale):
        raise ValueError(f"softmax_scale is {softmax_scale}; expected a finite number")
    return DecodeArguments(
        q=queries,
        kv=cache,
        block_table=block_table,
        table_indptr=table_indptr,
        seq_lens=seq_lens,
        qo_indptr=qo_indptr,
        max_queries=checked_max_queries(max_queries, tokens, batch, is_ragged=qo_indptr is not None),
        softmax_scale=float(softmax_scale),
        causal=bool(causal),
        q_scale=scale_for_each(plan, "q_scale", q_scale, batch, "request"),
        kv_scale=scale_for_each(plan, "kv_scale", kv_scale, batch, "request"),
        out=checked_output(plan, out, queries.latent),
        lse=plan.empty((tokens, heads), torch.float32),
    )


def out_dtype_for(queries: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if queries.dtype == FP8 else queries.dtype


def checked_max_queries(given: int | None, tokens: int, batch: int, *, is_ragged: bool) -> int:
    if given is not None:
        check_int("max_queries", given, least=1)
    if is_ragged:
        if given is None:
            raise ValueError("qo_indptr needs max_queries, the most queries that one request has")
        return min(given, tokens)
    queries = tokens // max(batch, 1)
    if queries * batch != tokens:
        raise ValueError(
            f"q has {tokens} tokens; without qo_indptr, expected a multiple of the batch, {batch}"
        )
    if given is not None and given < queries:
        raise ValueError(f"max_queries is {given}; expected at least tokens / batch = {queries}")
    return queries


def checked_output(plan: Plan, out: torch.Tensor | None, latent: torch.Tensor) -> torch.Tensor:
    if out is None:
        return plan.empty(latent.shape, out_dtype_for(latent))
    dtypes = FLOAT_DTYPES if latent.dtype == torch.float32 else HALF_DTYPES
    check_tensor("out", out, shape=latent.shape, dtypes=dtypes)
    check_no_overlap("out", out)
    return out
