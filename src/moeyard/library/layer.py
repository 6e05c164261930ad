"""The operators `moe` and `moe_parallel`, each a whole call of the layer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moeyard.ep.api import ExpertParallel, by_key
from moeyard.library.define import operator
from moeyard.matmul.space import Gate
from moeyard.matmul.weight import PackedWeight
from moeyard.moe.layer import MoE
from moeyard.runtime.entry import traced_form

_ARGUMENTS = (
    "Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor[] packed, str descriptions, "
    "Tensor? gate_up_bias, Tensor? down_bias, float[] gate, str? activation_format, "
    "bool batch_invariant, bool fuse, str? backend"
)


@operator("moe", schema=f"({_ARGUMENTS}) -> Tensor", fake=lambda x, *_: x.new_empty(x.shape))
def _local(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *layer: Any) -> Tensor:
    return _layer_of(None, *layer)(x, topk_ids, topk_weights)


# All ranks must make the same calls in the same order. By claiming to change its ExpertParallel's `turn`,
# a call keeps the compiler from moving it past another, and from dropping it if its result is unused.
@operator(
    "moe_parallel",
    schema=f"(Tensor(a!) turn, SymInt ep_key, {_ARGUMENTS}) -> Tensor",
    fake=lambda turn, ep_key, x, *_: x.new_empty(x.shape),
)
def _parallel(
    turn: Tensor, ep_key: int, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *layer: Any
) -> Tensor:
    return _layer_of(by_key(ep_key), *layer)(x, topk_ids, topk_weights)


@traced_form(MoE.forward)
def _traced(layer: MoE, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    weights, *options, ep = layer.as_arguments()
    parts = [weight.as_arguments() for weight in weights]
    packed, descriptions = (
        [each for part in parts for each in part[:3]],
        ",".join([part[3] for part in parts]),
    )
    arguments = (x, topk_ids, topk_weights, packed, descriptions, *options)
    return _local(*arguments) if ep is None else _parallel(ep._turn, ep._key, *arguments)


def _layer_of(
    ep: ExpertParallel | None,
    packed: Sequence[Tensor],
    descriptions: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: Sequence[float],
    activation_format: str | None,
    batch_invariant: bool,
    fuse: bool,
    backend: str | None,
) -> MoE:
    """`packed` has three tensors for each of gate_up, down and the shared pair, if there is one."""
    gate_up, down, *shared = map(
        PackedWeight.from_arguments, packed[::3], packed[1::3], packed[2::3], descriptions.split(",")
    )
    layer = MoE(
        gate_up,
        down,
        ep=ep,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        shared=(shared[0], shared[1]) if shared else None,
        activation_format=activation_format,
        batch_invariant=batch_invariant,
        fuse=fuse,
        backend=backend,
    )
    layer.activation = Gate(*gate)
    return layer
