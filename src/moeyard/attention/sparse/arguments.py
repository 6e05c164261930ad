"""Checks the arguments of `sparse_mla`."""

import math
from dataclasses import dataclass

import torch

from moeyard.attention.arguments import MOST_INDEX, check_indices
from moeyard.attention.cache.layouts import LatentViews, TensorOrPair, cache_views, is_planar, planar_views
from moeyard.runtime.checks import check_limit, check_tensor
from moeyard.runtime.plan import Plan

_MOST_ENTRIES = 1 << 24


@dataclass(frozen=True)
class KeyList:
    """A cache, and the rows of it that each token sees."""

    kv: LatentViews
    indices: torch.Tensor  # [tokens, k]
    lengths: torch.Tensor | None
    block_table: torch.Tensor | None

    @property
    def page_size(self) -> int:
        return self.kv.latent.shape[1]

    @property
    def index_end(self) -> int:
        """The first index that names nothing."""
        pages = len(self.kv.latent) if self.block_table is None else self.block_table.shape[1]
        return pages * self.page_size


@dataclass(frozen=True)
class SparseArguments:
    """A call's arguments after their checks, and its results, in the form that every backend takes."""

    q: LatentViews
    lists: tuple[KeyList, ...]  # one or two
    requests: int | None  # the rows of the block tables, if there are any
    request_ids: torch.Tensor | None
    softmax_scale: float
    sinks: torch.Tensor | None
    q_scale: torch.Tensor | None  # one value
    kv_scale: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor
    max_logits: torch.Tensor | None

    @property
    def request_tokens(self) -> int:
        """Of each request, where no `request_ids` say otherwise."""
        return max(len(self.out) // (self.requests or 1), 1)

    @property
    def log2_scale(self) -> float:
        return self.softmax_scale / math.log(2)


def checked_list(
    plan: Plan,
    prefix: str,
    q: LatentViews,
    kv: TensorOrPair,
    indices: torch.Tensor | None,
    lengths: torch.Tensor | None,
    block_table: torch.Tensor | None,
) -> KeyList:
    """`prefix` starts the names of the four arguments."""
    name, tokens = f"{prefix}kv", len(q.latent)
    if not is_planar(kv, q.widths):
        cache = cache_views(kv, q.widths, name)
    elif q.widths == (512, 0):
        cache = planar_views(kv, name)
    else:
        raise ValueError(f"q has rows of {' + '.join(map(str, q.widths))}; 584-byte pages need 512 + 0")
    indices = check_indices(plan, f"{prefix}indices", indices, (tokens, "k"))
    check_limit(f"{prefix}indices", indices.shape[1], "entries a token", _MOST_ENTRIES)
    if lengths is not None:
        lengths = check_indices(plan, f"{prefix}lengths", lengths, (tokens,))
    if block_table is not None:
        block_table = check_indices(plan, f"{prefix}block_table", block_table, ("batch", "pages a request"))
    keys = KeyList(cache, indices, lengths, block_table)
    check_limit(name, len(cache.latent), "pages", MOST_INDEX)
    check_limit(name if block_table is None else f"{prefix}block_table", keys.index_end, "slots", MOST_INDEX)
    return keys


def count_requests(lists: list[KeyList], tokens: int, has_ids: bool) -> int | None:
    counts = [len(each.block_table) for each in lists if each.block_table is not None]
    if not counts:
        if has_ids:
            raise ValueError("request_ids names rows of a block table; expected block_table too")
        return None
    if counts[-1] != counts[0]:
        raise ValueError(f"extra_block_table has {counts[1]} rows; expected block_table's {counts[0]}")
    check_limit("block_table", counts[0], "requests", MOST_INDEX)
    if not has_ids and tokens and (not counts[0] or tokens % counts[0]):
        raise ValueError(
            f"q has {tokens} tokens; without request_ids, expected a multiple of the batch, {counts[0]}"
        )
    return counts[0]


def checked_scale(name: str, scale: torch.Tensor | None) -> torch.Tensor | None:
    if scale is None:
        return None
    if check_tensor(name, scale, dtypes=[torch.float32]).numel() != 1:
        raise ValueError(f"{name} has {scale.numel()} values; expected 1")
    return scale.view(1)
