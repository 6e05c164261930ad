"""C++ to machine code, through NVRTC and the disk cache. It needs no GPU and no toolkit."""

import functools
import hashlib
from typing import Any

from moeyard.runtime import cache
from moeyard.runtime.source import KernelSource


class CompileError(RuntimeError):
    """The compiler is missing, or it rejected a kernel."""


@functools.cache
def compiler_version() -> str:
    try:
        major, minor = _checked(_nvrtc().nvrtcVersion())
    except Exception as error:  # cuda-bindings raises several unrelated types for a missing library
        cause = str(error).splitlines()[0]
        raise CompileError(
            f"NVRTC did not load; install cuda-bindings and nvidia-cuda-nvrtc ({cause})"
        ) from error
    return f"NVRTC {major}.{minor}"


def compile_kernel(source: KernelSource, arch: str) -> bytes:
    """The cubin of `source` for an architecture such as "sm_90"."""
    identity = repr((compiler_version(), _options(source, arch), source.files))
    key = f"{source.entry}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    cubin = cache.load(key)
    if cubin is None:
        cubin, _ = compile_with_log(source, arch)
        cache.store(key, cubin)
    return cubin


def compile_with_log(source: KernelSource, arch: str) -> tuple[bytes, str]:
    """Compiles afresh. The log has the warnings and the counts of registers and spills."""
    nvrtc = _nvrtc()
    names = [name.encode() for name in source.files]
    texts = [text.encode() for text in source.files.values()]
    options = [option.encode() for option in _options(source, arch)]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(texts[0], names[0], len(names) - 1, texts[1:], names[1:]))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{source.path.name} did not compile with {' '.join(source.defines)}:\n{log}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _options(source: KernelSource, arch: str) -> list[str]:
    target = "sm_90a" if arch == "sm_90" else arch  # only the "a" target has wgmma
    return [f"--gpu-architecture={target}", "--std=c++20", "--ptxas-options=-v", *source.defines]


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
