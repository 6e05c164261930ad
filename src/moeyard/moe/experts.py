"""The layer's plan: sort by expert, two grouped GEMMs around the activation, and a weighted sum."""

import functools
from typing import Any, NamedTuple

import torch

from moeyard.formats.numbers import HALF_FORMATS
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.api import MAX_ROWS, Activations, gemm, grouped_gemm
from moeyard.matmul.fused import can_gather, gated_product, gathered_gated_product
from moeyard.matmul.space import Gate
from moeyard.matmul.weight import PackedWeight
from moeyard.moe import stages
from moeyard.moe.arguments import check_call, check_expert_map, check_tokens
from moeyard.moe.spec import SortedRows
from moeyard.quant.api import quantize
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import HALF_DTYPES, has_aligned_rows
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan

# For each expert. With more, the tensor cores bound the GEMM, and gathering costs more than a copy.
_MOST_GATHERED_ROWS = 32
# With fp8_row a fused activation saves no launch, and for these rows it costs the GEMM more than it saves.
_UNFUSED_FP8_ROWS = range(_MOST_GATHERED_ROWS + 1, 257)


class Experts(NamedTuple):
    """A layer's weights and options, which `MoE` describes."""

    weights: tuple[PackedWeight, ...]  # gate_up and down, and then those of a shared expert, if there is one
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    gate: Gate
    activation_format: str | None
    batch_invariant: bool
    fuse: bool
    backend: str | None


def empty_sum(x: Activations, out: torch.Tensor | None = None, **_: Any) -> torch.Tensor:
    if out is not None:
        return out
    dtype = torch.bfloat16 if isinstance(x, QuantizedTensor) else x.dtype
    return torch.empty(x.shape, dtype=dtype, device=x.device)


@op(
    "moe",
    empty_results=empty_sum,
    device_of="experts",
    samples=imported_on_use("moeyard.moe.samples:moe_samples"),
    compare=imported_on_use("moeyard.moe.samples:compare_moe"),
)
def moe(
    plan: Plan,
    experts: Experts,
    x: Activations,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    out: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    expected_rows: int | None = None,
) -> torch.Tensor:
    """A call of a layer that has no `ep`. `MoE.forward` describes the arguments."""
    all_experts, hidden, _ = experts.weights[1].shape
    dtype = check_call(hidden, HALF_DTYPES, x, topk_ids, topk_weights, out, expected_rows)
    check_tokens(x, experts.weights)
    if expert_map is not None:
        check_expert_map(expert_map)
        all_experts, expert_map = len(expert_map), plan.contiguous(expert_map)
    pairs = capacity = topk_ids.numel()
    if expected_rows is None:
        expected_rows = ceil_div(pairs, all_experts)
    elif all_experts < pairs < expected_rows * all_experts <= min(2 * pairs, MAX_ROWS):
        capacity = expected_rows * all_experts  # so that calls with one hint choose the same kernels
    writes_out = out is not None and out.is_contiguous() and has_aligned_rows(out)
    steps = LayerSteps(plan, experts, dtype)
    result = steps.sort_and_sum(
        x,
        topk_ids,
        topk_weights,
        expected_rows,
        addend=steps.shared(x),
        out=out if writes_out else None,
        expert_map=expert_map,
        capacity=capacity,
    )
    return result if out is None or writes_out else plan.copy(out, result)


