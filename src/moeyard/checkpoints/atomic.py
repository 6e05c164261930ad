"""A folder that appears whole, or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which then becomes `target`. That must be absent or empty.

    An error removes the hidden folder. A kill leaves it, for the next attempt to clear.
    """
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} exists already; expected a new or an empty folder")
    partial = target.with_name(f".{target.name}.moeyard-partial")
    partial.mkdir(parents=True, exist_ok=True)
    with _opened(partial) as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"{target} is being written by another process") from None
        try:
            for leftover in partial.iterdir():
                leftover.unlink()
            yield partial
            # The contents reach the disk before the name does.
            for path in (*partial.iterdir(), partial):
                with _opened(path) as written:
                    os.fsync(written)
            partial.rename(target)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    handle = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        yield handle
    finally:
        os.close(handle)
