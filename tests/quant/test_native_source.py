"""The C++ builds for each NVIDIA family, and its portable half gives the right bits on the CPU."""

import ctypes
import dataclasses
import shutil
import subprocess

import pytest
import torch

from moeyard.formats.encode import SCALE_RULES, empty_quantized, encode, encode_into, scale_offset
from moeyard.formats.numbers import ALL_FORMATS, FORMATS
from moeyard.quant.api import target_of
from moeyard.quant.native import blocks, streaming
from moeyard.quant.samples import awkward_values, differing_share
from moeyard.runtime.checks import FLOAT_DTYPES
from moeyard.runtime.cpp.compiler import compile_with_log
from moeyard.runtime.cpp.source import INCLUDE_DIR

STREAMED = ["mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_row"]
HOST_DRIVER = """
#define __device__
#include "quantize.cuh"
using namespace quant;
extern "C" void run(float (*x)[4][8], void* data, void* scales, int blocks, int format, int offset) {
  for (int block = 0; block < blocks; ++block) {
    u32 largest = 0;
    for (auto& piece : x[block]) largest = larger(largest, largest_magnitude(piece));
    const MxScale mx(largest, offset);
    const RowScale row(largest);
    if (format == 3) ((float*)scales)[block] = row.value; else ((u8*)scales)[block] = mx.byte;
    for (int i = 0; i < 4; ++i) {
      if (format == 0) ((u32*)data)[4 * block + i] = mx.encode<kE2m1>(x[block][i]);
      if (format == 1) ((u64*)data)[4 * block + i] = mx.encode<kE4m3>(x[block][i]);
      if (format == 2) ((u64*)data)[4 * block + i] = mx.encode<kE5m2>(x[block][i]);
      if (format == 3) ((u64*)data)[4 * block + i] = row.encode(x[block][i]);
    }
  }
}
template <class Scale, class... Factor>
void encode_block(float (*pieces)[8], int count, u32* data, decltype(Scale::value)* scale, Factor... factor) {
  u32 largest = 0;
  for (int i = 0; i < count; ++i) largest = larger(largest, largest_magnitude(pieces[i]));
  const Scale found(largest, factor...);
  *scale = found.value;
  for (int i = 0; i < count; ++i) data[i] = found.encode(pieces[i]);
}
extern "C" void run_4_bit(float (*x)[8], u32* data, void* scales, float* factors, int blocks, int scale) {
  for (int b = 0; b < blocks; ++b) {
    if (scale == kE4m3) encode_block<Nvfp4Scale>(x + 2 * b, 2, data + 2 * b, (u8*)scales + b, factors[b]);
    if (scale == kBf16) encode_block<Int4Scale<kBf16>>(x + 4 * b, 4, data + 4 * b, (u16*)scales + b);
    if (scale == kFp16) encode_block<Int4Scale<kFp16>>(x + 4 * b, 4, data + 4 * b, (u16*)scales + b);
  }
}
"""


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [*(("sm_90", each) for each in FLOAT_DTYPES), ("sm_80", torch.bfloat16), ("sm_120", torch.bfloat16)],
)
def test_compiles_cleanly(arch, dtype, format):
    if format in STREAMED:
        source = streaming.kernel_source(dtype, format)
    else:
        source = blocks.kernel_source(dtype, target_of(format, dtype, None))
    _, log = compile_with_log(source, arch)
    assert "warning" not in log
    assert log.count(" 0 bytes stack frame, 0 bytes spill stores") == log.count("bytes stack frame") > 0


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path_factory.mktemp("quantize") / "host.so"
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-I", INCLUDE_DIR, "-xc++", "-", "-o", library]
    subprocess.run(command, input=HOST_DRIVER, text=True, check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize("rule", SCALE_RULES)
@pytest.mark.parametrize("format", STREAMED)
def test_the_shared_header_gives_the_reference_bits(on_host, format, rule):
    x = torch.cat([awkward_values(dtype, columns=2048).float().view(-1, 32) for dtype in FLOAT_DTYPES])
    q = empty_quantized(x.shape, format, x.device)
    pointers = [ctypes.c_void_p(each.data_ptr()) for each in (x, q.data, q.scales)]
    on_host.run(*pointers, len(x), STREAMED.index(format), scale_offset(FORMATS[format], rule))
    assert differing_share(q, encode(x, format, rule)) == 0


@pytest.mark.parametrize("key", ["nvfp4", "int4", "int4_fp16_32"])
def test_the_shared_header_gives_the_reference_bits_of_4_bit_weights(on_host, key):
    format = ALL_FORMATS[key]
    x = torch.cat([awkward_values(dtype, 2048).float().view(-1, format.block) for dtype in FLOAT_DTYPES])
    factors = x.abs().amax(1, keepdim=True) * torch.randint(-14, 14, (len(x), 1)).exp2() / 3
    factors[::7], factors[::11] = 1, -1
    actual, expected = (empty_quantized(x.shape, key, x.device) for _ in range(2))
    if format.has_global_scale:
        actual, expected = (dataclasses.replace(each, global_scale=factors) for each in (actual, expected))
    pointers = [ctypes.c_void_p(each.data_ptr()) for each in (x, actual.data, actual.scales, factors)]
    on_host.run_4_bit(*pointers, len(x), format.scale.code)
    assert differing_share(actual, encode_into(expected, x, "floor")) == 0
