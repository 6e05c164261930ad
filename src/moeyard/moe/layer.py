"""The MoE layer as a torch module: it holds the weights, and passes each call to its op."""

from typing import Any

import torch

from moeyard.ep.api import ExpertParallel
from moeyard.ep.batch import Dispatched
from moeyard.ep.placement import Placement
from moeyard.matmul.api import Activations
from moeyard.matmul.weight import PackedWeight, Weight
from moeyard.moe import parallel
from moeyard.moe.arguments import check_ep, check_formats, check_pair
from moeyard.moe.experts import Experts, moe
from moeyard.moe.holder import WeightHolder, assigns
from moeyard.moe.spec import activation_named
from moeyard.runtime.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_tensor,
)
from moeyard.runtime.plan import Plan
from moeyard.runtime.settings import BACKENDS


class MoE(torch.nn.Module):
    """Packed experts, `gate_up` [E, 2I, H] with the gate rows first and `down` [E, H, I].

    Each weight may have a format of its own.
    With `ep` they are this rank's experts, and a call is collective; `placement` then overrides that of
    `ep`. `shared` is a (gate_up, down) pair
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
        placement: Placement | None = None,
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
        check_pair("", gate_up, down, axes=3)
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
        check_choice("backend", backend, (None, *BACKENDS))
        if ep is not None:
            check_ep(ep, down)
        elif placement is not None:
            raise ValueError("placement came without ep; expected both")
        dispatch_format = None if ep is None else ep.config.dispatch_format
        check_formats((gate_up, down, *(shared or ())), activation_format, dispatch_format)
        self.ep, self.placement = ep, placement
        self.activation = activation_named(activation, limit)
        self.activation_format = activation_format
        self.batch_invariant = batch_invariant
        self.fuse = fuse
        self.backend = backend

    def forward(
        self,
        x: Activations,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        expert_map: torch.Tensor | None = None,
        expected_rows: int | None = None,
    ) -> torch.Tensor:
        """Each token's weighted sum of its experts. `x` is [tokens, H] and the routing [tokens, top_k].

        An id of -1 is skipped. Without `ep`, so is any other id that names no expert. `expert_map` gives
        each id its expert here, or -1. `expected_rows` is the typical count of rows for one expert; it
        guides the choice of kernels and nothing else.
        """
        if self.ep is None:
            return moe(self.description(), x, topk_ids, topk_weights, out, expert_map, expected_rows)
        call = x, topk_ids, topk_weights, out, expert_map, expected_rows
        return parallel.across_ranks(self.ep, self.placement, self.description(), *call)

    def plan_call(self, *args: Any, **kwargs: Any) -> tuple[Plan, torch.Tensor]:
        """The plan of a call, and the stand-in of its result."""
        if self.ep is None:
            return moe.record.plan((self.description(), *args), kwargs)  # type: ignore[attr-defined]
        return parallel.plan_call(self.ep, self.placement, self.description(), *args, **kwargs)

    def run_experts(self, got: Dispatched, *, expected_rows: int | None = None) -> torch.Tensor | None:
        """What lies between dispatch and combine, for callers who drive `ep` themselves.

        It returns what `combine` takes: rows in `combine_buffer`, or None if the down GEMM has written
        them home already, which needs `scattered=True`. It leaves out the shared expert.
        """
        if self.ep is None:
            raise ValueError("run_experts takes what a dispatch returned, but this layer has no ep")
        return parallel.run_experts(self.ep, self.description(), got, expected_rows)

    def update_expert(
        self,
        index: int,
        gate_up: Weight,
        down: Weight,
        *,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
    ) -> None:
        """Replaces one of this layer's experts in place. If it raises, nothing has changed."""
        weights = ((self.gate_up.packed, gate_up), (self.down.packed, down))
        for held, new in weights:
            held.check_update(new, expert=index)
        biases = []
        for name, new_bias in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias)):
            if (bias := getattr(self, name)) is not None:
                biases.append((bias, check_tensor(name, new_bias, shape=bias.shape[1:], dtypes=FLOAT_DTYPES)))
            elif new_bias is not None:
                raise ValueError(f"{name} is given, but this layer has none")
        for held, new in weights:
            held.update(new, expert=index)
        with torch.inference_mode():
            for bias, new_bias in biases:
                bias[index] = new_bias

    def description(self) -> Experts:
        """All of this layer that a call depends on."""
        holders, biases = self._modules, self._buffers  # a module's attributes are slow to look up
        weights = tuple([holder.packed for holder in holders.values() if isinstance(holder, WeightHolder)])
        options = self.activation, self.activation_format, self.batch_invariant, self.fuse, self.backend
        return Experts(weights, biases["gate_up_bias"], biases["down_bias"], *options)

    def extra_repr(self) -> str:
        return f"experts={self.experts}, hidden={self.hidden}, inner={self.inner}, ep={self.ep}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *reports: Any
    ) -> None:
        # Each weight is checked before any is written, so that a refusal leaves the whole layer as it was.
        for name, holder in self.named_children():
            if isinstance(holder, WeightHolder) and not assigns(local_metadata):
                try:
                    stored = holder.stored_in(state_dict, f"{prefix}{name}.")
                except (KeyError, TypeError, ValueError):
                    continue  # its holder reports that, as torch does for any tensor
                try:
                    holder.packed.check_update(stored)
                except ValueError as error:
                    raise RuntimeError(f"{prefix}{name}: {error}") from None
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *reports)

    def _hold_shared(
        self, shared: tuple[PackedWeight, PackedWeight] | None
    ) -> tuple[WeightHolder | None, WeightHolder | None]:
        if shared is None:
            return None, None
        if not isinstance(shared, tuple | list) or len(shared) != 2:
            raise TypeError(f"shared is a {type(shared).__name__}; expected a (gate_up, down) pair")
        gate_up, down = shared
        check_pair("shared ", gate_up, down, axes=2)
        if (down.shape[0], down.device) != (self.hidden, self.down.packed.device):
            raise ValueError(
                f"shared down has {down.shape[0]} rows on {down.device}; "
                f"expected {self.hidden} on {self.down.packed.device}"
            )
        return WeightHolder(gate_up), WeightHolder(down)
