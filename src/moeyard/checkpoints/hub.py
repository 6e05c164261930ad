"""Finds a checkpoint: a folder, or a model on the Hugging Face Hub."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from moeyard.checkpoints.families import family_named, language_config
from moeyard.checkpoints.files import CONFIG, INDEX, WEIGHTS, Checkpoint, read_index, read_json

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.py", "README*", "LICENSE*"]


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return Checkpoint(folder)
    if folder.exists():
        raise NotADirectoryError(
            f"{model} is a file; expected the folder that holds {CONFIG} and the weights"
        )
    model = _hub_id(model)
    # The config comes first, so that a model that we cannot serve is refused before its weights travel.
    folder = _download(model, None, _SMALL_FILES, ignored=["*/*"])
    family_named(language_config(read_json(folder / CONFIG)).get("model_type"), model)
    shards = set(read_index(folder / INDEX).values()) if (folder / INDEX).exists() else {WEIGHTS}
    return Checkpoint(_download(model, folder.name, [glob.escape(name) for name in shards], ignored=[]))


def read_config(model: str | os.PathLike[str]) -> dict[str, Any]:
    """No weights travel. `model` may also be the config's own file."""
    path = Path(model).expanduser()
    if not path.exists():
        path = _download(_hub_id(model), None, [CONFIG], ignored=[])
    return read_json(path / CONFIG if path.is_dir() else path)


def _hub_id(model: str | os.PathLike[str]) -> str:
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise FileNotFoundError(f"{model} is not a folder, nor a Hugging Face id of the form owner/name")
    return model


def _download(model: str, revision: str | None, wanted: list[str], ignored: list[str]) -> Path:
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
                allow_patterns=wanted,
                ignore_patterns=ignored,
                tqdm_class=DelayedBar,
            )
        )
    except Exception as error:  # its errors come from several unrelated libraries
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"{model} is not a folder, and could not be downloaded: {cause}") from error
