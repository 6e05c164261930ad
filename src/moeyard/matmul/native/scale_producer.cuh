// Brings fp32 block scales to the ring: the weights' and the tokens'.
//
// The tokens' lie in rows of any strides, which the copy engine cannot gather. Copying them takes many
// instructions, so a warp of its own does that. In the ring's producer it would hold back the panels.
#pragma once

#include "weight_panels.cuh"

DEVICE void wait_for_own_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}  // a thread must outlive them

DEVICE bool starts_scale_batch(const Slice& slice, int panel) {
  return TOKEN_GROUP_SCALES && (panel - slice.begin) % kScaleBatch == 0;
}

// A lane's part of a batch. Four lanes share a token, and each takes one panel's scale.
struct TokenScales {
  static_assert(kScaleBatch == 4);
  const float* of_row_0;
  u32 destination;  // for its first token
  int tokens;       // from its first on

  DEVICE TokenScales(const Params& p, const Tile& tile, const Slice& slice, int panel, const Ring& ring,
                     int lane, int first_token)
      : of_row_0(p.token_scales + tile.group * p.token_scale_group_stride +
                 (panel + lane % 4) * p.token_scale_stride),
        destination(ring.token_scales(lane % 4) + 4 * first_token),
        tokens(panel + lane % 4 < slice.end ? tile.tokens - first_token : 0) {}
};

// Called by a whole warp.
DEVICE void produce_scales(const Params& p, int k_group, int lane) {
  const Slice slice(p, k_group);
  Ring ring(k_group);
  for_each_tile</*kByWarp=*/true>(p, [&](const Tile& tile, bool is_first) {
    WeightPanels weights(p, tile, slice.begin);
    if (is_first) follow_previous_kernel();
    for (int panel = slice.begin; panel < slice.end; ++panel, ring.advance(), weights.advance()) {
      const bool starts_batch = starts_scale_batch(slice, panel);
      if (starts_batch) {
        const TokenScales scales(p, tile, slice, panel, ring, lane, lane / 4);
        const float* source = scales.of_row_0 + (tile.first_token + lane / 4) * p.token_scale_row_stride;
#pragma unroll 8
        for (int token = 0; token < TOKENS; token += 8, source += 8 * p.token_scale_row_stride) {
          if (token < scales.tokens) copy_4_bytes(scales.destination + 4 * token, source);
        }
      }
      barrier_wait(ring.empty(), ring.parity ^ 1);  // the stage's last readers are done
      if (starts_batch)
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(ring.full()) : "memory");
      __syncwarp();  // the barrier counts every lane's copies before the arrival that could end its phase
      if (elect_one()) {
        barrier_expect(ring.full(), kTileStrips * kBesideBytes);
        weights.load_scales(ring);
      }
    }
  });
  wait_for_own_copies();
}
