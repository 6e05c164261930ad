// Consumers for large tiles of block fp8, which compute the product untransposed.
//
// Such weights need no decode, so the tensor cores read both operands from shared memory, with the tokens
// along the M axis. A thread then has two tokens' scales to apply to a panel. Transposed, it has 32 of them,
// and fetching those takes as much of shared memory's bandwidth as the products do.
//
// The warpgroups take the tile's runs of 64 tokens in turn. Its columns come in halves of a strip.
#pragma once

#include "stages.cuh"
#include "token_major_epilogue.cuh"
#include "wgmma.cuh"

static_assert(kOperand == kE4m3 && SCALES_BESIDE_PANEL == 4 && kSlices == 1);

// There are registers for the partial sums of 192 columns, so a wider run is multiplied in pieces.
constexpr int kPieces = kTileColumns > 192 ? 2 : 1;
constexpr int kPieceHalves = kHalves / kPieces;

// What a panel's products are multiplied by: each half's scale, times each token's.
template <int kUsedRuns>
struct PanelFactors {
  float factors[kUsedRuns][kHalves][2];

  DEVICE void load(const Ring& ring, const Tile& tile, Place at) {
    // Neighbouring halves that always lie in one block. Gate and up strips never do.
    constexpr int kAlike = kHasHalfStrip ? 1 : GATED || kTileStrips % 2 ? 2 : 4;
    float halves[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int strip = half / 2 + half % 2 * tile.starts_halfway;
      halves[half] =
          half % kAlike ? halves[half - half % kAlike] : load_shared_float(ring.strip_scales(strip));
    }
#pragma unroll
    for (int i = 0; i < 2 * kUsedRuns; ++i) {
      const float token =
          TOKEN_GROUP_SCALES ? load_shared_float(ring.token_scales() + 4 * lane_token(at, i / 2, i % 2)) : 1;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) factors[i / 2][half][i % 2] = halves[half] * token;
    }
  }
};

// For the warpgroup's first kUsedRuns runs. Its adds must end while another's products run, so all else is
// done during its own products.
template <int kUsedRuns>
DEVICE void multiply_runs(Ring& ring, int panels, const Tile& tile, Place at, RunSums (&sums)[kRuns]) {
  constexpr int kProducts = kUsedRuns * kPieces, kHalfBytes = kPanelBytes / 2;
  float partial[kPieceHalves * kHalfSums];
  StageOperand<kTokenStageBytes> tokens(
      matrix_descriptor(shared_at(kTokensAt) + at.row_group * kRunTokens * 128), ring);
  StageOperand<kWeightStageBytes> weights(
      matrix_descriptor<0>(shared_at(kWeightsAt) + tile.starts_halfway * kHalfBytes, 8 * kPanelK, 128), ring);
  do {
    PanelFactors<kUsedRuns> scales;
    const u32 empty = ring.empty();
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      const int run = product / kPieces, first_half = product % kPieces * kPieceHalves;
      pin_registers(partial);
      wgmma_fence();
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block) {
        wgmma<E4m3>(partial, tokens.current + (run * ROW_GROUPS * kRunTokens * 128 + block * 32) / 16,
                    weights.current + (first_half * kHalfBytes + block * 256) / 16, block > 0);
      }
      wgmma_commit();
      __syncwarp();  // or the assembler waits for the scales between the products
      if (product == 0) scales.load(ring, tile, at);
      if (product == kProducts - 1) {
        ring.advance();
        tokens.follow(ring), weights.follow(ring);
        if (--panels > 0) wait_for_stage(ring);
      }
      wgmma_wait<0>();
      pin_registers(partial);
      if (product == kProducts - 1) release_stage(empty, at.lane);
#pragma unroll
      for (int i = 0; i < kPieceHalves * kHalfSums; ++i) {
        const int half = first_half + i / kHalfSums;
        float& sum = sums[run][half][i % kHalfSums];
        sum = fmaf(partial[i], scales.factors[run][half][i / 2 % 2], sum);
      }
    }
  } while (panels > 0);
}

template <int kUsedRuns = kRuns>
DEVICE void multiply_used_runs(Ring& ring, int panels, const Tile& tile, Place at, RunSums (&sums)[kRuns]) {
  if constexpr (kUsedRuns == 0) {
    for (int i = 0; i < panels; ++i, ring.advance()) {
      wait_for_stage(ring);  // or this release could count towards the stage's last use
      release_stage(ring.empty(), at.lane);
    }
  } else if (__any_sync(~0u, tile.tokens <= ((kUsedRuns - 1) * ROW_GROUPS + at.row_group) * kRunTokens)) {
    // The vote tells the compiler that the warp does not diverge.
    multiply_used_runs<kUsedRuns - 1>(ring, panels, tile, at, sums);
  } else {
    multiply_runs<kUsedRuns>(ring, panels, tile, at, sums);
  }
}

template <class ReadTile>
DEVICE void consume_tile(const Params& p, ReadTile read_tile, const Slice& slice, Place at, const Reader&,
                         Ring& ring) {
  RunSums sums[kRuns] = {};
  wait_for_stage(ring);
  multiply_used_runs(ring, slice.end, read_tile(), at, sums);
  finish_runs(p, read_tile(), at, sums);
}
