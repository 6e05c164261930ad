"""Pins: configurations that were measured to be best for a user's own shapes."""

import re
from pathlib import Path
from typing import NamedTuple

from moeyard.select.files import UnusableFileError, read_document, write_document

FILE_NAME = "pins.json"

# A key that was mistyped in an editor would match no call, and nothing would say so.
_FORMS = {
    "device": r"\S(.*\S)?",
    "backend": "native|triton",
    "kind": "[a-z0-9_+,]+( [a-z0-9_+,]+)*",
    "shape": "[0-9]+(,[0-9]+)*",
    "kernel_version": ".+",
    "config": ".+",
}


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
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UnusableFileError(path, f"expected a list of pins, each with {', '.join(_FORMS)}")
    for number, entry in enumerate(entries, 1):
        for field, form in _FORMS.items():
            if not isinstance(value := entry.get(field), str) or not re.fullmatch(form, value):
                found = f"the {field} {value!a}" if field in entry else f"no {field}"
                raise UnusableFileError(path, f"pin {number} has {found}; write it as `tune search` does")
    return {PinKey(*map(entry.get, PinKey._fields)): Pin(*map(entry.get, Pin._fields)) for entry in entries}


def add(path: Path, key: PinKey, pin: Pin) -> None:
    """Keeps the file's other pins. A file that cannot be read is an error, and is left as it is."""
    pins = (load(path) if path.exists() else {}) | {key: pin}
    write_document(path, "pins", {"pins": [key._asdict() | pin._asdict() for key, pin in pins.items()]})
