"""One weight of a vLLM layer: first the parameters that a checkpoint fills, and then its packed form."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from moeyard import PackedWeight, QuantizedTensor, pack_weight, quantize
from moeyard.formats.elements import INT4
from moeyard.formats.numbers import MX_BLOCK, Format, decode_e8m0
from moeyard.integrations.vllm.storage import SHAPE_NAME, Scheme
from moeyard.matmul.layouts import STRIP_ROWS, Storage
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.weight import Weight
from moeyard.runtime.arithmetic import round_up

REPLACED = "a weight that moeyard has packed was replaced; load new weights with vLLM's reload_weights"
# vLLM looks for a `weight`, and takes one of bytes as opaque.
_PACKED_NAMES = ("weight", "packed_scales", "row_tops", "global_scales")


class Matrix:
    packed: PackedWeight | None = None

    def __init__(self, scheme: Scheme, parts: Sequence[int], prefix: str = "") -> None:
        """`parts` has the rows of each of the checkpoint's matrices that this one joins."""
        self._scheme, self._parts, self._prefix = scheme, parts, prefix

    def stored_tensors(
        self, experts: tuple[int, ...], columns: int, dtype: torch.dtype
    ) -> dict[str, torch.Tensor]:
        """What the loader fills, by the checkpoint's names and in the shapes that vLLM's loaders expect."""
        scheme, format = self._scheme, self._scheme.record
        *rows, _ = shape = *experts, sum(self._parts), columns
        if scheme.online_rule:  # they get their memory only while their layer loads
            return {scheme.data_name: torch.empty(shape, dtype=dtype, device="meta")}
        word = torch.int32 if format.element is INT4 else format.data_dtype
        tensors = {
            scheme.data_name: torch.zeros(*rows, format.data_width(columns) // word.itemsize, dtype=word)
        }
        if format.scale is not None:
            tensors[scheme.scale_name] = torch.zeros(format.scale_shape(shape), dtype=format.scale_dtype)
        scalars = experts if experts and len(self._parts) == 1 else (*experts, len(self._parts))
        return tensors | {name: torch.zeros(scalars, dtype=torch.float32) for name in scheme.scalar_names}

    def is_packed(self, layer: Any) -> bool:
        """vLLM may ask twice for a layer to be processed. A reload gives it stored parameters again."""
        return hasattr(layer, f"{self._prefix}row_tops")

    def stored(self, layer: Any) -> Weight:
        """The loaded weight. Values that are to be quantized are padded to whole blocks first."""
        scheme = self._scheme

        def loaded(name: str) -> torch.Tensor:
            values = getattr(layer, self._prefix + name).data
            return self._for_each_row(values, data.shape[:-2]) if name in scheme.scalar_names else values

        data = loaded(scheme.data_name)
        if rule := scheme.online_rule:
            return quantize(padded(data, -1, round_up(data.shape[-1], MX_BLOCK)), scheme.format, rule=rule)
        if scheme.record.scale is None:
            return data
        factors = loaded(scheme.global_scale_name) if scheme.global_scale_name else None
        if factors is not None and scheme.global_scale_divides:
            factors = factors.reciprocal().masked_fill(factors == 0, 0)  # nothing is loaded into padding
        codes, scales = data.view(torch.uint8), loaded(scheme.scale_name)
        return QuantizedTensor(codes, scales, scheme.record.name, global_scale=factors)

    def pack(self, layer: Any, weight: Weight) -> PackedWeight:
        """A reload writes in place, since graphs hold the addresses."""
        if self.packed is None:
            return self.hold(layer, pack_weight(weight))
        self.packed.update(weight)
        return self.hold(layer, self.packed)

    def hold(self, layer: Any, packed: PackedWeight) -> PackedWeight:
        """Its tensors take the place of the layer's parameters."""
        self.packed = packed
        for name in (self._scheme.data_name, self._scheme.scale_name, *self._scheme.scalar_names):
            if hasattr(layer, self._prefix + name):
                delattr(layer, self._prefix + name)
        # As parameters they are counted as weights, and load balancing moves their experts between ranks.
        data, *others = packed.tensors
        if packed.record.scale is None:  # so that arithmetic on each value does what it would unpacked
            data = data.view(packed.record.data_dtype)
        for name, tensor in zip(_PACKED_NAMES, (data, *others), strict=False):
            if tensor.numel():
                layer.register_parameter(self._prefix + name, torch.nn.Parameter(tensor, requires_grad=False))
        return packed

    def check_held(self, layer: Any) -> None:
        if torch.compiler.is_compiling():  # a traced tensor has no address; vLLM traces experts only on CPUs
            return
        assert self.packed is not None
        if layer._parameters[f"{self._prefix}weight"].data_ptr() != self.packed.storage.data.data_ptr():
            raise RuntimeError(REPLACED)

    def _for_each_row(self, scalars: torch.Tensor, experts: torch.Size) -> torch.Tensor:
        by_part = scalars.reshape(*experts, len(self._parts), 1)
        return by_part.repeat_interleave(torch.tensor(self._parts, device=scalars.device), dim=-2)


def can_join(upper_rows: int, upper: Format, lower: Format) -> bool:
    """Every layout keeps whole strips and blocks of rows in their order, along each tensor's second axis."""
    return upper is lower and upper_rows % math.lcm(STRIP_ROWS, upper.block_rows) == 0


def join_rows(weights: Sequence[PackedWeight]) -> tuple[PackedWeight, list[PackedWeight]]:
    """One weight with the rows of all, and each of them again as a view of it. Ask `can_join` first."""
    first, scale_range = weights[0], functools.reduce(ScaleRange.union, [w.scale_range for w in weights])

    def weight_of(rows: int, tensors: Sequence[torch.Tensor]) -> PackedWeight:
        return _like(first, (rows, first.shape[1]), tensors, scale_range)

    alike = list(zip(*(weight.tensors for weight in weights), strict=True))
    whole = weight_of(sum(weight.shape[0] for weight in weights), [torch.cat(each, dim=1) for each in alike])
    views = [
        tensor.split([part.shape[1] for part in parts], dim=1)
        for tensor, parts in zip(whole.tensors, alike, strict=True)
    ]
    return whole, [weight_of(weight.shape[0], own) for weight, *own in zip(weights, *views, strict=True)]


def with_more_experts(weight: PackedWeight, count: int) -> tuple[PackedWeight, PackedWeight]:
    """A copy that ends with `count` experts of zeros, and the weight again as a view of it."""
    experts, *matrix = weight.shape
    tensors = [torch.cat((each, each.new_zeros(count, *each.shape[1:]))) for each in weight.tensors]
    whole = _like(weight, (experts + count, *matrix), tensors, weight.scale_range)
    return whole, _like(weight, weight.shape, [each[:experts] for each in tensors], weight.scale_range)


def _like(
    weight: PackedWeight, shape: Sequence[int], tensors: Sequence[torch.Tensor], scale_range: ScaleRange
) -> PackedWeight:
    data, scales, tops, *factors = tensors
    storage = Storage(data, scales)
    return PackedWeight(weight.record, torch.Size(shape), weight.layout, storage, tops, scale_range, *factors)


def checked(
    scheme: Scheme, name: str, param: torch.Tensor, loaded: torch.Tensor, columns: int
) -> torch.Tensor:
    """A checkpoint's tensor, as `param` takes it. vLLM's loaders would cast any dtype without a word.

    `name` ends in the checkpoint's name for it, and `columns` is the width of the whole matrix.
    """
    if name.endswith(SHAPE_NAME):
        if (stored := int(loaded[-1])) != columns:
            raise ValueError(f"{name} gives {stored} columns, but the model's config gives {columns}")
        return loaded[-1]
    format, is_scales = scheme.record, name.endswith(scheme.scale_name)
    if loaded.dtype == param.dtype or not (is_scales or name.endswith(scheme.data_name)):
        return loaded
    if param.dtype == torch.float32:  # it holds any scale, of which a byte is a power of two
        return decode_e8m0(loaded) if loaded.dtype == torch.uint8 else loaded.float()
    if param.dtype == torch.uint8:
        fits = loaded.itemsize == 1
    elif is_scales:
        fits = loaded.is_floating_point() and torch.equal(loaded.to(param.dtype).float(), loaded.float())
    else:  # vLLM gives the parameter 16 bits in a layer that it dequantizes
        fits = param.itemsize == 2
    if not fits:
        raise ValueError(
            f"{name} is {loaded.dtype}, and does not fit the {param.dtype} of the config's {format.name}; "
            "mend the config, or leave experts and linear out of MOEYARD_VLLM"
        )
    return loaded


def size_step(scheme: Scheme) -> int:
    """A run of columns that starts at a multiple of this cuts no block."""
    return math.lcm(MX_BLOCK, scheme.record.block or 1)


def padded(tensor: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    """With zeros at the end of `axis`. With a scale of such bytes, they are zeros in every format.

    It must not call `copy_`: vLLM counts what a loader copies, and ends a layer's load when that fills it.
    """
    if (own := tensor.shape[axis]) >= length:
        return tensor
    later_axes = tensor.dim() - 1 - axis % tensor.dim()
    return torch.nn.functional.pad(tensor, (0, 0) * later_axes + (0, length - own))


def with_columns(weight: Weight, columns: int) -> Weight:
    if isinstance(weight, torch.Tensor):
        return padded(weight, -1, columns)
    data = padded(weight.data, -1, weight.record.data_width(columns))
    scales = padded(weight.scales, -1, weight.record.scale_width(columns))
    return QuantizedTensor(data, scales, weight.format, global_scale=weight.global_scale)


def rounded_rows(rows: int) -> int:
    """Up to the next of eight sizes in each doubling. As a hint it leaves few kernels to warm up."""
    return round_up(rows, 1 << max(rows.bit_length() - 4, 0))
