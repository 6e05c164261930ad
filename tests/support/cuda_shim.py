"""Plans as for an H100, and runs the C++ kernels between a layer's products on the CPU.

The GEMM, attention and `quantize` need Hopper itself, so their torch backends stand in for their kernels.
"""

import contextlib
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from shims import cached_library, cpu_as_h100, launch_of

from moeyard.attention.cache import api as cache_api
from moeyard.attention.decode import api as decode_api
from moeyard.attention.decode import reference as decode_reference
from moeyard.formats.encode import encode_into, find_global_scale
from moeyard.matmul import reference as gemm_reference
from moeyard.matmul import weight
from moeyard.matmul.native import gemm
from moeyard.moe.reference import swiglu
from moeyard.quant.native import blocks, streaming
from moeyard.runtime.device import H100

COMPILER = "g++"
_SHIM = Path(__file__).with_suffix(".h")
_REPLACED = ("hopper.cuh", "copies.cuh", "mma.cuh")
_OPTIONS = ("-std=c++20", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-w")
_CHECKS = ("-fsanitize=alignment,bounds,shift-exponent", "-fsanitize-undefined-trap-on-error")


@contextlib.contextmanager
def h100_on_cpu():
    changes = (
        (weight, "device_info", lambda _: H100),
        (gemm, "launch", lambda plan, problem, operands, _: plan.compute(_product, problem, operands)),
        (decode_api, "_launch", lambda plan, call, *_: plan.compute(decode_reference.mla_decode, call)),
        (cache_api, "_launch_native", lambda plan, *call: plan.compute(cache_api._reference, *call)),
        (streaming, "launch", lambda plan, x, _, out, rule: plan.compute(encode_into, out, x, rule)),
        (blocks, "launch", lambda plan, x, _, __, out: plan.compute(encode_into, out, x, "floor")),
        (blocks, "raise_global_scale", lambda plan, x, _, out: plan.compute(find_global_scale, out, x)),
    )
    with cpu_as_h100(Kernel), contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield


def _product(problem, operands):
    if problem.gathered:
        sources = operands.sources[: operands.row_index[-1]].long()
        scales = None if operands.a_scales is None else operands.a_scales[:, sources]
        operands = operands._replace(a=operands.a[:, sources], a_scales=scales)
    if problem.output != "gated":
        return gemm_reference.run(problem, operands)
    h = operands.out.new_zeros(*operands.out.shape[:2], problem.n)
    gemm_reference.run(problem, operands._replace(out=h))
    swiglu(h, None, operands.gate, operands.out)


class Kernel:
    def __init__(self, source):
        self._launch = _loaded(source)

    def launcher(self, geometry, packed):
        def launch():
            finished = self._launch(packed, *(*geometry.grid, 1)[:2], geometry.threads)
            assert finished, "only some of the threads reached a barrier or a step of their warp"

        return launch


@functools.cache
def _loaded(source):
    return launch_of(cached_library(source, _compile, _OPTIONS, _CHECKS, _SHIM.read_text()))


def _compile(source):
    main = f"""
        #include "{_SHIM.name}"
        #include "{source.path.name}"
        extern "C" int launch(void* p, int x, int y, int threads) {{
          return shim::launch({source.entry}, p, x, y, threads);
        }}
    """
    files = source.files | dict.fromkeys(_REPLACED, "") | {_SHIM.name: _SHIM.read_text(), "main.cpp": main}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        command = [COMPILER, *_OPTIONS, *_CHECKS, "-shared", "-fPIC", *source.defines, "main.cpp"]
        done = subprocess.run(command, cwd=folder, text=True, capture_output=True, check=False)
        assert not done.returncode, f"{source.path.name} did not compile for the CPU:\n{done.stderr}"
        return Path(folder, "a.out").read_bytes()
