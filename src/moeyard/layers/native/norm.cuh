// RMSNorm, with the steps on both sides of it. A block holds one token's row in its registers:
//
//     [weighted sum of experts' rows] -> [+ residual] -> norm -> [quantize] -> [router's product]
//
// Each step rounds as a kernel of its own would. For the router, each block along y repeats the norm and
// takes ROUTED experts, so that no block waits for another. Only the first of them stores the rows.
// All blocks ask L2 for weights that later kernels will read, and those past `working_rows` do only that.
//
// Macros: TYPE, ROW_VECTORS, THREADS, VECTORS (for each thread), TERMS (rows in a token's weighted sum, or
// 0), WIDE_RESIDUAL (whether it is fp32), QUANTIZE (a Quantizing), ROUTED (or 0), PIECE_BYTES.
#include "rms.cuh"

#if WIDE_RESIDUAL
using ResidualVector = WideVector;
#else
using ResidualVector = Vector;
#endif

// Strides count 16 bytes. What has none is dense.
struct NormParams {
  const Vector* x;  // with TERMS, the sum's addend, which may be null
  const Vector* terms;
  const int* positions;
  const float* term_weights;
  const Vector* residual;  // of ResidualVectors; may be null, except with TERMS or WIDE_RESIDUAL
  const Vector* weight;
  const Vector* router;
  ResidualVector* summed;
  Vector* out;  // may be null
  void* codes;
  void* scales;
  float* logits;
  const u8* upcoming_first;
  const u8* upcoming_second;
  i64 x_stride;
  i64 residual_stride;
  int first_pieces;  // of `upcoming_first`
  int all_pieces;    // and of `upcoming_second`
  int working_rows;  // of the grid
  int experts;
  float eps;
};

using Row = Vector[VECTORS];
using ResidualRow = ResidualVector[VECTORS];
constexpr int kWarps = THREADS / 32;

DEVICE int column_of(int held) { return held * THREADS + threadIdx.x; }
DEVICE bool is_inside(int held) {
  return (held + 1) * THREADS <= ROW_VECTORS || column_of(held) < ROW_VECTORS;
}

// Threads past the end get zeros.
template <class Eight>
DEVICE void load_row(Eight (&row)[VECTORS], const void* from, bool is_present = true) {
#pragma unroll
  for (int held = 0; held < VECTORS; ++held) {
    row[held] = is_present && is_inside(held) ? static_cast<const Eight*>(from)[column_of(held)] : Eight{};
  }
}

template <class Eight>
DEVICE void store_row(const Eight (&row)[VECTORS], Eight* to) {
#pragma unroll
  for (int held = 0; held < VECTORS; ++held) {
    if (is_inside(held)) to[column_of(held)] = row[held];
  }
}

// Experts past the last repeat it, and are never stored.
DEVICE const Vector* router_row(const NormParams& p, int own) {
  return p.router +
         static_cast<i64>(min(static_cast<int>(blockIdx.y) * ROUTED + own, p.experts - 1)) * ROW_VECTORS;
}

// The kernel ahead may yet write these bytes, so they go to L2 only.
DEVICE void prefetch_weights(const NormParams& p) {
  const int thread = threadIdx.x;
  if (blockIdx.x > 0 || thread > ROUTED) return;
  bulk_prefetch_l2(thread == ROUTED ? p.weight : router_row(p, thread), ROW_VECTORS * sizeof(Vector));
}

// Memory is idle from here until the router has chosen.
DEVICE void prefetch_upcoming(const NormParams& p) {
  const int blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
  if (threadIdx.x >= 32 || block >= p.all_pieces) return;
  for (i64 piece = block + i64(threadIdx.x) * blocks; piece < p.all_pieces; piece += 32ll * blocks) {
    const bool is_first = piece < p.first_pieces;
    const u8* start = is_first ? p.upcoming_first : p.upcoming_second;
    bulk_prefetch_l2(start + (is_first ? piece : piece - p.first_pieces) * PIECE_BYTES, PIECE_BYTES);
  }
}

// A token's rows among the experts' results, and their weights.
struct Terms {
  Row rows[TERMS ? TERMS : 1];
  float weights[TERMS ? TERMS : 1];

  DEVICE Terms(const NormParams& p, i64 token) {
#pragma unroll
    for (int slot = 0; slot < TERMS; ++slot) {
      const i64 position = p.positions[token * TERMS + slot];
      weights[slot] = p.term_weights[token * TERMS + slot];
      load_row(rows[slot], p.terms + position * ROW_VECTORS);
    }
  }

  DEVICE void add_to(Row& row) const {
#pragma unroll
    for (int held = 0; held < VECTORS; ++held) {
      Floats sums = row[held].widened(TYPE);
#pragma unroll
      for (int element = 0; element < 8; ++element) {
#pragma unroll
        for (int slot = 0; slot < TERMS; ++slot) {
          sums.values[element] =
              fmaf(weights[slot], rows[slot][held].get(element, TYPE), sums.values[element]);
        }
      }
      row[held] = Vector::rounded(sums.values, TYPE);
    }
  }
};

