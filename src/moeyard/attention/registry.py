"""The table of decode kernels. Choice, the docs' support matrix and the message for a miss all read it."""

import functools
from dataclasses import dataclass

HALF = ("bf16", "fp16")
HOPPER_WIDTHS = ((512, 64), (512, 0), (256, 64), (256, 32))
PORTABLE_ARCHS = ("sm_80 and later", "gfx942", "gfx950", "gfx1250", "cpu")
PORTABLE_WIDEST = (512, 128)


@dataclass(frozen=True)
class Case:
    """What decides whether a kernel can run a call."""

    arch: str
    q: str  # "bf16", "fp16", "fp8" or "fp32"
    cache: str  # the same, or "fp8_656"
    widths: tuple[int, int]
    heads: int
    queries: int


@dataclass(frozen=True)
class Variant:
    name: str
    backend: str
    archs: tuple[str, ...]
    q: tuple[str, ...]
    cache: tuple[str, ...]
    widths: tuple[tuple[int, int], ...] | None  # None: any up to PORTABLE_WIDEST
    most_heads: int = 128
    most_queries: int = 1 << 20
    pipeline: str = "pointers"  # how tiles reach shared memory

    def misses(self, case: Case) -> list[str]:
        """Each way in which `case` lies outside this variant."""
        later_nvidia = case.arch.startswith("sm_") and PORTABLE_ARCHS[0] in self.archs
        if self.widths is None:
            fits = all(width <= most for width, most in zip(case.widths, PORTABLE_WIDEST, strict=True))
        else:
            fits = case.widths in self.widths
        tests = (
            (case.arch in self.archs or later_nvidia, f"{_either(self.archs)}, not {case.arch}"),
            (case.q in self.q, f"{_either(self.q)} queries, not {case.q}"),
            (case.cache in self.cache, f"a cache in {_either(self.cache)}, not {case.cache}"),
            (fits, f"widths {self.width_names}, not {_width_name(case.widths)}"),
            (case.heads <= self.most_heads, f"up to {self.most_heads} heads, not {case.heads}"),
            (case.queries <= self.most_queries, f"up to {self.most_queries} queries, not {case.queries}"),
        )
        return [text for passed, text in tests if not passed]

    @property
    def width_names(self) -> str:
        if self.widths is None:
            return f"up to {_width_name(PORTABLE_WIDEST)}"
        return _either(tuple(map(_width_name, self.widths)))


_ANY = (*HALF, "fp8")
_HOPPER = ("sm_90",)

# Within a backend, the first entry that fits a call runs it.
VARIANTS = (
    Variant("hopper_bf16", "native", _HOPPER, ("bf16", "fp8"), ("bf16",), HOPPER_WIDTHS, pipeline="tma"),
    Variant("hopper_fp16", "native", _HOPPER, ("fp16", "fp8"), ("fp16",), HOPPER_WIDTHS, pipeline="tma"),
    Variant("hopper_fp8", "native", _HOPPER, _ANY, ("fp8",), HOPPER_WIDTHS, pipeline="tma"),
    Variant("hopper_fp8_656", "native", _HOPPER, _ANY, ("fp8_656",), ((512, 64),), pipeline="tma"),
    Variant("gfx1250_fp8", "triton", ("gfx1250",), ("fp8",), ("fp8",), ((512, 64),), 128, 16, "tdm"),
    Variant("portable", "triton", PORTABLE_ARCHS, _ANY, (*_ANY, "fp8_656"), None, 1024, 1024),
)


@functools.lru_cache(maxsize=1024)
def find_variant(backend: str, case: Case) -> Variant | None:
    return next((each for each in VARIANTS if each.backend == backend and not each.misses(case)), None)


def why_no_variant(backend: str, case: Case) -> str | None:
    return None if find_variant(backend, case) else explain_miss(backend, case)


def explain_miss(backend: str, case: Case) -> str:
    nearest = min(
        (each for each in VARIANTS if each.backend == backend), key=lambda each: len(each.misses(case))
    )
    return f"no kernel fits this call; the nearest, {nearest.name}, takes {'; '.join(nearest.misses(case))}"


def support_matrix() -> str:
    """The table in docs/mla.md."""
    titles = ["kernel", "backend", "GPUs", "queries", "cache", "widths", "heads", "queries a request"]
    rows = [titles, ["---"] * len(titles)]
    for each in VARIANTS:
        kinds = map(", ".join, (each.archs, each.q, each.cache))
        limits = f"1 to {each.most_heads}", f"1 to {each.most_queries}"
        rows.append([f"`{each.name}`", each.backend, *kinds, each.width_names, *limits])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _either(names: tuple[str, ...]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _width_name(widths: tuple[int, int]) -> str:
    return f"{widths[0]} + {widths[1]}"
