"""The GEMM shapes that `moeyard tune` and `moeyard explain` work on."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

import torch

from moeyard.bench.gemm_shapes import DEEPSEEK, GPT_OSS, spread
from moeyard.bench.sizes import check_gemm_formats, gemm_sizes
from moeyard.formats.numbers import ALL_FORMATS, check_pair, formats_for
from moeyard.matmul.api import resolve_backend
from moeyard.matmul.layouts import STRIP_ROWS, layout_for
from moeyard.matmul.routings import ROUTINGS
from moeyard.matmul.samples import ACTIVATION_FORMATS
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.selection import GEMM
from moeyard.matmul.space import Grouping, Output, Problem
from moeyard.runtime.checks import check_choice, check_int
from moeyard.runtime.device import H100, DeviceInfo, device_info
from moeyard.select.selector import Selector

# (N, K) of the experts of DeepSeek-V3, gpt-oss, Qwen3-30B, Qwen3-235B, DeepSeek-V2-Lite and GLM-4.5.
_GATED_FAMILIES = (DEEPSEEK[0], GPT_OSS[0], (1536, 2048), (3072, 4096), (2816, 2048), (3072, 5120))
_EXPERT_FAMILIES = tuple(family for n, k in _GATED_FAMILIES for family in ((n, k), (k, n // 2)))
_PROJECTIONS = (
    (2112, 7168),
    (24576, 1536),
    (7168, 16384),
    (32768, 512),
    (4096, 4096),
    (4096, 14336),
    (14336, 4096),
)
_DENSE_ROWS = (1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 400, 1024, 2048, 4096)
_EXPERT_ROWS = (2, 4, 8, 16, 24, 32, 48, 64, 128, 256, 1024)
_RANDOM_ROWS = (*_EXPERT_ROWS, 96, 192, 512)
# Experts, grouping, routing, and the buffer's rows for each expected one.
Variation = tuple[int, Grouping, str, int]
_VARIATIONS: tuple[Variation, ...] = (  # each of `_EXPERT_ROWS` takes two
    (32, "offsets", "equal", 0),
    (32, "offsets", "uneven", 0),
    (8, "counts", "uneven", 8),
    (32, "offsets", "uneven", 4),
    (8, "offsets", "uneven", 0),
)
_RANDOM_VARIATIONS: tuple[Variation, ...] = (
    (32, "offsets", "random", 0),
    (8, "offsets", "random", 0),
    (32, "offsets", "random", 4),
    (32, "offsets", "random", 0),
    (8, "counts", "random", 8),
)
_TOP_KS = (4, 8)  # the experts that a single token keeps busy


class Shape(NamedTuple):
    rows: int  # expected, for each expert
    n: int
    k: int
    experts: int = 1
    grouping: Grouping = "dense"
    capacity: int = 0  # rows of the buffer, or of one expert's with counts; 0 for just enough
    routing: str = "equal"  # as in `typical_counts`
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
    def scenario(self) -> str:
        """The one that is timed."""
        return self.routing

    @property
    def counts(self) -> list[int]:
        return spread(self.rows, self.experts, self.routing)

    @property
    def needed_rows(self) -> int:
        return max(self.counts) if self.grouping == "counts" else sum(self.counts)

    def check(self) -> None:
        """For a shape that was read from a file."""
        for name in ("rows", "n", "k", "experts", "capacity"):
            check_int(name, getattr(self, name), least=0 if name == "capacity" else 1)
        gemm_sizes(f"{self.rows},{self.n},{self.k},{self.experts}")
        check_choice("grouping", self.grouping, get_args(Grouping))
        check_choice("routing", self.routing, ROUTINGS)
        check_choice("a_format", self.a_format, ACTIVATION_FORMATS)
        check_choice("w_format", self.w_format, formats_for("weights"))
        check_pair(self.a_format, ALL_FORMATS[self.w_format], "a_format")
        check_choice("output", self.output, get_args(Output))
        check_choice("gathered", self.gathered, (False, True))

    def problem(self, info: DeviceInfo) -> Problem:
        """With a bf16 result, and weights whose scales are ordinary."""
        m = self.capacity or self.needed_rows
        formats = self.a_format, self.w_format, torch.bfloat16, layout_for(info.arch).name, ScaleRange()
        sizes = m, self.n, self.k, self.experts, self.grouping, self.rows
        return Problem(*sizes, *formats, False, self.output, self.gathered)

    def backend(self, device: torch.device, named: str | None) -> str:
        return resolve_backend(self.problem(device_info(device)), device_info(device), named)

    def __str__(self) -> str:
        text = f"{self.a_format} x {self.w_format}, {self.rows} x {self.n} x {self.k}"
        text += ", gathered" * self.gathered + ", gated" * (self.output == "gated")
        if self.grouping != "dense":
            routing = f"{self.routing} ".removeprefix("equal ")
            text += f", {self.experts} {routing}experts by {self.grouping}"
        return text + (f" in {self.capacity} rows" if self.capacity else "")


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
    sizes, gated = gemm_sizes(text, capacity or 0), gated or gathered
    rows, n, k, experts = (*sizes, 1)[:4]
    if capacity is not None and (len(sizes) == 3 or capacity < rows):
        raise ValueError(f"--capacity is {capacity}; it needs a shape with experts, and at least M rows")
    if gated and n % (2 * STRIP_ROWS):
        raise ValueError(f"N is {n}; a gated product needs a multiple of {2 * STRIP_ROWS}")
    grouping: Grouping = "dense" if len(sizes) == 3 else "counts" if capacity else "offsets"
    if gathered and grouping != "offsets":
        raise ValueError("--gathered needs a shape with experts, and no --capacity")
    kind = a_format, w_format, _output(gated), gathered
    return Shape(rows, n, k, experts, grouping, capacity or 0, "equal", *kind)


def standard_shapes(
    info: DeviceInfo,
    a_format: str = "bf16",
    w_format: str = "mxfp4",
    gated: bool = False,
    gathered: bool = False,
) -> Iterator[Shape]:
    """Each routing, and full and mostly empty buffers. They are tiny for the interpreter."""
    _check_formats(a_format, w_format, gathered)
    if gathered:
        gated_shapes = standard_shapes(info, a_format, w_format, gated=True)
        yield from (shape._replace(gathered=True) for shape in gated_shapes if shape.grouping == "offsets")
        return
    kind: dict[str, Any] = {"a_format": a_format, "w_format": w_format, "output": _output(gated)}
    if not info.is_gpu:
        for k in (128, 256):
            yield Shape(3, 64, k, **kind)
            yield Shape(3, 64, k, 2, "offsets", routing="uneven", **kind)
        return
    for index, (n, k) in enumerate(_GATED_FAMILIES if gated else _EXPERT_FAMILIES + _PROJECTIONS):
        # Every other row count, since more families teach a model more than closer rows do.
        yield from (Shape(rows, n, k, **kind) for rows in _DENSE_ROWS[index % 2 :: 2])
    pairs, randoms = itertools.pairwise(itertools.cycle(_VARIATIONS)), itertools.cycle(_RANDOM_VARIATIONS)
    for n, k in _GATED_FAMILIES if gated else _EXPERT_FAMILIES:
        shapes = [Shape(1, n, k, top_k, "offsets", **kind) for top_k in _TOP_KS]
        varied = [(rows, each) for rows in _EXPERT_ROWS for each in next(pairs)]
        for rows, (experts, grouping, routing, room) in [*varied, *zip(_RANDOM_ROWS, randoms, strict=False)]:
            capacity = room * rows * (experts if grouping == "offsets" else 1)
            shapes.append(Shape(rows, n, k, experts, grouping, capacity, routing, **kind))
        yield from sorted(shapes, key=lambda shape: shape.experts)  # neighbours share their weights


def _output(gated: bool) -> Output:
    return "gated" if gated else "plain"


def _check_formats(a_format: str, w_format: str, gathered: bool) -> None:
    check_gemm_formats(a_format, w_format)
    if not gathered:
        return
    from moeyard.matmul.native.route import route_for

    if route_for(Shape(1, 1, 1, a_format=a_format, w_format=w_format).problem(H100)).widen:
        raise ValueError(
            f"--gathered does not take {a_format} x {w_format}, whose activations are first widened"
        )
