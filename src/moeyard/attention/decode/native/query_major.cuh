// Attention of 64 query rows over a 16-bit cache. The tensor cores read keys and values straight from the
// stage, and the query rows lie on their M axis. Lane l of warp w has rows 16w + l / 4 and that + 8.
#pragma once

#include "loader.cuh"

static_assert(kRows == 64 && kQuery == kCache);

constexpr int kScorerRegisters = kLatent == 512 ? 184 : 152, kValueRegisters = kLatent == 512 ? 160 : 176;
constexpr int kLatentSteps = kLatent / 16, kRopeSteps = kRope / 16;
constexpr int kRegisterSteps = kLatentSteps - 1;  // all that the scorer has room for
// Probabilities are scaled up by this power of two, so that small ones survive in fp16.
constexpr float kHeadroom = kCache == kFp16 ? 14 : 0;

struct Workspace {
  uint4 q_rope[kChunkBytes / 16];
  uint4 q_last_step[kRows * 2];  // rows of 32 swizzled bytes
  float factors[2][kRows];
};

DEVICE Workspace& workspace() { return workspace_as<Workspace>(); }

// What the running output is multiplied by before a stage's tile is added. After a segment's last tile,
// those of the next stage normalize the result.
DEVICE float* factors_of(Stage stage) { return workspace().factors[stage.count % 2]; }

DEVICE float* claim_factors(Stage stage) {
  Stage{stage.count - 2 + kStages}.wait_until_free();  // the stage two back had the same place
  return factors_of(stage);
}

DEVICE int upper_row() { return 16 * warp_in_group() + lane_index() / 4; }

// ---- The scorer

// Keeping the latent part in registers frees the shared memory for a third stage.
DEVICE void take_queries(u32 (&q)[kRegisterSteps][4], const Stage& stage) {
  stage.wait_until_loaded();
#pragma unroll
  for (int i = 0; i < kChunkBytes / 16 / kGroupThreads; ++i) {
    const int unit = i * kGroupThreads + thread_in_group();
    workspace().q_rope[unit] = reinterpret_cast<const uint4*>(stage.data() + kTailOffset)[unit];
  }
  const int row = thread_in_group() / 2, unit = thread_in_group() % 2;
  workspace().q_last_step[2 * row + (unit ^ row / 4 % 2)] =
      *reinterpret_cast<const uint4*>(stage.data() + kTailOffset - kChunkBytes + swizzled(row, 6 + unit));
#pragma unroll
  for (int step = 0; step < kRegisterSteps; ++step)
    load_matrices(q[step], stage.address() + fragment_offset(step));
  fence_async_proxy();
  named_sync(kScorerBarrier, kGroupThreads);  // the shared parts are whole before a warp uses them
  warp_arrive(stage.scored());
}

// Starts the products in two batches, so that the caller can act when the first is done.
DEVICE void start_logits(float (&logits)[32], const u32 (&q)[kRegisterSteps][4], const Stage& stage) {
  const u64 keys = matrix_descriptor(stage.address());
  const u64 q_rope = matrix_descriptor(shared_address(workspace().q_rope));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kRegisterSteps; ++step) {
    if (step == kLatentSteps * 3 / 4) wgmma_commit();
    wgmma<Operands>(logits, q[step], keys + descriptor_step(step), step > 0);
  }
  wgmma<Operands>(logits, matrix_descriptor<32>(shared_address(workspace().q_last_step)),
                  keys + descriptor_step(kRegisterSteps));
#pragma unroll
  for (int step = 0; step < kRopeSteps; ++step) {
    wgmma<Operands>(logits, q_rope + descriptor_step(step), keys + descriptor_step(kLatentSteps + step));
  }
  wgmma_commit();
}

DEVICE void mask_logits(float (&logits)[32], const Params& p, const Segment& segment, int tile) {
  const int own_start = segment.tile_start(tile) + lane_index() % 4 * 2;
  const int first = tile * kTile - own_start;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int end = segment.keys_seen(p, QueryRow(p, first_row() + upper_row() + 8 * half).query) - own_start;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int column = i / 2 * 8 + i % 2;
      if (column < first || column >= end) logits[i / 2 * 4 + 2 * half + i % 2] = -kInfinity;
    }
  }
}

struct Softmax {
  float reference[2] = {kLowest, kLowest};  // what is subtracted from each row's logits
  float sum[2] = {};                        // over this lane's columns only

