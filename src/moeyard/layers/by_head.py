"""`gemm_by_head`: the op and its torch backend."""

from collections.abc import Sequence
from typing import Any

import torch

from moeyard.formats.encode import empty_quantized
from moeyard.formats.tensor import QuantizedTensor, values_of
from moeyard.layers.spec import check_out_format
from moeyard.matmul.api import MAX_ROWS, Activations
from moeyard.matmul.weight import MAX_N, Weight
from moeyard.quant.api import quantize
from moeyard.runtime.checks import HALF_DTYPES, check_choice, check_limit, check_shape, check_tensor
from moeyard.runtime.device import why_before_hopper
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan

MOST_HEADS = 1024


def _empty_result(a: torch.Tensor, w: Weight, out_format: str | None = None, **_: Any) -> Activations:
    shape = a.shape[0], w.shape[0] * w.shape[1]
    return a.new_empty(shape) if out_format is None else empty_quantized(shape, out_format, a.device)


@op(
    "layers",
    empty_results=_empty_result,
    samples=imported_on_use("moeyard.layers.samples:gemm_by_head_samples"),
    compare=imported_on_use("moeyard.layers.samples:compare_rows"),
)
def gemm_by_head(
    plan: Plan, a: torch.Tensor, w: Weight, *, out_format: str | None = None, backend: str | None = None
) -> Any:
    """`a[:, h] @ w[h].T` for each head, side by side: [tokens, heads * N].

    `a` is [tokens, heads, K] in bf16 or fp16. `w` is [heads, N, K] in that dtype, or in "fp8_block", whose
    values are rounded to it. With `out_format` the result is `quantize`d.
    """
    heads, n, k = check_head_weight("w", w).shape
    check_tensor("a", a, shape=("tokens", heads, k), dtypes=dtypes_for(w))
    check_limit("a", len(a), "tokens", MAX_ROWS)
    check_out_format(out_format, heads * n)
    backend = plan.choose_backend("layers", backend, lambda name: why_unsupported(name, plan, w))
    if backend == "native" and len(a):
        from moeyard.layers.native import by_head as native

        out = native.launch(plan, a, w, out_format)
    else:
        out = plan.empty((len(a), heads * n), a.dtype)
        multiply_portably(plan, a, w, out.view(len(a), heads, n), backend)
    if out_format is not None and isinstance(out, torch.Tensor):
        return plan.add(quantize, out, out_format, backend=backend)
    return out


def check_head_weight(name: str, w: Weight) -> Weight:
    if isinstance(w, QuantizedTensor):
        check_choice(f"{name}'s format", w.format, ["fp8_block"])
    else:
        check_tensor(name, w, dtypes=HALF_DTYPES)
    check_shape(name, w.shape, ("heads", "N", "K"))
    if not w.shape.numel():
        raise ValueError(f"{name} has shape {list(w.shape)}; expected no empty axis")
    check_limit(name, w.shape[0], "heads", MOST_HEADS)
    check_limit(name, w.shape[:2].numel(), "rows", MAX_N)
    return w


def dtypes_for(w: Weight) -> Sequence[torch.dtype]:
    """Of the activations."""
    return HALF_DTYPES if isinstance(w, QuantizedTensor) else [w.dtype]


def why_unsupported(backend: str, plan: Plan, w: Weight) -> str | None:
    if backend != "native":
        return None
    from moeyard.layers.native import head_product

    return why_before_hopper(plan.info) or head_product.why_unsupported(w.shape[1], w.shape[2])


def multiply_portably(plan: Plan, a: torch.Tensor, w: Weight, out: torch.Tensor, backend: str) -> None:
    """On torch or Triton. `out` is [tokens, heads, N], with dense rows."""
    if backend == "torch":
        plan.compute(_reference, a, w, out)
    elif len(a):
        from moeyard.layers.triton import by_head as portable

        portable.launch(plan, plan.aligned(a), w, out)


def _reference(a: torch.Tensor, w: Weight, out: torch.Tensor) -> None:
    # In float64 the order in which BLAS adds, which follows the batch, is lost in the rounding.
    out.copy_(torch.einsum("thk,hnk->thn", a.double(), values_of(w, a.dtype).double()))
