"""Times the MoE layer, from tokens and routing to the summed output, beside its peers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from moeyard.bench.gemm import sampled_error
from moeyard.bench.gemm_peers import humming_calls, is_installed
from moeyard.bench.results import Measurement
from moeyard.bench.sides import Side, compare, library_side
from moeyard.bench.sizes import check_fits, positive_sizes
from moeyard.bench.timing import Calls, floor_us
from moeyard.checkpoints.experts import interleaved
from moeyard.ep.config import EPConfig
from moeyard.formats.numbers import MX_BLOCK, format_named
from moeyard.formats.tensor import QuantizedTensor, values_of
from moeyard.matmul.samples import in_format, offsets_of
from moeyard.matmul.weight import MAX_EXPERTS
from moeyard.moe import stages
from moeyard.moe.layer import MoE
from moeyard.moe.samples import (
    FP8_LAYER_LIMIT,
    LAYER_LIMIT,
    Experts,
    over_local_ranks,
    part_of,
    random_routing,
)
from moeyard.moe.spec import MAX_TOP_K
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.device import device_info
from moeyard.runtime.plan import Plan

GPU_TOKENS, CPU_TOKENS = (1, 32, 256, 4096), (1, 8)
RANKS, TOKENS_PER_RANK = 8, (16, 256)
CHECKED_TOKENS = 4  # a sample, since the float64 oracle widens every expert that it meets
MOST_TRANSFORMERS_TOKENS = 32
MOST_WIDENED_BYTES = 8 << 30  # of transformers' experts in bf16
MOST_GATHERED_BYTES = 4 << 30  # batched_mm copies an expert for each pair, and has lost long before this

Routing = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Model:
    name: str
    experts: int
    hidden: int
    inner: int
    top_k: int
    activation: str = "swiglu"

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.inner


GPU_MODELS = (
    Model("DeepSeek-V3 shard", 32, 7168, 2048, 8),
    Model("gpt-oss-20b", 32, 2880, 2880, 4, "gpt_oss"),
)
CPU_MODELS = (Model("small", 8, 128, 64, 2), Model("small gpt-oss", 8, 96, 96, 2, "gpt_oss"))


def measure(device: torch.device, backend: str | None, quick: bool) -> Iterator[Measurement]:
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    for model in GPU_MODELS if on_gpu else CPU_MODELS:
        bench = _Bench(model, device, backend)
        for format in (None,) if quick else (None, "fp8_row"):
            for tokens in (GPU_TOKENS if on_gpu else CPU_TOKENS)[: 2 if quick else None]:
                yield bench.measure(tokens, format)
        if on_gpu and not quick and bench.backend == "native":
            yield from (_measure_scatter(model, bench.experts, tokens) for tokens in TOKENS_PER_RANK)


def measure_shapes(
    texts: Sequence[str], device: torch.device, backend: str | None, activation_format: str | None = None
) -> Iterator[Measurement]:
    torch.manual_seed(0)
    if activation_format is not None:
        format_named(activation_format, "--activation-format", "activations")
    for tokens, model in [_users_shape(text, device) for text in texts]:
        yield _Bench(model, device, backend).measure(tokens, activation_format)


def _users_shape(text: str, device: torch.device) -> tuple[int, Model]:
    tokens, hidden, inner, experts, top_k = positive_sizes(text, "TOKENS,HIDDEN,INNER,EXPERTS,TOP_K")
    if hidden % MX_BLOCK or inner % MX_BLOCK or top_k > min(experts, MAX_TOP_K) or experts > MAX_EXPERTS:
        raise ValueError(
            f"the shape is {text!r}; expected HIDDEN and INNER in multiples of {MX_BLOCK}, "
            f"up to {MAX_EXPERTS} experts, and a TOP_K of at most {MAX_TOP_K} of them"
        )
    model = Model(f"top {top_k} of {experts} experts of {hidden} x {inner}", experts, hidden, inner, top_k)
    # The codes, a packed copy for each of two layers, and each pair's rows.
    check_fits(text, 3 * experts * model.expert_weights // 2 + 4 * tokens * top_k * hidden, device)
    return tokens, model


class _Bench:
    """One model's layers, which all its token counts share."""

    def __init__(self, model: Model, device: torch.device, backend: str | None) -> None:
        self.model, self.device = model, device
        self.backend = stages.choose(Plan(device_info(device)), backend, model.hidden)
        self.experts = Experts.random(model.experts, model.hidden, model.inner, device, model.activation)
        self.fused = self.experts.layer(backend=backend)
        self.unfused = self.experts.layer(backend=backend, fuse=False)

    @cached_property
    def transformers(self) -> Any:
        return _transformers_experts(self.model, self.experts)

    def measure(self, tokens: int, format: str | None) -> Measurement:
        model, device = self.model, self.device
        x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
        routings = _cold_routings(model, tokens, device)
        ids, weights = routings[0]
        sample = torch.randperm(tokens, device=device)[:CHECKED_TOKENS]
        expected = self.experts.exact(x[sample], ids[sample], weights[sample], format)

        def error_of(out: torch.Tensor) -> float:
            return worst_row_error(out[sample], expected)

        def own_side(name: str, layer: MoE) -> Side:
            layer.activation_format = format
            calls = [partial(layer, x, *routing) for routing in routings]
            return Side(name, calls, error_of, FP8_LAYER_LIMIT if format else LAYER_LIMIT)

        peers = [own_side("unfused", self.unfused)]
        if device.type == "cuda" and is_installed("humming"):
            peers += _humming_side(self.experts, routings, format)
        is_small = (
            tokens <= MOST_TRANSFORMERS_TOKENS
            and 2 * model.experts * model.expert_weights <= MOST_WIDENED_BYTES
        )
        if format is None and is_small and self.transformers is not None:
            for implementation in _transformers_implementations(model, ids):
                set_up = partial(_transformers_calls, self.transformers, implementation, x, routings)
                peers += library_side("transformers bf16", set_up, error_of)
        group, shape = f"{format or 'bf16'} x mxfp4", f"{model.name}, {tokens} tokens"
        ours = own_side(self.backend, self.fused)
        return compare(group, shape, ours, peers, _floor_us(model, ids, format), device)


