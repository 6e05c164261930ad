"""The only module that reads the environment."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

BACKENDS = ("native", "triton", "torch")
OPS = ("quantize", "gemm", "mla", "indexer", "ep", "moe", "layers")
_BACKEND, _DISABLE, _DUMP = map(
    os.environ.encodekey, ("MOEYARD_BACKEND", "MOEYARD_DISABLE", "MOEYARD_DEBUG_DUMP")
)
_raw_value = os.environ._data.get  # type: ignore[attr-defined]


def per_call_variables() -> list[object]:
    """Changes when a variable that steers calls does. `os.environ.get` would cost microseconds for each."""
    return [_raw_value(_BACKEND), _raw_value(_DISABLE), _raw_value(_DUMP)]


def requested_backend(op: str) -> str | None:
    """The backend that MOEYARD_BACKEND names for `op`, if any."""
    return _parse_backends(os.environ.get("MOEYARD_BACKEND", "")).get(op)


def disabled_backends() -> frozenset[str]:
    return _parse_disabled(os.environ.get("MOEYARD_DISABLE", ""))


def cache_dir() -> Path:
    if named := os.environ.get("MOEYARD_CACHE_DIR"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "moeyard"


def tuning_dir() -> Path:
    """Where the user's models and pins are. Unlike the cache's files, they cannot be made again unasked."""
    if named := os.environ.get("MOEYARD_TUNING_DIR"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "moeyard"


def debug_dump_dir() -> Path | None:
    named = os.environ.get("MOEYARD_DEBUG_DUMP")
    return Path(named).expanduser() if named else None


def vllm_switch() -> str:
    return os.environ.get("MOEYARD_VLLM", "")


def vllm_may_load(plugin: str) -> bool:
    return plugin in os.environ.get("VLLM_PLUGINS", plugin).split(",")


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_is_present() -> bool:
    """Whether the package may be imported."""
    return "triton" not in disabled_backends() and importlib.util.find_spec("triton") is not None


def rocm_dir() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def compiling_environment() -> dict[str, str]:
    """For a child that imports what this process does and only compiles: it sees no GPU."""
    dropped = ("TRITON_INTERPRET", "MOEYARD_DEBUG_DUMP")
    return {name: value for name, value in os.environ.items() if name not in dropped} | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def backends_of(op: str) -> tuple[str, ...]:
    """Every name that `op` accepts as a backend."""
    return (*BACKENDS, "hybrid") if op == "ep" else BACKENDS


def _items(text: str) -> list[str]:
    return [item.strip().lower() for item in text.split(",") if item.strip()]


@functools.cache
def _parse_backends(text: str) -> dict[str, str]:
    default: dict[str, str] = {}
    named: dict[str, str] = {}
    for item in _items(text):
        op, _, backend = (part.strip() for part in item.rpartition("="))
        if op and op not in OPS:
            raise ValueError(f"MOEYARD_BACKEND names the op {op!r}; the ops are {', '.join(OPS)}")
        accepted = backends_of(op or "ep")
        if backend not in accepted:
            raise ValueError(f"MOEYARD_BACKEND has {item!r}; the backends are {', '.join(accepted)}")
        if op:
            named[op] = backend
        else:
            default |= {each: backend for each in OPS if backend in backends_of(each)}
    return default | named


@functools.cache
def _parse_disabled(text: str) -> frozenset[str]:
    names = frozenset(_items(text))
    if unknown := names - {"native", "triton"}:
        raise ValueError(f"MOEYARD_DISABLE has {min(unknown)!r}; it takes native, triton or both")
    return names
