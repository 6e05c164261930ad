"""Runs dumped calls again, and compares them and their saved results with the torch backend."""

import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.weight import pack_weight
from moeyard.runtime import dump
from moeyard.runtime.accuracy import ROUNDING_LIMIT, Check, worst_row_error
from moeyard.runtime.backends import why_unavailable
from moeyard.runtime.device import device_info
from moeyard.runtime.ops import OPS, Error
from moeyard.runtime.settings import BACKENDS
from moeyard.runtime.trees import tensors_in
from moeyard.verify.calls import as_checks, on_backend, outcome, run


def replay(folder: Path, device: torch.device, backend: str | None = None) -> Iterator[Check]:
    """`folder` is one call, or holds many. Without `backend`, each runs where it ran, if it can."""
    calls = (
        [folder] if (folder / "call.json").is_file() else sorted(p.parent for p in folder.glob("*/call.json"))
    )
    if not calls:
        raise ValueError(f"{folder} holds no dumped call; set MOEYARD_DEBUG_DUMP to a folder to make some")
    for call in calls:
        yield from _replay_call(call, device, backend)


def _replay_call(folder: Path, device: torch.device, backend: str | None) -> Iterator[Check]:
    record = _read_record(folder)
    op, ran_on = OPS[record["op"]], record["chosen"].get("backend")
    if backend is None and ran_on in BACKENDS and why_unavailable(ran_on, device_info(device)) is None:
        backend = ran_on

    def arguments_for(on: str | None) -> dict[str, Any]:
        """Loaded anew for each run, since a call may write to them."""
        arguments = _load(folder, record, "inputs", device)
        if on != ran_on:
            arguments.pop("config", None)
        return on_backend(op, arguments, on)

    results = {("replayed", backend or "default"): run(op, arguments_for(backend))}
    if "outputs" in record:
        saved = _load(folder, record, "outputs", device)
        results["as saved", str(ran_on or "default")] = outcome(op, saved["result"], saved)
    arguments = arguments_for("torch")
    expected = run(op, arguments)
    for (kind, name), result in results.items():
        errors = (op.compare or _compare_rows)(result, expected, arguments)
        yield from as_checks(errors, op.name, f"{folder.name} {kind}", name)


def _compare_rows(actual: Any, expected: Any, _: object) -> Iterator[Error]:
    yield Error("", max(map(worst_row_error, tensors_in(actual), tensors_in(expected))), ROUNDING_LIMIT)


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "call.json").read_text(encoding="utf-8-sig"))
        version, op, _ = record["version"], str(record["op"]), dict(record["chosen"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / 'call.json'} is not a dumped call ({error!r})") from error
    if version != dump.VERSION:
        raise ValueError(
            f"{folder} is a dump of version {version}; this moeyard reads version {dump.VERSION}"
        )
    if op not in OPS:
        raise ValueError(f"{folder} is a call of {op!r}; the ops that replay are {', '.join(OPS)}")
    return record


def _load(folder: Path, record: dict[str, Any], side: str, device: torch.device) -> dict[str, Any]:
    try:
        spans = {
            name: span.to(device, copy=True)
            for name, span in load_file(folder / f"{side}.safetensors").items()
        }
        kinds = typing.get_type_hints(OPS[record["op"]].planner)
        return {
            name: _as_kind(kinds.get(name), _rebuilt(value, spans)) for name, value in record[side].items()
        }
    except (OSError, SafetensorError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"the {side} in {folder} are damaged or missing ({error!r})") from error


def _rebuilt(value: Any, spans: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return tuple(_rebuilt(each, spans) for each in value)
    match value:
        case {"type": "tensor"}:
            dtype, span = _dtype(value["dtype"]), spans[value["span"]]
            if 0 in value["shape"]:
                return span.new_empty(value["shape"], dtype=dtype)
            elements = span[: len(span) // dtype.itemsize * dtype.itemsize].view(dtype)
            return elements.as_strided(value["shape"], value["strides"], value["offset"] // dtype.itemsize)
        case {"type": "dtype"}:
            return _dtype(value["name"])
        case {"type": "QuantizedTensor"}:
            data, scales, factor = (
                _rebuilt(value.get(name), spans) for name in ("data", "scales", "global_scale")
            )
            return QuantizedTensor(data, scales, value["format"], global_scale=factor)
        case {"type": "PackedWeight"}:
            return pack_weight(_rebuilt(value["unpacked"], spans))
        case {"type": "MLAPlan"}:
            return None  # a call plans for itself without one
        case {"type": unknown}:
            raise TypeError(f"an argument of type {unknown}")
    return value


def _as_kind(kind: Any, value: Any) -> Any:
    """A dump keeps a named tuple as a list. The op's annotation of the argument says which it was."""
    if not hasattr(kind, "_fields"):
        return value
    return kind(*map(_as_kind, typing.get_type_hints(kind).values(), value))


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name!r} is not a dtype")
    return dtype
