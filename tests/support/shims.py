"""What the shims that run C++ kernels on a CPU have in common."""

import contextlib
import ctypes
import dataclasses
import hashlib
import tempfile
from unittest import mock

from moeyard.runtime import backends, memo, program
from moeyard.runtime.cpp import cache
from moeyard.runtime.device import H100


def cached_library(source, compile_source, *recipe):
    """`recipe` is all else that the result depends on."""
    identity = repr((recipe, source.defines, source.files))
    key = f"{source.entry}-cpu-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    if (code := cache.load(key)) is None:
        cache.store(key, code := compile_source(source))
    return code


def launch_of(code):
    """From a copy of the library that nothing else has loaded."""
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name).launch


@contextlib.contextmanager
def cpu_as_h100(kernel_of, sms=H100.sm_count):
    """Calls plan as for an H100 with that many SMs, and launch what `kernel_of` makes of each source."""
    with (
        mock.patch.object(memo, "device_info", lambda _: dataclasses.replace(H100, sm_count=sms)),
        mock.patch.object(backends, "_why_no_native", lambda _: None),
        mock.patch.object(program, "load_on", lambda source, _: kernel_of(source)),
    ):
        memo.forget()
        try:
            yield
        finally:
            memo.forget()
