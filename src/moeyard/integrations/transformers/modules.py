"""The modules that stand in for transformers' experts and linear layers."""

from typing import Any

import torch
import torch.distributed as dist

from moeyard.checkpoints.experts import ExpertWeights
from moeyard.checkpoints.joining import split_rows, stack
from moeyard.ep.api import ExpertParallel
from moeyard.formats.tensor import QuantizedTensor
from moeyard.integrations.transformers.ambient import as_autocast, refusing_backward
from moeyard.integrations.transformers.interface import TENSOR_NAMES, Activation, Layout, packed_layer
from moeyard.matmul.api import Activations, gemm, grouped_gemm
from moeyard.matmul.weight import Weight, pack_weight
from moeyard.moe.holder import MirroredHolder, WeightHolder
from moeyard.quant.api import quantize
from moeyard.runtime.arithmetic import ceil_div


class Sharding:
    """What the layers of a sharded model share. Each rank has a batch of its own, of any size."""

    def __init__(self, ep: ExpertParallel, group: dist.ProcessGroup) -> None:
        self.ep, self.group = ep, group
        self.rounds = 1

    def agree_on_rounds(self, tokens: int) -> None:
        """A dispatch holds only so many tokens, and all ranks must make as many as the busiest needs."""
        most = torch.tensor([tokens], device=self.ep.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, self.group)
        self.rounds = max(ceil_div(int(most), self.ep.config.max_tokens), 1)


class _Packed(torch.nn.Module):
    """Refuses the changes that were meant for the module that it replaced, which it would never see."""

    absorbed: tuple[str, ...]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.absorbed:
            raise AttributeError(self._cannot_change(name))
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        errors = arguments[-1]  # which count even without `strict`
        own = (*self._modules, *self._parameters)
        for key in state_dict:
            if key.startswith(prefix) and key.removeprefix(prefix).partition(".")[0] not in own:
                errors.append(self._cannot_change(key))

    def _cannot_change(self, name: str) -> str:
        return f"{name} cannot change once weights are packed; change the 16-bit model, and then patch it"


class PackedExperts(_Packed):
    """transformers' experts module, with its arguments' names, on an `MoE`."""

    absorbed = (*TENSOR_NAMES, "act_fn", "_apply_gate", "alpha", "limit", "swiglu_alpha", "swiglu_limit")

    def __init__(
        self,
        original: Any,
        weights: ExpertWeights,
        activation: Activation,
        sharding: Sharding | None = None,
        *,
        is_first: bool = False,
        **layer_options: Any,
    ) -> None:
        super().__init__()
        self.num_experts, self.sharding, self.is_first = len(original.down_proj), sharding, is_first
        self.layout = Layout.of(original)
        self.moe = packed_layer(weights, activation, ep=sharding and sharding.ep, **layer_options)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if self.training and torch.is_grad_enabled():
            raise RuntimeError(
                "packed experts have no gradients; call model.eval(), or train the unpatched model"
            )
        x = hidden_states
        if x.dtype == torch.float32:  # as a norm gives it under autocast
            x = as_autocast(x)
        y = self._routed(x, top_k_index, top_k_weights).to(hidden_states.dtype)
        return refusing_backward(y, self, hidden_states, top_k_weights)

    def _routed(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if self.sharding is None:
            return self.moe(x, ids, weights)
        if self.is_first:
            self.sharding.agree_on_rounds(len(x))
        ids = ids.masked_fill(ids >= self.num_experts, -1)  # transformers' padding
        pieces = (part.tensor_split(self.sharding.rounds) for part in (x, ids, weights))
        return torch.cat([self.moe(*piece) for piece in zip(*pieces, strict=True)])


class PackedLinear(_Packed):
    """A linear layer that stays as its checkpoint stores it."""

    absorbed = ("weight",)

    def __init__(
        self, original: torch.nn.Linear, weight: Weight, activation_format: str | None = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = original.in_features, original.out_features
        self.bias, self.activation_format = original.bias, activation_format
        self.matrix = WeightHolder(pack_weight(weight))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return refusing_backward(self._product(as_autocast(x)), self, x)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features)
        a, weight, expected = self._operand(rows), self.matrix.packed, self._expected_rows(len(rows))
        y = gemm(a, weight, bias=self.bias, out_dtype=x.dtype, expected_rows=expected)
        return y.view(*x.shape[:-1], self.out_features)

    def _operand(self, rows: torch.Tensor) -> Activations:
        return rows if self.activation_format is None else quantize(rows, self.activation_format)

    def _expected_rows(self, rows: int) -> int | None:
        return None


class GroupedLinear(PackedLinear):
    """DeepSeek-V4's first output projection, in which each group of heads has rows of its own."""

    def __init__(self, original: Any, weight: Weight, activation_format: str | None = None) -> None:
        super().__init__(original, stack(split_rows(weight, original.n_groups)), activation_format)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        groups = x.shape[-2]
        rows = x.reshape(-1, groups, self.in_features).transpose(0, 1).contiguous()
        counts = torch.full((groups,), rows.shape[1], dtype=torch.int32, device=x.device)
        y = grouped_gemm(self._operand(rows), self.matrix.packed, counts=counts, out_dtype=x.dtype)
        return y.transpose(0, 1).reshape(*x.shape[:-1], self.out_features // groups)


class ExpandingLinear(PackedLinear):
    """`kv_b_proj`, to which transformers gives the whole cache. A few kernels serve all its lengths."""

    def _expected_rows(self, rows: int) -> int:
        return 1 << max(rows - 1, 0).bit_length()


class AbsorbedLinear(ExpandingLinear):
    """A `kv_b_proj` that decoding takes apart. For that it has a copy, rounded to the model's dtype."""

    matrix: MirroredHolder

    def __init__(self, original: torch.nn.Linear, weight: QuantizedTensor) -> None:
        super().__init__(original, weight)
        self.matrix = MirroredHolder(self.matrix.packed, original.weight.dtype)
