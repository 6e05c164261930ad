"""Feature engines, which turn a problem, a candidate and a device into the numbers that a model reads.

A stored model knows a feature by its name. So a feature whose meaning changes gets a new name, and any
change to an engine's features or vocabularies raises its version and those of the engines derived from it.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.device import DeviceInfo
from moeyard.select.encodings import GEMM_VOCABULARIES, GROUPING, Vocabulary

_WIDEST_ACCESS = 16  # bytes, for one thread


class Work(NamedTuple):
    """A problem, in values that the host has."""

    rows: int  # expected, for each group
    n: int
    k: int
    groups: int
    capacity: int  # rows that the buffers hold, over all groups
    a_row_bytes: int
    w_row_bytes: int
    out_item_bytes: int
    traits: dict[str, str]  # by category


class Tiling(NamedTuple):
    """A candidate, in terms that every kernel shares."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    blocks_along_k: int
    slices_in_block: int
    multicast: int
    blocks_per_sm: int
    shared_bytes: int
    traits: dict[str, str]


class Engine:
    """The base: problem, tile, wave fill, shared memory and hardware, and then the categories."""

    name: ClassVar[str]
    version: ClassVar[int]
    vocabularies: ClassVar[tuple[Vocabulary, ...]]

    @property
    def feature_names(self) -> tuple[str, ...]:
        # The names come from the code that computes the values, so the two cannot disagree.
        work = Work(1, 1, 1, 1, 1, 1, 1, 1, {})
        tiling = Tiling(1, 1, 1, 1, 1, 1, 1, 1, 1, 1, {})
        return (*self.numbers(work, tiling, DeviceInfo("", "", 1, 1, 1)), *self.categories)

    @property
    def categories(self) -> list[str]:
        return [vocabulary.category for vocabulary in self.vocabularies]

    def encode(self, work: Work, tilings: Sequence[Tiling], info: DeviceInfo) -> np.ndarray:
        """One row of features for each candidate."""
        rows = []
        for tiling in tilings:
            traits = work.traits | tiling.traits
            codes = (vocabulary.code(traits[vocabulary.category]) for vocabulary in self.vocabularies)
            rows.append((*self.numbers(work, tiling, info).values(), *codes))
        return np.array(rows, dtype=np.float64)

    def numbers(self, work: Work, tiling: Tiling, info: DeviceInfo) -> dict[str, float]:
        tiles = work.groups * ceil_div(work.rows, tiling.rows) * ceil_div(work.n, tiling.columns)
        blocks, slots = tiles * tiling.blocks_along_k, info.sm_count * tiling.blocks_per_sm
        waves = ceil_div(blocks, slots)
        steps = ceil_div(work.k, tiling.depth * tiling.blocks_along_k * tiling.slices_in_block)
        depth_per_sm = ceil_div(blocks, info.sm_count) * steps * tiling.depth * tiling.slices_in_block
        tile_bytes = tiling.rows * work.a_row_bytes / tiling.multicast + tiling.columns * work.w_row_bytes
        flops = 2 * work.groups * work.rows * work.n * work.k
        row_bytes = work.a_row_bytes + work.n * work.out_item_bytes
        moved_bytes = work.groups * (work.n * work.w_row_bytes + work.rows * row_bytes)
        return {
            "rows": work.rows,
            "n": work.n,
            "k": work.k,
            "out_item_bytes": work.out_item_bytes,
            "flops": flops,
            "moved_bytes": moved_bytes,
            "flops_per_byte": flops / moved_bytes,
            "tile_rows": tiling.rows,
            "tile_columns": tiling.columns,
            "tile_depth": tiling.depth,
            "tile_fill": work.groups * work.rows * work.n / (tiles * tiling.rows * tiling.columns),
            "warps": tiling.warps,
            "stages": tiling.stages,
            "steps": steps,
            "blocks_along_k": tiling.blocks_along_k,
            "slices_in_block": tiling.slices_in_block,
            "multicast": tiling.multicast,
            "blocks": blocks,
            "blocks_per_sm": tiling.blocks_per_sm,
            "waves": waves,
            "wave_fill": blocks / (waves * slots),
            "products_per_sm": depth_per_sm * tiling.rows * tiling.columns,
            "loaded_bytes_per_sm": depth_per_sm * tile_bytes / work.k,
            "shared_bytes": tiling.shared_bytes,
            "shared_fill": tiling.shared_bytes * tiling.blocks_per_sm / info.shared_memory,
            "sm_count": info.sm_count,
            "wave_size": info.wave_size,
        }


class DenseEngine(Engine):
    name = "dense"
    version = 1
    vocabularies: ClassVar[tuple[Vocabulary, ...]] = GEMM_VOCABULARIES


class VectorWidthEngine(DenseEngine):
    """For kernels whose threads load and store for themselves, as widely as their shares allow."""

    name = "vector_width"
    version = 1

    def numbers(self, work: Work, tiling: Tiling, info: DeviceInfo) -> dict[str, float]:
        def width(tile_bytes: int, alignment: int = _WIDEST_ACCESS) -> int:
            share = max(1, tile_bytes // (tiling.warps * info.wave_size))
            return min(1 << share.bit_length() - 1, math.gcd(alignment, _WIDEST_ACCESS))

        item = work.out_item_bytes
        return super().numbers(work, tiling, info) | {
            "a_vector_bytes": width(tiling.rows * tiling.depth * work.a_row_bytes // work.k),
            "w_vector_bytes": width(tiling.columns * tiling.depth * work.w_row_bytes // work.k),
            "out_vector_bytes": width(tiling.rows * tiling.columns * item, work.n * item),
        }


class GroupedEngine(DenseEngine):
    name = "grouped"
    version = 1
    vocabularies = (*DenseEngine.vocabularies, GROUPING)

    def numbers(self, work: Work, tiling: Tiling, info: DeviceInfo) -> dict[str, float]:
        return super().numbers(work, tiling, info) | {
            "groups": work.groups,
            "buffer_fill": work.groups * work.rows / work.capacity,
            # Uneven routing spills into another tile when this is small.
            "spare_rows_share": -work.rows % tiling.rows / work.rows,
        }


DENSE, VECTOR_WIDTH, GROUPED = DenseEngine(), VectorWidthEngine(), GroupedEngine()
