"""Times `quantize` beside a plain copy that moves as many bytes."""

from collections.abc import Iterator
from functools import partial

import torch

from moeyard.bench.results import Measurement
from moeyard.bench.timing import cold_copies, floor_us, time_us
from moeyard.formats.encode import encode
from moeyard.formats.numbers import FORMATS
from moeyard.quant.api import quantize
from moeyard.runtime.backends import choose_backend
from moeyard.testing.quantize import differing_share

GPU_SHAPES = ((16384, 7168), (16384, 2048), (128, 7168))
CPU_SHAPES = ((16, 1024),)


def measure(device: torch.device, backend: str | None, quick: bool) -> Iterator[Measurement]:
    backend = choose_backend("quantize", backend, device, lambda _: None)
    on_gpu = device.type == "cuda"
    shapes = GPU_SHAPES if on_gpu else CPU_SHAPES
    for rows, columns in shapes[:1] if quick else shapes:
        copies = cold_copies(2 * rows * columns) if on_gpu else 1
        inputs = torch.randn(copies, rows, columns, dtype=torch.bfloat16, device=device)
        for format in FORMATS:
            result = quantize(inputs[0], format, backend=backend)
            moved = inputs[0].nbytes + result.data.nbytes + result.scales.nbytes
            calls = [partial(quantize, x, format, backend=backend) for x in inputs]
            yield Measurement(
                group=f"bf16 to {format}",
                shape=f"{rows} x {columns}",
                backend=backend,
                time_us=time_us(calls, device),
                floor_us=floor_us(moved, 0),
                error=differing_share(result, encode(inputs[0], format)),
                limit=0,
                peers_us={"copy": _copy_us(moved, copies, device)},
            )


def _copy_us(moved_bytes: int, copies: int, device: torch.device) -> float:
    """A copy that reads half of `moved_bytes` and writes the other half."""
    sources = torch.randint(256, (copies, moved_bytes // 512, 256), dtype=torch.uint8, device=device)
    targets = torch.empty_like(sources)
    pairs = zip(targets, sources, strict=True)
    return time_us([partial(target.copy_, source) for target, source in pairs], device)
