// The loader, a job for one warpgroup: it announces the block's segments, and copies the listed rows into
// the stages. A masked row becomes zeros, and is not read.
#pragma once

#include "lists.cuh"

// Eight lanes copy four rows. Four of them hold where those rows start, and the others where the rows' tails
// do: their RoPE values, or their planar scales.
DEVICE int first_copied_row() { return thread_in_group() / 8 * 4; }
DEVICE int held_row() { return first_copied_row() + lane_index() % 4; }
DEVICE bool holds_tail() { return (kRope > 0 || kPlanar) && lane_index() % 8 >= 4; }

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
  const int position = first + held_row();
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

// ---- Copies. Under the tensor cores' traffic each shuffle takes long, so a tile's are all done at once.

using RowStart = u64;  // 0 for a masked row

DEVICE RowStart start_of(const Place& place, const u8* part, i64 outer_stride, i64 row_stride) {
  return place.outer == ~0u ? 0 : u64(part + place.outer * outer_stride + u32(place.row) * row_stride);
}

DEVICE RowStart start_of_key(const SparseParams& s, int list, const Place& place) {
  const bool is_first = !holds_tail();
  if constexpr (kPlanar) {
    return start_of(place, is_first ? s.latents[list] : s.scales[list], s.latent_page_strides[list],
                    is_first ? s.latent_row_strides[list] : 8);
  }
  return start_of(place, is_first ? s.latents[list] : s.ropes[list],
                  is_first ? s.latent_page_strides[list] : s.rope_page_strides[list],
                  is_first ? s.latent_row_strides[list] : s.rope_row_strides[list]);
}

DEVICE RowStart start_of_query(const SparseParams& s, int token) {
  const int head = first_row() + held_row();
  const bool is_first = !holds_tail();
  return start_of(head < s.heads ? Place{head, u32(token)} : Place{}, is_first ? s.q_latent : s.q_rope,
                  is_first ? s.q_latent_strides[0] : s.q_rope_strides[0],
                  is_first ? s.q_latent_strides[1] : s.q_rope_strides[1]);
}

// The starts of the four rows that a lane helps to copy, or of their tails.
struct LaneRows {
  RowStart starts[4];

  DEVICE LaneRows(RowStart own, bool tails) {
#pragma unroll
    for (int i = 0; i < 4; ++i) starts[i] = __shfl_sync(kAllLanes, own, 4 * tails + i, 8);
  }

  // Takes kBytes of each row, from `first_byte` on, to a run of chunks.
  template <int kBytes>
  DEVICE void copy(const SparseParams& s, u32 chunks, int first_byte = 0) const {
    const int unit = lane_index() % 8;
    const u32 upper = chunks + swizzled(first_copied_row(), unit);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u8* source = reinterpret_cast<const u8*>(starts[i]) + first_byte + 16 * unit;
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += 128) {
        const u32 destination = (upper ^ i * 16) + i * 128 + byte / 128 * kChunkBytes;
        if (byte + 128 > kBytes && byte + 16 * unit >= kBytes) continue;
        if constexpr (kKeyMajor) {
          copy_16_bytes(destination, source + byte, starts[i], s.cache_policy);
        } else {  // its stages also carry the queries
          copy_16_bytes(destination, source + byte, starts[i]);
        }
      }
    }
  }

  // A 656-byte row starts anywhere in a line of 128 bytes, and a copy that spans two lines is slower.
  // So each lane takes the units at its own place in the lines, and only the first copy spans two.
  DEVICE void copy_by_lines(const SparseParams& s, u32 chunks) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int first = lane_index() % 8 - int(starts[i] / 16 % 8);  // below 0, ahead of the row
      const u8* source = reinterpret_cast<const u8*>(starts[i]) + 16 * first;
      const u32 destination =
          chunks + swizzled(first_copied_row() + i, first & 7) + (first >> 3) * kChunkBytes;
#pragma unroll
      for (int line = 0; line < kLatentChunks; ++line) {
        const int own = line == 0 && first < 0 ? kLatentChunks : line;
        copy_16_bytes(destination + own * kChunkBytes, source + own * 128, starts[i], s.cache_policy);
      }
    }
  }
};

DEVICE void copy_8_bytes(u32 destination, const u8* source, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 8 : 0)
               : "memory");
}

