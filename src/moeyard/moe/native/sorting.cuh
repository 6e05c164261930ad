// A stable counting sort by expert, in one launch.
//
// Each block owns a run of tokens. It counts every id itself, which spares the blocks from waiting on each
// other. With `sources` it then lists each row's token, and any quantized rows stay in the tokens' order.
// Without, it reads each of its tokens once, and writes it to the row of each of its experts. With few
// tokens, the blocks along y share those writes.
//
// Macros: VECTORS (of a row, for each thread), QUANTIZE (a Quantizing), TYPE (what is quantized),
// MAPPED (ids go through `expert_map`), MAX_EXPERTS.
#include "rows.cuh"

struct SortParams {
  const Vector* x;
  const u8* x_scales;  // dense; null unless x is quantized already
  const void* ids;
  const void* count;       // may be null
  const void* expert_map;  // may be null
  void* rows;
  void* row_scales;
  int* offsets;
  int* positions;
  int* sources;  // may be null
  i64 x_stride;  // in vectors
  int row_vectors;
  int scale_bytes;  // of a row of x_scales
  int tokens;
  int top_k;
  int first_expert;
  int experts;
  int mapped_ids;  // the length of expert_map
  bool ids_are_int64;
  bool map_is_int64;
  bool count_is_int64;
};

// The pair's expert among those held here, or -1.
DEVICE int local_expert(const SortParams& p, int pair) {
  u64 local = load_index(p.ids, p.ids_are_int64, pair) - static_cast<u64>(p.first_expert);
  if constexpr (MAPPED) local = local < p.mapped_ids ? load_index(p.expert_map, p.map_is_int64, local) : -1;
  return local < p.experts ? static_cast<int>(local) : -1;
}

// A thread's part of a token.
struct Token {
  Vector vectors[VECTORS];
  int expert;  // thread k holds the k-th

  static DEVICE Token load(const SortParams& p, int token) {
    Token part = {};
#pragma unroll
    for (int held = 0; held < VECTORS; ++held) {
      const int column = held * blockDim.x + threadIdx.x;
      if (column < p.row_vectors) part.vectors[held] = p.x[token * p.x_stride + column];
    }
    part.expert = threadIdx.x < p.top_k ? local_expert(p, token * p.top_k + threadIdx.x) : -1;
    return part;
  }
};

// One warp turns the counts of earlier pairs, in `next_row`, into this block's first row for each expert.
DEVICE void scan_counts(const SortParams& p, int* next_row, const int* other_pairs) {
  const int lane = threadIdx.x;
  const bool writes_offsets = blockIdx.x == 0 && blockIdx.y == 0;
  int rows = 0;
  for (int expert = lane; expert - lane < p.experts; expert += 32) {
    const int own = expert < p.experts ? next_row[expert] + other_pairs[expert] : 0;
    const int end = running_sum(own, lane) + rows;
    if (expert < p.experts) {
      next_row[expert] += end - own;
      if (writes_offsets) p.offsets[expert] = end - own;
    }
    rows = __shfl_sync(kWholeWarp, end, 31);
  }
  if (writes_offsets && lane == 0) p.offsets[p.experts] = rows;
  __syncwarp();  // any lane may claim from any expert next
}

// One warp claims the rows of a token. A repeated id gets neighbouring rows.
DEVICE int claim_row(int expert, int* next_row) {
  const u32 same = __match_any_sync(kWholeWarp, expert);
  const int rank = __popc(same & ((1u << threadIdx.x) - 1));
  const int row = expert < 0 ? -1 : next_row[expert] + rank;
  __syncwarp();  // every lane has read before one writes
  if (expert >= 0 && rank == 0) next_row[expert] = row + __popc(same);
  return row;
}

