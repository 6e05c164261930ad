// How a consumer takes a stage of the ring, and gives it back.
#pragma once

#include "tiles.cuh"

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
