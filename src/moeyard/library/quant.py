"""The operator `quantize`."""

from typing import Any

from torch import Tensor

from moeyard.formats.encode import empty_quantized
from moeyard.formats.tensor import QuantizedTensor
from moeyard.library.define import operator
from moeyard.quant.api import quantize
from moeyard.runtime.entry import traced_form


def _fake(x: Tensor, format: str, *_: Any) -> tuple[Tensor, Tensor]:
    result = empty_quantized(x.shape, format, x.device)
    return result.data, result.scales


@operator("quantize", fake=_fake)
def _quantize(x: Tensor, format: str, rule: str, backend: str | None) -> tuple[Tensor, Tensor]:
    result = quantize(x, format, rule=rule, backend=backend)
    return result.data, result.scales


@traced_form(quantize)
def _traced(x: Tensor, format: str, *, rule: str = "floor", backend: str | None = None) -> QuantizedTensor:
    data, scales = _quantize(x, format, rule, backend)
    return QuantizedTensor(data, scales, format)