DEVICE void write_rows(const SortParams& p, const Token& part, int token, const int* rows,
                       const u32* largest_by_warp) {
  u64 codes[VECTORS];
  float scale = 0, group_scales[VECTORS];
  if constexpr (QUANTIZE == kByGroup) {
#pragma unroll
    for (int held = 0; held < VECTORS; ++held) {
      const Floats floats = part.vectors[held].widened(TYPE);
      const quant::RowScale encoder = group_scale(floats);
      codes[held] = encoder.encode(floats.values), group_scales[held] = encoder.value;
    }
  } else if constexpr (QUANTIZE == kByRow) {
    const quant::RowScale encoder = row_scale(largest_by_warp);
    scale = encoder.value;
#pragma unroll
    for (int held = 0; held < VECTORS; ++held)
      codes[held] = encoder.encode(part.vectors[held].widened(TYPE).values);
  }
  for (int slot = blockIdx.y; slot < (p.sources ? 1 : p.top_k); slot += gridDim.y) {
    const i64 row = p.sources ? token : rows[slot];
    if (row < 0) continue;
#pragma unroll
    for (int held = 0; held < VECTORS; ++held) {
      const int column = held * blockDim.x + threadIdx.x;
      if (column >= p.row_vectors) continue;
      if constexpr (QUANTIZE == kByGroup) {
        store_in_group(p.rows, p.row_scales, row, p.row_vectors, column, codes[held], group_scales[held]);
      } else if constexpr (QUANTIZE == kByRow) {
        static_cast<u64*>(p.rows)[row * p.row_vectors + column] = codes[held];
      } else {
        static_cast<Vector*>(p.rows)[row * p.row_vectors + column] = part.vectors[held];
      }
    }
    if (QUANTIZE == kByRow && threadIdx.x == 0) static_cast<float*>(p.row_scales)[row] = scale;
  }
  for (int byte = threadIdx.x; byte < p.scale_bytes; byte += blockDim.x) {
    const u8 value = p.x_scales[static_cast<i64>(token) * p.scale_bytes + byte];
    for (int slot = blockIdx.y; slot < p.top_k; slot += gridDim.y) {
      const i64 row = rows[slot];
      if (row >= 0) static_cast<u8*>(p.row_scales)[row * p.scale_bytes + byte] = value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(512) moe_sort(const __grid_constant__ SortParams p) {
  __shared__ int next_row[MAX_EXPERTS], other_pairs[MAX_EXPERTS];
  // Two of each, so that one barrier a token is enough.
  __shared__ int rows[2][32];
  __shared__ u32 largest_by_warp[2][32];

  for (int expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
    next_row[expert] = other_pairs[expert] = 0;
  }
  __syncthreads();  // the counts are zero before any is added to
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int tokens = rows_in_use(p.count, p.count_is_int64, 0, p.tokens);
  const int run = ceil_div<int>(tokens, gridDim.x);
  const int first = blockIdx.x * run, end = min(first + run, tokens);
  if (first >= end && blockIdx.x > 0) return;  // block 0 always writes the offsets
  Token next = first < end ? Token::load(p, first) : Token{};

  // Count, with several loads in flight
  constexpr int kBatch = 4;
  const int pairs = tokens * p.top_k;
  for (int start = threadIdx.x; start < pairs; start += kBatch * blockDim.x) {
    int experts[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      experts[index] = local_expert(p, min(start + index * static_cast<int>(blockDim.x), pairs - 1));
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const int pair = start + index * blockDim.x;
      if (pair >= pairs || experts[index] < 0) continue;
      atomicAdd((pair < first * p.top_k ? next_row : other_pairs) + experts[index], 1);
    }
  }
  __syncthreads();  // the counts are whole before the scan
  if (threadIdx.x < 32) scan_counts(p, next_row, other_pairs);

  // Move
  for (int token = first; token < end; ++token) {
    const Token part = next;
    if (token + 1 < end) next = Token::load(p, token + 1);
    const int turn = token % 2;
    if (threadIdx.x < 32) {
      const int row = rows[turn][threadIdx.x] = claim_row(part.expert, next_row);
      if (threadIdx.x < p.top_k && blockIdx.y == 0) p.positions[token * p.top_k + threadIdx.x] = row;
      if (p.sources && row >= 0) p.sources[row] = token;
    }
    if constexpr (QUANTIZE == kByRow) share_largest(part.vectors, TYPE, largest_by_warp[turn]);
    __syncthreads();  // shares the token's rows and its largest magnitudes
    write_rows(p, part, token, rows[turn], largest_by_warp[turn]);
  }
}
