"""The decode calls that `moeyard tune` and `moeyard explain` work on."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from moeyard.bench.gemm_shapes import spread
from moeyard.bench.tune_shapes import parse_sizes
from moeyard.mla.registry import HALF, Case, why_no_variant
from moeyard.mla.selection import MLA
from moeyard.mla.space import Problem
from moeyard.mla.splits import SplitRule
from moeyard.runtime.arithmetic import next_power_of_two
from moeyard.runtime.backends import choose_backend
from moeyard.runtime.checks import check_choice, check_int
from moeyard.runtime.device import DeviceInfo, device_info
from moeyard.select.selector import Selector

_HEADS = (8, 16, 20, 32, 64, 96, 128)
_CONTEXTS = (256, 1024, 4096, 8192, 32768)
_BATCHES = (1, 4, 8, 20, 32, 64, 128, 256)
_STANDARD_KEYS = range(1 << 11, (1 << 19) + 1)  # over all requests
_SERVING_CAPACITY = 160 << 10
# Queries, uneven lengths and capacity. The shapes take these in turn.
_VARIATIONS = ((1, False, 0), (1, True, _SERVING_CAPACITY), (2, False, 0), (1, False, 0), (4, True, 0))
_MOST_CONTEXT, _MOST_BATCH = 1 << 30, 1 << 20


class DecodeShape(NamedTuple):
    batch: int
    queries: int
    heads: int
    context: int  # the mean length, which is also the call's `expected_context`
    uneven: bool = False
    capacity: int = 0  # tokens of one request that the block table spans; 0 for just enough
    q_format: str = "bf16"
    kv_format: str = "bf16"
    page_size: int = 64
    latent: int = 512
    rope: int = 64

    @property
    def selector(self) -> Selector[Any, Any]:
        return MLA

    @property
    def family(self) -> str:
        return f"{self.heads},{next_power_of_two(self.context)}"

    @property
    def routing(self) -> None:
        """Only grouped products have one."""

    @property
    def lengths(self) -> list[int]:
        lengths = spread(self.context, self.batch) if self.uneven else [self.context] * self.batch
        return [max(length, self.queries) for length in lengths]

    def problem(self, info: DeviceInfo) -> Problem:
        widths = self.latent, self.rope
        case = Case(info.arch, self.q_format, self.kv_format, widths, self.heads, self.queries)
        return Problem(case, self.batch, self.page_size, next_power_of_two(self.context), SplitRule())

    def backend(self, device: torch.device, named: str | None) -> str:
        case = self.problem(device_info(device)).case
        return choose_backend("mla", named, device, lambda name: why_no_variant(name, case))

    def __str__(self) -> str:
        return (
            f"{self.q_format} on {self.kv_format} {self.latent}+{self.rope}, batch {self.batch}, "
            f"queries {self.queries}, heads {self.heads}, {'uneven ' * self.uneven}context {self.context}"
            f"{f' of {self.capacity}' if self.capacity else ''}, page {self.page_size}"
        )


def parse_shape(text: str, **options: Any) -> DecodeShape:
    sizes = parse_sizes(text)
    if len(sizes) != 4 or min(sizes) < 1 or sizes[3] < sizes[1]:
        raise ValueError(
            f"the shape is {text!r}; expected BATCH,QUERIES,HEADS,CONTEXT, "
            "all positive, with a context that includes the queries"
        )
    batch, queries, heads, context = sizes
    if batch > _MOST_BATCH or context > _MOST_CONTEXT:
        raise ValueError(f"the shape is {text!r}; the limits are batch 2^20 and context 2^30")
    return DecodeShape(batch, queries, heads, context, **_kind(**options))


def standard_shapes(info: DeviceInfo, **options: Any) -> Iterator[DecodeShape]:
    """Even and uneven lengths, and full and mostly empty tables. They are tiny for the interpreter."""
    kind = _kind(**options)
    if not info.is_gpu:
        yield from (DecodeShape(2, 1, heads, 48, True, 256, **kind) for heads in (2, 4))
        return
    variations = itertools.cycle(_VARIATIONS)
    for heads, context, batch in itertools.product(_HEADS, _CONTEXTS, _BATCHES):
        if batch * context in _STANDARD_KEYS:
            queries, uneven, capacity = next(variations)
            yield DecodeShape(batch, queries, heads, context, uneven and batch > 1, capacity, **kind)


def _kind(
    q_format: str = "bf16", kv_format: str = "bf16", page_size: int = 64, widths: str = "512,64"
) -> dict[str, Any]:
    check_choice("--q-format", q_format, (*HALF, "fp8"))
    check_choice("--kv-cache", kv_format, (*HALF, "fp8", "fp8_656"))
    check_int("--page-size", page_size, least=1, most=_MOST_CONTEXT)
    sizes = parse_sizes(widths)
    if len(sizes) != 2 or sizes[0] < 1 or sizes[1] < 0:
        raise ValueError(f"--widths is {widths!r}; expected LATENT,ROPE")
    if kv_format == "fp8_656" and sizes != [512, 64]:
        raise ValueError(f"--widths is {widths!r}; an fp8_656 cache has 512,64")
    latent, rope = sizes
    return {
        "q_format": q_format,
        "kv_format": kv_format,
        "page_size": page_size,
        "latent": latent,
        "rope": rope,
    }
