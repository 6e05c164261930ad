"""Weights, packed once for their device."""

import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from moeyard.formats.numbers import ALL_FORMATS, Format, format_named
from moeyard.formats.tensor import QuantizedTensor, record_of, values_of
from moeyard.matmul import captured
from moeyard.matmul.layouts import LAYOUTS, Layout, Storage, layout_for
from moeyard.matmul.scale_range import ScaleRange, measure_scales
from moeyard.runtime.checks import HALF_DTYPES, check_int, check_shape
from moeyard.runtime.device import device_info

MAX_EXPERTS = 1024
MAX_N = MAX_K = 1 << 24
K_STEP = 16  # keeps every row of activations aligned for the copy engine
_ELEMENTS_AT_ONCE = 1 << 27  # bounds the temporary memory of packing

Weight = QuantizedTensor | torch.Tensor  # a tensor is bf16 or fp16


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """What `pack_weight` returns.

    Its public members are `format`, `shape`, `device`, `nbytes`, `unpack`, `update` and `to`.
    """

    record: Format
    shape: torch.Size  # [N, K] or [E, N, K]
    layout: Layout
    storage: Storage  # always has an expert axis
    row_tops: torch.Tensor
    scale_range: ScaleRange
    global_scales: torch.Tensor | None = None  # [E, N, 1], if the format has them
    _description: str = field(init=False)  # all but the tensors
    # These two spare an eager call from asking each tensor for its layout.
    signature: Hashable = field(init=False, default=None)
    tensors: tuple[torch.Tensor, ...] = field(init=False)  # all its memory, each with the experts first
    _mirror: torch.Tensor | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        facts = (self.record.key, self.layout.name, *self.scale_range.rounded_up(), *self.shape)
        object.__setattr__(self, "_description", " ".join(map(str, facts)))
        object.__setattr__(self, "signature", (self._description, self.device))
        factors = () if self.global_scales is None else (self.global_scales,)
        object.__setattr__(self, "tensors", (*self.storage, self.row_tops, *factors))

    @property
    def format(self) -> str:
        return self.record.name

    @property
    def device(self) -> torch.device:
        return self.storage.data.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def update(self, q: Weight, *, expert: int | None = None) -> None:
        """Writes new values in place, so that a captured graph reads them: all of them, or one expert's.

        `q` has this weight's format, and may be on any device. If its scales need another kernel than
        a graph has captured for this weight, it raises ValueError and changes nothing.
        """
        scale_range = self.check_update(q, expert=expert)
        with torch.inference_mode():  # or a weight that was packed in that mode could not be written
            for experts, parts, _ in _packed_pieces(q, self.layout, self.device):
                for whole, part in zip(self.tensors, parts, strict=True):
                    whole[expert or 0 :][experts] = part
            if self._mirror is not None:
                self._mirror.copy_(values_of(self.unpack(), self._mirror.dtype))
        _finish_writes(self.device)
        self.assume_range(scale_range)

    def check_update(self, q: Weight, *, expert: int | None = None) -> ScaleRange:
        """Raises what `update` would, and returns the range of scales that it would leave."""
        if self.record.scale is not None and not isinstance(q, QuantizedTensor):
            raise TypeError(f"q is a {type(q).__name__}; expected a QuantizedTensor, as quantize() returns")
        if (format := _checked_record(q)) is not self.record:
            raise ValueError(f"q has format {format.key!r}; expected this weight's, {self.record.key!r}")
        if expert is not None:
            if len(self.shape) == 2:
                raise ValueError(f"expert is {expert}, but this weight has no experts")
            check_int("expert", expert, least=0, most=self.shape[0] - 1)
        check_shape("q", q.shape, self.shape if expert is None else self.shape[1:])
        new = ScaleRange()
        for _, piece in _pieces(q, self.device):
            new = new.union(measure_scales(piece, format)[1])
        if expert is None and not captured.paths_of(self.storage.data):
            return new
        return self.range_with(new)

    def range_with(self, other: ScaleRange) -> ScaleRange:
        """This weight's range of scales, widened to hold `other`, if the captured graphs allow that."""
        wider = self.scale_range.union(other)
        if any(path(wider) != path(self.scale_range) for path in captured.paths_of(self.storage.data)):
            raise ValueError(
                "the new scales are so large, or so far apart within a row, that they need another kernel "
                "than a CUDA graph has captured for this weight; pack a new weight (or load with "
                "assign=True), and capture again"
            )
        return wider

    def assume_range(self, scale_range: ScaleRange) -> None:
        object.__setattr__(self, "scale_range", scale_range)
        self.__post_init__()

    def unpack(self) -> Any:
        """A copy of what was packed, bit for bit. A global scale comes back as [..., N, 1]."""
        copies = [part.clone(memory_format=torch.contiguous_format) for part in self._plain(slice(None))]
        return self._joined(*(part if len(self.shape) == 3 else part[0] for part in copies))

    def to(self, device: torch.device | str) -> "PackedWeight":
        """This weight on `device`, packed again for it."""
        if self.row_tops[:0].to(torch.device(device)).device == self.device:
            return self
        return pack_weight(self.unpack().to(device))

    def mirrored(self, dtype: torch.dtype) -> torch.Tensor:
        """Its values as a plain tensor, which `update` rewrites until one of another dtype is asked for."""
        if (mirror := self._mirror) is None or mirror.dtype != dtype:
            object.__setattr__(self, "_mirror", mirror := values_of(self.unpack(), dtype))
            _finish_writes(self.device)
        return mirror

    def expert(self, index: int) -> Weight:
        """One [N, K] matrix, which may share this weight's memory."""
        return self._joined(*(part[0] for part in self._plain(slice(index, index + 1))))

    def as_arguments(self) -> tuple[Any, ...]:
        return self._description, *self.tensors

    @classmethod
    def from_arguments(
        cls,
        description: str,
        data: torch.Tensor,
        scales: torch.Tensor,
        row_tops: torch.Tensor,
        global_scales: torch.Tensor | None = None,
    ) -> "PackedWeight":
        format, shape, layout, scale_range = _parsed(description)
        return cls(format, shape, layout, Storage(data, scales), row_tops, scale_range, global_scales)

    def _plain(self, experts: slice) -> tuple[torch.Tensor, ...]:
        packed = Storage(*(part[experts] for part in self.storage))
        factors = () if self.global_scales is None else (self.global_scales[experts],)
        return *self.layout.unpack(packed, self.record, self.shape[-2], self.shape[-1]), *factors

    def _joined(
        self, data: torch.Tensor, scales: torch.Tensor, factors: torch.Tensor | None = None
    ) -> Weight:
        if self.record.scale is None:
            return data.view(self.record.data_dtype)
        return QuantizedTensor(data, scales, self.format, global_scale=factors)

    def __reduce__(self) -> tuple[Any, ...]:
        # No packed layout may reach a file: layouts change with the device and the release.
        return pack_weight, (self.unpack(),)

    def __repr__(self) -> str:
        return f"PackedWeight({self.format!r}, shape={list(self.shape)}, device='{self.device}')"


