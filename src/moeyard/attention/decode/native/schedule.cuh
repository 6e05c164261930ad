// Split-KV: numbers the batch's key tiles in order, and cuts them into equal parts. Each block finds its own.
#pragma once

#include "requests.cuh"
#include "shape.cuh"

// A request's keys. They are dealt out in units of `span` tiles. An empty request counts as one tile.
struct Context {
  int table_start = 0;  // in a flat table
  int length, tiles, span, units;

  DEVICE Context(const Params& p, int request) {
    // The last keys, which no query of a group sees. Fixed splits keep them, to cut by the length alone.
    int unseen = 0;
    if constexpr (kQueryGroups) {
      const QueryGroup group = p.groups[request];
      request = group.request;
      if (kEvenSplit && p.causal) unseen = max(group.remaining - p.max_queries, 0);
    }
    int listed = p.table_length;
    if (p.table_indptr) {
      const Range pages = range_of(p.table_indptr, p.table_indptr_is_int64, request, p.table_length);
      table_start = pages.start, listed = pages.count;
    }
    length = clamp<i64>(load_index(p.seq_lens, p.seq_lens_is_int64, request), 0, listed * kPageSize);
    units = tiles = max(ceil_div<u32>(kQueryGroups ? max(length - unseen, 0) : length, kTile), 1u);
    span = 1;
    if constexpr (!kEvenSplit) {
      span = ceil_div<u32>(tiles, p.most_pieces);
      if (p.least_span) span = max(p.least_span, 1 << (32 - __clz(span - 1)));
      units = ceil_div<u32>(tiles, span);
    }
  }
};

// A run of units that starts at unit `unit` of request `request`.
struct Share {
  int request, unit, units;
  int lead;  // empty units ahead of each further request, which stand for its cost
};

struct Scan {
  int warp_totals[kThreads / 32];
  Share share;
};

// Each thread counts the units of a run of requests.
DEVICE Range own_requests(const Params& p) {
  const int each = ceil_div<u32>(request_count(p), kThreads), first = thread_index() * each;
  return {first, min(each, request_count(p) - first)};
}

DEVICE int own_units(const Params& p) {
  const auto [first, count] = own_requests(p);
  int units = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) units += Context(p, first + i).units;
  return units;
}

// How many parts equal requests use. For groups it is `aligned_parts` of splits.py.
DEVICE int equal_parts(const Params& p) {
  if constexpr (!kQueryGroups) return p.equal_parts;
  const u32 count = request_count(p), most = p.parts;
  const u32 aligned = count <= most ? most / count * count : ceil_div(count, ceil_div(count, most));
  return 25 * aligned >= 24 * most ? aligned : most;
}

// Called by the whole block. Leaves its share in `scan`, and says whether it has one.
DEVICE bool find_share(const Params& p, int own, Scan& scan) {
  if (kQueryGroups && request_count(p) == 0) return false;
  int through = own;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, through, step);
    if (lane_index() >= step) through += below;
  }
  if (lane_index() == 31) scan.warp_totals[thread_index() / 32] = through;
  __syncthreads();  // the warps' totals are written
  const int warp_total = lane_index() < kThreads / 32 ? scan.warp_totals[lane_index()] : 0;
  u32 total = __reduce_add_sync(kAllLanes, warp_total);
  through += __reduce_add_sync(kAllLanes, lane_index() < thread_index() / 32 ? warp_total : 0);

  // Equal requests give every part the same number of them. Unequal ones are charged for, or a part with
  // many short ones would end last.
  const bool are_equal = total == u32(Context(p, 0).units) * request_count(p);
  const int lead = are_equal ? 0 : p.request_cost;
  auto [request, count] = own_requests(p);
  const int before = through - own + lead * request;
  total += lead * request_count(p);

  // With no more parts than units, none is empty, and so a request's pieces have consecutive numbers.
  const u32 part = blockIdx.y, parts = min(u32(are_equal ? equal_parts(p) : p.parts), total);
  if (part >= parts) return false;
  const auto cut = [&](u32 index) -> int { return total / parts * index + total % parts * index / parts; };
  int unit = cut(part) - before;
  if (unit >= 0 && unit < own + lead * count) {
#pragma unroll 1
    for (; count > 1; --count, ++request) {
      const int units = lead + Context(p, request).units;
      if (unit < units) break;
      unit -= units;
    }
    scan.share = {request, max(unit - lead, 0), cut(part + 1) - cut(part) - max(lead - unit, 0), lead};
  }
  __syncthreads();  // the one thread that holds the cut has written it
  return true;
}

