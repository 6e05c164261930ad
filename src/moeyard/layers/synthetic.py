"""Decoder layers with random weights, and batches for them. Samples, the benchmark and tests share these."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moeyard.attention.cache.api import mla_append
from moeyard.attention.cache.layouts import DTYPES, SCALED_ROW_BYTES
from moeyard.formats.numbers import HALF_FORMATS
from moeyard.formats.tensor import QuantizedTensor
from moeyard.layers.attention import MLABlock
from moeyard.layers.decoder import DecoderLayer
from moeyard.layers.moe import MoEBlock
from moeyard.layers.rope import rope_table
from moeyard.matmul.weight import Weight, pack_weight
from moeyard.moe.layer import MoE
from moeyard.quant.api import quantize
from moeyard.runtime.arithmetic import ceil_div

PAGE_SIZE = 64
_ELEMENTS_AT_ONCE = 1 << 28


@dataclass(frozen=True)
class LayerSizes:
    hidden: int
    heads: int
    query_latent: int | None
    experts: int
    shared: int  # experts
    inner: int
    top_k: int
    groups: int = 1
    top_groups: int = 1
    routed_scale: float = 2.5
    latent: int = 512
    rope: int = 64
    nope: int = 128
    value: int = 128

    @property
    def routing(self) -> dict[str, Any]:
        """Options of `route`."""
        groups = {"groups": self.groups, "top_groups": self.top_groups}
        return {"top_k": self.top_k, "scoring": "sigmoid", "scale": self.routed_scale, **groups}

    @property
    def softmax_scale(self) -> float:
        return 1 / math.sqrt(self.nope + self.rope)


SMALL = LayerSizes(hidden=256, heads=2, query_latent=128, experts=8, shared=1, inner=128, top_k=2)


class Batch(NamedTuple):
    """One new token for each request, as `MLABlock` takes it after `x`."""

    kv: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor

    @classmethod
    def random(
        cls, sizes: LayerSizes, batch: int, context: int, device: torch.device, kind: str = "bf16"
    ) -> "Batch":
        """`context` includes the new token. Pages are shuffled."""
        pages = batch * ceil_div(context, PAGE_SIZE)
        kv = empty_cache(kind, pages, PAGE_SIZE, sizes.latent + sizes.rope, device)
        old = random_rows(pages * PAGE_SIZE, sizes.latent + sizes.rope, device=device)
        mla_append(kv, old[:, : sizes.latent], old[:, sizes.latent :], torch.arange(len(old), device=device))
        table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)
        lengths = torch.full((batch,), context, dtype=torch.int32, device=device)
        slots = table[:, -1].long() * PAGE_SIZE + (context - 1) % PAGE_SIZE
        return cls(kv, lengths.long() - 1, slots, table, lengths)


@dataclass(frozen=True)
class LayerWeights:
    """A layer's weights before they are packed. Products keep the size of their inputs."""

    sizes: LayerSizes
    attention: dict[str, Any]
    norm: torch.Tensor
    router: torch.Tensor
    bias: torch.Tensor
    experts: tuple[Weight, Weight]  # gate_up and down; the shared ones come last, if they are stacked
    shared: tuple[Weight, Weight] | None
    next_norm: torch.Tensor

    @classmethod
    def random(
        cls,
        sizes: LayerSizes,
        device: torch.device,
        *,
        dense: str = "bf16",
        experts: str = "bf16",
        stacks: bool = False,
        longest: int = 256,
    ) -> "LayerWeights":
        """`dense` is the format of the projections, and of the shared experts unless it `stacks` them."""
        hidden = sizes.hidden

        def pair(format: str, inner: int, *count: int) -> tuple[Weight, Weight]:
            gate_up = random_weight(format, *count, 2 * inner, hidden, device=device)
            return gate_up, random_weight(format, *count, hidden, inner, device=device)

        return cls(
            sizes,
            random_attention(sizes, dense, longest, device),
            random_norm(hidden, device),
            random_rows(sizes.experts, hidden, device=device) / math.sqrt(hidden),
            0.01 * torch.randn(sizes.experts, dtype=torch.float32, device=device),
            pair(experts, sizes.inner, sizes.experts + stacks * sizes.shared),
            None if stacks or not sizes.shared else pair(dense, sizes.shared * sizes.inner),
            random_norm(hidden, device),
        )

    @property
    def stacked_shared(self) -> int:
        return self.experts[0].shape[0] - self.sizes.experts

    def mla_block(self, **options: Any) -> MLABlock:
        return mla_block_of(self.sizes, self.attention, **options)

    def moe_block(self, **options: Any) -> MoEBlock:
        shared = self.shared and (pack_weight(self.shared[0]), pack_weight(self.shared[1]))
        experts = MoE(*map(pack_weight, self.experts), shared=shared, **options)
        routing: dict[str, Any] = self.sizes.routing | {
            "bias": self.bias,
            "stacked_shared": self.stacked_shared,
        }
        return MoEBlock(self.norm, self.router, experts, **routing)

    def layer(self, **options: Any) -> DecoderLayer:
        """One from the middle of a model. The options are those that the blocks share."""
        blocks = self.mla_block(**options), self.moe_block(**options)
        return DecoderLayer(*blocks, self.next_norm, out_format=options.get("activation_format"))


