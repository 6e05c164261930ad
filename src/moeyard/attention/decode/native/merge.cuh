// Joins the pieces of split requests, and gives tokens that belong to no request the empty result.
// A thread's share of a row is UNITS units of 8 columns. WAYS threads have the same, and each takes every
// WAYS-th piece. A request with more pieces than they load at once gets two or four times the threads, and
// so the blocks; each doubling is a "fold". Every block lists the requests that need work, and the blocks
// take that work in turn.
#include "hopper.cuh"
#include "requests.cuh"
#include "warp_math.cuh"

constexpr int kLatent = LATENT, kWays = WAYS, kUnits = UNITS, kThreads = THREADS;
constexpr int kUnitsInRow = kLatent / 8, kGroups = kLatent / 256;  // a group's 32 units have one scale
constexpr int kSharesInGroup = 32 / kUnits, kSharesInRow = kGroups * kSharesInGroup;
constexpr int kSharesInBlock = kThreads / kWays;
constexpr int kMostInFlight = IN_FLIGHT;
constexpr int kMostFolds = kSharesInBlock < 32 ? 0 : 2;
static_assert(kMostInFlight <= kSharesInBlock && kMostInFlight <= 32 >> kMostFolds, "see add_pieces");

// A share's other units follow at steps of kSharesInGroup, so that neighbouring lanes read neighbouring ones.
DEVICE u32 first_unit(u32 share) { return share / kSharesInGroup * 32 + share % kSharesInGroup; }

struct Params {
  const uint4* partials;
  const float2* partial_stats;
  const int2* pieces;
  const void* qo_indptr;
  u8* out;
  i64 out_strides[2];
  float* lse;
  int opening_slots;  // a request's first piece is stored this many slots further on
  u32 chunks;         // of one request
  int batch;
  int tokens;
  int heads;
  u32 head_reciprocal;
  int max_queries;
  bool out_is_fp16;
  bool qo_indptr_is_int64;
  const QueryGroup* groups;
  const int* group_count;
};

struct Job {
  int request;
  u32 first_slice;  // among those of all jobs in the list
  int2 pieces;      // equal if the decode kernel wrote the result itself

  DEVICE int piece_count() const { return pieces.y - pieces.x + 1; }

  // Each fold halves the lanes that a way has in a warp, and doubles the slices that cover the request.
  DEVICE int folds() const {
    constexpr int kAtOnce = kWays * kMostInFlight;
    return min(kMostFolds, (piece_count() > kAtOnce) + (piece_count() > 2 * kAtOnce));
  }
};

struct alignas(16) Merged {
  float values[8 * kUnits], reference, sum;

  DEVICE static Merged empty() { return {{}, kLowest, 0}; }

  DEVICE void raise_to(float raised) {
    const float rescale = exp2_fast(reference - raised);
    reference = raised;
    sum *= rescale;
#pragma unroll
    for (float& value : values) value *= rescale;
  }

  // A thread loads kInFlight pieces before it uses any.
  template <int kInFlight>
  DEVICE void add_pieces(const Params& p, int2 pieces, int first, int way, int ways, u32 row, u32 unit) {
    // That many neighbouring lanes have the same pieces. Each of them loads the statistics of one.
    const int rows = p.max_queries * p.heads, lane = threadIdx.x % kInFlight, left = pieces.y - first - way;
    const i64 at = i64(first + way) * rows + row;
    const i64 opening = first + way == pieces.x ? i64(p.opening_slots) * rows : 0;
    const float2 stats =
        lane * ways <= left
            ? p.partial_stats[(at + (lane ? lane * ways * rows : opening)) * kGroups + unit / 32]
            : float2{-kInfinity, 0};
    const uint4* source = p.partials + at * kUnitsInRow + unit;
    uint4 parts[kInFlight][kUnits];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < kUnits; ++j) {
        parts[i][j] = i * ways <= left
                          ? source[(i ? i * ways * rows : opening) * kUnitsInRow + j * kSharesInGroup]
                          : uint4{};
      }
    }

    raise_to(fmaxf(reference, max_over_lanes<1, kInFlight>(stats.x)));
    const float weight = exp2_fast(stats.x - reference);
    sum += sum_over_lanes<1, kInFlight>(weight);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * ways > pieces.y) break;
      const float factor = __shfl_sync(kAllLanes, weight * stats.y, i, kInFlight);
#pragma unroll
      for (int j = 0; j < 4 * kUnits; ++j) {
        const FloatPair pair = widen_pair<kFp16>((&parts[i][j / 4].x)[j % 4]);
        values[2 * j] += factor * pair.x;
        values[2 * j + 1] += factor * pair.y;
      }
    }
  }

  // Joins the ways in a warp, which each have `lanes` lanes.
  DEVICE void join_lanes(int lanes) {
#pragma unroll 1
    for (; lanes < 32; lanes *= 2) {
      raise_to(fmaxf(reference, __shfl_xor_sync(kAllLanes, reference, lanes)));
      sum += __shfl_xor_sync(kAllLanes, sum, lanes);
#pragma unroll
      for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, lanes);
    }
  }

  // Leaves the whole result with way 0.
  DEVICE void join_warps() {
    constexpr int kStride = kSharesInBlock < 32 ? 32 : kSharesInBlock;
    __shared__ Merged all[kThreads];
    __syncthreads();  // the previous round has been read
    all[threadIdx.x] = *this;
    __syncthreads();  // every way has been written
    if (threadIdx.x >= kSharesInBlock) return;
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
      for (int i = 0; i < 8 * kUnits; ++i) values[i] += weight * part.values[i];
    }
  }

  DEVICE void store(const Params& p, i64 token, int head, int unit) const {
    const float factor = inverse_or_zero(sum);
    uint4* row = reinterpret_cast<uint4*>(p.out + token * p.out_strides[0] + head * p.out_strides[1]);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      u32 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] =
            round_pair(p.out_is_fp16, values[8 * i + 2 * j] * factor, values[8 * i + 2 * j + 1] * factor);
      }
      row[unit + i * kSharesInGroup] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    if (unit == 0) p.lse[token * p.heads + head] = (reference + __log2f(sum)) * kLn2;
  }
};

