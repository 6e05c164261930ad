"""Joins, stacks and splits matrices, plain or quantized, and keeps every value.

Scales go with their rows. Where a block of 128 rows would be cut, each row gets its own copy of the
block's scales, which turns "fp8_block" into "fp8_group".
"""

from collections.abc import Callable, Sequence

import torch

from moeyard.formats.numbers import FORMATS, Format
from moeyard.formats.tensor import QuantizedTensor
from moeyard.matmul.weight import Weight

_BLOCK, _GROUP = FORMATS["fp8_block"], FORMATS["fp8_group"]
_FITS_GROUPS = {_BLOCK, _GROUP, FORMATS["fp8_row"]}


def joined_record(records: Sequence[Format], rows: Sequence[int] = ()) -> Format | None:
    """The format that holds matrices of these formats, or None. With `rows`, they lie under each other."""
    is_cut = any(count % record.block_rows for record, count in zip(records, rows[:-1], strict=False))
    if len(set(records)) == 1 and not is_cut:
        return records[0]
    return _GROUP if set(records) <= _FITS_GROUPS else None


def join_rows(parts: Sequence[Weight]) -> Weight:
    """[..., N, K] matrices, each under the one before it, as gate and up lie."""
    if len(parts) == 1:
        return parts[0]
    rows = [part.shape[-2] for part in parts]
    return _arranged(_in_one_format(parts, rows), lambda each: torch.cat(each, dim=-2))


def stack(parts: Sequence[Weight]) -> Weight:
    return _arranged(_in_one_format(parts), torch.stack)


def unstack(whole: Weight) -> list[Weight]:
    """Views of each entry of the first axis."""
    return [_part(whole, lambda tensor, index=index: tensor[index]) for index in range(whole.shape[0])]  # type: ignore[misc]


def split_rows(whole: Weight, count: int) -> list[Weight]:
    """Undoes `join_rows` for parts of one height. Those that were joined as "fp8_block" are so again."""
    height = whole.shape[-2] // count
    if isinstance(whole, QuantizedTensor) and height % whole.record.block_rows:
        whole = as_groups(whole)
    parts = [_part(whole, lambda tensor, at=at: tensor.chunk(count, dim=-2)[at]) for at in range(count)]  # type: ignore[misc]
    blocks = [block for part in parts if (block := _as_blocks(part)) is not None]
    return [*blocks] if len(blocks) == count else parts


def split_mlp(gate_up: Weight, down: Weight, count: int) -> list[tuple[Weight, Weight]]:
    """Narrower MLPs whose results add up to this one's. The cuts must fall between blocks."""

    def part(index: int) -> tuple[Weight, Weight]:
        def rows(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.unflatten(0, (2, count, -1))[:, index].flatten(0, 1)

        def columns(tensor: torch.Tensor) -> torch.Tensor:
            is_for_all = tensor.shape[1] == 1  # as a row's scale is
            return tensor if is_for_all else tensor.chunk(count, dim=1)[index].contiguous()

        return _part(gate_up, rows), _part(down, columns)

    return [part(index) for index in range(count)]


def deinterleaved_rows(whole: Weight) -> Weight:
    """The even rows, and then the odd ones."""
    if isinstance(whole, QuantizedTensor) and whole.record.block_rows > 1:
        whole = as_groups(whole)
    return _part(whole, lambda tensor: deinterleaved(tensor, axis=tensor.dim() - 2))


def deinterleaved(rows: torch.Tensor, axis: int) -> torch.Tensor:
    """The even entries of `axis`, and then the odd ones."""
    return rows.unflatten(axis, (-1, 2)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def as_groups(matrix: QuantizedTensor) -> QuantizedTensor:
    """An "fp8_block" or "fp8_row" as "fp8_group", of which any rows may be taken."""
    scales = matrix.scales.repeat_interleave(matrix.record.block_rows, dim=-2)[..., : matrix.shape[-2], :]
    return QuantizedTensor(matrix.data, scales.expand(_GROUP.scale_shape(matrix.shape)), _GROUP.name)


def _as_blocks(matrix: Weight) -> QuantizedTensor | None:
    if not isinstance(matrix, QuantizedTensor) or matrix.record is not _GROUP:
        return None
    blocks = QuantizedTensor(matrix.data, matrix.scales[..., :: _BLOCK.block_rows, :], _BLOCK.name)
    return blocks if torch.equal(as_groups(blocks).scales, matrix.scales) else None


def _in_one_format(parts: Sequence[Weight], rows: Sequence[int] = ()) -> Sequence[Weight]:
    quantized = [part for part in parts if isinstance(part, QuantizedTensor)]
    if not quantized:
        return parts
    record = joined_record([part.record for part in quantized], rows)
    if record is None or len(quantized) < len(parts):
        kinds = (part.record.key if isinstance(part, QuantizedTensor) else "floats" for part in parts)
        raise ValueError(f"no format holds both {' and '.join(dict.fromkeys(kinds))}")
    return [part if part.record is record else as_groups(part) for part in quantized]


def _part(whole: Weight, take: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
    return _arranged([whole], lambda each: take(each[0]))


def _arranged(parts: Sequence[Weight], arrange: Callable[[list[torch.Tensor]], torch.Tensor]) -> Weight:
    """Does the same to the elements, the scales and the global scales of parts that have one format."""
    quantized = [part for part in parts if isinstance(part, QuantizedTensor)]
    if not quantized:
        return arrange([part for part in parts if isinstance(part, torch.Tensor)])

    def as_bytes(tensors: list[torch.Tensor]) -> torch.Tensor:  # few of torch's operations take fp8
        return arrange([each.view(torch.uint8) if each.itemsize == 1 else each for each in tensors])

    factors = [q.global_scale.expand(*q.shape[:-1], 1) for q in quantized if q.global_scale is not None]
    return QuantizedTensor(
        as_bytes([part.data for part in quantized]),
        as_bytes([part.scales for part in quantized]),
        quantized[0].format,
        global_scale=arrange(factors) if factors else None,
    )
