"""What kernels and their configurations need to know about a device."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DeviceInfo:
    arch: str  # "cpu", "sm_90", "gfx950", ...
    name: str
    sm_count: int
    shared_memory: int  # the most bytes that one block may ask for
    wave_size: int

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_gpu(self) -> bool:
        return self.is_nvidia or self.is_amd


# Lets plans and kernels for Hopper be built and inspected on a machine without one.
H100 = DeviceInfo("sm_90", "NVIDIA H100", sm_count=132, shared_memory=227 * 1024, wave_size=32)


def resolve_device(device: torch.device | str | None) -> torch.device:
    """`device` with its index filled in. None means the current GPU, or the CPU without one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device is {device!r}; expected a name such as cpu, cuda or cuda:1") from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@functools.cache
def device_info(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":
        # Several "SMs", so that interpreted kernels split their work as they do on a GPU.
        return DeviceInfo(device.type, device.type.upper(), sm_count=4, shared_memory=1 << 20, wave_size=32)
    facts = torch.cuda.get_device_properties(device)
    arch = facts.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{facts.major}{facts.minor}"
    # Only NVIDIA has a second, higher limit.
    shared_memory = getattr(facts, "shared_memory_per_block_optin", facts.shared_memory_per_block)
    return DeviceInfo(arch, facts.name, facts.multi_processor_count, shared_memory, facts.warp_size)
