"""C++ to NVIDIA machine code, through NVRTC. It needs no GPU and no toolkit."""

import functools
from typing import Any

from moeyard.runtime.source import CompileError, KernelSource

_FIRST_WITH_OWN_CACHE = (12, 9)


@functools.cache
def version() -> str:
    try:
        major, minor = _checked(_nvrtc().nvrtcVersion())
    except Exception as error:  # cuda-bindings raises several unrelated types for a missing library
        cause = str(error).splitlines()[0]
        raise CompileError(
            f"NVRTC did not load; install cuda-bindings and nvidia-cuda-nvrtc ({cause})"
        ) from error
    return f"NVRTC {major}.{minor}"


def options(source: KernelSource, arch: str) -> list[str]:
    target = "sm_90a" if arch == "sm_90" else arch  # only the "a" target has wgmma
    return [f"--gpu-architecture={target}", "--std=c++20", "--ptxas-options=-v", *source.defines]


def build(source: KernelSource, arch: str) -> tuple[bytes, str]:
    nvrtc = _nvrtc()
    names = [name.encode() for name in source.files]
    texts = [text.encode() for text in source.files.values()]
    flags = [option.encode() for option in options(source, arch)]
    if _checked(nvrtc.nvrtcVersion()) >= _FIRST_WITH_OWN_CACHE:
        flags.append(b"--no-cache")  # a hit in it leaves the log empty, and we have a cache of our own
    (program,) = _checked(nvrtc.nvrtcCreateProgram(texts[0], names[0], len(names) - 1, texts[1:], names[1:]))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError.of(source, log)
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if int(result[0]):
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(program)))
    _checked(get_bytes(program, buffer))
    return bytes(buffer)
