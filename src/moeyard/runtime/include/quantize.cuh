// Rounds values to the number formats, with the bits of formats/encode.py. Builds as CUDA, HIP or plain C++.
//
// A thread holds a piece of 8 neighbouring values. It takes their `largest_magnitude`, finds the integer
// maximum of that over the threads that share a scale, and hands the result to an MxScale or a RowScale.
#pragma once

#include "types.cuh"

namespace quant {

enum Element { kE2M1, kE4M3, kE5M2 };

constexpr int kPiece = 8;
constexpr int kPiecesInBlock = 4;
constexpr u32 kInfinityBits = 0x7f800000;

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

#ifdef __CUDACC_RTC__
DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float absolute(float value) { return fabsf(value); }
#else
DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float absolute(float value) { return __builtin_fabsf(value); }
#endif

DEVICE u32 larger(u32 a, u32 b) { return a > b ? a : b; }
DEVICE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }

// Magnitudes are compared as the bits of an fp32, so that a NaN beats everything.
DEVICE u32 largest_magnitude(const float (&values)[kPiece]) {
  u32 doubled = 0;  // shifted left, which drops the sign
#pragma unroll
  for (int i = 0; i < kPiece; ++i) doubled = larger(doubled, bits_of(values[i]) << 1);
  return doubled >> 1;
}

// E2M1 steps by 1/2, then 1, then 2. So its code is the lowest of three lines, each rounded by adding 2^23.
DEVICE u32 round_to_e2m1(float value) {
  constexpr float kShift = 0x1p23f;
  const float size = absolute(value);
  const u32 fine = smaller(bits_of(fused(size, 2, kShift)), bits_of(size + (kShift + 2)));
  const u32 coarse = smaller(bits_of(fused(size, 0.5f, kShift + 4)), bits_of(kShift + 7));
  return (smaller(fine, coarse) & 7) | (bits_of(value) >> 31 << 3);
}

// Adds a number whose last place is the element's step, and whose low bits are the code of its binade.
template <Element kElement>
DEVICE u32 round_to_fp8(float value) {
  constexpr int kMantissa = kElement == kE4M3 ? 3 : 2;
  constexpr u32 kLeastNormal = kElement == kE4M3 ? 127 - 6 : 127 - 14;
  const u32 size = smaller(bits_of(absolute(value)), bits_of(kElement == kE4M3 ? 448.f : 57344.f));
  const u32 exponent = larger(size >> 23, kLeastNormal);
  const u32 shift = (exponent + 23 - kMantissa) << 23 | (exponent - kLeastNormal) << kMantissa;
  return (bits_of(float_of(size) + float_of(shift)) & 0x7f) | (bits_of(value) >> 31 << 7);
}

template <Element kElement>
DEVICE u32 round_pair(float low, float high) {
  if constexpr (kElement == kE2M1) {
    return round_to_e2m1(low) | round_to_e2m1(high) << 4;
  } else {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    if constexpr (kElement == kE4M3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
#else
    return round_to_fp8<kElement>(low) | round_to_fp8<kElement>(high) << 8;
#endif
  }
}

// The scale of an MX block. `scale_offset` comes from the function of that name in formats/encode.py.
struct MxScale {
  u32 byte;

  DEVICE MxScale(u32 largest, int scale_offset) {
    const int moved = static_cast<int>(largest + scale_offset);
    byte = largest >= kInfinityBits ? 255 : moved < 0 ? 0 : moved >> 23;
  }

  // The piece's codes, the first lowest. Those of E2M1 fill the low 32 bits.
  template <Element kElement>
  DEVICE u64 encode(const float (&values)[kPiece]) const {
    constexpr int kBits = kElement == kE2M1 ? 4 : 8;
    const float inverse = float_of((254 - byte) << 23);
    u64 codes = 0;
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      codes |= u64{round_pair<kElement>(values[i] * inverse, values[i + 1] * inverse)} << (i * kBits);
    }
    return byte == 255 ? 0 : codes;
  }
};

// The scale of an "fp8_row" row.
struct RowScale {
  float value;

  DEVICE explicit RowScale(u32 largest) {
    const u32 normal = larger(bits_of(float_of(largest) / 448.f), bits_of(0x1p-126f));
    value = float_of(largest >= kInfinityBits ? 0x7fc00000 : normal);
    // Dividing by the scale's exponent and mantissa in turn keeps the remainder below from underflowing.
    inverse_power = float_of((254 << 23) - (normal & kInfinityBits));
    mantissa = value * inverse_power;
    inverse_mantissa = 1 / mantissa;
  }

  DEVICE u64 encode(const float (&values)[kPiece]) const {
    u64 codes = 0;
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      codes |= u64{round_pair<kE4M3>(divided(values[i]), divided(values[i + 1]))} << (i * 8);
    }
    return value != value ? 0 : codes;
  }

 private:
  float inverse_power, mantissa, inverse_mantissa;

  // One correction by the exact remainder gives the correctly rounded quotient.
  DEVICE float divided(float x) const {
    const float numerator = x * inverse_power, estimate = numerator * inverse_mantissa;
    return fused(-fused(estimate, mantissa, -numerator), inverse_mantissa, estimate);
  }
};

}  // namespace quant
