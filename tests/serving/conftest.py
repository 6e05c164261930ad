import ctypes
import sys
from typing import NamedTuple

import pytest
import torch

import moeyard as my
from moeyard.attention.decode.inputs import Inputs, Shape
from moeyard.attention.indexer import inputs as index_inputs
from moeyard.attention.sparse import inputs as sparse_inputs
from moeyard.matmul.samples import in_format, offsets_of
from moeyard.moe.samples import Experts, part_of, random_mxfp4, random_routing
from moeyard.runtime import backends, memo, torch_hooks
from moeyard.runtime import device as devices
from moeyard.runtime.trees import tensors_in

HIDDEN, INNER, EXPERTS, TOKENS = 256, 128, 4, 6


class Call(NamedTuple):
    op: object
    args: tuple
    options: dict

    def __call__(self, **changes):
        return self.op(*self.args, **self.options | changes)

    def results(self, **changes):
        """The bytes of what it returns, or else of the cache that it fills."""
        tensors = list(tensors_in(self(**changes))) or tensors_in(self.args[0])
        return [each.contiguous().view(torch.uint8).clone() for each in tensors]


def rows(device, *shape):
    return torch.randn(*shape, device=device).bfloat16()


def weight(device, *experts):
    """Its scales are fixed, as their range is part of a call's signature."""
    plain = random_mxfp4((*experts, INNER, HIDDEN), device)
    plain.scales.fill_(122)
    return my.pack_weight(plain)


def gemm(device, format="bf16", **options):
    return Call(my.gemm, (in_format(rows(device, TOKENS, HIDDEN), format), weight(device)), options)


def grouped(device, **options):
    a = rows(device, *([EXPERTS] if "counts" in options else []), TOKENS, HIDDEN)
    return Call(my.grouped_gemm, (a, weight(device, EXPERTS)), options)


def decode(device, *shape, extra=None, **traits):
    inputs = Inputs(Shape((70, 130), *shape, **traits), device, seed=int(torch.randint(99, ())))
    options = inputs.options | {"softmax_scale": 0.04} | (extra or {})
    return Call(my.mla_decode, (inputs.q, inputs.kv, inputs.block_table, inputs.seq_lens), options)


def sparse(device, *shape, extra=None, **traits):
    inputs = sparse_inputs.Inputs(
        sparse_inputs.Shape(2, 16, *shape, **traits), device, int(torch.randint(99, ()))
    )
    given = dict(inputs.arguments)
    return Call(my.sparse_mla, (given.pop("q"), given.pop("kv"), given.pop("indices")), given | (extra or {}))


def append(device, split=False):
    cache, new = rows(device, 3, 4, 576), rows(device, TOKENS, 576).split((512, 64), dim=1)
    slots = torch.randperm(12, device=device)[:TOKENS]
    return Call(my.mla_append, (my.unpack_rope_split2(cache) if split else cache, *new, slots), {})


def merge(device, form=torch.as_tensor):
    states = rows(device, 2, TOKENS, 16, 512), rows(device, 2, TOKENS, 16).float()
    return Call(my.merge_states, tuple(map(form, states)), {})


def layer(device, activation="swiglu", shared=False, formats=("mxfp4",), **options):
    experts = Experts.random(EXPERTS, HIDDEN, INNER, device, activation).stored_as(*formats)
    if shared:
        options["shared"] = tuple(my.pack_weight(part_of(w, 0)) for w in (experts.gate_up, experts.down))
    batch = (rows(device, TOKENS, HIDDEN), *random_routing(TOKENS, EXPERTS, 2, device))
    return Call(experts.layer(**options), batch, {})


def indexer(device, op, *k, **options):
    """Every token sees every key, so that no score is left unwritten."""
    shape = index_inputs.Shape((128, 128), 16, 2, spare_columns=0)
    arguments = index_inputs.random_call(shape, device, seed=int(torch.randint(99, ())))
    return Call(op, (*arguments.values(), *k), {"causal": False, **options})


def index_append(device):
    cache = torch.zeros(3, 4, 132, dtype=torch.uint8, device=device)
    return Call(
        my.index_append, (cache, rows(device, TOKENS, 128), torch.randperm(12, device=device)[:TOKENS]), {}
    )


def planned(device):
    return decode(device, extra={"plan": my.MLAPlan(2, device=device)})


