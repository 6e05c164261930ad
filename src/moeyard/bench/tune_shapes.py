"""The GEMM shapes that `moeyard tune` and `moeyard explain` work on."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from moeyard.bench.gemm_shapes import DEEPSEEK, GPT_OSS, spread
from moeyard.formats.numbers import FORMATS, MX_BLOCK
from moeyard.matmul.api import MAX_ROWS, resolve_backend
from moeyard.matmul.layouts import STRIP_ROWS, layout_for
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.selection import GEMM
from moeyard.matmul.space import Grouping, Output, Problem
from moeyard.matmul.weight import MAX_EXPERTS, MAX_K, MAX_N
from moeyard.runtime.checks import check_choice
from moeyard.runtime.device import DeviceInfo, device_info
from moeyard.select.selector import Selector
from moeyard.testing.gemm import ACTIVATION_FORMATS

_EXPERT_FAMILIES = (*DEEPSEEK, *GPT_OSS, (1536, 2048), (2048, 768))
_DENSE_FAMILIES = (*_EXPERT_FAMILIES, (2112, 7168), (24576, 1536), (7168, 16384), (4096, 4096), (32768, 512))
_GATED_FAMILIES = _EXPERT_FAMILIES[::2]  # each model's first matrix
_DENSE_ROWS = (1, 8, 16, 40, 64, 128, 300, 1024, 4096)
_EXPERT_ROWS = (2, 12, 32, 100, 256)


class Shape(NamedTuple):
    rows: int  # expected, for each expert
    n: int
    k: int
    experts: int = 1
    grouping: Grouping = "dense"
    capacity: int = 0  # rows of the buffer, or of one expert's with counts; 0 for just enough
    uneven: bool = False
    a_format: str = "bf16"
    w_format: str = "mxfp4"
    output: Output = "plain"
    gathered: bool = False

    @property
    def selector(self) -> Selector[Any, Any]:
        return GEMM

    @property
    def family(self) -> str:
        return f"{self.n},{self.k}"

    @property
    def counts(self) -> list[int]:
        return spread(self.rows, self.experts) if self.uneven else [self.rows] * self.experts

    @property
    def needed_rows(self) -> int:
        return max(self.counts) if self.grouping == "counts" else sum(self.counts)

    def problem(self, info: DeviceInfo) -> Problem:
        """With a bf16 result, and weights whose scales are ordinary."""
        m = self.capacity or self.needed_rows
        formats = self.a_format, self.w_format, torch.bfloat16, layout_for(info.arch).name, ScaleRange()
        sizes = m, self.n, self.k, self.experts, self.grouping, self.rows
        return Problem(*sizes, *formats, False, self.output, self.gathered)

    def backend(self, device: torch.device, named: str | None) -> str:
        return resolve_backend(self.problem(device_info(device)), device, named)

    def __str__(self) -> str:
        text = f"{self.a_format} x {self.w_format}, {self.rows} x {self.n} x {self.k}"
        text += ", gathered" * self.gathered + ", gated" * (self.output == "gated")
        if self.grouping != "dense":
            text += f", {self.experts} {'uneven ' * self.uneven}experts by {self.grouping}"
        return text + (f" in {self.capacity} rows" if self.capacity else "")


def parse_sizes(text: str) -> list[int]:
    """Empty unless `text` is whole numbers between commas."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        return []


def parse_shape(
    text: str,
    a_format: str = "bf16",
    w_format: str = "mxfp4",
    capacity: int | None = None,
    gated: bool = False,
    gathered: bool = False,
) -> Shape:
    """`M,N,K` is dense. `M,N,K,E` is grouped by offsets, or by counts if there is a capacity."""
    _check_formats(a_format, w_format, gathered)
    sizes, gated = parse_sizes(text), gated or gathered
    if len(sizes) not in (3, 4) or min(sizes) < 1 or sizes[2] % MX_BLOCK:
        raise ValueError(
            f"the shape is {text!r}; expected M,N,K or M,N,K,EXPERTS, "
            f"all positive, with K a multiple of {MX_BLOCK}"
        )
    rows, n, k, experts = (*sizes, 1)[:4]
    if n > MAX_N or k > MAX_K or experts > MAX_EXPERTS or experts * max(rows, capacity or 0) > MAX_ROWS:
        raise ValueError(
            f"the shape is {text!r}; the limits are N {MAX_N}, K {MAX_K}, {MAX_EXPERTS} experts "
            f"and {MAX_ROWS} rows in all"
        )
    if capacity is not None and (len(sizes) == 3 or capacity < rows):
        raise ValueError(f"--capacity is {capacity}; it needs a shape with experts, and at least M rows")
    if gated and n % (2 * STRIP_ROWS):
        raise ValueError(f"N is {n}; a gated product needs a multiple of {2 * STRIP_ROWS}")
    grouping: Grouping = "dense" if len(sizes) == 3 else "counts" if capacity else "offsets"
    if gathered and grouping != "offsets":
        raise ValueError("--gathered needs a shape with experts, and no --capacity")
    kind = a_format, w_format, _output(gated), gathered
    return Shape(rows, n, k, experts, grouping, capacity or 0, False, *kind)


def standard_shapes(
    info: DeviceInfo,
    a_format: str = "bf16",
    w_format: str = "mxfp4",
    gated: bool = False,
    gathered: bool = False,
) -> Iterator[Shape]:
    """Even and uneven routing, and full and mostly empty buffers. They are tiny for the interpreter."""
    _check_formats(a_format, w_format, gathered)
    if gathered:
        shapes = standard_shapes(info, a_format, w_format, gated=True)
        yield from (shape._replace(gathered=True) for shape in shapes if shape.grouping == "offsets")
        return
    tiny = ((64, 128), (64, 256))
    dense = (_GATED_FAMILIES if gated else _DENSE_FAMILIES, _DENSE_ROWS) if info.is_gpu else (tiny, (3,))
    grouped = (_GATED_FAMILIES if gated else _EXPERT_FAMILIES, _EXPERT_ROWS) if info.is_gpu else (tiny, (3,))
    experts = 32 if info.is_gpu else 2
    kind: dict[str, Any] = {"a_format": a_format, "w_format": w_format, "output": _output(gated)}
    for (n, k), rows in itertools.product(*dense):
        yield Shape(rows, n, k, **kind)
    for (n, k), rows in itertools.product(*grouped):
        even = Shape(rows, n, k, experts, "offsets", **kind)
        yield even
        yield even._replace(uneven=True)
        yield even._replace(uneven=True, capacity=4 * experts * rows)
        yield even._replace(uneven=True, experts=max(2, experts // 4), grouping="counts", capacity=8 * rows)


def _output(gated: bool) -> Output:
    return "gated" if gated else "plain"


def _check_formats(a_format: str, w_format: str, gathered: bool) -> None:
    if gathered and a_format != "bf16" and (a_format not in ("fp16", "fp8_row") or w_format != "mxfp4"):
        raise ValueError("--gathered takes bf16 activations, or fp16 or fp8_row ones with mxfp4 weights")
    check_choice("--a-format", a_format, ACTIVATION_FORMATS)
    check_choice("--w-format", w_format, tuple(FORMATS))
