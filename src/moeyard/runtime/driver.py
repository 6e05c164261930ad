"""The CUDA driver API, with its status codes turned into exceptions."""

from typing import Any

from cuda.bindings import driver as cu

__all__ = ["checked", "cu"]


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status: None, one value or a tuple."""
    if result[0] != cu.CUresult.CUDA_SUCCESS:
        _, text = cu.cuGetErrorString(result[0])
        raise RuntimeError(f"CUDA driver error {result[0].name}: {text.decode()}")
    return result[1] if len(result) == 2 else result[1:] or None
