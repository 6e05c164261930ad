"""`mla_decode`: check the arguments, choose a backend and a configuration, launch."""

import dataclasses
import warnings

import torch

from moeyard.attention.cache.layouts import TensorOrPair, latent_width, why_unreadable
from moeyard.attention.decode import groups, reference
from moeyard.attention.decode.arguments import DecodeArguments, checked_arguments, out_dtype_for
from moeyard.attention.decode.mla_plan import MLAPlan
from moeyard.attention.decode.selection import MLA, choose_config
from moeyard.attention.decode.space import MOST_PLAIN_QUERIES, MOST_TILES, Problem
from moeyard.attention.decode.splits import MOST_SPLITS, TILE, SplitRule
from moeyard.attention.registry import Case, Variant, find_variant, why_no_variant
from moeyard.runtime.arithmetic import ceil_div, next_power_of_two
from moeyard.runtime.checks import check_int, has_aligned_rows
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan

_MOST_CONTEXT = 1 << 30


def empty_results(
    q: TensorOrPair,
    kv: TensorOrPair,
    latent_dim: int | None = None,
    out: torch.Tensor | None = None,
    **_: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    queries = q if isinstance(q, torch.Tensor) else q[0]
    tokens, heads = queries.shape[:2]
    if out is None:
        out = queries.new_empty(tokens, heads, latent_width(latent_dim, q, kv), dtype=out_dtype_for(queries))
    return out, queries.new_empty(tokens, heads, dtype=torch.float32)


def _rounded_context(context: object) -> object:
    """Selection sees only the next power of two. A bad value is left for the checks to name."""
    return next_power_of_two(context) if type(context) is int and context > 0 else context


@op(
    "mla",
    empty_results=empty_results,
    device_of="q",
    hints={"expected_context": _rounded_context},
    samples=imported_on_use("moeyard.attention.decode.samples:mla_decode_samples"),
    compare=imported_on_use("moeyard.attention.decode.samples:compare_mla_decode"),
)
def mla_decode(
    call_plan: Plan,  # since `plan` is an option
    /,
    q: TensorOrPair,
    kv: TensorOrPair,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    softmax_scale: float,
    causal: bool = True,
    qo_indptr: torch.Tensor | None = None,
    max_queries: int | None = None,
    table_indptr: torch.Tensor | None = None,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    latent_dim: int | None = None,
    expected_context: int | None = None,
    plan: MLAPlan | None = None,
    num_splits: int | None = None,
    out: torch.Tensor | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention of new tokens over a paged latent cache. docs/mla.md describes each option.

    `q` is [tokens, heads, latent + rope] and `kv` [pages, page_size, latent + rope]; either may be a
    (latent, rope) pair of views. `seq_lens` include the new tokens. Returns out [tokens, heads, latent]
    and the natural-log lse [tokens, heads].
    """
    call = checked_arguments(
        call_plan,
        q,
        kv,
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
        out=out,
    )
    if expected_context is not None:
        check_int("expected_context", expected_context, least=0)
    if num_splits is not None:
        check_int("num_splits", num_splits, least=1, most=MOST_SPLITS)
    if config is not None and not isinstance(config, str):
        raise TypeError(f"config is a {type(config).__name__}; expected a string")
    if plan is not None:
        MLAPlan.check(plan, call.batch, call_plan.device)

    rule = SplitRule.of(num_splits, batch_invariant, call.heads or 1)
    problem = _problem(call, call_plan.info.arch, expected_context, rule)
    backend = call_plan.choose_backend("mla", backend, lambda name: _why_unsupported(name, call, problem))
    variant = find_variant(backend, problem.case)
    if variant is None or not (call.batch and call.out.numel()):
        call_plan.compute(reference.mla_decode, call)
    else:
        _launch(call_plan, call, problem, variant, config, plan)
    return call.out, call.lse


def _problem(call: DecodeArguments, arch: str, expected_context: int | None, rule: SplitRule) -> Problem:
    case = Case(arch, call.q.kind, call.kv.kind, call.q.widths, call.heads, call.max_queries)
    context = call.capacity if expected_context is None else min(expected_context, call.capacity)
    return Problem(case, call.batch, call.kv.latent.shape[1], next_power_of_two(context), rule)


def _why_unsupported(backend: str, call: DecodeArguments, problem: Problem) -> str | None:
    if reason := why_no_variant(backend, problem.case):
        return reason
    if call.capacity > _MOST_CONTEXT or call.batch * ceil_div(call.capacity, TILE) > MOST_TILES:
        spanned = f"{call.batch} x {call.capacity}"
        return f"the block table spans {spanned} tokens; the most is 2^30 a request, and 2^36 in all"
    needs_groups = backend == "native" and call.max_queries > MOST_PLAIN_QUERIES and call.heads > 0
    if needs_groups and not groups.fits(groups.Batch(problem, len(call.out), call.capacity)):
        return f"{len(call.out)} queries with a block table of {call.capacity} tokens make over 2^30 tiles"
    return why_unreadable(backend, call.kv)


def _launch(
    plan: Plan,
    call: DecodeArguments,
    problem: Problem,
    variant: Variant,
    named: str | None,
    mla_plan: MLAPlan | None,
) -> None:
    out = call.out
    if not has_aligned_rows(out):
        call = dataclasses.replace(call, out=plan.empty(out.shape, out.dtype))
    if variant.backend == "native":
        from moeyard.attention.decode.native import decode as native

        if lists := _group_lists(plan, call, problem, variant, named):
            plan.notes["config"] = "; ".join(map(str, lists))
            native.launch_groups(plan, call, lists)
        else:
            config = plan.notes["config"] = choose_config(problem, variant, plan.info, named)
            native.launch(plan, call, problem, config)
    else:
        from moeyard.attention.decode.triton import decode as portable

        config = plan.notes["config"] = choose_config(problem, variant, plan.info, named)
        portable.launch(plan, call, problem, config, variant, mla_plan)
    if call.out is not out:
        plan.copy(out, call.out)


def _group_lists(
    plan: Plan, call: DecodeArguments, problem: Problem, variant: Variant, named: str | None
) -> list[groups.GroupList]:
    """Empty for the plain launch, which is the only one that a named or pinned configuration describes."""
    batch = groups.Batch(problem, len(call.out), call.capacity)
    if (sizes := groups.choose_sizes(batch, plan.info)) is None:
        return []
    if call.max_queries <= MOST_PLAIN_QUERIES:
        if named is not None or MLA.pin_for("native", problem, plan.info):
            return []
    elif named is not None:
        message = f"config {named!r} is not used with over {MOST_PLAIN_QUERIES} queries a request"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return [*groups.group_lists(batch, sizes, variant, plan.info)]
