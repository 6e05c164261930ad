"""The ways in which queries and caches are stored, each reduced to strided views of its parts."""

from dataclasses import dataclass
from typing import TypeGuard

import torch

from moeyard.runtime.checks import check_int, check_tensor, has_aligned_rows

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448.0
KINDS = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8: "fp8", torch.float32: "fp32"}
DTYPES = {kind: dtype for dtype, kind in KINDS.items()}
DEFAULT_LATENT = 512

# A scaled row is 512 fp8 values, an fp32 scale for each 128 of them, and 64 bf16 RoPE values.
SCALED_ROW_BYTES = 656
SCALE_GROUP = 128
LEAST_SCALE = 2.0**-126
_SCALED_ROPE_START = 528

# A planar page holds rows of 448 fp8 and 64 bf16 values, and after all of them 8 bytes for each row: an E8M0
# scale for each 64 of its fp8 values, and a spare.
PLANAR_TOKEN_BYTES = 584
PLANAR_WIDTHS = (448, 64)
PLANAR_GROUP = 64
_PLANAR_ROW_BYTES, _PLANAR_SCALE_BYTES = 576, 8

_BYTE_DTYPES = (torch.uint8, torch.int8, FP8)

TensorOrPair = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class LatentViews:
    """The latent and RoPE values of queries [tokens, heads, ...] or of a cache [pages, page_size, ...]."""

    latent: torch.Tensor
    rope: torch.Tensor
    scales: torch.Tensor | None = None  # fp32 for scaled rows, and bytes for planar pages

    @property
    def widths(self) -> tuple[int, int]:
        return self.latent.shape[2], self.rope.shape[2]

    @property
    def kind(self) -> str:
        """The registry's name for the format."""
        if self.scales is None:
            return KINDS[self.latent.dtype]
        return "fp8_656" if self.scales.dtype == torch.float32 else "fp8_584"

    @property
    def parts(self) -> list[torch.Tensor]:
        """The views that hold anything."""
        return [part for part in (self.latent, self.rope, self.scales) if part is not None and part.shape[2]]


def query_views(q: TensorOrPair, latent_dim: int) -> LatentViews:
    return _plain_views("q", q, ("tokens", "heads"), latent_dim)


def cache_views(kv: TensorOrPair, widths: tuple[int, int], name: str = "kv") -> LatentViews:
    """The parts of a cache whose keys must have these (latent, rope) widths."""
    if isinstance(kv, torch.Tensor) and widths == (512, 64) and _is_scaled(kv):
        rows = _scaled_views(kv, name)
    else:
        rows = _plain_views(name, kv, ("pages", "page_size"), widths[0])
    if rows.widths != widths:
        raise ValueError(
            f"{name} has rows of {rows.widths[0]} latent + {rows.widths[1]} RoPE values; "
            f"expected {widths[0]} + {widths[1]}"
        )
    if rows.latent.shape[1] == 0:
        raise ValueError(f"{name} has pages of 0 tokens; expected at least 1")
    return rows


def is_planar(kv: TensorOrPair, widths: tuple[int, int]) -> TypeGuard[torch.Tensor]:
    """Whether `kv` has V4's 584-byte pages, and not plain fp8 rows that happen to be as wide."""
    if not isinstance(kv, torch.Tensor) or kv.dim() != 3 or sum(widths) == PLANAR_TOKEN_BYTES:
        return False
    return kv.shape[2] == PLANAR_TOKEN_BYTES and kv.dtype in _BYTE_DTYPES


def planar_views(kv: torch.Tensor, name: str = "kv") -> LatentViews:
    pages, page_size, _ = kv.shape
    if page_size == 0:
        raise ValueError(f"{name} has pages of 0 tokens; expected at least 1")
    if (pages and not kv[0].is_contiguous()) or kv.storage_offset() % 2 or kv.stride(0) % 2:
        raise ValueError(f"{name} has strides {kv.stride()}; 584-byte pages must be dense and 2-byte aligned")
    data, start = kv.view(torch.uint8), int(kv.storage_offset())

    def plane(width: int, offset: int) -> torch.Tensor:
        return data.as_strided((pages, page_size, width), (kv.stride(0), width, 1), start + offset)

    latent, rope = plane(_PLANAR_ROW_BYTES, 0).tensor_split([PLANAR_WIDTHS[0]], dim=2)
    scales = plane(_PLANAR_SCALE_BYTES, page_size * _PLANAR_ROW_BYTES)
    return LatentViews(latent.view(FP8), rope.view(torch.bfloat16), scales)


