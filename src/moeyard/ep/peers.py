"""Maps every rank's arena into every process of a group: CUDA or HIP IPC on GPUs, a shared file on CPUs."""

import contextlib
import socket
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

from moeyard.runtime import hip

_SHARED_MEMORY = Path("/dev/shm")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_DEVICE_ARGUMENT = 6  # of the function that rebuilds a shared CUDA tensor


class NoPeerMemory(RuntimeError):
    """Raised on every rank of the group, if on any."""


def from_every_rank(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def machine_name() -> str:
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()


def map_arenas(size: int, group: dist.ProcessGroup, device: torch.device) -> list[torch.Tensor]:
    """Allocates this rank's arena and returns all the ranks'. CUDA's lives until its last user lets go."""
    rank, world = group.rank(), group.size()
    with contextlib.ExitStack() as cleanup:
        tickets: list[Any] = []
        own, fault = None, None
        try:
            own, tickets = _allocate(size, device, rank, world, cleanup)
        except (OSError, RuntimeError) as error:
            fault = f"rank {rank} could not share an arena of {size} bytes ({error})"
        _agree(fault, group)
        arenas = []
        offers = from_every_rank(tickets, group)
        try:
            arenas = [
                own if peer == rank else _open(offers[peer][rank], size, device) for peer in range(world)
            ]
        except (OSError, RuntimeError) as error:
            fault = f"rank {rank} could not map its peers' memory ({error})"
        _agree(fault, group)
    return [arena for arena in arenas if arena is not None]


def _agree(fault: str | None, group: dist.ProcessGroup) -> None:
    if faults := [each for each in from_every_rank(fault, group) if each]:
        raise NoPeerMemory(faults[0].splitlines()[0])


def _allocate(
    size: int, device: torch.device, rank: int, world: int, cleanup: contextlib.ExitStack
) -> tuple[torch.Tensor, list[Any]]:
    """An arena, and for each rank a ticket that opens it."""
    if device.type == "cuda" and torch.version.hip:
        arena, handle = hip.allocate_shared(size, device)
        return arena, [handle] * world
    if device.type == "cuda":
        arena = torch.empty(size, dtype=torch.uint8, device=device)
        return arena, [None if peer == rank else reduce_tensor(arena) for peer in range(world)]
    folder = _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else None
    file = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="moeyard-", dir=folder))  # noqa: SIM115
    return _open(file.name, size, device), [file.name] * world


def _open(ticket: Any, size: int, device: torch.device) -> torch.Tensor:
    if device.type != "cuda":
        Path(ticket).stat()  # from_file would make a new one
        return torch.from_file(ticket, shared=True, size=size, dtype=torch.uint8)
    if torch.version.hip:
        return hip.open_shared(ticket, size, device)
    rebuild, arguments = ticket
    # Opened on this rank's own device, the mapping turns on peer access and needs no second context.
    return rebuild(*arguments[:_DEVICE_ARGUMENT], device.index, *arguments[_DEVICE_ARGUMENT + 1 :])
