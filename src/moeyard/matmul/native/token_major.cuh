// Consumers for large tiles of block fp8, which compute the product untransposed.
//
// Such weights need no decode, so the tensor cores read both operands from shared memory, with the tokens
// along the M axis. A thread then has two tokens' scales to apply to a panel. Transposed, it has 32 of them,
// and fetching those takes as much of shared memory's bandwidth as the products do.
//
// A product is 64 tokens by a pair of strips. The warpgroups take the tile's runs of 64 tokens in turn.
#pragma once

#include "epilogue.cuh"
#include "stages.cuh"
#include "wgmma.cuh"

static_assert(kOperand == kE4m3 && SCALES_BESIDE_PANEL == 4 && kSlices == 1 && kTileStrips % 2 == 0);
constexpr int kRunTokens = 64, kWarpTokens = 16;
constexpr int kRuns = TOKENS / kRunTokens / ROW_GROUPS;  // of each warpgroup
constexpr int kPairs = kTileStrips / 2;
constexpr int kOutStrips = kTileStrips / kStripsPerOutput;

// For each strip and each 16 of its rows, a lane holds four neighbouring columns of two tokens.
using RunSums = float[kTileStrips][32];
DEVICE int sum_index(int sixteen, int token, int column) {
  return sixteen * 8 + column % 2 * 4 + token * 2 + column / 2;
}

DEVICE int warp_token(Place at, int run) {
  return (run * ROW_GROUPS + at.row_group) * kRunTokens + at.warp * kWarpTokens;
}
DEVICE int lane_token(Place at, int run, int token) { return warp_token(at, run) + at.lane / 4 + 8 * token; }

// ---- The main loop, for the warpgroup's first kUsedRuns runs

// What the product of a run and a pair of strips is multiplied by.
struct ProductScales {
  float strips[2], tokens[2] = {1, 1};

  DEVICE ProductScales(const Ring& ring, Place at, int product) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // The strips of a pair lie in one block, unless they are gate and up.
      strips[i] = GATED || i == 0 ? load_shared_float(ring.strip_scales(product % kPairs * 2 + i)) : strips[0];
      if constexpr (TOKEN_GROUP_SCALES)
        tokens[i] = load_shared_float(ring.token_scales() + 4 * lane_token(at, product / kPairs, i));
    }
  }
};

// A warpgroup's adds must end while the other's products run. So all else is done during its own products.
template <int kUsedRuns>
DEVICE void multiply_runs2(Ring& ring, int panels, Place at, RunSums (&sums)[kRuns]) {
  constexpr int kProducts = kUsedRuns * kPairs;
  float partial[64];
  wait_for_stage(ring);
  ProductScales next(ring, at, 0);
  u64 tokens = matrix_descriptor(ring.tokens() + at.row_group * kRunTokens * 128);
  u64 weights = matrix_descriptor<0>(ring.strip(0), 8 * kPanelK, 128);
  for (int left = panels - 1; left >= 0; --left) {
    const u32 empty = ring.empty();
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      const int run = product / kPairs, pair = product % kPairs;
      pin_registers(partial);
      Turns::take(at);
      wgmma_fence();
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block) {
        wgmma<E4m3>(partial, tokens + (run * ROW_GROUPS * kRunTokens * 128 + block * 32) / 16,
                    weights + (2 * pair * kStripSlotBytes + block * 256) / 16, block > 0);
      }
      wgmma_commit();
      Turns::pass(at);
      float factors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) factors[i] = next.strips[i / 2] * next.tokens[i % 2];
      if (product == kProducts - 1) {
        ring.advance();
        tokens = matrix_descriptor(ring.tokens() + at.row_group * kRunTokens * 128);
        weights = matrix_descriptor<0>(ring.strip(0), 8 * kPanelK, 128);
        if (left > 0) wait_for_stage(ring);  // after the last, this reads scales that nothing uses
      }
      next = ProductScales(ring, at, (product + 1) % kProducts);
      wgmma_wait<0>();
      pin_registers(partial);
      if (product == kProducts - 1) release_stage(empty, at.lane);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        float& sum = sums[run][2 * pair + i / 32][i % 32];
        sum = fmaf(partial[i], factors[i / 32 * 2 + i / 2 % 2], sum);
      }
    }
  }
}

