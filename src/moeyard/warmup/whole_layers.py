"""The blocks on which the graphs of `moeyard generate` decode a DeepSeek model."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from moeyard import rms_norm
from moeyard.checkpoints.families import WHOLE_LAYER_TYPES
from moeyard.checkpoints.joining import joined_record
from moeyard.checkpoints.rounding import size_step
from moeyard.formats.numbers import ALL_FORMATS, HALF_FORMATS
from moeyard.layers.attention import Attention, mla_block
from moeyard.layers.mlp import Dense, mlp_block
from moeyard.layers.moe import Routed, moe_block
from moeyard.matmul.weight import PackedWeight
from moeyard.moe.spec import RoutingRule
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.plan import Plan
from moeyard.warmup.kernels import Call
from moeyard.warmup.stand_ins import empty, packed
from moeyard.warmup.workload import Workload

_EPS = 1e-6  # no kernel depends on it


class LayerWidths(NamedTuple):
    """What a `Model` does not say."""

    nope: int
    value: int
    dense_inner: int
    query_latent: int
    interleaved: bool

    @classmethod
    def of(cls, config: dict[str, Any]) -> "LayerWidths | None":
        """None if the model decodes on transformers' modules, or if its config leaves a size out."""
        sizes = [config.get(name) for name in ("qk_nope_head_dim", "v_head_dim", "intermediate_size")]
        sizes.append(config.get("q_lora_rank") or 0)
        known = [size for size in sizes if isinstance(size, int) and 0 <= size <= 1 << 24]
        if config.get("model_type") not in WHOLE_LAYER_TYPES or known != sizes or 0 in known[:3]:
            return None
        nope, value, dense_inner, query_latent = known
        return cls(nope, value, dense_inner, query_latent, bool(config.get("rope_interleave", True)))


@dataclasses.dataclass(frozen=True)
class LayerCalls:
    served: Workload
    widths: LayerWidths
    batch: int

    def calls(
        self, stored: Iterable[str], expert_formats: Iterable[tuple[str, str]], caches: list[torch.Tensor]
    ) -> Iterator[Call]:
        """Each launch reads one weight, so blocks of one format each also serve those that mix formats."""
        model, widths = self.served.model, self.widths
        yield lambda plan: plan.add(rms_norm, self._rows(), self._norm())
        for key in dict.fromkeys((HALF_FORMATS[self.served.dtype], *stored)):
            step = size_step(ALL_FORMATS[key])
            if model.hidden % step:
                continue
            if not (widths.query_latent % step or model.heads * widths.value % step):
                for cache in caches:
                    yield from (functools.partial(self._attend, key, cache, n) for n in self.served.contexts)
            if not widths.dense_inner % step:
                yield functools.partial(self._dense, key)
            if model.shared_inner and not model.shared_inner % step:
                yield from (functools.partial(self._routed, key, each) for each in expert_formats)

    def _attend(self, key: str, cache: torch.Tensor, context: int, plan: Plan) -> None:
        model, widths, dtype = self.served.model, self.widths, self.served.dtype
        queries, latent = model.heads * (widths.nope + model.rope), widths.query_latent
        block = Attention(
            down=_joined(plan, key, (latent or queries, model.latent + model.rope), model.hidden),
            query_norm=self._norm(latent) if latent else None,
            query_up=_joined(plan, key, (queries,), latent) if latent else None,
            latent_norm=self._norm(model.latent),
            key_up=empty(model.heads, model.latent, widths.nope, dtype=dtype),
            value_up=empty(model.heads, widths.value, model.latent, dtype=dtype),
            output=_joined(plan, key, (model.hidden,), model.heads * widths.value),
            rope_table=empty(context, model.rope),
            softmax_scale=1.0,
            interleaved=widths.interleaved,
            eps=_EPS,
            activation_format=None,
            batch_invariant=False,
            backend=None,
        )
        positions, slots, lengths = (empty(self.batch, dtype=torch.int64) for _ in range(3))
        table = empty(self.batch, ceil_div(context, cache.shape[1]), dtype=torch.int64)
        plan.add(
            mla_block, block, self._rows(), cache, positions, slots, table, lengths, expected_context=context
        )

    def _dense(self, key: str, plan: Plan) -> None:
        block = Dense(self._norm(), *self._pair(plan, key, self.widths.dense_inner), _EPS, None, False, None)
        plan.add(mlp_block, block, self._rows(), self._rows(), next_norm=self._norm())

    def _routed(self, key: str, formats: tuple[str, str], plan: Plan) -> None:
        served, model = self.served, self.served.model
        experts = served.experts(plan.info.arch, formats)
        weights = *experts.weights[:2], *self._pair(plan, key, model.shared_inner)
        has_bias = model.scoring != "softmax"
        rule = RoutingRule(model.scoring, model.groups, model.top_groups, has_bias and model.normalize, 1.0)
        block = Routed(
            norm=self._norm(),
            router=empty(model.experts, model.hidden, dtype=served.dtype),
            packed_router=_joined(plan, HALF_FORMATS[served.dtype], (model.experts,), model.hidden),
            bias=empty(model.experts) if has_bias else None,
            experts=experts._replace(weights=weights, activation_format=None, batch_invariant=False),
            top_k=model.top_k,
            rule=dataclasses.astuple(rule),
            eps=_EPS,
            backend=None,
        )
        plan.add(moe_block, block, self._rows(), self._rows(), next_norm=self._norm())

    def _pair(self, plan: Plan, key: str, inner: int) -> tuple[PackedWeight, PackedWeight]:
        hidden = self.served.model.hidden
        return _joined(plan, key, (inner, inner), hidden), _joined(plan, key, (hidden,), inner)

    def _rows(self) -> torch.Tensor:
        return empty(self.batch, self.served.model.hidden, dtype=self.served.dtype)

    def _norm(self, width: int = 0) -> torch.Tensor:
        return empty(width or self.served.model.hidden, dtype=self.served.dtype)


def _joined(plan: Plan, key: str, rows: tuple[int, ...], columns: int) -> PackedWeight:
    record = joined_record([ALL_FORMATS[key]] * len(rows), rows) or ALL_FORMATS[key]
    return packed(record.key, (sum(rows), columns), plan.info.arch)
