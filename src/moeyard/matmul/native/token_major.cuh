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

// What the product of a run and a piece is multiplied by.
struct ProductScales {
  float halves[kPieceHalves], tokens[2] = {1, 1};

  DEVICE ProductScales(const Ring& ring, const Tile& tile, Place at, int product) {
    // Neighbouring halves that always lie in one block. Gate and up strips never do.
    constexpr int kAlike = kHasHalfStrip ? 1 : GATED || kTileStrips % 2 ? 2 : 4;
#pragma unroll
    for (int i = 0; i < kPieceHalves; ++i) {
      const int half = product % kPieces * kPieceHalves + i,
                strip = half / 2 + half % 2 * tile.starts_halfway;
      halves[i] = i % kAlike ? halves[i - i % kAlike] : load_shared_float(ring.strip_scales(strip));
    }
#pragma unroll
    for (int i = 0; i < (TOKEN_GROUP_SCALES ? 2 : 0); ++i)
      tokens[i] = load_shared_float(ring.token_scales() + 4 * lane_token(at, product / kPieces, i));
  }
};

// For the warpgroup's first kUsedRuns runs. Its adds must end while another's products run, so all else is
// done during its own products.
template <int kUsedRuns>
DEVICE void multiply_runs(Ring& ring, int panels, const Tile& tile, Place at, RunSums (&sums)[kRuns]) {
  constexpr int kProducts = kUsedRuns * kPieces, kHalfBytes = kPanelBytes / 2;
  float partial[kPieceHalves * kHalfSums];
  const u64 first_tokens = matrix_descriptor(shared_at(kTokensAt) + at.row_group * kRunTokens * 128);
  const u64 first_weights =
      matrix_descriptor<0>(shared_at(kWeightsAt) + tile.starts_halfway * kHalfBytes, 8 * kPanelK, 128);
  u64 tokens, weights;
  const auto describe = [&](int stage) {
    tokens = first_tokens + u32(stage * (kTokenStageBytes / 16));
    weights = first_weights + u32(stage * (kWeightStageBytes / 16));
    asm volatile("" : "+l"(tokens), "+l"(weights));
  };
  describe(ring.stage);
  bool is_ready = false;
  for (int panel = 0; panel < panels; ++panel, ring.advance()) {
    if (!is_ready) wait_for_stage(ring);  // no sooner, since the ring may have only three stages
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      const int run = product / kPieces, first_half = product % kPieces * kPieceHalves;
      pin_registers(partial);
      wgmma_fence();
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block) {
        wgmma<E4m3>(partial, tokens + (run * ROW_GROUPS * kRunTokens * 128 + block * 32) / 16,
                    weights + (first_half * kHalfBytes + block * 256) / 16, block > 0);
      }
      wgmma_commit();
      __syncwarp();  // or the assembler waits for the scales between the products
      const ProductScales scales(ring, tile, at, product);
      if (product == kProducts - 1) {
        Ring next = ring;
        next.advance();
        describe(next.stage);
        is_ready = !GATHERED && is_full(next);  // gathered tokens need the wait's fence
      }
      float factors[kPieceHalves][2];
#pragma unroll
      for (int i = 0; i < 2 * kPieceHalves; ++i)
        factors[i / 2][i % 2] = scales.halves[i / 2] * scales.tokens[i % 2];
      wgmma_wait<0>();
      pin_registers(partial);
      if (product == kProducts - 1) release_stage(ring.empty(), at.lane);
#pragma unroll
      for (int i = 0; i < kPieceHalves * kHalfSums; ++i) {
        float& sum = sums[run][first_half + i / kHalfSums][i % kHalfSums];
        sum = fmaf(partial[i], factors[i / kHalfSums][i / 2 % 2], sum);
      }
    }
  }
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

DEVICE void consume_tile(const Params& p, const Tile& tile, const Slice& slice, Place at, const Reader&,
                         Ring& ring) {
  RunSums sums[kRuns] = {};
  multiply_used_runs(ring, slice.end, tile, at, sums);
  finish_runs(p, tile, at, sums);
}
