"""Prefill and decode of transformers' sparse attention modules through `sparse_mla`.

The caches stay transformers' own, dynamic or static, and are read in place as pages of one token.
"""

from typing import Any

import torch
import torch.nn.functional as F

from moeyard.attention.cache.layouts import FP8, FP8_LARGEST
from moeyard.attention.indexer.api import top_k
from moeyard.attention.indexer.arguments import MOST_K
from moeyard.attention.sparse.api import sparse_mla
from moeyard.integrations.as_built import is_from
from moeyard.integrations.transformers.ambient import refusing_backward, why_mixed_precision
from moeyard.integrations.transformers.attention import PagedAttention, warn_unserved
from moeyard.integrations.transformers.reading import (
    argument_names,
    cache_among,
    is_in_graph,
    modeling_of,
    shown_by,
)
from moeyard.runtime.arithmetic import next_power_of_two


class _SparseAttention(PagedAttention):
    """Takes the place of an attention module's `forward`, and leaves its weights where they are."""

    def __init__(self, module: Any, kv_cache: str | None, selector: Any) -> None:
        """`selector` is the submodule that chooses the keys, if there is one."""
        super().__init__(module, kv_cache)
        self.selector_names = [] if selector is None else argument_names(selector)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, given = self.module, dict(zip(self.argument_names, args, strict=False)) | kwargs
        cache = cache_among(given)
        if cache is not None or not torch.is_grad_enabled():  # otherwise gradients may be wanted
            if (reason := self._why_never(given) or self._why_not(given, cache)) is None:
                with torch.no_grad():
                    out, *others = self._serve(given, cache)
                return refusing_backward(out, module, given["hidden_states"]), *others
            self._check_transformers_can_read(cache, reason)
            warn_unserved(reason)
        return type(module).forward(module, *args, **kwargs)

    def _why_never(self, given: dict[str, Any]) -> str | None:
        module = self.module
        if given.get("output_attentions", module.config.output_attentions):
            return "output_attentions needs weights that sparse_mla never forms"
        if module.training and (torch.is_grad_enabled() or module.attention_dropout):
            return "the model is in training, and sparse_mla has neither gradients nor dropout"
        return why_mixed_precision(module, given["hidden_states"])

    def _why_not(self, given: dict[str, Any], cache: Any) -> str | None:
        raise NotImplementedError

    def _serve(self, given: dict[str, Any], cache: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def _check_transformers_can_read(self, cache: Any, reason: str) -> None:
        """It can, unless we keep something else in the cache than it would."""

    def _select(self, selector: Any, given: dict[str, Any], cache: Any, **own: Any) -> Any:
        """Calls the submodule with those of the arguments that it has in this release."""
        known = given | {"cache": cache, "past_key_values": cache, "layer_idx": self.module.layer_idx} | own
        named = {name: known[name] for name in self.selector_names if name in known}
        return selector(**named)


class IndexedAttention(_SparseAttention):
    """DeepSeek-V3.2's and GLM-5's: absorbed MLA over the tokens that an indexer chooses."""

    def __init__(self, module: Any, kv_cache: str | None) -> None:
        super().__init__(module, kv_cache, module.indexer)

    def _why_not(self, given: dict[str, Any], cache: Any) -> str | None:
        mask, held = given["attention_mask"], self._held_rows(cache)
        if not isinstance(mask, torch.Tensor) or mask.dim() not in (2, 4):
            return "the sequences are packed, or there is no mask"
        if held is not None and not (self._is_latent(held) and _is_bytes(held) == (self.kv_cache == "fp8")):
            return "transformers has filled the cache in a form of its own"
        return self.why_cannot_absorb(None) or (_why_not_plain(mask) if mask.dim() == 4 else None)

    def _check_transformers_can_read(self, cache: Any, reason: str) -> None:
        held = self._held_rows(cache)
        if held is None or not self._is_latent(held):
            return
        keeps_expanded_keys = hasattr(cache, "update_indexer")  # as transformers 5.17 does
        if keeps_expanded_keys or _is_bytes(held):
            raise RuntimeError(f"{reason}, and transformers cannot read this cache; start with a new one")

    def _held_rows(self, cache: Any) -> torch.Tensor | None:
        index = self.module.layer_idx
        keys = None if cache is None or index >= len(cache.layers) else cache.layers[index].keys
        return None if keys is None or keys.dim() < 4 else keys

    def _is_latent(self, rows: torch.Tensor) -> bool:
        return rows.shape[1] == 1 and rows.shape[3] == self.module.kv_lora_rank

    def _serve(self, given: dict[str, Any], cache: Any) -> tuple[Any, ...]:
        module, hidden, mask = self.module, given["hidden_states"], given["attention_mask"]
        q_resid = module.q_a_layernorm(module.q_a_proj(hidden))
        q = module.q_b_proj(q_resid).unflatten(2, (module.num_heads, -1))
        q_plain, q_rope = q.tensor_split([module.qk_nope_head_dim], dim=-1)
        latent, rope = module.kv_a_proj_with_mqa(hidden).tensor_split([module.kv_lora_rank], dim=-1)
        rotate = modeling_of(module).apply_rotary_pos_emb_interleave
        q_rope, rope = rotate(q_rope, rope.unsqueeze(2), *given["position_embeddings"], unsqueeze_dim=2)
        latent, rope = self._cached(module.kv_a_layernorm(latent), rope.squeeze(2), cache)

        if module.indexer is not None:
            own_mask = mask[:, 0] if mask.dim() == 4 else mask
            chosen = self._select(module.indexer, given, cache, q_resid=q_resid, attention_mask=own_mask)
        elif (chosen := given.get("prev_topk_indices")) is None:
            raise ValueError(f"layer {module.layer_idx} shares an indexer, but no layer before it has one")
        positions = _only_shown(chosen, shown_by(mask[:, 0])) if mask.dim() == 4 else chosen
        # Lists of one width share their kernels.
        positions = F.pad(positions, (0, module.config.index_topk - positions.shape[2]), value=-1)

        to_keys, to_values = self._absorbed_weights()
        q_latent = torch.einsum("thd,hdl->thl", q_plain.flatten(0, 1), to_keys)
        attended, _ = sparse_mla(
            (q_latent, q_rope.flatten(0, 1).to(q_latent.dtype)),
            (_as_pages(latent), _as_pages(rope)),
            _slots(positions, latent),
            softmax_scale=module.scaling,
        )
        values = torch.einsum("thl,hvl->thv", attended, to_values)
        out = module.o_proj(values.reshape(*hidden.shape[:2], -1))
        return (out, None, chosen) if "prev_topk_indices" in self.argument_names else (out, None)

    def _cached(self, latent: torch.Tensor, rope: torch.Tensor, cache: Any) -> list[torch.Tensor]:
        """Both parts of all the tokens so far, as [batch, 1, keys, width]."""
        parts = [latent.unsqueeze(1), rope.to(latent.dtype).unsqueeze(1)]
        if cache is None:
            return parts
        if self.kv_cache is None:
            return [*cache.update(*parts, self.module.layer_idx)]
        # As bytes, since torch lacks some of what a cache does for fp8.
        parts = [part.clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8).view(torch.uint8) for part in parts]
        return [part.view(FP8) for part in cache.update(*parts, self.module.layer_idx)]


