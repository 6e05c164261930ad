"""Argument checks that the adapters share."""

import torch

from moeyard.runtime.checks import HALF_DTYPES, INDEX_DTYPES, check_tensor


def refuse_unless_default(**given_and_default: tuple[object, object]) -> None:
    """Ignoring an option that changes the result would give a wrong one in silence."""
    for name, (given, default) in given_and_default.items():
        if isinstance(given, torch.Tensor) or given != default:
            raise ValueError(f"{name} is set, but this call cannot honour it; expected {default!r}")


def check_indices(
    name: str, indices: object, shape: tuple[int | str, ...], device: torch.device
) -> torch.Tensor:
    return check_tensor(name, indices, shape=shape, dtypes=INDEX_DTYPES, device=device).contiguous()


def single_head(name: str, cache: torch.Tensor) -> torch.Tensor:
    return check_tensor(name, cache, shape=("pages", "page_size", 1, "width"))[:, :, 0]


def scale_if_fp8(tensor: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor | None:
    """Engines pass their scales whatever the dtype, and the originals' 16-bit kernels never read them."""
    return None if tensor.dtype in HALF_DTYPES else scale
