// Where a tile's weights lie, and the copies that bring one panel of each strip to a stage.
#pragma once

#include "tiles.cuh"

// A place counts the panels of all strips, one strip after another.
DEVICE const u8* elements_at(const u8* weights, u64 place) { return weights + place * kPanelBytes; }
DEVICE const float* scales_at(const float* scales, u64 place) { return scales + place * SCALES_BESIDE_PANEL; }
DEVICE const u8* row_tops_of(const u8* tops, u64 strip) { return tops + strip * kStripRows; }

// Walks along K. One thread issues all of a ring's copies, and if it worked out each address anew, it could
// not keep up with memory.
class WeightPanels {
 public:
  DEVICE WeightPanels(const Params& params, const Tile& tile, int first) : p(params), tile(tile) {
    const int panel = first < p.weight_panels ? first : first - p.weight_panels;
    left_in_plane = p.weight_panels - panel;
#pragma unroll
    for (int strip = 0; strip < kTileStrips; ++strip)
      places[strip] = weight_strip(p, tile, strip) * p.weight_panels + panel;
  }

  // The tokens' second plane meets the same weights again.
  DEVICE void advance() {
    const int step = --left_in_plane == 0 ? 1 - p.weight_panels : 1;
#pragma unroll
    for (u32& place : places) place += step;
  }

  // Tells the stage's barrier to expect the tokens too.
  DEVICE void load(const Ring& ring, bool is_first) const {
    const bool with_tops = is_first && !TOKEN_MAJOR_COLUMNS;
    // A gathering warp walks with all its lanes, so that the addresses stay in uniform registers.
    if (!GATHERED || elect_one()) {
      barrier_expect(ring.full(), (GATHERED ? 0 : kBoxes * 128 * tile.width()) +
                                      kTileColumns * kPanelBytes / kStripRows +
                                      kTileStrips * !kHasScaleWarp * kBesideBytes +
                                      with_tops * (kTileStrips - kHasHalfPair) * kStripRows);
#pragma unroll
      for (int strip = 0; strip < kTileStrips; ++strip) load_elements(ring, strip);
      if constexpr (!kHasScaleWarp) load_scales(ring);
      if (with_tops) load_row_tops(ring);
    }
    if constexpr (GATHERED) __syncwarp();  // or the assembler takes the warp to have diverged
  }

  // The caller has told the stage's barrier to expect these bytes.
  DEVICE void load_scales(const Ring& ring) const {
#pragma unroll
    for (int strip = 0; strip < (kScalesBeside ? kTileStrips : 0); ++strip)
      bulk_load(ring.strip_scales(strip), scales_at(p.weight_scales, places[strip]), kBesideBytes,
                ring.full());
  }

 private:
  DEVICE void load_elements(const Ring& ring, int strip) const {
    const auto copy = [&](int to, int from, int bytes) {
      bulk_load(ring.strip(strip) + to, elements_at(p.weights, places[strip]) + from, bytes, ring.full(),
                p.weight_policy);
    };
    if (kHasHalfPair && strip >= 2) {
      // Either half of a panel lands where the first would, so the consumers read every tile alike.
      constexpr int kElements = kElementBytes / 2, kScales = kPanelBytes / 2 - kElements;
      copy(0, tile.starts_halfway * kElements, kElements);
      if constexpr (kScales > 0) copy(kElementBytes, kElementBytes + tile.starts_halfway * kScales, kScales);
    } else {
      const int skipped = kHasHalfStrip && strip == 0 && tile.starts_halfway ? kPanelBytes / 2 : 0;
      const bool is_half = kHasHalfStrip && strip == (tile.starts_halfway ? 0 : kTileStrips - 1);
      copy(skipped, skipped, is_half ? kPanelBytes / 2 : kPanelBytes);
    }
  }

  DEVICE void load_row_tops(const Ring& ring) const {
#pragma unroll
    for (int strip = 0; strip < kTileStrips; ++strip) {
      const int rows = kHasHalfPair && strip >= 2 ? kStripRows / 2 : kStripRows;
      const int skipped = rows < kStripRows && tile.starts_halfway ? rows : 0;
      bulk_load(ring.row_tops(strip), row_tops_of(p.row_tops, weight_strip(p, tile, strip)) + skipped, rows,
                ring.full());
    }
  }

  const Params& p;
  const Tile& tile;
  u32 places[kTileStrips];  // of each strip's panel, among all of the weight's
  int left_in_plane;
};