# Each builds a call on new values, with the same signature every time.
CALLS = {
    "quantize": lambda d: Call(my.quantize, (rows(d, TOKENS, HIDDEN), "mxfp4"), {}),
    "quantize a view": lambda d: Call(my.quantize, (rows(d, TOKENS, HIDDEN)[::2, 64:], "fp8_row"), {}),
    "quantize in groups": lambda d: Call(my.quantize, (rows(d, TOKENS, HIDDEN), "int4"), {"group_size": 64}),
    "quantize with a global scale": lambda d: Call(my.quantize, (rows(d, 2, TOKENS, HIDDEN), "nvfp4"), {}),
    "quantize under a global scale": lambda d: Call(
        my.quantize, (rows(d, TOKENS, HIDDEN), "nvfp4"), {"global_scale": torch.rand(TOKENS, 1, device=d)}
    ),
    "gemm": gemm,
    "gemm fp8": lambda d: gemm(d, "fp8_row", bias=rows(d, INNER), out_dtype=torch.float32),
    "gemm widened": lambda d: gemm(d, "mxfp8", out=rows(d, TOKENS, 2 * INNER)[:, INNER:]),
    "grouped_gemm": lambda d: grouped(d, offsets=offsets_of([1, 0, 3, 2], d)),
    "grouped_gemm by counts": lambda d: grouped(
        d, counts=torch.tensor([6, 0, 1, 2], device=d), out=rows(d, EXPERTS, TOKENS, INNER), expected_rows=2
    ),
    "mla_decode": decode,
    "mla_decode ragged fp8": lambda d: decode(d, 8, (1, 2), "fp8", "fp8", rope_split2=True),
    "mla_decode 656": lambda d: decode(d, cache="fp8_656", extra={"out": rows(d, 2, 16, 512)}),
    "mla_decode planned": planned,
    "sparse_mla": lambda d: sparse(d, (70,), "fp8_656", tables=True, extra={"return_max_logits": True}),
    "sparse_mla on two caches": lambda d: sparse(d, (9, 70), "fp8_584", lengths=True, sinks=True),
    "mla_append": append,
    "mla_append to a pair": lambda d: append(d, split=True),
    "merge_states": merge,
    "merge_states of lists": lambda d: merge(d, list),
    "index_append": index_append,
    "index_scores": lambda d: indexer(d, my.index_scores),
    "index_top_k": lambda d: indexer(d, my.index_top_k, 9, max_context=100),
    "top_k": lambda d: Call(my.top_k, (rows(d, 2, 99).float(), 9), {"out": rows(d, 2, 9).int()}),
    "route": lambda d: Call(my.route, (rows(d, TOKENS, 16), 3), {"scoring": "sigmoid", "bias": rows(d, 16)}),
    "route given ids": lambda d: Call(
        my.route,
        (rows(d, TOKENS, 16), 3),
        {"scoring": "sqrtsoftplus", "ids": torch.randint(16, (TOKENS, 3), device=d)},
    ),
    "swiglu": lambda d: Call(my.swiglu, (rows(d, TOKENS, HIDDEN),), {}),
    "swiglu quantized": lambda d: Call(my.swiglu, (rows(d, TOKENS, HIDDEN),), {"out_format": "mxfp8"}),
    "moe": layer,
    "moe with everything": lambda d: layer(d, "gpt_oss", shared=True, activation_format="fp8_row"),
    "moe in block fp8": lambda d: layer(d, formats=("fp8_group", "fp8_block"), activation_format="fp8_group"),
    "moe in nvfp4 and bf16": lambda d: layer(d, formats=("nvfp4", "bf16")),
    "moe unfused": lambda d: layer(d, fuse=False),
}


@pytest.fixture
def calls():
    return CALLS


@pytest.fixture(params=CALLS)
def build(request):
    return CALLS[request.param]


@pytest.fixture
def launches(monkeypatch):
    """Makes the CPU an H100 whose driver runs nothing. Lists (stream, geometry, struct) for each launch."""
    from moeyard.runtime.cpp import driver, launch, tensor_map
    from moeyard.runtime.cpp.params import param_layout

    seen, success = [], driver.cu.CUresult.CUDA_SUCCESS

    def load(kernel, source, device):
        kernel.source, kernel._device, kernel.layout = source, device, param_layout(source)
        kernel._function = kernel

    def launch_kernel(config, kernel, arguments, _):
        struct = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, kernel.layout.size)
        geometry = (config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.numAttrs)
        seen.append((int(config.hStream), (kernel.source, geometry, config.sharedMemBytes), struct))
        return (success,)

    def encode_tiled(descriptor, kind, rank, address, *arrays):
        described = bytes(address) + b"".join(map(bytes, arrays[:3]))
        ctypes.memmove(descriptor, described, len(described))
        return 0

    for owner, name, stand_in in (
        (devices, "DeviceInfo", lambda *_, **__: devices.H100),
        (backends, "_why_no_native", lambda _: None),
        (launch.Kernel, "__init__", load),
        (launch.Kernel, "resident_clusters", lambda *_, **__: 16),
        (tensor_map, "_encode_tiled", lambda: encode_tiled),
        (driver, "_primary_context", lambda _: None),
        (driver.cu, "cuCtxPushCurrent", lambda _: (success,)),
        (driver.cu, "cuCtxPopCurrent", lambda: None),
        (driver.cu, "cuLaunchKernelEx", launch_kernel),
        (torch_hooks, "current_stream", lambda _: 0),
        (torch_hooks, "current_device", lambda: None),
    ):
        monkeypatch.setattr(owner, name, stand_in)
    monkeypatch.setenv("MOEYARD_BACKEND", "native")
    forget_the_device()
    yield seen
    forget_the_device()


def forget_the_device():
    memo.forget()
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("moeyard.runtime.") else ():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
