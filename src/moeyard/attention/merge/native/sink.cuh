// A sink is one more logit in the softmax's denominator, with no value.
#pragma once

#include "warp_math.cuh"

// The share of the softmax that is left to the keys. Both logarithms are natural.
DEVICE float share_beside_sink(float lse, float sink) {
  return sink == -kInfinity ? 1 : __fdividef(1, 1 + __expf(sink - lse));
}
