"""`warmup`: describe the workload, build its kernels, and load them."""

import dataclasses
import time
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from moeyard.runtime.checks import check_choice, check_int
from moeyard.runtime.cpp import cache
from moeyard.runtime.cpp.compiler import cache_key
from moeyard.runtime.cpp.loading import load_on
from moeyard.runtime.device import TARGETS, DeviceInfo, device_info, resolve_device
from moeyard.warmup.builder import Progress, build_all
from moeyard.warmup.kernels import Calls
from moeyard.warmup.model import BUILT_IN, ModelName, model_named
from moeyard.warmup.patched import PatchedModel
from moeyard.warmup.workload import MOST_TOKENS, Workload


@dataclasses.dataclass(frozen=True)
class Report:
    arch: str
    kernels: dict[str, int]  # how many variants of each, as in {"native gemm": 40}
    seconds: float


def warmup(
    model: ModelName,
    *,
    tokens: int | Iterable[int] = 256,
    device: torch.device | str | None = None,
    arch: str | None = None,
    sm_count: int | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
    transformers: bool | None = None,
    **serving: Any,
) -> Report:
    """Compiles each kernel that routing, the MoE layer, MLA and packed linear layers launch. None is run.

    `model` is a folder, a config.json, a Hugging Face id, a config as a dict, or "deepseek-v3". `tokens`
    lists the token counts of a step, and one number stands for all up to it. With `arch` and `sm_count`
    the disk cache is filled for a GPU that need not be here. `transformers` adds the calls of a
    model that `patch` or `load` gave, and is on for all but "deepseek-v3". docs/warmup.md lists the
    `serving` options.
    """
    start = time.perf_counter()
    options = [field.name for field in dataclasses.fields(Workload)][2:]
    for name in serving:
        check_choice("an option", name, options)
    if not isinstance(tokens, Iterable):
        check_int("tokens", tokens, least=1, most=MOST_TOKENS)
        tokens = range(1, tokens + 1)
    workload = Workload(model_named(model), tuple(dict.fromkeys(tokens)), **serving)
    if arch is not None and device is not None:
        raise ValueError("arch and device are both given; expected one of them")
    here = resolve_device(device) if arch is None else None
    target = target_named(arch, sm_count) if here is None else device_info(here)
    if here is not None and sm_count is not None:
        raise ValueError("sm_count describes the GPU that arch names, and no arch is given")
    if not target.is_gpu:
        return Report(target.arch, {}, time.perf_counter() - start)

    workloads: list[Calls] = [workload]
    if transformers or (transformers is None and model != BUILT_IN):
        workloads.append(PatchedModel.of(model, workload))
    result = build_all(workloads, target, jobs, progress)
    if result.on_torch:
        warnings.warn(
            f"on {target.arch} the torch backend runs {', '.join(result.on_torch)}, with no kernels",
            RuntimeWarning,
            stacklevel=2,
        )
    for kernel in result.kernels:
        if kernel.source is not None:
            if cache.load(key := cache_key(kernel.source, target.arch)) is None:  # it cannot be written
                cache.store(key, kernel.code)
            if here is not None:
                load_on(kernel.source, here)
    counts = Counter(f"{kernel.backend} {kernel.name}" for kernel in result.kernels)
    return Report(target.arch, dict(sorted(counts.items())), time.perf_counter() - start)


def target_named(arch: str | None, sm_count: int | None = None) -> DeviceInfo:
    check_choice("arch", arch, TARGETS)
    if sm_count is None:
        return TARGETS[str(arch)]
    check_int("sm_count", sm_count, least=1, most=4096)
    return dataclasses.replace(TARGETS[str(arch)], sm_count=sm_count)
