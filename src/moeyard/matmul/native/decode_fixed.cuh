// Decodes weights that reach the tensor cores in one way, whatever their scales: 16-bit weights, INT4, NVFP4,
// and E4M3 with fp32 block scales, which the main loop applies to each panel's sums.
#pragma once

#include "decoders.cuh"
#include "panel.cuh"

using Fp8Operands = E4m3;

// The type of a decoded weight. Where it is fp16 and the tokens are bf16, `decode.cuh` splits it in two.
constexpr Element kValue = WEIGHT_TERMS > 1 ? kFp16 : kOperand;

// In bf16, NVFP4's multipliers would overflow, so its weights come out 2^this too small.
constexpr int kShift = kWeight == kE2m1 && kOperand == kBf16 ? 10 : 0;

struct Row {
  bool is_nan;

  DEVICE void set(int top) { is_nan = top == 255; }
  DEVICE float factor() const { return is_nan ? __int_as_float(0x7FC00000) : float(1 << kShift); }
};

DEVICE u32 bf16_power_of_two(int exponent) { return (127 + exponent) << 7; }

// As two halves rather than by a shift, since a multiplication can then take either half for free.
DEVICE u16 half_of(u32 word, int which) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[which];
}

// Two of a word's four E4M3, times 2^kExponent in bf16.
template <int kExponent>
DEVICE u32 e4m3_pair(u32 word, int pair) {
  if constexpr (kValue == kFp16) return fp8_to_fp16<kE4m3>(word, pair);
  constexpr int kTotal = Decoder<kE4m3>::kRawExponent + kExponent, kFirst = kTotal > 127 ? 127 : kTotal;
  const u32 values = scale_pair(raw_bf16_pair<kE4m3>(word, pair), bf16_power_of_two(kFirst));
  return kTotal > kFirst ? scale_pair(values, bf16_power_of_two(kTotal - kFirst)) : values;
}

// Each half of the block has its own scale. Their product has at most six significant bits.
DEVICE void decode_nvfp4(u32 word, u32 scale_bytes, int block, u32 table_low, u32 (&pairs)[2][2]) {
  const u32 scales = e4m3_pair<Decoder<kE2m1>::kRawExponent - kShift>(scale_bytes, block % 2);
  if constexpr (kValue == kBf16) {
    e2m1_to_raw_bf16(word, table_low, pairs);
  } else {
    u32 halves[2];
    e2m1_to_e5m2(word, Decoder<kE2m1>::kTopSteps - Decoder<kE2m1>::kHeadroom, halves);
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i / 2][i % 2] = fp8_to_fp16<kE5m2>(halves[i / 2], i % 2);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i / 2][i % 2] = scale_pair(pairs[i / 2][i % 2], half_of(scales, i / 2));
}

// A code in the low bits of a number whose last place is 1 adds itself to that number.
DEVICE u32 decode_int4(u32 codes, u16 scale) {
  constexpr u32 kBase = kValue == kBf16 ? 0x43004300 : 0x64006400, kZero = kBase + 0x00080008;
  u32 pair;
  asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(pair) : "r"(codes), "r"(kBase));  // a & b | c
  if constexpr (kValue == kBf16) {
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(kZero));
  } else {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kZero));
  }
  return scale_pair<kValue>(pair, scale);  // which rounds as the format says
}

// One row's eight elements as 16-bit pairs, indexed by the half of the block and then along K.
DEVICE void decode_row(const Panel& panel, int block, int row, Row, u32 (&pairs)[2][2]) {
  const u32* words = panel.words + block * Panel::kWords + row;
  if constexpr (kWeight == kE2m1) {
    static_assert(kWeight != kE2m1 || (Weights::kScale == kE4m3 && Weights::kBlock == 16));
    decode_nvfp4(words[0], panel.scales[row][block / 2], block, panel.bf16_table_low, pairs);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32& pair = pairs[i / 2][i % 2];
      if constexpr (kWeight == kInt4) {
        const int group = block * SCALE_BYTES_IN_PANEL / 8;
        pair = decode_int4(words[0] >> 4 * i, half_of(panel.scales[row][group / 2], group % 2));
      } else if constexpr (kWeight == kE4m3) {
        pair = e4m3_pair<0>(words[2 * i], 0);
      } else {
        pair = words[2 * i];
      }
    }
  }
}

// The same as two words of E4M3.
DEVICE void decode_row(const Panel& panel, int block, int row, Row, u32 (&words)[2]) {
  words[0] = panel.words[block * Panel::kWords + row];
  words[1] = panel.words[block * Panel::kWords + row + Panel::kWords / 2];
}
