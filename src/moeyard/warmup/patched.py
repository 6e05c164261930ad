"""The calls of a transformers model after `patch` or `load`. A test holds them to those that it makes."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from moeyard import gemm, grouped_gemm, mla_append, mla_decode, quantize
from moeyard.checkpoints.compressed import ExpertRecords
from moeyard.checkpoints.contents import contents_of
from moeyard.checkpoints.families import MOST_WHOLE_LAYER_REQUESTS
from moeyard.checkpoints.files import Checkpoint
from moeyard.checkpoints.hub import config_path
from moeyard.checkpoints.joining import joined_record
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.checkpoints.rounding import size_step
from moeyard.formats.numbers import ALL_FORMATS, Format, partners_of
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.plan import Plan
from moeyard.warmup.kernels import Call
from moeyard.warmup.linears import Linear, possible_linears, stored_linears
from moeyard.warmup.model import BUILT_IN, Model, ModelName, config_named
from moeyard.warmup.sparse import SparseCalls
from moeyard.warmup.stand_ins import empty, packed
from moeyard.warmup.whole_layers import LayerCalls, LayerWidths
from moeyard.warmup.workload import Workload

_PAGE = 64
_PAGE_SIZES = _PAGE, 1  # the second under a mask
_MOST_CACHED_ROWS = 1 << 22  # more would expand to a hundred gigabytes of keys and values


@dataclass(frozen=True)
class PatchedModel:
    served: Workload  # of which the token counts, the dtype, the formats and the ranks apply
    expert_formats: tuple[tuple[str, str], ...]  # of gate_up and of down
    linears: tuple[Linear, ...]
    layer_widths: LayerWidths | None

    @classmethod
    def of(cls, name: ModelName, served: Workload) -> "PatchedModel":
        model = served.model
        stored, linears = _as_stored(name, model)
        pairs = (
            (gate_up.key, down.key)
            for gate_up, down in (_expert_records(ALL_FORMATS[served.weight_format], model), *stored)
            if math.gcd(model.hidden, model.inner) % size_step(down) == 0
        )
        widths = LayerWidths.of(config_named(name)) if served.ep is None else None
        return cls(served, tuple(dict.fromkeys(pairs)), tuple(dict.fromkeys(linears)), widths)

    @property
    def steps(self) -> tuple[int, ...]:
        return self.served.steps

    def calls(self, tokens: int) -> list[Call]:
        served = self.served
        # Its own modules route, and hold the shared expert. Some families round the routing weights.
        model = dataclasses.replace(served.model, shared_inner=0)
        layer = functools.partial(dataclasses.replace, served, model=model, index_dtype=torch.int64)
        calls: list[Call] = [
            functools.partial(
                layer(activation_format=rounded, weight_format=ALL_FORMATS[formats[1]].name).add_layer,
                tokens=tokens,
                weights_dtype=dtype,
                formats=formats,
            )
            for formats in self.expert_formats
            for rounded in self._activation_formats(formats[1])
            for dtype in (torch.float32, served.dtype)
        ]
        if tokens:
            calls += [
                functools.partial(self._linear, rows, linear, rounded)
                for linear in self.linears
                for rows in self._rows(tokens, linear)
                for rounded in self._activation_formats(linear.format)
                if linear.rounds_inputs or rounded is None
            ]
        if tokens and model.sparse:
            calls += SparseCalls(served, model.sparse, tokens).of_transformers()
        if tokens and model.heads:
            calls.append(functools.partial(self._append, tokens))
            for page_size in _PAGE_SIZES:
                calls += [
                    functools.partial(self._decode, tokens, each, page_size) for each in served.contexts
                ]
        if self.layer_widths and tokens <= MOST_WHOLE_LAYER_REQUESTS:
            stored, caches = (each.format for each in self.linears), [self._pages(2, n) for n in _PAGE_SIZES]
            calls += LayerCalls(served, self.layer_widths, tokens).calls(stored, self.expert_formats, caches)
        return calls

    def _activation_formats(self, weights: str) -> list[str | None]:
        """A model may or may not have been given the workload's."""
        named = self.served.activation_format
        return [None, named] if named in partners_of(ALL_FORMATS[weights]) else [None]

    def _rows(self, tokens: int, linear: Linear) -> list[int]:
        """A cache takes the kernel of the next power of two. The largest step lists all of those."""
        if not linear.expands_cache:
            return [tokens]
        if tokens < max(self.served.tokens):
            return []
        # Where decoding is ours, only a prefill expands the cache, though an earlier turn may be in it.
        most = min(tokens * self.served.max_context, _MOST_CACHED_ROWS)
        return [1 << power for power in range((most - 1).bit_length() + 1)]

    def _linear(self, rows: int, linear: Linear, activation_format: str | None, plan: Plan) -> None:
        (*groups, n, k), dtype = linear.shape, self.served.dtype
        weight, x = packed(linear.format, linear.shape, plan.info.arch), empty(*groups, rows, k, dtype=dtype)
        a = x if activation_format is None else plan.add(quantize, x, activation_format)
        if groups:
            plan.add(grouped_gemm, a, weight, counts=empty(*groups, dtype=torch.int32), out_dtype=dtype)
        else:
            bias = empty(n, dtype=dtype) if linear.has_bias else None
            expected = rows if linear.expands_cache else None
            plan.add(gemm, a, weight, bias=bias, out_dtype=dtype, expected_rows=expected)

    def _append(self, tokens: int, plan: Plan) -> None:
        model, dtype = self.served.model, self.served.dtype
        latent, rope = (empty(tokens, width, dtype=dtype) for width in (model.latent, model.rope))
        plan.add(mla_append, self._pages(2, _PAGE), latent, rope, empty(tokens, dtype=torch.int64))

    def _decode(self, batch: int, context: int, page_size: int, plan: Plan) -> None:
        model, pages = self.served.model, ceil_div(context, page_size)
        plan.add(
            mla_decode,
            empty(batch, model.heads, model.latent + model.rope, dtype=self.served.dtype),
            self._pages(2, page_size),
            empty(batch, pages, dtype=torch.int64),
            empty(batch, dtype=torch.int64),
            softmax_scale=1.0,
            latent_dim=model.latent,
            expected_context=context,
        )

    def _pages(self, count: int, page_size: int) -> torch.Tensor:
        served = self.served
        dtype = torch.float8_e4m3fn if served.kv_cache == "fp8" else served.dtype
        return empty(count, page_size, served.model.latent + served.model.rope, dtype=dtype)


def _as_stored(name: ModelName, model: Model) -> tuple[list[ExpertRecords], Iterable[Linear]]:
    """The files' headers tell what `load` keeps quantized. Without them, the config tells what it may."""
    if isinstance(name, str | os.PathLike) and name != BUILT_IN and (folder := config_path(name)).is_dir():
        with contextlib.suppress(CheckpointError):  # `load` reports that, and no kernel depends on it
            contents = contents_of(Checkpoint(folder))
            experts = [pair for layer in contents.layers.values() if (pair := layer.stored_records())]
            return experts, stored_linears(contents, model)
    experts = [_expert_records(ALL_FORMATS[key], model) for key in model.stored_formats]
    return experts, possible_linears(name, model)


def _expert_records(stored: Format, model: Model) -> ExpertRecords:
    return joined_record([stored] * 2, [model.inner] * 2) or stored, stored
