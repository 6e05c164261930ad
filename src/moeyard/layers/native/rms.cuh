// RMSNorm's arithmetic, on 8 elements of the 16-bit type TYPE or of fp32.
#pragma once

#include "../../moe/native/rows.cuh"

// Eight elements in fp32, which stand in for a Vector.
struct alignas(16) WideVector {
  float values[8];

  DEVICE float get(int element, int) const { return values[element]; }

  static DEVICE WideVector rounded(const float (&values)[8], int) {
    WideVector result;
#pragma unroll
    for (int element = 0; element < 8; ++element) result.values[element] = values[element];
    return result;
  }
};

// Adds the products to `sum`, in order.
template <class Eight>
DEVICE float add_products(float sum, const Eight& a, const Eight& b) {
#pragma unroll
  for (int element = 0; element < 8; ++element) sum = fmaf(a.get(element, TYPE), b.get(element, TYPE), sum);
  return sum;
}

DEVICE float inverse_rms(float sum_of_squares, int width, float eps) {
  return rsqrtf(sum_of_squares / width + eps);
}

template <class Eight>
DEVICE Vector normed(const Eight& x, float inverse, const Vector& weight) {
  float values[8];
#pragma unroll
  for (int element = 0; element < 8; ++element) {
    values[element] = x.get(element, TYPE) * inverse * weight.get(element, TYPE);
  }
  return Vector::rounded(values, TYPE);
}
