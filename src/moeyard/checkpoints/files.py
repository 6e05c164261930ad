"""A checkpoint's files: its config, its shards and their tensors. Every fault names its file."""

import json
from collections.abc import KeysView
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from moeyard.checkpoints.families import family_named, language_config

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 256 << 20
VERSION_KEY, VERSION = "moeyard_checkpoint_version", 1  # in the config of a checkpoint that we wrote


class CheckpointError(ValueError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


class Checkpoint:
    """Opening one checks every shard's header. Tensors are read when asked for, and not kept."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / CONFIG)
        if (version := self.config.get(VERSION_KEY, VERSION)) != VERSION:
            raise CheckpointError(folder / CONFIG, f"it has {VERSION_KEY} {version!r}; expected {VERSION}")
        self.family = family_named(language_config(self.config).get("model_type"), str(folder / CONFIG))
        for config in (self.config, language_config(self.config)):
            quantization = config.get("quantization_config")
            if isinstance(quantization, dict) and quantization.get("transform_config"):
                raise CheckpointError(
                    folder / CONFIG, "its weights are rotated (transform_config), which is not supported"
                )
        # As in transformers, one whole file wins over an index that was left beside it.
        self._listing = folder / (WEIGHTS if (folder / WEIGHTS).exists() else INDEX)
        if not self._listing.exists():
            raise CheckpointError(
                folder, f"it has neither {WEIGHTS} nor {INDEX}; pickled weights are never read"
            )
        if self._listing.name == WEIGHTS:
            self._shards = {WEIGHTS: _open_shard(self._listing)}
            self._shard_of = dict.fromkeys(self._shards[WEIGHTS].keys(), WEIGHTS)
            return
        self._shard_of = read_index(self._listing)
        self._shards = {name: _open_shard(folder / name) for name in sorted(set(self._shard_of.values()))}
        present = {name: set(shard.keys()) for name, shard in self._shards.items()}
        for tensor, shard in self._shard_of.items():
            if tensor not in present[shard]:
                raise self.fault(tensor, f"is not here, though {INDEX} says so")

    @property
    def names(self) -> KeysView[str]:
        return self._shard_of.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._shard(name).get_slice(name).get_shape())

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        """The tensor, or one entry of its first axis."""
        shard = self._shard(name)
        try:
            if index is None:
                return shard.get_tensor(name)
            # Only a mapped file gives a slice without reading the whole tensor.
            with safe_open(self.folder / self._shard_of[name], framework="pt") as mapped:
                return mapped.get_slice(name)[index : index + 1][0].clone()
        except (SafetensorError, OSError, IndexError) as error:
            raise self.fault(name, f"cannot be read ({error})") from None

    def fault(self, name: str, cause: str) -> CheckpointError:
        """An error about a tensor, which names the file that holds it or should list it."""
        path = self.folder / self._shard_of[name] if name in self._shard_of else self._listing
        return CheckpointError(path, f"the tensor {name!r} {cause}")

    def _shard(self, name: str) -> Any:
        if name not in self._shard_of:
            raise self.fault(name, "is missing")
        return self._shards[self._shard_of[name]]


def read_json(path: Path) -> dict[str, Any]:
    """Takes a byte order mark, UTF-16 and any line ending."""
    if not path.is_file():
        raise CheckpointError(path, "the file is missing")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(path, f"the file is over the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(path, f"it is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise CheckpointError(path, f"it holds a {type(content).__name__}; expected a JSON object")
    return content


def read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor."""
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(name, str) for name in shard_of.values()):
        raise CheckpointError(path, "it has no weight_map from tensors to file names")
    for name in set(shard_of.values()):
        # Judged by name, since the files of a Hugging Face cache are all links to another folder.
        if any(form.anchor or ".." in form.parts for form in (PurePosixPath(name), PureWindowsPath(name))):
            raise CheckpointError(path, f"the shard {name!r} lies outside the folder")
    return shard_of


def _open_shard(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(path, "the file is missing")
    try:
        # A lasting map of the file would keep every page that was read in this process's memory.
        return safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        with path.open("rb") as file:
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
        cause = (
            "it is a Git LFS pointer; run git lfs pull"
            if is_pointer
            else f"it is truncated or damaged ({error})"
        )
        raise CheckpointError(path, cause) from None