  DEVICE void exponentiate(float (&logits)[32], float scale, float* factors) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* row = logits + 2 * half;
      float largest = fmaxf(row[0], row[1]);
#pragma unroll
      for (int i = 4; i < 32; i += 4) largest = fmaxf(largest, fmaxf(row[i], row[i + 1]));
      const float raised =
          fmaxf(reference[half], __fadd_ru(max_over_lanes<1, 4>(largest) * scale, -kHeadroom));
      const float rescale = exp2_fast(reference[half] - raised);
      factors[upper_row() + 8 * half] = rescale;
      reference[half] = raised;
      sum[half] *= rescale;
#pragma unroll
      for (int i = 0; i < 32; i += 4) {
        row[i] = exp2_fast(fmaf(row[i], scale, -raised));
        row[i + 1] = exp2_fast(fmaf(row[i + 1], scale, -raised));
        sum[half] += row[i] + row[i + 1];
      }
    }
  }

  DEVICE void finish(const Params& p, const Segment& segment, float* factors) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = upper_row() + 8 * half;
      const float total = sum_over_lanes<1, 4>(sum[half]);
      factors[row] = inverse_or_zero(total);
      if (lane_index() % 4 == 0 && row < segment.live_rows(p)) {
        segment.store_lse(p, row, reference[half] + __log2f(total));
      }
    }
  }
};

DEVICE void store_probabilities(const float (&weights)[32], const Stage& stage) {
  named_sync(kScorerBarrier, kGroupThreads);  // every warp has finished reading the RoPE values here
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = round_pair<kCache>(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
    store_matrices(stage.address() + kTailOffset + fragment_offset(step), pairs);
  }
  fence_async_proxy();
}

DEVICE void score_segment(const Params& p, const Segment& segment, Stage& stage) {
  const float scale = segment.logit_scale(p);
  if (stage.count == 0) gather_tile(p, place_of_queries(p, segment), true, stage);
  u32 q[kRegisterSteps][4];
  take_queries(q, stage);
  stage.advance();

  // When keys are waiting, a scored tile is held back until the next tile's logits are nearly done. The
  // value product then fills the tensor cores during the softmax, instead of delaying the logits.
  u32 held = 0;
  Softmax softmax;
#pragma unroll 1
  for (int left = segment.tiles; left > 0; --left) {
    float logits[32];
    stage.wait_until_loaded();
    start_logits(logits, q, stage);
    wgmma_wait<1>();
    if (held && lane_index() == 0) barrier_arrive(held);
    float* factors = claim_factors(stage);
    const int tile = segment.first_tile + segment.tiles - left;
    const bool needs_mask = segment.needs_mask(p, tile);
    wgmma_wait<0>();
    pin_registers(logits);

    // A positive scale keeps the order of the logits, and so can wait for the exponential.
    const bool scale_first = needs_mask || !(scale > 0);
    if (scale_first) {
#pragma unroll
      for (float& logit : logits) logit = __fmul_rn(logit, scale);
      mask_logits(logits, p, segment, tile);
    }
    softmax.exponentiate(logits, scale_first ? 1 : scale, factors);
    store_probabilities(logits, stage);
    if (left == 1) softmax.finish(p, segment, claim_factors({stage.count + 1}));

    held = stage.scored();
    stage.advance();
    __syncwarp();
    if (left == 1 || !stage.is_loaded()) warp_arrive(held), held = 0;
  }
}

// ---- The value warpgroups

constexpr int kGroupBytes = kGroupColumns / 64 * kChunkBytes;

DEVICE void multiply_rows(float (&sums)[128], float upper, float lower) {
#pragma unroll
  for (int i = 0; i < 128; ++i) sums[i] *= i % 4 < 2 ? upper : lower;
}

DEVICE void start_adding(float (&sums)[128], const Stage& stage) {
  const float* rescale = factors_of(stage) + upper_row();
  if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[8] != 1)) multiply_rows(sums, rescale[0], rescale[8]);
  const u64 weights = matrix_descriptor(stage.address() + kTailOffset);
  const u64 values = matrix_descriptor(stage.address() + value_group() * kGroupBytes, 1024, kChunkBytes);
  pin_registers(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kTile / 16; ++step) {
    wgmma<TransposeB<Operands>>(sums, weights + descriptor_step(step), values + step * 16 * 128 / 16);
  }
  wgmma_commit();
}

DEVICE void finish_adding(float (&sums)[128]) {
  wgmma_wait<0>();
  pin_registers(sums);
}

