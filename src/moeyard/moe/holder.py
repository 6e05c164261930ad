"""Makes a packed weight part of a torch module."""

from collections.abc import Callable
from typing import Any, Self

import torch

from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.weight import PackedWeight, Weight, pack_weight
from moeyard.runtime.checks import HALF_DTYPES, check_tensor

_STORED_NAMES = ("data", "scales", "global_scale")
_BUFFERS = ("packed_data", "packed_scales", "packed_row_tops", "packed_global_scales")


class WeightHolder(torch.nn.Module):
    """Its buffers are the packed bytes, and its state_dict has the unpacked weight.

    That is `data`, with `scales` and `global_scale` if the format has them. Loading writes in place, and
    moving the module repacks. Casting the module leaves the weight as it is, a 16-bit one too.
    """

    packed: PackedWeight

    def __init__(self, packed: PackedWeight) -> None:
        super().__init__()
        self._hold(packed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _STORED_NAMES:  # as `torch.func.functional_call` does with a state_dict
            raise AttributeError(f"{name} is packed, and cannot be replaced; use load_state_dict")
        if name == "packed":
            self._hold(value)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return repr(self.packed)

    def stored_in(self, state_dict: dict[str, Any], prefix: str) -> Weight:
        parts = {name: state_dict[f"{prefix}{name}"] for name in self._stored_names()}
        plain: Weight
        if self.packed.record.scale is None:
            plain = check_tensor("data", parts["data"], dtypes=HALF_DTYPES)
        else:
            plain = QuantizedTensor(**parts, format=self.packed.format)
        if plain.shape != self.packed.shape:
            raise ValueError(f"data holds shape {list(plain.shape)}; expected {list(self.packed.shape)}")
        return plain

    def _stored_names(self) -> tuple[str, ...]:
        if (record := self.packed.record).scale is None:
            return ("data",)
        return _STORED_NAMES if record.has_global_scale else ("data", "scales")

    def _hold(self, packed: PackedWeight) -> None:
        super().__setattr__("packed", packed)  # type: ignore[arg-type]
        for name, tensor in zip(_BUFFERS, packed.tensors, strict=False):
            self.register_buffer(name, tensor, persistent=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._hold(self.packed.to(fn(torch.empty(0, dtype=torch.uint8, device=self.packed.device)).device))
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the weight is packed anew, and the buffers must be that copy's.
        return super().__getstate__() | {"_buffers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self.packed)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        plain = self.packed.unpack()
        for name in self._stored_names():
            destination[f"{prefix}{name}"] = getattr(plain, name)  # a plain tensor's `data` is itself

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [f"{prefix}{name}" for name in self._stored_names()]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        if missing := [key for key in keys if key not in state_dict]:
            missing_keys += missing
            return
        try:
            plain = self.stored_in(state_dict, prefix)
            if assigns(local_metadata):
                self._hold(pack_weight(plain.to(self.packed.device)))
            else:
                self.packed.update(plain)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")


class MirroredHolder(WeightHolder):
    """Also has the weight as the tensor `plain`, which follows every load, update and cast."""

    plain: torch.Tensor

    def __init__(self, packed: PackedWeight, dtype: torch.dtype) -> None:
        self._dtype = dtype
        super().__init__(packed)

    def _hold(self, packed: PackedWeight) -> None:
        if (
            hasattr(self, "packed")
            and packed.record is not self.packed.record
            and packed.record.scale is None
        ):
            self._dtype = packed.record.data_dtype  # an assigned tensor brings its dtype, as in any module
        super()._hold(packed)
        self.register_buffer("plain", packed.mirrored(self._dtype), persistent=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(self.plain.new_empty(0)).dtype
        return super()._apply(fn, recurse)


def assigns(local_metadata: dict[str, Any]) -> bool:
    """Whether `load_state_dict` was given `assign=True`."""
    return bool(local_metadata.get("assign_to_params_buffers"))
