"""A model's decode steps on a static cache, each one replay of a graph."""

import functools
import inspect
import operator
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import cache_utils

from moeyard.integrations.transformers.capturing import Step, captured
from moeyard.integrations.transformers.whole_layers import WholeLayers

LEAST_ROOM = 1024  # new tokens that a cache has room for; a longer sequence gets room to double

# A sliding layer counts its tokens on the host. The layer that keeps them all does not, and under the
# same mask it gives the same result. Some of these names are not in every release.
_WITHOUT_WINDOW = {
    "StaticSlidingWindowLayer": "StaticLayer",
    "StaticSlidingWindowCompressedLayer": "StaticCompressedLayer",
}


class NotCapturableError(RuntimeError):
    """Its text says why the model's steps must run eagerly."""


class StaticSteps:
    """Prefill, and then one token at a time, up to `most_tokens` in all. It captures a step at once.

    transformers' attention reads the whole of a static cache, so the cache starts small. When it is full,
    a step is captured on a larger one.
    """

    def __init__(
        self,
        model: Any,
        prompt: torch.Tensor,
        mask: torch.Tensor | None,
        positions: torch.Tensor | None,
        most_tokens: int,
    ) -> None:
        self._model, self._most_tokens = model, most_tokens
        self._prompt, self._positions = prompt, positions
        self._mask = None if mask is None or mask.all() else mask.bool()
        self._length = prompt.shape[1]
        self._layers = WholeLayers.of(model, len(prompt))
        self._step, self._replay = self._capture()

    def prefill(self) -> torch.Tensor:
        """The logits of each request's last token."""
        # On a cache of the prompt's size, transformers attends as it does on a dynamic one.
        cache = _static_cache(self._model, self._length)
        logits = _last_logits(self._model, cache, self._prompt, self._mask, self._positions)
        if self._layers:
            self._layers.reorder(cache)
        self._step.resume(cache, None if self._positions is None else self._positions[..., -1:] + 1)
        return logits

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        """The logits that follow `tokens` [batch]. The next call overwrites them."""
        if self._length == self._step.capacity:
            full = self._step
            del self._replay  # a graph's end frees cuBLAS's workspace, which the next one must not yet share
            self._step, self._replay = self._capture()
            self._step.resume(full.cache, full.positions)
        self._step.tokens.copy_(tokens[:, None])
        self._length += 1
        return self._replay()

    def _capture(self) -> tuple["_Step", Step]:
        capacity = min(self._most_tokens, self._length + max(self._length, LEAST_ROOM))
        step = _Step(self._model, self._layers, self._prompt, self._mask, self._positions, capacity)
        try:
            step()  # allocates the cache
            before = _host_state(step.cache)
            replay = captured(step, self._prompt.device)
        except Exception as error:  # a family's code may do anything
            names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            place = next(name for name in reversed(names) if name != "__torch_function__")
            cause = " ".join(str(error).split())
            raise NotCapturableError(f"{place} raised {type(error).__name__}: {cause:.200}") from error
        after = _host_state(step.cache)
        if changed := [name for name in after if before.get(name) != after[name]]:
            raise NotCapturableError(f"each step changes {changed[0]}, which a graph would not see")
        return step, replay


class _Step:
    """One token for each request. Whatever differs between two calls is in tensors that stay in place."""

    def __init__(
        self,
        model: Any,
        layers: WholeLayers | None,
        prompt: torch.Tensor,
        mask: torch.Tensor | None,
        positions: torch.Tensor | None,
        capacity: int,
    ) -> None:
        self.capacity = capacity
        self.cache = _static_cache(model, capacity)
        self.cache.moeyard_is_unpadded = mask is None  # MLA then reads whole pages
        self.tokens = prompt.new_zeros(len(prompt), 1)
        self.positions = None if positions is None else positions.new_zeros(*positions.shape[:-1], 1)
        # Causality hides the tokens that are yet to come, so the mask never changes.
        to_come = 0, capacity - prompt.shape[1]
        self.mask = None if mask is None else torch.nn.functional.pad(mask, to_come, value=True)
        self._logits = layers.logits if layers else functools.partial(_last_logits, model)
        if layers:
            layers.prepare(
                self.cache, len(prompt), capacity + (0 if positions is None else int(positions.max()))
            )

    def __call__(self) -> torch.Tensor:
        logits = self._logits(self.cache, self.tokens, self.mask, self.positions)
        if self.positions is not None:
            self.positions += 1
        return logits

    def resume(self, cache: Any, positions: torch.Tensor | None) -> None:
        """Goes on from a cache that is no larger: each of its tensors is the start of one of ours."""
        ours = dict(_tensors(self.cache))
        for tensor in ours.values():
            tensor.zero_()
        for name, tensor in _tensors(cache):
            if name not in ours or any(map(operator.gt, tensor.shape, ours[name].shape)):
                raise NotCapturableError(f"a step has no place for {name} of the tokens before it")
            ours[name][tuple(map(slice, tensor.shape))].copy_(tensor)
        if self.positions is not None and positions is not None:
            self.positions.copy_(positions)


def _static_cache(model: Any, capacity: int) -> Any:
    try:
        cache = transformers.StaticCache(config=model.config, max_cache_len=capacity)
    except KeyError as error:
        version = transformers.__version__
        raise NotCapturableError(f"transformers {version} has no static cache for {error} layers") from error
    for index, layer in enumerate(cache.layers):
        if name := _WITHOUT_WINDOW.get(type(layer).__name__):
            cache.layers[index] = getattr(cache_utils, name)(max_cache_len=capacity)
    return cache


def _last_logits(
    model: Any, cache: Any, ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None
) -> torch.Tensor:
    accepted = inspect.signature(model.forward).parameters
    inputs = {"cache" if "cache" in accepted else "past_key_values": cache, "attention_mask": mask}
    optional = {"position_ids": positions, "logits_to_keep": 1}
    inputs |= {name: value for name, value in optional.items() if name in accepted}
    return model(ids, use_cache=True, return_dict=True, **inputs).logits[:, -1]


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{name}[{key!r}]")
    else:
        yield name, value


def _state(cache: Any) -> Iterator[tuple[str, Any]]:
    for index, layer in enumerate(cache.layers):
        for key, value in vars(layer).items():
            yield from _leaves(value, f"cache.layers[{index}].{key}")


def _tensors(cache: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, value) for name, value in _state(cache) if isinstance(value, torch.Tensor))


def _host_state(cache: Any) -> dict[str, Any]:
    """What a graph takes for granted: each tensor's place, and all other values."""
    return {
        name: (value.data_ptr(), value.shape) if isinstance(value, torch.Tensor) else value
        for name, value in _state(cache)
    }
