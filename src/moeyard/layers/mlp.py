"""The dense feed-forward block, which the first layers of a model have in place of experts."""

from typing import Any, NamedTuple

import torch

from moeyard.layers.block import Block, check_call, check_matrix, empty_results, finish
from moeyard.layers.norm import check_weight, normalize
from moeyard.layers.spec import checked_eps
from moeyard.matmul.api import gemm
from moeyard.matmul.weight import PackedWeight
from moeyard.moe.arguments import check_formats, check_pair
from moeyard.moe.experts import Experts, LayerSteps
from moeyard.moe.holder import WeightHolder
from moeyard.moe.spec import activation_named
from moeyard.runtime.checks import check_choice
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan
from moeyard.runtime.settings import BACKENDS


class Dense(NamedTuple):
    """A block's weights and options, which `MLPBlock` describes."""

    norm: torch.Tensor
    gate_up: PackedWeight
    down: PackedWeight
    eps: float
    activation_format: str | None
    batch_invariant: bool
    backend: str | None


@op(
    "layers",
    empty_results=empty_results,
    device_of="block",
    samples=imported_on_use("moeyard.layers.samples:mlp_block_samples"),
    compare=imported_on_use("moeyard.layers.samples:compare_blocks"),
)
def mlp_block(
    plan: Plan,
    block: Dense,
    x: torch.Tensor,
    residual: torch.Tensor,
    *,
    next_norm: torch.Tensor | None = None,
    out_format: str | None = None,
) -> tuple[Any, torch.Tensor]:
    """A call of a block. `MoEBlock.forward` describes the arguments."""
    check_call(block.norm, x, residual, next_norm, out_format)
    plan.has_final_weights = True
    format, backend = block.activation_format, block.backend
    weights, gate = (block.gate_up, block.down), activation_named("swiglu")
    expert = Experts(weights, None, None, gate, format, block.batch_invariant, fuse=True, backend=backend)
    steps = LayerSteps(plan, expert, x.dtype)
    normed = normalize(plan, x, block.norm, block.eps, residual, format, backend)
    y = plan.add(
        gemm, steps.gated(normed.rows, block.gate_up, None, steps.options), block.down, **steps.options
    )
    return finish(plan, y, normed.summed, next_norm, block.eps, out_format, backend)


class MLPBlock(Block):
    """A norm, and SwiGLU between `gate_up` [2I, H] and `down` [H, I]. The options are those of `MoE`."""

    op = staticmethod(mlp_block)
    norm: torch.Tensor

    def __init__(
        self,
        norm: torch.Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
        *,
        eps: float = 1e-6,
        activation_format: str | None = None,
        batch_invariant: bool = False,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        check_pair("", gate_up, down, axes=2)
        check_matrix("down", down, (len(check_weight("norm", norm)), "inner"), norm.device)
        check_formats((gate_up, down), activation_format, None)
        check_choice("backend", backend, (None, *BACKENDS))
        self.hold(norm=norm)
        self.gate_up, self.down = WeightHolder(gate_up), WeightHolder(down)
        self.eps, self.activation_format = checked_eps(eps), activation_format
        self.batch_invariant, self.backend = batch_invariant, backend

    def forward(
        self,
        x: torch.Tensor,
        residual: torch.Tensor,
        *,
        next_norm: torch.Tensor | None = None,
        out_format: str | None = None,
    ) -> tuple[Any, torch.Tensor]:
        """As `MoEBlock.forward`."""
        return mlp_block(self.description(), x, residual, next_norm=next_norm, out_format=out_format)

    def description(self) -> Dense:
        options = self.eps, self.activation_format, self.batch_invariant, self.backend
        return Dense(self.norm, self.gate_up.packed, self.down.packed, *options)
