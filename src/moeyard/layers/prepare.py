"""`mla_prepare`: one kernel on the native backend, and its parts on the others."""

from typing import Any

import torch

from moeyard.attention.arguments import MOST_INDEX, check_indices, scale_for_each
from moeyard.attention.cache.api import mla_append
from moeyard.attention.cache.layouts import TensorOrPair, cache_views, why_unreadable
from moeyard.attention.decode.arguments import MOST_TOKENS
from moeyard.layers import by_head
from moeyard.layers.norm import rms_norm
from moeyard.layers.rope import check_table, rotate
from moeyard.layers.spec import NewTokens, checked_eps
from moeyard.matmul.weight import Weight
from moeyard.runtime.checks import check_limit, check_tensor
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan


def _empty_queries(q: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor, **_: Any) -> torch.Tensor:
    return q.new_empty(q.shape[0], q.shape[1], latent.shape[1] + rope.shape[1])


@op(
    "layers",
    empty_results=_empty_queries,
    writes=("kv",),
    device_of="q",
    samples=imported_on_use("moeyard.layers.samples:mla_prepare_samples"),
)
def mla_prepare(
    plan: Plan,
    kv: TensorOrPair,
    q: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    *,
    key_up: Weight,
    norm_weight: torch.Tensor,
    rope_table: torch.Tensor,
    interleaved: bool = True,
    eps: float = 1e-6,
    kv_scale: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Appends the new tokens to `kv`, and returns the queries that `mla_decode` takes.

    `latent` [tokens, latent] is normed and `rope` [tokens, rope] turned, and both go to `mla_append`. Of `q`
    [tokens, heads, nope + rope], the first part is multiplied by `key_up` [heads, latent, nope] as in
    `gemm_by_head`, and the rest is turned. RoPE pairs neighbours if `interleaved`, and otherwise the two
    halves; either way each value stays in its place. A position outside `rope_table` gives NaN.
    """
    heads, latent_width, nope = by_head.check_head_weight("key_up", key_up).shape
    rope_width = check_table(rope_table).shape[1]
    check_tensor("q", q, shape=("tokens", heads, nope + rope_width), dtypes=by_head.dtypes_for(key_up))
    tokens, dtypes = len(q), [q.dtype]
    check_limit("q", tokens, "tokens", MOST_TOKENS)
    new = NewTokens(
        kv=cache_views(kv, (latent_width, rope_width)),
        q=q,
        latent=check_tensor("latent", latent, shape=(tokens, latent_width), dtypes=dtypes),
        rope=check_tensor("rope", rope, shape=(tokens, rope_width), dtypes=dtypes),
        positions=check_indices(plan, "positions", positions, (tokens,)),
        slots=check_indices(plan, "slots", slots, (tokens,)),
        key_up=key_up,
        norm_weight=check_tensor("norm_weight", norm_weight, shape=(latent_width,), dtypes=dtypes),
        rope_table=plan.contiguous(rope_table),
        interleaved=bool(interleaved),
        eps=checked_eps(eps),
        kv_scale=scale_for_each(plan, "kv_scale", kv_scale, tokens, "token"),
    )
    check_limit("kv", new.kv.latent.shape[1], "tokens a page", MOST_INDEX)
    backend = plan.choose_backend("layers", backend, lambda name: _why_unsupported(name, plan, new))
    out = plan.empty((tokens, heads, latent_width + rope_width), q.dtype)
    if backend != "native":
        _in_parts(plan, kv, new, out, backend)
    elif tokens:
        from moeyard.layers.native import prepare as native

        native.launch(plan, new, out)
    return out


def _why_unsupported(backend: str, plan: Plan, new: NewTokens) -> str | None:
    if backend == "native":
        from moeyard.layers.native import prepare as native

        if reason := native.why_unsupported(new.kv, new.q):
            return reason
    return by_head.why_unsupported(backend, plan, new.key_up) or why_unreadable(backend, new.kv)


def _in_parts(plan: Plan, kv: TensorOrPair, new: NewTokens, out: torch.Tensor, backend: str) -> None:
    _, latent_width, nope = new.key_up.shape
    latent = plan.add(rms_norm, new.latent, new.norm_weight, eps=new.eps, backend=backend)
    key = plan.empty(new.rope.shape, out.dtype)
    for rows, turned in ((new.rope[:, None], key[:, None]), (new.q[..., nope:], out[..., latent_width:])):
        rotate(plan, rows, new.positions, new.rope_table, new.interleaved, turned, backend)
    plan.add(mla_append, kv, latent, key, new.slots, kv_scale=new.kv_scale, backend=backend)
    by_head.multiply_portably(plan, new.q[..., :nope], new.key_up, out[..., :latent_width], backend)
