// One `Decoder` for each element type of weights. `route.py` holds the limits within which each is exact.
//
// A decoder takes one lane's eight elements of one block of one row, which lie in every second of `words`.
// It has:
//   kRawExponent  moved into a bf16 without arithmetic, an element stands for its value times 2^-this
//   kHeadroom     in fp16 and fp8, the elements of a row's top block stand for their values times 2^this
//   kTopSteps     what `BlockScale::steps` must give for a row's top block
//   raw_bf16(i)   pair i of four, not yet scaled
//   fp16(i)       pair i of four, with the scale folded in
//   fp8(i)        word i of two, with the scale folded in, for a product of the types `Fp8Operands`
#pragma once

#include "shape.cuh"
#include "wgmma.cuh"

DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// Dot products stand in for shifts here: the logic pipe is the bottleneck, and they use the other one.
DEVICE u32 high_half(u32 word) { return __dp2a_lo(word, 0x0100u, 0u); }
DEVICE u32 byte_times_plus(u32 word, int byte, u32 factor, u32 addend) {
  return __dp4a(word, factor << 8 * byte, addend);
}

// Both halves of `pair` times `factor`.
template <Element kType = kOperand>
DEVICE u32 scale_pair(u32 pair, u16 factor) {
  if constexpr (kType == kBf16) {
    asm("{ .reg .b32 f; mov.b32 f, {%1, %1}; mul.rn.bf16x2 %0, %0, f; }" : "+r"(pair) : "h"(factor));
  } else {
    asm("{ .reg .b32 f; mov.b32 f, {%1, %1}; mul.rn.f16x2 %0, %0, f; }" : "+r"(pair) : "h"(factor));
  }
  return pair;
}

struct BlockScale {
  u32 bytes;  // of a row's blocks in one panel
  int block;
  u32 addend;  // that of its `Row`

  DEVICE u32 steps() const { return byte_times_plus(bytes, block, 1, addend); }
};

// ---- 8-bit elements

template <Element kType>
DEVICE u32 raw_bf16_pair(u32 word, int pair) {
  const u32 sign_extended = permute(word, 0, pair ? 0xB3A2 : 0x9180);
  return kType == kE4m3 ? sign_extended * 16 & 0x87F087F0 : sign_extended * 32 & 0x8FE08FE0;
}

template <Element kType>
struct Decoder {
  static_assert(kType == kE4m3 || kType == kE5m2, "this element type has no decoder");
  static constexpr int kRawExponent = kType == kE4m3 ? 120 : 112;
  static constexpr int kHeadroom = kType == kE4m3 && kOperand == kFp16 ? 7 : 0, kTopSteps = 15 + kHeadroom;
  // These bytes have no room for a block's scale.
  static_assert(kOperand != kE4m3 || (kType == kE4m3 && Weights::kScale == kFp32));
  using Fp8Operands = E4m3;
  u32 bytes[2];
  BlockScale scale;

  DEVICE Decoder(const u32* words, BlockScale scale, u32) : bytes{words[0], words[2]}, scale(scale) {}

  DEVICE u32 raw_bf16(int i) const { return raw_bf16_pair<kType>(bytes[i / 2], i % 2); }

  DEVICE u32 fp16(int i) const {
    const u32 pair = fp8_to_fp16<kType>(bytes[i / 2], i % 2);
    // Only a block of zeros can fall below the smallest exponent.
    return scale_pair(pair, max(0, int(scale.steps())) << 10);
  }

  DEVICE u32 fp8(int i) const { return bytes[i]; }
};

// ---- E2M1. Each byte of a word has an element of the block's first half in its low nibble, and one
// of its second half in the high nibble.

struct Nibbles {
  u32 magnitudes[2];  // a table's entries for the word's low and high 16 bits
  u32 signs[2];       // of the low and the high nibbles, at bit 7 of each byte

  DEVICE Nibbles(u32 word, u32 table_low, u32 table_high) {
    const u32 selectors = word & 0x77777777;
    magnitudes[0] = permute(table_low, table_high, selectors);
    magnitudes[1] = permute(table_low, table_high, high_half(selectors));
    signs[0] = word * 16 & 0x80808080;
    signs[1] = word & 0x80808080;
  }
};

// The scale goes into the table, as a step of the exponent. Entry 0 stays zero whatever the scale.
DEVICE void e2m1_to_e5m2(u32 word, u32 steps, u32 (&halves)[2]) {
  const Nibbles nibbles(word, 0x0A080400 + steps * 0x04040400, 0x12100E0C + steps * 0x04040404);
  halves[0] = permute(nibbles.magnitudes[0], nibbles.magnitudes[1], 0x6420) | nibbles.signs[0];
  halves[1] = permute(nibbles.magnitudes[0], nibbles.magnitudes[1], 0x7531) | nibbles.signs[1];
}

// The low byte of a bf16 is linear in its value, so a table gives that byte and the sign the other.
DEVICE void e2m1_to_raw_bf16(u32 word, u32 table_low, u32 (&pairs)[2][2]) {
  const Nibbles nibbles(word, table_low, 0xC0806040);
  pairs[0][0] = permute(nibbles.magnitudes[0], nibbles.signs[0], 0x5240);
  pairs[0][1] = permute(nibbles.magnitudes[1], nibbles.signs[0], 0x7260);
  pairs[1][0] = permute(nibbles.magnitudes[0], nibbles.signs[1], 0x5341);
  pairs[1][1] = permute(nibbles.magnitudes[1], nibbles.signs[1], 0x7361);
}

template <>
struct Decoder<kE2m1> {
  static constexpr int kRawExponent = 128, kHeadroom = 13, kTopSteps = 2 * kHeadroom;
  using Fp8Operands = E5m2ByE4m3;
  u32 raw_pairs[2][2], e5m2[2];

  DEVICE Decoder(const u32* words, BlockScale scale, u32 bf16_table_low) {
    if constexpr (kOperand == kBf16) {
      e2m1_to_raw_bf16(words[0], bf16_table_low, raw_pairs);
    } else {
      e2m1_to_e5m2(words[0], scale.steps(), e5m2);
    }
  }

  DEVICE u32 raw_bf16(int i) const { return raw_pairs[i / 2][i % 2]; }
  DEVICE u32 fp16(int i) const { return fp8_to_fp16<kE5m2>(e5m2[i / 2], i % 2); }
  DEVICE u32 fp8(int i) const { return e5m2[i]; }
};
