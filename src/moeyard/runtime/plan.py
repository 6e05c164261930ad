"""What a call will allocate and launch.

A planner is a pure function of a call's options, of its tensors' shapes, strides, types and alignments, and
of the device's facts. It sees stand-ins: tensors on torch's meta device, which have no memory. It may take
views of them, and must ask the plan for anything else: new tensors, copies and launches.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from moeyard.runtime import backends
from moeyard.runtime.arithmetic import ceil_div, round_up
from moeyard.runtime.checks import has_aligned_rows, spanned_bytes
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.device import DeviceInfo
from moeyard.runtime.trees import mapped, tensors_in

META = torch.device("meta")
ALIGNMENT = 64  # a stand-in keeps this much of its tensor's address, so no plan can depend on more
ALLOCATION_STEP = 512  # as in torch's allocator

_P = ParamSpec("_P")
_R = TypeVar("_R")
Dims = tuple[int, ...]


class Geometry(NamedTuple):
    grid: Dims
    threads: int
    shared_bytes: int = 0
    cluster: Dims = (1,)
    # Lets the kernel start before the one ahead of it in the stream has ended (programmatic dependent
    # launch). It must then call `wait_for_previous_kernel()` before it touches global memory.
    overlap: bool = False


class NativeLaunch(NamedTuple):
    source: KernelSource
    params: Mapping[str, Any]  # a value for each field of the kernel's struct
    geometry: Geometry


class AddressOf(int):
    """A tensor's address, as a keyword argument of a Triton kernel that takes no tensors. In a plan, 0."""

    tensor: torch.Tensor

    def __new__(cls, tensor: torch.Tensor) -> "AddressOf":
        address = super().__new__(cls)
        address.tensor = tensor
        return address


class TritonLaunch(NamedTuple):
    kernel: Any
    grid: Dims
    args: tuple[Any, ...]
    options: dict[str, Any]


class TorchCall(NamedTuple):
    """A function that gets real tensors for its stand-ins, and writes its results into some of them."""

    function: Callable[..., object]
    args: tuple[Any, ...]


Step = NativeLaunch | TritonLaunch | TorchCall


class Plan:
    """With no `device`, it is for a GPU that need not be here, and can be compiled but not run."""

    def __init__(self, info: DeviceInfo, device: torch.device | None = None) -> None:
        self.info, self.device = info, device
        self.arguments: list[torch.Tensor] = []  # the stand-ins of the call's tensors, in order
        self.out: object = None  # the argument of that name, if the call has one
        self.allocations: list[torch.Tensor] = []
        self.steps: list[Step] = []
        self.on_capture: list[TorchCall] = []  # to run on the host whenever a CUDA graph captures the call
        self.backends: list[tuple[str, str]] = []  # each choice: the family of ops, and its backend
        self.has_final_weights = False  # a block's promise that no launch in flight writes its packed weights
        self.notes: dict[str, object] = {}  # for dumps

    def stand_ins(self, tree: _R) -> _R:
        """Each tensor gets memory of its own, so a plan holds however the real ones overlap."""

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            size = tensor.element_size()
            offset = ceil_div(tensor.data_ptr() % ALIGNMENT, size)
            memory = torch.empty(offset + spanned_bytes(tensor) // size, dtype=tensor.dtype, device=META)
            self.arguments.append(memory.as_strided(tensor.shape, tensor.stride(), offset))
            return self.arguments[-1]

        return mapped(tree, stand_in)

    def add(self, op: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        """Joins the plan of another op's call to this one, and returns that call's results."""
        return op.planner(self, *args, **kwargs)  # type: ignore[attr-defined]

    def choose_backend(
        self, family: str, named: str | None, why_unsupported: Callable[[str], str | None]
    ) -> str:
        backend = backends.choose_backend(family, named, self.info, why_unsupported)
        self.backends.append((family, backend))
        return backend

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A result, if the planner returns it, and otherwise scratch memory."""
        self.allocations.append(torch.empty(shape, dtype=dtype, device=META))
        return self.allocations[-1]

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        self.compute(torch.Tensor.copy_, target, source)
        return target

    def contiguous(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_contiguous() else self.copy(self.empty(tensor.shape, tensor.dtype), tensor)

    def aligned(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """`tensor`, or a dense copy if kernels cannot read its rows in place or it is not of `dtype`."""
        if dtype in (None, tensor.dtype) and has_aligned_rows(tensor):
            return tensor
        return self.copy(self.empty(tensor.shape, dtype or tensor.dtype), tensor)

    def reshaped(self, tensor: torch.Tensor, *shape: int) -> torch.Tensor:
        """A view where the strides allow one, and otherwise a copy."""
        try:
            return tensor.view(shape)
        except RuntimeError:
            return self.contiguous(tensor).view(shape)

    def compute(self, function: Callable[..., object], *args: Any) -> None:
        self.steps.append(TorchCall(function, args))

    def launch(self, source: KernelSource, params: Mapping[str, Any], geometry: Geometry) -> None:
        self.steps.append(NativeLaunch(source, params, geometry))

    def launch_triton(self, kernel: Any, grid: Dims, /, *args: Any, **options: Any) -> None:
        self.steps.append(TritonLaunch(kernel, grid, args, options))

    def resident_clusters(self, source: KernelSource, geometry: Geometry) -> int:
        """How many clusters of a kernel fit at once. It sizes a grid, and never changes what is compiled."""
        if self.device is None:
            return self.info.sm_count // math.prod(geometry.cluster)
        from moeyard.runtime.cpp.loading import load_on

        return load_on(source, self.device).resident_clusters(geometry)

    def scratch(self, result: object) -> list[torch.Tensor]:
        """The allocations that are no part of `result`."""
        returned = {memory_of(tensor) for tensor in tensors_in(result)}
        return [tensor for tensor in self.allocations if memory_of(tensor) not in returned]

    def scratch_bytes(self, result: object) -> int:
        return sum(round_up(tensor.nbytes, ALLOCATION_STEP) for tensor in self.scratch(result))


def memory_of(stand_in: torch.Tensor) -> torch.UntypedStorage:
    """The same object for all views of one argument or allocation."""
    return stand_in.untyped_storage()