def dequantized_rows(kv: LatentViews, pages: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """The whole rows at these places, in fp32."""
    latent = kv.latent[pages, rows].float()
    if kv.scales is not None:
        scales, group = kv.scales[pages, rows], SCALE_GROUP
        if kv.kind == "fp8_584":
            scales, group = scales[:, :-1].view(torch.float8_e8m0fnu).float(), PLANAR_GROUP
        latent *= scales.repeat_interleave(group, dim=1)
    return torch.cat((latent, kv.rope[pages, rows].float()), dim=1)


def why_unreadable(backend: str, kv: LatentViews) -> str | None:
    """Why a backend cannot use a cache in place. A cache is never copied."""
    rows = kv.parts[:2] if kv.kind == "fp8_584" else kv.parts  # a planar row's scales are only 8 bytes
    if backend == "native" and not all(map(has_aligned_rows, rows)):
        return "it needs each row of kv to be dense and 16-byte aligned"
    if any(part.stride(2) != 1 and part.shape[2] > 1 for part in kv.parts):
        return "it needs each row of kv to be dense"
    return None


def latent_width(latent_dim: int | None, *operands: TensorOrPair) -> int:
    """`latent_dim` if given, or else what a (latent, rope) pair shows, or else the default."""
    if latent_dim is not None:
        check_int("latent_dim", latent_dim, least=1)
        return latent_dim
    for operand in operands:
        if _is_pair(operand) and isinstance(operand[0], torch.Tensor) and operand[0].dim():
            return operand[0].shape[-1]
    return DEFAULT_LATENT


def pack_rope_split2(rows: torch.Tensor, *, latent_dim: int = DEFAULT_LATENT) -> torch.Tensor:
    """Reorders each page, or each query token, to hold all its latents and then all its RoPE values.

    `rows` is [pages, page_size, latent + rope] or [tokens, heads, latent + rope], and so is the result.
    """
    plain = _plain_views("rows", rows, ("pages or tokens", "page_size or heads"), latent_dim)
    packed = torch.empty_like(rows, memory_format=torch.contiguous_format)
    latent, rope = unpack_rope_split2(packed, latent_dim=latent_dim)
    latent.copy_(plain.latent)
    rope.copy_(plain.rope)
    return packed


def unpack_rope_split2(
    packed: torch.Tensor, *, latent_dim: int = DEFAULT_LATENT
) -> tuple[torch.Tensor, torch.Tensor]:
    """The (latent, rope) views of a packed tensor, as `mla_decode` and `mla_append` take them."""
    check_tensor("packed", packed, shape=("pages or tokens", "page_size or heads", "latent + rope"))
    count, rows, width = packed.shape
    check_int("latent_dim", latent_dim, least=1, most=width)
    if count and not packed[0].is_contiguous():
        raise ValueError(f"packed has strides {packed.stride()}; expected each page or token to be dense")
    flat = packed.view(count, rows * width)
    latent, rope = flat[:, : rows * latent_dim], flat[:, rows * latent_dim :]
    return latent.view(count, rows, latent_dim), rope.view(count, rows, width - latent_dim)


def _is_pair(operand: object) -> bool:
    return isinstance(operand, tuple | list) and len(operand) == 2


def _is_scaled(kv: torch.Tensor) -> bool:
    return kv.dim() == 3 and kv.shape[2] == SCALED_ROW_BYTES and kv.dtype in _BYTE_DTYPES


def _scaled_views(kv: torch.Tensor, name: str) -> LatentViews:
    if kv.stride(2) != 1 or any(step % 4 for step in (kv.storage_offset(), *kv.stride()[:2])):
        raise ValueError(f"{name} has strides {kv.stride()}; 656-byte rows must be dense and 4-byte aligned")
    return LatentViews(
        kv[..., :DEFAULT_LATENT].view(FP8),
        kv[..., _SCALED_ROPE_START:].view(torch.bfloat16),
        kv[..., DEFAULT_LATENT:_SCALED_ROPE_START].view(torch.float32),
    )


def _plain_views(name: str, operand: TensorOrPair, axes: tuple[str, str], latent_dim: int) -> LatentViews:
    if _is_pair(operand):
        latent = check_tensor(f"{name}[0]", operand[0], shape=(*axes, latent_dim), dtypes=KINDS)
        shape = (*latent.shape[:2], "rope")
        rope = check_tensor(f"{name}[1]", operand[1], shape=shape, dtypes=[latent.dtype])
        return LatentViews(latent, rope)
    whole = check_tensor(name, operand, shape=(*axes, "latent + rope"), dtypes=KINDS)
    if whole.shape[2] < latent_dim:
        raise ValueError(f"{name} has rows of {whole.shape[2]}; expected at least latent_dim = {latent_dim}")
    return LatentViews(*whole.split_with_sizes((latent_dim, whole.shape[2] - latent_dim), dim=2))
