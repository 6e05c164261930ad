"""Refuses a PEFT adapter that is meant for packed experts. PEFT finds no weights there, and goes on."""

from collections.abc import Mapping
from typing import Any

import torch

from moeyard.integrations.transformers.building import family_of_model
from moeyard.integrations.transformers.interface import TENSOR_NAMES
from moeyard.integrations.transformers.modules import PackedExperts


class ChecksAdapters:
    """Comes before a model's own class. PEFT sets `peft_config` once it has injected an adapter."""

    base_model: torch.nn.Module

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":
            _check(self, value)
            hooks = self.base_model._forward_pre_hooks.values()
            if not any(isinstance(hook, _LaterAdapters) for hook in hooks):
                self.base_model.register_forward_pre_hook(_LaterAdapters(self, value))
        super().__setattr__(name, value)


class _LaterAdapters:
    """`PeftModel.add_adapter` writes straight into `peft_config`, so the next forward pass looks there."""

    def __init__(self, model: Any, checked: Mapping[str, Any]) -> None:
        self._model, self._checked = model, dict(checked)

    def __call__(self, *_: object) -> None:
        for adapter, config in getattr(self._model, "peft_config", {}).items():
            if self._checked.get(adapter) is not config:
                _check(self._model, {adapter: config})
                self._checked[adapter] = config


def _check(model: Any, configs: Mapping[str, Any]) -> None:
    for adapter, config in configs.items():
        if target := _packed_target(model, config):
            raise ValueError(
                f"the adapter {adapter!r} targets {target}, which is packed; "
                "merge it into the 16-bit model, and then patch that"
            )


def _packed_target(model: Any, config: Any) -> str | None:
    packed = [name for name, module in model.named_modules() if isinstance(module, PackedExperts)]
    endings = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
    for name in (f"{owner}.{tensor}" for owner in packed for tensor in TENSOR_NAMES):
        if f".{name}".endswith(endings):
            return name
    family = family_of_model(model)
    if family.always_stacked or not getattr(config, "target_modules", None):
        return None
    from peft.tuners.tuners_utils import check_target_module_exists

    # PEFT takes the name of an expert's matrix in a checkpoint to mean the whole stack.
    names = (f"{owner}.0.{stem}" for owner in packed for stem in family.expert_stems)
    return next((name for name in names if check_target_module_exists(config, name)), None)
