"""The public MLA ops: validate, allocate, choose, launch."""

import torch

from moeyard.mla import reference
from moeyard.mla.arguments import check_indices, decode_call, scale_for_each
from moeyard.mla.layouts import TensorOrPair, cache_rows
from moeyard.runtime.checks import FLOAT_DTYPES, check_tensor


def mla_decode(
    q: TensorOrPair,
    kv: TensorOrPair,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    softmax_scale: float,
    causal: bool = True,
    qo_indptr: torch.Tensor | None = None,
    max_queries: int | None = None,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    latent_dim: int | None = None,
    expected_context: int | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention of new tokens over a paged latent cache: out [tokens, heads, latent], lse [tokens, heads]."""
    call = decode_call(
        q,
        kv,
        block_table,
        seq_lens,
        softmax_scale=softmax_scale,
        causal=causal,
        qo_indptr=qo_indptr,
        max_queries=max_queries,
        q_scale=q_scale,
        kv_scale=kv_scale,
        latent_dim=latent_dim,
        out=out,
    )
    reference.decode(call)
    return call.out, call.lse


def mla_append(
    kv: TensorOrPair,
    latent: torch.Tensor,
    rope: torch.Tensor,
    slots: torch.Tensor,
    *,
    kv_scale: torch.Tensor | None = None,
    backend: str | None = None,
) -> None:
    """Writes each token to its slot, `page * page_size + offset`. A slot outside the cache is skipped."""
    tokens, device = len(check_tensor("latent", latent, shape=("tokens", "latent"))), latent.device
    check_tensor("latent", latent, dtypes=FLOAT_DTYPES)
    check_tensor("rope", rope, shape=(tokens, "rope"), dtypes=FLOAT_DTYPES, device=device)
    check_indices("slots", slots, (tokens,), device)
    cache = cache_rows(kv, (latent.shape[1], rope.shape[1]), device)
    kv_scale = scale_for_each("kv_scale", kv_scale, tokens, "token", device)
    reference.append(cache, latent, rope, slots, kv_scale)
