"""Arguments that have no memory, for the plans of a GPU that need not be here."""

import functools
import math
from typing import Any

import torch

from moeyard.formats.numbers import ALL_FORMATS, MX_BLOCK
from moeyard.matmul.layouts import Storage, layout_for
from moeyard.matmul.samples import in_format
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.weight import PackedWeight, pack_as, pack_weight
from moeyard.runtime.plan import META, Plan


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


@functools.cache
def packed(format: str, shape: tuple[int, ...], arch: str, scales: ScaleRange | None = None) -> PackedWeight:
    """A weight of [N, K] or [E, N, K] in the layout of `arch`. Unless told, its scales are ordinary.

    `format` is a record's key.
    """
    record = ALL_FORMATS[format]
    experts, n, k = (1, *shape)[-3:]
    # Each axis of a layout grows with N or with K, so a thin column and a single row give all its sizes.
    # Packing on the meta device would do too, but torch would take seconds to import its compiler for that.
    column, row = (
        pack_as(in_format(torch.zeros(size, device="cpu"), format), layout_for(arch))
        for size in ((n, math.lcm(MX_BLOCK, record.column_step)), (1, k))
    )
    data, block_scales, row_tops, *factors = (
        empty(experts, *map(max, tall.shape[1:], wide.shape[1:]), dtype=tall.dtype)
        for tall, wide in zip(column.tensors, row.tensors, strict=True)
    )
    storage, scales = Storage(data, block_scales), scales or _ordinary_scales(format)
    return PackedWeight(record, torch.Size(shape), row.layout, storage, row_tops, scales, *factors)


def for_plan(plan: Plan, arguments: dict[str, Any]) -> dict[str, Any]:
    """Stand-ins for a call's real arguments, as they would be on the plan's GPU."""

    def repacked(value: Any) -> Any:
        if isinstance(value, PackedWeight):
            return packed(value.record.key, tuple(value.shape), plan.info.arch, value.scale_range)
        if isinstance(value, tuple | list):
            return getattr(value, "_make", type(value))(map(repacked, value))
        return value

    return plan.stand_ins({name: repacked(value) for name, value in arguments.items()})


def _ordinary_scales(format: str) -> ScaleRange:
    """Those of a trained weight: small values, in blocks of several sizes."""
    return pack_weight(in_format(torch.linspace(-0.1, 0.1, 256, device="cpu")[None], format)).scale_range
