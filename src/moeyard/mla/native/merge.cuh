// Joins the pieces of split requests, and gives tokens that belong to no request the empty result.
// WAYS threads share a unit of 8 columns, and each takes every WAYS-th piece. Grid axis y is the request.
#include "elements.cuh"
#include "hopper.cuh"
#include "requests.cuh"

constexpr int kLatent = LATENT, kWays = WAYS, kThreads = THREADS;
constexpr int kUnitsInRow = kLatent / 8, kUnitsInBlock = kThreads / kWays, kGroups = kLatent / 256;
constexpr int kInFlight = 5;  // pieces that a thread loads before it uses any

struct Params {
  const uint4* partials;
  const float2* partial_stats;
  const int2* pieces;
  const void* qo_indptr;
  u8* out;
  i64 out_strides[2];
  float* lse;
  int opening_slots;  // a request's first piece is stored this many slots further on
  int batch;
  int tokens;
  int heads;
  u32 head_reciprocal;
  int max_queries;
  bool out_is_fp16;
  bool qo_indptr_is_int64;
};

struct alignas(16) Merged {
  float values[8], reference, sum;

  DEVICE static Merged empty() { return {{}, kLowest, 0}; }

  DEVICE void raise_to(float raised) {
    const float rescale = exp2_fast(reference - raised);
    reference = raised;
    sum *= rescale;
#pragma unroll
    for (float& value : values) value *= rescale;
  }

  DEVICE void add_pieces(const Params& p, int2 pieces, int first, u32 row, u32 unit) {
    const i64 rows = p.max_queries * p.heads;
    const i64 at = first * rows + row, opening = first == pieces.x ? p.opening_slots * rows : 0;
    uint4 parts[kInFlight];
    float2 stats[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 own = at + (i ? i * kWays * rows : opening);
      const bool exists = first + i * kWays <= pieces.y;
      parts[i] = exists ? p.partials[own * kUnitsInRow + unit] : uint4{};
      stats[i] = exists ? p.partial_stats[own * kGroups + unit / 32] : float2{-kInfinity, 0};
    }
    float raised = reference;
#pragma unroll
    for (float2 each : stats) raised = fmaxf(raised, each.x);
    raise_to(raised);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = exp2_fast(stats[i].x - reference);
      const u32 pairs[4] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
      sum += weight;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack_pair<kFp16>(pairs[j]);
        values[2 * j] += weight * stats[i].y * pair.x;
        values[2 * j + 1] += weight * stats[i].y * pair.y;
      }
    }
  }

  // Leaves the whole result with way 0: first across a warp's lanes, then across warps.
  DEVICE void join_ways() {
    if constexpr (kUnitsInBlock < 32) {
      raise_to(max_over_lanes<kUnitsInBlock, 32>(reference));
      sum = sum_over_lanes<kUnitsInBlock, 32>(sum);
#pragma unroll
      for (float& value : values) value = sum_over_lanes<kUnitsInBlock, 32>(value);
    }
    constexpr int kStride = kUnitsInBlock < 32 ? 32 : kUnitsInBlock;
    __shared__ Merged all[kThreads];
    __syncthreads();  // the previous round has been read
    all[threadIdx.x] = *this;
    __syncthreads();  // every way has been written
    if (threadIdx.x >= kUnitsInBlock) return;
    float raised = reference;
#pragma unroll
    for (int other = kStride; other < kThreads; other += kStride)
      raised = fmaxf(raised, all[threadIdx.x + other].reference);
    raise_to(raised);
#pragma unroll
    for (int other = kStride; other < kThreads; other += kStride) {
      const Merged& part = all[threadIdx.x + other];
      const float weight = exp2_fast(part.reference - reference);
      sum += weight * part.sum;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += weight * part.values[i];
    }
  }

  DEVICE void store(const Params& p, i64 token, int head, int unit) const {
    const float factor = inverse_or_zero(sum);
    u32 pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      pairs[j] = pack_pair(p.out_is_fp16, values[2 * j] * factor, values[2 * j + 1] * factor);
    u8* row = p.out + token * p.out_strides[0] + head * p.out_strides[1];
    reinterpret_cast<uint4*>(row)[unit] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    if (unit == 0) p.lse[token * p.heads + head] = (reference + __log2f(sum)) * kLn2;
  }
};

DEVICE void merge_request(const Params& p, int2 pieces, Range queries) {
  if (pieces.x == pieces.y) return;  // the decode kernel wrote the result itself
  const u32 way = threadIdx.x / kUnitsInBlock, units = queries.count * p.heads * kUnitsInRow;
#pragma unroll 1
  for (u32 first = blockIdx.x * kUnitsInBlock; first < units; first += gridDim.x * kUnitsInBlock) {
    const u32 index = first + threadIdx.x % kUnitsInBlock, row = index / kUnitsInRow,
              unit = index % kUnitsInRow;
    Merged merged = Merged::empty();
#pragma unroll 1
    for (int first_piece = pieces.x; first_piece <= pieces.y; first_piece += kWays * kInFlight) {
      merged.add_pieces(p, {pieces.x, index < units ? pieces.y : -1}, first_piece + way, row, unit);
    }
    if constexpr (kWays > 1) merged.join_ways();
    const QueryRow place(p, row);
    if (way == 0 && index < units) merged.store(p, queries.start + place.query, place.head, unit);
  }
}

DEVICE void clear_tokens(const Params& p, int first, int end) {
#pragma unroll 1
  for (int token = first + blockIdx.x; token < end; token += gridDim.x) {
#pragma unroll 1
    for (int index = threadIdx.x; index < p.heads * kUnitsInRow; index += kThreads) {
      Merged::empty().store(p, token, index / kUnitsInRow, index % kUnitsInRow);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    mla_merge(const __grid_constant__ Params p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
#pragma unroll 1
  for (int request = blockIdx.y; request < p.batch; request += gridDim.y) {
    const Range queries = queries_of(p, request);
    merge_request(p, __ldcg(p.pieces + request), queries);
    if (p.qo_indptr) {
      if (request == 0) clear_tokens(p, 0, queries.start);
      const int next = request + 1 < p.batch ? queries_of(p, request + 1).start : p.tokens;
      clear_tokens(p, queries.start + queries.count, next);
    }
  }
}