class CompressedAttention(_SparseAttention):
    """DeepSeek-V4's: one softmax over a window, a sink, and in most layers compressed rows."""

    def __init__(self, module: Any) -> None:
        super().__init__(module, None, module.compressor)

    def _why_not(self, given: dict[str, Any], cache: Any) -> str | None:
        module, (mask, _) = self.module, _masks_among(given)
        if not is_from(type(module).forward, "transformers"):
            return "the attention module's own code has been replaced"
        if (name := module.config._attn_implementation or "eager") != "eager":
            return f"the attention implementation is {name!r}"
        if max(module.sliding_window, module.config.index_topk) > MOST_K:
            return f"sliding_window or index_topk is above {MOST_K}"
        if not isinstance(mask, torch.Tensor) or mask.dim() != 4:
            return "the mask is not one tensor for all heads"
        return _why_not_plain(mask, module.sliding_window)

    def _serve(self, given: dict[str, Any], cache: Any) -> tuple[Any, ...]:
        module, hidden = self.module, given["hidden_states"]
        rotate = modeling_of(module).apply_rotary_pos_emb
        cos, sin = given["position_embeddings"][module.rope_layer_type]
        q_residual = module.q_a_norm(module.q_a_proj(hidden))
        q = module.q_b_norm(module.q_b_proj(q_residual).unflatten(2, (module.num_heads, -1)))
        q = rotate(q, cos, sin, unsqueeze_dim=2)
        rows = rotate(module.kv_norm(module.kv_proj(hidden)).unsqueeze(1), cos, sin)
        if cache is not None:
            rows, _ = cache.update(rows, rows, module.layer_idx)
        window = shown_by(_masks_among(given)[0][:, 0]).expand(*hidden.shape[:2], -1)
        attended, _ = sparse_mla(
            q.flatten(0, 1),
            _as_pages(rows),
            _slots(_listed(window, module.sliding_window), rows),
            softmax_scale=module.scaling,
            sinks=module.sinks.float(),
            latent_dim=module.head_dim,
            **({} if module.compressor is None else self._compressed_lists(given, cache, q_residual)),
        )
        # The values were rotated too, so the result is turned back by the query's position.
        values = rotate(attended.view(q.shape), cos, -sin, unsqueeze_dim=2)
        groups = values.reshape(*hidden.shape[:2], module.config.o_groups, -1)
        return module.o_b_proj(module.o_a_proj(groups).flatten(2)), None

    def _compressed_lists(
        self, given: dict[str, Any], cache: Any, q_residual: torch.Tensor
    ) -> dict[str, Any]:
        """The second cache of `sparse_mla`, and its lists."""
        compressor, counts = self.module.compressor, _masks_among(given)[1]
        batch, queries, _ = q_residual.shape
        rows, mask = self._select(compressor, given, cache, q_residual=q_residual, attention_mask=counts)
        if (length := rows.shape[2]) == 0:
            return {}
        shown = (
            rows.new_ones((), dtype=torch.bool) if mask is None else shown_by(mask).view(batch, queries, -1)
        )
        shown = shown.expand(batch, queries, length)
        lists = {"extra_kv": _as_pages(rows.to(q_residual.dtype))}
        if getattr(compressor, "indexer", None) is not None:
            return lists | {"extra_indices": _slots(_listed(shown, compressor.indexer.index_topk), rows)}
        # A query sees all the rows up to some one. A few widths of list serve every context.
        positions = torch.arange(next_power_of_two(length), dtype=torch.int32, device=rows.device)
        slots = _slots(positions.expand(batch, queries, -1), rows)
        return lists | {
            "extra_indices": slots,
            "extra_lengths": shown.sum(dim=2, dtype=torch.int32).flatten(),
        }


