// Rewrites activations as bf16, for the format pairs that Hopper's tensor cores cannot take as they are.
//
// Quantized elements have at most four significant bits, so one bf16 holds each exactly. An fp16 has
// eleven, and becomes the sum of two bf16 in two planes along K, the small one first.
#include "elements.cuh"
#include "hopper.cuh"

using namespace elements;

using Input = Format<INPUT_ELEMENT, INPUT_SCALE, INPUT_BLOCK>;
constexpr bool kAppliesScales = Input::kScale == kE8m0;  // fp32 ones are left to the GEMM
static_assert(!kAppliesScales || Input::kBlock == 32, "no decode for these scales");
constexpr Element kInput = Input::kElement;
constexpr int kInputBytes = kBitsOf<kInput>;  // of a thread's 8 elements
constexpr int kRowsInFlight = 4;

struct Params {
  const u8* data;
  const u8* scales;
  const void* used_rows;  // for each group, or null for all
  uint4* out;
  i64 data_group_stride;  // strides count bytes
  i64 data_row_stride;
  i64 scale_group_stride;
  i64 scale_row_stride;
  i64 scale_stride;
  int m;
  int chunks;        // of 8 elements, in a row of the input
  int plane_chunks;  // in one plane of a row of the output; the excess is zeroed
  bool index_is_int64;
};

struct alignas(kInputBytes) Chunk {
  u32 words[kInputBytes / 4];
};

// Elements 2 * pair and the next, as fp16. E2M1 comes out 2^14 too small.
DEVICE u32 pair_as_fp16(const Chunk& chunk, int pair) {
  const u32 bits = chunk.words[pair * kInputBytes / 16] >> (pair * kInputBytes * 2 % 32);
  if constexpr (kInput == kE2m1) {
    const u32 codes = (bits & 0xF) | (bits & 0xF0) << 12;
    return (codes << 9 & 0x0E000E00) | (codes << 12 & 0x80008000);
  }
  return kInput == kFp16 ? bits : fp8_to_fp16<kInput>(bits, 0);
}

DEVICE void widen_chunk(const Chunk& chunk, u32 scale_byte, uint4* out, int plane_chunks) {
  const float scale = e8m0_to_float(scale_byte);
  u32 large[4], small[4];
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const u32 halves = pair_as_fp16(chunk, pair);
    const float low = fp16_to_float(halves), high = fp16_to_float(halves >> 16);
    constexpr float kRestore = kInput == kE2m1 ? 16384.f : 1.f;
    large[pair] = round_pair<kBf16>(low * kRestore * scale, high * kRestore * scale);
    small[pair] = round_pair<kBf16>(low - __uint_as_float(large[pair] << 16),
                                    high - __uint_as_float(large[pair] & ~0xFFFF));
  }
  if constexpr (kInput == kFp16) out[0] = make_uint4(small[0], small[1], small[2], small[3]);
  out[kInput == kFp16 ? plane_chunks : 0] = make_uint4(large[0], large[1], large[2], large[3]);
}

extern "C" __global__ void __launch_bounds__(THREADS) widen(const __grid_constant__ Params p) {
  let_next_kernel_start();  // so that the GEMM prefetches its weights meanwhile
  wait_for_previous_kernel();
  const int chunk = blockIdx.x * THREADS + threadIdx.x, group = blockIdx.z;
  if (chunk >= p.plane_chunks) return;
  const int rows = p.used_rows ? clamp<i64>(load_index(p.used_rows, p.index_is_int64, group), 0, p.m) : p.m;
  const u8* data = p.data + group * p.data_group_stride + chunk * kInputBytes;
  const u8* scales = p.scales + group * p.scale_group_stride + chunk / 4 * p.scale_stride;
  const i64 row_chunks = (kInput == kFp16 ? 2 : 1) * p.plane_chunks;

  for (int first = blockIdx.y * kRowsInFlight; first < rows; first += gridDim.y * kRowsInFlight) {
    Chunk chunks[kRowsInFlight] = {};
    u32 scale_bytes[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const bool exists = first + i < rows && chunk < p.chunks;
      if (exists) chunks[i] = *reinterpret_cast<const Chunk*>(data + (first + i) * p.data_row_stride);
      scale_bytes[i] = kAppliesScales && exists ? scales[(first + i) * p.scale_row_stride] : 127;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      uint4* out = p.out + (i64(group) * p.m + first + i) * row_chunks + chunk;
      if (first + i < rows) widen_chunk(chunks[i], scale_bytes[i], out, p.plane_chunks);
    }
  }
}
