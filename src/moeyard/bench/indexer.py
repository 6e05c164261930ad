"""`moeyard bench indexer`: the scores and the top-k against their peers, then Triton against native."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from moeyard.attention.indexer.accuracy import exact_top_k, score_errors, score_limit
from moeyard.attention.indexer.api import choose_indexer_backend, index_scores, top_k
from moeyard.attention.indexer.arguments import SLOT_BYTES, WIDTH
from moeyard.attention.indexer.inputs import Shape, random_call, random_scores
from moeyard.bench import indexer_peers
from moeyard.bench.results import Measurement
from moeyard.bench.sides import Side, compare, library_side
from moeyard.bench.sizes import check_fits, decode_sizes, parse_sizes, positive_sizes
from moeyard.bench.timing import cold_clones, floor_us
from moeyard.runtime.device import device_info
from moeyard.runtime.plan import Plan

# Batch, queries, heads, context.
SCORE_SHAPES = (
    (1, 1, 64, 8192),
    (1, 1, 64, 131072),
    (8, 1, 64, 32768),
    (32, 1, 64, 32768),
    (128, 1, 64, 8192),
    (32, 2, 64, 32768),
    (8, 1, 32, 32768),
    (32, 1, 32, 131072),
    (1, 4096, 64, 4096),
    (1, 2048, 64, 32768),
    (1, 512, 64, 131072),
    (1, 2048, 32, 32768),
)
# Rows, context, k.
TOP_K_SHAPES = (
    (1, 8192, 2048),
    (1, 131072, 2048),
    (8, 32768, 2048),
    (32, 32768, 2048),
    (128, 8192, 2048),
    (32, 131072, 2048),
    (2048, 32768, 2048),
)
_CPU_SHAPES = ((2, 1, 16, 128), (2, 256, 16))
_KINDS = ("random", "crowded")


def measure(device: torch.device, backend: str | None, quick: bool) -> Iterator[Measurement]:
    """`quick` leaves out Triton against native."""
    shapes = (*SCORE_SHAPES, *TOP_K_SHAPES) if device.type == "cuda" else _CPU_SHAPES
    backend = choose_indexer_backend(Plan(device_info(device)), backend)
    for sizes in shapes:
        yield from _measure_sizes(sizes, device, backend)
    for sizes in shapes if backend == "native" and not quick else ():
        yield from _measure_sizes(sizes, device, "triton", rival="native")


def measure_shapes(texts: Sequence[str], device: torch.device, backend: str | None) -> Iterator[Measurement]:
    for sizes in [_users_sizes(text, device) for text in texts]:
        heads = sizes[2] if len(sizes) == 4 else 1
        yield from _measure_sizes(
            sizes, device, choose_indexer_backend(Plan(device_info(device)), backend, heads)
        )


def _users_sizes(text: str, device: torch.device) -> Sequence[int]:
    if len(parse_sizes(text)) == 4:
        batch, queries, heads, context = decode_sizes(text)
        # The keys and queries are drawn in fp32, and one request's keys are checked in float64.
        drawn = 6 * WIDTH * batch * (context + queries * heads)
        check_fits(text, drawn + (24 * WIDTH + 8 * batch * queries) * context, device)
        return batch, queries, heads, context
    rows, context, k = positive_sizes(text, "ROWS,CONTEXT,K")
    if k > context:
        raise ValueError(f"the shape is {text!r}; expected K to be at most CONTEXT")
    check_fits(text, 16 * rows * context, device)
    return rows, context, k


def _measure_sizes(
    sizes: Sequence[int], device: torch.device, backend: str, rival: str | None = None
) -> Iterator[Measurement]:
    """Against the backend `rival`, or else against other libraries."""
    if len(sizes) == 4:
        yield _measure_scores(sizes, device, backend, rival)
    else:
        yield from (_measure_top_k(sizes, kind, device, backend, rival) for kind in _KINDS)


def _measure_scores(
    sizes: Sequence[int], device: torch.device, backend: str, rival: str | None
) -> Measurement:
    batch, queries, heads, context = sizes
    shape, tokens = Shape((context,) * batch, heads, queries, spare_columns=0), batch * queries
    call, is_prefill = random_call(shape, device), queries > indexer_peers.MOST_PAGED_QUERIES
    # In prefill the keys are read many times over, and the scores are what overflows L2.
    caches = [call["cache"]] if is_prefill else cold_clones(call["cache"])

    def error_of(scores: object) -> float:
        return next(score_errors(call, indexer_peers.as_tensor(scores), {0, tokens // 2, tokens - 1})).size

    def own_side(name: str) -> Side:
        scores_of = partial(index_scores, **call, backend=name)
        calls = [partial(scores_of, cache=cache) for cache in caches]
        return Side(name, calls, error_of, score_limit(call["q"]))

    peers = [own_side(rival)] if rival else []
    for name, set_up in () if rival else indexer_peers.score_peers(call, caches):
        peers += library_side(name, set_up, error_of)
    pairs = tokens * context - tokens * (queries - 1) // 2
    floor = floor_us(
        (batch * context + tokens * heads) * SLOT_BYTES + 4 * pairs, 2 * pairs * heads * WIDTH, 8
    )
    group = _group(f"Index scores, {'prefill' if is_prefill else 'paged'}", rival)
    return compare(group, str(shape), own_side(backend), peers, floor, device)


def _measure_top_k(
    sizes: Sequence[int], kind: str, device: torch.device, backend: str, rival: str | None
) -> Measurement:
    rows, context, k = sizes
    copies = cold_clones(random_scores(kind, rows, context, device))
    lengths = torch.full((rows,), context, dtype=torch.int32, device=device)
    checked = sorted({0, rows // 2, rows - 1})
    scores = copies[0][checked]
    expected = exact_top_k(scores, k)

    def share_wrong(positions: torch.Tensor) -> float:
        return float((positions[checked] != expected).float().mean())

    def own_side(name: str) -> Side:
        calls = [partial(top_k, each, k, lengths=lengths, backend=name) for each in copies]
        return Side(name, calls, share_wrong, limit=0)

    def share_of_losers(positions: torch.Tensor) -> float:
        """Peers promise no order, and may break ties their own way."""
        least = scores.gather(1, expected.long()).amin(dim=1, keepdim=True)
        chosen = positions[checked].long().clamp(0, context - 1)
        is_chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
        return 1 - float((is_chosen & (scores >= least)).sum()) / expected.numel()

    peers = [own_side(rival)] if rival else []
    for name, set_up in () if rival else indexer_peers.top_k_peers(copies, k, lengths):
        peers += library_side(name, set_up, share_of_losers)
    group, shape = _group(f"Top-k, {kind} scores", rival), f"top {k} of {context}, rows {rows}"
    return compare(group, shape, own_side(backend), peers, floor_us(4 * rows * (context + k), 0), device)


def _group(name: str, rival: str | None) -> str:
    return f"{name}, Triton against {rival}" if rival else name
