"""What the launcher hands to the kernels."""

from typing import Any, NamedTuple


class Tiling(NamedTuple):
    """All that is fixed when a kernel is compiled."""

    block_m: int
    block_n: int
    block_k: int
    grouping: str
    expert_slots: int  # the number of experts, rounded up to a power of two
    overlap: bool  # programmatic dependent launch
    threads: int = 0
    ptx: bool = False  # may use PTX for what Triton would spend several instructions on
    waits_each_step: bool = False  # for Hopper's asynchronous products
    a_format: str = ""
    w_format: str = ""
    layout: str = ""
    panel_bytes: int = 0  # this and the next are facts of the Hopper layout
    scales_beside_panel: int = 0
    method: str = ""
    whole_steps: bool = False  # block_k divides K
    k_factor: int = 32  # divides K, so that Triton knows how rows are aligned
    factor_stages: int | None = None  # only a loop that names its depth prefetches fp32 block scales
    small_scales: bool = False  # one bf16 factor can hold a weight's scale and its change of exponent bias


class Activations(NamedTuple):
    data: Any  # 16-bit values, bytes, or fp8 that tensor cores take as it is
    group_stride: Any
    row_stride: Any
    scales: Any
    scale_group_stride: Any
    scale_row_stride: Any
    scale_stride: Any


class Weights(NamedTuple):
    data: Any  # bytes or 16-bit values; in the Hopper layout, units of `panels.unit_bytes`
    scales: Any
    row_tops: Any
    global_scales: Any


class Output(NamedTuple):
    data: Any
    split_stride: Any
    group_stride: Any
    row_stride: Any


class Tile(NamedTuple):
    """One program's share of the output."""

    expert: Any
    group: Any  # the index on the leading axis of the activations and the output
    first_row: Any
    end_row: Any  # of the expert, not the tile
    first_column: Any
