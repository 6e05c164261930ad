"""The disk cache of compiled kernels. It only saves time, so no fault in it is an error."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from moeyard.runtime import settings

# An entry is this tag, the SHA-256 of the payload, and the payload.
_TAG = b"moeyard-kernel-1\n"


def load(key: str) -> bytes | None:
    try:
        entry = (settings.cache_dir() / key).read_bytes()
    except OSError:
        return None
    payload = entry[len(_header(b"")) :]
    return payload if entry.startswith(_header(payload)) else None


def store(key: str, payload: bytes) -> None:
    folder = settings.cache_dir()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Renaming a whole file into place keeps other processes from reading half of one.
        handle, name = tempfile.mkstemp(dir=folder, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_header(payload) + payload)
            Path(name).replace(folder / key)
        finally:
            Path(name).unlink(missing_ok=True)


def _header(payload: bytes) -> bytes:
    return _TAG + hashlib.sha256(payload).digest()
