"""`index_append`, `index_scores`, `top_k` and `index_top_k`. docs/indexer.md describes their options."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from moeyard.attention.arguments import MOST_INDEX, check_indices
from moeyard.attention.indexer import reference
from moeyard.attention.indexer.arguments import (
    MOST_COLUMNS,
    MOST_HEADS,
    MOST_K,
    VECTOR,
    WIDTH,
    IndexCache,
    ScoreArguments,
    Window,
    checked_arguments,
    checked_out,
)
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.checks import FLOAT_DTYPES, check_int, check_limit, check_tensor, has_aligned_rows
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan

_SAMPLES = "moeyard.attention.indexer.samples"
_MOST_ROWS = 1 << 24
_WINDOW_BYTES = 160 << 20  # of scores at a time. Triton's top-k takes up to half as much again.
_WINDOW_STEP = 8  # tokens, so that a window cuts no group of a lone request

_TopK = Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor], None]  # scores, lengths, out


@op(
    "indexer",
    empty_results=lambda **_: None,
    writes=("cache",),
    device_of="keys",
    samples=imported_on_use(f"{_SAMPLES}:index_append_samples"),
    compare=imported_on_use("moeyard.attention.cache.samples:compare_mla_append"),
)
def index_append(
    plan: Plan,
    cache: torch.Tensor,
    keys: torch.Tensor,
    slots: torch.Tensor,
    *,
    power_of_two_scales: bool = False,
    backend: str | None = None,
) -> None:
    """Rounds `keys` [tokens, 128] to E4M3 with a scale each, and writes them to their slots.

    `cache` is uint8 [pages, page_size, 132]: a page's keys, then their fp32 scales. A slot is
    `page * page_size + offset`, and one outside the cache is skipped.
    """
    views = IndexCache.of(cache)
    check_tensor("keys", keys, shape=("tokens", WIDTH), dtypes=FLOAT_DTYPES)
    check_limit("keys", len(keys), "tokens", MOST_INDEX)
    slots = check_indices(plan, "slots", slots, (len(keys),))
    backend = choose_indexer_backend(plan, backend)
    if backend == "torch":
        plan.compute(reference.append, views, keys, slots, bool(power_of_two_scales))
    elif len(keys) and views.pages:
        if backend == "native":
            from moeyard.attention.indexer.native.launches import append as launch
        else:
            from moeyard.attention.indexer.triton.append import launch
        launch(plan, views, plan.aligned(keys), slots, bool(power_of_two_scales))


def _empty_scores(
    q: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    max_context: int | None = None,
    out: torch.Tensor | None = None,
    **_: Any,
) -> torch.Tensor:
    columns = block_table.shape[1] * cache.shape[1] if max_context is None else max_context
    return q.new_empty(q.shape[0], columns, dtype=torch.float32) if out is None else out


@op(
    "indexer",
    empty_results=_empty_scores,
    samples=imported_on_use(f"{_SAMPLES}:index_scores_samples"),
    compare=imported_on_use(f"{_SAMPLES}:compare_index_scores"),
)
def index_scores(
    plan: Plan,
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    causal: bool = True,
    qo_indptr: torch.Tensor | None = None,
    max_queries: int | None = None,
    lengths: torch.Tensor | None = None,
    max_context: int | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """For each token and each key that it sees, the sum over heads of `weight * relu(q . key)`.

    `q` is [tokens, heads, 128] and `weights` fp32 [tokens, heads]. Returns fp32 [tokens, max_context], by
    default as wide as the table allows. The entries of hidden keys are not written.
    """
    call = checked_arguments(
        plan, q, weights, cache, block_table, seq_lens, causal, qo_indptr, max_queries, lengths, max_context
    )
    out = checked_out(plan, out, (call.tokens, call.columns), torch.float32)
    backend = choose_indexer_backend(plan, backend, call.heads)
    if out.numel() and call.batch and call.capacity:
        _add_scores(plan, backend, call, Window(0, out))
    return out


def _empty_positions(k: int, out: torch.Tensor | None = None, **named: Any) -> torch.Tensor:
    rows = named["scores"] if "scores" in named else named["q"]
    return rows.new_empty(rows.shape[0], k, dtype=torch.int32) if out is None else out


@op(
    "indexer",
    empty_results=_empty_positions,
    samples=imported_on_use(f"{_SAMPLES}:top_k_samples"),
    compare=imported_on_use(f"{_SAMPLES}:compare_top_k"),
)
def top_k(
    plan: Plan,
    scores: torch.Tensor,
    k: int,
    *,
    lengths: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """The positions of the `k` highest of each row's first `lengths` scores: int32 [rows, k].

    They ascend, and -1 fills the rest of a short row. A tie goes to the lower position. NaN ranks above
    every number, as in `torch.topk`.
    """
    rows, columns = check_tensor("scores", scores, shape=("rows", "columns"), dtypes=[torch.float32]).shape
    check_limit("scores", rows, "rows", _MOST_ROWS)
    check_limit("scores", columns, "columns", MOST_COLUMNS)
    check_int("k", k, least=0, most=MOST_K)
    if lengths is not None:
        lengths = check_indices(plan, "lengths", lengths, (rows,))
    out = checked_out(plan, out, (rows, k), torch.int32)
    backend = choose_indexer_backend(plan, backend)
    if not (out.numel() and columns):
        plan.compute(torch.Tensor.fill_, out, -1)
        return out
    if backend != "torch" and not has_aligned_rows(scores):
        scores = plan.copy(plan.empty((rows, round_up(columns, VECTOR)), scores.dtype)[:, :columns], scores)
    _top_k_for(plan, backend, rows, columns, k)(scores, lengths, out)
    return out


@op(
    "indexer",
    empty_results=_empty_positions,
    samples=imported_on_use(f"{_SAMPLES}:index_top_k_samples"),
    compare=imported_on_use(f"{_SAMPLES}:compare_index_top_k"),
)
def index_top_k(
    plan: Plan,
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    k: int,
    *,
    causal: bool = True,
    qo_indptr: torch.Tensor | None = None,
    max_queries: int | None = None,
    lengths: torch.Tensor | None = None,
    max_context: int | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`top_k` of `index_scores`, over the keys that each token sees, in under 256 MiB of scratch memory."""
    call = checked_arguments(
        plan, q, weights, cache, block_table, seq_lens, causal, qo_indptr, max_queries, lengths, max_context
    )
    check_int("k", k, least=0, most=MOST_K)
    columns = min(call.columns, call.capacity)
    check_limit("block_table, unless max_context is less,", columns, "keys a request", MOST_COLUMNS)
    out = checked_out(plan, out, (call.tokens, k), torch.int32)
    backend = choose_indexer_backend(plan, backend, call.heads)
    if not (out.numel() and call.batch and columns):
        plan.compute(torch.Tensor.fill_, out, -1)
        return out

    columns = round_up(columns, 32)  # rows of whole cache lines
    rows = _window_rows(call.tokens, columns)
    scores, visible = plan.empty((rows, columns), torch.float32), plan.empty((rows,), torch.int32)
    add_top_k = _top_k_for(plan, backend, rows, columns, k)
    for first in range(0, call.tokens, rows):
        positions = out[first : first + rows]
        window = Window(first, scores[: len(positions)], visible[: len(positions)])
        _add_scores(plan, backend, call, window)
        add_top_k(window.scores, window.visible, positions)
    return out


