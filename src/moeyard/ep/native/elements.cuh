// Between 16 bytes of a float format and fp32. The order of the formats is that of legs.py.
#pragma once

#include "platform.cuh"
#include "quantize.cuh"

enum Type { kFloat32, kBFloat16, kFloat16, kFloat8 };

template <int kType>
constexpr int kElementBytes = kType == kFloat32  ? 4
                              : kType == kFloat8 ? 1
                                                 : 2;

using quant::bits_of;
using quant::float_of;

#if defined(HOST_PLATFORM) || defined(__HIP__)

DEVICE float widen_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

template <int kType>
DEVICE u32 round_to_16_bits(float value) {
  if (kType == kFloat16) return __builtin_bit_cast(u16, static_cast<_Float16>(value));
  const u32 bits = bits_of(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int kType>
DEVICE u32 round_pair(float low, float high) {
  return round_to_16_bits<kType>(low) | round_to_16_bits<kType>(high) << 16;
}

#else

DEVICE float widen_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

template <int kType>
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (kType == kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

#endif

// Two E4M3 bytes. Moved into an fp16, a byte spells its value over 256, subnormals included.
DEVICE void widen_fp8_pair(u16 pair, float* values) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  values[0] = widen_half(halves), values[1] = widen_half(halves >> 16);
#else
  for (int i = 0; i < 2; ++i) {
    const u32 size = pair >> 8 * i & 0x7f, sign = pair >> 8 * i & 0x80;
    values[i] = 256 * widen_half(size == 0x7f ? 0x7fff : sign << 8 | size << 7);
  }
#endif
}

// Saturates, and keeps NaN.
DEVICE u32 round_fp8_pair(float low, float high) {
  const u32 pair = quant::round_pair<quant::kE4M3>(low, high);
#if __CUDA_ARCH__ >= 890
  return pair;
#else
  return pair | (low != low ? 0x7f : 0) | (high != high ? 0x7f00 : 0);
#endif
}

template <int kType>
DEVICE void unpack(const Vector& vector, float* values) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 word = vector.word[i];
    if constexpr (kType == kFloat32) {
      values[i] = float_of(word);
    } else if constexpr (kType == kBFloat16) {
      values[2 * i] = float_of(word << 16), values[2 * i + 1] = float_of(word & 0xffff0000);
    } else if constexpr (kType == kFloat16) {
      values[2 * i] = widen_half(word), values[2 * i + 1] = widen_half(word >> 16);
    } else {
      widen_fp8_pair(word, values + 4 * i), widen_fp8_pair(word >> 16, values + 4 * i + 2);
    }
  }
}

template <int kType>
DEVICE Vector pack(const float* values) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* v = values + i * 4 / kElementBytes<kType>;
    if constexpr (kType == kFloat32) {
      vector.word[i] = bits_of(v[0]);
    } else if constexpr (kType == kFloat8) {
      vector.word[i] = round_fp8_pair(v[0], v[1]) | round_fp8_pair(v[2], v[3]) << 16;
    } else {
      vector.word[i] = round_pair<kType>(v[0], v[1]);
    }
  }
  return vector;
}
