// The loader, a job for one warpgroup: it walks the block's share, announces its segments and fills the
// stages.
#pragma once

#include "pipeline.cuh"

// With a 16-bit cache the queries have the shape of a tile, and travel through a stage ahead of the keys.
constexpr bool kQueriesUseStage = !kByteCache;

// Without `present` it writes zeros and reads nothing.
DEVICE void copy_16_bytes(u32 destination, const u8* source, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

// Copies kBytes of each of the warp's 16 rows into chunks. Lanes r and r + 16 hold row r's address.
template <int kBytes>
DEVICE void gather_part(u32 chunks, const u8* own_row, u32 present_rows) {
  constexpr int kLanesInRow = kBytes >= 256 ? 16 : kBytes / 16, kRowsAtOnce = 32 / kLanesInRow;
  const int unit = lane_index() % kLanesInRow;
  chunks += warp_in_group() * 16 * 128 + unit / 8 * kChunkBytes;
#pragma unroll 2
  for (int row = lane_index() / kLanesInRow; row < 16; row += kRowsAtOnce) {
    const u8* source = reinterpret_cast<const u8*>(__shfl_sync(kAllLanes, u64(own_row), row)) + 16 * unit;
#pragma unroll
    for (int offset = 0; offset < kBytes; offset += 256) {
      copy_16_bytes(chunks + swizzled(row, unit % 8) + offset / 128 * kChunkBytes, source + offset,
                    present_rows >> row & 1);
    }
  }
}

DEVICE int own_row() { return 16 * warp_in_group() + lane_index() % 16; }

DEVICE void gather_rows(const Stage& stage, const u8* latent, const u8* rope, bool present) {
  const u32 present_rows = __ballot_sync(kAllLanes, present);
  gather_part<kLatentBytes>(stage.address(), latent, present_rows);
  if constexpr (kRope > 0) gather_part<kRopeBytes>(stage.address() + kTailOffset, rope, present_rows);
  if (kScaled && lane_index() < 16) {
    copy_16_bytes(stage.address() + kScalesOffset + 16 * own_row(), latent + kLatentBytes, present);
  }
  // Holds the barrier open until this thread's copies have landed.
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(stage.loaded()) : "memory");
  warp_arrive(stage.loaded());
}

// Where this thread's part of a stage comes from: its own row when gathering, and otherwise the first row.
struct Place {
  enum Kind { kNothing, kQueries, kKeys } kind;
  int row;    // in the page; or the head
  i64 outer;  // the page as the table has it, so that nothing waits for that load yet; or the query token

  DEVICE bool is_present(const Params& p) const {
    return u64(outer) < u64(kind == kKeys ? p.pages : p.tokens);
  }
};

DEVICE Place place_of_queries(const Params& p, const Segment& segment) {
  if (own_row() >= segment.live_rows(p)) return {Place::kQueries, 0, -1};
  const QueryRow row(p, first_row() + own_row());
  return {Place::kQueries, row.head, segment.first_token + row.query};
}

DEVICE Place place_of_keys(const Params& p, const Segment& segment, int tile) {
  const int position = kGather ? segment.tile_start(tile) + own_row() : tile * kTile;
  if (position < tile * kTile || position >= segment.length) return {Place::kKeys, 0, -1};
  const int column = u32(position) / u32(p.page_size);
  const int row = (kGather ? position : segment.tile_start(tile)) - column * p.page_size;
  return {
      Place::kKeys, row,
      load_index(p.table, p.table_is_int64, segment.request * p.table_stride + segment.table_start + column)};
}

DEVICE void gather_tile(const Params& p, const Place& place, const Stage& stage) {
  const bool present = place.is_present(p);
  const int outer = present ? place.outer : 0;
  const auto row_of = [&](const u8* base, const i64(&strides)[2]) {
    return base + outer * strides[0] + place.row * strides[1];
  };
  const bool queries = kQueriesUseStage && (!kGather || place.kind == Place::kQueries);
  gather_rows(stage,
              queries ? row_of(p.q_latent, p.q_latent_strides) : row_of(p.kv_latent, p.kv_latent_strides),
              queries ? row_of(p.q_rope, p.q_rope_strides) : row_of(p.kv_rope, p.kv_rope_strides), present);
}

// A tile is a list of boxes, dealt out to the loader warps of the cluster. Box b lands in chunk b.
template <class Copy>
DEVICE void for_own_boxes(const Params& p, Copy copy) {
  constexpr int kBoxes = kLatentChunks + (kRope > 0) + kScaled;
#pragma unroll 1
  for (int box = warp_in_group() * kCluster + blockIdx.x % kCluster; box < kBoxes;
       box += kGroupWarps * kCluster) {
    const bool is_latent = box < kLatentChunks;
    copy(box, (&p.latent_map)[is_latent ? 0 : box - kLatentChunks + 1], is_latent ? 128 * box : 0);
  }
}

// The copy engine writes zeros for tokens before the start of the page, and for pages outside the cache.
DEVICE void copy_tile(const Params& p, const Place& place, const Stage& stage) {
  constexpr int kTileBytes = (kLatentChunks + (kRope > 0)) * kChunkBytes + kScalesBytes;
  const int page = place.is_present(p) ? place.outer : -1;
  if (elect_one()) {
    barrier_expect(stage.loaded(), kTileBytes / kGroupWarps);
    for_own_boxes(p, [&](int box, const TensorMap& map, int byte) {
      const u32 chunk = stage.address() + box * kChunkBytes;
      if constexpr (kCluster > 1) {
        tensor_load_multicast(chunk, map, byte, place.row, page, stage.loaded(), (1 << kCluster) - 1);
      } else {
        tensor_load(chunk, map, byte, place.row, page, stage.loaded(), p.cache_policy);
      }
    });
  }
  __syncwarp();
}

DEVICE void prefetch_tile(const Params& p, const Place& place) {
  if (place.is_present(p) && elect_one()) {
    for_own_boxes(p, [&](int, const TensorMap& map, int byte) {
      asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(byte),
                   "r"(place.row), "r"(int(place.outer)));
    });
  }
  __syncwarp();
}

// It looks one stage ahead, so that the block table is read while a copy is under way.
struct Loader {
  Place next;
  int tiles_left = 0;  // in the open segment
  u32 opened = 0;

  DEVICE void start(const Params& p) { next = look_ahead(p); }

  DEVICE bool is_done() const { return next.kind == Place::kNothing; }

  DEVICE void fill(const Params& p, const Stage& stage) {
    if (is_done()) return;
    const Place place = next;
    next = look_ahead(p);
    stage.wait_until_free();
    if (kGather || (kQueriesUseStage && place.kind == Place::kQueries)) {
      gather_tile(p, place, stage);
    } else {
      copy_tile(p, place, stage);
    }
    if (PREFETCH && !kGather && next.kind == Place::kKeys) prefetch_tile(p, next);
  }

 private:
  DEVICE Place look_ahead(const Params& p) {
    if (tiles_left == 0) {
      Share& share = pipeline().scan.share;
      if (thread_in_group() == 0) {
        announce_segment(opened, share.units ? take_segment(p, share, blockIdx.x == 0) : Segment{});
      }
      __syncwarp();
      const Segment& segment = wait_for_segment(opened++);
      tiles_left = segment.tiles;
      if (tiles_left == 0) return {Place::kNothing, 0, -1};
      if constexpr (kQueriesUseStage) return place_of_queries(p, segment);
    }
    const Segment& segment = pipeline().segments[(opened - 1) % kSegmentRing];
    return place_of_keys(p, segment, segment.first_tile + segment.tiles - tiles_left--);
  }
};
