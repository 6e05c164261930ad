"""Writes a checkpoint again with quantized experts, in the format of compressed-tensors."""

import copy
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from moeyard.checkpoints.atomic import whole_folder
from moeyard.checkpoints.compressed import (
    ExpertRecords,
    expert_tensors,
    guard_against_misreading,
    quantization_config,
)
from moeyard.checkpoints.config import (
    CONFIG,
    MODELOPT_CONFIG,
    QUANTIZATION_KEYS,
    VERSION,
    VERSION_KEY,
    WEIGHTS_KEY,
)
from moeyard.checkpoints.contents import Contents, contents_of, some_of
from moeyard.checkpoints.experts import stacked
from moeyard.checkpoints.families import UNLISTED, language_config
from moeyard.checkpoints.files import INDEX, Checkpoint
from moeyard.checkpoints.hub import CHAT_TEMPLATES
from moeyard.checkpoints.joining import split_rows
from moeyard.checkpoints.json_files import CheckpointError, write_json
from moeyard.checkpoints.matrices import check_numbers
from moeyard.checkpoints.rounding import Rounding, RoundingError, rounding_named, values_of
from moeyard.formats.tensor import record_of
from moeyard.runtime.checks import check_choice

WRITTEN_FORMATS = ("mxfp4", "mxfp8", "fp8_block", "fp8_row", "nvfp4", "int4")
SHARD_BYTES = 256 << 20  # a shard is held in memory until it is written

_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".index.json")

Progress = Callable[[int, int], object]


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
    progress: Progress = lambda done, total: None,
    *,
    rule: str | None = None,
) -> list[LayerReport]:
    """Holds one expert and one shard at a time. Tensors outside the experts are written as floats."""
    check_choice("format", format, WRITTEN_FORMATS)
    rounding = rounding_named(format, rule, "format")
    assert rounding is not None
    if source.family is UNLISTED:
        cause = "only transformers knows how this family's experts lie; run: pip install transformers"
        raise CheckpointError(source.folder / CONFIG, cause)
    target = target.expanduser().resolve()
    if target.is_relative_to(source.folder.resolve()):
        raise ValueError(f"{target} is within the input folder; expected a place outside it")
    contents = contents_of(source)
    if not contents.layers:
        raise CheckpointError(source.folder, "it has no tensors named as experts' weights are")
    for sentence in contents.unapplied:
        warnings.warn(sentence, stacklevel=2)
    guard = guard_against_misreading(source.family, [rounding.record])
    try:
        with whole_folder(target, last=CONFIG) as folder:
            _copy_other_files(source.folder, folder)
            reports, records = _write_weights(contents, _Shards(folder), rounding, device, progress)
            write_json(folder / CONFIG, _quantized_config(source.config, records) | guard)
            return reports
    except FileExistsError:
        raise
    except (SafetensorError, OSError) as error:
        raise OSError(f"{target} was not written: {error}") from error


def _write_weights(
    contents: Contents, shards: "_Shards", rounding: Rounding, device: torch.device, progress: Progress
) -> tuple[list[LayerReport], dict[int, ExpertRecords]]:
    for name, stored in contents.others.items():
        values = values_of(stored.read())
        check_numbers(stored, values)
        shards.add(name, values if stored.encoding is None else values.bfloat16())
    reports: list[LayerReport] = []
    records: dict[int, ExpertRecords] = {}
    for number, layer in contents.layers.items():
        progress(len(reports), len(contents.layers))
        error = RoundingError()
        stems = layer.naming if len(layer.naming) == 3 else layer.checkpoint.family.expert_stems
        for expert in range(layer.experts):
            one = layer.read(expert, rounding, device, error, finite=True)
            for name, tensor in expert_tensors(f"{layer.block}.experts.", stems, stacked([one]), expert):
                shards.add(name, tensor)
        records[number] = record_of(split_rows(one.gate_up, 2)[0]), record_of(one.down)
        reports.append(LayerReport(number, layer.experts, error.relative))
    shards.finish()
    return reports, records


def _quantized_config(config: dict[str, Any], records: dict[int, ExpertRecords]) -> dict[str, Any]:
    config = copy.deepcopy(config) | {VERSION_KEY: VERSION}
    for part in (config, language_config(config)):
        for key in (*QUANTIZATION_KEYS, WEIGHTS_KEY, "expert_dtype"):
            part.pop(key, None)
    return config | {"quantization_config": quantization_config(records, {})}


def _copy_other_files(source: Path, target: Path) -> None:
    """The tokenizer, the licence and the like. Other folders hold such things as logs and older weights."""
    visible = [path for path in sorted(source.iterdir()) if not path.name.startswith(".")]
    for path in (*visible, *source.glob(f"{CHAT_TEMPLATES}/*")):
        holds_weights = path.name.endswith(_WEIGHT_FILES) and path.stem != "adapter_model"
        if path.is_file() and not holds_weights and path.name not in (CONFIG, MODELOPT_CONFIG):
            copied = target / path.relative_to(source)
            copied.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copied)
    if folders := [f"{path.name}/" for path in visible if path.is_dir() and path.name != CHAT_TEMPLATES]:
        warnings.warn(f"these folders are not copied: {some_of(folders)}", stacklevel=3)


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
        write_json(
            self._folder / INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": shard_of}
        )
        for shard in set(shard_of.values()):  # safetensors ignores the umask
            shutil.copymode(self._folder / INDEX, self._folder / shard)

    def _flush(self) -> None:
        self._written.append(list(self._pending))
        save_file(self._pending, self._folder / f"{len(self._written)}.part", metadata={"format": "pt"})
        self._pending, self._pending_bytes = {}, 0
