// The weighted sum of each token's rows. A thread serves 8 columns, with all its loads in flight at once.
//
// Macros: TOP_K, TYPE.
#include "rows.cuh"

struct SumParams {
  const Vector* y;
  const int* positions;
  const void* weights;
  const Vector* addend;  // may be null
  const void* count;     // may be null
  Vector* out;
  int row_vectors;
  int tokens;
  int weights_type;
  bool count_is_int64;
};

extern "C" __global__ void moe_weighted_sum(const __grid_constant__ SumParams p) {
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (column >= p.row_vectors) return;

  const int tokens = rows_in_use(p.count, p.count_is_int64, 0, p.tokens);
  for (i64 token = blockIdx.x; token < tokens; token += gridDim.x) {
    int rows[TOP_K];
    float weights[TOP_K];
    Vector terms[TOP_K];
#pragma unroll
    for (int slot = 0; slot < TOP_K; ++slot) rows[slot] = p.positions[token * TOP_K + slot];
#pragma unroll
    for (int slot = 0; slot < TOP_K; ++slot) {
      terms[slot] = rows[slot] < 0 ? Vector{} : p.y[static_cast<i64>(rows[slot]) * p.row_vectors + column];
    }
    const Vector addend = p.addend ? p.addend[token * p.row_vectors + column] : Vector{};
    load_floats(weights, p.weights, p.weights_type, [&](int slot) { return token * TOP_K + slot; });

    float sums[8];
#pragma unroll
    for (int element = 0; element < 8; ++element) {
      sums[element] = addend.get(element, TYPE);
#pragma unroll
      for (int slot = 0; slot < TOP_K; ++slot) {
        // A skipped pair's weight may be anything, NaN included.
        sums[element] += (rows[slot] < 0 ? 0.0f : weights[slot]) * terms[slot].get(element, TYPE);
      }
    }
    p.out[token * p.row_vectors + column] = Vector::rounded(sums, TYPE);
  }
}
