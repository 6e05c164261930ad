"""Adds tokens to the cache, one program a token, with the bits of the torch backend."""

import torch
import triton
import triton.language as tl

from moeyard.attention.cache.layouts import (
    FP8,
    FP8_LARGEST,
    LEAST_SCALE,
    PLANAR_GROUP,
    SCALE_GROUP,
    LatentViews,
)
from moeyard.attention.triton_operands import Widths
from moeyard.formats.triton_encode import encode_row
from moeyard.runtime.plan import Plan

_FP8_LARGEST, _LEAST_SCALE, _SCALE_GROUP = map(tl.constexpr, (FP8_LARGEST, LEAST_SCALE, SCALE_GROUP))
_PLANAR_GROUP = tl.constexpr(PLANAR_GROUP)


@triton.jit
def _load(row: tl.tensor, scale: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, block)
    return tl.div_rn(tl.load(row + columns, mask=columns < width, other=0.0).to(tl.float32), scale)


@triton.jit
def _store(row: tl.tensor, values: tl.tensor, width: tl.constexpr) -> None:
    if row.dtype.element_ty == tl.uint8:
        saturated = tl.minimum(tl.maximum(values, -_FP8_LARGEST), _FP8_LARGEST)
        values = tl.where(values == values, encode_row(saturated, tl.full([], 1.0, tl.float32)), 0x7F)
    columns = tl.arange(0, values.shape[0])
    tl.store(row + columns, values, mask=columns < width)


@triton.jit(
    do_not_specialize=["slot_count", "scale_stride"], do_not_specialize_on_alignment=["slots", "kv_scale"]
)
def append_kernel(
    kv: tl.tuple,
    kv_strides: tl.tuple,
    new: tl.tuple,
    new_strides: tl.tuple,
    slots: tl.tensor,
    kv_scale: tl.tensor,
    scale_stride: tl.tensor,
    slot_count: tl.tensor,
    page_size: tl.constexpr,
    widths: tl.tuple,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot >= 0) & (slot < slot_count):
        page, row = slot // page_size, slot % page_size
        offset = page * kv_strides[0] + row * kv_strides[1]
        scale = 1.0 if kv_scale is None else tl.load(kv_scale + token * scale_stride)
        latent = _load(new[0] + token * new_strides[0], scale, widths.latent, widths.latent_block)
        if kv[2] is not None:
            is_planar: tl.constexpr = kv[2].dtype.element_ty == tl.uint8
            group: tl.constexpr = _PLANAR_GROUP if is_planar else _SCALE_GROUP
            groups = tl.reshape(latent, [widths.latent_block // group, group])
            largest = tl.max(tl.where(groups == groups, tl.abs(groups), 0.0), 1)
            scales = tl.maximum(largest * (1 / _FP8_LARGEST), _LEAST_SCALE)
            columns = tl.arange(0, scales.shape[0])
            if is_planar:
                codes = tl.minimum((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23, 254)  # rounded up
                scales = (codes << 23).to(tl.float32, bitcast=True)
                stored = tl.where(columns < widths.latent // group, codes, 0)
                tl.store(kv[2] + page * kv_strides[0] + row * scales.shape[0] + columns, stored)
            else:
                tl.store(kv[2] + offset // 4 + columns, scales)
            latent = tl.reshape(tl.div_rn(groups, scales[:, None]), [widths.latent_block])
        _store(kv[0] + offset, latent, widths.latent)
        if widths.rope > 0:
            rope = _load(new[1] + token * new_strides[1], scale, widths.rope, widths.rope_block)
            _store(kv[1] + page * kv_strides[2] + row * kv_strides[3], rope, widths.rope)


def launch(
    plan: Plan,
    kv: LatentViews,
    latent: torch.Tensor,
    rope: torch.Tensor,
    slots: torch.Tensor,
    kv_scale: torch.Tensor | None,
) -> None:
    parts = [part.view(torch.uint8) if part.dtype == FP8 else part for part in (kv.latent, kv.rope)]
    pages, page_size, _ = kv.latent.shape
    plan.launch_triton(
        append_kernel,
        (len(slots),),
        (*parts, kv.scales),
        (*kv.latent.stride()[:2], *kv.rope.stride()[:2]),
        (latent, rope),
        (latent.stride(0), rope.stride(0)),
        slots,
        kv_scale,
        0 if kv_scale is None else kv_scale.stride(0),
        pages * page_size,
        page_size,
        Widths.of(kv.widths),
    )
