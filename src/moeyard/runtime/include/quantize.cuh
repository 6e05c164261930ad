// Rounds values to the number formats, with the bits of formats/encode.py. Builds as CUDA, HIP or plain C++.
//
// A thread holds a piece of 8 neighbouring values. It takes their `largest_magnitude`, finds the integer
// maximum of that over the threads that share a scale, and hands the result to one of the scales below.
#pragma once

#include "elements.cuh"

namespace quant {

using namespace elements;
using namespace elements::math;

constexpr int kPiece = 8;
constexpr int kPiecesInBlock = 4;
constexpr int kPiecesInGroup = 16;  // of "fp8_group"
constexpr u32 kInfinityBits = 0x7f800000;

// Magnitudes are compared as the bits of an fp32, so that a NaN beats everything.
DEVICE u32 largest_magnitude(const float (&values)[kPiece]) {
  u32 doubled = 0;  // shifted left, which drops the sign
#pragma unroll
  for (int i = 0; i < kPiece; ++i) doubled = larger(doubled, bits_of(values[i]) << 1);
  return doubled >> 1;
}

// The formats that MxScale and RowScale encode.
template <class F>
constexpr bool kTakesMxScale = F::kScale == kE8m0 && F::kBlock == kPiece * kPiecesInBlock;
template <class F>
constexpr bool kTakesRowScale = F::kHasRowScale && F::kScale == kFp32 && F::kElement == kE4m3;
template <class F>
constexpr bool kTakesGroupScale =
    F::kBlock == kPiece * kPiecesInGroup && F::kScale == kFp32 && F::kElement == kE4m3;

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
    const float inverse = float_of((254 - byte) << 23);
    u64 codes = 0;
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      codes |= u64{round_pair<kElement>(values[i] * inverse, values[i + 1] * inverse)}
               << (i * kBitsOf<kElement>);
    }
    return byte == 255 ? 0 : codes;
  }
};

// The fp32 scale of E4M3 elements: those of a row, of a group or of a square block.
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
      codes |= u64{round_pair<kE4m3>(divided(values[i]), divided(values[i + 1]))} << (i * 8);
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

// The 16-bit scale of an INT4 group, whose 16 codes span from minus to plus its largest magnitude.
template <Element kScale>
struct Int4Scale {
  u16 value;

  DEVICE explicit Int4Scale(u32 largest) : is_finite(largest < kInfinityBits) {
    // `half_scale_range` of formats/encode.py
    constexpr float kLeast = kScale == kFp16 ? 0x1p-24f : 0x1p-126f;
    constexpr float kMost = kScale == kFp16 ? 0x1.ffcp12f : 0x1.fep124f;
    const u16 rounded = round_pair<kScale>(clamp(float_of(largest) / 7.5f, kLeast, kMost), 0);
    value = is_finite ? rounded : kScale == kFp16 ? 0x7e00 : 0x7fc0;
  }

  DEVICE u32 encode(const float (&values)[kPiece]) const {
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const float quotient = is_finite ? values[i] / half_to_float(value, kScale) : 0;
      // Adding 2^23 rounds to a whole number, and leaves that in the low bits.
      codes |= (bits_of(clamp(quotient, -8.f, 7.f) + (0x1p23f + 8)) & 15) << 4 * i;
    }
    return codes;
  }

 private:
  bool is_finite;
};

constexpr float kSmallestGlobalScale = 0x1p-117f;

// The E4M3 scale of an NVFP4 block, beneath its row's global scale.
struct Nvfp4Scale {
  u8 value;

  DEVICE Nvfp4Scale(u32 largest, float global_scale) {
    const bool is_finite = largest < kInfinityBits && global_scale >= kSmallestGlobalScale &&
                           bits_of(global_scale) < kInfinityBits;
    const float wanted = clamp(float_of(largest) / 6.f / global_scale, 0x1p-9f, 448.f);
    value = is_finite ? round_pair<kE4m3>(wanted, 0) : kNan;
    float widened[2];
    widen_e4m3_pair(value, widened);
    divisor = widened[0] * global_scale;
  }

  DEVICE u32 encode(const float (&values)[kPiece]) const {
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) codes |= round_to_e2m1(values[i] / divisor) << 4 * i;
    return value == kNan ? 0 : codes;
  }

 private:
  static constexpr u8 kNan = 0x7f;
  float divisor;
};

}  // namespace quant