DEVICE void merge_chunk(const Params& p, const Job& job, u32 slice, u32 chunk) {
  const Range queries = queries_of(p, job.request);
  const u32 shares = queries.count * p.heads * kSharesInRow;
  if (job.piece_count() == 1 || chunk * kSharesInBlock >= shares) return;
  const int folds = job.folds(), lanes = 32 >> folds, lane = threadIdx.x % 32;
  const int way = (threadIdx.x / kSharesInBlock << folds) + (lane >> (5 - folds));
  const u32 index = chunk * kSharesInBlock + (threadIdx.x % kSharesInBlock & ~(32 - lanes)) + slice * lanes;
  const u32 row = min(index, shares - 1) / kSharesInRow, unit = first_unit(index % kSharesInRow);
  Merged merged = Merged::empty();
  // Instructions bound this kernel, and an absent piece costs nearly as many as a real one.
  if (job.piece_count() <= 2 * kWays) {
    merged.add_pieces<2>(p, job.pieces, job.pieces.x, way, kWays, row, unit);
  } else if (kMostInFlight > 4 && job.piece_count() <= 4 * kWays) {
    merged.add_pieces<4>(p, job.pieces, job.pieces.x, way, kWays, row, unit);
  } else {
#pragma unroll 1
    for (int first = job.pieces.x; first <= job.pieces.y; first += kWays * kMostInFlight << folds)
      merged.add_pieces<kMostInFlight>(p, job.pieces, first, way, kWays << folds, row, unit);
  }
  merged.join_lanes(min(lanes, kSharesInBlock));
  if constexpr (kWays > 1) merged.join_warps();
  const QueryRow place(p, row);
  if (way == 0 && index < shares) merged.store(p, queries.start + place.query, place.head, unit);
}

DEVICE void clear_tokens(const Params& p, Range tokens, u32 chunk) {
#pragma unroll 1
  for (int token = chunk; token < tokens.count; token += p.chunks) {
#pragma unroll 1
    for (int index = threadIdx.x; index < p.heads * kSharesInRow; index += kThreads) {
      Merged::empty().store(p, tokens.start + token, index / kSharesInRow, first_unit(index % kSharesInRow));
    }
  }
}

struct JobList {
  Job jobs[kThreads];
  u8 owners[kThreads << kMostFolds];  // of each slice: its place in `jobs`
};

// Lists those of kThreads requests that are split or border on a gap, and counts their slices.
DEVICE u32 list_jobs(const Params& p, int first, JobList& list) {
  __shared__ u32 warp_counts[kThreads / 32];
  const int request = first + threadIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Job job = {request, 0, request < request_count(p) ? __ldcg(p.pieces + request) : int2{}};
  const bool has_gap = !kQueryGroups && p.qo_indptr && request < p.batch &&
                       (gap_after(p, request).count > 0 || (request == 0 && gap_after(p, -1).count > 0));
  const u32 slices = u32(job.piece_count() > 1 || has_gap) << job.folds(), lanes_below = (1u << lane) - 1;
#pragma unroll
  for (int folds = 0; folds <= kMostFolds; ++folds)
    job.first_slice += __popc(__ballot_sync(kAllLanes, slices == 1 << folds) & lanes_below) << folds;
  if (lane == 31) warp_counts[warp] = job.first_slice + slices;
  __syncthreads();  // the counts are written, and the previous list has been read
  const u32 count = lane < kThreads / 32 ? warp_counts[lane] : 0;
  job.first_slice += __reduce_add_sync(kAllLanes, lane < warp ? count : 0);
  list.jobs[threadIdx.x] = job;
#pragma unroll
  for (int slice = 0; slice < 1 << kMostFolds; ++slice) {
    if (slice < slices) list.owners[job.first_slice + slice] = threadIdx.x;
  }
  __syncthreads();  // the list is whole
  return __reduce_add_sync(kAllLanes, count);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    mla_merge(const __grid_constant__ Params p) {
  __shared__ JobList list;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if constexpr (kQueryGroups) fence_acquire();  // L1 may hold an earlier call's list, at the same address
  u32 item = blockIdx.x;
#pragma unroll 1
  for (int first = 0; first < (kQueryGroups ? request_count(p) : p.batch); first += kThreads) {
    const u32 items = list_jobs(p, first, list) * p.chunks;
#pragma unroll 1
    for (; item < items; item += gridDim.x) {
      const Job& job = list.jobs[list.owners[item / p.chunks]];
      const u32 slice = item / p.chunks - job.first_slice, chunk = item % p.chunks;
      merge_chunk(p, job, slice, chunk);
      if (kQueryGroups || !p.qo_indptr || slice > 0) continue;  // the listing of groups clears their gaps
      if (job.request == 0) clear_tokens(p, gap_after(p, -1), chunk);
      clear_tokens(p, gap_after(p, job.request), chunk);
    }
    item -= items;
  }
}
