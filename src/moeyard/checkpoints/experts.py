"""A layer's experts, read one at a time and brought into one order: gate rows, then up rows."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moeyard.checkpoints.files import Checkpoint
from moeyard.checkpoints.joining import deinterleaved, deinterleaved_rows, join_rows, joined_record, stack
from moeyard.checkpoints.matrices import (
    ACTIVATION_SCALE,
    StoredTensor,
    check_numbers,
    data_name,
    find,
    locate_tensor,
    locate_weight,
    unknown_tensor,
)
from moeyard.checkpoints.rounding import Rounding, RoundingError, size_step, values_of
from moeyard.formats.numbers import Format
from moeyard.matmul.weight import Weight

# The stems of an expert's matrices. Gate and up may be one.
_STATE_DICT_NAMING = ("moe.gate_up", "moe.down")
_NAMINGS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("fc1", "fc2"),
    _STATE_DICT_NAMING,
)
_BIAS_SUFFIXES = (".bias", "_bias")
# Any tensor of the routed experts. One that is no matrix of theirs has no stem.
# The bias that some families store among them is the router's.
EXPERT_TENSOR = re.compile(
    r"(?P<block>(?P<stack>(?:.*\.)?(?:layers|mtp))\.(?P<layer>\d+)(?:\.\w+)*?)\."
    r"(?:(?P<experts>experts\.(?!e_score_))(?:(?P<expert>\d+)\.)?|(?<=block_sparse_moe\.)(?=(?:in|out)put_linear\.))"
    rf"(?:(?P<stem>{'|'.join(re.escape(stem) for naming in _NAMINGS for stem in naming)})(?:[._]|$))?"
)


@dataclass(frozen=True)
class ExpertWeights:
    """One expert, or a stack of them."""

    gate_up: Weight
    down: Weight
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None


class _StoredExpert(NamedTuple):
    matrices: list[StoredTensor]  # the down matrix is last
    biases: list[StoredTensor]


class StoredLayer:
    """Where one layer's experts lie in a checkpoint. All their tensors are checked before one is read."""

    def __init__(self, checkpoint: Checkpoint, found: list[re.Match[str]]) -> None:
        self.checkpoint, self.names = checkpoint, [match.string for match in found]
        matrices = [match for match in found if match["stem"]]
        if not matrices:
            raise unknown_tensor(checkpoint, self.names[0])
        first, stems = matrices[0], {match["stem"] for match in matrices}
        self.block, self._prefix = first["block"], f"{first['block']}.{first['experts'] or ''}"
        self.naming = max(_NAMINGS, key=lambda naming: len(stems.intersection(naming)))
        self._stacked = first["expert"] is None
        if self._stacked:
            down = checkpoint.header(data_name(checkpoint, self._prefix + self.naming[-1]))
            self.experts = (down.shape or (0,))[0]
        else:
            self.experts = 1 + max(int(match["expert"] or 0) for match in matrices)

    @property
    def down_shape(self) -> tuple[int, ...]:
        """Hidden and inner."""
        return self._shape(self._stored[0].matrices[-1])

    @property
    def has_biases(self) -> bool:
        return bool(self._stored[0].biases)

    def first_experts_matrices(self) -> list[str]:
        """The names of their tensors, or of the stacks'. That of down is last."""
        prefix = self._prefix if self._stacked else f"{self._prefix}0."
        return [data_name(self.checkpoint, prefix + stem) for stem in self.naming]

    def stored_format(self) -> str:
        """The name of an encoding, "float", or several of them joined by "and"."""
        return " and ".join(sorted({matrix.format for one in self._stored for matrix in one.matrices}))

    def stored_records(self) -> tuple[Format, Format] | None:
        """The formats in which gate_up and down keep their stored values, if any do."""
        gate_ups, downs = [], []
        for one in self._stored:
            records = [matrix.record for matrix in one.matrices if matrix.record is not None]
            if len(records) < len(one.matrices) or joined_record(records) is None:
                return None
            # Taking alternate rows cuts every block, as a first part of one row would.
            rows = [1, 1] if self._is_interleaved else [matrix.shape[0] for matrix in one.matrices[:-1]]
            gate_ups.append(joined_record(records[:-1], rows) or records[0])
            downs.append(records[-1])
        gate_up, down = joined_record(gate_ups), joined_record(downs)
        return None if gate_up is None or down is None else (gate_up, down)

    def read(
        self,
        expert: int,
        rounding: Rounding | None,
        device: torch.device,
        error: RoundingError | None = None,
        *,
        finite: bool = False,
    ) -> ExpertWeights:
        """With no `rounding`, as stored. `finite` refuses NaN and infinity."""
        stored, index = (self._stored[0], expert) if self._stacked else (self._stored[expert], None)
        hidden, inner = self.down_shape
        record = stored.matrices[-1].record if rounding is None else rounding.record
        if record is not None and (hidden % (step := size_step(record)) or inner % step):
            raise stored.matrices[-1].fault(f"is {hidden} x {inner}; {record.name} needs multiples of {step}")

        def read_part(part: StoredTensor) -> Weight:
            value = part.read(index).to(device)
            if finite:
                check_numbers(part, values_of(value))
            return value

        *upper, down = (
            values_of(read_part(part)).T if self._is_transposed(part) else read_part(part)
            for part in stored.matrices
        )
        if self._is_interleaved:
            upper = [deinterleaved_rows(upper[0])]
        if rounding is None:
            gate_up = join_rows(upper)
        else:
            if any(part.encoding for part in stored.matrices):
                rounding = rounding.for_quantized()
            gate_up, down = rounding.gate_up(upper, error), rounding.matrix(down, error)
        if not stored.biases:
            return ExpertWeights(gate_up, down)
        *upper_biases, down_bias = (values_of(read_part(part)) for part in stored.biases)
        bias = deinterleaved(upper_biases[0], axis=0) if self._is_interleaved else torch.cat(upper_biases)
        return ExpertWeights(gate_up, down, bias, down_bias)

    def read_stack(
        self,
        experts: range,
        rounding: Rounding | None,
        device: torch.device,
        error: RoundingError | None = None,
    ) -> ExpertWeights:
        return stacked([self.read(expert, rounding, device, error) for expert in experts])

    @functools.cached_property
    def _stored(self) -> list[_StoredExpert]:
        """Each expert, or the one stack of them."""
        if self._stacked:
            each = [self._locate(self._prefix, self.experts)]
        else:
            each = [self._locate(f"{self._prefix}{expert}.", None) for expert in range(self.experts)]
        for one in each:
            if one.matrices[-1].shape != each[0].matrices[-1].shape or len(one.biases) != len(each[0].biases):
                raise one.matrices[-1].fault("differs in shape or bias from the other experts")
        used = {name for one in each for part in one.matrices + one.biases for name in part.names}
        for name in self.names:
            if name not in used and not ACTIVATION_SCALE.search(name):
                raise unknown_tensor(self.checkpoint, name)
        return each

    def _locate(self, prefix: str, stack: int | None) -> _StoredExpert:
        stems = [prefix + stem for stem in self.naming]
        matrices = [locate_weight(self.checkpoint, stem, stack) for stem in stems]
        for matrix in matrices:
            if len(matrix.shape) != 2:
                raise matrix.fault(f"holds a tensor of shape {list(matrix.shape)}; expected a matrix")
        hidden, inner = self._shape(matrices[-1])
        for matrix in matrices[:-1]:
            if (shape := self._shape(matrix)) != (needed := (2 * inner // (len(stems) - 1), hidden)):
                raise matrix.fault(f"holds a {list(shape)} matrix; its down matrix needs {list(needed)}")
        names = [find(self.checkpoint, stem, _BIAS_SUFFIXES) for stem in stems]
        if not any(names):
            return _StoredExpert(matrices, [])
        biases = [
            locate_tensor(self.checkpoint, name or stem + _BIAS_SUFFIXES[self._stacked], stack)
            for name, stem in zip(names, stems, strict=True)
        ]
        for bias, matrix in zip(biases, matrices, strict=True):
            if bias.shape != (rows := self._shape(matrix)[:1]):
                raise bias.fault(f"gives an expert a bias of {list(bias.shape)}; expected {list(rows)}")
        return _StoredExpert(matrices, biases)

    def _is_transposed(self, matrix: StoredTensor) -> bool:
        return self._stacked and self.checkpoint.family.transposed and matrix.encoding is None

    def _shape(self, matrix: StoredTensor) -> tuple[int, ...]:
        return matrix.shape[::-1] if self._is_transposed(matrix) else matrix.shape

    @property
    def _is_interleaved(self) -> bool:
        is_one = len(self.naming) == 2 and self.naming != _STATE_DICT_NAMING
        return is_one and self.checkpoint.family.interleaved


def stored_layers(checkpoint: Checkpoint) -> dict[int, StoredLayer]:
    """The layers that have experts, by number.

    Some checkpoints count their layers that draft tokens from 0 again, as in `mtp.layers.0`. Such layers
    are numbered on from the model's own.
    """
    found: dict[str, dict[int, list[re.Match[str]]]] = {}
    for name in checkpoint.names:
        if match := EXPERT_TENSOR.match(name):
            found.setdefault(match["stack"], {}).setdefault(int(match["layer"]), []).append(match)
    stacks = sorted(found, key=lambda name: ("mtp" in name, -len(found[name])))
    own, *others = [found[name] for name in stacks] or [{}]
    count = checkpoint.language.get("num_hidden_layers")
    first = max(max(own, default=-1) + 1, count if isinstance(count, int) else 0)
    further = (layers[number] for layers in others for number in sorted(layers))
    numbered = [*sorted(own.items()), *enumerate(further, start=first)]
    return {number: StoredLayer(checkpoint, matches) for number, matches in numbered}


def stacked(each: Sequence[ExpertWeights]) -> ExpertWeights:
    def stack_biases(biases: list[torch.Tensor | None]) -> torch.Tensor | None:
        present = [bias for bias in biases if bias is not None]
        return torch.stack(present) if present else None

    return ExpertWeights(
        stack([one.gate_up for one in each]),
        stack([one.down for one in each]),
        stack_biases([one.gate_up_bias for one in each]),
        stack_biases([one.down_bias for one in each]),
    )


def interleaved(experts: torch.Tensor) -> torch.Tensor:
    """Gate and up rows in turns, for a stack of experts."""
    return torch.stack(experts.chunk(2, dim=1), dim=2).flatten(1, 2)
