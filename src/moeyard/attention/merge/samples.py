"""Sample calls of `merge_states`, and their float64 results."""

import functools
import math
from collections.abc import Iterator

import torch

from moeyard.attention.accuracy import State, state_errors
from moeyard.runtime.checks import FLOAT_DTYPES
from moeyard.runtime.ops import Error, Sample

_TOKENS, _HEADS = 3, 4
# States, their width, and whether they come as lists. Nine are more than the C++ kernel reads in place.
_SIZES = ((2, 512, False), (3, 512, True), (9, 100, True), (3, 7, False))


def merge_states_samples(device: torch.device) -> Iterator[Sample]:
    generator = torch.Generator(device).manual_seed(0)
    normal = functools.partial(torch.randn, device=device, dtype=torch.float32, generator=generator)
    for dtype in FLOAT_DTYPES:
        for states, width, as_lists in _SIZES:
            outs = normal(states, _TOKENS, _HEADS, width).to(dtype)
            lses = 100 + 3 * normal(states, _TOKENS, _HEADS)  # whose exponentials overflow fp32
            # The first token has an empty state of each kind. The last has only empty ones.
            lses[0, 0, 0], lses[1, 0, 1], lses[:, -1] = -math.inf, math.inf, -math.inf
            outs[lses.isinf()] = math.nan
            form = "listed" if as_lists else "stacked"
            arguments: dict[str, object] = {
                "outs": list(outs) if as_lists else outs,
                "lses": list(lses) if as_lists else lses,
            }
            sinks = torch.full((_HEADS,), -math.inf, dtype=torch.float32, device=device)
            if states == 3:
                sinks[1:] = 100 + normal(_HEADS - 1)
                arguments["sinks"] = sinks
            yield Sample(
                f"{states} {form} states of {width} in {str(dtype).removeprefix('torch.')}",
                arguments,
                functools.partial(_judge, outs, lses, sinks),
            )


def compare_merge_states(actual: State, expected: State, _: object) -> Iterator[Error]:
    return state_errors(actual, expected)


def _judge(outs: torch.Tensor, lses: torch.Tensor, sinks: torch.Tensor, result: State) -> Iterator[Error]:
    weights = lses.double().exp().masked_fill(lses.isinf(), 0)
    total = weights.sum(dim=0)
    sums = (outs.double().nan_to_num(0) * weights[..., None]).sum(dim=0)
    return state_errors(
        result, (sums / (total + sinks.double().exp()).where(total > 0, 1)[..., None], total.log())
    )
