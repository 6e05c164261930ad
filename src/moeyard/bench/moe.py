"""Times the MoE layer, from tokens and routing to the summed output, beside its peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from moeyard.bench.gemm_peers import humming_calls, is_installed
from moeyard.bench.results import Measurement
from moeyard.bench.timing import floor_us, time_us
from moeyard.checkpoints.experts import interleaved
from moeyard.ep.config import EPConfig
from moeyard.formats.tensor import QuantizedTensor
from moeyard.moe import stages
from moeyard.quant.api import quantize
from moeyard.testing.accuracy import worst_row_error
from moeyard.testing.moe import (
    FP8_LAYER_LIMIT,
    LAYER_LIMIT,
    Experts,
    over_local_ranks,
    part_of,
    random_routing,
)

GPU_TOKENS, CPU_TOKENS = (1, 32, 256, 4096), (1, 8)
RANKS, TOKENS_PER_RANK = 8, (16, 256)
CHECKED_TOKENS = 4  # a sample, since the float64 oracle widens every expert that it meets
MOST_TRANSFORMERS_TOKENS = 32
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
        experts = Experts.random(model.experts, model.hidden, model.inner, device, model.activation)
        layer, plain = experts.layer(backend=backend), _transformers_experts(model, experts)
        unfused = experts.layer(backend=backend, fuse=False)
        for format in (None,) if quick else (None, "fp8_row"):
            layer.activation_format = format
            for tokens in (GPU_TOKENS if on_gpu else CPU_TOKENS)[: 2 if quick else None]:
                x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
                routings = _cold_routings(model, tokens, device)
                ours = time_us([partial(layer, x, *routing) for routing in routings], device)
                sample = torch.randperm(tokens, device=device)[:CHECKED_TOKENS]
                ids, weights = routings[0]
                expected = experts.exact(x[sample], ids[sample], weights[sample], format)
                unfused.activation_format = format
                peers = {"unfused": time_us([partial(unfused, x, *routing) for routing in routings], device)}
                if on_gpu and is_installed("humming"):
                    peers["Humming, GEMMs alone"] = _humming_us(experts, routings, format)
                if plain is not None and format is None and tokens <= MOST_TRANSFORMERS_TOKENS:
                    peers["transformers bf16"] = _transformers_us(model, plain, x, routings)
                yield Measurement(
                    group=f"{format or 'bf16'} x mxfp4",
                    shape=f"{model.name}, {tokens} tokens",
                    backend=stages.choose(backend, device, model.hidden),
                    time_us=ours,
                    floor_us=_floor_us(model, ids, format),
                    error=worst_row_error(layer(x, ids, weights)[sample], expected),
                    limit=FP8_LAYER_LIMIT if format else LAYER_LIMIT,
                    peers_us=peers,
                )
        if on_gpu and not quick and stages.choose(backend, device, model.hidden) == "native":
            yield from (_measure_scatter(model, experts, tokens) for tokens in TOKENS_PER_RANK)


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

    def step(config: EPConfig, fuse: bool) -> Callable[[], list[torch.Tensor]]:
        return partial(over_local_ranks, experts.local_ranks(config, RANKS, fuse=fuse), batches)

    fused, sample = step(config, fuse=True), slice(None, None, len(x) // CHECKED_TOKENS)
    return Measurement(
        group=f"fused scatter, {RANKS} ranks on one GPU",
        shape=f"{model.name}, {tokens} tokens a rank",
        backend="native",
        time_us=time_us([fused], device),
        floor_us=_floor_us(model, ids, None),
        error=worst_row_error(
            torch.cat(fused())[sample], experts.exact(x[sample], ids[sample], weights[sample])
        ),
        limit=LAYER_LIMIT,
        peers_us={
            "unfused": time_us([step(config, fuse=False)], device),
            "gather": time_us([step(replace(config, combine_mode="gather"), fuse=True)], device),
        },
    )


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


def _humming_us(experts: Experts, routings: list[Routing], format: str | None) -> float:
    """Its two grouped GEMMs on rows that are sorted already, with no bias, activation or sum."""
    calls, device = [], experts.down.device
    for ids, _ in routings:
        counts = ids.flatten().bincount(minlength=experts.down.shape[0])
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        for weight in (experts.gate_up, experts.down):
            rows = torch.randn(ids.numel(), weight.shape[-1], dtype=torch.bfloat16, device=device)
            calls.append(
                humming_calls(rows if format is None else quantize(rows, format), weight, offsets)[0]
            )
    return time_us(calls, device) * 2


def _transformers_experts(model: Model, experts: Experts) -> Any:
    """transformers' module on the same values in bf16, or None if it is not installed."""
    if not is_installed("transformers"):
        return None
    from transformers import GptOssConfig, MixtralConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    def widened(weight: QuantizedTensor) -> torch.Tensor:
        return torch.stack(
            [part_of(weight, index).dequantize(torch.bfloat16) for index in range(model.experts)]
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


def _transformers_us(model: Model, module: Any, x: torch.Tensor, routings: list[Routing]) -> float:
    """Its fastest implementation, in a CUDA graph as ours is. Only Hopper's grouped_mm can be captured."""
    candidates = []
    if not x.is_cuda or torch.cuda.get_device_capability(x.device)[0] in (9, 10):
        candidates.append("grouped_mm")
    if not candidates or 2 * routings[0][0].numel() * model.expert_weights <= MOST_GATHERED_BYTES:
        candidates.append("batched_mm")
    calls: list[Callable[[], object]] = [partial(module, x, ids.long(), w.to(x.dtype)) for ids, w in routings]
    times = []
    for name in candidates:
        module.config._experts_implementation = name
        times.append(time_us(calls, x.device))
    return min(times)
