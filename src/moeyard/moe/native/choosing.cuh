// How a warp chooses one token's experts. Lane l holds experts l, l + 32 and so on.
// Scores become integer keys in the same order, so that one instruction finds the warp's best.
//
// Macros: EXPERTS, GROUPS, TOP_GROUPS, SCORING.
#pragma once

#include "rows.cuh"

enum Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };  // SCORINGS of spec.py

constexpr int kHeld = (EXPERTS + 31) / 32;
constexpr int kGroupSize = EXPERTS / GROUPS;
constexpr u32 kBarred = 0;  // below every score's key

// NaN ranks as infinity does.
DEVICE u32 key_of(float score) {
  const u32 bits = score != score ? 0x7f800000 : __float_as_uint(score + 0.0f);  // -0 + 0 is 0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float score_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

DEVICE void logits_to_scores(float (&values)[kHeld]) {
  if constexpr (SCORING == kSigmoid) {
    for (float& value : values) value = 1.0f / (1.0f + expf(-value));
  } else if constexpr (SCORING == kSqrtSoftplus) {
#pragma unroll
    for (float& value : values) value = sqrtf(fmaxf(value, 0) + log1pf(expf(-fabsf(value))));
  } else {
    float largest = values[0], sum = 0;
    for (const float value : values) largest = fmaxf(largest, value);
    largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
    for (float& value : values) sum += value = expf(value - largest);
    sum = warp_sum(sum);
    for (float& value : values) value /= sum;
  }
}

// The key of a group: its best score under softmax, and otherwise the sum of its best two.
DEVICE u32 key_of_group(const u32 (&keys)[kHeld], int group, int lane) {
  u32 first = kBarred, second = kBarred;
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    if (32 * held >= (group + 1) * kGroupSize || 32 * held + 31 < group * kGroupSize) continue;
    const u32 key = (32 * held + lane) / kGroupSize == group ? keys[held] : kBarred;
    second = max(second, min(first, key));
    first = max(first, key);
  }
  const u32 best = __reduce_max_sync(kWholeWarp, first);
  if constexpr (SCORING == kSoftmax) return best;
  const int owner = __ffs(__ballot_sync(kWholeWarp, first == best)) - 1;
  return key_of(score_of(best) + score_of(__reduce_max_sync(kWholeWarp, lane == owner ? second : first)));
}

DEVICE void bar_worse_groups(u32 (&keys)[kHeld], int lane) {
  u32 group_keys[GROUPS], own = kBarred;  // lane g speaks for group g
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    group_keys[group] = key_of_group(keys, group, lane);
    if (lane == group) own = group_keys[group];
  }
  int better = 0;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    better += group_keys[group] > own || (group_keys[group] == own && group < lane);
  }
  const u32 allowed = __ballot_sync(kWholeWarp, lane < GROUPS && better < TOP_GROUPS);
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    if (!(allowed >> min((32 * held + lane) / kGroupSize, GROUPS - 1) & 1)) keys[held] = kBarred;
  }
}

// Lane k holds a token's k-th choice, and the lanes past the last hold a score of 0.
struct Choice {
  int expert;
  float score;
};

DEVICE Choice choose(const int& top_k, const float (&scores)[kHeld], const float (&biases)[kHeld], int lane) {
  u32 keys[kHeld];
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    keys[held] = 32 * held + lane < EXPERTS ? key_of(scores[held] + biases[held]) : kBarred;
  }
  if constexpr (TOP_GROUPS < GROUPS) bar_worse_groups(keys, lane);

  int chosen = 0;
  float weight = 0;
  for (int slot = 0; slot < top_k; ++slot) {
    u32 own_key = kBarred, own_expert = 0;
    float own_score = 0;
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (keys[held] > own_key) own_key = keys[held], own_expert = 32 * held + lane, own_score = scores[held];
    }
    const u32 best = __reduce_max_sync(kWholeWarp, own_key);
    const u32 expert = __reduce_min_sync(kWholeWarp, own_key == best ? own_expert : EXPERTS);
    const float score = __shfl_sync(kWholeWarp, own_score, expert % 32);
    if (lane == slot) chosen = expert, weight = score;
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (32 * held + lane == expert) keys[held] = kBarred;
    }
  }
  return {chosen, weight};
}
