"""The models and pins in the user's folder. Each file is read once, and a bad one costs one warning."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from moeyard.runtime import settings
from moeyard.select import model, pins
from moeyard.select.features import Engine
from moeyard.select.files import UnusableFileError

_Loaded = TypeVar("_Loaded")


@functools.cache
def installed_pins() -> dict[pins.PinKey, pins.Pin]:
    return _if_usable(pins.FILE_NAME, pins.load) or {}


@functools.cache
def installed_model(engine: Engine, backend: str, arch: str) -> model.Model | None:
    name = model.file_name(engine, backend, arch)
    return _if_usable(name, lambda path: model.load(path, engine, backend, arch))


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _if_usable(name: str, load: Callable[[Path], _Loaded]) -> _Loaded | None:
    try:
        path = settings.tuning_dir() / name
    except RuntimeError:  # a container's user may have no home
        return None
    # Unlike `Path.exists`, this is also false where a service may not look into the folder.
    if not os.path.lexists(path):
        return None
    try:
        return load(path)
    except UnusableFileError as error:
        warn_once(f"{error}; kernels are chosen without it")
        return None
