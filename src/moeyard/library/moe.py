"""The operators `route` and `swiglu`."""

from typing import Any

import torch
from torch import Tensor

from moeyard.formats.encode import empty_quantized
from moeyard.formats.tensor import QuantizedTensor
from moeyard.library.define import operator
from moeyard.moe.api import route, swiglu
from moeyard.moe.spec import Rows
from moeyard.runtime.entry import traced_form
from moeyard.runtime.watch import tensors_in


def _fake_routing(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@operator("route", fake=_fake_routing)
def _route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    bias: Tensor | None,
    groups: int,
    top_groups: int | None,
    normalize: bool,
    scale: float,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    choice: dict[str, Any] = {"scoring": scoring, "bias": bias, "groups": groups, "top_groups": top_groups}
    return route(logits, top_k, **choice, normalize=normalize, scale=scale, backend=backend)


@traced_form(route)
def _traced_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    return _route(logits, top_k, scoring, bias, groups, top_groups, normalize, scale, backend)


def _fake_activation(h: Tensor, out_format: str | None, *_: Any) -> list[Tensor]:
    shape = (*h.shape[:-1], h.shape[-1] // 2)
    result = h.new_empty(shape) if out_format is None else empty_quantized(shape, out_format, h.device)
    return list(tensors_in(result))


@operator("swiglu", fake=_fake_activation)
def _swiglu(
    h: Tensor,
    out_format: str | None,
    activation: str,
    limit: float | None,
    counts: Tensor | None,
    backend: str | None,
) -> list[Tensor]:
    """Returns the values, or with `out_format` the data and the scales."""
    result = swiglu(
        h, out_format=out_format, activation=activation, limit=limit, counts=counts, backend=backend
    )
    return list(tensors_in(result))


@traced_form(swiglu)
def _traced_swiglu(
    h: Tensor,
    *,
    out_format: str | None = None,
    activation: str = "swiglu",
    limit: float | None = None,
    counts: Tensor | None = None,
    backend: str | None = None,
) -> Rows:
    parts = _swiglu(h, out_format, activation, limit, counts, backend)
    return parts[0] if out_format is None else QuantizedTensor(parts[0], parts[1], out_format)
