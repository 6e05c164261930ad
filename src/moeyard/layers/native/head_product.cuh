// out[token, head] = a[token, head] @ weights[head]^T, for a small matrix in each head.
//
// A warp keeps 32 of a head's rows, over a slice of K, in its registers, and streams tiles of 16 tokens past
// them, through a ring in shared memory if there are several. A lane takes 8 neighbouring k of both. That is
// not the order in which the tensor cores number k, but a dot product does not mind as long as both sides
// agree.
//
// Macros: TYPE, DEPTH (K), COLUMNS (N), K_WARPS, COLUMN_WARPS, BLOCK_FP8 (whether the weights are),
// RING_TILES (0 if no block has more than one tile), SHARED_BYTES.
#pragma once

#include "../../moe/native/rows.cuh"
#include "copies.cuh"
#include "mma.cuh"

constexpr int kWarps = K_WARPS * COLUMN_WARPS, kThreads = 32 * kWarps;
constexpr int kTileTokens = 16, kBlockColumns = 32 * COLUMN_WARPS, kColumnBlocks = COLUMNS / kBlockColumns;
constexpr int kRowVectors = DEPTH / 8;
constexpr int kSteps = DEPTH / 32 / K_WARPS;  // of 32 k, in a warp
constexpr int kPiecesInRow = kBlockColumns / 8;

#if BLOCK_FP8
using WeightVector = u64;
#else
using WeightVector = Vector;
#endif
constexpr int kScaleBlock = 128;  // rows, and k

// Its strides count vectors, and the weights and their scales are dense.
struct HeadOperands {
  const Vector* a;
  const WeightVector* weights;
  const float* weight_scales;
  i64 token_stride;
  i64 head_stride;
  int tokens;
  int heads;
  int token_step;          // from one of a block's tiles to its next
  bool has_final_weights;  // whether they may be read before the kernel ahead has ended

  template <class Params>
  DEVICE static HeadOperands of(const Params& p) {
    return {p.a,      p.weights, p.weight_scales, p.token_stride,     p.head_stride,
            p.tokens, p.heads,   p.token_step,    p.has_final_weights};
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

  DEVICE const WeightVector* weights(const HeadOperands& in) const {
    return in.weights + (static_cast<i64>(head) * COLUMNS + first_column) * kRowVectors;
  }
};

// The kernel ahead may yet write these bytes, so they go to L2 only.
DEVICE void prefetch_head(const HeadOperands& in, const HeadBlock& block) {
  constexpr int kShare = kBlockColumns * kRowVectors / kWarps;
  if (block.first_token > 0 || threadIdx.x % 32 > 0) return;
  bulk_prefetch_l2(block.weights(in) + threadIdx.x / 32 * kShare, kShare * sizeof(WeightVector));
}

// A lane's part of one row of either operand.
using Fragment = Vector[kSteps];

DEVICE void load_fragment(Fragment& fragment, const Vector* first, bool is_present = true) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) fragment[step] = is_present ? first[4 * step] : Vector{};
}

DEVICE Vector widened(const Vector& values, float) { return values; }

// Rounds as `dequantize` does, so the product has the bits that it would have with 16-bit weights.
DEVICE Vector widened(u64 codes, float scale) {
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; i += 2) widen_e4m3_pair(codes >> 8 * i, values + i);
#pragma unroll
  for (float& value : values) value *= scale;
  return Vector::rounded(values, TYPE);
}

// A lane's weights on their way to its registers. It has four rows, 8 apart, which share their scales.
struct StoredWeights {
  WeightVector vectors[4][kSteps];
  float scales[kSteps];

  DEVICE StoredWeights(const HeadOperands& in, const HeadBlock& block, int row, int first_vector) {
    const WeightVector* first = block.weights(in) + row * kRowVectors + first_vector;
    const u32 scale_row =
        block.head * ceil_div(COLUMNS, kScaleBlock) + (block.first_column + row) / kScaleBlock;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int part = 0; part < 4; ++part) vectors[part][step] = first[8 * part * kRowVectors + 4 * step];
      const u32 scale_column = 8u * (first_vector + 4 * step) / kScaleBlock;
      if constexpr (BLOCK_FP8)
        scales[step] = in.weight_scales[scale_row * ceil_div(DEPTH, kScaleBlock) + scale_column];
    }
  }

  DEVICE void widen(Fragment (&weights)[2][2]) const {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      weights[i % 4 / 2][i % 2][i / 4] = widened(vectors[i % 4][i / 4], scales[i / 4]);
  }
};

// The warp's rows by eight tokens, sixteen rows to an instruction. A lane supplies a part of one token.
DEVICE void multiply(float (&sums)[2][4], const Fragment (&weights)[2][2], const Fragment& token) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Vector& own = token[step];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int word = i / 2 * 2;
      const auto &low = weights[i % 2][0][step].words, &high = weights[i % 2][1][step].words;
      multiply_add(sums[i % 2], {low[word], high[word], low[word + 1], high[word + 1]},
                   {own.words[word], own.words[word + 1]});
    }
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

struct Tile {
  Vector rows[kTileTokens][kRowVectors | 4];  // the padding puts neighbouring rows in other banks

