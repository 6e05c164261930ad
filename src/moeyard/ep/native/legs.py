"""The C++ kernels as legs."""

import functools
from pathlib import Path

import torch

from moeyard.ep.legs import Constants, Geometry, Launcher, Leg
from moeyard.runtime.loading import load_on
from moeyard.runtime.source import KernelSource

# BULK picks the copy engine where the GPU has one. UNROLL counts the vectors that a thread sums at a time.
TUNING = {"BULK": 1, "PIECE_BYTES": 2048, "UNROLL": 2}


def kernel_source(entry: str, constants: Constants, threads: int) -> KernelSource:
    path = Path(__file__).with_name(f"{entry}.cuh")
    return KernelSource.of(path, entry, **constants, **TUNING, THREADS=threads)


def _load(entry: str, constants: Constants, threads: int, device: torch.device) -> Launcher:
    kernel = load_on(kernel_source(entry, constants, threads), device)
    return lambda arguments: kernel.bind(arguments, grid=(arguments["blocks"],), threads=threads)


DISPATCH = Leg(
    "native dispatch",
    functools.partial(_load, "dispatch"),
    {1: Geometry(1, 512), 4: Geometry(4, 512), 32: Geometry(16, 512), 128: Geometry(128, 512)},
    resets_counters=True,
)
EXPAND = Leg(
    "native expand",
    functools.partial(_load, "expand"),
    {8: Geometry(4, 512), 64: Geometry(32, 512), 256: Geometry(128, 512)},
    resets_counters=True,
)
COMBINE = Leg(
    "native combine",
    functools.partial(_load, "combine"),
    {1: Geometry(1, 512), 8: Geometry(8, 512), 32: Geometry(32, 512), 128: Geometry(128, 512)},
    resets_counters=True,
    stages=True,
)
