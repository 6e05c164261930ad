"""The part `experts`: vLLM's routed experts on `MoE`. Its runner keeps the routing and the shared experts."""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe.expert_substitution import SubstitutedRoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.utils import set_weight_attrs

from moeyard import MoE, PackedWeight, QuantizedTensor
from moeyard.formats.numbers import MX_BLOCK
from moeyard.integrations.vllm.matrix import (
    Matrix,
    checked,
    padded,
    rounded_rows,
    size_step,
    with_columns,
    with_more_experts,
)
from moeyard.integrations.vllm.schemes import scheme_of
from moeyard.integrations.vllm.serving import Declined, Serving, decline_if
from moeyard.integrations.vllm.storage import Scheme
from moeyard.matmul.weight import MAX_EXPERTS, Weight
from moeyard.moe.holder import WeightHolder
from moeyard.moe.spec import MAX_TOP_K
from moeyard.runtime.arithmetic import ceil_div, round_up

_FUSED_INNER_STEP = 64  # at a multiple of this, the activation runs inside the first GEMM
_GPT_OSS = (1.702, 1.0)


class Activation(NamedTuple):
    name: str
    limit: float | None
    interleaved: bool  # gate and up rows take turns in the checkpoint


def method_for(serving: Serving, config: Any, layer: Any) -> "MoeyardMoEMethod":
    scheme, moe = scheme_of(serving, config, layer, layer.layer_name), layer.moe_config
    parallel = moe.moe_parallel_config
    decline_if(
        {
            f"{parallel.all2all_backend} needs vLLM's experts": parallel.use_all2all_kernels
            and not parallel.use_ag_rs_all2all_kernels,
            "elastic expert parallelism is on": serving.config.parallel_config.enable_elastic_ep,
            "the router's weights apply to the inputs": layer.apply_router_weight_on_input,
            "the shared experts are fused in": layer.expert_map_manager.num_fused_shared_experts,
            "constants stand in for some experts": isinstance(layer, SubstitutedRoutedExperts),
            "the activations must be rounded as in training": moe.qat_activation_key,
            f"a rank has no experts, or over {MAX_EXPERTS}": not 1 <= moe.num_local_experts <= MAX_EXPERTS,
            f"a token takes over {MAX_TOP_K} experts": moe.experts_per_token > MAX_TOP_K,
        }
    )
    activation = _activation_of(layer)
    # gpt-oss's loader for all other checkpoints writes past the parameters' loaders, and only 16-bit weights.
    is_loadable = scheme.format == "mxfp4" and not scheme.online_rule and scheme.data_name == "weight"
    decline_if(
        {
            "we run gpt-oss's experts only from its own or Quark's MXFP4": activation.interleaved
            and not is_loadable
        }
    )
    return MoeyardMoEMethod(moe, scheme, activation)


def _activation_of(layer: Any) -> Activation:
    name, limit = layer.activation.value, layer.swiglu_limit
    shape = layer.swiglu_alpha, layer.swiglu_beta
    if name == "silu" and shape in ((None, None), (1.0, 0.0)):
        return Activation("swiglu", limit, interleaved=False)
    if name == "swigluoai" and shape in ((None, None), _GPT_OSS):
        return Activation("gpt_oss", limit, interleaved=True)
    if name == "swigluoai_uninterleave" and shape == _GPT_OSS:
        return Activation("gpt_oss", limit, interleaved=False)
    raise Declined(f"we do not run the activation {name}" + f" with alpha and beta {shape}" * any(shape))


class MoeyardMoEMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, scheme: Scheme, activation: Activation) -> None:
        super().__init__(moe)
        self.scheme, self._activation = scheme, activation
        self.experts: dict[str | None, MoE] = {}  # by the format of the activations; they share the weights
        self.uses_meta_device = scheme.online_rule is not None
        self.weight_dtype = "" if self.uses_meta_device else scheme.format  # gpt-oss's loaders read it

    @property
    def supports_eplb(self) -> bool:
        return True

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_roundup_sizes(self, hidden_size: int, inner: int, *_: Any) -> tuple[int, int]:
        return round_up(hidden_size, MX_BLOCK), round_up(inner, size_step(self.scheme))

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        self._gate_up = Matrix(self.scheme, (inner, inner), "w13_")
        self._down = Matrix(self.scheme, (hidden_size,), "w2_")
        attributes["weight_loader"] = _loader(layer, self.scheme)
        for prefix, matrix, rows, columns in (
            ("w13_", self._gate_up, 2 * inner, hidden_size),
            ("w2_", self._down, hidden_size, inner),
        ):
            tensors = matrix.stored_tensors((num_experts,), columns, params_dtype)
            if self.moe.has_bias:
                tensors["bias"] = torch.zeros(num_experts, rows, dtype=params_dtype)
            for name, tensor in tensors.items():
                parameter = torch.nn.Parameter(tensor, requires_grad=False)
                set_weight_attrs(parameter, attributes | {"quant_method": _kind_of_scale(self.scheme, name)})
                layer.register_parameter(prefix + name, parameter)
        if self.scheme.record.block_rows > 1 and self.moe.intermediate_size % self.scheme.record.block_rows:
            layer.load_weights = _refusing_joined_scales(layer, self.scheme)
        if self.moe.moe_parallel_config.enable_eplb:  # vLLM calls this on every rank, after each load
            layer.process_weights_after_loading = self._expect_any_ranks_experts
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._gate_up.is_packed(layer):
            return
        inner = round_up(self.moe.intermediate_size_per_partition, _FUSED_INNER_STEP)
        gate_up = self._gate_up.pack(layer, self._rearranged(self._gate_up.stored(layer), inner))
        down = self._down.pack(layer, with_columns(self._down.stored(layer), inner))
        biases = {}
        if self.moe.has_bias:
            biases = {
                "gate_up_bias": self._gate_first(layer.w13_bias.data, inner).contiguous(),
                "down_bias": layer.w2_bias.data,
            }
        for format in set(self.scheme.activation_formats) - self.experts.keys():
            self.experts[format] = MoE(
                gate_up,
                down,
                activation_format=format,
                batch_invariant=self.scheme.batch_invariant,
                activation=self._activation.name,
                limit=self._activation.limit,
                **biases,
            )
        for stored_name, (name, bias) in zip(("w13_bias", "w2_bias"), biases.items(), strict=False):
            held = getattr(self.experts_for(1), name).copy_(bias)
            setattr(layer, stored_name, torch.nn.Parameter(held, requires_grad=False))

    def make_room(self, layer: Any, count: int) -> list[PackedWeight]:
        """Gate and up, and down, with `count` more experts. From now on its own are the first of those."""
        wholes = []
        for matrix, name in ((self._gate_up, "gate_up"), (self._down, "down")):
            assert matrix.packed is not None
            whole, own = with_more_experts(matrix.packed, count)
            wholes.append(whole)
            for experts in self.experts.values():
                setattr(experts, name, WeightHolder(matrix.hold(layer, own)))
        return wholes

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        for matrix in (self._gate_up, self._down):
            matrix.check_held(layer)
        rows = self.expected_rows(len(x))
        return self.experts_for(rows)(
            x, topk_ids, topk_weights, out=out, expert_map=layer.expert_map, expected_rows=rows
        )

    def experts_for(self, rows: int) -> MoE:
        return self.experts[self.scheme.activation_format(rows)]

    def expected_rows(self, tokens: int) -> int:
        return rounded_rows(ceil_div(tokens * self.moe.experts_per_token, self.moe.num_experts))

    def _rearranged(self, weight: Weight, inner: int) -> Weight:
        if isinstance(weight, torch.Tensor):
            return self._gate_first(weight, inner)
        data = self._gate_first(weight.data, inner)
        scales = self._gate_first(weight.scales, inner // weight.record.block_rows)
        factors = None if weight.global_scale is None else self._gate_first(weight.global_scale, inner)
        return QuantizedTensor(data, scales, weight.format, global_scale=factors)

    def _gate_first(self, rows: torch.Tensor, inner: int) -> torch.Tensor:
        """The gate rows and then the up rows, each padded to `inner`."""
        halves = (
            rows.unflatten(1, (-1, 2)).transpose(1, 2)
            if self._activation.interleaved
            else rows.unflatten(1, (2, -1))
        )
        return padded(halves, 2, inner).flatten(1, 2)

    def _expect_any_ranks_experts(self) -> None:
        """Load balancing moves packed experts between ranks, so each rank's kernels must suit them all."""
        for weight in (self._gate_up.packed, self._down.packed):
            assert weight is not None
            ranges: list[Any] = [None] * get_ep_group().world_size
            torch.distributed.all_gather_object(ranges, weight.scale_range, get_ep_group().cpu_group)
            weight.assume_range(weight.range_with(functools.reduce(type(weight.scale_range).union, ranges)))


def _kind_of_scale(scheme: Scheme, name: str) -> str:
    """In the words of vLLM's loader, which shards by it."""
    if name in scheme.scalar_names:
        return "tensor"
    return "channel" if scheme.record.has_row_scale else "block" if scheme.record.block_rows > 1 else "group"


def _loader(layer: Any, scheme: Scheme) -> Any:
    """The layer's loader, changed so that it checks each tensor, and no tensor-parallel shard cuts a block.

    It gives each rank an equal share of the inner axis. With that axis padded first, the shares are whole
    blocks, and the last ranks get the zeros.
    """
    moe, layer_name = layer.moe_config, layer.layer_name
    is_padded = moe.intermediate_size != moe.tp_size * moe.intermediate_size_per_partition
    original = weakref.WeakMethod(layer.weight_loader)  # vLLM keeps loaders for as long as their layer lives

    def load(
        param: torch.Tensor,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> Any:
        # gpt-oss's loaders name the shards otherwise, and cut them at blocks themselves.
        if shard_id in ("w1", "w2", "w3"):
            is_down, is_bias = shard_id == "w2", "bias" in weight_name
            if scheme.is_stored_quantized:
                columns = moe.intermediate_size if is_down else moe.hidden_dim_unpadded
                name = f"{layer_name}.{weight_name.rpartition('.')[2]}"
                loaded_weight = checked(scheme, name, param, loaded_weight, columns)
            is_row_scale = "scale" in weight_name and scheme.record.has_row_scale
            if weight_name.endswith(tuple(scheme.scalar_names)):
                weight_name = "weight_scale"  # under other names, gate's and up's would share a place
            else:
                if is_row_scale and loaded_weight.dim() == 1:
                    loaded_weight = loaded_weight[:, None]
                if is_padded and not (is_down and (is_bias or is_row_scale)):
                    axis = -1 if is_bias or is_down else -2
                    share = param.shape[axis] // (1 if is_down else 2)
                    loaded_weight = padded(loaded_weight, axis, share * moe.tp_size)
        return original()(param, loaded_weight, weight_name, shard_id, expert_id, return_success)  # type: ignore[misc]

    load.supports_moe_loading = True  # type: ignore[attr-defined]
    return load


def _refusing_joined_scales(layer: Any, scheme: Scheme) -> Any:
    """vLLM halves the scales of a joined gate and up, which is wrong where one block has rows of both."""

    def allowed(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        if "scale" in name and ("gate_up_proj" in name or "w13" in name):
            raise ValueError(
                f"{layer.layer_name}.{name} has a block with rows of both gate and up, since "
                f"{layer.moe_config.intermediate_size} is no multiple of {scheme.record.block_rows}"
            )
        return name, tensor

    return lambda weights: type(layer).load_weights(layer, (allowed(*each) for each in weights))