DEVICE void fill(const SparseParams& s, RowStart own, const Stage& stage) {
  const LaneRows rows(own, false);
  stage.wait_until_free();

  const u8* held = reinterpret_cast<const u8*>(own);
  const u32 scales = stage.address() + kScalesOffset;
  if constexpr (kPlanar) {
    if (holds_tail()) copy_8_bytes(scales + 8 * held_row(), held, own);
    rows.copy<kPlanarFp8Bytes>(s, stage.address());
    rows.copy<128>(s, shared_address(planar_extras(stage).wide_values), kPlanarFp8Bytes);
  } else {
    kScaled ? rows.copy_by_lines(s, stage.address()) : rows.copy<kLatentBytes>(s, stage.address());
    if (kScaled && !holds_tail()) copy_16_bytes(scales + 16 * held_row(), held + kLatentBytes, own);
    if constexpr (kRope > 0) LaneRows(own, true).copy<kRopeBytes>(s, stage.address() + kTailOffset);
  }

  const u32 listed = __ballot_sync(kAllLanes, own != 0);  // has each row's bit twice
  if (lane_index() == 0) listed_bits(stage)[warp_in_group()] = __byte_perm(listed >> 4, 0, 0x20);
  // Holds the barrier open until this thread's copies have landed.
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(stage.loaded()) : "memory");
  warp_arrive(stage.loaded());
}

// ---- Prefetches

// A list is short, so the scorer would lose much of its time if it waited for memory at each new token.
DEVICE void prefetch_queries(const SparseParams& s, int token) {
  constexpr int kLines = kLatent * 2 / 128;
  const int rows = min(kRows, s.heads - first_row());
  const auto prefetch = [&](const u8* part, const i64(&strides)[2], int row) {
    prefetch_line(part + token * strides[0] + (first_row() + row) * strides[1]);
  };
#pragma unroll 1
  for (int line = thread_in_group(); line < rows * kLines; line += kGroupThreads) {
    prefetch(s.q_latent + line % kLines * 128, s.q_latent_strides, line / kLines);
  }
  if (kRope > 0 && thread_in_group() < rows) prefetch(s.q_rope, s.q_rope_strides, thread_in_group());
}

// While the kernel ahead still runs, and may yet write any of them, the block's first entries and queries are
// sent to L2. The lists are taken to be full.
DEVICE void prefetch_first_piece(const SparseParams& s) {
  const int token = blockIdx.y / s.splits, role = warp_index() / kGroupWarps;
  if (role == 0) return prefetch_queries(s, token);
  if (role > 1) return;
  const Segment segment = cut_piece(s, blockIdx.y, token, s.widths[0], kHasExtra ? s.widths[1] : 0, 0);
  constexpr int kEntriesInLine = 16, kLinesInTile = kTile / kEntriesInLine;
  const int tile = thread_in_group() / kLinesInTile;
  const auto [list, first, length] = ListTile(segment, segment.first_tile + tile);
  const int position = first + thread_in_group() % kLinesInTile * kEntriesInLine;
  if (tile >= segment.tiles || position >= length) return;
  const i64 entry = token * s.index_strides[list] + position;
  prefetch_line(static_cast<const u32*>(s.indices[list]) + (s.indices_are_int64[list] ? 2 * entry : entry));
}

// Unless it depends on memory, this too need not wait for the kernel ahead.
DEVICE void announce_first_piece(const SparseParams& s) {
  if (s.lengths[0] || (kHasExtra && s.lengths[1]) || (kHasTables && s.request_ids))
    wait_for_previous_kernel();
  if (threadIdx.x == 0) announce_segment(0, segment_of_turn(s, 0));
}

// The loader's walk over the block's stages. It looks one ahead, so that a tile's entries are read while the
// tile before it is copied.
struct ListWalk {
  Entry next;
  int tiles_left = -1;  // in the open segment, after `next`; -1 once the block has no more
  u32 opened = 0;

  ListWalk() = default;
  DEVICE explicit ListWalk(const SparseParams& s) : tiles_left(0) { look_ahead(s); }
  DEVICE bool is_done() const { return tiles_left < 0; }

  // Call it before the stage's copies: a load issued after them would queue behind them.
  DEVICE RowStart take(const SparseParams& s) {
    RowStart start;
    if (kQueriesUseStage && tiles_left == segment().tiles) {
      start = start_of_query(s, segment().first_token);
    } else {
      const int list = ListTile(segment(), next_tile()).list;
      start = start_of_key(s, list, place_of_entry(s, segment(), list, next));
    }
    asm volatile("" : "+l"(start));  // frees `next`, so that the load below needs no move that waits for it
    look_ahead(s);
    return start;
  }

 private:
  DEVICE const Segment& segment() const { return segment_at(opened - 1); }
  DEVICE int next_tile() const { return segment().first_tile + segment().tiles - 1 - tiles_left; }

  DEVICE void look_ahead(const SparseParams& s) {
    if (tiles_left == 0) {
      if (thread_in_group() == 0 && opened > 0) announce_segment(opened, segment_of_turn(s, opened));
      __syncwarp();
      tiles_left = wait_for_segment(opened++).tiles;
      if (tiles_left == 0) {
        tiles_left = -1;
        return;
      }
      if constexpr (kQueriesUseStage) return;
      if (opened > 1) prefetch_queries(s, segment().first_token);
    }
    --tiles_left;
    next = own_entry(s, segment(), next_tile());
  }
};
