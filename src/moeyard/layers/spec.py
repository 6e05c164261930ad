"""What the backends of a layer's kernels agree on."""

import math
from typing import NamedTuple

import torch

from moeyard.attention.cache.layouts import LatentViews
from moeyard.formats.numbers import format_named
from moeyard.matmul.api import Activations
from moeyard.matmul.weight import Weight
from moeyard.runtime.checks import check_number

Upcoming = tuple[torch.Tensor, torch.Tensor]  # dense weights that later kernels will read, in that order


class WeightedSum(NamedTuple):
    """The experts' sum, before it is taken. All is dense, and every position names a row."""

    terms: torch.Tensor  # [rows, hidden]
    positions: torch.Tensor  # int32 [tokens, top_k]
    weights: torch.Tensor  # fp32 [tokens, top_k]
    addend: torch.Tensor | None  # [tokens, hidden]


class Normed(NamedTuple):
    rows: Activations  # in the format that was asked for
    plain: torch.Tensor | None  # the same in 16 bits, unless nothing needs that
    summed: torch.Tensor | None  # the new residual
    logits: torch.Tensor | None = None  # the router's, if the norm's kernel gave them


class NewTokens(NamedTuple):
    """The arguments of `mla_prepare` after their checks."""

    kv: LatentViews
    q: torch.Tensor
    latent: torch.Tensor
    rope: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    key_up: Weight
    norm_weight: torch.Tensor
    rope_table: torch.Tensor
    interleaved: bool
    eps: float
    kv_scale: torch.Tensor | None  # [tokens]; a single value has stride 0


def checked_eps(eps: object) -> float:
    if not 0 <= (value := check_number("eps", eps)) < math.inf:
        raise ValueError(f"eps is {eps}; expected a finite number that is not negative")
    return value


def check_out_format(format: str | None, width: int) -> None:
    if format is not None and width % (step := format_named(format, "out_format", "activations").column_step):
        raise ValueError(
            f"out_format is {format!r}, which needs rows of a multiple of {step}; these have {width}"
        )
