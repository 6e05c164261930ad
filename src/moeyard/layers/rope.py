"""Rotary position embedding: its table, and the rotation on the backends that do not fuse it."""

import math

import torch

from moeyard.runtime.checks import FLOAT_DTYPES, check_int, check_number, check_tensor
from moeyard.runtime.device import resolve_device
from moeyard.runtime.plan import Plan


def rope_table(
    length: int,
    width: int,
    *,
    theta: float = 10000.0,
    factor: float = 1.0,
    original_length: int | None = None,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    attention_factor: float = 1.0,
    device: torch.device | str | None = None,
) -> torch.Tensor:
    """fp32 [length, width]: for each position, the cosines of its `width / 2` angles and then their sines.

    `factor` and `original_length` turn on YaRN. A pair that makes fewer than `beta_slow` turns in that length
    is slowed by `factor`, one that makes more than `beta_fast` is kept, and those between are blended.
    The whole table is multiplied by `attention_factor`.
    """
    check_int("length", length, least=1)
    check_int("width", width, least=0)
    if width % 2:
        raise ValueError(f"width is {width}; expected an even number")
    for name, value, bound in (
        ("theta", theta, 1),
        ("factor", factor, 0),
        ("beta_slow", beta_slow, 0),
        ("beta_fast", beta_fast, beta_slow),
        ("attention_factor", attention_factor, 0),
    ):
        if not bound < check_number(name, value) < math.inf:
            raise ValueError(f"{name} is {value}; expected a finite number above {bound}")
    pairs = torch.arange(width // 2, dtype=torch.float64, device="cpu")
    speeds = theta ** (-2 * pairs / width)
    if original_length is not None:
        check_int("original_length", original_length, least=1)
        fast, slow = (
            width / 2 * math.log(original_length / (2 * math.pi * turns), theta)
            for turns in (beta_fast, beta_slow)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
        slowed = ((pairs - first) / max(last - first, 1)).clamp(0, 1)
        speeds = torch.lerp(speeds, speeds / factor, slowed)
    elif factor != 1:
        raise ValueError(f"factor is {factor}, but YaRN also needs original_length")
    angles = torch.outer(torch.arange(length, dtype=torch.float64, device="cpu"), speeds)
    table = attention_factor * torch.cat((angles.cos(), angles.sin()), dim=1)
    return table.float().to(resolve_device(device))


def check_table(table: object) -> torch.Tensor:
    checked = check_tensor("rope_table", table, shape=("positions", "rope"), dtypes=FLOAT_DTYPES)
    if not len(checked) or checked.shape[1] % 2:
        raise ValueError(f"rope_table has shape {list(checked.shape)}; expected some rows, of an even width")
    return checked


def rotate(
    plan: Plan,
    rows: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    interleaved: bool,
    out: torch.Tensor,
    backend: str,
) -> None:
    """`rows` and `out` are [tokens, heads, rope]. The table is dense, and so are the rows of `out`."""
    if not out.numel():
        return
    if backend == "torch":
        plan.compute(_reference, rows, positions, table, interleaved, out)
    else:
        from moeyard.layers.triton import rope as portable

        portable.launch(plan, plan.aligned(rows), positions, table, interleaved, out)


def _reference(
    rows: torch.Tensor, positions: torch.Tensor, table: torch.Tensor, interleaved: bool, out: torch.Tensor
) -> None:
    known = positions.long().clamp(0, len(table) - 1)
    cos, sin = (
        table[known].float().masked_fill((known != positions)[:, None], math.nan)[:, None].chunk(2, dim=2)
    )
    half = rows.shape[2] // 2
    first, second = (
        (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    )
    x, y = rows[..., first].float(), rows[..., second].float()
    out[..., first], out[..., second] = x * cos - y * sin, y * cos + x * sin
