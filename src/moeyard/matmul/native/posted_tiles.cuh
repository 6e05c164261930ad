// How the producer tells the consumers its tiles. It runs ahead of them, while they would leave the tensor
// cores idle for the 1,000 clocks that finding one takes. A tile may be read once its first panel has
// arrived.
#pragma once

#include "tiles.cuh"

// A tile takes two words, since the tallest leave little shared memory. The fields' widths follow from
// MAX_ROWS, MAX_EXPERTS and MAX_N on the host.
class TileSlots {
 public:
  DEVICE void post(const Tile& tile) const {
    const u32 rows = tile.first_token << kTokenBits | tile.tokens - 1;
    const u32 weights = (2 * tile.first_strip + tile.starts_halfway) << kExpertBits | tile.expert;
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address()), "r"(rows), "r"(weights) : "memory");
  }

  DEVICE Tile read(const Params& p) const {
    u32 rows, weights;
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(rows), "=r"(weights) : "r"(address()) : "memory");
    if constexpr (kSteps > 1 || TOKEN_MAJOR_COLUMNS) rows = as_uniform(rows);
    const int expert = weights % (1 << kExpertBits), halves = weights >> kExpertBits;
    return {expert,
            group_of(p, expert),
            int(rows >> kTokenBits),
            int(rows % (1 << kTokenBits) + 1),
            halves / 2,
            (kHasHalfStrip || kHasHalfPair) && halves % 2};
  }

  DEVICE void advance() {
    if (++slot == kTileSlots) slot = 0;
  }

 private:
  static constexpr int kTokenBits = 8, kExpertBits = 10;
  static_assert(TOKENS <= 1 << kTokenBits && MAX_EXPERTS <= 1 << kExpertBits);

  DEVICE u32 address() const { return shared_at(kTilesAt + 8 * slot); }

  int slot = 0;
};

template <class Work>
DEVICE void for_each_posted_tile(const Params& p, Work work) {
  const u32 tiles = count_tiles</*kByWarp=*/true>(p);
  const Walk walk(tiles);
  TileSlots slots;
  for (u32 index = walk.first(); index < tiles; index += walk.step()) {
    work(slots, /*is_first=*/index < walk.step());
    slots.advance();
  }
}
