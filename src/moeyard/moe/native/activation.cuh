// The gated activation. A block holds a whole row, so that it can quantize it too.
//
// Macros: VECTORS (of an output row, for each thread), QUANTIZE (a Quantizing), TYPE.
#include "rows.cuh"

struct SwigluParams {
  const Vector* h;
  const void* counts;  // may be null
  void* out;
  float* out_scales;
  i64 group_stride;  // in vectors
  i64 row_stride;
  int row_vectors;  // of the gate half
  int capacity;
  float alpha;
  float up_offset;
  float limit;
  bool counts_are_int64;
};

DEVICE Vector activate(const SwigluParams& p, const Vector& gates, const Vector& ups) {
  float results[8];
#pragma unroll
  for (int element = 0; element < 8; ++element) {
    float gate = gates.get(element, TYPE), up = ups.get(element, TYPE);
    // Comparisons keep a NaN, where fminf would drop it.
    gate = gate > p.limit ? p.limit : gate;
    up = fabsf(up) > p.limit ? copysignf(p.limit, up) : up;
    results[element] = __fdividef(gate, 1.0f + __expf(-p.alpha * gate)) * (up + p.up_offset);
  }
  return Vector::rounded(results, TYPE);
}

template <class Stored, class Encode>
DEVICE void store_row(const SwigluParams& p, i64 row, const Vector (&parts)[VECTORS], Encode encode) {
#pragma unroll
  for (int held = 0; held < VECTORS; ++held) {
    const int column = held * blockDim.x + threadIdx.x;
    if (column < p.row_vectors)
      static_cast<Stored*>(p.out)[row * p.row_vectors + column] = encode(parts[held]);
  }
}

extern "C" __global__ void __launch_bounds__(512) moe_swiglu(const __grid_constant__ SwigluParams p) {
  __shared__ u32 largest_by_warp[2][32];  // two, so that one barrier a row is enough
  wait_for_previous_kernel();
  let_next_kernel_start();

  const i64 group = blockIdx.y;
  const int rows = rows_in_use(p.counts, p.counts_are_int64, group, p.capacity);
  for (int row = blockIdx.x, turn = 0; row < rows; row += gridDim.x, turn ^= 1) {
    const Vector* source = p.h + group * p.group_stride + row * p.row_stride;
    Vector results[VECTORS] = {};
#pragma unroll
    for (int held = 0; held < VECTORS; ++held) {
      const int column = held * blockDim.x + threadIdx.x;
      if (column >= p.row_vectors) continue;
      const Vector gates = source[column], ups = source[p.row_vectors + column];
      results[held] = activate(p, gates, ups);
    }

    const i64 out_row = group * p.capacity + row;
    if constexpr (QUANTIZE == kByGroup) {
#pragma unroll
      for (int held = 0; held < VECTORS; ++held) {
        const int column = held * blockDim.x + threadIdx.x;
        const Floats part = results[held].widened(TYPE);
        const quant::RowScale scale = group_scale(part);
        if (column >= p.row_vectors) continue;
        store_in_group(p.out, p.out_scales, out_row, p.row_vectors, column, scale.encode(part.values),
                       scale.value);
      }
    } else if constexpr (QUANTIZE == kByRow) {
      share_largest(results, TYPE, largest_by_warp[turn]);
      __syncthreads();  // every warp has shared its largest magnitude
      const quant::RowScale scale = row_scale(largest_by_warp[turn]);
      if (threadIdx.x == 0) p.out_scales[out_row] = scale.value;
      store_row<u64>(p, out_row, results,
                     [&](const Vector& part) { return scale.encode(part.widened(TYPE).values); });
    } else {
      store_row<Vector>(p, out_row, results, [](const Vector& part) { return part; });
    }
  }
}
