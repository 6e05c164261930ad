// The element types, the formats made of them, and their conversions. Builds as CUDA, HIP or plain C++.
//
// A pair is two elements in the low bits of a word, the first lowest. Rounding is to nearest, ties to even.
#pragma once

#include "types.cuh"

#if defined(__CUDA_ARCH__)
#define HAS_PTX 1
#define HAS_FP8_CONVERSIONS (__CUDA_ARCH__ >= 890)
#else
#define HAS_PTX 0
#define HAS_FP8_CONVERSIONS 0
#endif

namespace elements {

// The codes of formats/elements.py.
enum Element { kNoElement = -1, kBf16, kFp16, kFp32, kE2m1, kE4m3, kE5m2, kE8m0, kInt4 };

template <Element kType>
constexpr int kBitsOf = kType == kFp32                     ? 32
                        : kType == kBf16 || kType == kFp16 ? 16
                        : kType == kE2m1 || kType == kInt4 ? 4
                                                           : 8;
template <Element kType>
constexpr int kBytesOf = kBitsOf<kType> / 8;

// A record of formats/numbers.py, from the three macros of its `constants`.
template <int kElementCode, int kScaleCode, int kBlockSize>
struct Format {
  static constexpr Element kElement = Element(kElementCode), kScale = Element(kScaleCode);
  static constexpr int kBlock = kBlockSize;  // elements that share a scale; 0 for the whole row
  static constexpr bool kHasBlockScales = kBlock > 0;
  static constexpr bool kHasRowScale = kScale != kNoElement && kBlock == 0;
};

struct FloatPair {
  float x, y;
};

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

// ---- Arithmetic that each compiler spells its own way

namespace math {

#ifdef __CUDACC_RTC__
DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float absolute(float value) { return fabsf(value); }
#else
DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float absolute(float value) { return __builtin_fabsf(value); }
#endif

DEVICE u32 larger(u32 a, u32 b) { return a > b ? a : b; }
DEVICE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }

}  // namespace math

// ---- Widening, which is exact

DEVICE float fp16_to_float(u16 bits) {
#if HAS_PTX
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  return __builtin_bit_cast(_Float16, bits);
#endif
}

// The bf16 or fp16 in the low 16 bits. The type may be known only at run time.
DEVICE float half_to_float(u32 bits, int type) {
  if (type == kBf16) return float_of(bits << 16);
  return fp16_to_float(bits);
}

// The top mantissa bit makes 2^-127 of byte 0, and NaN of byte 255.
DEVICE float e8m0_to_float(u32 byte) { return float_of(byte << 23 | (byte == 0 || byte == 255) << 22); }

#if HAS_FP8_CONVERSIONS
// The low (0) or the high (1) two bytes of a word, as two fp16.
template <Element kFrom>
DEVICE u32 fp8_to_fp16(u32 word, int pair) {
  if constexpr (kFrom == kE5m2) return __byte_perm(word, 0, pair ? 0x3424 : 0x1404);
  u32 values;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(values) : "h"(u16(word >> 16 * pair)));
  return values;
}

// All four bytes at once.
DEVICE void e4m3_to_fp16(u32 four, u32& low, u32& high) {
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
      : "=r"(low), "=r"(high)
      : "r"(four));
}
#endif

template <Element kFrom>
DEVICE FloatPair widen_pair(u32 pair) {
  if constexpr (kFrom == kBf16) {
    return {float_of(pair << 16), float_of(pair & 0xffff0000)};
  } else {
    static_assert(kFrom == kFp16);
#if HAS_PTX
    FloatPair values;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
#else
    return {fp16_to_float(pair), fp16_to_float(pair >> 16)};
#endif
  }
}

