"""Layers of transformers' caches that keep MLA's latents in pages: one that grows, and a static one."""

from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicLayer, StaticLayer

from moeyard.attention.cache.api import mla_append
from moeyard.runtime import torch_hooks
from moeyard.runtime.arithmetic import round_up

PAGE = 64


class StepIndices(NamedTuple):
    """Where a decode step writes each request's new token, and which tokens it then reads."""

    slots: torch.Tensor
    page_size: int
    block_table: torch.Tensor
    seq_lens: torch.Tensor  # with the new token
    expected_context: int


class PagedLatentLayer(DynamicLayer):
    """`rows` [batch, capacity, latent + rope] has whole pages for each request, and grows by doubling.

    `keys` and `values` view its latent and RoPE parts. transformers may crop, reorder or replace them as in
    any dynamic cache; whatever they then hold is copied back into pages before the next token is added.
    """

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, plain: Any, row_dtype: torch.dtype) -> None:
        super().__init__()
        self.row_dtype = row_dtype
        self.rows = torch.empty(0, 0, 0)
        if plain.is_initialized:
            self.lazy_initialization(plain.keys, plain.values)
            self.keys, self.values = plain.keys, plain.values

    def extend(self, latent: torch.Tensor, rope: torch.Tensor) -> None:
        """Counts in new tokens, each part [batch, 1, new tokens, width], that are yet to be written."""
        if not self.is_initialized:
            self.lazy_initialization(latent, rope)
        batch, _, new, latent_dim = latent.shape
        length = self.get_seq_length()
        # A compiled step cannot compare addresses, so it copies the cache, as transformers' own does.
        # Its spare page keeps a full last page, or an only one, from needing a graph of its own.
        is_compiling = torch.compiler.is_compiling()
        if is_compiling or not self._can_extend_rows() or length + new > self.rows.shape[1]:
            capacity = round_up(length + new + PAGE if is_compiling else max(length + new, 2 * length), PAGE)
            self.rows = latent.new_empty((batch, capacity, latent_dim + rope.shape[-1]), dtype=self.row_dtype)
            if length:
                held = self.keys.to(latent.dtype), self.values.to(latent.dtype)
                _write(self.rows, *held, _all_slots(self.rows)[:, :length])
        self.keys, self.values = _parts(self.rows, length + new, latent_dim)

    def start_step(self, latent: torch.Tensor, rope: torch.Tensor, mask: torch.Tensor | None) -> StepIndices:
        """Counts in one token, of whose parts only the shapes matter."""
        self.extend(latent, rope)
        return _step_indices(self, mask)

    def newest_slots(self, count: int) -> torch.Tensor:
        (batch, capacity, _), start = self.rows.shape, self.get_seq_length() - count
        firsts = torch.arange(start, start + batch * capacity, capacity, device=self.rows.device)
        return firsts.unsqueeze(1) + torch.arange(count, device=self.rows.device)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For transformers' own attention, which serves prefill."""
        return _updated(self, key_states, value_states)

    def _can_extend_rows(self) -> bool:
        """Whether `keys` and `values` still view the start of `rows`, and `rows` may be written."""
        length = self.get_seq_length()
        if length == 0 or (self.rows.is_inference() and not torch.is_inference_mode_enabled()):
            return False
        return all(
            (held.data_ptr(), held.shape, held.stride()) == (view.data_ptr(), view.shape, view.stride())
            for held, view in zip(
                (self.keys, self.values), _parts(self.rows, length, self.keys.shape[-1]), strict=True
            )
        )


