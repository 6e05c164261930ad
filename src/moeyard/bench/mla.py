"""`moeyard bench mla`: the standard shapes against the peers, then variations against our plain case."""

import dataclasses
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from moeyard.attention.decode.inputs import Inputs, Shape
from moeyard.attention.decode.space import Problem
from moeyard.attention.decode.splits import SplitRule
from moeyard.attention.registry import HOPPER_WIDTHS, Case, why_no_variant
from moeyard.bench import mla_peers
from moeyard.bench.results import Measurement
from moeyard.bench.sides import Side, compare, library_side
from moeyard.bench.sizes import check_fits, decode_options, decode_sizes
from moeyard.bench.timing import cold_clones, floor_us
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.arithmetic import round_up
from moeyard.runtime.backends import choose_backend
from moeyard.runtime.device import device_info

# Batch, queries, heads, context.
STANDARD_SHAPES = (
    (1, 1, 16, 32768),
    (8, 1, 16, 4096),
    (32, 1, 16, 4096),
    (128, 1, 16, 4096),
    (128, 2, 16, 4096),
    (1, 1, 128, 8192),
    (32, 1, 128, 4096),
    (128, 1, 64, 4096),
    (128, 1, 128, 4096),
    (128, 2, 128, 4096),
)
_CPU_SHAPES = ((2, 1, 16, 128),)
# Decodes, long requests, the queries of each of those, heads, context.
MIXED_SHAPES = (
    (63, 1, 4, 16, 4096),
    (63, 1, 16, 16, 4096),
    (63, 1, 17, 16, 4096),
    (63, 1, 128, 16, 4096),
    (32, 32, 16, 16, 4096),
    (7, 1, 8, 16, 2048),
    (48, 16, 4, 64, 4096),
    (63, 1, 17, 128, 4096),
    (32, 32, 2, 128, 4096),
)
_CPU_MIXED_SHAPES = ((2, 1, 3, 4, 64),)
_KINDS = ("bf16", "fp8")
_SERVING_COLUMNS = 2500  # an engine's block table, for 160K tokens a request


def measure(device: torch.device, backend: str | None, quick: bool) -> Iterator[Measurement]:
    """`quick` keeps to the standard shapes on one backend."""
    sizes = STANDARD_SHAPES if device.type == "cuda" else _CPU_SHAPES
    standard = [standard_shape(*size, kind) for kind in _KINDS for size in sizes]
    bench = _Bench(device, backend, standard[0])
    for shape in standard:
        yield bench.against_peers(f"MLA decode, {shape.cache}", shape)
    if quick:
        return
    few_heads = [shape for shape in standard if _is_single(shape, 16) and len(shape.lengths) not in (1, 8)]
    many_heads = [shape for shape in standard if _is_single(shape, 128) and len(shape.lengths) > 1]
    for shape in few_heads:
        for size in (1, 16):
            yield bench.against_own("MLA, small pages", shape, dataclasses.replace(shape, page_size=size))
        wide = dataclasses.replace(shape, spare_columns=_SERVING_COLUMNS)
        yield bench.against_own("MLA, a block table for 160K tokens", shape, wide)
    for shape in few_heads + many_heads:
        yield bench.against_own("MLA, ragged lengths", shape, ragged(shape))
    mixed_shapes = MIXED_SHAPES if device.type == "cuda" else _CPU_MIXED_SHAPES
    for kind, mixed in itertools.product(_KINDS, mixed_shapes):
        yield bench.against_two_calls("MLA, ragged queries", *mixed, kind)
    for shape in standard:
        yield bench.against_own("MLA, batch-invariant", shape, shape, batch_invariant=True)
    for shape in few_heads[-1:] + many_heads[-1:]:
        for base, other in _other_formats(shape):
            yield bench.against_own("MLA, other formats", base, other)
    if bench.backend == "native":
        for shape in standard:
            yield bench.against_own("MLA, Triton against native", shape, shape, backend="triton")


def measure_shapes(
    texts: Sequence[str], device: torch.device, backend: str | None, **options: Any
) -> Iterator[Measurement]:
    for shape in [_users_shape(text, device, **decode_options(**options)) for text in texts]:
        yield _Bench(device, backend, shape).against_peers(f"MLA decode, {shape.cache}", shape)


def _users_shape(
    text: str, device: torch.device, q_format: str, kv_format: str, page_size: int, latent: int, rope: int
) -> Shape:
    batch, queries, heads, context = decode_sizes(text)
    # The keys and queries are drawn in fp32, and one request's logits are checked in float64.
    rows = round_up(context, page_size) + queries * heads
    check_fits(text, 5 * batch * rows * (latent + rope) + 16 * heads * context, device)
    return Shape(
        (context,) * batch, heads, queries, q_format, kv_format, (latent, rope), page_size, spare_columns=0
    )


def standard_shape(batch: int, queries: int, heads: int, context: int, kind: str) -> Shape:
    return Shape((context,) * batch, heads, queries, kind, kind, spare_columns=0)


def ragged(shape: Shape) -> Shape:
    """The same total, cut at random: most requests are short, and a few several times the mean."""
    total = sum(shape.lengths)
    cuts = [0, *sorted(random.Random(0).sample(range(1, total), len(shape.lengths) - 1)), total]
    return dataclasses.replace(shape, lengths=tuple(end - start for start, end in itertools.pairwise(cuts)))


