"""`sparse_mla`: check the arguments, choose a backend and a configuration, launch."""

import dataclasses
import math
from typing import Any

import torch

from moeyard.attention.arguments import check_indices, check_sinks
from moeyard.attention.cache.layouts import (
    DTYPES,
    LatentViews,
    TensorOrPair,
    latent_width,
    query_views,
    why_unreadable,
)
from moeyard.attention.decode.api import empty_results
from moeyard.attention.decode.arguments import MOST_TOKENS, checked_output
from moeyard.attention.decode.splits import TILE
from moeyard.attention.registry import Case, why_no_variant
from moeyard.attention.sparse import reference
from moeyard.attention.sparse.arguments import SparseArguments, checked_list, checked_scale, count_requests
from moeyard.attention.sparse.space import Problem, choose_config
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import check_limit, check_number, has_aligned_rows
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan


def _empty_results(return_max_logits: bool = False, **arguments: Any) -> tuple[torch.Tensor, ...]:
    out, lse = empty_results(**arguments)
    return (out, lse, torch.empty_like(lse)) if return_max_logits else (out, lse)


@op(
    "mla",
    empty_results=_empty_results,
    device_of="q",
    samples=imported_on_use("moeyard.attention.sparse.samples:sparse_mla_samples"),
    compare=imported_on_use("moeyard.attention.sparse.samples:compare_sparse_mla"),
)
def sparse_mla(
    plan: Plan,
    q: TensorOrPair,
    kv: TensorOrPair,
    indices: torch.Tensor,
    *,
    softmax_scale: float,
    lengths: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    request_ids: torch.Tensor | None = None,
    extra_kv: TensorOrPair | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_lengths: torch.Tensor | None = None,
    extra_block_table: torch.Tensor | None = None,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    latent_dim: int | None = None,
    return_max_logits: bool = False,
    out: torch.Tensor | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> tuple[torch.Tensor, ...]:
    """Attention of each token over its own list of cached tokens. docs/sparse.md describes each option.

    `q` is [tokens, heads, latent + rope], and `indices` [tokens, k] slots of `kv`, or with `block_table`
    positions in the token's request. An index outside the cache, such as -1, is masked. Returns
    out [tokens, heads, latent] and the natural-log lse [tokens, heads], which leaves the sinks out.
    """
    queries = query_views(q, latent_width(latent_dim, q, kv))
    tokens, heads, _ = queries.latent.shape
    check_limit("q", tokens, "tokens", MOST_TOKENS)
    lists = [checked_list(plan, "", queries, kv, indices, lengths, block_table)]
    if extra_kv is not None:
        lists.append(
            checked_list(plan, "extra_", queries, extra_kv, extra_indices, extra_lengths, extra_block_table)
        )
        if lists[1].kv.kind != lists[0].kv.kind:
            raise TypeError(f"extra_kv is in {lists[1].kv.kind}; expected kv's format, {lists[0].kv.kind}")
    elif any(each is not None for each in (extra_indices, extra_lengths, extra_block_table)):
        raise ValueError("extra_indices, extra_lengths and extra_block_table need extra_kv, which is None")
    if request_ids is not None:
        request_ids = check_indices(plan, "request_ids", request_ids, (tokens,))
    if not math.isfinite(check_number("softmax_scale", softmax_scale)):
        raise ValueError(f"softmax_scale is {softmax_scale}; expected a finite number")
    if config is not None and not isinstance(config, str):
        raise TypeError(f"config is a {type(config).__name__}; expected a string")
    call = SparseArguments(
        q=queries,
        lists=tuple(lists),
        requests=count_requests(lists, tokens, has_ids=request_ids is not None),
        request_ids=request_ids,
        softmax_scale=float(softmax_scale),
        sinks=check_sinks(plan, sinks, heads),
        q_scale=checked_scale("q_scale", q_scale),
        kv_scale=checked_scale("kv_scale", kv_scale),
        out=checked_output(plan, out, queries.latent),
        lse=plan.empty((tokens, heads), torch.float32),
        max_logits=plan.empty((tokens, heads), torch.float32) if return_max_logits else None,
    )

    cache = lists[0].kv.kind
    # fp8 queries are widened first, which is exact.
    q_kind = queries.kind if queries.kind != "fp8" else "fp16" if cache == "fp16" else "bf16"
    case = Case(plan.info.arch, q_kind, cache, queries.widths, heads, queries=1)
    backend = plan.choose_backend("mla", backend, lambda name: _why_unsupported(name, call, case))
    if backend == "torch":
        plan.compute(reference.sparse_mla, call)
    elif call.out.numel():
        tiles = sum(ceil_div(each.indices.shape[1], TILE) for each in lists)
        problem = Problem(case, tokens, max(tiles, 1), bool(batch_invariant), bool(return_max_logits))
        _launch(plan, call, problem, backend, config)
    return (call.out, call.lse) if call.max_logits is None else (call.out, call.lse, call.max_logits)


def _why_unsupported(backend: str, call: SparseArguments, case: Case) -> str | None:
    """The kernels take what the dense ones do, and 584-byte pages wherever those take 656-byte rows."""
    if case.cache == "fp8_584":
        case = dataclasses.replace(case, cache="fp8_656", widths=(512, 64))
    reasons = (why_no_variant(backend, case), *(why_unreadable(backend, each.kv) for each in call.lists))
    return next(filter(None, reasons), None)


def _launch(plan: Plan, call: SparseArguments, problem: Problem, backend: str, named: str | None) -> None:
    config = plan.notes["config"] = choose_config(backend, problem, plan.info, named)
    if backend == "native":
        from moeyard.attention.sparse.native.sparse import launch
    else:
        from moeyard.attention.sparse.triton.sparse import launch
    q = LatentViews(*(plan.aligned(part, DTYPES[problem.case.q]) for part in (call.q.latent, call.q.rope)))
    out = call.out if has_aligned_rows(call.out) else plan.empty(call.out.shape, call.out.dtype)
    launch(plan, dataclasses.replace(call, q=q, out=out), problem, config)
    if out is not call.out:
        plan.copy(call.out, out)
