// A running sum over the lanes of a warp.
#pragma once

#include "types.cuh"

constexpr u32 kWholeWarp = ~0u;

// Over this lane and those below it.
template <class T>
DEVICE T running_sum(T value, int lane = threadIdx.x % 32) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T lower = __shfl_up_sync(kWholeWarp, value, step);
    if (lane >= step) value += lower;
  }
  return value;
}