template <int kUsedRuns>
DEVICE void multiply_runs(Ring& ring, int panels, Place at, RunSums (&sums)[kRuns]) {
  float partial[64];
  for (int i = 0; i < panels; ++i, ring.advance()) {
    wait_for_stage(ring);
#pragma unroll
    for (int product = 0; product < kRuns * kPairs; ++product) {
      const int run = product / kPairs, pair = product % kPairs;
      if (run >= kUsedRuns) {
        if (product == 0) release_stage(ring.empty(), at.lane);
        Turns::take(at);
        Turns::pass(at);
        continue;
      }
      const u64 tokens =
          matrix_descriptor(ring.tokens() + (run * ROW_GROUPS + at.row_group) * kRunTokens * 128);
      const u64 weights = matrix_descriptor<0>(ring.strip(2 * pair), 8 * kPanelK, 128);
      float strip_scales[2], token_scales[2] = {1, 1};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        // The strips of a pair lie in one block, unless they are gate and up.
        strip_scales[j] =
            GATED || j == 0 ? load_shared_float(ring.strip_scales(2 * pair + j)) : strip_scales[0];
        if constexpr (TOKEN_GROUP_SCALES)
          token_scales[j] = load_shared_float(ring.token_scales() + 4 * lane_token(at, run, j));
      }
      pin_registers(partial);
      Turns::take(at);
      wgmma_fence();
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block)
        wgmma<E4m3>(partial, tokens + block * 32 / 16, weights + block * 256 / 16, block > 0);
      wgmma_commit();
      Turns::pass(at);
      wgmma_wait<0>();
      pin_registers(partial);
      if (product == kUsedRuns * kPairs - 1) release_stage(ring.empty(), at.lane);
#pragma unroll
      for (int j = 0; j < 64; ++j) {
        float& sum = sums[run][2 * pair + j / 32][j % 32];
        sum = fmaf(partial[j], strip_scales[j / 32] * token_scales[j / 2 % 2], sum);
      }
    }
  }
}

template <int kUsedRuns = kRuns>
DEVICE void multiply_used_runs(Ring& ring, int panels, int tokens, Place at, RunSums (&sums)[kRuns]) {
  if constexpr (kUsedRuns > 0) {
    // The vote tells the compiler that the warp does not diverge.
    if (__any_sync(~0u, tokens <= ((kUsedRuns - 1) * ROW_GROUPS + at.row_group) * kRunTokens))
      return multiply_used_runs<kUsedRuns - 1>(ring, panels, tokens, at, sums);
  }
  if constexpr (XP_LOOP == 2 && kUsedRuns > 0) {
    multiply_runs2<kUsedRuns>(ring, panels, at, sums);
  } else {
    multiply_runs<kUsedRuns>(ring, panels, at, sums);
  }
}

// ---- The epilogue

DEVICE int out_column(const Tile& tile, int out_strip) {
  return (tile.first_strip / kStripsPerOutput + out_strip) * kStripRows;
}

