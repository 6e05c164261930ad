"""The calls of sparse attention and its indexer: an engine's, and those of a transformers model."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from moeyard import index_append, index_scores, index_top_k, sparse_mla, top_k
from moeyard.attention.cache.layouts import FP8
from moeyard.attention.indexer.arguments import MOST_COLUMNS, SLOT_BYTES, WIDTH
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.checks import ROW_ALIGNMENT
from moeyard.runtime.plan import Plan
from moeyard.warmup.kernels import Call
from moeyard.warmup.model import SparseSizes
from moeyard.warmup.stand_ins import empty

if TYPE_CHECKING:
    from moeyard.warmup.workload import Workload

_SCRATCH_PAGE = 64  # of DeepSeek-V4's index keys in transformers
_ints = functools.partial(empty, dtype=torch.int32)


@dataclass(frozen=True)
class SparseCalls:
    served: "Workload"
    sizes: SparseSizes
    tokens: int

    def of_engine(self, kv: torch.Tensor, kv_scale: torch.Tensor | None) -> list[Call]:
        """DeepSeek-V3.2's and GLM-5's, with positions and a block table."""
        served, sizes, tokens = self.served, self.sizes, self.tokens
        indices = functools.partial(empty, dtype=served.index_dtype)
        cache = empty(2, served.page_size, SLOT_BYTES, dtype=torch.uint8)
        calls = [_call(index_append, cache, empty(tokens, WIDTH, dtype=served.dtype), indices(tokens))]
        if tokens % served.queries:
            return calls
        batch, q_dtype = tokens // served.queries, FP8 if served.fp8_queries else served.dtype
        table = indices(batch, ceil_div(min(served.max_context, MOST_COLUMNS), served.page_size))
        calls.append(_call(index_top_k, *self._queries(q_dtype), cache, table, indices(batch), sizes.top_k))
        q = empty(tokens, served.heads or sizes.heads, sizes.latent + sizes.rope, dtype=q_dtype)
        attend = _call(
            *(sparse_mla, q, kv, _ints(tokens, sizes.top_k)),
            softmax_scale=1.0,
            block_table=table,
            q_scale=empty(1) if served.fp8_queries else None,
            kv_scale=kv_scale,
            latent_dim=sizes.latent,
            batch_invariant=served.batch_invariant,
        )
        return [*calls, attend]

    def of_transformers(self) -> list[Call]:
        """A step may be a decode of many requests or a prefill of one."""
        indexer = self._compressed_indexer if self.sizes.window else self._token_indexer
        calls = self._compressed_attention() if self.sizes.window else self._indexed_attention()
        # Triton has other kernels for a size of 1 and for multiples of 16.
        for context in {min(each + more, MOST_COLUMNS) for each in self.served.contexts for more in (0, 1)}:
            calls += [call for batch in {1, self.tokens} for call in indexer(batch, context)]
        return calls

    def _queries(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The indexer's, and their weights."""
        shape = self.tokens, self.sizes.index_heads
        return empty(*shape, WIDTH, dtype=dtype), empty(*shape)

    def _token_indexer(self, batch: int, context: int) -> list[Call]:
        """transformers 5.17 takes the scores and the choice apart."""
        tokens, k, dtype = self.tokens, self.sizes.top_k, self.served.dtype
        new, cache = (
            empty(count, 1, round_up(SLOT_BYTES, ROW_ALIGNMENT), dtype=torch.uint8)[..., :SLOT_BYTES]
            for count in (tokens, batch * context)
        )
        operands = *self._queries(dtype), cache, _ints(batch, context), _ints(batch)
        return [
            _call(index_append, new, empty(tokens, WIDTH, dtype=dtype), _ints(tokens)),
            _call(index_top_k, *operands, k, causal=False, lengths=empty(tokens, dtype=torch.int64)),
            _call(index_scores, *operands, causal=False, lengths=_ints(tokens)),
            _call(top_k, empty(tokens, context), k, lengths=_ints(tokens)),
        ]

    def _compressed_indexer(self, batch: int, context: int) -> list[Call]:
        """`top_k` also turns masks into lists."""
        dtype, pages = self.served.dtype, ceil_div(context, _SCRATCH_PAGE)
        cache = empty(batch * pages, _SCRATCH_PAGE, SLOT_BYTES, dtype=torch.uint8)
        operands = *self._queries(dtype), cache, _ints(batch, pages), _ints(batch)
        return [
            _call(index_append, cache, empty(batch * context, WIDTH, dtype=dtype), _ints(batch * context)),
            _call(index_scores, *operands, causal=False, max_context=context),
            *(_call(top_k, empty(self.tokens, context), k) for k in (self.sizes.window, self.sizes.top_k)),
        ]

    def _indexed_attention(self) -> list[Call]:
        sizes, dtype = self.sizes, self.served.dtype
        widths, kv_dtype = (sizes.latent, sizes.rope), FP8 if self.served.kv_cache == "fp8" else dtype
        q = tuple(empty(self.tokens, sizes.heads, width, dtype=dtype) for width in widths)
        kv = tuple(empty(2, 1, width, dtype=kv_dtype) for width in widths)
        return [_call(sparse_mla, q, kv, _ints(self.tokens, sizes.top_k), softmax_scale=1.0)]

    def _compressed_attention(self) -> list[Call]:
        sizes, tokens, dtype = self.sizes, self.tokens, self.served.dtype
        q, kv = empty(tokens, sizes.heads, sizes.latent, dtype=dtype), empty(2, 1, sizes.latent, dtype=dtype)
        most_rows = ceil_div(self.served.max_context, sizes.heavy_rate)
        widths = [each for each in self.served.contexts if each < 2 * most_rows]
        extras: list[dict[str, Any]] = [
            {},
            {"extra_kv": kv, "extra_indices": _ints(tokens, sizes.top_k)},
            *(
                {"extra_kv": kv, "extra_indices": _ints(tokens, k), "extra_lengths": _ints(tokens)}
                for k in widths
            ),
        ]
        options = {"softmax_scale": 1.0, "sinks": empty(sizes.heads), "latent_dim": sizes.latent}
        return [_call(sparse_mla, q, kv, _ints(tokens, sizes.window), **options, **each) for each in extras]


def _call(op: Any, *args: Any, **options: Any) -> Call:
    def add(plan: Plan) -> None:
        plan.add(op, *args, **options)

    return add
