"""The MoE layer: sort by expert, two grouped GEMMs around the activation, and a weighted sum."""

from typing import Any

import torch

from moeyard.ep.api import ExpertParallel
from moeyard.ep.batch import Dispatched
from moeyard.formats.numbers import format_named
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.api import MAX_ROWS, gemm, grouped_gemm
from moeyard.matmul.fused import can_gather, gated_product, gathered_gated_product, scattered_product
from moeyard.matmul.space import HALF_FORMATS
from moeyard.matmul.weight import PackedWeight
from moeyard.moe import stages
from moeyard.moe.holder import WeightHolder
from moeyard.moe.spec import MAX_TOP_K, Rows, activation_named
from moeyard.quant.api import quantize
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import FLOAT_DTYPES, HALF_DTYPES, INDEX_DTYPES, check_choice, check_tensor
from moeyard.runtime.entry import public_op
from moeyard.runtime.settings import BACKENDS


class MoE(torch.nn.Module):
    """Packed experts, `gate_up` [E, 2I, H] with the gate rows first and `down` [E, H, I].

    With `ep` they are this rank's experts, and a call is collective. `shared` is a (gate_up, down) pair
    without the first axis, which every token passes through with weight 1. `activation` and `limit` are
    those of `swiglu`. `activation_format`, such as "fp8_row", quantizes what goes into each GEMM.
    `backend` serves the layer's own kernels and its GEMMs; `ep` has its own.
    `fuse=False` keeps the gather, the activation and the scatter to other ranks out of the GEMMs.
    """

    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None

    def __init__(
        self,
        gate_up: PackedWeight,
        down: PackedWeight,
        *,
        ep: ExpertParallel | None = None,
        activation: str = "swiglu",
        limit: float | None = None,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        shared: tuple[PackedWeight, PackedWeight] | None = None,
        activation_format: str | None = None,
        batch_invariant: bool = False,
        fuse: bool = True,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        _check_pair("", gate_up, down, axes=3)
        self.experts, self.hidden, self.inner = down.shape
        self.gate_up = WeightHolder(gate_up)
        self.down = WeightHolder(down)
        for name, bias, weight in (("gate_up_bias", gate_up_bias, gate_up), ("down_bias", down_bias, down)):
            if bias is not None:
                bias = check_tensor(
                    name, bias, shape=weight.shape[:2], dtypes=FLOAT_DTYPES, device=down.device
                )
            self.register_buffer(name, None if bias is None else bias.detach().contiguous())
        self.shared_gate_up, self.shared_down = self._hold_shared(shared)
        if activation_format is not None:
            format_named(activation_format, "activation_format")
        check_choice("backend", backend, (None, *BACKENDS))
        if ep is not None:
            self._check_ep(ep)
        self.ep = ep
        self.activation = activation_named(activation, limit)
        self.activation_format = activation_format
        self.batch_invariant = batch_invariant
        self.fuse = fuse
        self.backend = backend

    @public_op
    @torch.no_grad()
    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """Each token's weighted sum of its experts. `x` is [tokens, H] and the routing [tokens, top_k].

        An id of -1 is skipped. Without `ep`, so is any other id that names no expert.
        """
        self._check_call(x, topk_ids, topk_weights)
        if self.ep is None:
            options = self._gemm_options(x.dtype, topk_ids.numel())
            return self._sort_and_sum(x, topk_ids, topk_weights, options, addend=self._shared(x))
        if self.shared_down is None:
            got, shared = self.ep.dispatch(x, topk_ids, topk_weights), None
        else:  # the shared expert runs while the tokens travel
            handle = self.ep.dispatch_send(x, topk_ids, topk_weights)
            shared = self._shared(x)
            got = self.ep.dispatch_recv(handle)
        y = self.run_experts(got)
        out = self.ep.combine(y, got.handle, scattered=y is None)
        return out if shared is None else out.add_(shared)

    @torch.no_grad()
    def run_experts(self, got: Dispatched) -> torch.Tensor | None:
        """What lies between dispatch and combine, for callers who drive `ep` themselves.

        It returns what `combine` takes: rows in `combine_buffer`, or None if the down GEMM has written
        them home already, which needs `scattered=True`. It leaves out the shared expert.
        """
        if self.ep is None:
            raise ValueError("run_experts takes what a dispatch returned, but this layer has no ep")
        ep, config = self.ep, self.ep.config
        options = self._gemm_options(config.dtype, got.handle.tokens * config.top_k)
        if config.layout == "tokens":
            routing, out = (got.topk_ids, got.topk_weights), ep.combine_buffer(got.handle)
            return self._sort_and_sum(got.tokens, *routing, options, count=got.count, out=out)
        options |= {"counts": got.counts} if config.layout == "experts" else {"offsets": got.offsets}
        inner = self._gated(got.tokens, self.gate_up.packed, self.gate_up_bias, options)
        options["bias"] = self.down_bias
        may_scatter = config.combine_mode == "scatter" and not config.combine_wire and ep.backend != "torch"
        if (
            self.fuse
            and may_scatter
            and scattered_product(inner, self.down.packed, ep.scatter_targets(got.handle), **options)
        ):
            return None
        return grouped_gemm(inner, self.down.packed, out=ep.combine_buffer(got.handle), **options)

    def as_arguments(self) -> tuple[Any, ...]:
        """All that a call depends on, in the order in which the `moe` operator takes it."""
        holders = (self.gate_up, self.down, self.shared_gate_up, self.shared_down)
        weights = [holder.packed for holder in holders if holder is not None]
        options = (list(self.activation), self.activation_format, self.batch_invariant, self.fuse)
        return weights, self.gate_up_bias, self.down_bias, *options, self.backend, self.ep

    def extra_repr(self) -> str:
        return f"experts={self.experts}, hidden={self.hidden}, inner={self.inner}, ep={self.ep}"

    def _sort_and_sum(
        self,
        x: Rows,
        ids: torch.Tensor,
        weights: torch.Tensor,
        options: dict[str, Any],
        *,
        addend: torch.Tensor | None = None,
        count: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        backend = stages.choose(self.backend, x.device, self.hidden)
        first = 0 if self.ep is None else self.ep.rank * self.experts
        here = range(first, first + self.experts)
        format, gate_up, bias = self.activation_format, self.gate_up.packed, self.gate_up_bias
        a_format = x.format if isinstance(x, QuantizedTensor) else format or HALF_FORMATS[x.dtype]
        gathers = backend == "native" and self._fuses_gate and can_gather(a_format, gate_up, self.backend)
        placed = stages.sort_by_expert(x, ids, here, backend, count=count, format=format, move=not gathers)
        options = options | {"offsets": placed.offsets}
        if placed.sources is None:
            inner = self._gated(placed.rows, gate_up, bias, options)
        else:
            inner = self._quantized(
                gathered_gated_product(
                    placed.rows, placed.sources, gate_up, self.activation, bias=bias, **options
                )
            )
        y = grouped_gemm(inner, self.down.packed, bias=self.down_bias, **options)
        return stages.weighted_sum(y, placed.positions, weights, backend, addend=addend, count=count, out=out)

    @property
    def _fuses_gate(self) -> bool:
        # After a dispatch most rows are unused. The activation kernel skips those, and `quantize` cannot.
        return self.fuse and (self.activation_format is None or self.ep is None)

    def _shared(self, x: torch.Tensor) -> torch.Tensor | None:
        if self.shared_gate_up is None or self.shared_down is None:
            return None
        options = self._gemm_options(x.dtype)
        return gemm(
            self._gated(x, self.shared_gate_up.packed, None, options), self.shared_down.packed, **options
        )

    def _gated(
        self, rows: Rows, weight: PackedWeight, bias: torch.Tensor | None, options: dict[str, Any]
    ) -> Rows:
        """The gate and up GEMM and the activation, in the format that the down GEMM takes."""
        rows, format = self._quantized(rows), self.activation_format
        if self._fuses_gate:
            inner = gated_product(rows, weight, self.activation, bias=bias, **options)
            if inner is not None:
                return self._quantized(inner)
        h = (gemm if len(weight.shape) == 2 else grouped_gemm)(rows, weight, bias=bias, **options)
        counts = options["offsets"][-1:] if "offsets" in options else options.get("counts")
        backend = stages.choose(self.backend, h.device, h.shape[-1] // 2)
        return stages.activate(h, self.activation, backend, counts=counts, format=format)

    def _gemm_options(self, dtype: torch.dtype, pairs: int | None = None) -> dict[str, Any]:
        """For the routed experts, `pairs` is how many rows they can expect in all."""
        options = {"out_dtype": dtype, "backend": self.backend, "batch_invariant": self.batch_invariant}
        return options if pairs is None else options | {"expected_rows": ceil_div(pairs, self.experts)}

    def _quantized(self, rows: Rows) -> Rows:
        if self.activation_format is None or isinstance(rows, QuantizedTensor):
            return rows
        return quantize(rows, self.activation_format, backend=self.backend)

    def _check_call(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        device = self.down.packed.device
        check_tensor("x", x, shape=("tokens", self.hidden), dtypes=HALF_DTYPES, device=device)
        check_tensor("topk_ids", ids, shape=(len(x), "top_k"), dtypes=INDEX_DTYPES, device=device)
        check_tensor("topk_weights", weights, shape=ids.shape, dtypes=FLOAT_DTYPES, device=device)
        if not 1 <= ids.shape[1] <= MAX_TOP_K or ids.numel() > MAX_ROWS:
            raise ValueError(
                f"topk_ids has shape {list(ids.shape)}; expected a top_k of 1 to {MAX_TOP_K}, "
                f"and at most {MAX_ROWS} ids"
            )

    def _hold_shared(
        self, shared: tuple[PackedWeight, PackedWeight] | None
    ) -> tuple[WeightHolder | None, WeightHolder | None]:
        if shared is None:
            return None, None
        if not isinstance(shared, tuple | list) or len(shared) != 2:
            raise TypeError(f"shared is a {type(shared).__name__}; expected a (gate_up, down) pair")
        gate_up, down = shared
        _check_pair("shared ", gate_up, down, axes=2)
        if (down.shape[0], down.device) != (self.hidden, self.down.packed.device):
            raise ValueError(
                f"shared down has {down.shape[0]} rows on {down.device}; "
                f"expected {self.hidden} on {self.down.packed.device}"
            )
        return WeightHolder(gate_up), WeightHolder(down)

    def _check_ep(self, ep: ExpertParallel) -> None:
        if not isinstance(ep, ExpertParallel):
            raise TypeError(f"ep is a {type(ep).__name__}; expected an ExpertParallel")
        config = ep.config
        for name, given, needed in (
            ("hidden", config.hidden, self.hidden),
            ("num_experts", config.num_experts, self.experts * ep.world),
            ("device", ep.device, self.down.packed.device),
        ):
            if given != needed:
                raise ValueError(f"ep has {name} {given}; these weights on {ep.world} ranks need {needed}")
        if config.dtype not in HALF_DTYPES or config.output_dtype != config.dtype:
            raise TypeError(
                f"ep dispatches {config.dtype} and combines {config.output_dtype}; "
                "expected torch.bfloat16 for both, or torch.float16"
            )
        if config.top_k > MAX_TOP_K:
            raise ValueError(f"ep has top_k {config.top_k}; expected at most {MAX_TOP_K}")


def _check_pair(owner: str, gate_up: PackedWeight, down: PackedWeight, *, axes: int) -> None:
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, PackedWeight):
            raise TypeError(f"{owner}{name} is a {type(weight).__name__}; expected the result of pack_weight")
        if len(weight.shape) != axes:
            raise ValueError(f"{owner}{name} has shape {list(weight.shape)}; expected {axes} axes")
    *leading, hidden, inner = down.shape
    needed = [*leading, 2 * inner, hidden]
    if list(gate_up.shape) != needed or gate_up.device != down.device:
        raise ValueError(
            f"{owner}gate_up has shape {list(gate_up.shape)} on {gate_up.device}; "
            f"to match down, expected {needed} on {down.device}"
        )
