"""Launches the native GEMM."""

import math
from pathlib import Path
from typing import Any

import torch

from moeyard.formats.elements import DTYPE_CODES, FP32
from moeyard.matmul.layouts import PANEL_K, STRIP_ROWS, panel_bytes, scale_bytes_in_panel, scales_beside_panel
from moeyard.matmul.native import config as shape
from moeyard.matmul.native.config import NativeConfig
from moeyard.matmul.native.route import folds_scales, route_for
from moeyard.matmul.native.widen import widen
from moeyard.matmul.space import Operands, Problem
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import has_aligned_rows
from moeyard.runtime.cpp.params import EVICT_FIRST, EVICT_NORMAL, TensorMap
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, NativeLaunch, Plan, memory_of
from moeyard.runtime.trees import tensors_in

_SOURCE = Path(__file__).with_name("gemm.cuh")
# Asked of L2 while the previous kernel ends. More than this delays the first panels, which costs most
# for tiles that are not bound by memory.
_SHORT_TILE_PREFETCH_BYTES, _TALL_TILE_PREFETCH_BYTES = 10 << 20, 4 << 20
_GROUPED_PREFETCH_BYTES = 20 << 20  # its blocks start later, since they must first find their tiles
_LEAST_GUESSED_ROWS = 2  # expected of an expert. With fewer, too many have none
_RUN_TOKENS = 64  # of a token-major product


