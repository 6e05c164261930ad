"""The operators `mla_decode`, `mla_append` and `merge_states`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeyard.library.define import operator
from moeyard.mla.api import merge_states, mla_append, mla_decode
from moeyard.mla.arguments import joined, out_dtype_for, state_groups
from moeyard.mla.layouts import TensorOrPair, latent_width
from moeyard.mla.plan import MLAPlan
from moeyard.runtime.entry import traced_form


def _fake_lse(out: Tensor, *_: Any) -> Tensor:
    return out.new_empty(out.shape[:2], dtype=torch.float32)


@operator("mla_decode", mutates=("out",), fake=_fake_lse)
def _decode(
    out: Tensor,
    q: Tensor,
    q_rope: Tensor | None,
    kv: Tensor,
    kv_rope: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    softmax_scale: float,
    causal: bool,
    qo_indptr: Tensor | None,
    max_queries: int | None,
    table_indptr: Tensor | None,
    q_scale: Tensor | None,
    kv_scale: Tensor | None,
    latent_dim: int,
    expected_context: int | None,
    plan_ends: Tensor | None,
    num_splits: int | None,
    backend: str | None,
    batch_invariant: bool,
    config: str | None,
) -> Tensor:
    return mla_decode(
        _joined(q, q_rope),
        _joined(kv, kv_rope),
        block_table,
        seq_lens,
        softmax_scale=softmax_scale,
        causal=causal,
        qo_indptr=qo_indptr,
        max_queries=max_queries,
        table_indptr=table_indptr,
        q_scale=q_scale,
        kv_scale=kv_scale,
        latent_dim=latent_dim,
        expected_context=expected_context,
        plan=None if plan_ends is None else MLAPlan.from_arguments(plan_ends),
        num_splits=num_splits,
        out=out,
        backend=backend,
        batch_invariant=batch_invariant,
        config=config,
    )[1]


@traced_form(mla_decode)
def _traced_decode(
    q: TensorOrPair,
    kv: TensorOrPair,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    softmax_scale: float,
    causal: bool = True,
    qo_indptr: Tensor | None = None,
    max_queries: int | None = None,
    table_indptr: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    latent_dim: int | None = None,
    expected_context: int | None = None,
    plan: MLAPlan | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> tuple[Tensor, Tensor]:
    latent_dim = latent_width(latent_dim, q, kv)
    queries, q_rope = _parted(q)
    if out is None:
        out = queries.new_empty((*queries.shape[:2], latent_dim), dtype=out_dtype_for(queries))
    operands = (queries, q_rope, *_parted(kv), block_table, seq_lens, softmax_scale, causal)
    ragged = (qo_indptr, max_queries, table_indptr)
    division = (expected_context, None if plan is None else plan.ends, num_splits)
    choice = (backend, batch_invariant, config)
    return out, _decode(out, *operands, *ragged, q_scale, kv_scale, latent_dim, *division, *choice)


@operator("mla_append", mutates=("kv", "kv_rope"))
def _append(
    kv: Tensor,
    kv_rope: Tensor | None,
    latent: Tensor,
    rope: Tensor,
    slots: Tensor,
    kv_scale: Tensor | None,
    backend: str | None,
) -> None:
    mla_append(_joined(kv, kv_rope), latent, rope, slots, kv_scale=kv_scale, backend=backend)


@traced_form(mla_append)
def _traced_append(
    kv: TensorOrPair,
    latent: Tensor,
    rope: Tensor,
    slots: Tensor,
    *,
    kv_scale: Tensor | None = None,
    backend: str | None = None,
) -> None:
    _append(*_parted(kv), latent, rope, slots, kv_scale, backend)


def _fake_state(outs: Tensor, lses: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


@operator("merge_states", fake=_fake_state)
def _merge(outs: Tensor, lses: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    out, lse = merge_states(outs, lses, backend=backend)
    return out.contiguous(), lse.contiguous()


@traced_form(merge_states)
def _traced_merge(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor], *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    return _merge(joined(state_groups("outs", outs)[0]), joined(state_groups("lses", lses)[0]), backend)


def _parted(rows: TensorOrPair) -> tuple[Tensor, Tensor | None]:
    latent, rope = (rows, None) if isinstance(rows, Tensor) else rows
    return latent, rope


def _joined(first: Tensor, rope: Tensor | None) -> TensorOrPair:
    return first if rope is None else (first, rope)
