// The roles of the key-major kernel, over lists. Its value warpgroups are the dense kernel's.
#pragma once

#if PLANAR
#include "planar.cuh"
#endif
#include "../../decode/native/key_major.cuh"
#include "../../merge/native/sink.cuh"
#include "gather.cuh"

DEVICE void prepare_queries(const Params& p, const Segment& segment, float scale) {
  Queries& queries = workspace().queries;
  if constexpr (kDirectProduct) {
    copy_queries(queries, p, segment);
  } else {
    widen_queries<kPlanar ? kPlanarGroups : -1>(queries, p, segment, scale);
  }
  fence_async_proxy();
  named_sync(kScorerBarrier, kGroupThreads);  // every warp multiplies by all the query rows
}

DEVICE void multiply_keys(float (&products)[kLogits], TokenScales (&scales)[2], const Stage& stage) {
#if PLANAR
  multiply_planar(products, scales, stage);
#else
  if constexpr (kScaled) {
    multiply_scaled(products, scales, stage);
  } else if constexpr (kDirectProduct) {
    multiply_directly(products, stage);
  } else {
    multiply_widened<(kLatent + kRope) / 32>(products, stage, [](int) {});
  }
#endif
}

DEVICE void mask_unlisted(float (&logits)[kLogits], const Stage& stage) {
  const u32 listed = listed_bits(stage)[warp_in_group()];
  if (listed == 0xffff) return;
#pragma unroll
  for (int i = 0; i < kLogits; ++i) {
    if (!(listed >> lane_index() / 4 & 1 << i / 2 % 2 * 8)) logits[i] = -kInfinity;
  }
}

// After `Softmax::finish`, by the thread that wrote the row's factor. The merge does it for split lists.
DEVICE void apply_sinks(const SparseParams& s, const Segment& segment, Handover& handover) {
  const int row = thread_in_group();
  if (!s.sinks || !segment.is_whole() || row >= min(kRows, s.heads - first_row())) return;
  const Workspace& shared = workspace();
  const float total = shared.sums[0][row] + shared.sums[1][row] + shared.sums[2][row] + shared.sums[3][row];
  const float lse = (shared.references[row] + __log2f(total)) * kLn2;
  handover.final_factor[row] *= share_beside_sink(lse, s.sinks[first_row() + row]);
}

// The softmax's references only stay near the rows' maxima, so a caller who wants those needs more.
struct MaxLogits {
  float largest[kOwnRows];  // over this lane's tokens only

  DEVICE MaxLogits() {
#pragma unroll
    for (float& each : largest) each = -kInfinity;
  }

  DEVICE void add(const float (&logits)[kLogits], const TokenScales (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < kLogits; ++i)
      largest[own_of(i)] = fmaxf(largest[own_of(i)], logits[i] - scales[i / 2 % 2].log2_largest);
  }

  // After `Softmax::finish`, whose barrier ends the softmax's use of `maxima`.
  DEVICE void store(const SparseParams& s, const Segment& segment) {
    ByWarp& maxima = workspace().maxima;
    share_rows(maxima, largest, [](float a, float b) { return fmaxf(a, b); });
    named_sync(kScorerBarrier, kGroupThreads);  // all four warps' maxima are written
    if (const int row = thread_in_group(); row < kRows) {
      const float top = fmaxf(fmaxf(maxima[0][row], maxima[1][row]), fmaxf(maxima[2][row], maxima[3][row]));
      store_max_logit(s, segment, row, top);
    }
  }
};

DEVICE void score_list(const SparseParams& s, const Segment& segment, Stage& stage) {
  const Params p = as_dense(s);
  const float scale = segment.logit_scale(p);
  prepare_queries(p, segment, scale);
  Softmax softmax;
  MaxLogits max_logits;
#pragma unroll 1
  for (int left = segment.tiles; left > 0; --left, stage.advance()) {
    float logits[kLogits];
    TokenScales scales[2];
    stage.wait_until_loaded();
    multiply_keys(logits, scales, stage);
    const OwnRows rows;
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      const float factor = kDirectProduct ? scale : workspace().queries.factor[rows[own_of(i)]];
      logits[i] = fmaf(logits[i], factor, scales[i / 2 % 2].log2_largest);
    }
    mask_unlisted(logits, stage);
    if constexpr (kMaxLogits) max_logits.add(logits, scales);

    Handover& handover = workspace().handovers[stage.index()];
    softmax.exponentiate(logits, scales, handover);
    store_transposed(logits, kWeights == kFp16, stage.address() + kTailOffset);
    fence_async_proxy();
    if (left == 1) {
      softmax.finish(p, segment, handover);
      apply_sinks(s, segment, handover);
      if constexpr (kMaxLogits) max_logits.store(s, segment);
    }
    warp_arrive(stage.scored());
  }
}

DEVICE void sum_listed_values(const SparseParams& s) { sum_values(as_dense(s)); }
