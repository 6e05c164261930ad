"""The linear layers that `load` keeps quantized."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from moeyard.checkpoints.config import Description
from moeyard.checkpoints.contents import Contents
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.checkpoints.rounding import MX_FORMATS, size_step
from moeyard.formats.numbers import ALL_FORMATS, Format
from moeyard.warmup.model import Model, ModelName, config_named


class Linear(NamedTuple):
    format: str  # a record's key
    shape: tuple[int, ...]  # with three axes if each group of heads has its own matrix
    has_bias: bool = False
    expands_cache: bool = False  # kv_b_proj, which gets a row for each token of the context
    rounds_inputs: bool = True  # if there is an activation_format


def stored_linears(contents: Contents, model: Model) -> Iterator[Linear]:
    for name, stored in contents.others.items():
        if stored.record is not None:
            path = name.removesuffix(".weight")
            yield from _linears(path, stored.record, stored.shape, f"{path}.bias" in contents.others, model)


def possible_linears(name: ModelName, model: Model) -> Iterator[Linear]:
    """Each of the model's, in each format that its config names. MX checkpoints seldom have any."""
    records = [ALL_FORMATS[key] for key in model.stored_formats if key not in MX_FORMATS]
    if not records or importlib.util.find_spec("transformers") is None:
        return
    from moeyard.integrations.transformers.building import empty_model

    try:
        built = empty_model(Description(Path(), config_named(name)), torch.bfloat16)
    except CheckpointError:  # so `load` would not serve it
        return
    for path, module in built.base_model.named_modules():
        if isinstance(module, torch.nn.Linear):
            for record in records:
                yield from _linears(path, record, tuple(module.weight.shape), module.bias is not None, model)


def _linears(path: str, record: Format, shape: tuple[int, ...], has_bias: bool, model: Model) -> list[Linear]:
    if shape[-1] % size_step(record):
        return []
    if path.endswith(".kv_b_proj"):
        is_absorbed = any(model.cached_widths)
        linear = Linear(record.key, shape, has_bias, expands_cache=True, rounds_inputs=not is_absorbed)
        return [] if is_absorbed and record.name in MX_FORMATS else [linear]
    if not path.endswith((".wo_a", ".o_a_proj")):
        return [Linear(record.key, shape, has_bias)]
    shape = (model.output_groups, shape[0] // model.output_groups, shape[1])
    if record.has_fp32_block_scales and (record.block_rows == 1 or shape[1] % record.block_rows):
        return [Linear("fp8_block", shape), Linear("fp8_group", shape)]  # its scales' values decide
    return [Linear(record.key, shape)]
