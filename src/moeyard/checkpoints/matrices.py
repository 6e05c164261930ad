"""One weight, in whichever way its checkpoint stores it. The shards' headers tell; the config is not needed.

| writer             | elements                           | scales               |
|--------------------|------------------------------------|----------------------|
| gpt-oss            | `*_blocks` [..., K/32, 16]         | `*_scales`           |
| compressed-tensors | `.weight_packed`, or fp8 `.weight` | `.weight_scale`      |
| Quark, ModelOpt    | `.weight` in uint8 or fp8          | `.weight_scale`      |
| DeepSeek-V4        | `.weight` in int8 or fp8           | `.scale`             |
| DeepSeek-V3        | `.weight` in fp8                   | `.weight_scale_inv`  |
| Mistral            | a stack with no suffix, in fp8     | `*_scale_inv`        |
| our `state_dict`   | `.data`, or `.matrix.data`         | `.scales` likewise   |
"""

import math
import re
from dataclasses import dataclass

import torch

from moeyard.checkpoints.encodings import ENCODINGS, Encoding, Header
from moeyard.checkpoints.files import Checkpoint
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.formats.numbers import MX_BLOCK, Format
from moeyard.matmul.weight import Weight
from moeyard.runtime.checks import FLOAT_DTYPES

DATA_SUFFIXES = (".weight_packed", "_blocks", ".weight", ".matrix.data", ".data", "")
SCALE_SUFFIXES = (
    *(".weight_scale", "_scales", ".scale", ".weight_scale_inv", "_scale", "_scale_inv"),
    *(".matrix.scales", ".scales"),
)
# They serve to round activations or the cache, which we keep in 16 bits.
ACTIVATION_SCALE = re.compile(
    r"[._](input|output|activation|act|prob|[qkv]|kv)(_global|_quantizer)?[._](scale(_ub)?|zero_point)$"
)


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor, a quantized matrix or a stack of either lies."""

    checkpoint: Checkpoint
    parts: tuple[str, ...]  # the elements' tensor, and then those that decoding takes
    shape: tuple[int, ...]  # in elements; of one entry, for a stack
    encoding: Encoding | None = None
    redundant: tuple[str, ...] = ()  # tensors that were checked to add nothing

    @property
    def format(self) -> str:
        return "float" if self.encoding is None else self.encoding.name

    @property
    def record(self) -> Format | None:
        """None if it is read as floats."""
        return None if self.encoding is None else self.encoding.record

    @property
    def names(self) -> tuple[str, ...]:
        return self.parts + self.redundant

    def read(self, index: int | None = None) -> Weight:
        data, *others = (self.checkpoint.read(name, index) for name in self.parts)
        if self.encoding is None:
            return data.float() if data.dtype == torch.float64 else data
        if self.encoding.global_scale_suffix and not (others[-1].isfinite() & (others[-1] > 0)).all():
            raise self.checkpoint.fault(self.parts[-1], "is a global scale, but not a positive number")
        return self.encoding.decode(data.flatten(1), *others)

    def fault(self, cause: str) -> CheckpointError:
        return self.checkpoint.fault(self.parts[0], cause)


def find(checkpoint: Checkpoint, stem: str, suffixes: tuple[str, ...]) -> str | None:
    return next((stem + suffix for suffix in suffixes if stem + suffix in checkpoint.names), None)


def data_name(checkpoint: Checkpoint, stem: str) -> str:
    """The tensor that holds the elements, or the name to report as missing."""
    return find(checkpoint, stem, DATA_SUFFIXES) or f"{stem}.weight"


def locate_tensor(checkpoint: Checkpoint, name: str, stack: int | None = None) -> StoredTensor:
    """With `stack`, its first axis must have so many entries."""
    return StoredTensor(checkpoint, (name,), _entry_header(checkpoint, name, stack).shape)


def locate_weight(checkpoint: Checkpoint, stem: str, stack: int | None = None) -> StoredTensor:
    """The weight whose tensors' names begin with `stem`."""
    name = data_name(checkpoint, stem)
    dtype, shape = _entry_header(checkpoint, name, stack)
    if dtype in (*FLOAT_DTYPES, torch.float64):
        return StoredTensor(checkpoint, (name,), shape)
    candidates = [encoding for encoding in ENCODINGS if dtype in encoding.dtypes]
    if not candidates:
        raise checkpoint.fault(name, f"has dtype {dtype}; expected floats, or {_names_of(ENCODINGS)}")
    scales_name = find(checkpoint, stem, SCALE_SUFFIXES)
    if scales_name is None:
        usual = stem + ("_scales" if name.endswith("_blocks") else ".weight_scale")
        raise checkpoint.fault(name, f"is quantized, but its scale tensor, such as {usual!r}, is missing")
    scales = _entry_header(checkpoint, scales_name, stack)
    if len(shape) != 2 and not (name.endswith("_blocks") and len(shape) == 3):
        raise checkpoint.fault(
            name, f"has shape {list(checkpoint.header(name).shape)}, which holds no matrix"
        )

    lacks_global_scale = False
    for encoding in sorted(candidates, key=lambda each: each.name not in checkpoint.named_formats):
        size = (shape[0], math.prod(shape[1:]) * encoding.elements_per_entry)
        if not encoding.scales_fit(scales, *size):
            continue
        parts = [name, scales_name]
        if encoding.global_scale_suffix:
            parts.append(stem + encoding.global_scale_suffix)
            if lacks_global_scale := parts[-1] not in checkpoint.names:
                continue
            _check_global_scale(checkpoint, parts[-1], size[0], stack)
        redundant = _redundant_tensors(checkpoint, stem, size)
        return StoredTensor(checkpoint, tuple(parts), size, encoding, redundant)
    if lacks_global_scale:
        raise checkpoint.fault(name, "is nvfp4, but has no weight_scale_2 or weight_global_scale beside it")
    raise checkpoint.fault(
        scales_name,
        f"is {scales.dtype} {list(scales.shape)}, which fits no {_names_of(candidates)} matrix of "
        f"{list(size)}; MX needs E8M0 bytes and int4 16-bit floats, for groups of {MX_BLOCK} elements",
    )


