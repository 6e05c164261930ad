"""Captures a step of transformers' code as a CUDA graph, or says why it cannot be."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Step = Callable[[], torch.Tensor]


class ScalarsOnDevice(TorchFunctionMode):
    """`torch.tensor(0.0, device=gpu)` copies from the host, which no graph can hold. A fill is the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(args) == 1 and isinstance(args[0], int | float):
            return torch.full((), *args, **kwargs or {})
        return func(*args, **kwargs or {})


def captured(step: Step, device: torch.device) -> Step:
    """Runs `step` once, and returns what replays it. Each replay overwrites the last one's result.

    A step that waits for the GPU raises RuntimeError. Off a GPU there is no graph, and a replay is a call.
    """
    if device.type != "cuda":
        step()
        return step
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream), _without_collection(), ScalarsOnDevice():
            step()  # loads the kernels, and gives cuBLAS its workspace on this stream
            stream.synchronize()
            torch.cuda.empty_cache()  # a capture that runs out of memory cannot do this
            with torch.inference_mode(False):  # it makes tensors that every later capture writes
                graph.capture_begin(capture_error_mode="thread_local")
            try:
                with _refusing_syncs():
                    result = step()
            finally:
                graph.capture_end()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Python's collector might destroy an old graph, which would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _refusing_syncs() -> Iterator[None]:
    """torch then raises before CUDA sees the call, which would spoil the capture and torch's generator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
