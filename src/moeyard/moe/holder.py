"""Makes a packed weight part of a torch module."""

from collections.abc import Callable
from typing import Any, Self

import torch

from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.weight import PackedWeight, pack_weight


class WeightHolder(torch.nn.Module):
    """Moving the module repacks the weight, and its state_dict has the unpacked `data` and `scales`."""

    def __init__(self, packed: PackedWeight) -> None:
        super().__init__()
        self.packed = packed

    def extra_repr(self) -> str:
        return repr(self.packed)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.packed = self.packed.to(fn(torch.empty(0, dtype=torch.uint8, device=self.packed.device)).device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        plain = self.packed.unpack()
        destination[f"{prefix}data"], destination[f"{prefix}scales"] = plain.data, plain.scales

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
        keys = (f"{prefix}data", f"{prefix}scales")
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        if missing := [key for key in keys if key not in state_dict]:
            missing_keys += missing
            return
        try:
            plain = QuantizedTensor(state_dict[keys[0]], state_dict[keys[1]], self.packed.format)
            if plain.shape != self.packed.shape:
                raise ValueError(f"data holds shape {list(plain.shape)}; expected {list(self.packed.shape)}")
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")
            return
        self.packed = pack_weight(plain.to(self.packed.device))
