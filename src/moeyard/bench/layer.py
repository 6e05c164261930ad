"""Times one decoder layer in a CUDA graph, with no engine, beside its floor."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from moeyard.attention.registry import HALF
from moeyard.bench.launches import Launch, profile
from moeyard.bench.results import Measurement
from moeyard.bench.sizes import check_fits
from moeyard.bench.timing import capture, cold_copies, floor_us, time_in_turns
from moeyard.bench.vllm.presets import MODELS, Case
from moeyard.formats.numbers import formats_for
from moeyard.formats.tensor import values_of
from moeyard.layers.attention import mla_block
from moeyard.layers.decoder import DecoderLayer
from moeyard.layers.moe import Routed, moe_block
from moeyard.layers.norm import rms_norm
from moeyard.layers.samples import ATTENTION_LIMIT, FP8_ATTENTION_LIMIT
from moeyard.layers.synthetic import SMALL, Batch, LayerSizes, LayerWeights, random_rows
from moeyard.matmul.api import Activations
from moeyard.moe.api import route
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import check_choice
from moeyard.runtime.plan import Plan
from moeyard.runtime.trees import tensors_in

_LEAST_CALLS = 12  # in the graph, so that the gap between replays counts for as little as in a model


def _sizes_of(config: dict[str, Any]) -> LayerSizes:
    return LayerSizes(
        hidden=config["hidden_size"],
        heads=config["num_attention_heads"],
        query_latent=config["q_lora_rank"],
        experts=config["n_routed_experts"],
        shared=config["n_shared_experts"],
        inner=config["moe_intermediate_size"],
        top_k=config["num_experts_per_tok"],
        groups=config["n_group"],
        top_groups=config["topk_group"],
        routed_scale=config["routed_scaling_factor"],
    )


SIZES = {
    "moonlight": _sizes_of(MODELS["moonlight"]),
    "deepseek-v3": _sizes_of(MODELS["deepseek-v3-4-layers"]),
    "small": SMALL,
}


@dataclass(frozen=True)
class Setup:
    model: str
    weight_format: str  # of the routed experts
    dense_format: str
    activation_format: str | None
    kv_cache: str
    stacks: bool  # whether the shared experts go in the routed ones' launches

    def __post_init__(self) -> None:
        check_choice("--model", self.model, SIZES)
        check_choice("--weight-format", self.weight_format, formats_for("weights"))
        check_choice("--dense-format", self.dense_format, formats_for("weights"))
        check_choice("--kv-cache", self.kv_cache, (*HALF, "fp8", "fp8_656"))

    def __str__(self) -> str:
        shared = "stacked" if self.stacks else "separate"
        formats = f"{self.weight_format} experts, {self.dense_format} projections, {shared} shared experts"
        activations = self.activation_format or "bf16"
        return f"{self.model} layer: {formats}, {activations} activations, {self.kv_cache} cache"


@dataclass(frozen=True)
class LayerMeasurement(Measurement):
    launches: list[Launch] = field(default_factory=list)


def measure(
    setup: Setup, cases: Sequence[Case], device: torch.device, backend: str | None, by_launch: bool
) -> Iterator[LayerMeasurement]:
    if by_launch and device.type != "cuda":
        raise ValueError(f"--launches times a CUDA graph, and the device is {device}")
    sizes = SIZES[setup.model]
    check_fits(setup.model, 3 * sizes.experts * sizes.hidden * sizes.inner, device)
    for batch, context in cases:
        check_fits(f"{batch},{context}", 4 * batch * context * (sizes.latent + sizes.rope), device)
    torch.manual_seed(0)
    formats: dict[str, Any] = {
        "dense": setup.dense_format,
        "experts": setup.weight_format,
        "stacks": setup.stacks,
    }
    weights = LayerWeights.random(sizes, device, longest=max(case.context for case in cases), **formats)
    copies = cold_copies(_weight_bytes(weights, sizes.top_k)) if device.type == "cuda" else 1
    layers = [
        weights.layer(activation_format=setup.activation_format, backend=backend) for _ in range(copies)
    ]
    for case in cases:
        yield _measure_case(setup, weights, layers, case, device, by_launch)


def _measure_case(
    setup: Setup,
    weights: LayerWeights,
    layers: list[DecoderLayer],
    case: Case,
    device: torch.device,
    by_launch: bool,
) -> LayerMeasurement:
    layer, batch = layers[0], Batch.random(weights.sizes, *case, device, setup.kv_cache)
    residual = random_rows(case.batch, weights.sizes.hidden, device=device)
    x = rms_norm(residual, weights.next_norm, out_format=setup.activation_format)
    hint = {"expected_context": case.context}
    calls = [functools.partial(each, x, residual, batch.kv.clone(), *batch[1:], **hint) for each in layers]
    calls *= ceil_div(_LEAST_CALLS, len(calls)) if device.type == "cuda" else 1
    (timed,) = time_in_turns([calls], device)

    attended = layer.attention(x, *batch, **hint)
    ending: dict[str, Any] = {"next_norm": layer.next_norm, "out_format": layer.out_format}
    plans = [
        layer.attention.plan_call(x, *batch, **hint)[0],
        layer.feed_forward.plan_call(attended, residual, **ending)[0],
    ]
    launches = []
    if by_launch:
        with torch.cuda.device(device):
            launches = profile(capture(calls, device), plans)
    return LayerMeasurement(
        group=str(setup),
        shape=f"batch {case.batch}, context {case.context}",
        backend=_backends_in(plans),
        time_us=timed.us,
        floor_us=_floor_us(setup, weights, case, batch.kv, _experts_in_use(weights, attended, residual)),
        error=_error(layer, x, residual, batch, attended, timed.result),
        limit=FP8_ATTENTION_LIMIT if setup.activation_format else ATTENTION_LIMIT,
        launches=launches,
    )


def _error(
    layer: DecoderLayer,
    x: Activations,
    residual: torch.Tensor,
    batch: Batch,
    attended: torch.Tensor,
    timed: Any,
) -> float:
    """Against the torch backend. Its router gets our attention, since the least change may move a choice."""
    attention, routed = layer.attention.description(), layer.feed_forward.description()
    expected = (
        mla_block(attention._replace(backend="torch"), x, *batch),
        *moe_block(
            cast(Routed, routed)._replace(backend="torch"), attended, residual, next_norm=layer.next_norm
        ),
    )
    actual = (values_of(rows, torch.float64) for rows in (attended, *timed))
    return max(map(worst_row_error, actual, expected))


def _backends_in(plans: Sequence[Plan]) -> str:
    return " + ".join(sorted({backend for plan in plans for _, backend in plan.backends}))


def _experts_in_use(weights: LayerWeights, attended: torch.Tensor, residual: torch.Tensor) -> int:
    rows, _ = rms_norm(attended, weights.norm, residual=residual)
    ids, _ = route(rows.float() @ weights.router.float().T, bias=weights.bias, **weights.sizes.routing)
    return len(ids.unique())


def _always_read(weights: LayerWeights) -> list[Any]:
    return [weights.router, *(weight for name, weight in weights.attention.items() if name != "rope_table")]


def _weight_bytes(weights: LayerWeights, routed: int) -> int:
    """What a call reads if it uses that many of the routed experts."""
    dense, experts = (
        sum(tensor.nbytes for tensor in tensors_in(part))
        for part in ((_always_read(weights), weights.shared), weights.experts)
    )
    return dense + experts // weights.experts[0].shape[0] * (routed + weights.stacked_shared)


def _floor_us(setup: Setup, weights: LayerWeights, case: Case, kv: torch.Tensor, routed: int) -> float:
    sizes, keys = weights.sizes, case.batch * case.context
    elements = sum(weight.shape.numel() for weight in _always_read(weights))
    elements += 3 * sizes.hidden * sizes.inner * (sizes.top_k + sizes.shared)
    flops = 2 * case.batch * elements + 2 * keys * sizes.heads * (2 * sizes.latent + sizes.rope)
    moved = _weight_bytes(weights, routed) + keys * kv[0, 0].nbytes
    return floor_us(moved, flops, 8 if setup.activation_format else 16)