// Leaves each result in the place of its first strip's sum.
DEVICE void finish_values(const Params& p, const Tile& tile, Place at, int run, RunSums& sums) {
  float token_scales[2] = {1, 1};
#pragma unroll
  for (int token = 0; token < (TOKEN_SCALES ? 2 : 0); ++token) {
    token_scales[token] =
        p.token_scales[tile.group * p.token_scale_group_stride +
                       tile.source(p, lane_token(at, run, token)) * p.token_scale_row_stride];
  }
  if (TOKEN_SCALES || p.bias) {
#pragma unroll
    for (int i = 0; i < kTileStrips * 16; ++i) {
      const int strip = i / 16, sixteen = i / 4 % 4;
      const int column = out_column(tile, strip / kStripsPerOutput) + 16 * sixteen + at.lane % 4 * 4 + i % 4;
      const i64 matrix = GATED ? 2 * tile.expert + strip % 2 : tile.expert;
      const float bias = p.bias ? load_bias(p, matrix * p.n + min(column, p.n - 1)) : 0.f;
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        float& sum = sums[strip][sum_index(sixteen, token, i % 4)];
        sum = fmaf(sum, token_scales[token], bias);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < (GATED ? kPairs * 32 : 0); ++i) {
    float& gate = sums[i / 32 * 2][i % 32];
    gate = gated(p, gate, sums[i / 32 * 2 + 1][i % 32]);
  }
}

DEVICE uint2 round_four(const float (&sums)[32], int sixteen, int token) {
  const auto at = [&](int column) { return sums[sum_index(sixteen, token, column)]; };
  return {round_pair<kHalfOut>(at(0), at(1)), round_pair<kHalfOut>(at(2), at(3))};
}

DEVICE void store_run_directly(const Params& p, const Tile& tile, Place at, int run, const RunSums& sums) {
#pragma unroll
  for (int token = 0; token < 2; ++token) {
    if (lane_token(at, run, token) >= tile.tokens) continue;
    const i64 row =
        tile.group * p.out_group_stride + (tile.first_token + lane_token(at, run, token)) * p.out_row_stride;
    u8* out = SCATTERED ? reinterpret_cast<u8*>(__ldg(p.row_addresses + row)) : p.out + kOutBytes * row;
    if (SCATTERED && !out) continue;
    const int first = out_column(tile, 0) + at.lane % 4 * 4, columns = p.n - first;
    out += kOutBytes * first;
    if (kOut != kFp32 && p.has_aligned_fours) {
#pragma unroll
      for (int i = 0; i < kOutStrips * 4; ++i) {
        if (16 * i < columns)
          reinterpret_cast<uint2*>(out)[4 * i] = round_four(sums[i / 4 * kStripsPerOutput], i % 4, token);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kOutStrips * 8; ++i) {
        const int column = i / 2 * 16 + i % 2 * 2;
        const float* even = sums[i / 8 * kStripsPerOutput] + sum_index(i / 2 % 4, token, i % 2 * 2);
        if (column < columns) store_columns(out + kOutBytes * column, even[0], even[4], column + 1 < columns);
      }
    }
  }
}

// Each warp stages boxes of its own, so that it waits for no other.
DEVICE void store_run_through_shared(const Params& p, const Tile& tile, Place at, int run,
                                     const RunSums& sums) {
  constexpr int kBytes = kWarpTokens * 128;
  const u32 staging = shared_at(kScratchAt + warp_token(at, run) / kWarpTokens * kOutStrips * kBytes);
#pragma unroll
  for (int i = 0; i < kOutStrips * 8; ++i) {
    const int strip = i / 8, sixteen = i / 2 % 4, token = i % 2, row = at.lane / 4;
    const uint2 four = round_four(sums[strip * kStripsPerOutput], sixteen, token);
    const u32 swizzled = (8 * token + row) * 128 + (sixteen * 32 + at.lane % 4 * 8 ^ row * 16);
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(staging + strip * kBytes + swizzled), "r"(four.x),
                 "r"(four.y)
                 : "memory");
  }
  fence_async_proxy();
  __syncwarp();  // every lane has written its columns
  if (at.lane == 0) {
#pragma unroll
    for (int strip = 0; strip < kOutStrips; ++strip) {
      tensor_store(p.out_map, out_column(tile, strip), tile.first_token + warp_token(at, run), tile.group,
                   staging + strip * kBytes);
    }
    bulk_commit();
  }
}

DEVICE void consume_tile(const Params& p, const Tile& tile, const Slice& slice, Place at, const Reader&,
                         Ring& ring) {
  RunSums sums[kRuns] = {};
  multiply_used_runs(ring, slice.end, tile.tokens, at, sums);
  if constexpr (STAGED_STORE) {
    if (at.lane == 0) bulk_wait_read<0>();
    __syncwarp();  // the last tile has left the staging area
  }
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int tokens = tile.tokens - warp_token(at, run);
    if (tokens <= 0) break;
    finish_values(p, tile, at, run, sums[run]);
    // The copy engine clips at the tensor's edge, but not at an expert's.
    if (STAGED_STORE && (!kGrouped || tokens >= kWarpTokens)) {
      store_run_through_shared(p, tile, at, run, sums[run]);
    } else {
      store_run_directly(p, tile, at, run, sums[run]);
    }
  }
}
