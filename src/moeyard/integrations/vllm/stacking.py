"""Puts a copy of a layer's shared experts behind its routed ones, so that the same launches serve both."""

from collections.abc import Sequence
from typing import Any

from moeyard import PackedWeight
from moeyard.checkpoints.joining import split_mlp
from moeyard.matmul.weight import MAX_EXPERTS
from moeyard.moe.spec import MAX_TOP_K


class StackedExperts:
    def __init__(self, routed: Any, shared: Sequence[PackedWeight], count: int) -> None:
        self._method, self._shared, self.count = routed.quant_method, shared, count
        self.weights = self._method.make_room(routed, count)

    @classmethod
    def of(cls, routed: Any, shared: Sequence[PackedWeight]) -> "StackedExperts | None":
        """None unless the shared pair is a whole number of experts like those of vLLM's layer `routed`."""
        own = _weights_of(routed.quant_method)
        if [each.record for each in own] != [each.record for each in shared]:
            return None
        (experts, hidden, inner), (shared_hidden, shared_inner) = own[1].shape, shared[1].shape
        count, rest = divmod(shared_inner, inner)
        fits = experts + count <= MAX_EXPERTS and routed.top_k + count <= MAX_TOP_K
        return cls(routed, shared, count) if fits and not rest and hidden == shared_hidden else None

    def refresh(self) -> None:
        """Follows a load, in place."""
        own = _weights_of(self._method)
        for whole, routed in zip(self.weights, own, strict=True):
            whole.assume_range(whole.range_with(routed.scale_range))
        gate_up, down = (each.unpack() for each in self._shared)
        for expert, pair in enumerate(split_mlp(gate_up, down, self.count), start=own[0].shape[0]):
            for whole, part in zip(self.weights, pair, strict=True):
                whole.update(part, expert=expert)


def _weights_of(method: Any) -> list[PackedWeight]:
    experts = method.experts_for(1)
    return [experts.gate_up.packed, experts.down.packed]