def unknown_tensor(checkpoint: Checkpoint, name: str) -> CheckpointError:
    return checkpoint.fault(
        name, "belongs to a weight, but is not supported; without it results may be wrong"
    )


def check_numbers(stored: StoredTensor, values: torch.Tensor) -> None:
    """A bias may be infinite, to shut out an expert or a sink."""
    if values.dtype in FLOAT_DTYPES and values.numel():
        ends = torch.stack(values.aminmax())
        if ends.isnan().any() or (values.dim() > 1 and ends.isinf().any()):
            raise stored.fault("holds NaN or infinity")


def _check_global_scale(checkpoint: Checkpoint, name: str, rows: int, stack: int | None) -> None:
    dtype, shape = _entry_header(checkpoint, name, stack)
    if dtype not in (*FLOAT_DTYPES, torch.float64) or shape not in ((), (1,), (1, 1), (rows, 1)):
        raise checkpoint.fault(name, f"is {dtype} {list(shape)}; expected one float, or one for each row")


def _entry_header(checkpoint: Checkpoint, name: str, stack: int | None) -> Header:
    dtype, shape = header = checkpoint.header(name)
    if stack is None:
        return header
    if shape[:1] != (stack,):
        raise checkpoint.fault(name, f"has shape {list(shape)}; expected {stack} experts on its first axis")
    return Header(dtype, shape[1:])


def _redundant_tensors(checkpoint: Checkpoint, stem: str, size: tuple[int, int]) -> tuple[str, ...]:
    shape_name, zeros_name = (
        find(checkpoint, stem, (each,)) for each in (".weight_shape", ".weight_zero_point")
    )
    if shape_name and (told := checkpoint.read(shape_name).flatten().tolist())[-2:] != list(size):
        raise checkpoint.fault(shape_name, f"says {told}, but the elements make {list(size)}")
    if zeros_name and checkpoint.read(zeros_name).float().any():
        raise checkpoint.fault(zeros_name, "is not zero, and asymmetric weights are not supported")
    return tuple(name for name in (shape_name, zeros_name) if name)


def _names_of(encodings: list[Encoding]) -> str:
    return ", ".join(dict.fromkeys(encoding.name for encoding in encodings))
