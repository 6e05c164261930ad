"""`save_pretrained` for a model with packed weights. It writes them as `moeyard quantize` does."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from moeyard.checkpoints.compressed import (
    ExpertRecords,
    expert_tensors,
    guard_against_misreading,
    matrix_tensors,
    quantization_config,
)
from moeyard.checkpoints.config import CONFIG, VERSION, VERSION_KEY
from moeyard.checkpoints.contents import layer_number
from moeyard.checkpoints.experts import ExpertWeights
from moeyard.checkpoints.families import Family
from moeyard.checkpoints.joining import join_rows, joined_record, split_rows, unstack
from moeyard.checkpoints.json_files import read_json, write_json
from moeyard.formats.numbers import Format
from moeyard.formats.tensor import record_of
from moeyard.integrations.transformers.adapters import ChecksAdapters
from moeyard.integrations.transformers.ambient import default_modes
from moeyard.integrations.transformers.building import family_of_model
from moeyard.integrations.transformers.interface import experts_modules
from moeyard.integrations.transformers.modules import PackedExperts, PackedLinear
from moeyard.matmul.weight import Weight
from moeyard.moe.holder import WeightHolder

StateDict = dict[str, torch.Tensor]


def teach_to_save(model: Any) -> None:
    """By a subclass: a method kept on the model would be a cycle, and `del model` would free nothing."""
    # A wrapper, such as PEFT's, has a way of its own to save.
    model = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if model is not None and _packed_modules(model) and not isinstance(model, SavesPacked):
        model.__class__ = _saving_class(model.__class__)


class SavesPacked:
    """Comes before a model's own class, and hands all options on to it."""

    def save_pretrained(
        self: Any,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: StateDict | None = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        modules = _packed_modules(self)
        if any(getattr(module, "sharding", None) for module in modules.values()):
            raise ValueError(
                "this rank holds only its share of the experts; moeyard quantize writes them all"
            )
        family = family_of_model(self)
        experts = {
            layer_number(name) or 0: _expert_records(module) for name, module in experts_modules(self).items()
        }
        linears = {
            name: _linear_record(each) for name, each in modules.items() if isinstance(each, PackedLinear)
        }
        guard = guard_against_misreading(family, (records[1] for records in experts.values() if records))
        if guard and options.get("push_to_hub"):
            raise ValueError(
                "save_pretrained would upload before the config is whole, and transformers would then "
                "misread the experts; call model.push_to_hub"
            )
        respell = functools.partial(_respell, family)
        if state_dict is not None:
            state_dict = dict(state_dict)
            for name, module in modules.items():
                respell(module, state_dict, f"{name}.", {})
        with contextlib.ExitStack() as restore:
            restore.enter_context(default_modes())
            if linears or any(experts.values()):
                if not family.is_listed:  # transformers' way back to the published names may garble ours
                    options.setdefault("save_original_format", False)
                settings = {
                    "quantization_config": quantization_config(experts, linears),
                    VERSION_KEY: VERSION,
                }
                restore.enter_context(_config_with(self.config, settings))
            # Hooks take each module's unpacked copy off the GPU before the next one is made.
            for module in modules.values():
                restore.enter_context(module.register_state_dict_post_hook(respell))
            save = _own_class(self).save_pretrained
            result = save(self, save_directory, is_main_process, state_dict, *args, **options)
        if guard and _writes_config(self, is_main_process):  # transformers never saves that key itself
            path = Path(save_directory, CONFIG)
            write_json(path, read_json(path) | guard)
        return result

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank_model, (_own_class(self),), self.__getstate__()


@functools.cache
def _saving_class(own: type) -> type:
    """transformers looks a model up by the name and the module of its class."""
    return type(
        own.__name__,
        (ChecksAdapters, SavesPacked, own),
        {"__module__": own.__module__, "__doc__": own.__doc__},
    )


def _own_class(model: object) -> Any:
    order = type(model).__mro__
    return order[order.index(SavesPacked) + 1]


def _writes_config(model: Any, is_main_process: bool) -> bool:
    """Of a model with an adapter, transformers saves only that."""
    is_saving = getattr(model, "should_save_on_this_rank", bool)(is_main_process)
    return is_saving and not getattr(model, "_hf_peft_config_loaded", False)


def _blank_model(own: type) -> object:
    return object.__new__(_saving_class(own))


def _respell(family: Family, module: Any, state: StateDict, prefix: str, metadata: object) -> None:
    def take(path: str) -> Weight:
        holder: WeightHolder = module.get_submodule(path)
        keys = [key for key in state if key.startswith(f"{prefix}{path}.")]
        return holder.stored_in({key: state.pop(key).cpu() for key in keys}, f"{prefix}{path}.")

    if isinstance(module, PackedLinear):
        if f"{prefix}matrix.data" in state:
            weight = take("matrix")
            whole = join_rows(unstack(weight)) if len(weight.shape) == 3 else weight
            state.update(matrix_tensors(prefix[:-1], whole))
    elif f"{prefix}moe.down.data" in state:
        biases = [state.pop(f"{prefix}moe.{name}_bias", None) for name in ("gate_up", "down")]
        weights = ExpertWeights(take("moe.gate_up"), take("moe.down"), *biases)
        if isinstance(weights.down, torch.Tensor) and module.layout.has_biases == (biases[0] is not None):
            state.update({prefix + name: tensor for name, tensor in module.layout.tensors(weights).items()})
        else:
            state.update(expert_tensors(prefix, family.expert_stems, weights))


def _packed_modules(model: Any) -> dict[str, Any]:
    return {
        name: each for name, each in model.named_modules() if isinstance(each, PackedExperts | PackedLinear)
    }


def _expert_records(module: Any) -> ExpertRecords | None:
    """The formats in which its matrices are written, or None for floats."""
    if not isinstance(module, PackedExperts) or module.moe.down.packed.record.scale is None:
        return None
    gate_up, down = module.moe.gate_up.packed, module.moe.down.packed
    if gate_up.record.has_fp32_block_scales:  # parting gate from up may cut blocks, or give them back
        return record_of(split_rows(gate_up.unpack(), 2)[0]), down.record
    return gate_up.record, down.record


def _linear_record(module: PackedLinear) -> Format:
    packed = module.matrix.packed
    groups, rows = (1, *packed.shape)[-3:-1]
    return joined_record([packed.record] * groups, [rows] * groups) or packed.record


@contextlib.contextmanager
def _config_with(config: Any, settings: dict[str, Any]) -> Iterator[None]:
    """The live config must not name a quantizer, which transformers and PEFT would then look for."""
    before = {key: vars(config)[key] for key in settings if key in vars(config)}
    vars(config).update(settings)
    try:
        yield
    finally:
        for key in settings:
            del vars(config)[key]
        vars(config).update(before)
