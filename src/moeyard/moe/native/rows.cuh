// What the layer's kernels share: floats of several types, and rows held 8 elements to a thread.
#pragma once

#include "hopper.cuh"
#include "quantize.cuh"
#include "warp_scan.cuh"

using namespace elements;

enum Quantizing { kNotAtAll, kByRow, kByGroup };  // as `quantizing` of rows.py gives it

// Loads `values[position(i)]` for each i. Branching once on the type keeps all the loads in flight.
template <int kCount, class Position>
DEVICE void load_floats(float (&loaded)[kCount], const void* values, int type, Position position) {
  if (type == kFp32) {
#pragma unroll
    for (int index = 0; index < kCount; ++index)
      loaded[index] = static_cast<const float*>(values)[position(index)];
  } else {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      loaded[index] = half_to_float(static_cast<const u16*>(values)[position(index)], type);
    }
  }
}

template <class Combine>
DEVICE float across_warp(float value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

DEVICE float warp_sum(float value) {
  return across_warp(value, [](float a, float b) { return a + b; });
}

// How many of `capacity` rows are in use. Null `counts` means all.
DEVICE int rows_in_use(const void* counts, bool is_int64, int index, int capacity) {
  return counts ? clamp<i64>(load_index(counts, is_int64, index), 0, capacity) : capacity;
}

struct Floats {
  float values[8];
};

// Sixteen bytes: 8 elements of a 16-bit type, or whatever is being copied.
struct alignas(16) Vector {
  u32 words[4];

  DEVICE float get(int element, int type) const {
    return half_to_float(words[element / 2] >> element % 2 * 16, type);
  }

  DEVICE Floats widened(int type) const {
    Floats result;
#pragma unroll
    for (int element = 0; element < 8; ++element) result.values[element] = get(element, type);
    return result;
  }

  static DEVICE Vector rounded(const float (&values)[8], int type) {
    Vector result;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      result.words[word] = round_pair(type != kBf16, values[2 * word], values[2 * word + 1]);
    }
    return result;
  }
};

// ---- Quantizing a row that a block holds, in two steps with a barrier between them

template <int kVectors>
DEVICE void share_largest(const Vector (&vectors)[kVectors], int type, u32* largest_by_warp) {
  u32 largest = 0;
#pragma unroll
  for (int held = 0; held < kVectors; ++held) {
    largest = max(largest, quant::largest_magnitude(vectors[held].widened(type).values));
  }
  largest = __reduce_max_sync(kWholeWarp, largest);
  if (threadIdx.x % 32 == 0) largest_by_warp[threadIdx.x / 32] = largest;
}

DEVICE quant::RowScale row_scale(const u32* largest_by_warp) {
  const int lane = threadIdx.x % 32;
  return quant::RowScale(__reduce_max_sync(kWholeWarp, lane < blockDim.x / 32 ? largest_by_warp[lane] : 0));
}

// ---- Quantizing a group, which neighbouring lanes hold. The whole warp takes part, with zeros past the row

DEVICE quant::RowScale group_scale(const Floats& part) {
  u32 largest = quant::largest_magnitude(part.values);
#pragma unroll
  for (int distance = 1; distance < quant::kPiecesInGroup; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }
  return quant::RowScale(largest);
}

// Stores a thread's codes in a dense "fp8_group" tensor. The first lane of a group stores its scale too.
DEVICE void store_in_group(void* data, void* scales, i64 row, int row_vectors, int column, u64 codes,
                           float scale) {
  static_cast<u64*>(data)[row * row_vectors + column] = codes;
  if (column % quant::kPiecesInGroup != 0) return;
  static_cast<float*>(
      scales)[row * ceil_div(row_vectors, quant::kPiecesInGroup) + column / quant::kPiecesInGroup] = scale;
}
