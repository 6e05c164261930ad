// Joins the pieces of split requests, and gives tokens that belong to no request the empty result.
// WAYS lanes share 8 columns of one row, and each takes every WAYS-th piece. Grid axis y is the request.
#include "elements.cuh"
#include "hopper.cuh"
#include "requests.cuh"

constexpr int kLatent = LATENT, kWays = WAYS, kThreads = THREADS;
constexpr int kUnitsInRow = kLatent / 8, kUnitsInWarp = 32 / kWays, kUnitsInBlock = kThreads / kWays;
constexpr int kInFlight = DEPTH;  // pieces that a lane loads before it uses any

struct Params {
  const uint4* partials;
  const float4* partial_stats;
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

struct Merged {
  float reference = kLowest, sum = 0, values[8] = {};

  DEVICE void raise_to(float raised) {
    const float rescale = exp2_fast(reference - raised);
    reference = raised;
    sum *= rescale;
#pragma unroll
    for (float& value : values) value *= rescale;
  }

  DEVICE void add_pieces(const Params& p, int2 pieces, int first, int row, int unit) {
    uint4 parts[kInFlight];
    float lses[kInFlight], scales[kInFlight], raised = reference;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int piece = first + i * kWays;
      parts[i] = {}, lses[i] = -kInfinity, scales[i] = 0;
      if (piece > pieces.y) continue;
      const i64 at = i64(piece + (piece == pieces.x ? p.opening_slots : 0)) * (p.max_queries * p.heads) + row;
      parts[i] = __ldcg(p.partials + at * kUnitsInRow + unit);
      lses[i] = __ldcg(&p.partial_stats[at].x);
      scales[i] = __ldcg(&p.partial_stats[at].y + unit / 32);
    }
#pragma unroll
    for (float lse : lses) raised = fmaxf(raised, lse);
    raise_to(raised);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = exp2_fast(lses[i] - reference);
      const u32 pairs[4] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
      sum += weight;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack_pair<kFp16>(pairs[j]);
        values[2 * j] += weight * scales[i] * pair.x;
        values[2 * j + 1] += weight * scales[i] * pair.y;
      }
    }
  }

  DEVICE void join_ways() {
    raise_to(max_over_lanes<kUnitsInWarp, 32>(reference));
    sum = sum_over_lanes<kUnitsInWarp, 32>(sum);
#pragma unroll
    for (float& value : values) value = sum_over_lanes<kUnitsInWarp, 32>(value);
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

DEVICE void merge_request(const Params& p, int request, Range queries) {
  const int2 pieces = __ldcg(p.pieces + request);
  if (pieces.x == pieces.y) return;  // the decode kernel wrote the result itself
  const int way = lane_index() / kUnitsInWarp;
  const int first =
      blockIdx.x * kUnitsInBlock + threadIdx.x / 32 * kUnitsInWarp + lane_index() % kUnitsInWarp;
  for (int index = first; index < queries.count * p.heads * kUnitsInRow; index += gridDim.x * kUnitsInBlock) {
    const int row = index / kUnitsInRow, unit = index % kUnitsInRow;
    Merged merged;
#pragma unroll 1
    for (int piece = pieces.x + way; piece <= pieces.y; piece += kWays * kInFlight) {
      merged.add_pieces(p, pieces, piece, row, unit);
    }
    if constexpr (kWays > 1) merged.join_ways();
    const QueryRow place(p, row);
    if (way == 0) merged.store(p, queries.start + place.query, place.head, unit);
  }
}

DEVICE void clear_tokens(const Params& p, int first, int end) {
  for (int token = first + blockIdx.x; token < end; token += gridDim.x) {
    for (int index = threadIdx.x; index < p.heads * kUnitsInRow; index += kThreads) {
      Merged().store(p, token, index / kUnitsInRow, index % kUnitsInRow);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) mla_merge(const __grid_constant__ Params p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int request = blockIdx.y; request < p.batch; request += gridDim.y) {
    const Range queries = queries_of(p, request);
    merge_request(p, request, queries);
    if (!p.qo_indptr) continue;
    if (request == 0) clear_tokens(p, 0, queries.start);
    clear_tokens(p, queries.start + queries.count,
                 request + 1 < p.batch ? queries_of(p, request + 1).start : p.tokens);
  }
}
