"""Compiles and loads every kernel that a step can need, through the layers' own calls."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.v1.attention.backend import max_decode_query_len

from moeyard import PackedWeight, precompile, quantize
from moeyard.attention.decode.groups import token_levels
from moeyard.integrations.vllm.attention import DecodeMetadata, MoeyardMLAImpl
from moeyard.integrations.vllm.experts import MoeyardMoEMethod
from moeyard.integrations.vllm.linear import MOST_EXPECTED_ROWS, MoeyardLinearMethod
from moeyard.integrations.vllm.matrix import rounded_rows
from moeyard.integrations.vllm.serving import Serving
from moeyard.integrations.vllm.sparse import MoeyardSparseImpl
from moeyard.moe.holder import WeightHolder
from moeyard.runtime.arithmetic import ceil_div

_EVERY_COUNT_UP_TO = 512  # tokens. With several for each SM, more take no new kernel of sparse attention
_QUERY_COUNTS = (1, 2, 4, 8)  # that have a kernel of the indexer's each

Calls = Iterator[Callable[[], object]]


def warm_weights(serving: Serving, layers: list[Any]) -> None:
    kinds: dict[object, Calls] = {}  # one layer stands for all that take the same kernels
    for layer in layers:
        method = getattr(layer, "quant_method", None)
        if isinstance(method, MoeyardMoEMethod):
            weights, _, _, *options = method.experts_for(1).description()
            moe = method.moe
            kind = *map(_kind_of, weights), *options, method.scheme, moe.has_bias, moe.experts_per_token
            kinds.setdefault(kind, _expert_calls(serving, layer))
        elif isinstance(method, MoeyardLinearMethod):
            assert method.matrix.packed is not None
            kind = _kind_of(method.matrix.packed), method.scheme, layer.has_bias
            kinds.setdefault(kind, _linear_calls(layer))
    _run(serving, kinds)


def warm_attention(serving: Serving, layers: list[Any]) -> None:
    kinds: dict[object, Calls] = {}
    for layer in layers:
        if isinstance(getattr(layer, "impl", None), MoeyardMLAImpl):
            kind = layer.num_heads, layer.kv_cache.shape[1:], layer.kv_cache.dtype
            kinds.setdefault(kind, _attention_calls(serving, layer))
        elif isinstance(getattr(layer, "impl", None), MoeyardSparseImpl) and layer.indexer is not None:
            kinds.setdefault(("sparse", layer.kv_cache.dtype), _sparse_calls(serving, layer))
    for decoder in serving.decoders:
        kinds[decoder] = _decoder_calls(serving, decoder)
    _run(serving, kinds)


def _run(serving: Serving, kinds: dict[object, Calls]) -> None:
    if serving.config.device_config.device_type != "cpu":
        precompile(call for calls in kinds.values() for call in calls)
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()


def _kind_of(weight: PackedWeight) -> object:
    return weight.record, weight.shape, weight.scale_range.rounded_up()


def _expert_calls(serving: Serving, layer: Any) -> Calls:
    method, moe, ep = layer.quant_method, layer.moe_config, layer.moeyard_ep
    device, top_k = layer.w13_weight.device, moe.experts_per_token
    budget = serving.config.scheduler_config.max_num_batched_tokens
    # vLLM gathers all ranks' tokens, each padded to a whole share for sequence parallelism.
    most = (
        (budget + moe.sp_size) * moe.dp_size * moe.pcp_size if ep is None else ep.world * ep.config.max_tokens
    )

    def call(tokens: int) -> None:
        x = torch.zeros(tokens, layer.hidden_size, dtype=moe.in_dtype, device=device)
        no_experts = torch.full((tokens, top_k), -1, dtype=torch.int32, device=device)
        method.apply(layer, x, torch.zeros_like(no_experts, dtype=torch.float32), no_experts)

    # The choice follows the count of tokens while they have fewer rows than experts, and then the hint.
    least_by_hint = {method.expected_rows(tokens): tokens for tokens in range(most, 0, -1)}
    for tokens in {*range(1, min(moe.num_experts // top_k, most) + 1), *least_by_hint.values()}:
        yield functools.partial(call, tokens)


def _linear_calls(layer: Any) -> Calls:
    method = layer.quant_method

    def call(rows: int, bias: torch.Tensor | None) -> None:
        x = torch.zeros(rows, method.columns, dtype=layer.params_dtype, device=layer.weight.device)
        method.multiply(x, bias)

    # A prefill with context multiplies more rows than a step has tokens.
    for rows in {rounded_rows(rows) for rows in range(1, MOST_EXPECTED_ROWS + 1)}:
        yield functools.partial(call, rows, None)
        if getattr(layer, "bias", None) is not None:
            yield functools.partial(call, rows, layer.bias)


def _attention_calls(serving: Serving, layer: Any) -> Calls:
    config, impl, cache = serving.config, layer.impl, layer.kv_cache
    zeros = functools.partial(torch.zeros, dtype=layer.act_dtype, device=cache.device)
    widths = layer.kv_lora_rank, layer.qk_rope_head_dim
    graph_tokens = config.compilation_config.max_cudagraph_capture_size or 0
    most_requests = max(config.scheduler_config.max_num_seqs, graph_tokens)
    budget = max(config.scheduler_config.max_num_batched_tokens, graph_tokens)
    table = zeros(
        most_requests, ceil_div(config.model_config.max_model_len, cache.shape[1]), dtype=torch.int32
    )

    def append() -> None:
        no_slot = torch.full((1,), -1, dtype=torch.int64, device=cache.device)
        impl.do_kv_cache_update(
            zeros(1, widths[0]), zeros(1, 1, widths[1]), cache, no_slot, "", layer._k_scale
        )

    def decode(requests: int, queries: int, tokens: int, is_ragged: bool) -> None:
        step = DecodeMetadata(table[:requests], zeros(requests, dtype=torch.int32), None)
        if is_ragged:
            step.qo_indptr, step.max_queries = zeros(requests + 1, dtype=torch.int32), queries
        q = tuple(zeros(min(tokens, budget), layer.num_heads, width) for width in widths)
        impl.attend(q, cache, step, layer._k_scale)

    yield append
    most_queries = max_decode_query_len(config)
    for queries in range(1, most_queries + 1):
        for requests in range(1, most_requests + 1):
            if requests * queries <= budget:
                yield functools.partial(decode, requests, queries, requests * queries, False)
            if most_queries > 1:
                for tokens in (*token_levels(requests, queries), requests * queries):
                    yield functools.partial(decode, requests, queries, tokens, True)


def _decoder_calls(serving: Serving, decoder: Any) -> Calls:
    """With one query a request. `_attention_calls` has the kernels for more, and vLLM tries each graph."""
    from moeyard.integrations.vllm import layers  # it imports vLLM's DeepSeek models

    config, compilation = serving.config, serving.config.compilation_config
    most_requests, most_tokens = config.scheduler_config.max_num_seqs, layers.MOST_EAGER_TOKENS
    counts: Iterable[int] = range(1, most_requests * max_decode_query_len(config) + 1)
    if layers.has_graphs(config):
        batches = {
            min(size, most_requests) for size in compilation.decode_cudagraph_capture_request_sizes or ()
        }
        counts = [requests * (1 + config.num_speculative_tokens) for requests in batches]
        most_tokens = compilation.max_cudagraph_capture_size

    def call(layer: Any, cached: Any, tokens: int) -> None:
        cache = cached.kv_cache
        zeros = functools.partial(torch.zeros, device=cache.device)
        x, positions = (
            zeros(tokens, len(layer.next_norm), dtype=cached.act_dtype),
            zeros(tokens, dtype=torch.int64),
        )
        decoder.first_norm(x)
        _, residual = decoder.first_norm(x, x)
        table = zeros(tokens, ceil_div(config.model_config.max_model_len, cache.shape[1]), dtype=torch.int32)
        step = layers.Step(
            cache, positions - 1, DecodeMetadata(table, zeros(tokens, dtype=torch.int32), None)
        )
        format = layer.attention.activation_format
        layers.run_layer(
            layer, cached, x if format is None else quantize(x, format), residual, positions, step
        )

    for tokens in (count for count in counts if count <= most_tokens):
        kinds = {}
        for layer, own in zip(decoder.layers_for(tokens), decoder.blocks, strict=True):
            weights = (each.packed for each in layer.modules() if isinstance(each, WeightHolder))
            formats = layer.attention.activation_format, layer.out_format, own.cached.kv_cache.dtype
            kinds[(*map(_kind_of, weights), *formats)] = layer, own.cached
        for layer, cached in kinds.values():
            # A call may stop and start again, which the other ranks would not follow.
            alone = copy.copy(layer)
            alone.all_reduce = layer.all_reduce and (lambda rows: rows)
            yield functools.partial(call, alone, cached, tokens)


def _sparse_calls(serving: Serving, layer: Any) -> Calls:
    config, cache, indexer = serving.config, layer.kv_cache, layer.indexer
    zeros = functools.partial(torch.zeros, dtype=torch.int32, device=cache.device)
    table = zeros(1, ceil_div(config.model_config.max_model_len, cache.shape[1]))

    def step(tokens: int, queries: int) -> None:
        """Of one request, which is empty."""
        index_q = zeros(tokens, indexer.n_head, indexer.head_dim, dtype=torch.uint8).view(torch.float8_e4m3fn)
        weights = zeros(tokens, indexer.n_head, dtype=torch.float32)
        operands = index_q, weights, indexer.k_cache.kv_cache, table, zeros(1)
        layer.impl.choose_keys(*operands, starts=zeros(2), most_queries=queries)
        widths = layer.kv_lora_rank, layer.qk_rope_head_dim
        q = tuple(zeros(tokens, layer.num_heads, width, dtype=layer.act_dtype) for width in widths)
        layer.impl.attend(q, cache, table, zeros(tokens))

    budget = config.scheduler_config.max_num_batched_tokens
    for tokens in {*range(1, min(budget, _EVERY_COUNT_UP_TO) + 1), budget}:
        yield functools.partial(step, tokens, 1)
    for queries in _QUERY_COUNTS:
        yield functools.partial(step, min(queries, budget), queries)
