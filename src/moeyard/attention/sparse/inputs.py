"""Random sparse calls with NaN in every slot that is not listed, and their float64 results.

The oracle works from the rows as they were drawn, so it shares no layout or index logic with any backend.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from moeyard.attention.cache.layouts import DTYPES, FP8
from moeyard.attention.sparse.api import sparse_mla
from moeyard.runtime.arithmetic import ceil_div, round_up

_FP8_SCALE = 0.25


@dataclass(frozen=True)
class Shape:
    tokens: int
    heads: int
    k: tuple[int, ...]  # of each list
    cache: str = "bf16"
    q: str = "bf16"
    widths: tuple[int, int] = (512, 64)  # 584-byte pages have their own
    page_sizes: tuple[int, int] = (64, 2)
    holes: bool = True  # masked entries everywhere, and with three tokens or more a list of nothing else
    lengths: bool = False
    sinks: bool = False
    tables: bool = False

    @property
    def row_widths(self) -> tuple[int, int]:
        return (512, 0) if self.cache == "fp8_584" else self.widths

    def __str__(self) -> str:
        options = [name for name in ("lengths", "sinks", "tables") if getattr(self, name)]
        sizes = f"{self.tokens} tokens, {self.heads} heads, k {'+'.join(map(str, self.k))}"
        return ", ".join([sizes, f"{self.q} on {self.cache} {'+'.join(map(str, self.row_widths))}", *options])


def random_rows(
    count: int, kind: str, width: int, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's bytes, with a planar row's scales at its end, and its values."""
    device = generator.device
    values = torch.randn(count, width, device=device, dtype=torch.float32, generator=generator)
    if kind in DTYPES:
        stored = values.to(DTYPES[kind])
        return stored.view(torch.uint8), stored.float()
    latent, rope = values[:, :-64].to(FP8), values[:, -64:].bfloat16()
    if kind == "fp8_656":
        scales = 0.25 + torch.rand(count, 4, device=device, dtype=torch.float32, generator=generator)
        parts = latent, scales, rope
    else:
        codes = torch.randint(124, 129, (count, 8), device=device, dtype=torch.uint8, generator=generator)
        codes[:, 7] = 255  # the spare byte, which means nothing
        scales, parts = (codes[:, :7].float() - 127).exp2(), (latent, rope, codes)
    scaled = (latent.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)
    return torch.cat([part.view(torch.uint8) for part in parts], dim=1), torch.cat(
        (scaled, rope.float()), dim=1
    )


def as_pages(rows: torch.Tensor, kind: str, page_size: int) -> torch.Tensor:
    """A cache from its slots' bytes. Planar pages get V4's stride."""
    pages = rows.unflatten(0, (-1, page_size))
    if kind != "fp8_584":
        return pages.view(DTYPES.get(kind, torch.uint8))
    padded = pages.new_full((len(pages), round_up(584 * page_size, 576)), 255)
    padded[:, : 584 * page_size] = torch.cat(
        (pages[..., :576].flatten(1), pages[..., 576:].flatten(1)), dim=1
    )
    return padded[:, : 584 * page_size].unflatten(1, (page_size, 584))


def attend(
    q: torch.Tensor, keys: torch.Tensor, scale: float, sinks: torch.Tensor | None, latent: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """One token's out, lse and largest logits, in float64. A sink is one more key, with no value."""
    logits = q.double() @ keys.double().T * scale
    nothing = logits.new_full((len(q), 1), -math.inf)
    weights = torch.cat((logits, nothing if sinks is None else sinks.double()[:, None]), dim=1).softmax(dim=1)
    largest = torch.cat((logits, nothing), dim=1).amax(dim=1)
    return weights[:, :-1] @ keys.double()[:, :latent], logits.logsumexp(dim=1), largest


class Inputs:
    def __init__(self, shape: Shape, device: torch.device, seed: int = 0) -> None:
        self.shape, self._generator = shape, torch.Generator(device).manual_seed(seed)
        width = sum(shape.row_widths)
        stored, self._queries = random_rows(shape.tokens * shape.heads, shape.q, width, self._generator)
        self.arguments: dict[str, Any] = {
            "q": stored.view(DTYPES[shape.q]).unflatten(0, (shape.tokens, shape.heads)),
            "softmax_scale": 2 / math.sqrt(width),
            "latent_dim": shape.row_widths[0],
        }
        for name, kind in (("q_scale", shape.q), ("kv_scale", shape.cache)):
            if kind == "fp8":
                self.arguments[name] = torch.tensor(_FP8_SCALE, dtype=torch.float32, device=device)
        if shape.sinks:
            self.arguments["sinks"] = 3 + self._below(400, shape.heads).float() / 100
        if shape.tables:
            self.arguments["request_ids"] = self._below(2, shape.tokens)
        self._lists = [*map(self._add_list, ("", "extra_"), shape.k, shape.page_sizes)]

    def run(self, **changes: Any) -> tuple[torch.Tensor, ...]:
        return sparse_mla(**self.arguments | changes)

    def expected(self) -> tuple[torch.Tensor, ...]:
        """out, lse and the largest logits."""
        shape, given, results = self.shape, self.arguments, []
        queries = self._queries.unflatten(0, (shape.tokens, shape.heads)) * given.get("q_scale", 1)
        for token, q in enumerate(queries):
            keys = torch.cat([values[slots[token, seen[token]]] for values, slots, seen in self._lists])
            keys = keys * given.get("kv_scale", 1)
            results.append(attend(q, keys, given["softmax_scale"], given.get("sinks"), shape.row_widths[0]))
        return tuple(map(torch.stack, zip(*results, strict=True)))

    def _below(self, end: int, *size: int) -> torch.Tensor:
        return torch.randint(end, size, device=self._generator.device, generator=self._generator)

    def _add_list(self, prefix: str, k: int, page_size: int) -> tuple[torch.Tensor, ...]:
        """The values of all slots, each entry's slot, and whether it counts."""
        shape, device, pages = self.shape, self._generator.device, ceil_div(2 * k + 2, page_size)
        indices = slots = self._below(pages * page_size, shape.tokens, k)
        if shape.tables:
            table = torch.stack([self._below(1 << 30, pages).argsort() for _ in range(2)])
            own_pages = table[self.arguments["request_ids"]].gather(1, indices // page_size)
            slots = own_pages * page_size + indices % page_size
            self.arguments[f"{prefix}block_table"] = table.int()
        seen = torch.ones_like(slots, dtype=torch.bool)
        if shape.holes:
            seen = (slots > 0) & (self._below(8, shape.tokens, k) > 0)
            if k > 2:
                seen[0, [0, k // 2, -1]] = False
            seen[2:3] = False
        indices = torch.where(seen, indices, torch.where(slots % 2 == 0, -1, pages * page_size))
        if shape.lengths:
            lengths = self.arguments[f"{prefix}lengths"] = self._below(k + 20, shape.tokens).int() - 4
            seen &= torch.arange(k, device=device) < lengths[:, None]

        stored, values = random_rows(pages * page_size, shape.cache, sum(shape.row_widths), self._generator)
        rows = torch.full_like(stored, 255)  # NaN in every format
        rows[slots[seen]] = stored[slots[seen]]
        self.arguments[f"{prefix}kv"] = as_pages(rows, shape.cache, page_size)
        self.arguments[f"{prefix}indices"] = indices.int()
        return values, slots, seen
