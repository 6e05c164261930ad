"""A layer's experts, read one at a time and brought into one order: gate rows, then up rows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from moeyard.checkpoints.files import Checkpoint, CheckpointError
from moeyard.checkpoints.matrices import (
    SCALE_SUFFIXES,
    Matrix,
    RoundingError,
    ScaledFp8,
    data_name,
    find,
    in_format,
    read_matrix,
    values_of,
)
from moeyard.formats.numbers import MX_BLOCK
from moeyard.formats.tensor import QuantizedTensor

WEIGHT_FORMATS = ("mxfp4", "mxfp8", "mxfp8_e5m2")

Weight = torch.Tensor | QuantizedTensor

# The stems of an expert's matrices. Gate and up may be one.
_NAMINGS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
)
_EXPERT_TENSOR = re.compile(
    r"(?P<block>(?:.*\.)?layers\.(?P<layer>\d+)\.(?:mlp|ffn|block_sparse_moe))\."
    r"(?:(?P<experts>experts\.)(?:(?P<expert>\d+)\.)?|(?=(?:in|out)put_linear\.))"
    rf"(?P<stem>{'|'.join(stem for naming in _NAMINGS for stem in naming)})(?:[._]|$)"
)


@dataclass(frozen=True)
class ExpertWeights:
    """One expert, or a stack of them."""

    gate_up: Weight
    down: Weight
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None


class StoredLayer:
    """Where one layer's experts lie in a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, found: list[re.Match[str]]) -> None:
        self.checkpoint, self.block = checkpoint, found[0]["block"]
        self._prefix = f"{self.block}.{found[0]['experts'] or ''}"
        stems = {match["stem"] for match in found}
        self.naming = max(_NAMINGS, key=lambda naming: len(stems.intersection(naming)))
        self._stacked = found[0]["expert"] is None
        if self._stacked:
            self.experts = (checkpoint.shape(data_name(checkpoint, self._stem(0, -1))) or (0,))[0]
        else:
            self.experts = 1 + max(int(match["expert"] or 0) for match in found)

    def stored_format(self, expert: int = 0) -> str:
        """One of WEIGHT_FORMATS, "fp8" with scales that are not MX, or "float"."""
        down = read_matrix(self.checkpoint, self._stem(expert, -1), expert if self._stacked else None)
        if isinstance(down, QuantizedTensor):
            return down.format
        return "fp8" if isinstance(down, ScaledFp8) else "float"

    def read(
        self, expert: int, format: str | None, device: torch.device, error: RoundingError | None = None
    ) -> ExpertWeights:
        """In `format`, or with None as floats."""
        stems = [self._stem(expert, part) for part in range(len(self.naming))]
        matrices = [self._matrix(stem, expert) for stem in stems]
        shapes = [_shape_of(matrix) for matrix in matrices]
        hidden, inner = shapes[-1]
        for stem, shape in zip(stems[:-1], shapes, strict=False):
            if shape != (needed := (2 * inner // (len(stems) - 1), hidden)):
                raise self._fault(stem, f"holds a {list(shape)} matrix; its down matrix needs {list(needed)}")
        if format is not None and (hidden % MX_BLOCK or inner % MX_BLOCK):
            raise self._fault(stems[-1], f"is {hidden} x {inner}; {format} needs multiples of {MX_BLOCK}")
        weights: list[Weight] = [
            values_of(matrix).to(device) if format is None else in_format(matrix, format, device, error)
            for matrix in matrices
        ]
        if not any(find(self.checkpoint, stem, (".bias", "_bias")) for stem in stems):
            return ExpertWeights(self._gate_then_up(weights[:-1]), weights[-1])
        biases = [
            self._bias(stem, expert, rows).to(device) for stem, (rows, _) in zip(stems, shapes, strict=True)
        ]
        gate_up_bias = self._gate_then_up(biases[:-1])
        assert isinstance(gate_up_bias, torch.Tensor)
        return ExpertWeights(self._gate_then_up(weights[:-1]), weights[-1], gate_up_bias, biases[-1])

    def read_stack(
        self, experts: range, format: str | None, device: torch.device, error: RoundingError | None = None
    ) -> ExpertWeights:
        each = [self.read(expert, format, device, error) for expert in experts]
        for expert, one in zip(experts, each, strict=True):
            if one.down.shape != each[0].down.shape or (one.down_bias is None) != (each[0].down_bias is None):
                raise self._fault(self._stem(expert, -1), "differs in shape or bias from the other experts")
        return stacked(each)

    def _stem(self, expert: int, part: int) -> str:
        return f"{self._prefix}{'' if self._stacked else f'{expert}.'}{self.naming[part]}"

    def _matrix(self, stem: str, expert: int) -> Matrix:
        matrix = read_matrix(self.checkpoint, stem, expert if self._stacked else None)
        if not isinstance(matrix, torch.Tensor):
            return matrix
        if matrix.dim() != 2:
            raise self._fault(stem, f"holds a tensor of shape {list(matrix.shape)}; expected a matrix")
        return matrix.T if self._stacked and self.checkpoint.family.transposed else matrix

    def _bias(self, stem: str, expert: int, rows: int) -> torch.Tensor:
        name = find(self.checkpoint, stem, (".bias", "_bias")) or stem + (
            "_bias" if self._stacked else ".bias"
        )
        bias = self.checkpoint.read(name, expert if self._stacked else None)
        if bias.shape != (rows,):
            raise self.checkpoint.fault(
                name, f"gives an expert a bias of {list(bias.shape)}; expected [{rows}]"
            )
        return bias

    def _gate_then_up(self, parts: Sequence[Weight]) -> Weight:
        if len(parts) == 1 and self.checkpoint.family.interleaved:
            return rearranged(parts, lambda rows: deinterleaved(rows[0], axis=0))
        return rearranged(parts, torch.cat)

    def _fault(self, stem: str, cause: str) -> CheckpointError:
        return self.checkpoint.fault(data_name(self.checkpoint, stem), cause)


def stored_layers(checkpoint: Checkpoint) -> dict[int, StoredLayer]:
    """The layers that have experts, by number."""
    found: dict[int, list[re.Match[str]]] = {}
    for name in checkpoint.names:
        if match := _EXPERT_TENSOR.match(name):
            found.setdefault(int(match["layer"]), []).append(match)
    if not found:
        raise CheckpointError(checkpoint.folder, "it has no tensors named as experts' weights are")
    return {layer: StoredLayer(checkpoint, found[layer]) for layer in sorted(found)}


def other_names(checkpoint: Checkpoint) -> list[str]:
    """The tensors outside the experts. A quantized matrix appears once, as `.weight`, for `read_other`."""
    names = []
    for name in checkpoint.names:
        stem, _, last = name.rpartition(".")
        is_companion = f".{last}" in (*SCALE_SUFFIXES, ".weight_shape", ".input_scale")
        if _EXPERT_TENSOR.match(name) or (is_companion and data_name(checkpoint, stem) in checkpoint.names):
            continue
        names.append(f"{stem}.weight" if last == "weight_packed" else name)
    return names


def read_other(checkpoint: Checkpoint, name: str) -> Matrix:
    stem = name.removesuffix(".weight")
    return checkpoint.read(name) if stem == name else read_matrix(checkpoint, stem)


def stacked(each: Sequence[ExpertWeights]) -> ExpertWeights:
    def stack_biases(biases: list[torch.Tensor | None]) -> torch.Tensor | None:
        present = [bias for bias in biases if bias is not None]
        return torch.stack(present) if present else None

    return ExpertWeights(
        rearranged([one.gate_up for one in each], torch.stack),
        rearranged([one.down for one in each], torch.stack),
        stack_biases([one.gate_up_bias for one in each]),
        stack_biases([one.down_bias for one in each]),
    )


def deinterleaved(rows: torch.Tensor, axis: int) -> torch.Tensor:
    """The even entries of `axis`, and then the odd ones."""
    return rows.unflatten(axis, (-1, 2)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def interleaved(stack: torch.Tensor) -> torch.Tensor:
    """Undoes `deinterleaved` for a stack of experts."""
    return torch.stack(stack.chunk(2, dim=1), dim=2).flatten(1, 2)


def rearranged(parts: Sequence[Weight], arrange: Callable[[list[torch.Tensor]], torch.Tensor]) -> Weight:
    """Moves whole rows about. A quantized row's scales go with it."""
    quantized = [part for part in parts if isinstance(part, QuantizedTensor)]
    if not quantized:
        return arrange([part for part in parts if isinstance(part, torch.Tensor)])
    data = arrange([part.data.view(torch.uint8) for part in quantized])
    return QuantizedTensor(data, arrange([part.scales for part in quantized]), quantized[0].format)


def _shape_of(matrix: Matrix) -> tuple[int, ...]:
    return tuple(matrix.data.shape if isinstance(matrix, ScaledFp8) else matrix.shape)
