"""A DeepSeek-V3-shaped decode layer with seeded random weights, as stages that each check themselves."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moeyard.ep.api import ExpertParallel
from moeyard.ep.config import EPConfig
from moeyard.layers.attention import mla_block
from moeyard.layers.norm import rms_norm
from moeyard.layers.samples import ATTENTION_LIMIT, exact_norm
from moeyard.layers.synthetic import (
    PAGE_SIZE,
    Batch,
    LayerSizes,
    mla_block_of,
    random_attention,
    random_norm,
    random_rows,
)
from moeyard.matmul.api import gemm
from moeyard.matmul.weight import pack_weight
from moeyard.moe.api import route
from moeyard.moe.samples import (
    DEEPSEEK_V3_ROUTING,
    LAYER_LIMIT,
    Experts,
    by_expert,
    exact_route,
    random_mxfp4,
)
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error

RANKS, TOP_K = 8, 8
ROUTER_LIMIT = 1e-4  # an fp32 GEMM, and then the scores
TIE = 1e-4  # scores closer than the GEMM's error may be chosen either way
_BYTES_BESIDE_EXPERTS = 6 << 30  # the cache, the projections and the float64 references


@dataclass(frozen=True)
class Sizes:
    hidden: int = 7168
    experts: int = 256
    inner: int = 2048
    heads: int = 128
    query_latent: int = 1536
    requests_per_rank: int = 16
    context: int = 4096  # the longest; lengths are drawn from its upper half

    @classmethod
    def for_device(cls, device: torch.device) -> "Sizes":
        if device.type != "cuda":
            return cls(
                hidden=512,
                experts=64,
                inner=128,
                heads=16,
                query_latent=128,
                requests_per_rank=2,
                context=256,
            )
        sizes, free = cls(), torch.cuda.mem_get_info(device)[0] - _BYTES_BESIDE_EXPERTS
        expert_bytes = 2 * 3 * sizes.hidden * sizes.inner * 17 // 32  # packed, and plain for the reference
        while sizes.experts > 2 * RANKS and sizes.experts * expert_bytes > free:
            sizes = replace(sizes, experts=sizes.experts // 2)
        return sizes


@dataclass(frozen=True)
class Stage:
    name: str
    op: str  # whose backend it takes
    run: Callable[[str], None]  # given the backend
    error: Callable[[], float]  # of its last run, against the reference on the same inputs
    limit: float


class Attention:
    """From the residual to the experts' input, for the requests of all ranks at once."""

    def __init__(self, sizes: Sizes, steps: int, device: torch.device) -> None:
        requests, longest = RANKS * sizes.requests_per_rank, sizes.context + steps
        widths = LayerSizes(
            sizes.hidden, sizes.heads, sizes.query_latent, sizes.experts, 0, sizes.inner, TOP_K
        )
        self.block = mla_block_of(widths, random_attention(widths, "mxfp4", longest, device))
        self.batch = Batch.random(widths, requests, longest, device)
        self.batch.seq_lens.random_(sizes.context // 2, sizes.context)
        self.norms = random_norm(sizes.hidden, device), random_norm(sizes.hidden, device)
        self.residual = random_rows(requests, sizes.hidden, device=device)

    def next_token(self) -> None:
        """Changes every input in place, where a captured graph will find it."""
        _, positions, slots, block_table, lengths = self.batch
        positions.copy_(lengths)
        pages = block_table.gather(1, positions[:, None] // PAGE_SIZE).squeeze(1)
        slots.copy_(pages * PAGE_SIZE + positions % PAGE_SIZE)
        lengths += 1
        self.residual.normal_()

    def norm(self, backend: str) -> None:
        self.normed = rms_norm(self.residual, self.norms[0], backend=backend)

    def norm_error(self) -> float:
        return worst_row_error(self.normed, exact_norm(self.residual, self.norms[0]))

    def attend(self, backend: str) -> None:
        self.block.backend = backend
        self.attended = self.block(self.normed, *self.batch)

    def attend_error(self) -> float:
        reference = self.block.description()._replace(backend="torch")
        expected = mla_block(reference, self.normed, self.batch.kv.clone(), *self.batch[1:])
        return worst_row_error(self.attended, expected)

    def add_and_norm(self, backend: str) -> None:
        self.hidden, _ = rms_norm(self.attended, self.norms[1], residual=self.residual, backend=backend)

    def add_and_norm_error(self) -> float:
        return worst_row_error(self.hidden, exact_norm(self.attended + self.residual, self.norms[1]))


class DecodeLayer:
    """All the ranks on one stream: each half of a leg runs on every rank before the next half begins."""

    def __init__(self, sizes: Sizes, steps: int, device: torch.device, backend: str | None) -> None:
        self.sizes = sizes
        config = EPConfig(
            hidden=sizes.hidden,
            num_experts=sizes.experts,
            top_k=TOP_K,
            max_tokens=sizes.requests_per_rank,
            backend=backend,
        )
        self.ranks = ExpertParallel.local(config, RANKS, device)
        self.attention = Attention(sizes, steps, device)
        self.router_weight = random_mxfp4((sizes.experts, sizes.hidden), device)
        self.packed_router = pack_weight(self.router_weight)
        self.router_bias = 0.02 * torch.randn(sizes.experts, device=device)
        self.experts = [
            Experts.random(sizes.experts // RANKS, sizes.hidden, sizes.inner, device) for _ in self.ranks
        ]
        self.layers = [experts.layer(ep=ep) for experts, ep in zip(self.experts, self.ranks, strict=True)]

    def stages(self) -> list[Stage]:
        attention = self.attention
        return [
            Stage("norm", "layers", attention.norm, attention.norm_error, ROUNDING_LIMIT),
            Stage("MLA block", "layers", attention.attend, attention.attend_error, ATTENTION_LIMIT),
            Stage(
                "residual and norm",
                "layers",
                attention.add_and_norm,
                attention.add_and_norm_error,
                ROUNDING_LIMIT,
            ),
            Stage("router", "moe", self.choose_experts, self.router_error, ROUTER_LIMIT),
            Stage("dispatch", "ep", self.dispatch, self.dispatch_error, 0),
            Stage("MXFP4 experts", "gemm", self.run_experts, self.experts_error, LAYER_LIMIT),
            Stage("combine", "ep", self.combine, self.combine_error, ROUNDING_LIMIT),
        ]

    def choose_experts(self, backend: str) -> None:
        logits = gemm(self.attention.hidden, self.packed_router, out_dtype=torch.float32, backend=backend)
        self.ids, self.weights = route(
            logits, TOP_K, bias=self.router_bias, backend=backend, **DEEPSEEK_V3_ROUTING
        )

    def router_error(self) -> float:
        logits = self.attention.hidden.double() @ self.router_weight.dequantize(torch.float64).T
        chosen = by_expert(self.ids, self.weights, self.sizes.experts)
        bias = self.router_bias + TIE * (chosen > 0)
        return worst_row_error(chosen, exact_route(logits, TOP_K, bias=bias, **DEEPSEEK_V3_ROUTING))

    def dispatch(self, backend: str) -> None:
        shares = (part.chunk(RANKS) for part in (self.attention.hidden, self.ids, self.weights))
        handles = [ep.dispatch_send(*own) for ep, *own in zip(self.ranks, *shares, strict=True)]
        self.received = [ep.dispatch_recv(handle) for ep, handle in zip(self.ranks, handles, strict=True)]

    def dispatch_error(self) -> float:
        errors = []
        for rank, got in enumerate(self.received):
            tokens = self._tokens_for(rank)
            assert isinstance(got.tokens, torch.Tensor)
            errors.append(0 if got.count.item() == len(tokens) else math.inf)
            for came, sent in (
                (got.tokens, self.attention.hidden),
                (got.topk_ids, self.ids),
                (got.topk_weights, self.weights),
            ):
                errors.append(worst_row_error(came[: len(tokens)], sent[tokens]))
        return max(errors)

    def run_experts(self, backend: str) -> None:
        self.partial_sums = []
        for layer, got in zip(self.layers, self.received, strict=True):
            layer.backend = backend
            rows = layer.run_experts(got)
            assert rows is not None  # a gather leaves them here
            self.partial_sums.append(rows)

    def experts_error(self) -> float:
        """Also adds up the ranks' rows for `combine_error`, while they are still there to read."""
        errors = []
        self.expected_sum = torch.zeros_like(self.attention.hidden, dtype=torch.float64)
        for rank, (experts, rows) in enumerate(zip(self.experts, self.partial_sums, strict=True)):
            tokens = self._tokens_for(rank)
            local_ids = self.ids[tokens] - rank * experts.down.shape[0]
            expected = experts.exact(self.attention.hidden[tokens], local_ids, self.weights[tokens])
            errors.append(worst_row_error(rows[: len(tokens)], expected))
            self.expected_sum[tokens] += rows[: len(tokens)]
        return max(errors)

    def combine(self, backend: str) -> None:
        for ep, rows, got in zip(self.ranks, self.partial_sums, self.received, strict=True):
            ep.combine_send(rows, got.handle)
        self.outputs = [
            ep.combine_recv(got.handle) for ep, got in zip(self.ranks, self.received, strict=True)
        ]

    def combine_error(self) -> float:
        for ep in self.ranks:
            ep.check()
        return worst_row_error(torch.cat(self.outputs), self.expected_sum)

    def _tokens_for(self, rank: int) -> torch.Tensor:
        return (self.ids // (self.sizes.experts // RANKS) == rank).any(dim=1).nonzero().squeeze(1)
