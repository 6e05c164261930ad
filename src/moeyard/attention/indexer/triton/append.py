"""Adds keys to the indexer's cache, one program a key, with the bits of the torch backend."""

import torch
import triton
import triton.language as tl

from moeyard.attention.indexer.arguments import LEAST_LARGEST, WIDTH, IndexCache
from moeyard.formats.triton_encode import encode_row, magnitude_bits, row_scale
from moeyard.runtime.plan import Plan

_WIDTH, _LEAST_LARGEST = tl.constexpr(WIDTH), tl.constexpr(LEAST_LARGEST)


@triton.jit(do_not_specialize=["slot_count"], do_not_specialize_on_alignment=["slots"])
def index_append_kernel(
    cache_keys: tl.tensor,
    cache_scales: tl.tensor,
    page_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.tensor,
    page_size: tl.constexpr,
    power_of_two_scales: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot >= 0) & (slot < slot_count):
        columns = tl.arange(0, _WIDTH)
        key = tl.load(keys + token * key_stride + columns).to(tl.float32)
        least = magnitude_bits(tl.full([], _LEAST_LARGEST, tl.float32))
        scale = row_scale(tl.maximum(tl.max(magnitude_bits(key)), least))
        if power_of_two_scales:
            rounded = (scale.to(tl.uint32, bitcast=True) + 0x7FFFFF) & 0x7F800000
            scale = tl.where(scale == scale, rounded.to(tl.float32, bitcast=True), scale)
        page_start, row = slot // page_size * page_stride, slot % page_size
        tl.store(cache_keys + page_start + row * _WIDTH + columns, encode_row(key, scale))
        tl.store(cache_scales + page_start // 4 + row, scale)


def launch(
    plan: Plan, cache: IndexCache, keys: torch.Tensor, slots: torch.Tensor, power_of_two_scales: bool
) -> None:
    plan.launch_triton(
        index_append_kernel,
        (len(slots),),
        *cache,
        cache.keys.stride(0),
        keys,
        keys.stride(0),
        slots,
        cache.scales.numel(),
        cache.page_size,
        power_of_two_scales,
        num_warps=1,
    )