def _is_single(shape: Shape, heads: int) -> bool:
    return (shape.queries, shape.heads) == (1, heads)


def _other_formats(shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Each beside the standard case that is nearest in bytes and in the width of its products."""
    half, fp8 = (dataclasses.replace(shape, q=kind, cache=kind) for kind in _KINDS)
    yield half, dataclasses.replace(half, q="fp16", cache="fp16")
    yield half, dataclasses.replace(half, q="fp8")
    yield fp8, dataclasses.replace(fp8, rope_split2=True)
    for cache in ("fp8", "fp8_656"):
        yield fp8 if shape.heads <= 16 else half, dataclasses.replace(half, cache=cache)
    for widths in HOPPER_WIDTHS[1:]:
        yield half, dataclasses.replace(half, widths=widths)
        yield fp8, dataclasses.replace(fp8, widths=widths)


class _Bench:
    def __init__(self, device: torch.device, backend: str | None, shape: Shape) -> None:
        """The backend is the one that `shape` would get."""
        self._device, self._arch = device, device_info(device).arch
        case = self._case(shape)
        self.backend = choose_backend(
            "mla", backend, device_info(device), lambda name: why_no_variant(name, case)
        )

    def against_peers(self, group: str, shape: Shape) -> Measurement:
        inputs = Inputs(shape, self._device)
        mla_peers.make_ordinary(inputs)
        caches, peers = cold_clones(inputs.pages), []
        for name, set_up in mla_peers.peers_for(inputs):
            peers += library_side(name, partial(set_up, inputs, caches), partial(_sampled_error, inputs))
        ours = _own_side(self.backend, inputs, caches, backend=self.backend)
        return compare(group, str(shape), ours, peers, self._floor_us(shape), self._device)

    def against_own(self, group: str, base: Shape, shape: Shape, **options: Any) -> Measurement:
        inputs, plain = Inputs(shape, self._device), Inputs(base, self._device)
        options = {"backend": self.backend} | options
        ours = _own_side(options["backend"], inputs, cold_clones(inputs.pages), **options)
        peer = _own_side("plain case", plain, cold_clones(plain.pages), backend=self.backend)
        return compare(group, str(shape), ours, [peer], self._floor_us(shape), self._device)

    def against_two_calls(
        self, group: str, decodes: int, long: int, queries: int, heads: int, context: int, kind: str
    ) -> Measurement:
        """Beside a call for the decodes and one for the rest."""
        plain = standard_shape(decodes + long, queries, heads, context, kind)
        shape = dataclasses.replace(plain, queries=(1,) * decodes + (queries,) * long)
        inputs = Inputs(shape, self._device)
        caches = cold_clones(inputs.pages)
        peers = [_two_calls(inputs, caches, decodes, self.backend)]
        ours = _own_side(self.backend, inputs, caches, backend=self.backend)
        name = f"{shape}, {long} long"
        return compare(group, name, ours, peers, self._floor_us(shape), self._device)

    def _case(self, shape: Shape) -> Case:
        return Case(self._arch, shape.q, shape.cache, shape.widths, shape.heads, max(shape.query_counts))

    def _floor_us(self, shape: Shape) -> float:
        case, context = self._case(shape), sum(shape.lengths) // len(shape.lengths)
        alike = [
            Problem(dataclasses.replace(case, queries=queries), batch, shape.page_size, context, SplitRule())
            for queries, batch in Counter(shape.query_counts).items()
        ]
        moved_bytes, flops = sum(each.moved_bytes for each in alike), sum(each.flops for each in alike)
        return floor_us(moved_bytes, flops, 8 if shape.q == shape.cache == "fp8" else 16)


def _own_side(name: str, inputs: Inputs, caches: Sequence[torch.Tensor], **options: Any) -> Side:
    calls = [partial(inputs.run, kv=inputs.laid_out(cache), **options) for cache in caches]
    return Side(name, calls, lambda result: _sampled_error(inputs, result[0]), inputs.shape.limit)


def _two_calls(inputs: Inputs, caches: Sequence[torch.Tensor], decodes: int, backend: str) -> Side:
    """The decodes come first, so each call's requests and its tokens are the same slice."""
    out = inputs.q_rows.new_empty(*inputs.q_rows.shape[:2], inputs.shape.widths[0], dtype=torch.bfloat16)
    whole = inputs.arguments | {"out": out}
    sliced = whole.keys() & {"q", "block_table", "seq_lens", "q_scale", "kv_scale", "out"}
    halves = [{name: whole[name][part] for name in sliced} for part in (slice(decodes), slice(decodes, None))]

    def call(cache: torch.Tensor) -> torch.Tensor:
        for half in halves:
            inputs.run(**half, kv=cache, qo_indptr=None, max_queries=None, backend=backend)
        return out

    calls = [partial(call, cache) for cache in caches]
    return Side("two calls", calls, partial(_sampled_error, inputs), inputs.shape.limit)


def _sampled_error(inputs: Inputs, out: torch.Tensor) -> float:
    """Over the first, the middle and the last request."""
    batch, by_token = len(inputs.shape.lengths), out.flatten(0, -3)
    return max(
        worst_row_error(by_token[inputs.tokens_of(request)], inputs.expected(request)[0])
        for request in {0, batch // 2, batch - 1}
    )