def pack_weight(q: Weight) -> PackedWeight:
    """Copies a weight of shape [N, K] or [E, N, K] into the layout that its device's kernels read.

    `q` is a QuantizedTensor, or a plain bf16 or fp16 tensor.
    """
    _checked_record(q)
    return pack_as(q, layout_for(device_info(q.device).arch))


def pack_as(q: Weight, layout: Layout) -> PackedWeight:
    format = _checked_record(q)
    _check_shape(q.shape, format)
    experts = q.shape[0] if len(q.shape) == 3 else 1
    whole: list[torch.Tensor] = []
    scale_range = ScaleRange()
    for some, parts, their_range in _packed_pieces(q, layout, q.device):
        scale_range = scale_range.union(their_range)
        whole = whole or [part.new_empty((experts, *part.shape[1:])) for part in parts]
        for destination, part in zip(whole, parts, strict=True):
            destination[some] = part
    _finish_writes(q.device)
    data, scales, row_tops, *factors = whole
    return PackedWeight(format, q.shape, layout, Storage(data, scales), row_tops, scale_range, *factors)


def _finish_writes(device: torch.device) -> None:
    """A block of the decoder layer reads its weights without waiting for the kernel ahead of it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _checked_record(q: object) -> Format:
    if isinstance(q, QuantizedTensor):
        format_named(q.format, "q's format", "weights")
    elif not isinstance(q, torch.Tensor) or q.dtype not in HALF_DTYPES:
        kind = f"{q.dtype} tensor" if isinstance(q, torch.Tensor) else type(q).__name__
        raise TypeError(
            f"q is a {kind}; expected a QuantizedTensor, as quantize() returns, or a bf16 or fp16 tensor"
        )
    return record_of(q)


def _pieces(q: Weight, device: torch.device) -> Iterator[tuple[slice, Storage]]:
    """A few experts at a time, on `device`."""
    data, scales = (q, q[..., :0]) if isinstance(q, torch.Tensor) else (q.data, q.scales)
    data, scales = (part.detach() if len(q.shape) == 3 else part.detach()[None] for part in (data, scales))
    experts, step = len(data), max(1, _ELEMENTS_AT_ONCE // (q.shape[-2] * q.shape[-1]))
    for first in range(0, experts, step):
        some = slice(first, min(first + step, experts))
        yield some, Storage(data[some].to(device).contiguous().view(torch.uint8), scales[some].to(device))


def _packed_pieces(
    q: Weight, layout: Layout, device: torch.device
) -> Iterator[tuple[slice, tuple[torch.Tensor, ...], ScaleRange]]:
    format = record_of(q)
    factors = []
    if isinstance(q, QuantizedTensor) and q.global_scale is not None:
        factors.append(q.global_scale.detach().to(device).expand((1, *q.shape[:-1], 1)[-3:]))
    for some, plain in _pieces(q, device):
        row_tops, scale_range = measure_scales(plain, format)
        yield some, (*layout.pack(plain, format), row_tops, *(each[some] for each in factors)), scale_range


@functools.lru_cache(maxsize=1024)
def _parsed(description: str) -> tuple[Format, torch.Size, Layout, ScaleRange]:
    key, layout, *numbers = description.split()
    top, spread, *shape = map(int, numbers)
    return ALL_FORMATS[key], torch.Size(shape), LAYOUTS[layout], ScaleRange(top, spread)


def _check_shape(shape: torch.Size, format: Format) -> None:
    step = math.lcm(K_STEP, format.column_step)
    if len(shape) not in (2, 3) or 0 in shape or shape[-1] % step:
        raise ValueError(
            f"q has shape {list(shape)}; expected [N, K] or [E, N, K], not empty, K a multiple of {step}"
        )
    if shape[-1] > MAX_K or shape[-2] > MAX_N or (len(shape) == 3 and shape[0] > MAX_EXPERTS):
        raise ValueError(
            f"q has shape {list(shape)}; the limits are E {MAX_EXPERTS}, N {MAX_N} and K {MAX_K}"
        )
