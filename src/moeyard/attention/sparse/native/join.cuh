// Joins the pieces of split lists, and applies the sinks. A thread has 8 columns of one row. WAYS
// neighbouring lanes have the same, and each takes every WAYS-th piece, so that all of a row's loads start
// together.
#include "../../merge/native/sink.cuh"
#include "hopper.cuh"

constexpr int kUnitsInRow = LATENT / 8, kGroups = LATENT / 256;  // a group's 32 units have one scale
constexpr int kWays = WAYS, kEach = EACH;                        // pieces of one thread

struct Params {
  const uint4* partials;        // fp16 [tokens, splits, heads, latent]
  const float2* partial_stats;  // [tokens, splits, heads, groups]: lse in base 2, and the group's scale
  const float* sinks;
  u8* out;
  i64 out_strides[2];
  float* lse;
  u32 rows;
  u32 heads;
  int splits;
  bool out_is_fp16;
};

extern "C" __global__ void __launch_bounds__(THREADS) sparse_join(const __grid_constant__ Params p) {
  let_next_kernel_start();
  const u64 share = (u64(blockIdx.x) * THREADS + threadIdx.x) / kWays;
  const u32 way = threadIdx.x % kWays, unit = share % kUnitsInRow, row = share / kUnitsInRow;
  const u32 token = row / p.heads, head = row - token * p.heads;
  wait_for_previous_kernel();
  if (row >= p.rows) return;  // whole warps

  const float sink = p.sinks ? p.sinks[head] : -kInfinity;
  uint4 values[kEach];
  float2 stats[kEach];
  float largest = kLowest;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int piece = i * kWays + way;
    const i64 stored = (i64(token) * p.splits + piece) * p.heads + head;
    values[i] = piece < p.splits ? __ldcg(p.partials + stored * kUnitsInRow + unit) : uint4{};
    stats[i] =
        piece < p.splits ? __ldcg(p.partial_stats + stored * kGroups + unit / 32) : float2{-kInfinity, 0};
  }
#pragma unroll
  for (const float2& each : stats) largest = fmaxf(largest, each.x);
  largest = max_over_lanes<1, kWays>(largest);

  float total = 0, sums[8] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float weight = exp2_fast(stats[i].x - largest), factor = weight * stats[i].y;
    const u32 pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
    total += weight;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const FloatPair pair = widen_pair<kFp16>(pairs[j]);
      sums[2 * j] += pair.x * factor, sums[2 * j + 1] += pair.y * factor;
    }
  }
  total = sum_over_lanes<1, kWays>(total);
  const float lse = (largest + __log2f(total)) * kLn2;
  const float factor = inverse_or_zero(total) * share_beside_sink(lse, sink);
  u32 pairs[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    pairs[j] = round_pair(p.out_is_fp16, sum_over_lanes<1, kWays>(sums[2 * j]) * factor,
                          sum_over_lanes<1, kWays>(sums[2 * j + 1]) * factor);
  }
  if (way > 0) return;
  u8* destination = p.out + token * p.out_strides[0] + head * p.out_strides[1];
  reinterpret_cast<uint4*>(destination)[unit] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  if (unit == 0) p.lse[row] = lse;
}
