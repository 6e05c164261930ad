// The parameters of the sparse kernel, and its division of the work. To the dense kernel's parts, each token
// is a request of one query, whose keys are the tiles of its first list and then those of its second.
#pragma once

#include "../../decode/native/loader.cuh"

constexpr bool kPlanar = PLANAR;  // V4's pages: 448 fp8 and 64 bf16 values a row, and then the rows' scales
constexpr bool kHasExtra = EXTRA_PAGE_SIZE > 0, kHasTables = HAS_TABLES, kMaxLogits = MAX_LOGITS;
constexpr int kExtraPageSize = kHasExtra ? EXTRA_PAGE_SIZE : 1;

// An array of two has an entry for each list. Strides of caches, queries and results count bytes.
struct SparseParams {
  const u8* latents[2];
  const u8* ropes[2];
  const u8* scales[2];
  i64 latent_page_strides[2];
  i64 latent_row_strides[2];
  i64 rope_page_strides[2];
  i64 rope_row_strides[2];
  u32 pages[2];
  const void* indices[2];
  i64 index_strides[2];
  u32 widths[2];
  u32 index_ends[2];  // the first index that names nothing
  const void* lengths[2];
  const void* tables[2];
  i64 table_strides[2];
  bool indices_are_int64[2];
  bool lengths_are_int64[2];
  bool tables_are_int64[2];
  const void* request_ids;
  const u8* q_latent;
  const u8* q_rope;
  i64 q_latent_strides[2];
  i64 q_rope_strides[2];
  const float* q_scale;
  const float* kv_scale;
  const float* sinks;
  u8* out;
  i64 out_strides[2];
  float* lse;
  float* max_logits;      // only of lists that are not split
  u8* partials;           // fp16 [tokens, splits, heads, latent]
  float2* partial_stats;  // as in the dense kernel
  u64 cache_policy;
  int tokens;
  int heads;
  int requests;
  u32 request_tokens;  // without request_ids
  u32 splits;
  u32 pieces_a_turn;  // gridDim.y, which would hold a register that the query-major loader lacks
  float log2_scale;
  bool out_is_fp16;
  bool request_ids_is_int64;
};

// What the dense kernel's parts read. Each use compiles to a read of the sparse parameters.
DEVICE Params as_dense(const SparseParams& s) {
  Params p = {};
  p.q_latent = s.q_latent, p.q_rope = s.q_rope;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    p.q_latent_strides[axis] = s.q_latent_strides[axis];
    p.q_rope_strides[axis] = s.q_rope_strides[axis];
    p.out_strides[axis] = s.out_strides[axis];
  }
  p.q_scale = s.q_scale, p.kv_scale = s.kv_scale, p.log2_scale = s.log2_scale;
  p.out = s.out, p.lse = s.lse, p.out_is_fp16 = s.out_is_fp16;
  p.partials = s.partials, p.partial_stats = s.partial_stats;
  p.cache_policy = s.cache_policy;
  p.tokens = s.tokens, p.heads = s.heads;
  p.max_queries = 1;  // and with a head_reciprocal of 0, every row is a head of that query
  return p;
}

DEVICE int list_length(const SparseParams& s, int list, int token) {
  if (!s.lengths[list]) return s.widths[list];
  return clamp<i64>(load_index(s.lengths[list], s.lengths_are_int64[list], token), 0, s.widths[list]);
}

// A segment has one field for a length. Lists need no start in a flat table, so that field holds the second.
DEVICE int extra_length(const Segment& segment) { return segment.table_start; }

// Each token's tiles are cut into `splits` pieces. An empty piece gets one tile, all of it masked.
DEVICE Segment cut_piece(const SparseParams& s, u32 piece, int token, int length, int extra, int request) {
  const int tiles = ceil_div<u32>(length, kTile) + ceil_div<u32>(extra, kTile);
  const int span = ceil_div<u32>(tiles, s.splits), first_tile = (piece - token * s.splits) * span;
  return {max(min(span, tiles - first_tile), 1), first_tile, length, request, extra, token, 1,
          s.splits == 1 ? -1 : int(piece)};
}

// The blocks take the pieces in turn.
DEVICE Segment segment_of_turn(const SparseParams& s, u32 turn) {
  const u32 piece = turn * s.pieces_a_turn + blockIdx.y;
  const int token = piece / s.splits;
  if (token >= s.tokens) return {};
  int length = list_length(s, 0, token), extra = kHasExtra ? list_length(s, 1, token) : 0, request = 0;
  if constexpr (kHasTables) {
    const i64 id =
        s.request_ids ? load_index(s.request_ids, s.request_ids_is_int64, token) : token / s.request_tokens;
    if (id < 0 || id >= s.requests) length = extra = 0;
    request = id;
  }
  return cut_piece(s, piece, token, length, extra, request);
}

DEVICE void store_max_logit(const SparseParams& s, const Segment& segment, int row, float log2_largest) {
  const int head = first_row() + row;
  if (head < s.heads) s.max_logits[i64(segment.first_token) * s.heads + head] = log2_largest * kLn2;
}

// ---- A bit for each token of a stage's tile: whether it names a key. The dense scan's place is free for
// them.

DEVICE u16* listed_bits(const Stage& stage) {
  static_assert(kStages * kTile / 8 <= sizeof(Scan));
  return reinterpret_cast<u16*>(&pipeline().scan) + kGroupWarps * stage.index();
}

// ---- What a stage of planar rows holds besides. It follows the dense kernel's shared memory.

constexpr int kPlanarFp8Bytes = 448, kPlanarGroups = 7;

struct alignas(128) PlanarExtras {
  u8 wide_values[kChunkBytes];                    // the 64 bf16 columns, which the scorer rewrites as fp16
  u16 relative_scales[kPlanarGroups + 1][kTile];  // fp16; the last row is only padding
};
static_assert(!kPlanar || (sizeof(PlanarExtras) == PLANAR_STAGE_BYTES && SHARED_BYTES % 128 == 0));

DEVICE PlanarExtras& planar_extras(const Stage& stage) {
  return reinterpret_cast<PlanarExtras*>(shared_memory + SHARED_BYTES)[stage.index()];
}
