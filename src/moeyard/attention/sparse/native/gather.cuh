// The loader, a job for one warpgroup: it announces the block's segments, and copies the listed rows into
// the stages. Lanes r and r + 16 of a warp look after one row. A masked row becomes zeros, and is not read.
#pragma once

#include "lists.cuh"

// Where a tile lies in a token's lists.
struct ListTile {
  int list, first, length;

  DEVICE ListTile(const Segment& segment, int tile) {
    const int first_tiles = ceil_div<u32>(segment.length, kTile);
    list = kHasExtra && tile >= first_tiles;
    first = (list ? tile - first_tiles : tile) * kTile;
    length = list ? extra_length(segment) : segment.length;
  }
};

// An entry as it is stored. It is not checked yet, so that nothing waits for its load.
struct Entry {
  u32 low = ~0u, high = 0;
};

DEVICE Entry load_entry(const void* entries, bool is_int64, i64 position) {
  const u32* words = static_cast<const u32*>(entries) + (is_int64 ? 2 * position : position);
  return {words[0], is_int64 ? words[1] : 0};
}

DEVICE Entry own_entry(const SparseParams& s, const Segment& segment, int tile) {
  const auto [list, first, length] = ListTile(segment, tile);
  const int position = first + own_row();
  if (position >= length) return {};
  return load_entry(s.indices[list], s.indices_are_int64[list],
                    segment.first_token * s.index_strides[list] + position);
}

// The page is ~0 for a masked entry.
DEVICE Place place_of_entry(const SparseParams& s, const Segment& segment, int list, Entry entry) {
  if (entry.high || entry.low >= s.index_ends[list]) return {};
  const u32 page = list ? entry.low / kExtraPageSize : entry.low / kPageSize;
  const int row = entry.low - page * (list ? kExtraPageSize : kPageSize);
  if (!kHasTables || !s.tables[list]) return {row, page};
  const Entry listed =
      load_entry(s.tables[list], s.tables_are_int64[list], segment.request * s.table_strides[list] + page);
  return {row, listed.high || listed.low >= s.pages[list] ? ~0u : listed.low};
}

DEVICE void copy_8_bytes(u32 destination, const u8* source, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 8 : 0)
               : "memory");
}

DEVICE void gather_keys(const SparseParams& s, int list, const Place& place, const Stage& stage) {
  const Params p = as_dense(s);
  const bool present = place.outer != ~0u;
  const u32 page = present ? place.outer : 0, present_rows = __ballot_sync(kAllLanes, present);
  if (lane_index() == 0) listed_bits(stage)[warp_in_group()] = present_rows;
  const i64 page_start = page * s.latent_page_strides[list];
  const u8* latent = s.latents[list] + page_start + place.row * s.latent_row_strides[list];
  if constexpr (kPlanar) {
    if (lane_index() < 16) {
      copy_8_bytes(stage.address() + kScalesOffset + 8 * own_row(),
                   s.scales[list] + page_start + 8 * place.row, present);
    }
    gather_part<256>(p, stage.address(), latent, present_rows);
    gather_part<128>(p, stage.address() + 2 * kChunkBytes, latent + 256, present_rows);
    gather_part<64>(p, stage.address() + 3 * kChunkBytes, latent + 384, present_rows);
    gather_part<128>(p, shared_address(planar_extras(stage).wide_values), latent + kPlanarFp8Bytes,
                     present_rows);
  } else {
    if constexpr (kRope > 0) {
      const u8* rope =
          s.ropes[list] + page * s.rope_page_strides[list] + place.row * s.rope_row_strides[list];
      gather_part<kRopeBytes>(p, stage.address() + kTailOffset, rope, present_rows);
    }
    if (kScaled && lane_index() < 16) {
      copy_16_bytes(stage.address() + kScalesOffset + 16 * own_row(), latent + kLatentBytes, present);
    }
    gather_part<kLatentBytes>(p, stage.address(), latent, present_rows);
  }
  // Holds the barrier open until this thread's copies have landed.
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(stage.loaded()) : "memory");
  warp_arrive(stage.loaded());
}

// A list is short, so the scorer would lose much of its time if it waited for memory at each new token.
DEVICE void prefetch_queries(const SparseParams& s, int token) {
  constexpr int kLines = kLatent * 2 / 128;
  const int rows = min(kRows, s.heads - first_row());
  const auto prefetch = [&](const u8* part, const i64(&strides)[2], int row) {
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(part + token * strides[0] + (first_row() + row) * strides[1]));
  };
#pragma unroll 1
  for (int line = thread_in_group(); line < rows * kLines; line += kGroupThreads) {
    prefetch(s.q_latent + line % kLines * 128, s.q_latent_strides, line / kLines);
  }
  if (kRope > 0 && thread_in_group() < rows) prefetch(s.q_rope, s.q_rope_strides, thread_in_group());
}

// It looks one stage ahead, so that a tile's entries are read while the tile before it is copied.
struct ListLoader {
  Entry next;
  int tiles_left = 0;  // in the open segment, after `next`; -1 once the block has no more
  u32 opened = 0;

  DEVICE bool is_done() const { return tiles_left < 0; }

  DEVICE void fill(const SparseParams& s, const Stage& stage) {
    if (is_done()) return;
    if (kQueriesUseStage && tiles_left == segment().tiles) {
      const Params p = as_dense(s);
      const Place place = place_of_queries(p, segment());
      look_ahead(s);
      stage.wait_until_free();
      return gather_queries(p, place, stage);
    }
    const int list = ListTile(segment(), next_tile()).list;
    const Place place = place_of_entry(s, segment(), list, next);
    look_ahead(s);  // a load issued after the copies would queue behind them
    stage.wait_until_free();
    // Past what saturates memory, more requests only give the SMs unequal shares of it.
    if (kInFlight < kStages && stage.count >= kInFlight) Stage{stage.count - kInFlight}.wait_until_loaded();
    gather_keys(s, list, place, stage);
  }

  DEVICE void look_ahead(const SparseParams& s) {
    if (tiles_left == 0) {
      if (thread_in_group() == 0) announce_segment(opened, segment_of_turn(s, opened));
      __syncwarp();
      tiles_left = wait_for_segment(opened++).tiles;
      if (tiles_left == 0) {
        tiles_left = -1;
        return;
      }
      if constexpr (kQueriesUseStage) return;
      prefetch_queries(s, segment().first_token);
    }
    --tiles_left;
    next = own_entry(s, segment(), next_tile());
  }

  // Rows past the last head become zeros.
  DEVICE static void gather_queries(const Params& p, const Place& place, const Stage& stage) {
    gather_tile(p, place.row < p.heads ? place : Place{}, true, stage);
  }

 private:
  DEVICE const Segment& segment() const { return segment_at(opened - 1); }
  DEVICE int next_tile() const { return segment().first_tile + segment().tiles - 1 - tiles_left; }
};
