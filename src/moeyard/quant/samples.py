"""Sample calls of `quantize`, for which each backend must give the reference's bits."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from moeyard.formats.elements import E8M0
from moeyard.formats.encode import SCALE_RULES, empty_quantized, encode, encode_into
from moeyard.formats.numbers import FORMATS, MX_BLOCK, Format, variants_of
from moeyard.formats.tensor import QuantizedTensor
from moeyard.quant.api import target_of
from moeyard.runtime.checks import FLOAT_DTYPES
from moeyard.runtime.ops import Error, Sample
from moeyard.runtime.trees import mapped, tensors_in


def quantize_samples(device: torch.device) -> Iterator[Sample]:
    """The error is the share of bytes that differ from what the CPU gives, and none may."""
    for dtype in FLOAT_DTYPES:
        for format in FORMATS.values():
            for case, x, options in _cases(dtype, format):
                arguments = {"x": x, "format": format.name} | options
                yield Sample(
                    f"{str(dtype).removeprefix('torch.')} to {format.name}, {case}",
                    mapped(arguments, lambda tensor: tensor.to(device)),
                    functools.partial(_judge, arguments),
                )


def _cases(dtype: torch.dtype, format: Format) -> Iterator[tuple[str, torch.Tensor, dict[str, Any]]]:
    if format.scale is E8M0 or format.has_row_scale:
        for rule in SCALE_RULES if format.scale is E8M0 else SCALE_RULES[:1]:
            yield rule, awkward_values(dtype), {"rule": rule}
    elif format.block_rows > 1:
        # Each awkward row fills a block, or a part of one.
        blocks = awkward_values(dtype, 128)[::3].unflatten(0, (2, 13)).flatten(1)[:, None, :-56]
        yield "partial blocks", (blocks * torch.linspace(-1, 1, 136)[:, None]).to(dtype), {}
    elif format.has_partial_blocks:
        yield "a partial group", awkward_values(dtype, 192), {}
    elif format.has_global_scale:
        x = awkward_values(dtype)
        yield "its own global scales", x.unflatten(0, (-1, 3)), {}
        factors = torch.logspace(-38, 38, len(x)).roll(-12)[:, None]
        factors[:4, 0] = torch.tensor([0, -1, torch.nan, torch.inf])
        yield "given global scales", x, {"global_scale": factors}
    else:
        for size in dict.fromkeys(each.block for each in variants_of(format.name)):
            yield f"groups of {size}", awkward_values(dtype, 128), {"group_size": size}


def _judge(arguments: dict[str, Any], result: QuantizedTensor) -> Iterator[Error]:
    yield Error("", differing_share(result, on_the_cpu(**arguments)), 0)


def on_the_cpu(
    x: torch.Tensor,
    format: str,
    rule: str = "floor",
    group_size: int | None = None,
    global_scale: torch.Tensor | None = None,
) -> QuantizedTensor:
    """What `quantize` must give."""
    x, key = x.cpu(), target_of(format, x.dtype, group_size).key
    if global_scale is None:
        return encode(x, key, rule)
    return encode_into(
        replace(empty_quantized(x.shape, key, x.device), global_scale=global_scale.cpu()), x, rule
    )


def compare_quantize(actual: QuantizedTensor, expected: QuantizedTensor, _: object) -> Iterator[Error]:
    yield Error("bytes that differ", _differing_bytes(actual, expected), 0)


def awkward_values(dtype: torch.dtype, columns: int = 96) -> torch.Tensor:
    """Rows of every size that `dtype` holds, with ties, zeros of both signs, infinities and NaN."""
    generator = torch.Generator().manual_seed(0)
    limits = torch.finfo(dtype)
    sizes = torch.tensor([limits.tiny * limits.eps, limits.max], dtype=torch.float64).log2()
    spread = torch.linspace(sizes[0], sizes[1], 48, dtype=torch.float64).exp2()[:, None]
    wide = torch.randn(48, columns, generator=generator) * spread
    ties = torch.randint(-64, 65, (24, columns), generator=generator) / 16
    ties *= torch.randint(-18, 1, ties.shape, generator=generator).exp2().where(ties.abs() < 2, 1)
    special = torch.randn(6, columns, generator=generator)
    special[0], special[1] = 0.0, -0.0
    special[2, 0], special[3, MX_BLOCK + 9], special[4, -1] = torch.nan, torch.inf, -torch.inf
    special[5, ::2] = -0.0
    return torch.cat([wide.clamp(-limits.max, limits.max), ties, special]).to(dtype)


def differing_share(actual: QuantizedTensor, expected: QuantizedTensor) -> float:
    """The share of data and scale bytes that differ."""
    return _differing_bytes(actual, expected) / max(sum(part.nbytes for part in tensors_in(expected)), 1)


def _differing_bytes(actual: QuantizedTensor, expected: QuantizedTensor) -> float:
    if (actual.record, actual.shape) != (expected.record, expected.shape):
        raise ValueError(f"the result is {actual}; expected {expected}")
    ours, theirs = (
        torch.cat([part.flatten().view(torch.uint8) for part in tensors_in(each)])
        for each in (actual.to(expected.device), expected)
    )
    return float((ours != theirs).sum())
