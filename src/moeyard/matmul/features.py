"""The numbers and categories from which a selector model predicts a GEMM configuration's time."""

import math
from typing import ClassVar, NamedTuple

import numpy as np

from moeyard.formats.numbers import FORMATS
from moeyard.runtime.device import DeviceInfo
from moeyard.select.encodings import Vocabulary, anywhere, on_hopper, with_tdm, with_tma
from moeyard.select.features import Engine, Number, over_least

_WIDEST_ACCESS = 16  # bytes, for one thread
_DECODE_ROWS = 64  # decoding a weight costs as much as this many more rows
_START_DEPTH = 512  # starting and ending a tile costs as much as this much more of K
_BALANCED_ROWS = 96  # memory bounds a tile with fewer

# Stored models know the first six by these places. Any other format follows them.
_FORMATS = dict.fromkeys(("bf16", "fp16", "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_row", *FORMATS), anywhere)

_VOCABULARIES = (
    Vocabulary(
        "pipeline",
        {
            "pointers": anywhere,
            "async": anywhere,
            "tma": with_tma,
            "warp_specialized": on_hopper,
            "tdm": with_tdm,
            "tdm_deep": with_tdm,
        },
    ),
    Vocabulary(
        "epilogue",
        {
            "direct": anywhere,
            "tma": with_tma,
            "workspace_sum": anywhere,
            "shared_sum": on_hopper,
            "tdm": with_tdm,
        },
    ),
    Vocabulary("scheduler", {"tiles": anywhere, "split_k": anywhere, "persistent": on_hopper}),
    Vocabulary("output", {"plain": anywhere, "gated": on_hopper, "scattered": on_hopper}, follows_kind=True),
    Vocabulary(
        "operand",
        dict.fromkeys(("bf16", "fp16", "fp8", "scaled", "fp8_token_major"), anywhere),
        follows_kind=True,
    ),
    Vocabulary("a_format", _FORMATS, follows_kind=True),
    Vocabulary("w_format", _FORMATS, follows_kind=True),
)
_GROUPING = Vocabulary(
    "grouping", {"offsets": anywhere, "counts": anywhere, "gathered": on_hopper}, follows_kind=True
)


class Work(NamedTuple):
    """A product, in values that the host has."""

    rows: int  # expected, for each group
    n: int
    k: int
    groups: int
    capacity: int  # rows that the buffers hold, over all groups
    typical_rows: Number  # [scenario, group], of a few groups that stand for all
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


def usable_sms(cluster: Number, info: DeviceInfo) -> Number:
    """Clusters cannot span the GPU's groups of SMs, so large ones leave some unused."""
    return np.where(cluster <= 2, info.sm_count, max(info.sm_count * 10 // 11, 1))


class DenseEngine(Engine):
    name = "dense"
    version = 2
    vocabularies: ClassVar[tuple[Vocabulary, ...]] = _VOCABULARIES
    inputs = Work, Tiling
    reads_estimate = True

    def count_scenarios(self, work: Work) -> int:
        return len(work.typical_rows)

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
            **self.busiest_sm(work, tiling, info),
        }

    @staticmethod
    def busiest_sm(work: Work, tiling: Tiling, info: DeviceInfo) -> dict[str, Number]:
        """Its work over an even share. Trees cannot multiply, and such ratios suit every shape."""
        rows = np.atleast_3d(work.typical_rows)
        all_tiles = np.ceil(rows / tiling.rows).sum(axis=1)
        row_tiles = all_tiles / rows.shape[1]
        width = np.ceil(rows / tiling.row_step).sum(axis=1) * tiling.row_step / all_tiles
        cluster, slices = tiling.blocks_along_k * tiling.multicast, tiling.slices_in_block
        blocks = work.groups * row_tiles * np.ceil(work.n / (tiling.columns * tiling.multicast)) * cluster
        load = blocks / usable_sms(cluster, info)
        depth = np.ceil(work.k / (tiling.depth * tiling.blocks_along_k * slices)) * (tiling.depth * slices)
        passes = np.ceil(load) * (info.sm_count / (work.groups * work.n * work.k))
        weights = passes * depth * tiling.columns
        step = weights * (width + _DECODE_ROWS) / (work.rows + _DECODE_ROWS)
        tile = weights * (1 + _START_DEPTH / depth) / (1 + _START_DEPTH / work.k)
        tile *= np.maximum(width, _BALANCED_ROWS) / max(work.rows, _BALANCED_ROWS)
        a_over_w = work.a_row_bytes / work.w_row_bytes
        loads = weights * (1 + a_over_w * width / tiling.columns) / (1 + a_over_w * work.rows / work.n)
        return {
            "row_tiles": row_tiles,
            "blocks_on_sm": load,
            "sm_fill": load / np.ceil(load),
            "slot_fill": load / (np.ceil(load / tiling.blocks_per_sm) * tiling.blocks_per_sm),
            "weight_share": weights,
            "product_share": weights * width / work.rows,
            "step_share": step,
            "tile_share": tile,
            "load_share": loads,
            "weights_over_least": over_least(weights),
            "step_over_least": over_least(step),
            "tile_over_least": over_least(tile),
        }


class VectorWidthEngine(DenseEngine):
    """For kernels whose threads load and store for themselves, as widely as their shares allow."""

    name = "vector_width"
    version = 2
    reads_estimate = False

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
    version = 4
    reads_estimate = False  # the estimate assumes one routing, whatever the scenario
    vocabularies = (*DenseEngine.vocabularies, _GROUPING)

    def numbers(self, work: Work, tiling: Tiling, info: DeviceInfo) -> dict[str, Number]:
        rows = np.atleast_3d(work.typical_rows)
        return super().numbers(work, tiling, info) | {
            "groups": work.groups,
            "buffer_fill": work.groups * work.rows / work.capacity,
            # Uneven routing spills into another tile when this is small.
            "spare_rows_share": -work.rows % tiling.rows / work.rows,
            "rows_deviation": np.sqrt(((rows - work.rows) ** 2).sum(axis=1) / rows.shape[1]) / work.rows,
        }


DENSE, VECTOR_WIDTH, GROUPED = DenseEngine(), VectorWidthEngine(), GroupedEngine()
