"""The part `linear`: vLLM's quantized linear layers on `gemm`."""

import functools
import weakref
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.parameter import (
    BlockQuantScaleParameter,
    ChannelQuantScaleParameter,
    ModelWeightParameter,
    PerTensorScaleParameter,
)
from vllm.model_executor.utils import copy_weight_
from vllm.utils.torch_utils import direct_register_custom_op

from moeyard import PackedWeight, gemm, quantize
from moeyard.formats.numbers import HALF_FORMATS, MX_BLOCK
from moeyard.integrations.vllm.matrix import REPLACED, Matrix, checked, join_rows, rounded_rows, with_columns
from moeyard.integrations.vllm.schemes import scheme_of
from moeyard.integrations.vllm.serving import Serving
from moeyard.integrations.vllm.storage import Scheme
from moeyard.runtime.arithmetic import round_up

MOST_EXPECTED_ROWS = 4096  # more rows take the same kernel

# A compiled graph is kept on disk and holds no objects, so its operator finds the layer by its weight.
_by_address: "weakref.WeakValueDictionary[int, MoeyardLinearMethod]" = weakref.WeakValueDictionary()


def method_for(serving: Serving, config: Any, layer: Any) -> "MoeyardLinearMethod":
    return MoeyardLinearMethod(scheme_of(serving, config, layer, layer.prefix))


def take_loaded(layer: Any, kind: "type[MoeyardLinearMethod] | None" = None) -> None:
    """Packs a 16-bit layer that vLLM has loaded. Its reloads then come to our method."""
    method = layer.quant_method = (kind or MoeyardLinearMethod)(
        Scheme(HALF_FORMATS[layer.weight.dtype], None)
    )
    method._rows, method.columns = layer.weight.shape
    method.matrix, method.padding = Matrix(method.scheme, [method._rows]), (0, 0)
    method.process_weights_after_loading(layer)


def joined(layers: list[Any]) -> PackedWeight:
    """The rows of all these layers as one weight. From now on each layer's own weight is a part of that."""
    if len(layers) == 1:
        return layers[0].quant_method.matrix.packed
    whole, parts = join_rows([layer.quant_method.matrix.packed for layer in layers])
    for layer, part in zip(layers, parts, strict=True):
        del _by_address[layer.weight.data_ptr()]
        layer.quant_method.matrix.hold(layer, part)
        _by_address[layer.weight.data_ptr()] = layer.quant_method
    return whole


@register_weight_loader_v2_supported_method
class MoeyardLinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self.uses_meta_device = scheme.online_rule is not None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._rows, own = sum(output_partition_sizes), input_size_per_partition
        layer.logical_widths = output_partition_sizes
        layer.input_size_per_partition, layer.output_size_per_partition = own, self._rows
        block_rows = self.scheme.record.block_rows
        # A last block may be short, if no other rank has the rest of it.
        inner_parts = output_partition_sizes[: -1 if self._rows == output_size else None]
        if any(rows % block_rows for rows in inner_parts):
            self.scheme = self.scheme._replace(format="fp8_group")
        format, self.matrix = self.scheme.record, Matrix(self.scheme, output_partition_sizes)
        if format.has_fp32_block_scales and not self.uses_meta_device:
            layer.weight_block_size = [format.block_rows, format.block]  # vLLM's loaders read it

        # A shard that cuts blocks holds them whole, and its input gets zeros for the rest of them.
        start = layer.tp_rank * own if own < input_size else 0
        block = 1 if self.uses_meta_device else format.block or 1
        held = range(start - start % block, min(round_up(start + own, block), input_size))
        self.columns = round_up(len(held), MX_BLOCK)
        self.padding = start - held.start, self.columns - (start - held.start) - own
        window = held if own % block and own < input_size else None
        for name, tensor in self.matrix.stored_tensors((), len(held), params_dtype).items():
            loader = attributes["weight_loader"]
            if self.scheme.is_stored_quantized:
                loader = _loader(layer, self.scheme, name, loader, block_rows // format.block_rows, window)
            layer.register_parameter(
                name, _parameter_class(self.scheme, name)(data=tensor, weight_loader=loader)
            )
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.matrix.is_packed(layer):
            self.matrix.pack(layer, with_columns(self.matrix.stored(layer), self.columns))
            _by_address[layer.weight.data_ptr()] = self
        # DeepSeek-V3's first projection goes past its method if it saw a 16-bit weight as it was built.
        layer._use_min_latency_gemm = False

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if any(self.padding):
            rows = torch.nn.functional.pad(rows, self.padding)
        y = torch.ops.vllm.moeyard_linear(rows, layer.weight, bias, self._rows)
        return y.view(*x.shape[:-1], self._rows)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """It runs inside the operator, so a compiled graph keeps no choice that follows the count of rows."""
        assert self.matrix.packed is not None
        rows = min(rounded_rows(len(x)), MOST_EXPECTED_ROWS)
        format = self.scheme.activation_format(rows)
        return gemm(
            x if format is None else quantize(x, format),
            self.matrix.packed,
            bias=None if bias is None else bias.data,
            expected_rows=rows,
            out_dtype=x.dtype,
            batch_invariant=self.scheme.batch_invariant,
        )


def _parameter_class(scheme: Scheme, name: str) -> Any:
    """It tells vLLM's loaders how to cut the tensor into shards, and how to join a fused layer's parts."""
    if name in scheme.scalar_names:
        return PerTensorScaleParameter
    if name == scheme.scale_name and scheme.record.has_row_scale:
        return functools.partial(ChannelQuantScaleParameter, output_dim=0)
    is_block_scale = name == scheme.scale_name and scheme.record.block_rows > 1
    kind = BlockQuantScaleParameter if is_block_scale else ModelWeightParameter
    return functools.partial(kind, input_dim=1, output_dim=0)


def _loader(layer: Any, scheme: Scheme, name: str, original: Any, repeats: int, window: range | None) -> Any:
    """vLLM's loader for one tensor. Each stored scale serves `repeats` rows, and `window` has our columns."""
    format, full_name = scheme.record, f"{layer.prefix}.{name}"
    most_rows, columns = layer.output_size, layer.input_size
    is_scales = name == scheme.scale_name and not scheme.is_per_tensor
    weak_original = weakref.WeakMethod(original)  # vLLM keeps loaders for as long as their layer lives

    def load(param: torch.Tensor, loaded_weight: torch.Tensor, *shard: Any, **named: Any) -> None:
        loaded = checked(scheme, full_name, param, loaded_weight, columns)
        if is_scales and format.has_row_scale:
            loaded = loaded.reshape(-1, 1)
        elif is_scales and repeats > 1:
            loaded = loaded.repeat_interleave(repeats, dim=0)[:most_rows]
        if window is None or name in scheme.scalar_names:
            weak_original()(param, loaded, *shard, **named)  # type: ignore[misc]
            return
        first = format.scale_width(window.start) if is_scales else window.start * loaded.shape[1] // columns
        copy_weight_(param.data, loaded.narrow(1, first, param.shape[1]))

    return load


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, width: int) -> torch.Tensor:
    if (method := _by_address.get(weight.data_ptr())) is None:
        raise RuntimeError(REPLACED)
    return method.multiply(x, bias)


def _empty_result(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, width: int
) -> torch.Tensor:
    return x.new_empty(x.shape[0], width)


direct_register_custom_op("moeyard_linear", _linear, fake_impl=_empty_result)
