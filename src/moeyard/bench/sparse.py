"""`moeyard bench sparse`: decode on both fp8 caches, and prefill, beside FlashMLA."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from moeyard.attention.registry import HALF, Case
from moeyard.attention.sparse.api import sparse_mla
from moeyard.attention.sparse.inputs import as_pages, attend, random_rows
from moeyard.attention.sparse.space import Problem
from moeyard.bench.gemm_peers import is_installed
from moeyard.bench.mla_peers import FLASH_MLA
from moeyard.bench.results import Measurement
from moeyard.bench.sides import Side, compare, library_side
from moeyard.bench.sizes import check_fits, parse_sizes
from moeyard.bench.timing import Calls, cold_copies, floor_us
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error
from moeyard.runtime.arithmetic import round_up
from moeyard.runtime.checks import check_choice
from moeyard.runtime.device import device_info

_POOL_SLOTS = 1 << 20  # of a decode cache: many times what L2 holds
_DISTINCT_ROWS = 65521  # a larger cache repeats them. It is prime, so that no page size lines up with it
_MOST_COPIES = 192
_WINDOW = 128
_PEER_HEADS = 64  # FlashMLA takes multiples of it, and engines pad to that


@dataclass(frozen=True)
class Shape:
    batch: int
    queries: int
    heads: int
    k: tuple[int, ...]
    cache: str
    page_sizes: tuple[int, ...] = (64, 64)
    keys: int = 0  # of a prefill, whose queries all choose among the same ones

    @property
    def width(self) -> int:
        return 512 if self.cache == "fp8_584" else 576

    def __str__(self) -> str:
        tokens = f"{self.keys} keys" if self.keys else f"batch {self.batch}"
        return f"{tokens}, {self.queries} queries, {self.heads} heads, k {'+'.join(map(str, self.k))}"


def _v4(batch: int, queries: int, heads: int, k: int, page_size: int = 64) -> Shape:
    return Shape(batch, queries, heads, (_WINDOW, k) if k else (_WINDOW,), "fp8_584", (256, page_size))


_V32_SIZES = [(batch, 1, 64) for batch in (1, 8, 32, 128)] + [
    (1, 1, 128),
    (32, 2, 128),
    (128, 1, 128),
    (128, 2, 128),
]
_V4_SIZES = [(1, 1, 64, 512), (8, 1, 64, 512), (32, 1, 64, 512), (128, 2, 64, 512), (32, 1, 64, 0)]
_V4_SIZES += [(32, 1, 128, 1024), (128, 2, 128, 1024)]
_DECODE = [
    *(Shape(*sizes, (2048,), "fp8_656") for sizes in _V32_SIZES),
    *(_v4(*sizes) for sizes in _V4_SIZES),
    _v4(32, 1, 64, 256, page_size=2),
    _v4(128, 2, 128, 256, page_size=2),
]
_PREFILL = [
    Shape(1, queries, heads, (2048,), "bf16", (1,), keys)
    for queries, keys, heads in ((512, 32768, 64), (4096, 32768, 64), (4096, 8192, 128), (4096, 65536, 128))
]
_CPU_SHAPES = [Shape(2, 1, 8, (64,), "fp8_656"), _v4(1, 2, 8, 8, page_size=2)]


def measure(device: torch.device, backend: str | None, quick: bool) -> Iterator[Measurement]:
    """`quick` leaves out the ranks with few heads, and Triton."""
    bench = _Bench(device, backend)
    decode, prefill = (_DECODE, _PREFILL) if device.type == "cuda" else (_CPU_SHAPES, [])
    for shape in decode:
        yield bench.measure(f"Sparse decode, {shape.cache}", shape)
    for shape in prefill:
        yield bench.measure("Sparse prefill, bf16", shape)
    if quick:
        return
    for shape in (each for each in decode if each.heads == _PEER_HEADS):
        for heads in (8, 16, 32):
            yield bench.measure("Sparse decode, few heads", replace(shape, heads=heads))
    if backend in (None, "native") and device_info(device).arch == "sm_90":
        for shape in (*decode[1::3], prefill[0]):
            rivals = {"native": {"backend": "native"}}
            yield bench.measure("Sparse MLA, Triton against native", shape, rivals, backend="triton")


def measure_shapes(
    texts: Sequence[str],
    device: torch.device,
    backend: str | None,
    kv_cache: str = "fp8_656",
    configs: Sequence[str] = (),
) -> Iterator[Measurement]:
    check_choice("--kv-cache", kv_cache, ("fp8_656", "fp8_584", *HALF, "fp8"))
    bench, rivals = _Bench(device, backend), {each: {"config": each} for each in configs}
    for shape in [_users_shape(text, kv_cache, device) for text in texts]:
        yield bench.measure(f"Sparse decode, {kv_cache}", shape, rivals)


def _users_shape(text: str, cache: str, device: torch.device) -> Shape:
    sizes = parse_sizes(text)
    if len(sizes) not in (3, 4) or min(sizes) < 1:
        raise ValueError(f"the shape is {text!r}; expected TOKENS,HEADS,K or TOKENS,HEADS,K,K, all positive")
    tokens, heads, *k = sizes
    check_fits(text, tokens * (8192 * heads + 32 * sum(k)) + sum(k) * (8192 + 32 * heads), device)
    return Shape(tokens, 1, heads, tuple(k), cache)


class _Bench:
    def __init__(self, device: torch.device, backend: str | None) -> None:
        self.device, self._backend = device, backend
        self.generator = torch.Generator(device).manual_seed(0)
        self._caches: dict[tuple[object, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def measure(
        self, group: str, shape: Shape, rivals: dict[str, dict[str, str]] | None = None, **options: str
    ) -> Measurement:
        """`rivals` are other options of our own call, by name."""
        call, given = _Call(self, shape), {"backend": self._backend} | options
        peers = [call.own_side(name, **given | changes) for name, changes in (rivals or {}).items()]
        peer_caches = ("bf16",) if shape.keys else ("fp8_656", "fp8_584")
        is_hopper = device_info(self.device).arch == "sm_90"
        if is_hopper and shape.cache in peer_caches and is_installed("flash_mla"):
            peers += library_side(FLASH_MLA, call.flash_mla_calls, call.error_of)
        plan, _ = sparse_mla.record.plan((), call.arguments[0] | given)  # type: ignore[attr-defined]
        ours = call.own_side(plan.backends[0][1], **given)
        flops = 2 * len(call.q) * shape.heads * sum(shape.k) * (shape.width + 512)
        return compare(group, str(shape), ours, peers, floor_us(call.moved_bytes, flops), self.device)

    def cache(self, shape: Shape, which: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The pages, and the values of the rows that they repeat."""
        page_size = shape.page_sizes[which]
        slots = round_up(shape.keys or (_POOL_SLOTS if self.device.type == "cuda" else 1024), page_size)
        if (key := (shape.cache, which, page_size, slots)) not in self._caches:
            rows, values = random_rows(min(slots, _DISTINCT_ROWS), shape.cache, shape.width, self.generator)
            if shape.cache == "fp8_656":  # V3.2's scales are powers of two, and FlashMLA rounds others
                scales = rows[:, 512:528].view(torch.float32)
                rounded = scales.log2().round().exp2()
                values[:, :512] = rows[:, :512].view(torch.float8_e4m3fn).float() * rounded.repeat_interleave(
                    128, 1
                )
                scales.copy_(rounded)
            repeated = rows[torch.arange(slots, device=self.device) % len(rows)]
            self._caches[key] = as_pages(repeated, shape.cache, page_size), values
        return self._caches[key]


