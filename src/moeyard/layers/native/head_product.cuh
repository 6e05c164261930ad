// out[token, head] = a[token, head] @ weights[head]^T, for a small matrix in each head.
//
// A warp keeps 32 of a head's rows, over a slice of K, in its registers, and streams tiles of 16 tokens past
// them. Both operands come straight from global memory, 8 neighbouring k to a lane. That is not the order in
// which the tensor cores number k, but a dot product does not mind as long as both sides agree.
//
// Macros: TYPE, DEPTH (K), COLUMNS (N), K_WARPS, COLUMN_WARPS.
#pragma once

#include "../../moe/native/rows.cuh"
#include "mma.cuh"

constexpr int kWarps = K_WARPS * COLUMN_WARPS, kThreads = 32 * kWarps;
constexpr int kTileTokens = 16, kBlockColumns = 32 * COLUMN_WARPS, kColumnBlocks = COLUMNS / kBlockColumns;
constexpr int kRowVectors = DEPTH / 8;
constexpr int kSteps = DEPTH / 32 / K_WARPS;  // of 32 k, in a warp
constexpr int kPiecesInRow = kBlockColumns / 8;

// Its strides count vectors, and the weights are dense.
struct HeadOperands {
  const Vector* a;
  const Vector* weights;
  i64 token_stride;
  i64 head_stride;
  int tokens;
  int heads;
  int token_step;          // from one of a block's tiles to its next
  bool has_final_weights;  // whether they may be read before the kernel ahead has ended

  template <class Params>
  DEVICE static HeadOperands of(const Params& p) {
    return {p.a,      p.weights, p.token_stride, p.head_stride,
            p.tokens, p.heads,   p.token_step,   p.has_final_weights};
  }
};

// Blocks are numbered by columns first, then by head, and then by the tile that they start at.
struct HeadBlock {
  int first_column;
  int head;
  int first_token;

  DEVICE HeadBlock(u32 index, u32 heads)
      : first_column(index % kColumnBlocks * kBlockColumns),
        head(index / kColumnBlocks % heads),
        first_token(index / kColumnBlocks / heads * kTileTokens) {}

  DEVICE const Vector* weights(const HeadOperands& in) const {
    return in.weights + (static_cast<i64>(head) * COLUMNS + first_column) * kRowVectors;
  }
};

// The kernel ahead may yet write these bytes, so they go to L2 only.
DEVICE void prefetch_head(const HeadOperands& in, const HeadBlock& block) {
  constexpr int kShare = kBlockColumns * kRowVectors / kWarps;
  if (block.first_token > 0 || threadIdx.x % 32 > 0) return;
  bulk_prefetch_l2(block.weights(in) + threadIdx.x / 32 * kShare, kShare * sizeof(Vector));
}

// A lane's part of one row of either operand.
using Fragment = Vector[kSteps];

DEVICE void load_fragment(Fragment& fragment, const Vector* first, bool is_present = true) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) fragment[step] = is_present ? first[4 * step] : Vector{};
}

// Sixteen rows of weights by eight tokens. A lane has two of those rows, 8 apart, and one token.
DEVICE void multiply(float (&sums)[4], const Fragment (&weights)[2], const Fragment& token) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto &low = weights[0][step].words, &high = weights[1][step].words, &own = token[step].words;
    multiply_add(sums, {low[0], high[0], low[1], high[1]}, {own[0], own[1]});
    multiply_add(sums, {low[2], high[2], low[3], high[3]}, {own[2], own[3]});
  }
}

struct alignas(16) PartialSums {
  float values[K_WARPS][kTileTokens][kBlockColumns + 4];  // the padding spreads a store's rows over the banks

  // Eight columns, with their slices added in order.
  DEVICE Vector rounded(int token, int column) const {
    float sums[8] = {};
#pragma unroll
    for (int slice = 0; slice < K_WARPS; ++slice) {
#pragma unroll
      for (int element = 0; element < 8; ++element) sums[element] += values[slice][token][column + element];
    }
    return Vector::rounded(sums, TYPE);
  }
};

// It waits for the kernel ahead. Whole warps call `store(token, column, vector)`, with a token's columns in
// neighbouring lanes. The token may lie past the last. With scarce registers, half of the next tile is loaded
// only after the stores.
template <bool kScarceRegisters, class Store>
DEVICE void multiply_head(const HeadOperands& in, const HeadBlock& block, Store store) {
  __shared__ PartialSums partial;
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
  const int slice = warp % K_WARPS, first_column = warp / K_WARPS * 32;
  const int first_vector = 4 * kSteps * slice + place;

  const Vector* own_tokens = in.a + block.head * in.head_stride + first_vector;
  const Vector* own_weights = block.weights(in) + (first_column + group) * kRowVectors + first_vector;
  Fragment tokens[2], weights[2][2];
  const auto load_tokens = [&](int first, int half) {
    const int token = first + 8 * half + group;
    load_fragment(tokens[half], own_tokens + token * in.token_stride, token < in.tokens);
  };
  if (!in.has_final_weights) {
    prefetch_head(in, block);
    wait_for_previous_kernel();
  }
#pragma unroll
  for (int part = 0; part < 4; ++part)
    load_fragment(weights[part / 2][part % 2], own_weights + 8 * part * kRowVectors);
  wait_for_previous_kernel();
  load_tokens(block.first_token, 0);
  load_tokens(block.first_token, 1);

  for (int first = block.first_token; first < in.tokens; first += in.token_step) {
    // Multiply, and send for the next tile
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      float sums[4] = {};
      multiply(sums, weights[quarter / 2], tokens[quarter % 2]);
      const int token = quarter % 2 * 8 + 2 * place, column = first_column + quarter / 2 * 16 + group;
#pragma unroll
      for (int index = 0; index < 4; ++index)
        partial.values[slice][token + index % 2][column + index / 2 * 8] = sums[index];
    }
    load_tokens(first + in.token_step, 0);
    if constexpr (!kScarceRegisters) load_tokens(first + in.token_step, 1);
    __syncthreads();  // all slices are there before any is added up

    // Store
    const int pieces = min(in.tokens - first, kTileTokens) * kPiecesInRow;
#pragma unroll 1
    for (int piece = threadIdx.x; piece / 32 * 32 < pieces; piece += kThreads) {
      const int token = piece / kPiecesInRow, column = piece % kPiecesInRow * 8;
      store(first + token, block.first_column + column, partial.rounded(token, column));
    }
    if constexpr (kScarceRegisters) load_tokens(first + in.token_step, 1);
    __syncthreads();  // all have read before the next tile's sums are written
  }
}
