"""The decode calls that `moeyard tune` and `moeyard explain` work on."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from moeyard.attention.decode.selection import MLA
from moeyard.attention.decode.space import Problem
from moeyard.attention.decode.splits import SplitRule
from moeyard.attention.registry import Case, why_no_variant
from moeyard.bench.gemm_shapes import spread
from moeyard.bench.sizes import decode_options, decode_sizes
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
    def scenario(self) -> None:
        """A decode call has only one."""

    @property
    def lengths(self) -> list[int]:
        lengths = spread(self.context, self.batch) if self.uneven else [self.context] * self.batch
        return [max(length, self.queries) for length in lengths]

    def check(self) -> None:
        """For a shape that was read from a file."""
        for name in ("batch", "queries", "heads", "context", "capacity", "page_size", "latent", "rope"):
            check_int(name, getattr(self, name), least=0 if name in ("capacity", "rope") else 1)
        decode_sizes(f"{self.batch},{self.queries},{self.heads},{self.context}")
        decode_options(self.q_format, self.kv_format, self.page_size, f"{self.latent},{self.rope}")
        check_choice("uneven", self.uneven, (False, True))

    def problem(self, info: DeviceInfo) -> Problem:
        widths = self.latent, self.rope
        case = Case(info.arch, self.q_format, self.kv_format, widths, self.heads, self.queries)
        return Problem(case, self.batch, self.page_size, next_power_of_two(self.context), SplitRule())

    def backend(self, device: torch.device, named: str | None) -> str:
        case = self.problem(device_info(device)).case
        return choose_backend("mla", named, device_info(device), lambda name: why_no_variant(name, case))

    def __str__(self) -> str:
        return (
            f"{self.q_format} on {self.kv_format} {self.latent}+{self.rope}, batch {self.batch}, "
            f"queries {self.queries}, heads {self.heads}, {'uneven ' * self.uneven}context {self.context}"
            f"{f' of {self.capacity}' if self.capacity else ''}, page {self.page_size}"
        )


def parse_shape(text: str, **options: Any) -> DecodeShape:
    return DecodeShape(*decode_sizes(text), **decode_options(**options))


def standard_shapes(info: DeviceInfo, **options: Any) -> Iterator[DecodeShape]:
    """Even and uneven lengths, and full and mostly empty tables. They are tiny for the interpreter."""
    kind = decode_options(**options)
    if not info.is_gpu:
        yield from (DecodeShape(2, 1, heads, 48, True, 256, **kind) for heads in (2, 4))
        return
    variations = itertools.cycle(_VARIATIONS)
    for heads, context, batch in itertools.product(_HEADS, _CONTEXTS, _BATCHES):
        if batch * context in _STANDARD_KEYS:
            queries, uneven, capacity = next(variations)
            yield DecodeShape(batch, queries, heads, context, uneven and batch > 1, capacity, **kind)
