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

// An operand in any stage, for a loop that works out the next stage's while its products run.
template <int kStageBytes>
struct StageOperand {
  u32 first_start, layout;  // the two words of the first stage's descriptor
  u64 current;

  DEVICE StageOperand(u64 first, const Ring& ring) : first_start(as_uniform(first)), layout(first >> 32) {
    follow(ring);
  }

  DEVICE void follow(const Ring& ring) {
    const u32 start = first_start + ring.stage * (kStageBytes / 16);
    asm volatile("mov.b64 %0, {%1, %2};" : "=l"(current) : "r"(start), "r"(layout));  // opaque, as above
  }
};

DEVICE void release_stage(u32 empty, int lane) {
  if constexpr (MULTICAST == 1) {
    if (lane == 0) barrier_arrive(empty);
  } else {
    if (lane < MULTICAST) barrier_arrive_in_block(empty, rank_in_cluster(split_rank(), lane));
  }
}

DEVICE void wait_for_stage(const Ring& ring) {
  barrier_wait(ring.full(), ring.parity);
  if constexpr (GATHERED) fence_async_proxy();  // gathered tokens are ordinary writes
}
