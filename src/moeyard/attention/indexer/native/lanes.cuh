// Sums over the lanes of a warp.
#pragma once

#include "types.cuh"

constexpr u32 kWholeWarp = ~0u;

DEVICE int own_lane() { return threadIdx.x % 32; }

DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(kWholeWarp, value); }

// Over this lane and those below it.
template <class T>
DEVICE T running_sum(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T lower = __shfl_up_sync(kWholeWarp, value, step);
    if (own_lane() >= step) value += lower;
  }
  return value;
}
