"""Launches `prepare.cuh`."""

from pathlib import Path

import torch

from moeyard.attention.cache.layouts import LatentViews
from moeyard.attention.native_operands import cache_constants, indices, scales, strided
from moeyard.layers.native.head_product import head_product
from moeyard.layers.spec import NewTokens
from moeyard.moe.native.rows import VECTOR_ELEMENTS, float_type
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan

_CACHES = ("bf16", "fp16", "fp8", "fp8_656")
_ROPE_PER_THREAD = 16
_MOST_LATENT, _MOST_ROPE, _MOST_ROWS = 512, 128, 1 << 28  # the RoPE threads are counted in 32 bits


def why_unsupported(kv: LatentViews, q: torch.Tensor) -> str | None:
    latent, rope = kv.widths
    if kv.kind not in _CACHES:
        return f"it takes a cache in {', '.join(_CACHES)}, not {kv.kind}"
    if latent > _MOST_LATENT or rope > _MOST_ROPE or rope % _ROPE_PER_THREAD:
        return (
            f"the widths are {latent} + {rope}; it takes a latent of up to {_MOST_LATENT}, "
            f"and RoPE of a multiple of {_ROPE_PER_THREAD} up to {_MOST_ROPE}"
        )
    return f"it takes up to {_MOST_ROWS} tokens times heads" if q.shape[:2].numel() > _MOST_ROWS else None


def launch(plan: Plan, new: NewTokens, out: torch.Tensor) -> None:
    tokens, heads, _ = new.q.shape
    (pages, page_size, _), rope_width = new.kv.latent.shape, new.kv.widths[1]
    latent, rope = plan.aligned(new.latent), plan.aligned(new.rope) if rope_width else new.rope
    product = head_product(plan, new.q, new.key_up)
    latent_blocks = ceil_div(32 * tokens, product.threads)
    rope_blocks = ceil_div(tokens * (heads + 1) * rope_width // _ROPE_PER_THREAD, product.threads)
    params = {
        **product.params,
        **strided("kv_latent", new.kv.latent),
        **strided("kv_rope", new.kv.rope),
        **indices("positions", new.positions),
        **indices("slots", new.slots),
        **scales("kv_scale", new.kv_scale),
        "latent": latent,
        "rope": rope,
        "norm_weight": plan.aligned(new.norm_weight),
        "table": new.rope_table,
        "out": out,
        "latent_stride": latent.stride(0) // VECTOR_ELEMENTS,
        "rope_stride": rope.stride(0) // VECTOR_ELEMENTS,
        "slot_count": pages * page_size,
        "table_rows": len(new.rope_table),
        "page_size": page_size,
        "table_type": float_type(new.rope_table),
        "latent_blocks": latent_blocks,
        "rope_blocks": rope_blocks,
        "eps": new.eps,
    }
    source = KernelSource.of(
        Path(__file__).with_suffix(".cuh"),
        "mla_prepare",
        **product.constants,
        **cache_constants(new.kv.kind),
        ROPE=rope_width,
        INTERLEAVED=new.interleaved,
    )
    blocks = product.blocks + latent_blocks + rope_blocks
    plan.launch(source, params, Geometry((blocks,), product.threads, product.shared_bytes, overlap=True))
