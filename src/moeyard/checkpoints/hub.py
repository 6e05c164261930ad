"""Finds a checkpoint: a folder, or a model on the Hugging Face Hub."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from moeyard.checkpoints.config import CONFIG, Description
from moeyard.checkpoints.files import Checkpoint, is_index, listing_names, read_index
from moeyard.checkpoints.json_files import read_json

CHAT_TEMPLATES = "additional_chat_templates"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.py", "README*", "LICENSE*"]


def open_checkpoint(
    model: str | os.PathLike[str], before_download: Callable[[Description], object] = lambda described: None
) -> Checkpoint:
    """`before_download` may refuse a model whose weights are not here yet."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return Checkpoint(folder)
    if folder.exists():
        raise NotADirectoryError(
            f"{model} is a file; expected the folder that holds {CONFIG} and the weights"
        )
    model = _hub_id(model)
    # The config comes first, so that a model that we cannot serve is refused before its weights travel.
    description = Description(folder := _folder_with_config(model, _SMALL_FILES))
    with contextlib.suppress(OSError):  # no weight needs them
        _download(model, folder.name, [f"{CHAT_TEMPLATES}/*.jinja"])
    listings = [folder / name for name in listing_names(description)]
    if all(_lacking(folder, listing) for listing in listings):
        before_download(description)
        for listing in listings:
            _download_weights(model, folder, listing)
            if listing.is_file():
                break
    return Checkpoint(folder)


def read_config(model: str | os.PathLike[str]) -> dict[str, Any]:
    """No weights travel. `model` may also be the config's own file."""
    path = Path(model).expanduser()
    if not path.exists():
        path = _folder_with_config(_hub_id(model), [])
    return read_json(path / CONFIG if path.is_dir() else path)


def _hub_id(model: str | os.PathLike[str]) -> str:
    if not _HUB_ID.fullmatch(name := os.fspath(model)):
        raise FileNotFoundError(f"{model} is not a folder, nor a Hugging Face id of the form owner/name")
    return name


def _folder_with_config(model: str, wanted: list[str]) -> Path:
    """As in transformers, the cache serves when the Hub does not. It may lack files such as the README."""
    try:
        return _download(model, None, wanted, ignored=["*/*"])
    except OSError:
        from huggingface_hub import try_to_load_from_cache

        with contextlib.suppress(ValueError):  # an id that the Hub does not allow
            if isinstance(config := try_to_load_from_cache(model, CONFIG), str):
                return Path(config).parent
        raise


def _lacking(folder: Path, listing: Path) -> list[str]:
    if not listing.is_file():
        return [listing.relative_to(folder).as_posix()]
    shards = set(read_index(listing).values()) if is_index(listing) else ()
    return sorted(name for name in shards if not (folder / name).is_file())


def _download_weights(model: str, folder: Path, listing: Path) -> None:
    """An index may have to come before it can name its shards."""
    asked: list[str] = []
    while (lacking := _lacking(folder, listing)) and not set(lacking) <= set(asked):
        _download(model, folder.name, map(glob.escape, lacking))
        asked += lacking


def _download(model: str, revision: str | None, wanted: Iterable[str], ignored: Iterable[str] = ()) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm
    except ImportError:
        raise RuntimeError(f"{model} is not a folder, and downloads need: pip install transformers") from None

    class DelayedBar(tqdm):
        """Stays unseen when the files are in the cache already."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1})

    try:
        return Path(
            snapshot_download(
                model,
                revision=revision,
                allow_patterns=[CONFIG, *wanted],  # the client complains if no pattern matches
                ignore_patterns=list(ignored),
                tqdm_class=DelayedBar,
            )
        )
    except Exception as error:  # its errors come from several unrelated libraries
        cause = " ".join(str(error).split())  # the explanation comes after the first line
        raise OSError(f"{model} is not a folder, and could not be downloaded: {cause}") from error
