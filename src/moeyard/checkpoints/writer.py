"""Writes a checkpoint again with MX experts, in the format of compressed-tensors."""

import copy
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from moeyard.checkpoints.atomic import whole_folder
from moeyard.checkpoints.experts import StoredLayer, other_names, read_other, stored_layers
from moeyard.checkpoints.families import language_config
from moeyard.checkpoints.files import CONFIG, INDEX, VERSION, VERSION_KEY, Checkpoint
from moeyard.checkpoints.matrices import RoundingError, values_of
from moeyard.formats.numbers import MX_BLOCK, format_named
from moeyard.formats.tensor import QuantizedTensor
from moeyard.runtime.checks import check_choice

SHARD_BYTES = 256 << 20  # a shard is held in memory until it is written

# Each format's name in the config, and that of its elements' tensor.
_FORMATS = {"mxfp4": ("mxfp4-pack-quantized", "weight_packed"), "mxfp8": ("mxfp8-quantized", "weight")}
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".index.json")


@dataclass(frozen=True)
class LayerReport:
    layer: int
    experts: int
    error: float  # relative L2, over all its experts' weights


def write_quantized(
    source: Checkpoint,
    target: Path,
    format: str,
    device: torch.device,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> list[LayerReport]:
    """Holds one expert and one shard at a time. Tensors outside the experts are written as floats."""
    check_choice("format", format, _FORMATS)
    target = target.expanduser().resolve()
    if target.is_relative_to(source.folder.resolve()):
        raise ValueError(f"{target} is within the input folder; expected a place outside it")
    layers = stored_layers(source)
    reports: list[LayerReport] = []
    with whole_folder(target) as folder:
        try:
            shards = _Shards(folder)
            for name in other_names(source):
                stored = read_other(source, name)
                shards.add(name, stored if isinstance(stored, torch.Tensor) else values_of(stored).bfloat16())
            for number, layer in layers.items():
                progress(len(reports), len(layers))
                error = RoundingError()
                for expert in range(layer.experts):
                    for name, tensor in _expert_tensors(layer, expert, format, device, error):
                        shards.add(name, tensor)
                reports.append(LayerReport(number, layer.experts, error.relative))
            shards.finish()
            _write_json(folder / CONFIG, _quantized_config(source.config, format))
            _copy_other_files(source.folder, folder)
        except (SafetensorError, OSError) as error:
            raise OSError(f"{target} was not written: {error}") from error
    return reports


def _expert_tensors(
    layer: StoredLayer, expert: int, format: str, device: torch.device, error: RoundingError
) -> Iterator[tuple[str, torch.Tensor]]:
    """compressed-tensors knows only matrices, so each expert gets three of its own."""
    one = layer.read(expert, format, device, error)
    assert isinstance(one.gate_up, QuantizedTensor) and isinstance(one.down, QuantizedTensor)
    columns = {
        _FORMATS[format][1]: (*one.gate_up.data.chunk(2), one.down.data),
        "weight_scale": (*one.gate_up.scales.chunk(2), one.down.scales),
    }
    if one.gate_up_bias is not None and one.down_bias is not None:
        columns["bias"] = (*one.gate_up_bias.chunk(2), one.down_bias)
    stems = layer.naming if len(layer.naming) == 3 else ("gate_proj", "up_proj", "down_proj")
    for suffix, tensors in columns.items():
        for stem, tensor in zip(stems, tensors, strict=True):
            yield f"{layer.block}.experts.{expert}.{stem}.{suffix}", tensor.to("cpu", copy=True)


def _quantized_config(config: dict[str, Any], format: str) -> dict[str, Any]:
    config = copy.deepcopy(config) | {VERSION_KEY: VERSION}
    language_config(config).pop("quantization_config", None)
    weights = {
        "num_bits": format_named(format).bits,
        "type": "float",
        "strategy": "group",
        "group_size": MX_BLOCK,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.uint8",
    }
    targets = [r"re:.*\.experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)$"]
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _FORMATS[format][0],
        "config_groups": {"experts": {"targets": targets, "weights": weights, "format": _FORMATS[format][0]}},
        "ignore": [],
    }
    return config


def _copy_other_files(source: Path, target: Path) -> None:
    """The tokenizer, the licence and the like."""
    for path in source.iterdir():
        is_ours = path.name == CONFIG or path.name.endswith(_WEIGHT_FILES)
        if path.is_file() and not is_ours and not path.name.startswith("."):
            shutil.copyfile(path, target / path.name)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class _Shards:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: list[list[str]] = []
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = self._total_bytes = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > SHARD_BYTES:
            self._flush()
        self._pending[name] = tensor.contiguous()
        self._pending_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def finish(self) -> None:
        self._flush()
        shard_of: dict[str, str] = {}
        for number, names in enumerate(self._written, start=1):
            shard = f"model-{number:05}-of-{len(self._written):05}.safetensors"
            (self._folder / f"{number}.part").rename(self._folder / shard)
            shard_of |= dict.fromkeys(names, shard)
        _write_json(
            self._folder / INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": shard_of}
        )
        for shard in set(shard_of.values()):  # safetensors ignores the umask
            shutil.copymode(self._folder / INDEX, self._folder / shard)

    def _flush(self) -> None:
        self._written.append(list(self._pending))
        save_file(self._pending, self._folder / f"{len(self._written)}.part", metadata={"format": "pt"})
        self._pending, self._pending_bytes = {}, 0
