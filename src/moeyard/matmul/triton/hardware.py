"""What each GPU family offers the Triton GEMM, with the Triton that is installed."""

import functools
from typing import NamedTuple

import triton

from moeyard.runtime.device import sm_number


class Hardware(NamedTuple):
    pipelines: tuple[str, ...] = ("pointers", "async")  # fastest last; none if Triton is too old
    has_fp8: bool = False  # tensor cores for OCP E4M3 and E5M2; those of gfx942 take other formats
    scales_blocks: bool = False  # `dot_scaled` becomes one instruction
    scales_mixed_widths: bool = False  # and does so for fp8 times fp4
    chained_stages: int = 4  # the deepest pipeline that compiles if one product feeds another


@functools.cache
def hardware_of(arch: str) -> Hardware:
    version = tuple(int(part) for part in triton.__version__.split(".")[:2])
    is_recent = version >= (3, 8)
    if arch.startswith("sm_"):
        number = sm_number(arch)
        has_tma = number >= 90 and (number < 120 or is_recent)  # older Triton emulates it on sm_120
        pipelines = ("pointers", "async", "tma") if has_tma else ("pointers", "async")
        return Hardware(pipelines, number >= 89, number >= 100, 100 <= number < 120)
    cdna = Hardware(chained_stages=4 if version >= (3, 9) else 3)
    if arch == "gfx950":
        return cdna._replace(has_fp8=True, scales_blocks=True, scales_mixed_widths=True)
    if arch == "gfx1250":
        return Hardware(("pointers", "async", "tdm", "tdm_deep") if is_recent else (), True, True, True)
    if arch.startswith("gfx"):
        return cdna
    # The interpreter stands in for them all. Older ones have no `dot_scaled`.
    return Hardware(("pointers", "async", "tma", "tdm", "tdm_deep"), True, is_recent, is_recent)
