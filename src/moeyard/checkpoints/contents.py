"""Accounts for every tensor of a checkpoint, from its headers: each is used, refused or reported."""

import re
from dataclasses import dataclass

from moeyard.checkpoints.config import ADAPTER_CONFIG, CONFIG
from moeyard.checkpoints.experts import EXPERT_TENSOR, StoredLayer, stored_layers
from moeyard.checkpoints.families import EXPERT_COUNT_KEYS
from moeyard.checkpoints.files import Checkpoint
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.checkpoints.matrices import (
    ACTIVATION_SCALE,
    StoredTensor,
    locate_tensor,
    locate_weight,
    unknown_tensor,
)

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_DENSE_MLP = re.compile(r"layers\.\d+\.(?:mlp|ffn)\.(?:down_proj|w2)\.")
_WEIGHT = re.compile(r"(.*)\.(?:weight|weight_packed|matrix\.data)")


@dataclass(frozen=True)
class Contents:
    layers: dict[int, StoredLayer]  # those with routed experts
    others: dict[str, StoredTensor]  # a quantized matrix appears once, as `.weight`
    unapplied: list[str]  # a sentence for each kind of thing that the checkpoint has, and that we do not use


def contents_of(checkpoint: Checkpoint) -> Contents:
    layers = stored_layers(checkpoint)
    _check_is_complete(checkpoint, layers)
    return Contents(layers, _other_tensors(checkpoint), _unapplied(checkpoint))


def layer_number(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER.search(name)) else None


def owners_of(name: str) -> list[str]:
    """The paths of the modules that hold a tensor."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def check_expert_count(
    checkpoint: Checkpoint, layers: dict[int, StoredLayer], layer: int, *said: int
) -> None:
    stored = layers[layer].experts if layer in layers else 0
    if said and stored not in said:
        raise CheckpointError(
            checkpoint.folder, f"layer {layer} has {stored} experts, but {CONFIG} says {said[0]}"
        )


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _check_is_complete(checkpoint: Checkpoint, layers: dict[int, StoredLayer]) -> None:
    config = checkpoint.language
    if not isinstance(count := config.get("num_hidden_layers"), int):
        return
    present = set(map(layer_number, checkpoint.names))
    dense = {layer_number(name) for name in checkpoint.names if _DENSE_MLP.search(name)}
    experts = [config[key] for key in EXPERT_COUNT_KEYS if isinstance(config.get(key), int)]
    for layer in range(count):
        if layer not in present:
            cause = f"it has no tensor of layer {layer}, but {CONFIG} has num_hidden_layers {count}"
            raise CheckpointError(checkpoint.folder, cause)
        # Other families have layers of other kinds, or other names for their dense ones.
        if layer not in dense and (checkpoint.family.is_listed or layer in layers):
            check_expert_count(checkpoint, layers, layer, *experts)


def _other_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    names = [
        name for name in checkpoint.names if not (EXPERT_TENSOR.match(name) or ACTIVATION_SCALE.search(name))
    ]
    stems = [match[1] for name in names if (match := _WEIGHT.fullmatch(name))]
    others = {f"{stem}.weight": locate_weight(checkpoint, stem) for stem in stems}
    quantized = {stem for stem in stems if others[f"{stem}.weight"].encoding is not None}
    used = {name for weight in others.values() for name in weight.names}
    for name in names:
        if name in used:
            continue
        if name in others or (quantized.intersection(owners_of(name)) and not name.endswith("bias")):
            raise unknown_tensor(checkpoint, name)
        others[name] = locate_tensor(checkpoint, name)
    return others


def _unapplied(checkpoint: Checkpoint) -> list[str]:
    sentences = []
    if checkpoint.unapplied_settings:
        sentences.append(
            "only the config's settings for weights are followed, so these are not applied: "
            + ", ".join(dict.fromkeys(checkpoint.unapplied_settings))
        )
    if scales := [name for name in checkpoint.names if ACTIVATION_SCALE.search(name)]:
        sentences.append(f"stored scales of activations and of the cache are not used: {some_of(scales)}")
    if (checkpoint.folder / ADAPTER_CONFIG).is_file():
        sentences.append(f"the PEFT adapter that {ADAPTER_CONFIG} describes is not applied")
    return sentences