class StaticLatentLayer(StaticLayer):
    """`rows` is allocated once and the length stays on the device, so that a graph can replay a step.

    `keys` and `values` view the parts of `rows`, and assigning to them writes it in place.
    """

    rows: torch.Tensor
    cumulative_length: torch.Tensor

    def __init__(self, plain: Any, row_dtype: torch.dtype) -> None:
        # The base class would assign None to `keys`, which older compilers then read past the property.
        self.is_initialized, self.max_cache_len = False, plain.max_cache_len
        self.row_dtype, self.cumulative_length = row_dtype, plain.cumulative_length
        self.handed: tuple[torch.Tensor | None, StepIndices] | None = None
        if plain.is_initialized:
            self.lazy_initialization(plain.keys, plain.values)
            _write(self.rows, plain.keys, plain.values, _all_slots(self.rows)[:, : self.max_cache_len])

    @property
    def keys(self) -> Any:
        return _parts(self.rows, self.max_cache_len, self.k_head_dim)[0] if self.is_initialized else None

    @keys.setter
    def keys(self, latent: Any) -> None:
        self.keys.copy_(latent)

    @property
    def values(self) -> Any:
        return _parts(self.rows, self.max_cache_len, self.k_head_dim)[1] if self.is_initialized else None

    @values.setter
    def values(self, rope: Any) -> None:
        self.values.copy_(rope)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.batch_size, self.num_heads, _, self.k_head_dim = key_states.shape
        self.v_head_dim = value_states.shape[-1]
        shape = self.batch_size, round_up(self.max_cache_len, PAGE), self.k_head_dim + self.v_head_dim
        # Zeros, since transformers' attention multiplies the rows that it masks.
        self.rows = key_states.new_zeros(shape, dtype=self.row_dtype)
        self.cumulative_length = self.cumulative_length.to(self.device)
        if not torch.compiler.is_compiling():
            torch_hooks.mark_static_address(self.rows)
            torch_hooks.mark_static_address(self.cumulative_length)
        self.is_initialized = True

    def extend(self, latent: torch.Tensor, rope: torch.Tensor) -> None:
        if not self.is_initialized:
            self.lazy_initialization(latent, rope)
        if len(latent) != len(self.rows):
            raise ValueError(f"the batch is {len(latent)}, but the static cache holds {len(self.rows)}")
        self.cumulative_length.add_(latent.shape[2])
        self.handed = None

    def start_step(self, latent: torch.Tensor, rope: torch.Tensor, mask: torch.Tensor | None) -> StepIndices:
        handed = self.handed
        self.extend(latent, rope)
        return handed[1] if handed is not None and handed[0] is mask else _step_indices(self, mask)

    def hand_on(self, following: Any, mask: torch.Tensor | None, indices: StepIndices) -> None:
        """A static cache's layers fill alike, so a step computes its indices only once."""
        if isinstance(following, StaticLatentLayer) and following.max_cache_len == self.max_cache_len:
            following.handed = mask, indices

    def newest_slots(self, count: int) -> torch.Tensor:
        """Past the cache's end it fails as transformers' cache does, and never names a neighbour's rows."""
        positions = self.cumulative_length + torch.arange(-count, 0, device=self.rows.device)
        return _all_slots(self.rows)[:, : self.max_cache_len].index_select(1, positions)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return _updated(self, key_states, value_states)


LatentLayer = PagedLatentLayer | StaticLatentLayer


def pages_of(rows: torch.Tensor, page_size: int = PAGE) -> torch.Tensor:
    return rows.view(-1, page_size, rows.shape[-1])


def _step_indices(layer: LatentLayer, mask: torch.Tensor | None) -> StepIndices:
    """Under a mask each token is a page, so padding may lie anywhere."""
    (batch, capacity, _), device = layer.rows.shape, layer.rows.device
    slots, length, most = layer.newest_slots(1).flatten(), layer.get_seq_length(), layer.keys.shape[2]
    if mask is None:
        table = torch.arange(batch * (capacity // PAGE), device=device).view(batch, -1)
        return StepIndices(slots, PAGE, table, slots.new_zeros(batch) + length, most)
    if mask.dim() == 4:
        mask = mask[:, 0, -1] == 0 if mask.is_floating_point() else mask[:, 0, -1]
    visible = mask[:, :most].bool().expand(batch, -1)
    visible = visible & (torch.arange(visible.shape[1], device=device) < length)
    firsts = torch.arange(0, batch * capacity, capacity, device=device).unsqueeze(1)
    table = firsts + visible.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    return StepIndices(slots, 1, table, visible.sum(dim=1), most)


def _updated(
    layer: LatentLayer, latent: torch.Tensor, rope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    layer.extend(latent, rope)
    _write(layer.rows, latent, rope, layer.newest_slots(latent.shape[2]))
    return layer.keys.to(latent.dtype), layer.values.to(latent.dtype)


def _parts(rows: torch.Tensor, length: int, latent_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    used = rows[:, None, :length]
    return used[..., :latent_dim], used[..., latent_dim:]


def _all_slots(rows: torch.Tensor) -> torch.Tensor:
    batch, capacity, _ = rows.shape
    return torch.arange(batch * capacity, device=rows.device).view(batch, capacity)


def _write(rows: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor, slots: torch.Tensor) -> None:
    mla_append(pages_of(rows), latent.detach().flatten(0, 2), rope.detach().flatten(0, 2), slots.flatten())
