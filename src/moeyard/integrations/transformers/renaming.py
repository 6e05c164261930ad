"""From a checkpoint's names and tensors to a model's own, by the tables that from_pretrained uses."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from moeyard.checkpoints.families import NUMBERED_STEMS, USUAL_STEMS
from moeyard.checkpoints.matrices import StoredTensor


class Names:
    def __init__(self, model: Any) -> None:
        self.model, self.own = model, model.state_dict()
        table = get_model_conversion_mapping(model)
        self._renamings = [each for each in table if isinstance(each, WeightRenaming)]
        self._converters = [each for each in table if isinstance(each, WeightConverter)]
        self._is_unwrapped = not any("language_model." in name for name in self.own)

    def place_of(self, stored_name: str) -> tuple[str, str | None]:
        """The model's name for a tensor, and the pattern of any converter that it must pass through."""
        name = stored_name.replace("language_model.", "", 1) if self._is_unwrapped else stored_name
        prefix = self.model.base_model_prefix
        renamed, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self.own)
        if renamed in self.own:
            return renamed, pattern
        unchanged, _ = rename_source_key(name, [], [], prefix, self.own)
        return (unchanged, None) if unchanged in self.own else (renamed, pattern)

    def converter(self, pattern: str) -> Any:
        return next(each for each in self._converters if pattern in each.source_patterns)


@dataclass
class Conversion:
    """Stored tensors that transformers splits, joins or reorders into one or more of the model's."""

    model: Any
    target: str  # the first of those
    converter: Any
    sources: list[tuple[str, str, StoredTensor]] = field(default_factory=list)  # name, pattern, tensor

    def run(self, read: Callable[[StoredTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, pattern, stored in sorted(self.sources, key=lambda source: dot_natural_key(source[0])):
            converter.add_tensor(self.target, name, pattern, functools.partial(read, stored))
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        try:
            results = self.run(lambda stored: torch.empty(stored.shape, device="meta"))
        except Exception as error:  # a wrong shape may fail anywhere in transformers
            cause = " ".join(str(error).split())
            raise self.sources[0][2].fault(f"does not convert to {self.target}: {cause}") from error
        return {name: tuple(value.shape) for name, value in results.items()}


def expert_stems_of(model: Any) -> tuple[str, str, str] | None:
    """The names under which from_pretrained looks for each expert's matrices, if it does."""
    model = next(each for each in model.modules() if isinstance(each, PreTrainedModel))
    patterns = " ".join(name for each in get_model_conversion_mapping(model) for name in each.source_patterns)
    return next(
        (stems for stems in (USUAL_STEMS, NUMBERED_STEMS) if f"experts.*.{stems[0]}" in patterns), None
    )