def choose_indexer_backend(plan: Plan, named: str | None, heads: int = 1) -> str:
    def why_unsupported(backend: str) -> str | None:
        if backend == "native" and plan.info.arch != "sm_90":
            return f"it has kernels for sm_90, not {plan.info.arch}"
        return f"it takes up to {MOST_HEADS} heads, not {heads}" if heads > MOST_HEADS else None

    return plan.choose_backend("indexer", named, why_unsupported)


def _window_rows(tokens: int, columns: int) -> int:
    """As few windows as fit, all of about one size."""
    most = _WINDOW_BYTES // (4 * columns) // _WINDOW_STEP * _WINDOW_STEP
    return min(round_up(ceil_div(tokens, ceil_div(tokens, most)), _WINDOW_STEP), tokens)


def _add_scores(plan: Plan, backend: str, call: ScoreArguments, window: Window) -> None:
    if backend == "torch":
        plan.compute(reference.scores, call, window)
    elif backend == "native":
        from moeyard.attention.indexer.native import launches

        launches.scores(plan, call, window)
    else:
        from moeyard.attention.indexer.triton.scores import launch

        launch(plan, call, window)


def _top_k_for(plan: Plan, backend: str, rows: int, columns: int, k: int) -> _TopK:
    """What adds a top-k of up to `rows` rows to the plan. All that it adds share their scratch memory."""
    if backend == "torch":
        return functools.partial(plan.compute, reference.top_k)
    if backend == "native":
        from moeyard.attention.indexer.native import launches

        return functools.partial(launches.top_k, plan)
    from moeyard.attention.indexer.triton.top_k import finalists_for, launch

    return functools.partial(launch, plan, finalists_for(plan, rows, columns, k))
