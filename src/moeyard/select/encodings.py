"""The codes by which a model knows each category.

A name's code is its place in its vocabulary, so names are only ever appended. Each op has its own
vocabularies, so that extending one op's leaves the other ops' models valid.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from moeyard.runtime.device import sm_number

Availability = Callable[[str], bool]  # whether an architecture has a trait


@dataclass(frozen=True, eq=False)
class Vocabulary:
    category: str
    traits: Mapping[str, Availability]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.traits)

    @functools.cached_property
    def _codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.traits)}

    def code(self, name: str) -> int:
        if name not in self._codes:
            raise ValueError(f"the {self.category} {name!r} has no code; expected {', '.join(self.traits)}")
        return self._codes[name]

    def names_on(self, arch: str) -> list[str]:
        return [name for name, is_on in self.traits.items() if is_on(arch)]


def _anywhere(arch: str) -> bool:
    return True


def _hopper(arch: str) -> bool:
    return arch == "sm_90"


def _with_tma(arch: str) -> bool:
    # On a CPU, Triton's interpreter stands in for every GPU.
    return arch == "cpu" or sm_number(arch) >= 90


def _with_tdm(arch: str) -> bool:
    return arch in ("cpu", "gfx1250")


_FORMATS = dict.fromkeys(("bf16", "fp16", "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_row"), _anywhere)

GEMM_VOCABULARIES = (
    Vocabulary(
        "pipeline",
        {
            "pointers": _anywhere,
            "async": _anywhere,
            "tma": _with_tma,
            "warp_specialized": _hopper,
            "tdm": _with_tdm,
            "tdm_deep": _with_tdm,
        },
    ),
    Vocabulary(
        "epilogue",
        {
            "direct": _anywhere,
            "tma": _with_tma,
            "workspace_sum": _anywhere,
            "shared_sum": _hopper,
            "tdm": _with_tdm,
        },
    ),
    Vocabulary("scheduler", {"tiles": _anywhere, "split_k": _anywhere, "persistent": _hopper}),
    Vocabulary("output", {"plain": _anywhere, "gated": _hopper, "scattered": _hopper}),
    Vocabulary("operand", dict.fromkeys(("bf16", "fp16", "fp8", "scaled"), _anywhere)),
    Vocabulary("a_format", _FORMATS),
    Vocabulary("w_format", _FORMATS),
)
GROUPING = Vocabulary("grouping", {"offsets": _anywhere, "counts": _anywhere, "gathered": _hopper})

MLA_VOCABULARIES = (
    Vocabulary("pipeline", {"pointers": _anywhere, "tma": _hopper, "gather": _hopper, "tdm": _with_tdm}),
    Vocabulary("epilogue", {"merge": _anywhere, "direct": _anywhere}),
    Vocabulary("scheduler", {"even_split": _anywhere, "fixed_splits": _anywhere}),
    Vocabulary("q_format", dict.fromkeys(("bf16", "fp16", "fp8"), _anywhere)),
    Vocabulary("kv_format", dict.fromkeys(("bf16", "fp16", "fp8", "fp8_656"), _anywhere)),
)