def _masks_among(given: dict[str, Any]) -> tuple[Any, Any]:
    """The window's mask, and the compressor's, which transformers 5.17 does without."""
    mask = given["attention_mask"]
    return (mask["sliding_attention"], mask.get("compression")) if isinstance(mask, dict) else (mask, None)


def _why_not_plain(mask: torch.Tensor, most_shown: int | None = None) -> str | None:
    """Only an eager prefill reads the mask's values, so that no step waits for the device."""
    if mask.shape[1] != 1:
        return "the mask is not one tensor for all heads"
    if is_in_graph(mask) or mask.shape[2] == 1:
        return None
    if mask.is_floating_point() and (shown_by(mask) & (mask != 0)).any():
        return "the mask adds a bias to some keys"
    if most_shown is not None and (shown_by(mask).sum(dim=3) > most_shown).any():
        return "the mask shows a query more keys than sliding_window"
    return None


def _listed(shown: torch.Tensor, most: int) -> torch.Tensor:
    """The positions that `shown` [batch, queries, keys] has for each query, and -1 in the other places."""
    return _only_shown(top_k(shown.flatten(0, 1).float(), most).view(*shown.shape[:2], most), shown)


def _only_shown(positions: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
    return positions.where(
        shown.expand(*positions.shape[:2], -1).gather(2, positions.clamp(min=0).long()), -1
    )


def _slots(positions: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Positions [batch, queries, k] among each request's `rows`, as slots [tokens, k] among all."""
    firsts = torch.arange(len(rows), dtype=torch.int32, device=rows.device) * rows.shape[2]
    return (positions.int() + firsts[:, None, None]).where(positions >= 0, -1).flatten(0, 1)


def _as_pages(rows: torch.Tensor) -> torch.Tensor:
    return rows.contiguous().view(-1, 1, rows.shape[-1])


def _is_bytes(rows: torch.Tensor) -> bool:
    return rows.dtype == torch.uint8
