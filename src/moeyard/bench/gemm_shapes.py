"""The shapes and formats that `moeyard bench gemm` times."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from moeyard.bench.sizes import check_fits, check_gemm_formats, gemm_sizes
from moeyard.formats.numbers import formats_for
from moeyard.matmul.routings import typical_counts
from moeyard.matmul.samples import FORMAT_PAIRS

DEEPSEEK = ((4096, 7168), (7168, 2048))  # (N, K) of an expert's two matrices
GPT_OSS = ((5760, 2880), (2880, 2880))
EXPERTS = 32
DENSE_ROWS = (1, 16, 128, 4096)
EXPERT_ROWS = (4, 32, 256)
HUMMING, DEEP_GEMM, CUBLAS = "Humming", "DeepGEMM", "cuBLAS bf16"
_MAIN_FORMATS = ("bf16", "fp8_row")
# The pairs in which checkpoints other than MX ones are served, each with the libraries that run it as it is.
_PUBLISHED = {
    ("fp8_group", "fp8_block"): (DEEP_GEMM, HUMMING),
    ("bf16", "nvfp4"): (HUMMING,),
    ("bf16", "int4"): (HUMMING,),
}
_CAPACITY = 8192  # rows, in the buffer of a mostly idle serving engine


class Case(NamedTuple):
    group: str
    rows: tuple[int, ...]  # for each expert; one entry if dense
    n: int
    k: int
    a_format: str
    w_format: str = "mxfp4"
    peers: tuple[str, ...] = (HUMMING,)
    capacity: int | None = None
    is_standard: bool = False

    @property
    def experts(self) -> int:
        return 0 if len(self.rows) == 1 else len(self.rows)

    @property
    def shape(self) -> str:
        least, most = min(self.rows), max(self.rows)
        rows = str(most) if least == most else f"{least} to {most}"
        formats = "" if self.a_format in self.group else f"{self.a_format} x {self.w_format}: "
        return f"{formats}{rows}, {self.n}, {self.k}" + (f" in {self.capacity} rows" if self.capacity else "")


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if device.type != "cuda":
        yield from (Case("dense bf16 x mxfp4", (m,), 256, 512, "bf16") for m in (1, 16))
        yield Case("grouped bf16 x mxfp4", (4,) * 4, 256, 512, "bf16")
        return
    yield from standard_cases("bf16")
    if not quick:
        yield from standard_cases("fp8_row")
        yield from middling_cases()
        yield from published_cases()
        yield from mx_by_mx_cases()
        yield from neighbouring_cases()
        yield from format_pair_cases()


def users_case(
    text: str,
    device: torch.device,
    a_format: str = "bf16",
    w_format: str = "mxfp4",
    routing: str | None = None,
) -> Case:
    check_gemm_formats(a_format, w_format)
    rows, n, k, experts = (*gemm_sizes(text), 1)[:4]
    if routing is not None and experts == 1:
        raise ValueError(f"--routing needs several experts, and the shape is {text!r}")
    # 16-bit weights to quantize, fp32 activations, the result, and one expert's reference in float64.
    check_fits(text, experts * (2 * n * k + rows * (4 * k + 2 * n)) + 16 * n * k, device)
    peers = _PUBLISHED.get((a_format, w_format), () if experts > 1 else (CUBLAS,))
    if a_format in _MAIN_FORMATS and w_format == "mxfp4":
        peers = (HUMMING,)
    group = f"{'grouped' if experts > 1 else 'dense'} {a_format} x {w_format}"
    counts = tuple(spread(rows, experts, routing or "equal"))
    return Case(group + f", {experts} experts" * (experts > 1), counts, n, k, a_format, w_format, peers)


def standard_cases(format: str) -> Iterator[Case]:
    for (n, k), m in itertools.product(DEEPSEEK, DENSE_ROWS):
        yield Case(f"dense {format} x mxfp4", (m,), n, k, format, is_standard=True)
    for (n, k), m in itertools.product(DEEPSEEK, EXPERT_ROWS):
        yield Case(f"grouped {format} x mxfp4", (m,) * EXPERTS, n, k, format, is_standard=True)


def middling_cases() -> Iterator[Case]:
    """Too many rows for memory to bound them, and too few for every SM to get the same number of tiles."""
    for m, n, k in (
        (200, 6144, 5120),
        (200, 7168, 16384),
        (600, 4096, 7168),
        (1500, 7168, 16384),
        (2000, 7168, 2048),
    ):
        yield Case("dense fp8_row x mxfp4, 200 to 2,000 rows", (m,), n, k, "fp8_row")
    for m, experts, (n, k) in (
        (300, 48, DEEPSEEK[0]),
        (200, 32, DEEPSEEK[1]),
        (1000, 8, DEEPSEEK[0]),
        (2000, 8, DEEPSEEK[1]),
    ):
        yield Case(
            "grouped fp8_row x mxfp4, 200 to 2,000 rows", tuple(spread(m, experts, "random")), n, k, "fp8_row"
        )


def published_cases() -> Iterator[Case]:
    for (a_format, w_format), peers in _PUBLISHED.items():
        for kind, sizes, experts in (("dense", DENSE_ROWS, 1), ("grouped", EXPERT_ROWS, EXPERTS)):
            for (n, k), m in itertools.product(DEEPSEEK, sizes):
                yield Case(f"{kind} {a_format} x {w_format}", (m,) * experts, n, k, a_format, w_format, peers)
    for (n, k), m in itertools.product(DEEPSEEK, DENSE_ROWS[:-1]):
        yield Case("dense bf16 x bf16", (m,), n, k, "bf16", "bf16", (CUBLAS,))


def mx_by_mx_cases() -> Iterator[Case]:
    for (n, k), m in itertools.product(DEEPSEEK, DENSE_ROWS[:-1]):
        yield Case("dense mxfp8 x mxfp8", (m,), n, k, "mxfp8", "mxfp8", (DEEP_GEMM,))
    pairs = (("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp4"))
    for (n, k), pair in itertools.product(DEEPSEEK, pairs):
        yield Case("dense MX x MX", DENSE_ROWS[-1:], n, k, *pair, (CUBLAS,))


def neighbouring_cases() -> Iterator[Case]:
    for (n, k), format in itertools.product(GPT_OSS, _MAIN_FORMATS):
        yield from (Case("grouped, gpt-oss sizes", (m,) * EXPERTS, n, k, format) for m in EXPERT_ROWS)
    for (n, k), format in itertools.product(DEEPSEEK, _MAIN_FORMATS):
        for m in EXPERT_ROWS[1:]:
            yield Case("grouped, uneven routing", tuple(spread(m, EXPERTS)), n, k, format)
        yield Case("grouped, mostly empty buffer", (4,) * EXPERTS, n, k, format, peers=(), capacity=_CAPACITY)


def format_pair_cases() -> Iterator[Case]:
    for (a_format, w_format), m in itertools.product(FORMAT_PAIRS, (16, 4096)):
        if w_format in formats_for("weights"):  # one record of each name
            yield Case("dense, every pair of formats", (m,), *DEEPSEEK[0], a_format, w_format, peers=())


def spread(mean: int, count: int, routing: str = "uneven") -> list[int]:
    """`typical_counts`, in shuffled order."""
    counts = typical_counts(mean, routing, count)
    return [counts[rank] for rank in torch.randperm(count, generator=torch.Generator().manual_seed(0))]
