"""Which tensor-core operands carry a pair of formats without changing a value."""

from typing import NamedTuple

from moeyard.formats.elements import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, Element
from moeyard.formats.numbers import Format
from moeyard.matmul.space import Problem


class _Decoder(NamedTuple):
    """The limits of one `Decoder` in decoders.cuh."""

    # How many scale steps below the top of its row a block may lie and still fold exactly into fp16 or fp8.
    foldable_spread: int
    # The largest scale byte that one bf16 multiply can apply. Above it a row is shifted down.
    bf16_top: int
    folds_into_fp8: bool = False


_DECODERS = {
    E2M1: _Decoder(26, 126, folds_into_fp8=True),  # through E5M2's normal numbers, for fp16 too
    E4M3: _Decoder(21, 134),
    E5M2: _Decoder(8, 142),
}

# A shift must take neither a row's small blocks nor their products near the bottom of the exponent range.
_MOST_SHIFT = 32
_MOST_SHIFTED_SPREAD = 64


class Route(NamedTuple):
    operand: Element  # of the activations, as the tensor cores see them: BF16, FP16 or E4M3
    widen: bool  # a kernel first rewrites the activations as bf16
    planes: int  # bf16 terms that add up to one activation
    fold: bool  # false if the weights need the slower decode that serves any scales
    weight_terms: int = 1  # bf16 terms that add up to one weight


def folds_scales(weights: Format) -> bool:
    """Whether decode_folded.cuh serves these weights, or else decode_fixed.cuh."""
    return weights.scale is E8M0 or weights.has_row_scale


def adds_by_panel(problem: Problem) -> bool:
    """Whether each panel's products start from zero, as in multiply_by_panel.cuh."""
    return scales_each_panel(problem) or route_for(problem).operand is E4M3


def scales_each_panel(problem: Problem) -> bool:
    return problem.weights.has_fp32_block_scales or problem.activations.has_fp32_block_scales


def route_for(problem: Problem) -> Route:
    (top, spread), a, w = problem.scale_range, problem.activations, problem.weights
    if not folds_scales(w):
        # The one type that holds these weights, if there is only one.
        held_in = w.element if w.scale is None else w.scale if w.is_rounded_to_scale else a.element
        if held_in is a.element:
            return Route(a.element, widen=False, planes=1, fold=True)
        if a.element is FP16:
            return Route(BF16, widen=True, planes=2, fold=True)
        return Route(BF16, widen=False, planes=1, fold=True, weight_terms=2)
    decoder = _DECODERS[w.element]
    if spread <= decoder.foldable_spread:
        if a.element is FP16:
            return Route(FP16, widen=False, planes=1, fold=True)
        has_fp8_weights = decoder.folds_into_fp8 or (w.element is E4M3 and w.has_row_scale)
        if a.element is E4M3 and a.scale is FP32 and has_fp8_weights:
            return Route(E4M3, widen=False, planes=1, fold=True)
    shift = top - decoder.bf16_top
    fold = shift <= 0 or (shift <= _MOST_SHIFT and spread <= _MOST_SHIFTED_SPREAD)
    return Route(BF16, a.element is not BF16, 2 if a.element is FP16 else 1, fold)
