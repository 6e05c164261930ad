// The consumer warpgroups of the scores kernel. Each takes every other tile.
//
// A product is 64 keys by up to 128 columns, one for each head of each token. A thread so holds a quarter of
// the heads for two keys, and only the last two additions of a score cross lanes.
#pragma once

#include "scores_schedule.cuh"
#include "wgmma.cuh"

constexpr int kProducts = kColumns > 128 ? 2 : 1;
constexpr int kProductColumns = kColumns / kProducts, kProductTokens = kGroupTokens / kProducts;
constexpr int kStores = (kProductTokens + 1) / 2;  // of a thread, for one product

using Logits = float[kProductColumns / 2];
using Sums = float[kProductTokens][2];

template <int kType>
struct TypesOf : E4m3 {};
template <>
struct TypesOf<elements::kBf16> : Bf16 {};
template <>
struct TypesOf<elements::kFp16> : Fp16 {};

// A thread's part of one task.
class Consumer {
 public:
  DEVICE Consumer(const Params& p, Shared& shared, int slot, const Task& task, int first_tile)
      : p(p), shared(shared), queries(shared_address(shared.queries[slot])) {
    const int quarter = own_lane() % 4, token = task.first_token + quarter / 2;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) weights[i] = shared.weights[slot][i / 2 * 8 + 2 * quarter + i % 2];
#pragma unroll
    for (int i = 0; i < kProducts * kStores; ++i) {
      visible[i] = quarter / 2 < kGroupTokens ? visible_keys(p, task.request, token + 2 * i) : 0;
    }
    key = first_tile * kTile + stored_row();
    scores = p.scores + (token - p.first_token) * p.scores_stride;
  }

  // Takes `count` tiles, which is at least one.
  DEVICE void take_tiles(Turn<kStages> turn, int count) {
    Logits first, second;
    if constexpr (kProducts == 1) {
      for (; count > 0; --count, turn.number += kConsumers, key += kConsumers * kTile) {
        const float scale = receive(turn);
        multiply<0>(first, turn);
        wgmma_wait<0>();
        release(turn);
        score<0>(first, scale);
      }
    } else {
      // One product runs while the other is scored. None may be running when the loop turns, or the
      // assembler serializes them all.
      float scale = receive(turn);
      const auto score_first = [&] {
        multiply<1>(second, turn);
        wgmma_wait<1>();
        score<0>(first, scale);
        wgmma_wait<0>();
        release(turn);
      };
      multiply<0>(first, turn);
      score_first();
#pragma unroll 1
      for (; count > 1; --count) {
        turn.number += kConsumers;
        const float next_scale = receive(turn);
        multiply<0>(first, turn);
        score<1>(second, scale);
        scale = next_scale, key += kConsumers * kTile;
        score_first();
      }
      score<1>(second, scale);
    }
  }

 private:
  const Params& p;
  Shared& shared;
  u32 queries;
  float weights[kColumns / 4];
  int visible[kProducts * kStores];  // for each token whose scores this thread stores
  int key;                           // the position of the key whose scores it stores
  float* scores;                     // the row of the first of those tokens

  // A thread's logits are of this row of a tile, and of the row 8 further.
  static DEVICE int upper_row() { return threadIdx.x % 128 / 32 * 16 + own_lane() / 4; }
  static DEVICE int stored_row() { return upper_row() + own_lane() % 2 * 8; }

  // Waits for a tile. Returns half of the key's scale, since `weigh` doubles.
  DEVICE float receive(Turn<kStages> turn) const {
    barrier_wait(shared_address(&shared.tile_full[turn.slot()]), turn.parity());
    if constexpr (kCopyBytes && kQueryBytes == 1) fence_async_proxy();  // lanes wrote what wgmma will read
    return 0.5f * shared.scales[turn.slot()][stored_row()];
  }

  DEVICE void release(Turn<kStages> turn) const {
    __syncwarp();  // every lane has read its scale
    if (own_lane() == 0) barrier_arrive(shared_address(&shared.tile_free[turn.slot()]));
  }

  template <int kProduct>
  DEVICE void multiply(Logits& logits, Turn<kStages> turn) const {
    const u8* keys = shared.keys[turn.slot()];
    const u64 columns = matrix_descriptor(queries) + kProduct * kProductColumns * kWidth / 16;
    if constexpr (kQueryBytes == 1) {
      const u64 rows = matrix_descriptor(shared_address(keys));
      pin_registers(logits);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma<E4m3>(logits, rows + 2 * step, columns + 2 * step, step > 0);
    } else {
      u32 widened[8][4];
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const u8* pair = keys + swizzled(upper_row() + i % 2 * 8, i / 4) + i / 2 % 2 * 8 + own_lane() % 4 * 2;
        widened[i / 4][i % 4] =
            widen_key_pair<kQuery == elements::kBf16>(*reinterpret_cast<const u16*>(pair));
      }
      pin_registers(logits);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        const u64 panel = columns + step / 4 * kColumns * kWidth / 16;
        wgmma<TypesOf<kQuery>>(logits, widened[step], panel + step % 4 * 2, step > 0);
      }
    }
    wgmma_commit();
  }

  // x + |x| is twice the relu. Unlike a maximum it issues at the full rate, and keeps a NaN.
  template <int kProduct>
  DEVICE void weigh(Logits& logits, Sums& sums) const {
    pin_registers(logits);
#pragma unroll
    for (int i = 0; i < kProductColumns / 2; ++i) {
      const int token = i / (kHeads / 2), row = i / 2 % 2;
      const bool is_first = i % (kHeads / 2) < 4 && i % 2 == 0;
      const float weight = weights[kProduct * kProductColumns / 4 + i / 4 * 2 + i % 2];
      sums[token][row] = fmaf(logits[i] + fabsf(logits[i]), weight, is_first ? 0.f : sums[token][row]);
    }
  }

  // Lanes that differ in `bit` add up two values between them, and each keeps one of the totals.
  static DEVICE float split_sum(float low, float high, int bit) {
    const bool keeps_high = own_lane() & bit;
    return (keeps_high ? high : low) + __shfl_xor_sync(kWholeWarp, keeps_high ? low : high, bit);
  }

  // Four lanes hold parts of two keys' scores for two tokens, and each ends with one of those four scores.
  template <int kProduct>
  DEVICE void score(Logits& logits, float scale) const {
    Sums sums;
    weigh<kProduct>(logits, sums);
#pragma unroll
    for (int i = 0; i < kStores; ++i) {
      const float even = split_sum(sums[2 * i][0], sums[2 * i][1], 1);
      float odd = even;
      if constexpr (kProductTokens > 1) odd = split_sum(sums[2 * i + 1][0], sums[2 * i + 1][1], 1);
      const float total = split_sum(even, odd, 2) * scale;
      const int pair = kProduct * kStores + i;
      if (key < visible[pair]) scores[2 * pair * p.scores_stride + key] = total;
    }
  }
};

DEVICE void consume(const Params& p, Shared& shared, int warpgroup) {
  u32 tiles = 0;
  for (Turn<2> turn = {0};; ++turn.number) {
    barrier_wait(shared_address(&shared.task_full[turn.slot()]), turn.parity());
    const Task& task = shared.tasks[turn.slot()];
    const int count = __shfl_sync(kWholeWarp, task.tiles, 0);  // which tells the compiler that it is uniform
    if (count == 0) return;
    const int ahead = (warpgroup - tiles) % kConsumers;
    if (ahead < count) {
      Consumer(p, shared, turn.slot(), task, task.first_tile + ahead)
          .take_tiles({tiles + ahead}, ceil_div(count - ahead, kConsumers));
    }
    tiles += count;
    __syncwarp();  // every lane has read the task
    if (own_lane() == 0) barrier_arrive(shared_address(&shared.task_free[turn.slot()]));
  }
}
