"""Sample calls of routing, the activation and the MoE layer, with their operands and float64 oracles."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from moeyard.ep.api import ExpertParallel
from moeyard.ep.config import EPConfig
from moeyard.formats.encode import encode
from moeyard.formats.numbers import ALL_FORMATS, E8M0_BIAS, FORMATS, MX_BLOCK, formats_for
from moeyard.formats.tensor import QuantizedTensor, record_of, values_of
from moeyard.matmul.api import Activations
from moeyard.matmul.weight import Weight, pack_weight
from moeyard.moe.layer import MoE
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error
from moeyard.runtime.ops import Error, Sample

ROUTE_LIMIT = 1e-5
LAYER_LIMIT = 1e-2  # four roundings to 16 bits: after each GEMM, the activation and the sum
FP8_LAYER_LIMIT = 2**-4  # half a step of E4M3, to which the activation is rounded and the oracle's is not
_NEIGHBOUR_LIMIT = 7e-2  # of two quantized rows: a value on a boundary may round to its neighbour

_QUANTIZED_ACTIVATIONS = [name for name in formats_for("activations") if name in FORMATS]
DEEPSEEK_V3_ROUTING: dict[str, Any] = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
DEEPSEEK_V4_ROUTING: dict[str, Any] = {"scoring": "sqrtsoftplus", "scale": 1.5}


def random_mxfp4(shape: tuple[int, ...], device: torch.device) -> QuantizedTensor:
    """Random codes and scales, drawn directly. A row's norm is near 1, so products keep their size."""
    *leading, columns = shape
    data = torch.randint(256, (*leading, columns // 2), dtype=torch.uint8, device=device)
    middle = E8M0_BIAS - round(math.log2(3.9 * math.sqrt(columns)))
    scales = torch.randint(
        middle - 1, middle + 2, (*leading, columns // MX_BLOCK), dtype=torch.uint8, device=device
    )
    return QuantizedTensor(data, scales, "mxfp4")


def random_routing(
    tokens: int, experts: int, top_k: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    best = torch.randn(tokens, experts, device=device).topk(top_k)
    return best.indices.int(), best.values.softmax(dim=-1)


def exact_route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
    ids: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each token's weight for every expert, [tokens, experts], in float64 and plain Python."""
    wide = logits.double()
    scores = {
        "softmax": wide.softmax(dim=-1),
        "sigmoid": wide.sigmoid(),
        "sqrtsoftplus": wide.logaddexp(torch.zeros_like(wide)).sqrt(),
    }[scoring]
    size, counted = logits.shape[1] // groups, 1 if scoring == "softmax" else 2
    chosen = torch.zeros(logits.shape, dtype=torch.int64)
    for token, keys in enumerate((scores if bias is None else scores + bias).tolist()):
        if ids is not None:
            chosen[token] = torch.tensor([*map(ids[token].tolist().count, range(len(keys)))])
            continue
        merit = [sum(sorted(keys[group * size :][:size])[-counted:]) for group in range(groups)]
        allowed = sorted(range(groups), key=merit.__getitem__, reverse=True)[:top_groups]
        competing = [expert for expert in range(len(keys)) if expert // size in allowed]
        chosen[token, sorted(competing, key=keys.__getitem__, reverse=True)[:top_k]] = 1
    weights = scores * chosen.to(scores.device)
    return scale * (weights / weights.sum(dim=-1, keepdim=True) if normalize else weights)


def by_expert(ids: torch.Tensor, weights: torch.Tensor, experts: int) -> torch.Tensor:
    """What `route` returns, in the form of `exact_route`."""
    return weights.new_zeros(len(ids), experts).scatter_add_(1, ids.long().clamp(min=0), weights)


def exact_swiglu(h: torch.Tensor, activation: str = "swiglu") -> torch.Tensor:
    gate, up = h.double().chunk(2, dim=-1)
    if activation == "swiglu":
        return torch.nn.functional.silu(gate) * up
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


@dataclass(frozen=True)
class Experts:
    """Unpacked experts, which can build a layer and say what it should give."""

    gate_up: Weight
    down: Weight
    activation: str = "swiglu"
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    @classmethod
    def random(
        cls, experts: int, hidden: int, inner: int, device: torch.device, activation: str = "swiglu"
    ) -> "Experts":
        """With "gpt_oss" they have biases, large enough to reach its limits."""
        shapes = ((experts, 2 * inner, hidden), (experts, hidden, inner))
        gate_up, down = (random_mxfp4(shape, device) for shape in shapes)
        if activation != "gpt_oss":
            return cls(gate_up, down, activation)
        biases = (3 * torch.randn(shape[:2], dtype=torch.bfloat16, device=device) for shape in shapes)
        return cls(gate_up, down, activation, *biases)

    def stored_as(self, format: str, down_format: str | None = None) -> "Experts":
        """Formats are records' keys. Gate and up get a global scale each, as in checkpoints."""
        gate_up = _stored_as(self.gate_up, format, parts=2)
        return replace(self, gate_up=gate_up, down=_stored_as(self.down, down_format or format, parts=1))

    def layer(self, chosen: slice = slice(None), **options: Any) -> MoE:
        gate_up_bias, down_bias = (
            None if bias is None else bias[chosen] for bias in (self.gate_up_bias, self.down_bias)
        )
        return MoE(
            pack_weight(part_of(self.gate_up, chosen)),
            pack_weight(part_of(self.down, chosen)),
            activation=self.activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            **options,
        )

    def local_ranks(self, config: EPConfig, world: int, **options: Any) -> list[MoE]:
        """A layer for each rank, all in this process."""
        share = config.num_experts // world
        ranks = ExpertParallel.local(config, world, self.down.device)
        return [self.layer(slice(ep.rank * share, (ep.rank + 1) * share), ep=ep, **options) for ep in ranks]

    def exact(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        format: str | None = None,
        inner_format: str | None = None,
    ) -> torch.Tensor:
        """The layer in float64. Ids of no expert here add nothing.

        `x` is quantized to `format`, and the activation to `inner_format`.
        """
        x = _rounded(x, format)

        def product(a: torch.Tensor, w: Weight, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
            y = a.double() @ values_of(part_of(w, expert), torch.float64).T
            return y if bias is None else y + bias[expert]

        total = torch.zeros_like(x, dtype=torch.float64)
        for expert in ids[(ids >= 0) & (ids < self.down.shape[0])].unique().tolist():
            tokens, slots = torch.where(ids == expert)
            h = exact_swiglu(product(x[tokens], self.gate_up, self.gate_up_bias, expert), self.activation)
            y = product(_rounded(h, inner_format), self.down, self.down_bias, expert)
            total.index_add_(0, tokens, y * weights[tokens, slots, None])
        return total


def part_of(weight: Weight, index: int | slice) -> Weight:
    """Some of the experts of [E, N, K]."""
    if isinstance(weight, torch.Tensor):
        return weight[index]
    factor = weight.global_scale
    factor = None if factor is None else factor.expand(*weight.shape[:-1], 1)[index]
    return QuantizedTensor(weight.data[index], weight.scales[index], weight.format, global_scale=factor)


def _stored_as(weight: Weight, key: str, parts: int) -> Weight:
    if (format := ALL_FORMATS[key]) is record_of(weight):
        return weight
    values = values_of(weight, torch.float32)
    if format.scale is None:
        return values.to(format.data_dtype)
    stored = encode(values, key)
    if stored.global_scale is None:
        return stored
    part_of_row = torch.arange(values.shape[1], device=values.device) * parts // values.shape[1]
    return replace(stored, global_scale=stored.global_scale * (1 + part_of_row[:, None] / 4))


def over_local_ranks(layers: Sequence[MoE], batches: Iterable[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """Each rank's layer on its own (x, ids, weights), on one stream."""
    ranks = [layer.ep for layer in layers if layer.ep is not None]
    handles = [ep.dispatch_send(*batch) for ep, batch in zip(ranks, batches, strict=True)]
    for ep, layer, handle in zip(ranks, layers, handles, strict=True):
        y = layer.run_experts(ep.dispatch_recv(handle))
        ep.combine_send(y, handle, scattered=y is None)
    return [ep.combine_recv(handle) for ep, handle in zip(ranks, handles, strict=True)]


def route_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    tokens, _, _ = _sizes(device)
    logits = torch.randn(tokens, 256, device=device)
    biased: dict[str, Any] = DEEPSEEK_V3_ROUTING | {"bias": 0.1 * torch.randn(256, device=device)}
    ids = torch.randint(256, (tokens, 8), device=device)
    ids[::2, 1], ids[1::2, 5] = -1, 256
    for case, options in (
        ("softmax", {}),
        ("sigmoid in groups", biased),
        ("sqrtsoftplus", DEEPSEEK_V4_ROUTING | {"bias": biased["bias"]}),
        ("sqrtsoftplus of given ids", DEEPSEEK_V4_ROUTING | {"ids": ids}),
    ):
        arguments = {"logits": logits, "top_k": 8} | options
        yield Sample(case, arguments, functools.partial(_judge_route, arguments))


def _judge_route(arguments: dict[str, Any], routing: tuple[torch.Tensor, torch.Tensor]) -> Iterator[Error]:
    expected = exact_route(**arguments)
    yield Error("", worst_row_error(by_expert(*routing, expected.shape[1]), expected), ROUTE_LIMIT)


def swiglu_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    tokens, _, inner = _sizes(device)
    for activation, format in (
        ("swiglu", None),
        ("gpt_oss", None),
        *(("swiglu", each) for each in _QUANTIZED_ACTIVATIONS),
    ):
        h = 4 * torch.randn(tokens, 2 * inner, dtype=torch.bfloat16, device=device)
        yield Sample(
            f"{activation} to {format or 'bf16'}",
            {"h": h, "activation": activation, "out_format": format},
            functools.partial(_judge_swiglu, h, activation, format),
        )


def _judge_swiglu(h: torch.Tensor, activation: str, format: str | None, out: Activations) -> Iterator[Error]:
    exact = exact_swiglu(h, activation)
    return compare_swiglu(out, exact if format is None else encode(exact.to(h.dtype), format), {})


def compare_swiglu(
    actual: Activations, expected: Activations, arguments: Mapping[str, Any]
) -> Iterator[Error]:
    def in_use(rows: Activations) -> torch.Tensor:
        values = rows.dequantize(torch.float32) if isinstance(rows, QuantizedTensor) else rows
        if (counts := arguments.get("counts")) is None:
            return values
        used = torch.arange(values.shape[-2], device=values.device) < counts[:, None]
        return values[used.view(values.shape[:-1])]

    limit = _NEIGHBOUR_LIMIT if isinstance(actual, QuantizedTensor) else ROUNDING_LIMIT
    yield Error("", worst_row_error(in_use(actual), in_use(expected)), limit)


def moe_samples(device: torch.device) -> Iterator[Sample]:
    torch.manual_seed(0)
    tokens, hidden, inner = _sizes(device)
    cases: list[tuple[str, str | None, str]] = [("gpt_oss", None, "mxfp4")]
    cases += [("swiglu", None, each) for each in formats_for("weights")]
    cases += [("swiglu", each, "mxfp4") for each in _QUANTIZED_ACTIVATIONS]
    cases.append(("swiglu", "fp8_group", "fp8_block"))
    for activation, format, weight_format in cases:
        experts = Experts.random(6, hidden, inner, device, activation).stored_as(weight_format)
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
        ids, weights = random_routing(tokens, 6, 3, device)
        ids[::2, 1] = -1
        described = experts.layer(activation_format=format).description()
        yield Sample(
            f"layer, {activation}, {format or 'bf16'} x {weight_format}",
            {"experts": described, "x": x, "topk_ids": ids, "topk_weights": weights},
            functools.partial(_judge_layer, experts, x, ids, weights, format),
        )


def _judge_layer(
    experts: Experts,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    format: str | None,
    out: torch.Tensor,
) -> Iterator[Error]:
    # A block's scale may clip its largest value, so there the oracle rounds its activation too.
    has_blocks = format is not None and not FORMATS[format].has_row_scale
    expected = experts.exact(x, ids, weights, format, format if has_blocks else None)
    yield Error("", worst_row_error(out, expected), _layer_limit(format))


def compare_moe(
    actual: torch.Tensor, expected: torch.Tensor, arguments: Mapping[str, Any]
) -> Iterator[Error]:
    yield Error("", worst_row_error(actual, expected), _layer_limit(arguments["experts"].activation_format))


def _layer_limit(format: str | None) -> float:
    """With quantized activations it is half a step of their elements."""
    return LAYER_LIMIT if format is None else 2.0 ** -(FORMATS[format].element.mantissa_bits + 1)


def _rounded(values: torch.Tensor, format: str | None) -> torch.Tensor:
    return values if format is None else encode(values, format).dequantize(torch.float64)


def _sizes(device: torch.device) -> tuple[int, int, int]:
    """Tokens, hidden and inner: small where Triton is interpreted."""
    return (67, 2880, 704) if device.type == "cuda" else (5, 96, 64)
