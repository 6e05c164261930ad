"""The indexers of DeepSeek-V3.2, GLM-5 and DeepSeek-V4 through our kernels, on keys rounded to E4M3.

Each takes the place of a module's `forward`, and gives what transformers' own would.
"""

from typing import Any

import torch
import torch.nn.functional as F

from moeyard.attention.indexer.api import index_append, index_scores, index_top_k, top_k
from moeyard.attention.indexer.arguments import SLOT_BYTES, WIDTH
from moeyard.integrations.transformers.ambient import as_autocast
from moeyard.integrations.transformers.reading import argument_names, cache_among, modeling_of, shown_by
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.checks import ROW_ALIGNMENT

# transformers' cache has a row for each token, so each is a page. Aligned ones are quicker to read.
ROW_BYTES = round_up(SLOT_BYTES, ROW_ALIGNMENT)
SCRATCH_PAGE = 64


class TokenIndexer:
    """V3.2's and GLM-5's. It keeps its keys in transformers' cache, as bytes."""

    def __init__(self, module: Any) -> None:
        self.module, self.argument_names = module, argument_names(module)
        self.rotates_pairs = module.config.model_type == "glm_moe_dsa"

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        given = dict(zip(self.argument_names, args, strict=False)) | kwargs
        mask, cache = given["attention_mask"], cache_among(given)
        held = None if cache is None else _held_keys(cache.layers[self.module.layer_idx])
        # Packed sequences, or a cache that an unpatched model has filled.
        if mask.dim() == 1 or (held is not None and held.dtype != torch.uint8):
            return type(self.module).forward(self.module, *args, **kwargs)
        with torch.no_grad():
            choose = self._choose_by_counts if mask.dim() == 2 else self._choose_by_mask
            return choose(*self._projected(given), mask, cache)

    def _projected(self, given: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Queries [tokens, heads, 128], their weights, and the new keys [batch, queries, width]."""
        module, hidden, modeling = self.module, given["hidden_states"], modeling_of(self.module)
        q = module.wq_b(given["q_resid"]).unflatten(2, (module.n_heads, -1))
        keys = module.k_norm(module.wk(hidden)).unsqueeze(2)
        rotate = (
            modeling.apply_rotary_pos_emb_interleave if self.rotates_pairs else modeling.apply_rotary_pos_emb
        )
        rope = module.qk_rope_head_dim
        turned = rotate(q[..., :rope], keys[..., :rope], *given["position_embeddings"], unsqueeze_dim=2)
        q, keys = (torch.cat((a, b[..., rope:]), dim=-1) for a, b in zip(turned, (q, keys), strict=True))
        weights = _projected_in_fp32(module.weights_proj, hidden) * (
            module.softmax_scale / module.n_heads**0.5
        )
        return _widened(as_autocast(q).flatten(0, 1)), weights.flatten(0, 1), keys.squeeze(2)

    def _choose_by_counts(
        self, q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, counts: torch.Tensor, cache: Any
    ) -> torch.Tensor:
        """`counts` are running counts of the tokens that are not padding, and only those have keys."""
        module, (batch, queries, _) = self.module, keys.shape
        rows = _rounded_rows(modeling_of(module).prepare_indexer_keys(keys, counts))
        if cache is not None:
            rows = cache.update_compressed_states(rows, module.layer_idx, counts, queries)
        own = counts[:, -queries - 1 :]
        seen = (own[:, 1:] * (own.diff(dim=1) > 0)).flatten()
        ranks = index_top_k(q, weights, *_as_pages(rows), module.index_topk, causal=False, lengths=seen)
        ranks = ranks.view(batch, -1)
        # A static cache's counts start below zero, by as much as it has room left.
        positions = torch.searchsorted(counts, ranks.long(), right=True) + (counts[:, :1] - 1)
        return positions.where(ranks >= 0, -1).int().view(batch, queries, -1)

    def _choose_by_mask(
        self, q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, mask: torch.Tensor, cache: Any
    ) -> torch.Tensor:
        """For transformers 5.17, whose mask is [batch, queries, keys], and whose lists have no -1."""
        module, (batch, queries, _) = self.module, keys.shape
        rows = _rounded_rows(keys)
        if cache is not None:
            rows = cache.update_indexer(rows, module.layer_idx)
        length = rows.shape[1]
        shown = shown_by(mask).expand(batch, queries, length).flatten(0, 1)
        ends = (shown * torch.arange(1, length + 1, dtype=torch.int32, device=q.device)).amax(dim=1)
        scores = index_scores(q, weights, *_as_pages(rows), causal=False, lengths=ends)
        if mask.is_floating_point():
            scores = (scores.view(batch, queries, length) + mask).flatten(0, 1)
        positions = top_k(scores.where(shown, -torch.inf), module.index_topk, lengths=ends)
        return (positions[:, :length] % length).view(batch, queries, -1)  # a short row's last key is hidden


class CompressedScorer:
    """V4's. transformers keeps the compressed keys, so they are rounded at each call."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @torch.no_grad()
    def __call__(
        self, q: torch.Tensor, compressed_kv: torch.Tensor, hidden_states: torch.Tensor
    ) -> torch.Tensor:
        module, (batch, length, _) = self.module, compressed_kv.shape
        weights = _projected_in_fp32(module.weights_proj, hidden_states)
        weights = weights * (module.softmax_scale * module.weights_scaling)
        pages = ceil_div(length, SCRATCH_PAGE)
        cache = q.new_empty((batch * pages, SCRATCH_PAGE, SLOT_BYTES), dtype=torch.uint8)
        slots = _numbered(batch, pages * SCRATCH_PAGE, q.device)[:, :length]
        index_append(cache, _widened(compressed_kv.flatten(0, 1).to(q.dtype)), slots.flatten())
        table = _numbered(batch, pages, q.device)
        operands = (
            _widened(as_autocast(q).flatten(0, 1)),
            weights.flatten(0, 1),
            cache,
            table,
            table.new_full((batch,), length),
        )
        return index_scores(*operands, causal=False, max_context=length).view(batch, q.shape[1], length)


def _held_keys(layer: Any) -> torch.Tensor | None:
    if hasattr(layer, "compressed_states"):
        return layer.compressed_states.get("indexer")
    return getattr(layer, "indexer_keys", None)


def _projected_in_fp32(linear: Any, hidden: torch.Tensor) -> torch.Tensor:
    """An fp16 model keeps this layer in fp32. A packed one has no weight to ask."""
    return linear(hidden.to(linear.weight.dtype) if isinstance(linear, torch.nn.Linear) else hidden).float()


def _widened(rows: torch.Tensor) -> torch.Tensor:
    return rows if rows.shape[-1] == WIDTH else F.pad(rows, (0, WIDTH - rows.shape[-1]))


def _numbered(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    return torch.arange(rows * columns, dtype=torch.int32, device=device).view(rows, columns)


def _rounded_rows(keys: torch.Tensor) -> torch.Tensor:
    batch, queries, _ = keys.shape
    rows = keys.new_zeros((batch * queries, 1, ROW_BYTES), dtype=torch.uint8)
    slots = _numbered(batch, queries, keys.device).flatten()
    index_append(rows[..., :SLOT_BYTES], _widened(keys.flatten(0, 1)), slots)
    return rows.view(batch, queries, ROW_BYTES)


def _as_pages(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The cache, block table and lengths of `rows` [batch, keys, bytes]."""
    batch, length, _ = rows.shape
    table = _numbered(batch, length, rows.device)
    return rows.reshape(-1, 1, ROW_BYTES)[..., :SLOT_BYTES], table, table.new_full((batch,), length)
