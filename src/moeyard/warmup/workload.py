"""How a model is served, and the calls of the public ops that this comes to."""

import functools
from dataclasses import dataclass

import torch

from moeyard import merge_states, mla_append, mla_decode, route
from moeyard.attention.cache.layouts import DTYPES, SCALED_ROW_BYTES
from moeyard.attention.decode.groups import token_levels
from moeyard.ep.config import EPConfig, Problem
from moeyard.formats.numbers import ALL_FORMATS, HALF_FORMATS, check_pair, format_named
from moeyard.moe.experts import Experts, moe
from moeyard.moe.parallel import plan_round
from moeyard.moe.spec import activation_named
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import HALF_DTYPES, INDEX_DTYPES, check_choice, check_int
from moeyard.runtime.plan import Plan
from moeyard.warmup.kernels import Call
from moeyard.warmup.model import Model
from moeyard.warmup.sparse import SparseCalls
from moeyard.warmup.stand_ins import empty, packed

MOST_TOKENS = 1 << 16
KV_CACHES = (None, "fp8", "fp8_656")


@dataclass(frozen=True)
class Workload:
    model: Model
    tokens: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int32
    weight_format: str = "mxfp4"
    activation_format: str | None = None
    ep: EPConfig | None = None
    world: int = 1
    heads: int | None = None
    queries: int = 1
    kv_cache: str | None = None
    fp8_queries: bool = False
    page_size: int = 64
    max_context: int = 1 << 17
    merges_states: bool = False
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        if not self.tokens:
            raise ValueError("tokens is empty; expected at least one count")
        for count in self.tokens:
            check_int("tokens", count, least=1, most=MOST_TOKENS)
        check_choice("dtype", self.dtype, HALF_DTYPES)
        check_choice("index_dtype", self.index_dtype, INDEX_DTYPES)
        if self.weight_format not in HALF_FORMATS.values():
            format_named(self.weight_format, "weight_format", "weights")
        if self.activation_format is not None:
            format_named(self.activation_format, "activation_format", "activations")
            check_pair(self.activation_format, ALL_FORMATS[self.weight_format], "activation_format")
        check_choice("kv_cache", self.kv_cache, KV_CACHES)
        for name in ("world", "queries", "page_size", "max_context"):
            check_int(name, getattr(self, name), least=1, most=1 << 24)
        if self.heads is not None:
            check_int("heads", self.heads, least=1, most=1 << 16)
        if self.ep is None and self.world > 1:
            raise ValueError(f"world is {self.world}, which needs ep, the EPConfig of those ranks")
        if self.ep is not None and Problem(self.ep, self.world).config.max_tokens < max(self.tokens):
            raise ValueError(
                f"tokens goes up to {max(self.tokens)}, but ep has max_tokens {self.ep.max_tokens}"
            )

    @property
    def steps(self) -> tuple[int, ...]:
        """The token counts of a step. A rank among others may have none."""
        return self.tokens if self.ep is None else (*self.tokens, 0)

    @property
    def contexts(self) -> list[int]:
        """The choice of kernels rounds a context up to a power of two."""
        return [1 << power for power in range((self.max_context - 1).bit_length() + 1)]

    def calls(self, tokens: int) -> list[Call]:
        calls: list[Call] = [
            functools.partial(self._route, tokens),
            functools.partial(self.add_layer, tokens=tokens),
        ]
        if self.model.routes_by_table:
            calls.append(functools.partial(self._route_by_table, tokens))
        if (sparse := self.model.sparse) and not sparse.window and tokens:
            calls.append(functools.partial(self._append, tokens))
            calls += SparseCalls(self, sparse, tokens).of_engine(self._cache(), self._kv_scale())
        if self.model.heads and tokens:
            calls.append(functools.partial(self._append, tokens))
            if tokens % self.queries == 0:
                calls += [functools.partial(self._decode, tokens, context) for context in self.contexts]
            if self.merges_states:
                calls.append(functools.partial(self._merge, tokens))
        return calls

    def add_layer(
        self,
        plan: Plan,
        tokens: int,
        weights_dtype: torch.dtype = torch.float32,
        formats: tuple[str, str] | None = None,
    ) -> None:
        """`formats` are the keys of gate_up's record and of down's, if they are not `weight_format`."""
        experts = self.experts(plan.info.arch, formats or (self.weight_format, self.weight_format))
        x = empty(tokens, self.model.hidden, dtype=self.dtype)
        ids, weights = (
            empty(tokens, self.model.top_k, dtype=each) for each in (self.index_dtype, weights_dtype)
        )
        if self.ep is None:
            plan.add(moe, experts, x, ids, weights)
        else:
            plan_round(plan, self.ep, self.world, experts, x, ids, weights)

    def experts(self, arch: str, formats: tuple[str, str]) -> Experts:
        model = self.model
        count = model.experts if self.ep is None else Problem(self.ep, self.world).local_experts
        shapes: list[tuple[int, ...]] = [
            (count, 2 * model.inner, model.hidden),
            (count, model.hidden, model.inner),
        ]
        gate_up_bias, down_bias = (
            empty(*each[:2], dtype=self.dtype) if model.has_biases else None for each in shapes
        )
        if model.shared_inner:
            shapes += (2 * model.shared_inner, model.hidden), (model.hidden, model.shared_inner)
        return Experts(
            weights=tuple(packed(key, shape, arch) for key, shape in zip(2 * formats, shapes, strict=False)),
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            gate=activation_named(model.activation, model.limit),
            activation_format=self.activation_format,
            batch_invariant=self.batch_invariant,
            fuse=True,
            backend=None,
        )

    def _route(self, tokens: int, plan: Plan) -> None:
        model = self.model
        plan.add(
            route,
            empty(tokens, model.experts),
            model.top_k,
            scoring=model.scoring,
            bias=empty(model.experts) if model.scoring != "softmax" else None,
            groups=model.groups,
            top_groups=model.top_groups,
            normalize=model.normalize,
        )

    def _route_by_table(self, tokens: int, plan: Plan) -> None:
        model, ids = self.model, empty(tokens, self.model.top_k, dtype=self.index_dtype)
        logits = empty(tokens, model.experts)
        plan.add(route, logits, model.top_k, scoring=model.scoring, normalize=model.normalize, ids=ids)

    def _append(self, tokens: int, plan: Plan) -> None:
        latent, rope = (empty(tokens, width, dtype=self.dtype) for width in self.model.cached_widths)
        slots = empty(tokens, dtype=self.index_dtype)
        plan.add(mla_append, self._cache(), latent, rope, slots, kv_scale=self._kv_scale())

    def _decode(self, tokens: int, context: int, plan: Plan) -> None:
        batch = tokens // self.queries
        self._attend(batch, tokens, context, plan)
        if plan.info.arch == "sm_90":  # where a ragged batch may take query groups
            for fewer in token_levels(batch, self.queries):
                self._attend(batch, fewer, context, plan, empty(batch + 1, dtype=self.index_dtype))

    def _attend(
        self, batch: int, tokens: int, context: int, plan: Plan, qo_indptr: torch.Tensor | None = None
    ) -> None:
        model = self.model
        q_dtype = DTYPES["fp8"] if self.fp8_queries else self.dtype
        plan.add(
            mla_decode,
            empty(tokens, self.heads or model.heads, model.latent + model.rope, dtype=q_dtype),
            self._cache(),
            empty(batch, ceil_div(self.max_context, self.page_size), dtype=self.index_dtype),
            empty(batch, dtype=self.index_dtype),
            softmax_scale=1.0,
            qo_indptr=qo_indptr,
            max_queries=self.queries,
            q_scale=empty(1) if self.fp8_queries else None,
            kv_scale=self._kv_scale(),
            latent_dim=model.latent,
            expected_context=context,
            batch_invariant=self.batch_invariant,
        )

    def _merge(self, tokens: int, plan: Plan) -> None:
        rows = (2, tokens, self.heads or self.model.heads)
        plan.add(merge_states, empty(*rows, self.model.latent, dtype=self.dtype), empty(*rows))

    def _cache(self) -> torch.Tensor:
        if self.kv_cache == "fp8_656":
            return empty(2, self.page_size, SCALED_ROW_BYTES, dtype=torch.uint8)
        dtype = DTYPES["fp8"] if self.kv_cache else self.dtype
        return empty(2, self.page_size, sum(self.model.cached_widths), dtype=dtype)

    def _kv_scale(self) -> torch.Tensor | None:
        return empty(1) if self.kv_cache == "fp8" else None