// The query-major scorer rounds a tile differently if it masks it. So with fixed splits, a group masks the
// tiles that its whole request would, and the bits do not depend on the groups' size.
#define MASKS_AS_REQUEST (QUERY_GROUPS && QUERY_MAJOR && !EVEN_SPLIT)

// The tiles of one request that a block reduces to one result. No tiles means that the share is done.
struct alignas(MASKS_AS_REQUEST ? 4 : 16) Segment {  // shared memory has no room to pad a ninth field
  int tiles, first_tile, length, request, table_start;
  int first_token, queries;  // a group's queries count on to the end of its request
  int slot;                  // of the scratch memory, or -1 if the segment is the whole request
#if MASKS_AS_REQUEST
  int earlier;
#else
  static constexpr int earlier = 0;
#endif

  DEVICE bool is_whole() const { return slot < 0; }

  // A last tile is moved back to end where the keys end, so that it never reads unused memory.
  DEVICE int tile_start(int tile) const { return min(tile * kTile, length - kTile); }

  DEVICE int keys_seen(const Params& p, int query) const {
    return p.causal ? min(length, length - queries + 1 + query) : length;
  }

  DEVICE bool needs_mask(const Params& p, int tile) const {
    return (tile + 1) * kTile > keys_seen(p, -earlier);
  }

  DEVICE float value_scale(const Params& p) const {
    return p.kv_scale ? p.kv_scale[request * p.kv_scale_stride] : 1.f;
  }

  DEVICE float logit_scale(const Params& p) const {
    return p.log2_scale * value_scale(p) * (p.q_scale ? p.q_scale[request * p.q_scale_stride] : 1.f);
  }

  // Below, `row` counts from the block's first.
  DEVICE int live_rows(const Params& p) const {
    return (kQueryGroups ? min(queries, p.max_queries) : queries) * p.heads - first_row();
  }

  DEVICE i64 scratch_row(const Params& p, int row) const {
    return i64(slot) * (p.max_queries * p.heads) + first_row() + row;
  }

  DEVICE float2* stats(const Params& p, int row) const {
    return p.partial_stats + scratch_row(p, row) * kValueGroups;
  }

  DEVICE u8* result_row(const Params& p, int row) const {
    if (!is_whole()) return p.partials + scratch_row(p, row) * (2 * kLatent);
    return p.out + QueryRow(p, first_row() + row).offset(first_token, p.out_strides);
  }

  DEVICE void store_lse(const Params& p, int row, float log2_lse) const {
    if (is_whole()) {
      p.lse[i64(first_token) * p.heads + first_row() + row] = log2_lse * kLn2;
    } else {
#pragma unroll
      for (int group = 0; group < kValueGroups; ++group) stats(p, row)[group].x = log2_lse;
    }
  }

  DEVICE void store_partial_scale(const Params& p, int row, int group, float scale) const {
    stats(p, row)[group].y = scale;
  }
};

// Takes the next segment off the front of `share`. If `announce`, tells the merge kernel where it goes.
DEVICE Segment take_segment(const Params& p, Share& share, bool announce) {
  if (share.units <= 0) return {};
  const int request = share.request, unit = share.unit;
  const Context context(p, request);
  const int units = !kEvenSplit ? 1 : min(share.units, context.units - unit);
  const bool opens = unit == 0, closes = unit + units == context.units;
  share.request += closes;
  share.unit = closes ? 0 : unit + units;
  share.units -= units + (kEvenSplit ? share.lead : 0);
  const int piece = !kEvenSplit ? request * p.most_pieces + unit : blockIdx.y;
  if (announce && opens) p.pieces[request].x = piece;
  if (announce && closes) p.pieces[request].y = piece;

  // Under the even split a block may close one request and open another, so it has two slots.
  const int slot = opens && closes ? -1 : piece + (opens && kEvenSplit ? p.parts : 0);
  const int first_tile = unit * context.span;
  const int tiles = min(units * context.span, context.tiles - first_tile);
#if QUERY_GROUPS
  const QueryGroup group = p.groups[request];
  Segment segment = {tiles, first_tile, context.length, group.request, context.table_start};
  segment.first_token = group.first_token, segment.queries = group.remaining, segment.slot = slot;
#if MASKS_AS_REQUEST
  segment.earlier = group.earlier;
#endif
  return segment;
#else
  const Range queries = queries_of(p, request);
  return {tiles,         first_tile, context.length, request, context.table_start, queries.start,
          queries.count, slot};
#endif
}