// What a row's sums are multiplied by. A partial result is fitted to fp16's range, and its scale is stored.
DEVICE float result_factor(const float (&sums)[128], int half, const Params& p, const Segment& segment,
                           const Stage& stage) {
  const int row = upper_row() + 8 * half;
  const float factor = factors_of({stage.count + 1})[row] * segment.value_scale(p);
  if (segment.is_whole()) return factor;
  float largest[4] = {0x1p-110f, 0, 0, 0};  // four chains, so that no step waits for the one before
#pragma unroll
  for (int i = 0; i < 64; ++i)
    largest[i % 4] = fmaxf(largest[i % 4], fabsf(sums[i / 2 * 4 + 2 * half + i % 2]));
  const float step =
      max_over_lanes<1, 4>(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]))) * 0x1p-14f;
  if (lane_index() % 4 == 0 && row < segment.live_rows(p)) {
    segment.store_partial_scale(p, row, value_group(), step * factor);
  }
  return __fdividef(1, step);
}

template <Element kType>
DEVICE void stage_result(const float (&sums)[128], float upper, float lower, u32 first_address) {
#pragma unroll
  for (int step = 0; step < kGroupColumns / 16; ++step) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float factor = i % 2 ? lower : upper;
      pairs[i] = round_pair<kType>(sums[8 * step + 2 * i] * factor, sums[8 * step + 2 * i + 1] * factor);
    }
    store_matrices((first_address ^ (step % 4 * 32)) + step / 4 * kChunkBytes, pairs);
  }
}

// Goes through the group's own part of the last stage, so that each store to global memory is a whole row.
template <bool kUsesCopyEngine = true>
DEVICE void store_result(float (&sums)[128], const Params& p, const Segment& segment, const Stage& stage) {
  named_sync(kFirstValueBarrier + value_group(),
             kGroupThreads);  // every warp has finished reading the values
  const int warp_row = 16 * warp_in_group(), rows = min(16, segment.live_rows(p) - warp_row);
  if (rows <= 0) return;
  const float upper = result_factor(sums, 0, p, segment, stage);
  const float lower = result_factor(sums, 1, p, segment, stage);
  const u32 first_address = stage.address() + value_group() * kGroupBytes + fragment_offset(0);
  if (p.out_is_fp16 || !segment.is_whole()) {
    stage_result<kFp16>(sums, upper, lower, first_address);
  } else {
    stage_result<kBf16>(sums, upper, lower, first_address);
  }
  __syncwarp();
  const int lane = lane_index(), unit_in_row = 32 * value_group() + lane;
  const u8* staged = stage.data() + unit_in_row / 8 * kChunkBytes + warp_row * 128;
  const u64 own_row = u64(segment.result_row(p, warp_row + lane % 16));
#pragma unroll 8
  for (int row = 0; row < 16; ++row) {
    const uint4 unit = *reinterpret_cast<const uint4*>(staged + swizzled(row, lane % 8));
    uint4* destination = reinterpret_cast<uint4*>(__shfl_sync(kAllLanes, own_row, row));
    if (row < rows) __stcg(destination + unit_in_row, unit);
  }
  if constexpr (kUsesCopyEngine) fence_async_proxy();  // which writes here next
}

// The first group is also the loader: it refills each stage that it has released.
DEVICE void sum_values(const Params& p) {
  Loader loader;
  if (value_group() == 0) {
    loader.start(p);
    loader.skip(p);  // the scorer fetches the first queries, so that keys are requested at once
#pragma unroll 1
    for (u32 count = 1; count < kStages; ++count) loader.fill(p, {count});
  }
  // One flat loop: in a nested one, what is derived from the segment would be kept in scarce registers.
  float sums[128] = {};
  u32 opened = 0;
  int left = 0;  // tiles of the open segment
#pragma unroll 1
  for (Stage stage;; stage.advance()) {
    if (left == 0) {
      left = wait_for_segment(opened++).tiles;
      if (left == 0) return wait_for_cluster(stage);
#pragma unroll
      for (float& sum : sums) sum = 0;
      stage.wait_until_scored();  // a segment's first stage held its queries
    } else {
      stage.wait_until_scored();
      start_adding(sums, stage);
      finish_adding(sums);
      if (--left == 0) store_result(sums, p, segment_at(opened - 1), stage);
    }
    stage.release();
    if (value_group() == 0) loader.fill(p, {stage.count + kStages});
  }
}
