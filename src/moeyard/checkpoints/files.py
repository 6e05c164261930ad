"""A checkpoint's shards and their tensors. Every fault names its file."""

from collections.abc import Iterable, KeysView
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from moeyard.checkpoints.config import CONFIG, ONLY_FOR_LOAD, WEIGHTS_KEY, Description
from moeyard.checkpoints.encodings import Header
from moeyard.checkpoints.json_files import CheckpointError, check_is_file, read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAPPED_BYTES = 64 << 20  # a map keeps the pages that were read in memory, so it is dropped after so many

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
}
# Tensors that tell of a format that we refuse, should the config not name it.
_FOREIGN_TENSORS = {
    ".qweight": "GPTQ or AWQ",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".W_q": "HQQ",
    ".trellis": "EXL3",
}


class Checkpoint(Description):
    """Opening one checks every shard's header. Tensors are read when asked for, and not kept."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._listing = listing_of(self)
        listed = read_index(self._listing) if is_index(self._listing) else {}
        shards = sorted(set(listed.values())) or [str(self._listing.relative_to(folder))]
        self._shards = {name: _open_shard(folder / name) for name in shards}
        self._maps: dict[str, Any] = {}
        self._mapped_bytes = 0
        # As in transformers, a tensor counts wherever in the shards it lies. Of two, the index picks one.
        self._shard_of: dict[str, str] = {}
        for name, shard in self._shards.items():
            for tensor in shard.keys():  # noqa: SIM118
                if tensor not in self._shard_of or listed.get(tensor) == name:
                    self._shard_of[tensor] = name
        _check_not_foreign(self._listing, self._shard_of)
        for tensor, name in listed.items():
            if tensor not in self._shard_of and tensor != "lm_head.weight":  # which may be tied
                raise CheckpointError(
                    folder / name, f"the tensor {tensor!r} is not here, though {INDEX} says so"
                )

    @property
    def names(self) -> KeysView[str]:
        return self._shard_of.keys()

    def header(self, name: str) -> Header:
        stored = self._shard(name).get_slice(name)
        dtype, shape = stored.get_dtype(), stored.get_shape()
        if dtype == "F4" and shape:  # torch counts pairs
            shape[-1] //= 2
        return Header(_DTYPES.get(dtype, dtype), tuple(shape))

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        """The tensor, or one entry of its first axis."""
        is_fp4 = self.header(name).dtype == torch.float4_e2m1fn_x2  # which safetensors reads only from a map
        try:
            if index is None and not is_fp4:
                return self._shard(name).get_tensor(name)
            return self._read_mapped(name, index)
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

    def _read_mapped(self, name: str, index: int | None) -> torch.Tensor:
        """Only a map gives a slice without reading the whole tensor, and each new map parses the header."""
        shard = self._shard_of[name]
        if shard not in self._maps:
            self._maps[shard] = safe_open(self.folder / shard, framework="pt")
        entry = self._maps[shard].get_tensor(name)[... if index is None else index].clone()
        self._mapped_bytes += entry.nbytes
        if self._mapped_bytes > MAPPED_BYTES:
            self._maps, self._mapped_bytes = {}, 0
        return entry


def listing_names(description: Description) -> tuple[str, ...]:
    """The files that may hold or list the weights. As in transformers, the first that is there wins."""
    named = description.config.get(WEIGHTS_KEY)
    if named in (None, ONLY_FOR_LOAD):
        return WEIGHTS, INDEX
    path = description.folder / CONFIG
    if not isinstance(named, str) or not named.endswith((".safetensors", ".safetensors.index.json")):
        raise CheckpointError(path, f"it has {WEIGHTS_KEY} {named!r}; expected safetensors or their index")
    _check_inside(path, named)
    return (named,)


def listing_of(description: Description) -> Path:
    paths = [description.folder / name for name in listing_names(description)]
    found = [path for path in paths if path.is_file()] or [path for path in paths if path.is_symlink()]
    if not found:
        names = " or ".join(listing_names(description))
        raise CheckpointError(description.folder, f"it has no {names}; pickled weights are never read")
    return found[0]


def is_index(path: Path) -> bool:
    return path.suffix == ".json"


def read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor."""
    shard_of = read_json(path).get("weight_map")
    if not (isinstance(shard_of, dict) and {type(name) for name in shard_of.values()} == {str}):
        raise CheckpointError(path, "it has no weight_map from tensors to file names")
    for name in set(shard_of.values()):
        _check_inside(path, name)
    _check_not_foreign(path, shard_of)
    return shard_of


def _check_not_foreign(listing: Path, names: Iterable[str]) -> None:
    for name in names:
        if name.endswith(tuple(_FOREIGN_TENSORS)):
            method = next(method for end, method in _FOREIGN_TENSORS.items() if name.endswith(end))
            raise CheckpointError(listing, f"the tensor {name!r} is one of {method}, which is not supported")


def _check_inside(owner: Path, name: str) -> None:
    # Judged by name, since the files of a Hugging Face cache are all links to another folder.
    if any(form.anchor or ".." in form.parts for form in (PurePosixPath(name), PureWindowsPath(name))):
        raise CheckpointError(owner, f"the file {name!r} lies outside the folder")


def _open_shard(path: Path) -> Any:
    check_is_file(path)
    # safetensors calls any file that it cannot open missing, so the true error is raised here first.
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise CheckpointError(path, "it is a Git LFS pointer; run git lfs pull")
    try:
        return safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        raise CheckpointError(path, f"it is truncated or damaged ({error})") from None
