// The producer warps of the scores kernel. Each copies every fourth tile, and the last also posts the tasks.
#pragma once

#include "scores_schedule.cuh"

// A task's barrier waits for each lane's weights, and for the lane that expects the queries.
constexpr int kTaskArrivals = 32 + 1;
constexpr int kTileArrivals = kCopyBytes ? 32 : 1;
constexpr int kPostingWarp = kProducerWarps - 1;  // so that a block's first tile does not wait for that

// Heads that are padding, and tokens past the last, get queries and weights of zero.
DEVICE void post_task(const Params& p, Shared& shared, Turn<2> turn, const Task& task) {
  const u32 full = shared_address(&shared.task_full[turn.slot()]);
  barrier_wait(shared_address(&shared.task_free[turn.slot()]), turn.parity() ^ 1);
  if (elect_one()) {
    shared.tasks[turn.slot()] = task;
    barrier_expect(full, task.tiles ? sizeof(shared.queries[0]) : 0);
    for (int panel = 0; panel < kQueryBytes && task.tiles; ++panel) {
      tensor_load(shared_address(shared.queries[turn.slot()][panel]), p.q_map, panel * kWidth, 0,
                  task.first_token, full);
    }
  }
#pragma unroll 1
  for (int column = own_lane(); column < kColumns && task.tiles; column += 32) {
    const int token = task.first_token + column / kHeads, head = column % kHeads;
    const bool present = token < p.tokens && head < p.heads;
    const i64 offset = present ? token * p.weights_strides[0] + head * p.weights_strides[1] : 0;
    copy_word(shared_address(&shared.weights[turn.slot()][column]), p.weights + offset, present);
  }
  arrive_after_copies(full);
}

// -1 for a page outside the cache, which then reads as zeros.
DEVICE int page_at(const Params& p, int request, int column) {
  const i64 page = load_index(p.table, p.table_is_int64, request * p.table_stride + column);
  return page >= 0 && page < p.pages ? page : -1;
}

// For pages of whole tiles. The lanes look up the warp's next 32 tiles, and then issue their copies in turn.
DEVICE void copy_tiles(const Params& p, Shared& shared, int request, int tile, int end, Turn<kStages> turn) {
  const u32 tiles_in_page = p.page_size / kTile;
  while (tile < end) {
    const u32 own_tile = tile + kProducerWarps * own_lane();
    const int own_page = own_tile < end ? page_at(p, request, own_tile / tiles_in_page) : -1;
    const int own_place = own_tile % tiles_in_page;
#pragma unroll 1
    for (int lane = 0; lane < 32 && tile < end;
         ++lane, tile += kProducerWarps, turn.number += kProducerWarps) {
      const int page = __shfl_sync(kWholeWarp, own_page, lane),
                place = __shfl_sync(kWholeWarp, own_place, lane);
      const u32 full = shared_address(&shared.tile_full[turn.slot()]);
      barrier_wait(shared_address(&shared.tile_free[turn.slot()]), turn.parity() ^ 1);
      if (elect_one()) {
        barrier_expect(full, sizeof(shared.keys[0]) + sizeof(shared.scales[0]));
        tensor_load(shared_address(shared.keys[turn.slot()]), p.keys_map, 0, place * kTile, page, full,
                    p.cache_policy);
        tensor_load(shared_address(shared.scales[turn.slot()]), p.scales_map, 0, place, page, full,
                    p.cache_policy);
      }
    }
  }
}

// For any other page. A lane looks up one key of each half of a tile, and eight lanes copy one key.
DEVICE void gather_tiles(const Params& p, Shared& shared, int request, int tile, int end,
                         Turn<kStages> turn) {
  for (; tile < end; tile += kProducerWarps, turn.number += kProducerWarps) {
    const u32 position = tile * kTile + own_lane(), page_size = p.page_size;
    const auto page_of = [&](u32 key) {
      return key < p.capacity ? page_at(p, request, key / page_size) : -1;
    };
    const int pages[2] = {page_of(position), page_of(position + 32)};
    const u32 keys = shared_address(shared.keys[turn.slot()]);
    barrier_wait(shared_address(&shared.tile_free[turn.slot()]), turn.parity() ^ 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 page_start = max(pages[half], 0) * p.page_stride, row = (position + 32 * half) % page_size;
      copy_word(shared_address(&shared.scales[turn.slot()][32 * half + own_lane()]),
                p.cache + page_start + i64{page_size} * kWidth + 4 * row, pages[half] >= 0);
      const i64 own_start = pages[half] >= 0 ? page_start + row * kWidth : -1;
#pragma unroll 2
      for (int step = 0; step < 8; ++step) {
        const int key = 4 * step + own_lane() / 8, chunk = own_lane() % 8;
        const i64 start = __shfl_sync(kWholeWarp, own_start, key);
        const u8* source = p.cache + (start >= 0 ? start : 0) + 16 * chunk;
        const u32 destination = keys + swizzled(32 * half + key, chunk);
        if constexpr (kCopyBytes == 16) {
          copy_16_bytes(destination, source, start >= 0);
        } else {
#pragma unroll
          for (int byte = 0; byte < 16; byte += 4) copy_word(destination + byte, source + byte, start >= 0);
        }
      }
    }
    arrive_after_copies(shared_address(&shared.tile_full[turn.slot()]));
  }
}

// A warp waits only for the consumers to finish what lies before, in the order that they take it.
DEVICE void produce(const Params& p, Shared& shared, const Share& share, int warp) {
  u32 tasks = 0, tiles = 0;
  for_each_task(p, share, [&](const Task& task) {
    if (warp == kPostingWarp) post_task(p, shared, {tasks++}, task);
    const u32 ahead = (warp - tiles) % kProducerWarps;
    const int first = task.first_tile + ahead, end = task.first_tile + task.tiles;
    if constexpr (kCopyBytes) {
      gather_tiles(p, shared, task.request.index, first, end, {tiles + ahead});
    } else {
      copy_tiles(p, shared, task.request.index, first, end, {tiles + ahead});
    }
    tiles += task.tiles;
  });
  if (warp == kPostingWarp) post_task(p, shared, {tasks}, {});
  wait_for_copies();  // a thread must outlive its copies
}
