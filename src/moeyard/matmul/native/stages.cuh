// How a consumer takes a stage of the ring, gives it back, and shares the tensor cores with its neighbours.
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

// Warpgroups that start their products together also end them together, and then the tensor cores idle while
// all of them add. So they take turns.
struct Turns {
  static constexpr bool kTaken = XP_TURNS && ROW_GROUPS > 1 && K_GROUPS == 1;
  static constexpr int kFirstBarrier = 8;

  static DEVICE void take(Place at) {
    if constexpr (kTaken) named_sync(kFirstBarrier + at.row_group, 256);
  }
  static DEVICE void pass(Place at) {
    if constexpr (kTaken) named_arrive(kFirstBarrier + (at.row_group + 1) % ROW_GROUPS, 256);
  }
  static DEVICE void open(Place at) {
    if (at.row_group == ROW_GROUPS - 1) pass(at);
  }
  static DEVICE void close(Place at) {
    if (at.row_group == 0) take(at);
  }
};
