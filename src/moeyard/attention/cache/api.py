"""`mla_append`: the op, its torch backend and the launch of its C++ kernel."""

import dataclasses
import math
from pathlib import Path

import torch

from moeyard.attention.arguments import MOST_INDEX, check_indices, scale_for_each
from moeyard.attention.cache.layouts import (
    FP8,
    FP8_LARGEST,
    KINDS,
    LEAST_SCALE,
    PLANAR_GROUP,
    PLANAR_WIDTHS,
    SCALE_GROUP,
    LatentViews,
    TensorOrPair,
    cache_views,
    is_planar,
    planar_views,
    why_unreadable,
)
from moeyard.attention.native_operands import cache_constants, element_code, indices, scales, strided
from moeyard.attention.registry import Case, why_no_variant
from moeyard.runtime.checks import FLOAT_DTYPES, check_limit, check_tensor
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Geometry, Plan

_VALUES_PER_THREAD = 4


@op(
    "mla",
    empty_results=lambda **_: None,
    writes=("kv",),
    device_of="latent",
    samples=imported_on_use("moeyard.attention.cache.samples:mla_append_samples"),
    compare=imported_on_use("moeyard.attention.cache.samples:compare_mla_append"),
)
def mla_append(
    plan: Plan,
    kv: TensorOrPair,
    latent: torch.Tensor,
    rope: torch.Tensor,
    slots: torch.Tensor,
    *,
    kv_scale: torch.Tensor | None = None,
    backend: str | None = None,
) -> None:
    """Writes each token to its slot, `page * page_size + offset`. A slot outside the cache is skipped."""
    tokens = len(check_tensor("latent", latent, shape=("tokens", "latent")))
    check_tensor("latent", latent, dtypes=FLOAT_DTYPES)
    check_limit("latent", tokens, "tokens", MOST_INDEX)
    check_tensor("rope", rope, shape=(tokens, "rope"), dtypes=FLOAT_DTYPES)
    slots = check_indices(plan, "slots", slots, (tokens,))
    widths = latent.shape[1], rope.shape[1]
    if not is_planar(kv, widths):
        cache = cache_views(kv, widths)
    elif widths == PLANAR_WIDTHS:
        cache = planar_views(kv)
    else:
        raise ValueError(
            f"latent and rope have {widths[0]} + {widths[1]} values; 584-byte pages take 448 + 64"
        )
    check_limit("kv", cache.latent.shape[1], "tokens a page", MOST_INDEX)
    kv_scale = scale_for_each(plan, "kv_scale", kv_scale, tokens, "token")
    backend = plan.choose_backend("mla", backend, lambda name: _why_unsupported(name, cache, plan.info.arch))
    if backend == "torch":
        plan.compute(_reference, cache, latent, rope, slots, kv_scale)
    elif tokens:
        if backend == "native":
            launch = _launch_native
        else:
            from moeyard.attention.cache.triton.append import launch
        launch(plan, cache, plan.aligned(latent), plan.aligned(rope), slots, kv_scale)


def _why_unsupported(backend: str, kv: LatentViews, arch: str) -> str | None:
    """The C++ kernel writes what the C++ decode kernels read. All of those take fp8 queries."""
    case = Case(arch, "fp8", kv.kind, kv.widths, heads=1, queries=1)
    if kv.kind == "fp8_584":  # wherever 656-byte rows are
        case = dataclasses.replace(case, cache="fp8_656", widths=(512, 64))
    if backend == "native" and (reason := why_no_variant(backend, case)):
        return reason
    return why_unreadable(backend, kv)


def _reference(
    kv: LatentViews,
    latent: torch.Tensor,
    rope: torch.Tensor,
    slots: torch.Tensor,
    kv_scale: torch.Tensor | None,
) -> None:
    pages, page_size, _ = kv.latent.shape
    kept = (slots >= 0) & (slots < pages * page_size)
    latent, rope, slots = latent[kept].float(), rope[kept].float(), slots[kept].long()
    if kv_scale is not None:
        latent, rope = latent / kv_scale[kept, None], rope / kv_scale[kept, None]
    place = (slots // page_size, slots % page_size)
    if kv.scales is not None:
        groups = latent.unflatten(1, (-1, PLANAR_GROUP if kv.kind == "fp8_584" else SCALE_GROUP))
        largest = groups.abs().nan_to_num(0, math.inf).amax(dim=2)
        group_scales = (largest * (1 / FP8_LARGEST)).clamp(min=LEAST_SCALE)
        if kv.kind == "fp8_584":
            codes = ((group_scales.view(torch.int32) + 0x7FFFFF) >> 23).clamp(max=254)  # rounded up
            group_scales = (codes << 23).view(torch.float32)
            kv.scales[place] = torch.nn.functional.pad(codes, (0, 1)).to(torch.uint8)
        else:
            kv.scales[place] = group_scales
        latent = (groups / group_scales[..., None]).flatten(1)
    for part, values in ((kv.latent, latent), (kv.rope, rope)):
        if part.dtype == FP8:
            values = values.clamp(-FP8_LARGEST, FP8_LARGEST)
        part[place] = values.to(part.dtype)


def _launch_native(
    plan: Plan,
    kv: LatentViews,
    latent: torch.Tensor,
    rope: torch.Tensor,
    slots: torch.Tensor,
    kv_scale: torch.Tensor | None,
) -> None:
    pages, page_size, _ = kv.latent.shape
    params = {
        **strided("kv_latent", kv.latent),
        **strided("kv_rope", kv.rope),
        **indices("slots", slots),
        **scales("kv_scale", kv_scale),
        "kv_scales": kv.scales,
        "latent": latent,
        "rope": rope,
        "latent_stride": latent.stride(0) * latent.element_size(),
        "rope_stride": rope.stride(0) * rope.element_size(),
        "slot_count": pages * page_size,
        "page_size": page_size,
    }
    source = append_source(kv.widths, kv.kind, KINDS[latent.dtype], KINDS[rope.dtype])
    plan.launch(source, params, Geometry((len(slots),), sum(kv.widths) // _VALUES_PER_THREAD, overlap=True))


def append_source(widths: tuple[int, int], cache: str, latent: str, rope: str) -> KernelSource:
    return KernelSource.of(
        Path(__file__).parent / "native/append.cuh",
        "mla_append",
        LATENT=widths[0],
        ROPE=widths[1],
        **cache_constants("fp8_656" if cache == "fp8_584" else cache),
        PLANAR=cache == "fp8_584",
        NEW_LATENT=element_code(latent),
        NEW_ROPE=element_code(rope),
    )
