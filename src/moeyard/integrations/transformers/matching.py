"""Finds a stored tensor for each of an empty model's own. No weight is read."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import torch

from moeyard.checkpoints.config import CONFIG
from moeyard.checkpoints.contents import Contents, check_expert_count, contents_of, layer_number, owners_of
from moeyard.checkpoints.experts import StoredLayer
from moeyard.checkpoints.files import Checkpoint
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.checkpoints.matrices import StoredTensor, unknown_tensor
from moeyard.integrations.transformers.building import empty_model, family_of_model, text_config_of
from moeyard.integrations.transformers.interface import experts_modules, sizes_of
from moeyard.integrations.transformers.renaming import Conversion, Names

# What transformers may do to stored experts. Our reader does the same, and nothing else.
_STACKING = {"MergeModulelist", "Concatenate"}
_DRAFTING = re.compile(r"(^|\.)mtp\.")


@dataclass(frozen=True)
class Match:
    model: Any  # on the meta device
    contents: Contents
    experts: dict[str, StoredLayer]  # by the name of their module
    tensors: dict[str, StoredTensor]  # by the model's own names
    conversions: list[Conversion]
    tied: dict[str, str]  # the weights that are not stored, and those that they are the same as
    unused: list[str]  # stored tensors of modules that the model does not have


def match(checkpoint: Checkpoint, dtype: torch.dtype, *, multimodal: bool = False) -> Match:
    """It also gives `checkpoint` the facts of a family that is not listed."""
    contents = contents_of(checkpoint)  # which refuses an absurd config before anything is built
    model = empty_model(checkpoint, dtype, multimodal=multimodal)
    checkpoint.family, names = family_of_model(model), Names(model)
    experts: dict[str, StoredLayer] = {}
    for name, module in experts_modules(model).items():
        layer = _experts_for(checkpoint, contents, names, name, module)
        if layer in experts.values():
            raise CheckpointError(checkpoint.folder, f"{name} is the second set of experts in its layer")
        experts[name] = layer

    left, conversions = _by_own_name(contents, names)
    shapes = {name: (stored.shape, stored) for name, stored in left.items()}
    for conversion in conversions:
        shapes |= {name: (shape, conversion.sources[0][2]) for name, shape in conversion.shapes().items()}
    tied = {}
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if (target in shapes) != (source in shapes):
            tied |= {target: source} if source in shapes else {source: target}
    for name, empty in names.own.items():
        if name in tied or experts.keys() & owners_of(name):
            continue
        if name not in shapes:
            raise checkpoint.fault(name, "is missing")
        if (shape := shapes[name][0]) != empty.shape:
            raise shapes[name][1].fault(f"holds shape {list(shape)}, but {CONFIG} needs {list(empty.shape)}")
    tensors = {name: left.pop(name) for name in names.own if name in left}

    leaves = {name for name, module in model.named_modules() if _is_leaf_with_a_weight(module)}
    for name, stored in left.items():
        if leaves.intersection(owners_of(name) + owners_of(f"{model.base_model_prefix}.{name}")):
            raise unknown_tensor(checkpoint, stored.parts[0])
    unused = [stored.parts[0] for stored in left.values()]
    served = set(experts.values())
    unused += [name for layer in contents.layers.values() if layer not in served for name in layer.names]
    unused = [name for name in unused if not _is_dispensable(checkpoint, name, text_config_of(model))]
    return Match(model, contents, experts, tensors, conversions, tied, unused)


def _experts_for(
    checkpoint: Checkpoint, contents: Contents, names: Names, name: str, module: Any
) -> StoredLayer:
    if (number := layer_number(name)) is None:
        raise CheckpointError(
            checkpoint.folder, f"{name} lies in no numbered layer; use patch() for this model"
        )
    count, *down_shape = sizes_of(module)
    check_expert_count(checkpoint, contents.layers, number, count)
    top_k = getattr(text_config_of(names.model), "num_experts_per_tok", 1)
    if not 0 < (top_k or 0) <= count:
        cause = f"it has num_experts_per_tok {top_k}; expected 1 to {count}"
        raise CheckpointError(checkpoint.folder / CONFIG, cause)
    layer = contents.layers[number]
    if not checkpoint.family.is_listed:
        _follow_conversions(layer, names, tuple(down_shape))
    if list(layer.down_shape) != down_shape:
        sizes = f"{list(layer.down_shape)}, but {CONFIG} says {down_shape}"
        raise CheckpointError(checkpoint.folder, f"the experts of {layer.block} are {sizes}")
    if module.has_bias and not layer.has_biases:
        raise checkpoint.fault(f"{layer.block}.experts.down_proj_bias", "is missing")
    return layer


def _follow_conversions(layer: StoredLayer, names: Names, down_shape: tuple[int, ...]) -> None:
    """Refuses experts that transformers would rearrange in a way that we do not."""
    checkpoint = layer.checkpoint
    stored_names = layer.first_experts_matrices()
    for index, name in enumerate(stored_names):
        target, pattern = names.place_of(name)
        if target not in names.own:
            continue
        is_down = name == stored_names[-1]
        is_in_order = pattern is None or is_down or pattern == names.converter(pattern).source_patterns[index]
        if target.endswith("down_proj") != is_down or not is_in_order:
            raise checkpoint.fault(name, "has another role than usual; use from_pretrained and patch()")
        if pattern is None:
            continue
        converter = names.converter(pattern)
        steps = {type(step).__name__ for step in converter.operations}
        if steps == {"Transpose"} and converter.operations[0].check_dims:  # stacks may lie either way
            stored_down = checkpoint.header(stored_names[-1]).shape[1:]
            checkpoint.family = dataclasses.replace(checkpoint.family, transposed=stored_down != down_shape)
        elif not steps <= _STACKING or checkpoint.family.interleaved:
            cause = f"needs transformers' {' and '.join(sorted(steps))}; use from_pretrained and patch()"
            raise checkpoint.fault(name, cause)


def _by_own_name(contents: Contents, names: Names) -> tuple[dict[str, StoredTensor], list[Conversion]]:
    found: dict[str, StoredTensor] = {}
    conversions: dict[str, Conversion] = {}
    for stored_name, stored in contents.others.items():
        name, pattern = names.place_of(stored_name)
        if name not in names.own:
            found[stored_name if name in found else name] = stored
        elif pattern is not None:
            conversion = conversions.setdefault(name, Conversion(names.model, name, names.converter(pattern)))
            conversion.sources.append((stored_name, pattern, stored))
        elif (first := found.setdefault(name, stored)) is not stored:
            raise stored.fault(f"names the same weight as {first.parts[0]!r}")
    return found, list(conversions.values())


def _is_leaf_with_a_weight(module: torch.nn.Module) -> bool:
    return hasattr(module, "weight") and next(module.children(), None) is None


def _is_dispensable(checkpoint: Checkpoint, name: str, config: Any) -> bool:
    """RoPE's frequencies follow from the config, and transformers never runs the layers that draft tokens."""
    first, drafting = config.num_hidden_layers, checkpoint.language.get("num_nextn_predict_layers")
    past = range(first, first + drafting if isinstance(drafting, int) else first)
    is_past = (layer := layer_number(name)) is not None and layer in past
    return name.endswith(".inv_freq") or is_past or bool(_DRAFTING.search(name))
