// How the kernels of `quantize` find and read their input.
//
// Macros: INPUT (an element type), OUT_* (a format).
#pragma once

#include "hopper.cuh"
#include "quantize.cuh"

using namespace elements;
using quant::kPiece;

constexpr Element kInput = Element(INPUT);
using Out = Format<OUT_ELEMENT, OUT_SCALE, OUT_BLOCK>;

constexpr int kPieceWords = kPiece * kBytesOf<kInput> / 4;

struct alignas(16) Piece {
  u32 words[kPieceWords];

  DEVICE void widen(float (&values)[kPiece]) const {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if constexpr (kInput == kBf16) {
        values[i] = float_of(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
      } else if constexpr (kInput == kFp16) {
        values[i] = fp16_to_float(words[i / 2] >> i % 2 * 16);
      } else {
        values[i] = float_of(words[i % kPieceWords]);
      }
    }
  }
};

// `p` has the fields that `row_params` of pieces.py fills.
template <class Params>
DEVICE const Piece* row_start(const Params& p, u32 row) {
  const char* start = static_cast<const char*>(p.x);
#pragma unroll 1
  for (int axis = 0; axis < p.axes - 1; ++axis) {
    start += row % p.sizes[axis] * p.byte_strides[axis];
    row /= p.sizes[axis];
  }
  return reinterpret_cast<const Piece*>(start + row * p.byte_strides[p.axes - 1]);
}

DEVICE void start_after_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  let_next_kernel_start();
  wait_for_previous_kernel();
#endif
}

DEVICE u32 largest_in_warp(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (int lanes = 16; lanes; lanes /= 2) value = max(value, __shfl_xor_sync(~0u, value, lanes));
  return value;
#endif
}
