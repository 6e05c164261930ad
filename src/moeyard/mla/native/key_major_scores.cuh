// The key-major scorer. With tokens on the M axis, fp8 keys can pass through registers to be widened.
// Lane l of warp w has tokens 16w + l / 4 and that + 8.
#pragma once

#include "key_major_queries.cuh"

// With 64 rows there is nothing to spare. A scorer of scaled rows is the slowest role, so the value groups
// give it their second buffer. A loader needs more registers to gather.
constexpr int kValueBuffers = kRows == 64 && kScaled ? 1 : 2;
constexpr int kValueRegisters = kRows < 48 ? 128 : kRows == 48 ? 152 : 152 + 16 * kValueBuffers;
constexpr int kScorerRegisters = 512 - 2 * kValueRegisters -
                                 (kRows < 48               ? 64
                                  : kRows == 48 || kGather ? 40
                                                           : 32);
constexpr int kOwnRows = kRows / 4, kLogits = 2 * kOwnRows;
using Sums = float[4][kLogits];  // of a value warpgroup

// Finding a row's maximum takes the whole warpgroup, so it is done only when a probability would pass
// 2^kCeiling. The row's reference then moves to put that probability at 2^kHeadroom. Both suit fp16's range.
constexpr Element kWeights = kCache == kBf16 ? kBf16 : kFp16;
constexpr float kHeadroom = kWeights == kFp16 ? 7 : 0, kCeiling = kHeadroom + 8;

struct alignas(16) Handover {
  float rescale[kRows];  // what the running output is multiplied by before this tile is added
  float final_factor[kRows];
  u16 relative_scales[kScaled ? 4 : 1][kTile];  // fp16: each scale over the largest of its token
  bool rescaled;
};

struct Workspace {
  Queries queries;
  Handover handovers[kStages];
  alignas(16) float largest_sums[2][kByteCache ? 1 : kRows][kGroupWarps];  // for each value group
  float maxima[kGroupWarps][kRows];
  float sums[kGroupWarps][kRows];
  float weight_sums[kGroupWarps][kRows];
  float references[kRows];
};

DEVICE Workspace& workspace() { return workspace_as<Workspace>(); }
DEVICE int upper_token() { return 16 * warp_in_group() + lane_index() / 4; }

// The query row number `own` of this lane, and where an accumulator holds it for the upper or lower M row.
DEVICE int query_row(int own) { return own / 2 * 8 + lane_index() % 4 * 2 + own % 2; }
DEVICE constexpr int accumulator(int own, int half) { return own / 2 * 4 + 2 * half + own % 2; }

DEVICE bool any_scorer_thread(bool claim) {
  u32 result;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(result)
               : "r"(u32(claim)), "n"(kScorerBarrier), "n"(kGroupThreads)
               : "memory");
  return result;
}

// ---- Products of keys and queries

DEVICE u64 query_descriptor() { return matrix_descriptor(shared_address(workspace().queries.chunks)); }

// Widens kSteps runs of 32 key bytes and multiplies them. A batch of runs is converted while the one before
// is on the tensor cores. `before(step)` may wait for the products so far, and change them.
template <int kSteps, class Before>
DEVICE void multiply_widened(float (&products)[kLogits], const Stage& stage, Before before) {
  constexpr int kBatch = kRows == 64 ? 1 : 2;  // for want of registers
  const u64 queries = query_descriptor();
  u32 bytes[kSteps][4], keys[2][2 * kBatch][4];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) load_matrices(bytes[i], stage.address() + fragment_offset(i));