DEVICE void add_to_residual(const Row& row, ResidualRow& residual) {
#pragma unroll
  for (int held = 0; held < VECTORS; ++held) {
    Floats sums = row[held].widened(TYPE);
#pragma unroll
    for (int element = 0; element < 8; ++element) sums.values[element] += residual[held].get(element, TYPE);
    residual[held] = ResidualVector::rounded(sums.values, TYPE);
  }
}

template <class Eight>
DEVICE float warp_dot(const Eight (&a)[VECTORS], const Eight (&b)[VECTORS]) {
  float sum = 0;
#pragma unroll
  for (int held = 0; held < VECTORS; ++held) sum = add_products(sum, a[held], b[held]);
  return warp_sum(sum);
}

DEVICE void normalize(const ResidualRow& summed, const Row& weight, const NormParams& p, Row& row) {
  __shared__ float squares_by_warp[kWarps];
  const int lane = threadIdx.x % 32;
  const float squares = warp_dot(summed, summed);
  if (lane == 0) squares_by_warp[threadIdx.x / 32] = squares;
  __syncthreads();  // every warp adds up the sums of all
  const float total = warp_sum(lane < kWarps ? squares_by_warp[lane] : 0.0f);
  const float inverse = inverse_rms(total, 8 * ROW_VECTORS, p.eps);
#pragma unroll
  for (int held = 0; held < VECTORS; ++held) {
    row[held] = is_inside(held) ? normed(summed[held], inverse, weight[held]) : Vector{};
  }
}

DEVICE void store_quantized(const Row& row, const NormParams& p, i64 token) {
  __shared__ u32 largest_by_warp[kWarps];
  if constexpr (QUANTIZE == kByRow) {
    share_largest(row, TYPE, largest_by_warp);
    __syncthreads();  // every warp takes the largest of all
  }
#pragma unroll
  for (int held = 0; held < VECTORS; ++held) {
    const Floats part = row[held].widened(TYPE);
    const quant::RowScale scale = QUANTIZE == kByRow ? row_scale(largest_by_warp) : group_scale(part);
    if (!is_inside(held)) continue;
    const u64 codes = scale.encode(part.values);
    if constexpr (QUANTIZE == kByRow) {
      static_cast<u64*>(p.codes)[token * ROW_VECTORS + column_of(held)] = codes;
      if (column_of(held) == 0) static_cast<float*>(p.scales)[token] = scale.value;
    } else {
      store_in_group(p.codes, p.scales, token, ROW_VECTORS, column_of(held), codes, scale.value);
    }
  }
}

template <int kExperts>
DEVICE void store_logits(const Row& row, const Row (&router)[kExperts], const NormParams& p, i64 token) {
  __shared__ float sums_by_warp[kWarps][kExperts];
#pragma unroll
  for (int own = 0; own < kExperts; ++own) {
    const float sum = warp_dot(row, router[own]);
    if (threadIdx.x % 32 == 0) sums_by_warp[threadIdx.x / 32][own] = sum;
  }
  __syncthreads();  // a thread for each expert adds up the warps' sums
  const int expert = blockIdx.y * kExperts + threadIdx.x;
  if (threadIdx.x >= kExperts || expert >= p.experts) return;
  float logit = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) logit += sums_by_warp[warp][threadIdx.x];
  p.logits[token * p.experts + expert] = logit;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) rms_norm(const __grid_constant__ NormParams p) {
  let_next_kernel_start();  // so that it fetches its weights meanwhile
  const bool works = blockIdx.y < p.working_rows;
  if (works) prefetch_weights(p);
  prefetch_upcoming(p);
  if (!works) return;
  wait_for_previous_kernel();
  const i64 token = blockIdx.x;
  const bool stores_rows = blockIdx.y == 0;

  // Load, with everything in flight at once
  Row row, weight, router[ROUTED ? ROUTED : 1];
  ResidualRow residual;
  load_row(row, p.x + token * p.x_stride, !TERMS || p.x);
  load_row(residual, p.residual + token * p.residual_stride, p.residual);
  load_row(weight, p.weight);
#pragma unroll
  for (int own = 0; own < ROUTED; ++own) load_row(router[own], router_row(p, own));
  const Terms terms(p, token);

  // Add. The branch also keeps the compiler from putting off each load until its use.
  if (p.residual) {
    if constexpr (TERMS > 0) terms.add_to(row);
    add_to_residual(row, residual);
    if (stores_rows) store_row(residual, p.summed + token * ROW_VECTORS);
  } else {
#if !WIDE_RESIDUAL
#pragma unroll
    for (int held = 0; held < VECTORS; ++held) residual[held] = row[held];
#endif
  }

  normalize(residual, weight, p, row);
  if (stores_rows && p.out) store_row(row, p.out + token * ROW_VECTORS);
  if (stores_rows && QUANTIZE != kNotAtAll) store_quantized(row, p, token);
  if constexpr (ROUTED > 0) store_logits(row, router, p, token);
}
