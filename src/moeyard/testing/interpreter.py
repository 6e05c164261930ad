"""Repairs Triton's interpreter, so that tests without a GPU compute what a GPU would.

The interpreter holds bf16 and fp8 values as numpy integers. Left alone it adds and multiplies those
integers, truncates where a GPU rounds, and loses NaN. Here such values pass through torch instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The floats that numpy lacks, by Triton's name for each.
_NARROW = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_STORAGE = {1: torch.uint8, 2: torch.uint16}


@functools.cache
def install() -> None:
    """Patches the interpreter for the whole process. Calling it again does nothing."""
    builder = InterpreterBuilder
    builder.create_fma = _rounding_once(builder.create_fma)
    for name in ("binary_op", "unary_op", "create_fma", "create_clampf"):
        setattr(builder, name, _computed_in_fp32(getattr(builder, name)))
    builder.cast_impl = _with_exact_casts(builder.cast_impl)
    builder.create_fp_to_fp = _with_exact_casts(builder.create_fp_to_fp)
    builder.create_dot = _summed_in_float64(builder.create_dot)
    builder.create_ashr = _leaving_operands_alone(builder.create_ashr)
    builder.get_bf16 = lambda self, value: _narrowed(self.get_fp32(value), tl.bfloat16)
    builder.create_fneg = lambda self, value: self.unary_op(value, np.negative)
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)
    interpreter._patch_lang_tensor = _with_scalar_indexing(interpreter._patch_lang_tensor)
    if decode := getattr(interpreter, "_mxfp_value_handle_to_float32", None):  # serves `dot_scaled`
        interpreter._mxfp_value_handle_to_float32 = _with_exact_elements(decode)
    # A GPU overflows and makes NaN in silence.
    executor = interpreter.GridExecutor
    executor.__call__ = np.errstate(all="ignore")(executor.__call__)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _NARROW


def _widened(value: Any) -> Any:
    """A narrow float as fp32, and anything else as it is."""
    if not _is_narrow(value):
        return value
    bits = torch.from_numpy(np.array(value.data, order="C"))
    return TensorHandle(bits.view(_NARROW[value.dtype.scalar.name]).float().numpy(), tl.float32)


def _narrowed(value: TensorHandle, dtype: Any) -> TensorHandle:
    target = _NARROW[dtype.name]
    wide = torch.from_numpy(np.array(value.data, dtype=np.float32, order="C"))
    if target.itemsize == 1:  # GPUs saturate on the way to fp8
        wide = wide.clamp(-torch.finfo(target).max, torch.finfo(target).max)
    return TensorHandle(wide.to(target).view(_STORAGE[target.itemsize]).numpy(), dtype)


def _computed_in_fp32(operation: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def repaired(self: Any, first: TensorHandle, *others: Any) -> TensorHandle:
        result = operation(self, _widened(first), *map(_widened, others))
        if result.data.dtype == np.bool_:  # a comparison, which would keep the type of its operands
            return TensorHandle(result.data, tl.int1)
        return _narrowed(result, first.dtype.scalar) if _is_narrow(first) else result

    return repaired


def _rounding_once(fma: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    """Triton 3.6 rounds the product too. In float64 it is exact."""

    def repaired(self: Any, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        if z.data.dtype != np.float32:
            return fma(self, x, y, z)
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(np.float32), tl.float32)

    return repaired


def _with_exact_casts(cast: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def repaired(self: Any, value: TensorHandle, to: Any, *rounding: Any) -> TensorHandle:
        if any(getattr(mode, "name", None) == "RTZ" for mode in rounding):
            return cast(self, value, to, *rounding)
        if to.scalar.name in _NARROW:
            return _narrowed(_widened(value), to.scalar)
        if _is_narrow(value):
            return TensorHandle(_widened(value).data.astype(interpreter._get_np_dtype(to)), to.scalar)
        return cast(self, value, to, *rounding)

    return repaired


def _summed_in_float64(dot: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    """BLAS sums in an order that depends on a row's place in the tile, and tensor cores do not."""

    def repaired(
        self: Any, left: TensorHandle, right: TensorHandle, total: TensorHandle, *options: Any
    ) -> TensorHandle:
        if total.data.dtype != np.float32:
            return dot(self, _widened(left), _widened(right), total, *options)
        product = _widened(left).data.astype(np.float64) @ _widened(right).data.astype(np.float64)
        return TensorHandle((product + total.data).astype(np.float32), tl.float32)

    return repaired


def _with_exact_elements(decode: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda value: _widened(value).data if _is_narrow(value) else decode(value)


def _leaving_operands_alone(shift: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    return lambda self, value, amount: shift(self, value.clone(), amount.clone())


def _with_scalar_indexing(patch: Callable[..., None]) -> Callable[..., None]:
    """Triton 3.6 takes int() of a one-element array for a loop bound, which numpy 2.4 refuses."""

    def repaired(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return repaired
