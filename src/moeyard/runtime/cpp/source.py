"""A C++ kernel as the host sees it: a file, an entry point and compile-time constants."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

INCLUDE_DIR = Path(__file__).parents[1] / "include"
_INCLUDE = re.compile(r'^\s*#include "([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class KernelSource:
    path: Path
    entry: str  # an `extern "C" __global__` function whose one argument is a struct
    constants: tuple[tuple[str, int], ...] = ()  # given to the compiler as macros

    @classmethod
    def of(cls, path: Path, entry: str, **constants: int) -> "KernelSource":
        return cls(path, entry, tuple(sorted((name, int(value)) for name, value in constants.items())))

    @property
    def defines(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.constants]

    @property
    def files(self) -> dict[str, str]:
        """The text of the file and of all that it includes, by name, the file itself first."""
        return _read_with_includes(self.path)


class CompileError(RuntimeError):
    """The compiler is missing, or it rejected a kernel."""

    @classmethod
    def of(cls, source: KernelSource, log: str) -> "CompileError":
        return cls(f"{source.path.name} did not compile with {' '.join(source.defines)}:\n{log}")


@functools.cache
def _read_with_includes(path: Path) -> dict[str, str]:
    text = path.read_text(encoding="utf-8")
    # Compilers get the files side by side, so an include from another folder loses its path.
    files = {path.name: _INCLUDE.sub(lambda found: found[0].replace(found[1], Path(found[1]).name), text)}
    for name in _INCLUDE.findall(text):
        beside = path.parent / name
        files |= _read_with_includes(beside if beside.exists() else INCLUDE_DIR / name)
    return files