def _measure_scatter(model: Model, experts: Experts, tokens: int) -> Measurement:
    """Dispatch, experts and combine, where the down GEMM writes its rows home and where it does not."""
    device = experts.down.device
    x = torch.randn(RANKS * tokens, model.hidden, dtype=torch.bfloat16, device=device)
    ids, weights = random_routing(len(x), model.experts, model.top_k, device)
    batches = list(zip(x.chunk(RANKS), ids.chunk(RANKS), weights.chunk(RANKS), strict=True))
    config = EPConfig(
        hidden=model.hidden,
        num_experts=model.experts,
        top_k=model.top_k,
        max_tokens=tokens,
        layout="sorted",
        combine_mode="scatter",
    )

    sample = slice(None, None, len(x) // CHECKED_TOKENS)
    expected = experts.exact(x[sample], ids[sample], weights[sample])

    def side(name: str, config: EPConfig, fuse: bool) -> Side:
        step = partial(over_local_ranks, experts.local_ranks(config, RANKS, fuse=fuse), batches)
        return Side(
            name, [step], lambda outs: worst_row_error(torch.cat(outs)[sample], expected), LAYER_LIMIT
        )

    group, shape = f"fused scatter, {RANKS} ranks on one GPU", f"{model.name}, {tokens} tokens a rank"
    peers = [side("unfused", config, False), side("gather", replace(config, combine_mode="gather"), True)]
    return compare(group, shape, side("native", config, True), peers, _floor_us(model, ids, None), device)


def _cold_routings(model: Model, tokens: int, device: torch.device) -> list[Routing]:
    """Few tokens touch few experts, so the calls take turns over all of them, and find none in L2."""
    ids, weights = random_routing(tokens, model.experts, model.top_k, device)
    if tokens * model.top_k >= model.experts:
        return [(ids, weights)]
    order = torch.randperm(model.experts, dtype=torch.int32, device=device)
    return [(turn.view_as(ids), weights) for turn in order.split(ids.numel()) if len(turn) == ids.numel()]


def _floor_us(model: Model, ids: torch.Tensor, format: str | None) -> float:
    weight_bytes = len(ids.unique()) * model.expert_weights * 17 // 32
    flops = 2 * ids.numel() * model.expert_weights
    return floor_us(weight_bytes + 4 * len(ids) * model.hidden, flops, 8 if format else 16)


def _humming_side(experts: Experts, routings: list[Routing], format: str | None) -> list[Side]:
    """Its two grouped GEMMs on rows that are sorted already, with no bias, activation or sum."""
    assert isinstance(experts.gate_up, QuantizedTensor) and isinstance(experts.down, QuantizedTensor)
    device, weights = experts.down.device, (experts.gate_up, experts.down)
    counts = [ids.flatten().bincount(minlength=experts.down.shape[0]).tolist() for ids, _ in routings]
    rows = [
        in_format(torch.randn(sum(counts[0]), w.shape[-1], device=device), format or "bf16") for w in weights
    ]

    def set_up() -> Calls:
        first = offsets_of(counts[0], device)
        products = [humming_calls(a, w, first)[0] for a, w in zip(rows, weights, strict=True)]
        return [
            partial(both_products, products, offsets_of(each, device).long(), new_outs()) for each in counts
        ]

    def new_outs() -> list[torch.Tensor]:
        return [torch.empty(sum(counts[0]), w.shape[1], dtype=torch.bfloat16, device=device) for w in weights]

    def both_products(
        products: list[Any], offsets: torch.Tensor, outs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        return [each(expert_layout=offsets, outputs=out) for each, out in zip(products, outs, strict=True)]

    def error_of(outs: list[torch.Tensor]) -> float:
        return max(map(partial(sampled_error, counts[0]), rows, weights, outs))

    return library_side("Humming, GEMMs alone", set_up, error_of)


def _transformers_experts(model: Model, experts: Experts) -> Any:
    """transformers' module on the same values in bf16, or None if it is not installed."""
    if not is_installed("transformers"):
        return None
    from transformers import GptOssConfig, MixtralConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    def widened(weight: QuantizedTensor | torch.Tensor) -> torch.Tensor:
        return torch.stack(
            [values_of(part_of(weight, index), torch.bfloat16) for index in range(model.experts)]
        )

    sizes = {
        "hidden_size": model.hidden,
        "intermediate_size": model.inner,
        "num_local_experts": model.experts,
    }
    state = {"gate_up_proj": widened(experts.gate_up), "down_proj": widened(experts.down)}
    with torch.device("meta"):
        is_gpt_oss = model.activation == "gpt_oss"
        module = (
            GptOssExperts(GptOssConfig(**sizes)) if is_gpt_oss else MixtralExperts(MixtralConfig(**sizes))
        )
    if experts.gate_up_bias is not None and experts.down_bias is not None:
        state = {
            "gate_up_proj": interleaved(state["gate_up_proj"]).mT.contiguous(),
            "down_proj": state["down_proj"].mT.contiguous(),
            "gate_up_proj_bias": interleaved(experts.gate_up_bias),
            "down_proj_bias": experts.down_bias,
        }
    module.load_state_dict(state, assign=True)
    return module.requires_grad_(False)


def _transformers_implementations(model: Model, ids: torch.Tensor) -> list[str]:
    """Those that run in a CUDA graph, as ours does. Only Hopper's grouped_mm can be captured."""
    names = []
    if not ids.is_cuda or torch.cuda.get_device_capability(ids.device)[0] in (9, 10):
        names.append("grouped_mm")
    if not names or 2 * ids.numel() * model.expert_weights <= MOST_GATHERED_BYTES:
        names.append("batched_mm")
    return names


def _transformers_calls(module: Any, implementation: str, x: torch.Tensor, routings: list[Routing]) -> Calls:
    def call(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        module.config._experts_implementation = implementation
        return module(x, ids, weights)

    return [partial(call, ids.long(), weights.to(x.dtype)) for ids, weights in routings]
