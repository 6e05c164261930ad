// The producers, which keep each K group's ring full of weight panels and tokens.
#pragma once

#include "scale_producer.cuh"

// Runs before the previous kernel has ended. That kernel may yet write these bytes, so they go to L2 only.
DEVICE void prefetch_weights(const Params& p, const Slice& slice, int lane) {
  Tile tile;
  if (!find_tile(p, blockIdx.x / kClusterSize, tile)) return;
  if (tile.first_token > (kGrouped ? expert_table()[tile.expert].begin : 0)) return;  // another block does it
  const int panels = min(min(slice.end, p.weight_panels) - slice.begin, p.prefetch_panels);
  for (int i = lane; i < panels * kTileStrips; i += 32) {
    const i64 panel =
        weight_strip(p, tile, i % kTileStrips) * p.weight_panels + slice.begin + i / kTileStrips;
    bulk_prefetch_l2(p.weights + panel * kPanelBytes, kPanelBytes);
  }
  // The first panel waits for these few bytes too.
  if (lane < kTileStrips) {
    const i64 strip = weight_strip(p, tile, lane);
    bulk_prefetch_l2(p.row_tops + strip * kStripRows, kStripRows);
    if constexpr (kScalesBeside) {
      const float* scales = p.weight_scales + (strip * p.weight_panels + slice.begin) * SCALES_BESIDE_PANEL;
      bulk_prefetch_l2(scales, (slice.end - slice.begin) * kBesideBytes);
    }
  }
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

// Either half of a panel lands where the first would, so the consumers read every tile alike.
DEVICE void load_half_panel(const Params& p, u32 destination, const u8* source, bool is_second, u32 barrier) {
  constexpr int kElements = kElementBytes / 2, kScales = kPanelBytes / 2 - kElements;
  bulk_load(destination, source + is_second * kElements, kElements, barrier, p.weight_policy);
  if constexpr (kScales > 0) {
    bulk_load(destination + kElementBytes, source + kElementBytes + is_second * kScales, kScales, barrier,
              p.weight_policy);
  }
}

DEVICE void load_weights(const Params& p, const Tile& tile, int panel, bool with_tops, const Ring& ring) {
  const int weight_panel = panel < p.weight_panels ? panel : panel - p.weight_panels;
  barrier_expect(ring.full(), (GATHERED ? 0 : kBoxes * 128 * tile.width()) +
                                  kTileColumns * kPanelBytes / kStripRows +
                                  kTileStrips * !kHasScaleWarp * kBesideBytes +
                                  with_tops * (kTileStrips - kHasHalfPair) * kStripRows);
#pragma unroll
  for (int strip = 0; strip < kTileStrips; ++strip) {
    const i64 index = weight_strip(p, tile, strip);
    const u8* source = p.weights + (index * p.weight_panels + weight_panel) * kPanelBytes;
    const u8* tops = p.row_tops + index * kStripRows;
    if (kHasHalfPair && strip >= 2) {
      constexpr int kHalfRows = kStripRows / 2;
      load_half_panel(p, ring.strip(strip), source, tile.starts_halfway, ring.full());
      if (with_tops)
        bulk_load(ring.row_tops(strip), tops + tile.starts_halfway * kHalfRows, kHalfRows, ring.full());
      continue;
    }
    const int skipped = kHasHalfStrip && strip == 0 && tile.starts_halfway ? kPanelBytes / 2 : 0;
    const bool is_half = kHasHalfStrip && strip == (tile.starts_halfway ? 0 : kTileStrips - 1);
    bulk_load(ring.strip(strip) + skipped, source + skipped, is_half ? kPanelBytes / 2 : kPanelBytes,
              ring.full(), p.weight_policy);
    if (with_tops) bulk_load(ring.row_tops(strip), tops, kStripRows, ring.full());
  }
  if constexpr (!kHasScaleWarp) load_weight_scales(p, tile, weight_panel, ring);
}

// Called by one lane, or with GATHERED by all of the ring's warps.
DEVICE void produce(const Params& p, int k_group, int warp, int lane) {
  const Slice slice(p, k_group);
  Ring ring(k_group);
  for_each_tile(p, [&](const Tile& tile) {
    const Gather gather(p, tile, warp, lane);
    for (int panel = slice.begin; panel < slice.end; ++panel, ring.advance()) {
      if (GATHERED && starts_scale_batch(slice, panel)) gather.load_scales(p, tile, slice, panel, ring, lane);
      barrier_wait(ring.empty(), ring.parity ^ 1);  // the stage's last readers, in all blocks, are done
      if (!GATHERED || (warp == 0 && elect_one()))
        load_weights(p, tile, panel, panel == slice.begin && !TOKEN_MAJOR_COLUMNS, ring);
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
