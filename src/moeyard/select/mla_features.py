"""The feature engine of MLA decode."""

from typing import Any, NamedTuple

import numpy as np

from moeyard.runtime.device import DeviceInfo
from moeyard.select.encodings import MLA_VOCABULARIES
from moeyard.select.features import Engine, Number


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