def random_attention(sizes: LayerSizes, format: str, longest: int, device: torch.device) -> dict[str, Any]:
    """The weights of an MLABlock, by their names there."""
    hidden, heads, rank = sizes.hidden, sizes.heads, sizes.query_latent
    queries = heads * (sizes.nope + sizes.rope)
    attention = {
        "down": random_weight(format, (rank or queries) + sizes.latent + sizes.rope, hidden, device=device),
        "kv_up": random_weight(
            format if format == "fp8_block" else "bf16",
            heads * (sizes.nope + sizes.value),
            sizes.latent,
            device=device,
        ),
        "output": random_weight(format, hidden, heads * sizes.value, device=device),
        "latent_norm": random_norm(sizes.latent, device),
        "rope_table": rope_table(longest, sizes.rope, device=device),
    }
    if rank:
        attention["query_norm"] = random_norm(rank, device)
        attention["query_up"] = random_weight(format, queries, rank, device=device)
    return attention


def mla_block_of(sizes: LayerSizes, weights: dict[str, Any], **options: Any) -> MLABlock:
    held: dict[str, Any] = {"heads": sizes.heads, "softmax_scale": sizes.softmax_scale} | weights
    held |= {name: pack_weight(weights[name]) for name in ("down", "query_up", "output") if name in weights}
    return MLABlock(**held | options)


def random_rows(*shape: int, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def random_norm(width: int, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return 1 + random_rows(width, device=device, dtype=dtype) / 4


def random_weight(format: str, *shape: int, device: torch.device) -> Weight:
    """[N, K] or [E, N, K], made a few experts at a time."""
    halves = {name: dtype for dtype, name in HALF_FORMATS.items()}

    def drawn(*part: int) -> torch.Tensor:
        values = torch.empty(part, dtype=halves.get(format, torch.bfloat16), device=device)
        return values.normal_(std=1 / math.sqrt(shape[-1]))

    if format in halves:
        return drawn(*shape)
    step = max(_ELEMENTS_AT_ONCE // math.prod(shape[1:]), 1) if len(shape) == 3 else shape[0]
    parts = [
        quantize(drawn(min(step, shape[0] - first), *shape[1:]), format) for first in range(0, shape[0], step)
    ]
    if len(parts) == 1:
        return parts[0]
    data = torch.cat([part.data.view(torch.uint8) for part in parts])
    scales = torch.cat([part.scales.view(torch.uint8) for part in parts]).view(parts[0].scales.dtype)
    factors = [part.global_scale for part in parts if part.global_scale is not None]
    return QuantizedTensor(data, scales, format, global_scale=torch.cat(factors) if factors else None)


def empty_cache(kind: str, pages: int, page_size: int, width: int, device: torch.device) -> torch.Tensor:
    if kind == "fp8_656":
        return torch.zeros(pages, page_size, SCALED_ROW_BYTES, dtype=torch.uint8, device=device)
    return torch.zeros(pages, page_size, width, dtype=DTYPES[kind], device=device)