def launch(plan: Plan, problem: Problem, operands: Operands, config: NativeConfig) -> None:
    out, w, bias, row_index = operands.out, operands.w, operands.bias, operands.row_index
    tokens = widen(plan, problem, operands) if route_for(problem).widen else operands.a
    token_scales = operands.a_scales if problem.activations.scale is FP32 else None
    # The copy engine writes whole 16-byte pieces.
    staged = config.epilogue == "tma" and has_aligned_rows(out) and out.shape[-1] % 8 == 0
    if operands.row_addresses is None:
        strides = out.stride()
        alignment = math.gcd(out.shape[-1], *strides[:2], out.data_ptr() // out.element_size())  # in columns
    else:
        strides, alignment = operands.row_addresses.stride(), problem.n
    source = kernel_source(problem, config, staged=staged, paired=alignment % 2 == 0)
    geometry = _geometry(plan, source, problem, config)
    step = shape.width_step(problem, config)
    tokens_in_copy = step if step < config.tokens else config.tokens // config.multicast
    token_box = (1, tokens_in_copy, 128 // tokens.element_size())
    out_box = (
        (1, _RUN_TOKENS, math.gcd(config.columns, STRIP_ROWS)) if config.columns else (1, step, STRIP_ROWS)
    )
    params = {
        "tokens_map": None if problem.gathered else TensorMap(tokens, token_box, swizzle=128),
        "out_map": TensorMap(out, out_box, swizzle=2 * out_box[2]) if staged else None,
        "tokens": tokens,
        "sources": operands.sources,
        "token_bytes": tokens.shape[-1] * tokens.element_size(),
        "token_stride_bytes": tokens.stride(1) * tokens.element_size(),
        "weights": w.storage.data,
        "row_tops": w.row_tops,
        "weight_scales": w.storage.scales if w.global_scales is None else w.global_scales,
        "token_scales": token_scales,
        "bias": bias,
        "row_index": row_index,
        "row_addresses": operands.row_addresses,
        "out": out,
        "out_group_stride": strides[0],
        "out_row_stride": strides[1],
        "gate_alpha": operands.gate.alpha,
        "gate_limit": operands.gate.limit,
        "up_offset": operands.gate.up_offset,
        "token_scale_group_stride": 0 if token_scales is None else token_scales.stride(0),
        "token_scale_row_stride": 0 if token_scales is None else token_scales.stride(1),
        "token_scale_stride": 0 if token_scales is None else token_scales.stride(2),
        "has_aligned_fours": alignment % 4 == 0,
        "bias_type": 0 if bias is None else DTYPE_CODES[bias.dtype],
        "index_is_int64": row_index is not None and row_index.dtype == torch.int64,
    }
    if _loads_early(plan, operands):
        start = {"loads_early": True, "prefetch_panels": 0, "guessed_rows": 0}
    else:
        start = _prefetch(plan, problem, config, row_index, geometry.grid[0] // config.cluster)
    plan.launch(source, params | _sizes(problem, config) | start, geometry)


def kernel_source(
    problem: Problem, config: NativeConfig, *, staged: bool = True, paired: bool = True
) -> KernelSource:
    """`staged` and `paired` say whether the output's alignment allows those kinds of store."""
    route, registers = route_for(problem), shape.registers(problem, config)
    assert registers is not None, "only legal configurations are built"
    return KernelSource.of(
        _SOURCE,
        "gemm",
        **problem.weights.constants("WEIGHT"),
        SCALE_BYTES_IN_PANEL=scale_bytes_in_panel(problem.weights),
        SCALES_BESIDE_PANEL=scales_beside_panel(problem.weights),
        GLOBAL_SCALE=problem.weights.has_global_scale,
        FOLDS_SCALES=folds_scales(problem.weights),
        WEIGHT_TERMS=route.weight_terms,
        TOKEN_GROUP_SCALES=problem.activations.has_fp32_block_scales,
        TOKEN_MAJOR_COLUMNS=config.columns,
        OPERAND_TYPE=route.operand.code,
        OUT_TYPE=DTYPE_CODES[problem.out_dtype],
        TOKEN_SCALES=problem.activations.has_row_scale,
        FOLD=route.fold,
        GATED=problem.output == "gated",
        GATHERED=problem.gathered,
        SCATTERED=problem.output == "scattered",
        MAX_EXPERTS=shape.table_experts(problem),
        TOKENS=config.tokens,
        WIDTH_STEP=shape.width_step(problem, config),
        ROW_GROUPS=config.row_groups,
        STRIPS=config.strips,
        K_GROUPS=config.k_groups,
        SPLIT=config.split,
        MULTICAST=config.multicast,
        STAGES=config.stages,
        BLOCKS_PER_SM=config.blocks,
        STAGING_AREA=config.epilogue == "tma",
        STAGED_STORE=config.epilogue == "tma" and staged,
        PAIRED_STORES=paired and problem.output != "gated",
        SCARCE_REGISTERS=registers.is_scarce,
        MIXES_DECODE=shape.mixes_decode(problem, config),
        MOST_EVEN_WAVES=0 if problem.grouping == "dense" else shape.most_even_waves(problem, config),
        WIDEST_PIECE=shape.WIDEST_PIECE,
        PRODUCER_WARPS=registers.producer_warps,
        CONSUMER_REGISTERS=registers.consumer,
        PRODUCER_REGISTERS=registers.producer,
        POSTS_TILES=shape.posting_bytes(problem, config) > 0,
        SHARED_BYTES=_shared_bytes(problem, config),
    )


def _shared_bytes(problem: Problem, config: NativeConfig) -> int:
    return shape.shared_bytes(problem, config) + shape.posting_bytes(problem, config)


def _geometry(plan: Plan, source: KernelSource, problem: Problem, config: NativeConfig) -> Geometry:
    registers, info = shape.registers(problem, config), plan.info
    assert registers is not None
    threads = 128 * config.consumers + 32 * registers.producer_warps
    # Enough to keep a further block off the SM, which would double its work while another idles.
    shared_bytes = max(_shared_bytes(problem, config), info.shared_memory // (config.blocks + 1) + 1024)
    block = Geometry((), threads, shared_bytes, (config.cluster,), overlap=True)
    clusters = shape.most_token_tiles(problem, config) * shape.row_tiles(problem, config)
    if config.slices == 1:  # persistent
        resident = (
            plan.resident_clusters(source, block) if config.cluster > 1 else info.sm_count * config.blocks
        )
        waves = ceil_div(clusters, resident)
        if problem.grouping == "dense" and waves <= shape.most_even_waves(problem, config):
            resident = ceil_div(clusters, waves)  # a grouped kernel counts its own tiles, in `Walk`
        clusters = min(clusters, resident)
    return block._replace(grid=(clusters * config.cluster,))


def _loads_early(plan: Plan, operands: Operands) -> bool:
    """Whether the ring may start to fill before the launch ahead has ended."""
    if operands.row_index is None and plan.has_final_weights:
        return True
    return are_final(plan, tensors_in((operands.w, operands.row_index, operands.sources)))


def _prefetch(
    plan: Plan, problem: Problem, config: NativeConfig, row_index: torch.Tensor | None, clusters: int
) -> dict[str, int]:
    """How much of its first tile a block asks of L2 instead, and how it guesses which tile that is."""
    all_strips = problem.experts * ceil_div(problem.n, STRIP_ROWS)
    running_strips = min(all_strips, clusters * config.tile_strips * config.multicast)
    room = _SHORT_TILE_PREFETCH_BYTES if config.is_short else _TALL_TILE_PREFETCH_BYTES
    guessed_rows = 0
    if row_index is not None:
        room = _GROUPED_PREFETCH_BYTES if config.is_short else room
        if _comes_from_last_launch(plan, row_index):
            guessed_rows = problem.expected_rows
            if min(guessed_rows, problem.m // problem.experts) < _LEAST_GUESSED_ROWS:
                room = 0
        # Offsets that are not yet written may give every expert all the rows.
        most_tiles = problem.experts * ceil_div(problem.m, config.tokens) * shape.row_tiles(problem, config)
        if most_tiles >= 2**31:
            room = 0
    panels = room // (running_strips * config.slices * panel_bytes(problem.weights))
    return {"prefetch_panels": panels, "guessed_rows": guessed_rows, "loads_early": False}


def are_final(plan: Plan, tensors: list[torch.Tensor]) -> bool:
    """Whether the next launch may read these before the one ahead has ended. No GEMM may write them.

    It may if no step has had them since the last GEMM, which lets nothing start until all before it is done.
    """
    for step in reversed(plan.steps):
        if not isinstance(step, NativeLaunch):
            return False
        if step.source.path == _SOURCE:
            return True
        if any(_takes(step, tensor) for tensor in tensors):
            return False
    return False


def _comes_from_last_launch(plan: Plan, tensor: torch.Tensor) -> bool:
    users = [step for step in plan.steps if isinstance(step, NativeLaunch) and _takes(step, tensor)]
    return len(users) == 1 and users[0] is plan.steps[-1]


def _takes(step: NativeLaunch, tensor: torch.Tensor) -> bool:
    return any(memory_of(each) is memory_of(tensor) for each in tensors_in(dict(step.params)))


def _sizes(problem: Problem, config: NativeConfig) -> dict[str, Any]:
    """The parameters that no tensor bears on."""
    read_once = problem.expected_rows <= config.tokens
    return {
        "weight_policy": EVICT_FIRST if read_once else EVICT_NORMAL,
        "m": problem.m,
        "n": problem.n // 2 if problem.output == "gated" else problem.n,
        "experts": problem.experts,
        "strips": ceil_div(problem.n, STRIP_ROWS),
        "weight_panels": ceil_div(problem.k, PANEL_K),
        "token_panels": shape.token_panels(problem),
        "by_counts": problem.grouping == "counts",
    }
