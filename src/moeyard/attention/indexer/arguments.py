"""The indexer's cache layout and limits, and the checks of its arguments."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from moeyard.attention.arguments import MOST_INDEX, check_indices
from moeyard.attention.cache.layouts import FP8
from moeyard.attention.decode.arguments import MOST_TOKENS, checked_max_queries
from moeyard.runtime.checks import HALF_DTYPES, check_int, check_limit, check_no_overlap, check_tensor
from moeyard.runtime.plan import Plan

WIDTH = 128  # of a key, and of a query's head
SLOT_BYTES = WIDTH + 4
LEAST_LARGEST = 1e-4  # DeepSeek's floor under a key's largest magnitude, from which its scale comes
MOST_HEADS = 64  # in the kernels
MOST_CONTEXT = 1 << 30
MOST_K = 4096
MOST_COLUMNS = 1 << 20  # of a row that `top_k` chooses from
VECTOR = 4  # the scores in one aligned load of its kernels


class IndexCache(NamedTuple):
    keys: torch.Tensor  # uint8 [pages, page_size, 128], the bytes of E4M3
    scales: torch.Tensor  # fp32 [pages, page_size]

    @classmethod
    def of(cls, cache: torch.Tensor) -> "IndexCache":
        check_tensor("cache", cache, shape=("pages", "page_size", SLOT_BYTES), dtypes=[torch.uint8])
        pages, page_size, _ = cache.shape
        check_int("the cache's page size", page_size, least=1, most=MOST_CONTEXT)
        check_limit("cache", pages, "pages", MOST_INDEX)
        page_bytes = page_size * SLOT_BYTES
        stride = cache.stride(0) if pages > 1 else page_bytes
        if pages and not (cache[0].is_contiguous() and stride >= page_bytes):
            raise ValueError(f"cache has strides {cache.stride()}; expected dense pages that do not overlap")
        if stride % 4 or cache.storage_offset() % 4:
            raise ValueError("cache has pages that start off a 4-byte boundary; their fp32 scales need one")
        keys, scales = cache.as_strided((pages, page_bytes), (stride, 1)).split(page_size * WIDTH, dim=1)
        return cls(keys.unflatten(1, (page_size, WIDTH)), scales.view(torch.float32))

    @property
    def pages(self) -> int:
        return self.keys.shape[0]

    @property
    def page_size(self) -> int:
        return self.keys.shape[1]


@dataclass(frozen=True)
class ScoreArguments:
    """What `index_scores` and `index_top_k` share, after its checks."""

    q: torch.Tensor
    weights: torch.Tensor
    cache: IndexCache
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    qo_indptr: torch.Tensor | None
    lengths: torch.Tensor | None
    max_queries: int
    causal: bool
    columns: int  # of the scores

    @property
    def tokens(self) -> int:
        return self.q.shape[0]

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def batch(self) -> int:
        return self.seq_lens.shape[0]

    @property
    def capacity(self) -> int:
        """The longest context that the table can describe."""
        return self.block_table.shape[1] * self.cache.page_size


class Window(NamedTuple):
    """Neighbouring tokens whose scores one launch computes."""

    first_token: int
    scores: torch.Tensor  # [tokens, columns]
    visible: torch.Tensor | None = None  # int32 [tokens]; it receives how many keys each token sees

    @property
    def end_token(self) -> int:
        return self.first_token + len(self.scores)


def checked_arguments(
    plan: Plan,
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    causal: bool,
    qo_indptr: torch.Tensor | None,
    max_queries: int | None,
    lengths: torch.Tensor | None,
    max_context: int | None,
) -> ScoreArguments:
    check_tensor("q", q, shape=("tokens", "heads", WIDTH), dtypes=(FP8, *HALF_DTYPES))
    tokens, heads, _ = q.shape
    check_limit("q", tokens, "tokens", MOST_TOKENS)
    check_int("q's number of heads", heads, least=1)
    check_tensor("weights", weights, shape=(tokens, heads), dtypes=[torch.float32])
    views = IndexCache.of(cache)
    seq_lens = check_indices(plan, "seq_lens", seq_lens, ("batch",))
    batch = len(seq_lens)
    check_limit("seq_lens", batch, "requests", MOST_TOKENS)
    block_table = check_indices(plan, "block_table", block_table, (batch, "pages a request"))
    capacity = block_table.shape[1] * views.page_size
    check_limit("block_table", capacity, "keys a request", MOST_CONTEXT)
    if qo_indptr is not None:
        qo_indptr = check_indices(plan, "qo_indptr", qo_indptr, (batch + 1,))
    if lengths is not None:
        lengths = check_indices(plan, "lengths", lengths, (tokens,))
    if max_context is not None:
        check_int("max_context", max_context, least=0, most=MOST_CONTEXT)
    return ScoreArguments(
        # A tensor map cannot describe heads or tokens that were expanded from one.
        q=plan.aligned(q if all(q.stride()) else plan.contiguous(q)),
        weights=weights,
        cache=views,
        block_table=block_table,
        seq_lens=seq_lens,
        qo_indptr=qo_indptr,
        lengths=lengths,
        max_queries=checked_max_queries(max_queries, tokens, batch, is_ragged=qo_indptr is not None),
        causal=bool(causal),
        columns=capacity if max_context is None else max_context,
    )


def checked_out(
    plan: Plan, out: torch.Tensor | None, shape: tuple[int, int], dtype: torch.dtype
) -> torch.Tensor:
    if out is None:
        return plan.empty(shape, dtype)
    check_tensor("out", out, shape=shape, dtypes=[dtype])
    check_no_overlap("out", out)
    if out.numel() and shape[1] > 1 and out.stride(1) != 1:
        raise ValueError(f"out has strides {out.stride()}; expected dense rows")
    return out
