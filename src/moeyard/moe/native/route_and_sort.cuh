// Top-k routing that also sends each token to the SHARED experts which follow the routed ones, with weight 1.
//
// With SORTS, one block serves up to 32 tokens and gives what sorting.cuh would. An expert's tokens are then
// the bits of one word, so a row's place is a count of bits. Without, it stores the ids.
//
// Macros: those of choosing.cuh, SHARED, SORTS.
#include "choosing.cuh"

struct RouteAndSortParams {
  const float* logits;  // dense
  const void* bias;     // may be null
  int* ids;
  float* weights;
  int* offsets;
  int* positions;
  int* sources;
  int bias_type;
  int aligned_bias_bytes;
  int tokens;
  int top_k;
  float scale;
  float smallest_sum;
  bool normalize;
};

constexpr int kAllExperts = EXPERTS + SHARED;
constexpr int kScanned = ceil_div(kAllExperts, 32);  // by each lane

// Stores the token's weights, and gives lane k its k-th expert, or -1.
DEVICE int route_token(const RouteAndSortParams& p, i64 token, int lane) {
  float scores[kHeld], biases[kHeld] = {};
  const auto expert_of = [&](int held) { return min(32 * held + lane, EXPERTS - 1); };
#pragma unroll
  for (int held = 0; held < kHeld; ++held) scores[held] = p.logits[token * EXPERTS + expert_of(held)];
  if (p.bias) load_floats(biases, p.bias, p.bias_type, expert_of);
  if (32 * (kHeld - 1) + lane >= EXPERTS) scores[kHeld - 1] = __uint_as_float(0xff800000);  // -inf
  logits_to_scores(scores);

  const Choice choice = choose(p.top_k, scores, biases, lane);
  const float weight = p.normalize ? choice.score / (warp_sum(choice.score) + p.smallest_sum) : choice.score;
  if (lane >= p.top_k + SHARED) return -1;
  p.weights[token * (p.top_k + SHARED) + lane] = lane < p.top_k ? weight * p.scale : 1.0f;
  return lane < p.top_k ? choice.expert : EXPERTS + lane - p.top_k;
}

// By one warp.
DEVICE void find_offsets(const RouteAndSortParams& p, const u32* tokens_of, int* first_row, int lane) {
  int counts[kScanned], own = 0;
#pragma unroll
  for (int index = 0; index < kScanned; ++index)
    own += counts[index] = __popc(tokens_of[lane * kScanned + index]);
  const int end = running_sum(own, lane);
  int row = end - own;
#pragma unroll
  for (int index = 0; index < kScanned; ++index) {
    const int expert = lane * kScanned + index;
    if (expert < kAllExperts) p.offsets[expert] = first_row[expert] = row;
    row += counts[index];
  }
  if (lane == 31) p.offsets[kAllExperts] = end;
}

extern "C" __global__ void __launch_bounds__(SORTS ? 1024 : 128, 1)
    moe_route_and_sort(const __grid_constant__ RouteAndSortParams p) {
  __shared__ u32 tokens_of[32 * kScanned];
  __shared__ int first_row[kAllExperts];
  const int lane = threadIdx.x % 32;
  const i64 token = static_cast<i64>(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
  let_next_kernel_start();  // so that it fetches its weights meanwhile
  if (token == 0 && lane == 0 && p.aligned_bias_bytes) bulk_prefetch_l2(p.bias, p.aligned_bias_bytes);
  if constexpr (SORTS) {
    for (int expert = threadIdx.x; expert < 32 * kScanned; expert += blockDim.x) tokens_of[expert] = 0;
    __syncthreads();  // the words are zero before any bit is set
  }
  wait_for_previous_kernel();

  const int expert = token < p.tokens ? route_token(p, token, lane) : -1;
  const i64 pair = token * (p.top_k + SHARED) + lane;
  if constexpr (SORTS) {
    const u32 own_bit = 1u << token;
    if (expert >= 0) atomicOr(tokens_of + expert, own_bit);
    __syncthreads();  // every bit is set before any is counted
    if (token == 0) find_offsets(p, tokens_of, first_row, lane);
    __syncthreads();  // shares the first rows
    if (expert < 0) return;
    const int row = first_row[expert] + __popc(tokens_of[expert] & (own_bit - 1));
    p.positions[pair] = row;
    p.sources[row] = token;
  } else if (expert >= 0) {
    p.ids[pair] = expert;
  }
}
