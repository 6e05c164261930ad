// How a consumer takes a stage of the ring, and gives it back.
#pragma once

#include "tiles.cuh"
#include "wgmma.cuh"

// The stage's tokens, as an operand. Were the compiler to see through it, each product would assemble its own
// with three instructions, in place of one addition.
DEVICE u64 tokens_of(const Ring& ring) {
  u64 tokens = matrix_descriptor(shared_at(kTokensAt)) + u32(ring.stage * (kTokenStageBytes / 16));
  asm volatile("" : "+l"(tokens));
  return tokens;
}

DEVICE void release_stage(u32 empty, int lane) {
  if constexpr (MULTICAST == 1) {
    if (lane == 0) barrier_arrive(empty);
  } else {
    if (lane < MULTICAST) barrier_arrive_in_block(empty, rank_in_cluster(split_rank(), lane));
  }
}

// Whether `wait_for_stage` would return at once.
DEVICE bool is_full(const Ring& ring) {
  u32 full;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(full)
      : "r"(ring.full()), "r"(ring.parity)
      : "memory");
  return full;
}

DEVICE void wait_for_stage(const Ring& ring) {
  barrier_wait(ring.full(), ring.parity);
  if constexpr (GATHERED) fence_async_proxy();  // gathered tokens are ordinary writes
}