class LayerSteps:
    """Adds the parts of a layer to a plan. `after_dispatch` says that most of its rows are unused."""

    def __init__(
        self, plan: Plan, experts: Experts, dtype: torch.dtype, after_dispatch: bool = False
    ) -> None:
        self._plan, self._experts = plan, experts
        self.options: dict[str, Any] = {
            "out_dtype": dtype,
            "backend": experts.backend,
            "batch_invariant": experts.batch_invariant,
        }
        # The activation kernel skips unused rows, and `quantize` cannot.
        self._fuses_gate = experts.fuse and not (experts.activation_format and after_dispatch)

    def shared(self, x: Activations) -> torch.Tensor | None:
        if len(self._experts.weights) == 2:
            return None
        gate_up, down = self._experts.weights[2:]
        return self._plan.add(gemm, self.gated(x, gate_up, None, self.options), down, **self.options)

    def sort_and_sum(
        self,
        x: Activations,
        ids: torch.Tensor,
        weights: torch.Tensor,
        expected_rows: int,
        *,
        first_expert: int = 0,
        addend: torch.Tensor | None = None,
        count: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        **sorting: Any,
    ) -> torch.Tensor:
        placed = self.sort(x, ids, expected_rows, first_expert=first_expert, count=count, **sorting)
        y = self.multiply(placed, expected_rows)
        return stages.weighted_sum(
            self._plan, y, placed.positions, weights, self.backend, addend=addend, count=count, out=out
        )

    @functools.cached_property
    def backend(self) -> str:
        """Of the sort and the sum."""
        return stages.choose(self._plan, self._experts.backend, self._experts.weights[1].shape[-2])

    def gathers(self, x: Activations, expected_rows: int) -> bool:
        """Whether the first GEMM fetches each row's token itself, so that a sort only lists them."""
        experts, format = self._experts, self._experts.activation_format
        a_format = x.format if isinstance(x, QuantizedTensor) else format or HALF_FORMATS[x.dtype]
        may_gather = self.backend == "native" and self._fuses_gate and expected_rows <= _MOST_GATHERED_ROWS
        return may_gather and can_gather(self._plan, a_format, experts.weights[0], experts.backend)

    def sort(
        self, x: Activations, ids: torch.Tensor, expected_rows: int, *, first_expert: int = 0, **sorting: Any
    ) -> SortedRows:
        here = range(first_expert, first_expert + self._experts.weights[1].shape[0])
        format, move = self._experts.activation_format, not self.gathers(x, expected_rows)
        return stages.sort_by_expert(
            self._plan, x, ids, here, self.backend, format=format, move=move, **sorting
        )

    def multiply(self, placed: SortedRows, expected_rows: int) -> torch.Tensor:
        """Each sorted row through its expert."""
        plan, experts = self._plan, self._experts
        (gate_up, down, *_), bias = experts.weights, experts.gate_up_bias
        options: dict[str, Any] = self.options | {"offsets": placed.offsets, "expected_rows": expected_rows}
        if placed.sources is None:
            inner = self.gated(placed.rows, gate_up, bias, options)
        else:
            gathered = placed.rows, placed.sources
            inner = self._quantized(
                gathered_gated_product(plan, *gathered, gate_up, experts.gate, bias=bias, **options)
            )
        return plan.add(grouped_gemm, inner, down, bias=experts.down_bias, **options)

    def gated(
        self, rows: Activations, weight: PackedWeight, bias: torch.Tensor | None, options: dict[str, Any]
    ) -> Activations:
        """The gate and up GEMM and the activation, in the format that the down GEMM takes."""
        plan, experts, rows = self._plan, self._experts, self._quantized(rows)
        is_slower = (
            experts.activation_format == "fp8_row" and options.get("expected_rows", 0) in _UNFUSED_FP8_ROWS
        )
        # The two ways round differently, so an invariant layer keeps to one.
        if self._fuses_gate and (experts.batch_invariant or not is_slower):
            inner = gated_product(plan, rows, weight, experts.gate, bias=bias, **options)
            if inner is not None:
                return self._quantized(inner)
        product: Any = gemm if len(weight.shape) == 2 else grouped_gemm
        h = plan.add(product, rows, weight, bias=bias, **options)
        counts = options["offsets"][-1:] if "offsets" in options else options.get("counts")
        backend = stages.choose(plan, experts.backend, h.shape[-1] // 2)
        return stages.activate(
            plan, h, experts.gate, backend, counts=counts, format=experts.activation_format
        )

    def _quantized(self, rows: Activations) -> Activations:
        if (format := self._experts.activation_format) is None or isinstance(rows, QuantizedTensor):
            return rows
        return self._plan.add(quantize, rows, format, backend=self._experts.backend)
