// The element types that the host can name, in the order of `TYPE_CODES` in `route.py`.
#pragma once

#include "types.cuh"

enum Type { kBf16, kFp16, kFp32, kE2m1, kE4m3, kE5m2 };

template <Type kTo>
DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (kTo == kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The low (0) or the high (1) two bytes of a word, as two fp16.
template <Type kFrom>
DEVICE u32 fp8_to_fp16(u32 word, int pair) {
  if constexpr (kFrom == kE5m2) return __byte_perm(word, 0, pair ? 0x3424 : 0x1404);
  u32 values;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(values) : "h"(u16(word >> 16 * pair)));
  return values;
}

DEVICE float fp16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