DEVICE void widen_e4m3_pair(u16 pair, float* values) {
#if HAS_FP8_CONVERSIONS
  const u32 halves = fp8_to_fp16<kE4m3>(pair, 0);
  values[0] = fp16_to_float(halves), values[1] = fp16_to_float(halves >> 16);
#else
  // Moved into an fp16, a byte spells its value over 256, subnormals included.
  for (int i = 0; i < 2; ++i) {
    const u32 size = pair >> 8 * i & 0x7f, sign = pair >> 8 * i & 0x80;
    values[i] = 256 * fp16_to_float(size == 0x7f ? 0x7fff : sign << 8 | size << 7);
  }
#endif
}

// ---- Rounding. Elements of 8 bits and fewer saturate, and what they make of a NaN depends on the GPU.

// E2M1 steps by 1/2, then 1, then 2. So its code is the lowest of three lines, each rounded by adding 2^23.
DEVICE u32 round_to_e2m1(float value) {
  using namespace math;
  constexpr float kShift = 0x1p23f;
  const float size = absolute(value);
  const u32 fine = smaller(bits_of(fused(size, 2, kShift)), bits_of(size + (kShift + 2)));
  const u32 coarse = smaller(bits_of(fused(size, 0.5f, kShift + 4)), bits_of(kShift + 7));
  return (smaller(fine, coarse) & 7) | (bits_of(value) >> 31 << 3);
}

// Adds a number whose last place is the element's step, and whose low bits are the code of its binade.
template <Element kTo>
DEVICE u32 round_to_fp8(float value) {
  using namespace math;
  constexpr int kMantissa = kTo == kE4m3 ? 3 : 2;
  constexpr u32 kLeastNormal = kTo == kE4m3 ? 127 - 6 : 127 - 14;
  const u32 size = smaller(bits_of(absolute(value)), bits_of(kTo == kE4m3 ? 448.f : 57344.f));
  const u32 exponent = larger(size >> 23, kLeastNormal);
  const u32 shift = (exponent + 23 - kMantissa) << 23 | (exponent - kLeastNormal) << kMantissa;
  return (bits_of(float_of(size) + float_of(shift)) & 0x7f) | (bits_of(value) >> 31 << 7);
}

#if !HAS_PTX
template <Element kTo>
DEVICE u32 round_to_half(float value) {
  if (kTo == kFp16) return __builtin_bit_cast(u16, static_cast<_Float16>(value));
  const u32 bits = bits_of(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#endif

template <Element kTo>
DEVICE u32 round_pair(float low, float high) {
  if constexpr (kTo == kE2m1) {
    return round_to_e2m1(low) | round_to_e2m1(high) << 4;
  } else if constexpr (kTo == kE4m3 || kTo == kE5m2) {
#if HAS_FP8_CONVERSIONS
    u16 pair;
    if constexpr (kTo == kE4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
#else
    return round_to_fp8<kTo>(low) | round_to_fp8<kTo>(high) << 8;
#endif
  } else {
    static_assert(kTo == kBf16 || kTo == kFp16);
#if HAS_PTX
    u32 pair;
    if constexpr (kTo == kFp16) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
#else
    return round_to_half<kTo>(low) | round_to_half<kTo>(high) << 16;
#endif
  }
}

// To fp16 or else bf16, as decided at run time.
DEVICE u32 round_pair(bool as_fp16, float low, float high) {
  return as_fp16 ? round_pair<kFp16>(low, high) : round_pair<kBf16>(low, high);
}

// Keeps NaN on every GPU.
DEVICE u32 round_pair_to_e4m3_or_nan(float low, float high) {
  const u32 pair = round_pair<kE4m3>(low, high);
  if constexpr (HAS_FP8_CONVERSIONS) return pair;
  return pair | (low != low ? 0x7f : 0) | (high != high ? 0x7f00 : 0);
}

#if HAS_FP8_CONVERSIONS
// Two pairs at once.
DEVICE void round_four_to_e4m3(float4 values, u32& four) {
  asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
      "mov.b32 %0, {a, b}; }"
      : "=r"(four)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
}
#endif

}  // namespace elements
