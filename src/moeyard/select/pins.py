"""Pins: configurations that were measured to be best for a user's own shapes."""

from pathlib import Path
from typing import NamedTuple

from moeyard.select.files import UnusableFileError, read_document, write_document

FILE_NAME = "pins.json"


class PinKey(NamedTuple):
    device: str
    backend: str
    kind: str  # the op and its formats
    shape: str


class Pin(NamedTuple):
    kernel_version: str
    config: str  # whole, as `config=` takes it


def load(path: Path) -> dict[PinKey, Pin]:
    entries = read_document(path, "pins").get("pins")
    fields = (*PinKey._fields, *Pin._fields)
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and all(isinstance(entry.get(field), str) for field in fields)
        for entry in entries
    ):
        raise UnusableFileError(path, f"expected a list of pins, each with {', '.join(fields)}")
    return {PinKey(*map(entry.get, PinKey._fields)): Pin(*map(entry.get, Pin._fields)) for entry in entries}


def add(path: Path, key: PinKey, pin: Pin) -> None:
    """Keeps the file's other pins. A file that cannot be read is an error, and is left as it is."""
    pins = (load(path) if path.exists() else {}) | {key: pin}
    write_document(path, "pins", {"pins": [key._asdict() | pin._asdict() for key, pin in pins.items()]})
