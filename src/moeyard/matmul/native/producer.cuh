// The producers, which keep each K group's ring full of weight panels and tokens.
#pragma once

#include "posted_tiles.cuh"
#include "scale_producer.cuh"

// Runs before the previous kernel has ended. That kernel may yet write these bytes, so they go to L2 only.
DEVICE void prefetch_weights(const Params& p, const Slice& slice, int lane) {
  Tile tile;
  if (!find_tile</*kByWarp=*/true>(p, blockIdx.x / kClusterSize, tile)) return;
  if (tile.first_token > (kGrouped ? expert_table()[tile.expert].begin : 0)) return;  // another block does it
  const int panels = min(min(slice.end, p.weight_panels) - slice.begin, p.prefetch_panels);
  for (int i = lane; i < panels * kTileStrips; i += 32) {
    const i64 panel =
        i64(weight_strip(p, tile, i % kTileStrips)) * p.weight_panels + slice.begin + i / kTileStrips;
    bulk_prefetch_l2(elements_at(p.weights, panel), kPanelBytes);
  }
  // The first panel waits for these few bytes too.
  if (lane < kTileStrips) {
    const i64 strip = weight_strip(p, tile, lane);
    bulk_prefetch_l2(row_tops_of(p.row_tops, strip), kStripRows);
    if constexpr (kScalesBeside) {
      const float* scales = scales_at(p.weight_scales, strip * p.weight_panels + slice.begin);
      bulk_prefetch_l2(scales, (slice.end - slice.begin) * kBesideBytes);
    }
  }
}

// Starts the weights of the ring's first round, and returns the first panel that it has not started.
DEVICE int load_early(const Slice& slice, WeightPanels& weights, Ring ring) {
  const int end = min(slice.end, slice.begin + STAGES);
#pragma unroll 1
  for (int panel = slice.begin; panel < end; ++panel, ring.advance(), weights.advance())
    weights.load(ring, panel == slice.begin);
  return end;
}

DEVICE void load_tokens(const Params& p, const Tile& tile, int panel, const Ring& ring) {
#pragma unroll
  for (int turn = 0; turn < ceil_div(TOKENS, MULTICAST * kTokensInCopy); ++turn) {
    const int first = (turn * MULTICAST + multicast_rank()) * kTokensInCopy;  // each block fetches for all
    if (kSteps > 1 && first >= tile.tokens) break;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const u32 destination = ring.tokens() + box * kBoxBytes + first * 128;
      const int k = panel * kPanelK + box * (kPanelK / kBoxes), token = tile.first_token + first;
      if constexpr (MULTICAST == 1) {
        tensor_load(destination, p.tokens_map, k, token, tile.group, ring.full());
      } else {
        const u16 blocks = ((1 << MULTICAST) - 1) << rank_in_cluster(split_rank(), 0);
        tensor_load_multicast(destination, p.tokens_map, k, token, tile.group, ring.full(), blocks);
      }
    }
  }
}

// Copies a tile's tokens from wherever they lie into the swizzle that the copy engine uses. Eight lanes share
// a row, and the ring's warps take turns with four rows each.
struct Gather {
  static constexpr int kRowsInTurn = 4 * kRingWarps, kTurns = ceil_div(TOKENS, kRowsInTurn);
  int sources[ceil_div(kTurns, 8)];  // a warp's lanes hold those of eight turns
  int first_row;
  int unit;

  DEVICE Gather(const Params& p, const Tile& tile, int warp, int lane)
      : first_row(4 * warp + lane / 8), unit(lane % 8) {
#pragma unroll
    for (int i = 0; i < ceil_div(kTurns, 8); ++i)
      sources[i] = tile.source(p, (8 * i + lane / 4) * kRowsInTurn + 4 * warp + lane % 4);
  }

  // Absent tokens, and what lies past K, become zeros.
  DEVICE void load_tokens(const Params& p, const Tile& tile, int panel, const Ring& ring) const {
    const int byte = panel * kBoxes * 128 + unit * 16;
    const u32 first = ring.tokens() + first_row * 128 + (unit ^ first_row % 8) * 16;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (!tile.reaches(turn * kRowsInTurn)) break;
      const u32 source = __shfl_sync(~0u, sources[turn / 8], turn % 8 * 4 + first_row % 4);
      const u8* row = p.tokens + byte + u64(source) * p.token_stride_bytes;
      if (TOKENS < kRowsInTurn && first_row >= TOKENS) break;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        copy_16_bytes(first + turn * kRowsInTurn * 128 + box * kBoxBytes, row + box * 128,
                      first_row < tile.tokens - turn * kRowsInTurn && byte < p.token_bytes - box * 128);
      }
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full()) : "memory");
  }

  // The arrival that follows the tokens covers these copies too.
  DEVICE void load_scales(const Params& p, const Tile& tile, const Slice& slice, int panel, const Ring& ring,
                          int lane) const {
    constexpr int kStep = 2 * kRowsInTurn;
    const TokenScales scales(p, tile, slice, panel, ring, lane,
                             lane / 16 * kRowsInTurn + first_row / 4 * 4 + lane / 4 % 4);
#pragma unroll
    for (int turn = 0; turn < ceil_div(TOKENS, kStep); ++turn) {
      const u32 source = __shfl_sync(~0u, sources[turn / 4], turn % 4 * 8 + lane / 4);
      if (turn * kStep < scales.tokens)
        copy_4_bytes(scales.destination + 4 * turn * kStep,
                     scales.of_row_0 + source * p.token_scale_row_stride);
    }
  }
};

// Called by one lane, or with GATHERED by all of the ring's warps. Of those the last has the fewest tokens to
// copy, so it also takes the weights.
DEVICE void produce(const Params& p, int k_group, int warp, int lane) {
  const Slice slice(p, k_group);
  const bool takes_weights = warp == kRingWarps - 1;
  Ring ring(k_group);
  TileSlots slots;
  for_each_tile<GATHERED>(p, [&](const Tile& tile, bool is_first) {
    if (POSTS_TILES && takes_weights) slots.post(tile), slots.advance();
    const Gather gather(p, tile, warp, lane);
    WeightPanels weights(p, tile, slice.begin);
    int first_unstarted = slice.begin;
    if (is_first) {
      if (p.loads_early && takes_weights) first_unstarted = load_early(slice, weights, ring);
      follow_previous_kernel();
    }
#pragma unroll 1
    for (int panel = slice.begin; panel < slice.end; ++panel, ring.advance()) {
      if (GATHERED && starts_scale_batch(slice, panel)) gather.load_scales(p, tile, slice, panel, ring, lane);
      barrier_wait(ring.empty(), ring.parity ^ 1);  // the stage's last readers, in all blocks, are done
      if (takes_weights && panel >= first_unstarted) {
        weights.load(ring, panel == slice.begin);
        weights.advance();
      }
      if constexpr (GATHERED) {
        gather.load_tokens(p, tile, panel, ring);
      } else {
        load_tokens(p, tile, panel, ring);
      }
    }
  });
  if constexpr (GATHERED) wait_for_own_copies();
  if constexpr (MULTICAST > 1) {
    // Other blocks still signal our barriers, which must outlive that.
    for (int i = 0; i < STAGES; ++i, ring.advance()) barrier_wait(ring.empty(), ring.parity ^ 1);
  }
}