  // One batch of K_WARPS warps, which may be empty. Rows past the last token keep what they had, and reach
  // no other token's sums.
  DEVICE void fetch(const HeadOperands& in, int head, int first) {
    const Vector* source = in.a + head * in.head_stride + first * in.token_stride;
    const int vectors = min(in.tokens - first, kTileTokens) * kRowVectors;
#pragma unroll 2
    for (int index = threadIdx.x % (32 * K_WARPS); index < vectors; index += 32 * K_WARPS) {
      const u32 token = u32(index) / kRowVectors, vector = u32(index) % kRowVectors;
      start_copy(&rows[token][vector], source + token * in.token_stride + vector);
    }
    end_batch_of_copies();
  }
};

struct Workspace {
  PartialSums partial;
#if RING_TILES
  Tile ring[RING_TILES];
#endif
};
static_assert(sizeof(Workspace) == SHARED_BYTES, "head_product.py must agree on shared memory");

// What a lane takes of its block's weights, and of each token.
struct Lane {
  int group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
  int slice = threadIdx.x / 32 % K_WARPS, column_warp = threadIdx.x / 32 / K_WARPS;
  int first_column = 32 * column_warp + group, first_vector = 4 * kSteps * slice + place;

  // Eight of a tile's tokens, of which this lane has a part of the one that `group` counts.
  DEVICE void multiply_half(PartialSums& partial, int half, const Fragment (&weights)[2][2],
                            const Fragment& token) const {
    float sums[2][4] = {};
    multiply(sums, weights, token);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      partial.values[slice][8 * half + 2 * place + i % 2][first_column + i / 2 * 8] = sums[i / 4][i % 4];
  }
};

template <class Store>
DEVICE void store_tile(const HeadOperands& in, const HeadBlock& block, int first, Store store) {
  const PartialSums& partial = dynamic_shared<Workspace>().partial;
  const int pieces = min(in.tokens - first, kTileTokens) * kPiecesInRow;
#pragma unroll 1
  for (int piece = threadIdx.x; piece / 32 * 32 < pieces; piece += kThreads) {
    const int token = piece / kPiecesInRow, column = piece % kPiecesInRow * 8;
    store(first + token, block.first_column + column, partial.rounded(token, column));
  }
}

#if RING_TILES
template <class Store>
DEVICE void multiply_tiles(const HeadOperands& in, const HeadBlock& block, const Lane& lane,
                           const StoredWeights& stored, Store store) {
  auto& [partial, ring] = dynamic_shared<Workspace>();
  // Only the warps that fetch wait for the kernel ahead, so the others widen their weights meanwhile.
  // Neighbouring blocks choose others, which spreads them over an SM's schedulers.
  const bool fetches = lane.column_warp == blockIdx.x % COLUMN_WARPS;
  if (fetches) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int slot = 0; slot < RING_TILES; ++slot)
      ring[slot].fetch(in, block.head, block.first_token + slot * in.token_step);
  }
  Fragment weights[2][2];
  stored.widen(weights);

  int slot = 0;
  for (int first = block.first_token; first < in.tokens; first += in.token_step) {
    wait_for_batches<RING_TILES - 1>();
    __syncthreads();  // the kernel ahead has ended, the tile is whole, and the last one's sums are read
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment token;
      load_fragment(token, &ring[slot].rows[8 * half + lane.group][lane.first_vector]);
      lane.multiply_half(partial, half, weights, token);
    }
    __syncthreads();  // all slices are there before any is added up, and the tile is free
    if (fetches) ring[slot].fetch(in, block.head, first + RING_TILES * in.token_step);
    if (++slot == RING_TILES) slot = 0;
    store_tile(in, block, first, store);
  }
}
#else
// A block's only tile goes straight to its registers, which is sooner than through a ring.
template <class Store>
DEVICE void multiply_tiles(const HeadOperands& in, const HeadBlock& block, const Lane& lane,
                           const StoredWeights& stored, Store store) {
  Fragment weights[2][2], tokens[2];
  wait_for_previous_kernel();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = block.first_token + 8 * half + lane.group;
    const Vector* row = in.a + block.head * in.head_stride + token * in.token_stride;
    load_fragment(tokens[half], row + lane.first_vector, token < in.tokens);
  }
  stored.widen(weights);
  PartialSums& partial = dynamic_shared<Workspace>().partial;
  lane.multiply_half(partial, 0, weights, tokens[0]);
  if (block.first_token + 8 < in.tokens) lane.multiply_half(partial, 1, weights, tokens[1]);
  __syncthreads();  // all slices are there before any is added up
  store_tile(in, block, block.first_token, store);
}
#endif

// It waits for the kernel ahead. Whole warps call `store(token, column, vector)`, with a token's columns in
// neighbouring lanes. The token may lie past the last.
template <class Store>
DEVICE void multiply_head(const HeadOperands& in, const HeadBlock& block, Store store) {
  if (!in.has_final_weights) {
    prefetch_head(in, block);
    wait_for_previous_kernel();
  }
  const Lane lane;
  multiply_tiles(in, block, lane, StoredWeights(in, block, lane.first_column, lane.first_vector), store);
}