#pragma unroll
  for (int step = 0; step < kSteps; step += kBatch) {
    auto& wide = keys[step / kBatch % 2];
    const int count = min(kBatch, kSteps - step);
#pragma unroll
    for (int i = step + kBatch; i < min(step + 2 * kBatch, kSteps); ++i) {
      load_matrices(bytes[i], stage.address() + fragment_offset(i));
    }
#pragma unroll
    for (int i = 0; i < 2 * count; ++i) {
      widen_fp8(bytes[step + i / 2][i % 2 * 2], wide[i][0], wide[i][2]);
      widen_fp8(bytes[step + i / 2][i % 2 * 2 + 1], wide[i][1], wide[i][3]);
    }
    before(step);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * count; ++i) {
      wgmma<Fp16>(products, wide[i], queries + descriptor_step(2 * step + i, kQueryChunkBytes), step + i > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  pin_registers(products);
}

DEVICE void multiply_directly(float (&products)[kLogits], const Stage& stage) {
  const u64 keys = matrix_descriptor(stage.address()), queries = query_descriptor();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < (kLatentBytes + kRopeBytes) / 32; ++step) {
    wgmma<Operands>(products, keys + descriptor_step(step), queries + descriptor_step(step, kQueryChunkBytes),
                    step > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(products);
}

DEVICE const float* token_scales(const Stage& stage, int half) {
  return reinterpret_cast<const float*>(stage.data() + kScalesOffset) + 4 * (upper_token() + 8 * half);
}

// One group's scale, kept far enough from zero to divide by.
DEVICE float group_scale(const Stage& stage, int half, int group) {
  const float4 all = *reinterpret_cast<const float4*>(token_scales(stage, half));
  const float largest = fmaxf(fmaxf(fabsf(all.x), fabsf(all.y)), fmaxf(fabsf(all.z), fabsf(all.w)));
  const float least = fmaxf(largest, 0x1p-60f) * 0x1p-40f, own = (&all.x)[group];
  return fabsf(own) < least ? least : own;
}

// Horner's rule, in fp32: before each group of 128 latents, the sum so far is put in units of its scale.
DEVICE void multiply_scaled(float (&products)[kLogits], const Stage& stage) {
  const auto change_units = [&](int group) {
    float ratios[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ratios[half] =
          __fdividef(group_scale(stage, half, group - 1), group < 4 ? group_scale(stage, half, group) : 1);
    wgmma_wait<0>();
    pin_registers(products);
#pragma unroll
    for (int i = 0; i < kLogits; ++i) products[i] *= ratios[i / 2 % 2];
    pin_registers(products);
  };
  multiply_widened<kLatent / 32>(products, stage, [&](int step) {
    if (step > 0 && step % 4 == 0) change_units(step / 4);
  });
  change_units(4);
  const u64 rope = matrix_descriptor(stage.address() + kTailOffset), queries = query_descriptor();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4 * kRopeTerms; ++step) {
    wgmma<Bf16>(products, rope + descriptor_step(step % 4),
                queries + descriptor_step(kLatent / 16 + step, kQueryChunkBytes));
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_registers(products);
}

// ---- Softmax

// Moves each token's largest scale into its logits, so that the weights include it and still fit fp16.
// `unscale` takes such a weight back to a probability.
DEVICE void fold_scales(float (&logits)[kLogits], float (&unscale)[2], const Stage& stage) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float own = token_scales(stage, half)[lane_index() % 4];
    const float largest = fmaxf(max_over_lanes<1, 4>(fabsf(own)), 0x1p-60f);
    unscale[half] = __fdividef(1, largest);
    workspace().handovers[stage.index()].relative_scales[lane_index() % 4][upper_token() + 8 * half] =
        pack_pair<kFp16>(own * unscale[half], 0);
#pragma unroll
    for (int own_row = 0; own_row < kOwnRows; ++own_row)
      logits[accumulator(own_row, half)] += __log2f(largest);
  }
}

DEVICE void mask_logits(float (&logits)[kLogits], const Params& p, const Segment& segment, int tile) {
#pragma unroll
  for (int own = 0; own < kOwnRows; ++own) {
    const int end = segment.keys_seen(p, QueryRow(p, first_row() + query_row(own)).query);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = segment.tile_start(tile) + upper_token() + 8 * half;
      if (position < tile * kTile || position >= end) logits[accumulator(own, half)] = -kInfinity;
    }
  }
}

struct Softmax {
  float reference[kOwnRows];        // what is subtracted from each row's logits; the same in all warps
  float sum[kOwnRows] = {};         // over this lane's tokens only
  float weight_sum[kOwnRows] = {};  // of the weights as the value product gets them

  DEVICE Softmax() {
#pragma unroll
    for (float& each : reference) each = kLowest;
  }

