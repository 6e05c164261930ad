// What the parts of the scores kernel share: its sizes, its arguments and its shared memory.
#pragma once

#include "elements.cuh"
#include "instructions.cuh"
#include "lanes.cuh"

constexpr elements::Element kQuery = elements::Element(QUERY);
constexpr int kQueryBytes = elements::kBytesOf<kQuery>;
constexpr int kHeads = HEADS;  // padded to a power of two
constexpr int kGroupTokens = GROUP_TOKENS, kColumns = kGroupTokens * kHeads;
constexpr int kWidth = 128, kTile = 64, kStages = STAGES;
constexpr int kCopyBytes = COPY_BYTES;  // of one lane's copy; 0 where TMA copies whole tiles
constexpr int kProducerWarps = 4, kConsumers = 2, kConsumerThreads = 128 * kConsumers;
constexpr int kThreads = kConsumerThreads + 32 * kProducerWarps;

// A stage then always has the same producer and the same consumer, so neither can miss one of its phases.
static_assert(kStages % kProducerWarps == 0 && kStages % kConsumers == 0);

// The page stride counts bytes, and the others elements.
struct Params {
  TensorMap q_map;
  TensorMap keys_map;
  TensorMap scales_map;
  const u8* cache;
  i64 page_stride;
  const float* weights;
  i64 weights_strides[2];
  const void* table;
  i64 table_stride;
  const void* seq_lens;
  const void* qo_indptr;
  const void* lengths;
  float* scores;
  i64 scores_stride;
  int* visible;
  u64 cache_policy;
  int pages;
  int page_size;
  int capacity;
  int columns;
  int tokens;
  int heads;
  int batch;
  int max_queries;
  int first_token;
  int end_token;
  int first_group;
  int groups;
  bool table_is_int64;
  bool seq_lens_is_int64;
  bool qo_indptr_is_int64;
  bool lengths_is_int64;
  bool causal;
};

struct Request {
  int index, first_token, end_token, context;
};

// A run of one group's tiles of keys. One of no tiles ends a block's work.
struct Task {
  Request request;
  int first_token, first_tile, tiles;
};

// Where a block's share of the work starts.
struct Start {
  int group, skipped;
};

// Tasks take turns in two buffers, so that the next one's queries arrive during this one.
struct Shared {
  u8 keys[kStages][kTile * kWidth];               // swizzled by 128 bytes
  u8 queries[2][kQueryBytes][kColumns * kWidth];  // the same; 16-bit ones in two panels
  float scales[kStages][kTile];
  float weights[2][kColumns];
  u64 tile_full[kStages], tile_free[kStages], task_full[2], task_free[2];
  i64 warp_costs[kThreads / 32];
  Task tasks[2];
  Start start;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A block numbers its tiles, and its tasks, in the order that it takes them.
template <int kSlots>
struct Turn {
  u32 number;

  DEVICE int slot() const { return number % kSlots; }
  DEVICE u32 parity() const { return number / kSlots % 2; }
};

// Where a row's 16-byte chunk lies in a swizzled tile.
DEVICE int swizzled(int row, int chunk) { return row * kWidth + (chunk ^ row % 8) * 16; }
