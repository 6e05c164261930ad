"""What kernels and their configurations need to know about a device."""

import contextlib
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

    @property
    def is_target(self) -> bool:
        return self.arch in TARGETS


# Lets plans and kernels for Hopper be built and inspected on a machine without one.
H100 = DeviceInfo("sm_90", "NVIDIA H100", sm_count=132, shared_memory=227 * 1024, wave_size=32)

# One GPU of each architecture that `moeyard compile` builds for.
TARGETS = {
    each.arch: each
    for each in (
        DeviceInfo("sm_80", "NVIDIA A100", 108, 163 * 1024, 32),
        H100,
        DeviceInfo("sm_100", "NVIDIA B200", 148, 227 * 1024, 32),
        DeviceInfo("sm_120", "NVIDIA RTX 5090", 170, 99 * 1024, 32),
        DeviceInfo("gfx942", "AMD MI300X", 304, 64 * 1024, 64),
        DeviceInfo("gfx950", "AMD MI355X", 256, 160 * 1024, 64),
        DeviceInfo("gfx1250", "AMD gfx1250", 256, 320 * 1024, 32),
    )
}
_LEAST_AMD_SHARED_MEMORY = 64 * 1024


def sm_number(arch: str) -> int:
    """90 for sm_90, and 0 for what is no NVIDIA GPU."""
    return int(arch.removeprefix("sm_")) if arch.startswith("sm_") else 0


def why_before_hopper(info: DeviceInfo) -> str | None:
    """The objection of a C++ kernel that overlaps its launch, which older GPUs cannot."""
    return None if sm_number(info.arch) >= 90 else f"it needs sm_90 or later, and this GPU is {info.arch}"


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever holds the tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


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
    if torch.version.hip:
        # The name comes with features, as in "gfx942:sramecc+:xnack-". torch lacks NVIDIA's memory limits.
        arch = facts.gcnArchName.split(":")[0]
        shared_memory = TARGETS[arch].shared_memory if arch in TARGETS else _LEAST_AMD_SHARED_MEMORY
    else:
        arch = f"sm_{facts.major}{facts.minor}"
        shared_memory = getattr(facts, "shared_memory_per_block_optin", facts.shared_memory_per_block)
    return DeviceInfo(arch, facts.name, facts.multi_processor_count, shared_memory, facts.warp_size)
