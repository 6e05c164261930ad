// Top-k routing, with a warp for each token.
//
// Macros: those of choosing.cuh, and GIVEN (the ids come with the call, and are only weighed).
#include "choosing.cuh"

struct RouteParams {
  const void* logits;
  const void* bias;  // may be null
  int* ids;
  float* weights;
  i64 logits_stride;
  int logits_type;
  int bias_type;
  int tokens;
  int top_k;
  float scale;
  float smallest_sum;
  bool normalize;
  bool given_are_int64;
  const void* given;
};

DEVICE Choice look_up(const RouteParams& p, const float (&scores)[kHeld], i64 token, int lane) {
  const u64 id = lane < p.top_k ? load_index(p.given, p.given_are_int64, token * p.top_k + lane) : -1;
  Choice choice = {id < EXPERTS ? static_cast<int>(id) : -1, 0};
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    const float score = __shfl_sync(kWholeWarp, scores[held], choice.expert & 31);
    if (choice.expert >> 5 == held) choice.score = score;
  }
  return choice;
}

extern "C" __global__ void moe_route(const __grid_constant__ RouteParams p) {
  const int lane = threadIdx.x % 32;
  const i64 token = static_cast<i64>(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= p.tokens) return;

  // Score
  float scores[kHeld], biases[kHeld] = {};
  const auto expert_of = [&](int held) { return min(32 * held + lane, EXPERTS - 1); };
  load_floats(scores, p.logits, p.logits_type,
              [&](int held) { return token * p.logits_stride + expert_of(held); });
  if (p.bias) load_floats(biases, p.bias, p.bias_type, expert_of);
  if (32 * (kHeld - 1) + lane >= EXPERTS) scores[kHeld - 1] = __uint_as_float(0xff800000);  // -inf
  logits_to_scores(scores);

  const auto [chosen, score] =
      GIVEN ? look_up(p, scores, token, lane) : choose(p.top_k, scores, biases, lane);
  const float weight = p.normalize ? score / (warp_sum(score) + p.smallest_sum) : score;
  if (lane < p.top_k) {
    p.ids[token * p.top_k + lane] = chosen;
    p.weights[token * p.top_k + lane] = GIVEN && chosen < 0 ? 0 : weight * p.scale;
  }
}
