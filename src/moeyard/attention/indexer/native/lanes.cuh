// Sums over the lanes of a warp.
#pragma once

#include "warp_scan.cuh"

DEVICE int own_lane() { return threadIdx.x % 32; }

DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(kWholeWarp, value); }
