"""Feature engines, which turn a problem, a candidate and a device into the numbers that a model reads.

A stored model knows a feature by its name, and reads only those that it knows. So a feature is never
removed, one with another meaning gets another name, and any
change to an engine's features or vocabularies raises its version and those of the engines derived from it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from moeyard.runtime.device import DeviceInfo
from moeyard.select.encodings import GEMM_VOCABULARIES, GROUPING, MLA_VOCABULARIES, Vocabulary

_WIDEST_ACCESS = 16  # bytes, for one thread
_UNEVEN_SHARES = tuple(sixteenths / 8 for sixteenths in range(1, 16, 2))  # from none to twice the mean
_DECODE_ROWS, _START_DEPTH = 64, 512
_BALANCED_ROWS = 96  # below which memory bounds a product

Number = Any  # one candidate's value, or inside an engine an array with that of each


class Work(NamedTuple):
    """A product, in values that the host has."""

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
    """A candidate for a product, in terms that every kernel shares."""

    rows: Number
    row_step: Number  # a tile that is not full multiplies a multiple of this many rows
    columns: Number
    depth: Number
    warps: Number
    stages: Number
    blocks_along_k: Number
    slices_in_block: Number
    multicast: Number
    blocks_per_sm: Number
    shared_bytes: Number
    traits: dict[str, str]


class AttentionWork(NamedTuple):
    batch: int
    heads: int
    queries: int  # of one request
    context: int  # expected
    page_size: int
    flops: int
    moved_bytes: int
    traits: dict[str, str]


class AttentionTiling(NamedTuple):
    rows: Number  # of queries
    tokens: Number  # of keys, in one step
    warps: Number
    stages: Number
    parts: Number  # into which the line of all keys is cut
    multicast: Number
    blocks_per_sm: Number
    shared_bytes: Number
    traits: dict[str, Any]  # categories, and the engine's `settings`


def usable_sms(cluster: Number, info: DeviceInfo) -> Number:
    """Clusters cannot span the GPU's groups of SMs, so large ones leave some unused."""
    return np.where(cluster <= 2, info.sm_count, max(info.sm_count * 10 // 11, 1))


class Engine:
    """The base. A row of features has the engine's numbers, the estimate, its settings and then its categories."""

    name: ClassVar[str]
    version: ClassVar[int]
    vocabularies: ClassVar[tuple[Vocabulary, ...]]
    inputs: ClassVar[tuple[Any, Any]]  # the types of a problem and of a candidate

    def __init__(self, settings: Sequence[str] = ()) -> None:
        """`settings` names further numbers among a candidate's traits, which are taken as they are."""
        self.settings = tuple(settings)

    @functools.cached_property
    def feature_names(self) -> tuple[str, ...]:
        # The names come from the code that computes the values, so the two cannot disagree.
        work, tiling = (each(*[1] * (len(each._fields) - 1), {}) for each in self.inputs)
        numbers = self.numbers(work, tiling, DeviceInfo("", "", 1, 1, 1))
        return (*numbers, "estimate_over_least", *self.settings, *self.categories)

    @property
    def categories(self) -> list[str]:
        return [vocabulary.category for vocabulary in self.vocabularies]

    def coded(self, tiling: Any) -> np.ndarray:
        """A candidate as numbers: its sizes, settings and categories. It does not depend on the problem's sizes."""
        *sizes, traits = tiling
        codes = [
            each.code(traits[each.category]) if each.category in traits else np.nan
            for each in self.vocabularies
        ]
        return np.array([*sizes, *(traits[name] for name in self.settings), *codes], np.float64)

    def encode(
        self, work: Any, coded: Sequence[np.ndarray], info: DeviceInfo, estimates_us: np.ndarray | None = None
    ) -> np.ndarray:
        """One row for each of a problem's candidates. A call waits for them, so they are computed together."""
        known, sizes = np.array(coded).T.copy(), len(self.inputs[1]._fields) - 1
        columns = list(self.numbers(work, self.inputs[1](*known[:sizes], {}), info).values())
        columns.append(1 if estimates_us is None else estimates_us / estimates_us.min())
        columns.extend(known[sizes:])
        for place, vocabulary in enumerate(self.vocabularies, -len(self.vocabularies)):
            if np.isnan(columns[place][0]):  # not the candidate's, so the problem's
                columns[place] = vocabulary.code(work.traits[vocabulary.category])
        features = np.empty((len(columns), len(coded)))
        for place, column in enumerate(columns):
            features[place] = column
        return features.T

    def numbers(self, work: Any, tiling: Any, info: DeviceInfo) -> dict[str, Number]:
        raise NotImplementedError

    @staticmethod
    def wave_fill(blocks: Number, tiling: Any, info: DeviceInfo) -> dict[str, Number]:
        slots = info.sm_count * tiling.blocks_per_sm
        waves = np.ceil(blocks / slots)
        return {
            "blocks": blocks,
            "blocks_per_sm": tiling.blocks_per_sm,
            "waves": waves,
            "wave_fill": blocks / (waves * slots),
        }

    @staticmethod
    def hardware(tiling: Any, info: DeviceInfo) -> dict[str, Number]:
        return {
            "shared_bytes": tiling.shared_bytes,
            "shared_fill": tiling.shared_bytes * tiling.blocks_per_sm / info.shared_memory,
            "sm_count": info.sm_count,
            "wave_size": info.wave_size,
        }


class DenseEngine(Engine):
    name = "dense"
    version = 2
    vocabularies: ClassVar[tuple[Vocabulary, ...]] = GEMM_VOCABULARIES
    inputs = Work, Tiling

    def numbers(self, work: Work, tiling: Tiling, info: DeviceInfo) -> dict[str, Number]:
        tiles = work.groups * np.ceil(work.rows / tiling.rows) * np.ceil(work.n / tiling.columns)
        blocks = tiles * tiling.blocks_along_k
        steps = np.ceil(work.k / (tiling.depth * tiling.blocks_along_k * tiling.slices_in_block))
        depth_per_sm = np.ceil(blocks / info.sm_count) * steps * tiling.depth * tiling.slices_in_block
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
            **self.wave_fill(blocks, tiling, info),
            "products_per_sm": depth_per_sm * tiling.rows * tiling.columns,
            "loaded_bytes_per_sm": depth_per_sm * tile_bytes / work.k,
            **self.hardware(tiling, info),
            "cluster": tiling.blocks_along_k * tiling.multicast,
            "warps_per_sm": tiling.warps * tiling.blocks_per_sm,
            "columns_per_warp": tiling.columns * tiling.slices_in_block / tiling.warps,
            "columns_in_flight": tiling.columns
            * tiling.slices_in_block
            * tiling.stages
            * tiling.blocks_per_sm,
            "rows_over_tile": work.rows / tiling.rows,
            "steps_over_stages": steps / tiling.stages,
            **self.busiest_sm("even", (1.0,), work, tiling, info),
        }

    @staticmethod
    def busiest_sm(
        name: str, shares: Sequence[float], work: Work, tiling: Tiling, info: DeviceInfo
    ) -> dict[str, Number]:
        """Its work over a fair share, if the groups have these shares of the expected rows.

        Trees cannot multiply, and such ratios mean the same for every shape.
        """
        rows = np.ceil(work.rows * np.array(shares))[:, None]
        row_tiles = np.ceil(rows / tiling.rows).sum(axis=0) / len(shares)
        width = np.ceil(rows / tiling.row_step).sum(axis=0) * tiling.row_step / (row_tiles * len(shares))
        cluster, slices = tiling.blocks_along_k * tiling.multicast, tiling.slices_in_block
        blocks = work.groups * row_tiles * np.ceil(work.n / (tiling.columns * tiling.multicast)) * cluster
        load = blocks / usable_sms(cluster, info)
        depth = np.ceil(work.k / (tiling.depth * tiling.blocks_along_k * slices)) * (tiling.depth * slices)
        passes = np.ceil(load) * (info.sm_count / (work.groups * work.n * work.k))
        weights = passes * depth * tiling.columns
        found = {
            "row_tiles": row_tiles,
            "blocks_on_sm": load,
            "sm_fill": load / np.ceil(load),
            "weight_share": weights,
            "product_share": weights * width / work.rows,
            # Decoding a weight, and starting a tile, cost as much as so many more rows, and so much more depth.
            "step_share": weights * (width + _DECODE_ROWS) / (work.rows + _DECODE_ROWS),
            "tile_share": weights
            * (1 + _START_DEPTH / depth)
            * np.maximum(width, _BALANCED_ROWS)
            / ((1 + _START_DEPTH / work.k) * max(work.rows, _BALANCED_ROWS)),
            "load_share": weights
            * (1 + tiling.rows * work.a_row_bytes / (tiling.columns * work.w_row_bytes))
            / (1 + work.rows * work.a_row_bytes / (work.n * work.w_row_bytes)),
        }
        return {f"{name}_{key}": value for key, value in found.items()}


class VectorWidthEngine(DenseEngine):
    """For kernels whose threads load and store for themselves, as widely as their shares allow."""

    name = "vector_width"
    version = 2

    def numbers(self, work: Work, tiling: Tiling, info: DeviceInfo) -> dict[str, Number]:
        def width(tile_bytes: Number, alignment: int = _WIDEST_ACCESS) -> Number:
            share = np.maximum(1, tile_bytes // (tiling.warps * info.wave_size))
            return np.minimum(2 ** np.floor(np.log2(share)), math.gcd(alignment, _WIDEST_ACCESS))

        item = work.out_item_bytes
        return super().numbers(work, tiling, info) | {
            "a_vector_bytes": width(tiling.rows * tiling.depth * work.a_row_bytes // work.k),
            "w_vector_bytes": width(tiling.columns * tiling.depth * work.w_row_bytes // work.k),
            "out_vector_bytes": width(tiling.rows * tiling.columns * item, work.n * item),
        }


class GroupedEngine(DenseEngine):
    name = "grouped"
    version = 3
    vocabularies = (*DenseEngine.vocabularies, GROUPING)

    def numbers(self, work: Work, tiling: Tiling, info: DeviceInfo) -> dict[str, Number]:
        return super().numbers(work, tiling, info) | {
            "groups": work.groups,
            "buffer_fill": work.groups * work.rows / work.capacity,
            # Uneven routing spills into another tile when this is small.
            "spare_rows_share": -work.rows % tiling.rows / work.rows,
            **self.busiest_sm("uneven", _UNEVEN_SHARES, work, tiling, info),
        }


class AttentionEngine(Engine):
    name = "mla"
    version = 2
    vocabularies = MLA_VOCABULARIES
    inputs = AttentionWork, AttentionTiling

    def numbers(self, work: AttentionWork, tiling: AttentionTiling, info: DeviceInfo) -> dict[str, Number]:
        rows, parts = work.heads * work.queries, tiling.parts
        row_tiles = np.ceil(rows / tiling.rows)
        all_steps = work.batch * np.ceil(work.context / tiling.tokens)
        steps = np.ceil(all_steps / parts)
        # Among requests of one length, these cuts fall between two and so add no piece.
        free_cuts = np.gcd(work.batch, np.int64(parts))
        pieces = work.batch + parts - free_cuts
        return {
            "batch": work.batch,
            "heads": work.heads,
            "queries": work.queries,
            "rows": rows,
            "context": work.context,
            "keys": work.batch * work.context,
            "page_size": work.page_size,
            "flops": work.flops,
            "moved_bytes": work.moved_bytes,
            "flops_per_byte": work.flops / work.moved_bytes,
            "tile_rows": tiling.rows,
            "tile_tokens": tiling.tokens,
            "tile_fill": rows / (row_tiles * tiling.rows),
            "row_tiles": row_tiles,
            "warps": tiling.warps,
            "stages": tiling.stages,
            "multicast": tiling.multicast,
            "parts": parts,
            "steps": steps,
            "step_fill": all_steps / (steps * parts),
            "steps_over_least": steps * info.sm_count / all_steps,
            "pieces_per_request": pieces / work.batch,
            "pieces_per_part": pieces / parts,
            "merged_rows_per_key": (parts - free_cuts) * rows / (work.batch * work.context),
            **self.wave_fill(row_tiles * parts, tiling, info),
            **self.hardware(tiling, info),
        }


DENSE, VECTOR_WIDTH, GROUPED = DenseEngine(), VectorWidthEngine(), GroupedEngine()
