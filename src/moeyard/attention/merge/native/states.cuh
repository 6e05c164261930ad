// Joins results of the same queries over disjoint keys. Each thread takes VECTOR values of one row, and
// works out that row's weights for itself, which costs little beside reading the values.
#include "hopper.cuh"
#include "sink.cuh"

constexpr Element kType = Element(TYPE);
constexpr Element kHalf = kType == kFp32 ? kFp16 : kType;  // the 16-bit paths are compiled for fp32 too

// Each group is a dense stack of `group_states` states.
struct Params {
  const void* outs[8];
  const float* lses[8];
  const float* sinks;
  void* out;
  float* lse;
  i64 rows;
  i64 row_vectors;
  u32 heads;
  int groups;
  int group_states;
};

template <Element>
struct Storage {
  using Type = u16;
};
template <>
struct Storage<kFp32> {
  using Type = float;
};
using Stored = Storage<kType>::Type;

struct alignas(VECTOR * sizeof(Stored)) Vector {
  Stored values[VECTOR];
};

DEVICE float widened(Stored value) {
  if constexpr (kType == kFp32) return value;
  return widen_pair<kHalf>(value).x;
}

DEVICE Stored rounded(float value) {
  if constexpr (kType == kFp32) return value;
  return round_pair<kHalf>(value, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) merge_states(const __grid_constant__ Params p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 vectors = p.rows * p.row_vectors, vector = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (vector >= vectors) return;
  const i64 row = vector / p.row_vectors;

  float largest = kLowest, total = 0, sums[VECTOR] = {};
  for (int group = 0; group < p.groups; ++group) {
    for (int state = 0; state < p.group_states; ++state) {
      const float given = p.lses[group][state * p.rows + row];
      const Vector part = static_cast<const Vector*>(p.outs[group])[state * vectors + vector];
      // An empty state's values may be anything. A select skips them, so both loads can start together.
      const bool is_empty = fabsf(given) == kInfinity;
      const float lse = is_empty ? -kInfinity : given;
      const float raised = fmaxf(largest, lse), kept = __expf(largest - raised),
                  weight = __expf(lse - raised);
      largest = raised;
      total = total * kept + weight;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i)
        sums[i] = sums[i] * kept + (is_empty ? 0 : weight * widened(part.values[i]));
    }
  }

  const float lse = largest + logf(total);
  const float share = p.sinks ? share_beside_sink(lse, p.sinks[u32(row) % p.heads]) : 1;
  Vector merged;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) merged.values[i] = rounded(sums[i] * inverse_or_zero(total) * share);
  static_cast<Vector*>(p.out)[vector] = merged;
  if (vector == row * p.row_vectors) p.lse[row] = lse;
}
