"""Which tensor-core operands carry a pair of formats without changing a value."""

from typing import NamedTuple

from moeyard.matmul.space import Problem

# The order of `Type` in elements.cuh.
TYPE_CODES = {"bf16": 0, "fp16": 1, "fp32": 2, "mxfp4": 3, "mxfp8": 4, "fp8_row": 4, "mxfp8_e5m2": 5}

# How many scale steps below the top of its row a block may lie and still fold exactly. MXFP4 goes
# through E5M2's normal numbers, for fp16 and fp8 alike.
_FOLDABLE_SPREAD = {"mxfp4": 26, "mxfp8": 21, "mxfp8_e5m2": 8, "fp8_row": 0}

# The largest scale byte that one bf16 multiply can apply. Above it a row is shifted down, which must
# take neither its small blocks nor their products near the bottom of the exponent range.
_BF16_TOP = {"mxfp4": 126, "mxfp8": 134, "mxfp8_e5m2": 142, "fp8_row": 134}
_MOST_SHIFT = 32
_MOST_SHIFTED_SPREAD = 64


class Route(NamedTuple):
    operand: str  # "bf16", "fp16" or "fp8_row"
    widen: bool  # a kernel first rewrites the activations as bf16
    planes: int  # bf16 terms that add up to one activation
    fold: bool  # false if the weights need the slower decode that serves any scales


def route_for(problem: Problem) -> Route:
    top, spread = problem.scale_range
    folds_narrow = spread <= _FOLDABLE_SPREAD[problem.w_format]
    if problem.a_format == "fp16" and folds_narrow:
        return Route("fp16", widen=False, planes=1, fold=True)
    if problem.a_format == "fp8_row" and folds_narrow and problem.w_format in ("mxfp4", "fp8_row"):
        return Route("fp8_row", widen=False, planes=1, fold=True)
    shift = top - _BF16_TOP[problem.w_format]
    fold = shift <= 0 or (shift <= _MOST_SHIFT and spread <= _MOST_SHIFTED_SPREAD)
    return Route("bf16", problem.a_format != "bf16", 2 if problem.a_format == "fp16" else 1, fold)