class _Call:
    """One shape's queries, and enough sets of lists that their keys are never in L2."""

    def __init__(self, bench: _Bench, shape: Shape) -> None:
        self._bench, self._shape, tokens = bench, shape, shape.batch * shape.queries
        normal = partial(torch.randn, device=bench.device, generator=bench.generator)
        dtype = torch.float16 if shape.cache == "fp16" else torch.bfloat16
        self.q = normal(tokens, shape.heads, shape.width, dtype=dtype)
        self._sinks = normal(shape.heads, dtype=torch.float32) + 5 if shape.cache == "fp8_584" else None
        self._caches = [bench.cache(shape, which) for which in range(len(shape.k))]
        case = Case("", "bf16", shape.cache, (512, shape.width - 512), shape.heads, 1)
        keys = shape.keys or tokens * sum(shape.k)
        self.moved_bytes = keys * Problem(case, tokens, 1).key_bytes + tokens * (
            4 * sum(shape.k) + 2 * shape.heads * (shape.width + 512)
        )
        copies = min(cold_copies(self.moved_bytes), _MOST_COPIES) if self.q.is_cuda and not shape.keys else 1
        self.arguments = [self._new_arguments() for _ in range(copies)]

    def own_side(self, name: str, **options: Any) -> Side:
        calls = [partial(sparse_mla, **each, **options) for each in self.arguments]
        return Side(name, calls, self.error_of, ROUNDING_LIMIT)

    def error_of(self, result: Sequence[torch.Tensor]) -> float:
        """Over the first, the middle and the last token."""
        out, given, errors = result[0].flatten(0, -3)[:, : self._shape.heads], self.arguments[0], []
        for token in {0, len(out) // 2, len(out) - 1}:
            listed = zip(self._caches, ("indices", "extra_indices"), strict=False)
            keys = torch.cat([values[given[name][token] % len(values)] for (_, values), name in listed])
            expected, *_ = attend(self.q[token], keys, given["softmax_scale"], self._sinks, 512)
            errors.append(worst_row_error(out[token], expected))
        return max(errors)

    def flash_mla_calls(self) -> Calls:
        import flash_mla

        shape, first = self._shape, self.arguments[0]
        padding = -shape.heads % _PEER_HEADS
        q, scale = torch.nn.functional.pad(self.q, (0, 0, 0, padding)), first["softmax_scale"]
        if shape.keys:
            prefill = flash_mla.flash_mla_sparse_fwd
            return [partial(prefill, q, first["kv"], first["indices"][:, None], scale, use_legacy=True)]
        by_request = partial(torch.unflatten, dim=0, sizes=(shape.batch, shape.queries))
        decode = partial(
            flash_mla.flash_mla_with_kvcache,
            *(by_request(q), first["kv"][:, :, None], None, None, 512, flash_mla.get_mla_metadata()[0]),
            softmax_scale=scale,
            is_fp8_kvcache=True,
            attn_sink=None if self._sinks is None else torch.nn.functional.pad(self._sinks, (0, padding)),
            extra_k_cache=first["extra_kv"][:, :, None] if "extra_kv" in first else None,
            use_legacy=True,
        )
        names = {"indices": "indices", "extra_indices": "extra_indices_in_kvcache"}
        return [
            partial(
                decode, **{theirs: by_request(each[ours]) for ours, theirs in names.items() if ours in each}
            )
            for each in self.arguments
        ]

    def _new_arguments(self) -> dict[str, Any]:
        arguments = {"q": self.q, "sinks": self._sinks, "softmax_scale": self._shape.width**-0.5}
        for prefix, k, (pages, _) in zip(("", "extra_"), self._shape.k, self._caches, strict=False):
            is_window = self._shape.cache == "fp8_584" and not prefix
            slots = self._lists(k, pages.shape[:2].numel(), is_window)
            arguments |= {f"{prefix}kv": pages, f"{prefix}indices": slots.flatten(0, 1).int()}
        return arguments

    def _lists(self, k: int, slots: int, is_window: bool) -> torch.Tensor:
        """A window is a run of slots, which moves on by one with each query. Other lists are scattered."""
        shape, device = self._shape, self._bench.device
        below = partial(torch.randint, slots, device=device, generator=self._bench.generator)
        if not is_window:
            return below((shape.batch, shape.queries, k))
        steps = torch.arange(shape.queries, device=device)[:, None] + torch.arange(k, device=device)
        return (below((shape.batch, 1, 1)) + steps) % slots
