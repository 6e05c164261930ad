// The roles of the query-major kernel, over lists.
#pragma once

#include "../../decode/native/query_major.cuh"
#include "../../merge/native/sink.cuh"
#include "gather.cuh"

DEVICE uint2 listed_words(const Stage& stage) { return *reinterpret_cast<const uint2*>(listed_bits(stage)); }

DEVICE void scale_and_mask(float (&logits)[32], float scale, uint2 listed) {
  const u32 own[2] = {listed.x >> lane_index() % 4 * 2, listed.y >> lane_index() % 4 * 2};
#pragma unroll
  for (float& logit : logits) logit = __fmul_rn(logit, scale);
  pin_registers(logits);  // or the compiler keeps both versions, and spills
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int column = i / 4 * 8 + i % 2;
    if (!(own[column / 32] & 1 << column % 32)) logits[i] = -kInfinity;
  }
}

// After `Softmax::finish`. The merge does it for split lists.
DEVICE void apply_sinks(const SparseParams& s, const Softmax& softmax, float* factors) {
  __syncwarp();  // a row's four lanes have all written its factor
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = upper_row() + 8 * half;
    const float lse = (softmax.reference[half] + __log2f(sum_over_lanes<1, 4>(softmax.sum[half]))) * kLn2;
    if (lane_index() % 4 == 0 && first_row() + row < s.heads)
      factors[row] *= share_beside_sink(lse, s.sinks[first_row() + row]);
  }
}

DEVICE void store_max_logits(const SparseParams& s, const Segment& segment, const Softmax& softmax) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = upper_row() + 8 * half;
    const float reference = softmax.reference[half];
    if (lane_index() % 4 == 0)
      store_max_logit(s, segment, row, reference == kLowest ? -kInfinity : reference + kHeadroom);
  }
}

// As in the dense kernel, a scored tile is held back while keys are waiting, so that its value product runs
// during the next tile's softmax.
DEVICE void score_list(const SparseParams& s, const Segment& segment, Stage& stage) {
  const Params p = as_dense(s);
  const float scale = segment.logit_scale(p);
  u32 q[kRegisterSteps][4];
  take_queries(q, stage);
  stage.advance();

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
    const uint2 listed = listed_words(stage);
    wgmma_wait<0>();
    pin_registers(logits);

    const bool scale_first = (listed.x & listed.y) != ~0u || !(scale > 0);
    if (scale_first) scale_and_mask(logits, scale, listed);
    softmax.exponentiate(logits, scale_first ? 1 : scale, factors);
    store_probabilities(logits, stage);
    if (left == 1) {
      float* final_factors = claim_factors({stage.count + 1});
      softmax.finish(p, segment, final_factors);
      if (s.sinks && segment.is_whole()) apply_sinks(s, softmax, final_factors);
      if constexpr (kMaxLogits) store_max_logits(s, segment, softmax);
    }

    held = stage.scored();
    stage.advance();
    __syncwarp();
    if (left == 1 || !stage.is_loaded()) warp_arrive(held), held = 0;
  }
}

// The first group is also the loader: it refills each stage that it has released. Its time is the block's,
// so it works out the addresses during the product, unless storing a result needs those registers.
DEVICE void sum_listed_values(const SparseParams& s) {
  ListWalk walk;
  if (value_group() == 0) walk = ListWalk(s);
#pragma unroll 1
  for (u32 count = 0; count < kStages && !walk.is_done(); ++count) fill(s, walk.take(s), {count});
  float sums[128] = {};
  u32 opened = 0;
  int left = 0;  // tiles of the open segment
#pragma unroll 1
  for (Stage stage;; stage.advance()) {
    if (left == 0) {
      left = wait_for_segment(opened++).tiles;
      if (left == 0) return;
#pragma unroll
      for (float& sum : sums) sum = 0;
      stage.wait_until_scored();  // a segment's first stage held its queries
    } else {
      stage.wait_until_scored();
      start_adding(sums, stage);
      const bool takes_early = --left > 0 && !walk.is_done();
      const RowStart start = takes_early ? walk.take(s) : 0;
      finish_adding(sums);
      if (takes_early) {
        stage.release();
        fill(s, start, {stage.count + kStages});
        continue;
      }
      if (left == 0) store_result<false>(sums, as_dense(s), segment_at(opened - 1), stage);
    }
    stage.release();
    if (!walk.is_done()) fill(s, walk.take(s), {stage.count + kStages});
  }
}
