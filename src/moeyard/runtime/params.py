"""Packs a kernel's argument struct, whose layout is read from the C++ so that the two cannot drift.

The struct has one field a statement: a pointer, a scalar named in `_CODES`, a `TensorMap`, or an
array of pointers or scalars whose length is a number.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from moeyard.runtime.source import KernelSource

_CODES = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "bool": "?"}
_FIELD = re.compile(r"(?P<type>.+?[\s*])(?P<name>\w+)(?:\[(?P<length>\d+)\])?", re.DOTALL)
_TENSOR_MAP_ALIGNMENT = 64


class TensorMap(bytes):
    """The value of a `TensorMap` field."""

    address: int
    encode_at: Callable[[int], bytes]  # the same view of other memory


class ParamLayout:
    def __init__(self, body: str) -> None:
        self._fields: list[tuple[str, int | None]] = []
        self._address_positions: dict[str, int] = {}
        layout, widest = "<", 1
        for statement in filter(None, map(str.strip, body.split(";"))):
            field = _FIELD.fullmatch(statement)
            if field is None:
                raise ValueError(f"cannot read the kernel parameter {statement!r}")
            length = int(field["length"]) if field["length"] else None
            code, alignment = _code_and_alignment(field["type"].strip())
            layout += "x" * (-struct.calcsize(layout) % alignment)
            if "*" in field["type"] or field["type"].strip() == "TensorMap":
                self._address_positions[field["name"]] = struct.calcsize(layout)
            layout += code * (length or 1)
            widest = max(widest, alignment)
            self._fields.append((field["name"], length))
        self._struct = struct.Struct(layout + "x" * (-struct.calcsize(layout) % widest))
        self._names = {name for name, _ in self._fields}

    @property
    def size(self) -> int:
        return self._struct.size

    def addresses(self, values: Mapping[str, Any]) -> Iterator[tuple[int, int | bytes]]:
        """Each pointer and tensor map that is not null, after its position in the struct."""
        for name, position in self._address_positions.items():
            elements = values[name] if isinstance(values[name], tuple | list) else [values[name]]
            for index, value in enumerate(map(_plain, elements)):
                if any(value) if isinstance(value, bytes) else value:
                    yield position + index * struct.calcsize("Q"), value

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """A tensor stands for its address and None for zeros. A short array is padded with zeros."""
        if values.keys() != self._names:
            raise TypeError(f"kernel parameters missing or unknown: {sorted(values.keys() ^ self._names)}")
        flat: list[Any] = []
        for name, length in self._fields:
            if length is None:
                flat.append(_plain(values[name]))
            else:
                flat += [*map(_plain, values[name]), *[0] * (length - len(values[name]))]
        return self._struct.pack(*flat)


@functools.cache
def param_layout(source: KernelSource) -> ParamLayout:
    text = re.sub(r"//.*", "", "\n".join(source.files.values()))
    argument = re.search(rf"\b{source.entry}\([^()]*?(\w+)\s+\w+\)", text)
    body = argument and re.search(rf"struct {argument[1]} \{{(.*?)\}};", text, re.DOTALL)
    if not body:
        raise ValueError(f"{source.path.name} has no kernel {source.entry} that takes one struct")
    return ParamLayout(body[1])


def _plain(value: Any) -> Any:
    if type(value) is int:  # most are, and asking whether one is a tensor is slow
        return value
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    return 0 if value is None else value


def _code_and_alignment(cpp_type: str) -> tuple[str, int]:
    if cpp_type == "TensorMap":
        return "128s", _TENSOR_MAP_ALIGNMENT
    code = "Q" if "*" in cpp_type else _CODES[cpp_type]
    return code, struct.calcsize(code)
