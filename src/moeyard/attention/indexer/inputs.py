"""Random calls of the indexer, for its samples, benchmarks and tests."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from moeyard.attention.cache.layouts import DTYPES, FP8
from moeyard.attention.indexer.arguments import SLOT_BYTES, WIDTH
from moeyard.runtime.arithmetic import ceil_div

SCORE_KINDS = ("random", "crowded", "equal", "mostly zero", "special")
_NAN_BYTE = 255  # in E4M3, and in each byte of an fp32
_SPECIAL_BITS = (0x7FC00000, -1, 0x7F800001, 0x7F800000, -0x800000, 0, -(1 << 31), 1, -(1 << 31) + 1)


@dataclass(frozen=True)
class Shape:
    contexts: tuple[int, ...]
    heads: int = 64
    queries: int | tuple[int, ...] = 1  # a tuple makes the batch ragged
    q: str = "fp8"
    page_size: int = 64
    spare_columns: int = 1  # of the block table

    def __str__(self) -> str:
        least, most = min(self.contexts), max(self.contexts)
        context = most if least == most else f"{least} to {most}"
        queries = self.queries if isinstance(self.queries, int) else f"up to {max(self.queries)}"
        page = "" if self.page_size == 64 else f", page {self.page_size}"
        return (
            f"{self.q}, batch {len(self.contexts)}, queries {queries}, heads {self.heads}, "
            f"context {context}{page}"
        )

    @property
    def query_counts(self) -> tuple[int, ...]:
        return (self.queries,) * len(self.contexts) if isinstance(self.queries, int) else self.queries


def random_call(shape: Shape, device: torch.device, seed: int = 0) -> dict[str, Any]:
    """The arguments of `index_scores`. Pages are shuffled; page 0, and every slot with no key, holds NaN."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(size, dtype=torch.float32, device=device, generator=generator)

    page_size, tokens = shape.page_size, sum(shape.query_counts)
    seq_lens = torch.tensor(shape.contexts, dtype=torch.int32, device=device)
    columns = ceil_div(max(shape.contexts), page_size) + shape.spare_columns
    has_key = torch.arange(columns * page_size, device=device) < seq_lens[:, None]
    has_key = has_key.view(len(seq_lens), columns, page_size)
    pages = sum(ceil_div(context, page_size) for context in shape.contexts)
    table = torch.zeros(has_key.shape[:2], dtype=torch.int32, device=device)
    table[has_key[..., 0]] = 1 + torch.randperm(pages, dtype=torch.int32, device=device, generator=generator)

    is_empty = torch.ones(1 + pages, page_size, 1, dtype=torch.bool, device=device)
    is_empty[table[has_key[..., 0]], :, 0] = ~has_key[has_key[..., 0]]
    keys, scales = normal(1 + pages, page_size, WIDTH).to(FP8), 0.5 + normal(1 + pages, page_size, 1).abs()
    planes = [each.view(torch.uint8).masked_fill(is_empty, _NAN_BYTE).flatten(1) for each in (keys, scales)]
    call: dict[str, Any] = {
        "q": normal(tokens, shape.heads, WIDTH).to(DTYPES[shape.q]),
        "weights": normal(tokens, shape.heads),
        "cache": torch.cat(planes, dim=1).view(-1, page_size, SLOT_BYTES),
        "block_table": table,
        "seq_lens": seq_lens,
    }
    if not isinstance(shape.queries, int):
        starts = [0, *itertools.accumulate(shape.queries)]
        call["qo_indptr"] = torch.tensor(starts, dtype=torch.int32, device=device)
        call["max_queries"] = max(*shape.queries, 1)
    return call


def random_scores(kind: str, rows: int, columns: int, device: torch.device, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    scores = torch.randn(rows, columns, dtype=torch.float32, device=device, generator=generator)
    if kind == "crowded":  # one value in 16 bits, and a few thousand in 32
        return 1 + scores.abs() * 2.0**-13
    if kind == "equal":
        return scores[:, :1].repeat(1, columns)
    if kind == "mostly zero":  # of both signs
        return scores * (scores.abs() > 2.5)
    if kind == "special":  # mostly -inf, with NaNs of several kinds, +inf, both zeros and subnormals
        specials = torch.tensor(_SPECIAL_BITS, dtype=torch.int32, device=device).view(torch.float32)
        picked = specials[scores.view(torch.int32) % len(specials)]
        return torch.where(scores.abs() < 0.2, picked, scores.where(scores.abs() > 2, -math.inf))
    return scores