  // A row moves only for its own logits, so its bits do not depend on the other rows.
  DEVICE void raise_references(const float (&logits)[kLogits], Handover& handover) {
    auto& maxima = workspace().maxima;
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const float largest =
          max_over_lanes<4, 32>(fmaxf(logits[accumulator(own, 0)], logits[accumulator(own, 1)]));
      if (lane_index() < 4) maxima[warp_in_group()][query_row(own)] = largest;
    }
    named_sync(kScorerBarrier, kGroupThreads);  // all four warps' maxima are written
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const int row = query_row(own);
      const float largest =
          fmaxf(fmaxf(maxima[0][row], maxima[1][row]), fmaxf(maxima[2][row], maxima[3][row]));
      const float raised =
          largest - reference[own] > kCeiling ? __fadd_ru(largest, -kHeadroom) : reference[own];
      const float rescale = exp2_fast(reference[own] - raised);
      if (upper_token() == 0) handover.rescale[row] = rescale;
      reference[own] = raised;
      sum[own] = __fmul_rn(sum[own], rescale);
      weight_sum[own] = __fmul_rn(weight_sum[own], rescale);
    }
  }

  DEVICE void exponentiate(float (&logits)[kLogits], const float (&unscale)[2], Handover& handover) {
    float excess = 0;
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      excess =
          fmaxf(excess, fmaxf(logits[accumulator(own, 0)], logits[accumulator(own, 1)]) - reference[own]);
    }
    // Past this barrier, too, no warp still reads the RoPE values that the weights will replace.
    const bool rescaled = any_scorer_thread(excess > kCeiling);
    if (rescaled) raise_references(logits, handover);
    if (thread_in_group() == 0) handover.rescaled = rescaled;
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& weight = logits[accumulator(own, half)];
        weight = exp2_fast(weight - reference[own]);
        sum[own] += weight * unscale[half];
        // The largest weight need not be a power of two. Dividing by this sum cancels its rounding.
        weight_sum[own] += kByteCache ? weight : unpack_pair<kWeights>(pack_pair<kWeights>(0, weight)).y;
      }
    }
  }

  DEVICE void finish(const Params& p, const Segment& segment, Handover& handover) const {
    Workspace& shared = workspace();
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const float total = sum_over_lanes<4, 32>(sum[own]);
      const float weights = kCache == kFp8 ? total : sum_over_lanes<4, 32>(weight_sum[own]);
      if (lane_index() >= 4) continue;
      shared.sums[warp_in_group()][query_row(own)] = total;
      shared.weight_sums[warp_in_group()][query_row(own)] = weights;
      if (upper_token() == 0) shared.references[query_row(own)] = reference[own];
    }
    named_sync(kScorerBarrier, kGroupThreads);  // all four warps' sums are written
    const int row = thread_in_group();
    if (row >= min(kRows, segment.live_rows(p))) return;
    float total = 0, weights = 0;
#pragma unroll
    for (int warp = 0; warp < kGroupWarps; ++warp)
      total += shared.sums[warp][row], weights += shared.weight_sums[warp][row];
    segment.store_lse(p, row, shared.references[row] + __log2f(total));
    const float factor = inverse_or_zero(kByteCache ? total : weights) * segment.value_scale(p);
    // A partial result of fp8 values is kept as their weighted mean, which fits fp16.
    const bool as_mean = kByteCache && !segment.is_whole();
    handover.final_factor[row] = as_mean ? inverse_or_zero(weights) : factor;
#pragma unroll
    for (int group = 0; as_mean && group < kValueGroups; ++group)
      segment.store_partial_scale(p, row, group, weights * factor);
  }
};

// Writes a product into a chunk, with each query row's 64 values side by side.
DEVICE void store_transposed(const float (&product)[kLogits], bool as_fp16, u32 chunk) {
  const int lane = lane_index();
  const u32 first = chunk + swizzled(lane / 16 * 8 + lane % 8, 2 * warp_in_group() + lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = pack_pair(as_fp16, product[8 * step + 2 * i], product[8 * step + 2 * i + 1]);
    store_matrices<true>(first + step * 16 * 128, pairs);
  }
}

DEVICE void score_segment(const Params& p, const Segment& segment, Stage& stage) {
  const float scale = segment.logit_scale(p);
  Queries& queries = workspace().queries;
  if constexpr (kDirectProduct) {
    copy_queries(queries, p, segment);
  } else {
    widen_queries(queries, p, segment, scale);
  }
  fence_async_proxy();
  named_sync(kScorerBarrier, kGroupThreads);  // every warp multiplies by all the query rows

  Softmax softmax;
#pragma unroll 1
  for (int left = segment.tiles; left > 0; --left, stage.advance()) {
    float logits[kLogits], unscale[2] = {1, 1};
    stage.wait_until_loaded();
    if constexpr (kScaled) {
      multiply_scaled(logits, stage);
    } else if constexpr (kDirectProduct) {
      multiply_directly(logits, stage);
    } else {
      multiply_widened<(kLatent + kRope) / 32>(logits, stage, [](int) {});
    }
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      logits[i] = __fmul_rn(logits[i], kDirectProduct ? scale : queries.factor[query_row(i / 4 * 2 + i % 2)]);
    }
    if constexpr (kScaled) fold_scales(logits, unscale, stage);
    const int tile = segment.first_tile + segment.tiles - left;
    if (segment.needs_mask(p, tile)) mask_logits(logits, p, segment, tile);

    Handover& handover = workspace().handovers[stage.index()];
    softmax.exponentiate(logits, unscale, handover);
    store_transposed(logits, kWeights == kFp16, stage.address() + kTailOffset);
    fence_async_proxy();
    if (left == 1) softmax.finish(p, segment, handover);
    warp_arrive(stage.scored());
  }
}
