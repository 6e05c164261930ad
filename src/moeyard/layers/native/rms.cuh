// RMSNorm's arithmetic, on 8 elements of the 16-bit type TYPE.
#pragma once

#include "../../moe/native/rows.cuh"

// Adds the products to `sum`, in order.
DEVICE float add_products(float sum, const Vector& a, const Vector& b) {
#pragma unroll
  for (int element = 0; element < 8; ++element) sum = fmaf(a.get(element, TYPE), b.get(element, TYPE), sum);
  return sum;
}

DEVICE float inverse_rms(float sum_of_squares, int width, float eps) {
  return rsqrtf(sum_of_squares / width + eps);
}

DEVICE Vector normed(const Vector& x, float inverse, const Vector& weight) {
  float values[8];
#pragma unroll
  for (int element = 0; element < 8; ++element) {
    values[element] = x.get(element, TYPE) * inverse * weight.get(element, TYPE);
  }
  return Vector::rounded(values, TYPE);
}
