// Turns packed weights into the tensor cores' register operand, exactly.
//
// A block's scale is folded into its elements, relative to a power of two that the whole row shares
// and that the epilogue multiplies back in. The host picks only operands for which packing has proved
// the fold exact. A lane serves two weight rows; `layouts.py` gives the order of the bytes.
#pragma once

#include "tiles.cuh"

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

// Both halves of `pair` times the low half of `factor`.
DEVICE u32 scale_pair(u32 pair, u32 factor) {
  if constexpr (kOperand == kBf16) {
    asm("{ .reg .b32 f; mov.b32 f, {%1, %1}; mul.rn.bf16x2 %0, %0, f; }" : "+r"(pair) : "h"(u16(factor)));
  } else {
    asm("{ .reg .b32 f; mov.b32 f, {%1, %1}; mul.rn.f16x2 %0, %0, f; }" : "+r"(pair) : "h"(u16(factor)));
  }
  return pair;
}

// ---- The power of two that a row shares

// Moved into a bf16 without arithmetic, an element stands for its value times 2^-kRawExponent.
constexpr int kRawExponent = kWeight == kE2m1 ? 128 : kWeight == kE4m3 ? 120 : 112;
// In fp16 and E5M2, the elements of a row's top block stand for their values times 2^kHeadroom.
constexpr int kHeadroom = kWeight == kE2m1 ? 13 : kWeight == kE4m3 && kOperand == kFp16 ? 7 : 0;

DEVICE int row_exponent(int top) {
  if constexpr (kOperand != kBf16) return top - 127 - kHeadroom;
  return FOLD ? max(0, top + kRawExponent - 254) : 0;  // the least that keeps each multiplier finite
}

// Keeps a value in a register. The assembler would otherwise compute it again at each use.
DEVICE u32 held(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// What turns a row's scale bytes into the exponents of their multipliers, and its sums into results.
struct Row {
  static constexpr int kOffset = kWeight == kE2m1 ? 2 * kHeadroom : 15 + kHeadroom;
  u32 addend;  // bf16 needs only the low half, and keeps the top above it

  DEVICE void set(int top) {
    addend = held(kOperand == kBf16 ? (kRawExponent - row_exponent(top)) << 7 | top << 24 : kOffset - top);
  }

  DEVICE float factor() const {
    const int top = kOperand == kBf16 ? addend >> 24 : kOffset - addend;
    const int exponent = row_exponent(top);
    if (top == 255) return __int_as_float(0x7FC00000);
    return __int_as_float(exponent >= -126 ? (exponent + 127) << 23 : 1 << (exponent + 149));
  }
};

// What a lane needs to read and decode any panel.
struct Reader {
  u32 elements_at;
  u32 scales_at;
  u32 bf16_table_low;

  DEVICE explicit Reader(Place at) {
    const int lane = at.lane, row = at.row_in_strip(0), slot = at.first_slot() * kStripSlotBytes;
    // A lane receives the pairs of K that two neighbouring lanes point at. The 8-bit fragment wants
    // adjacent pairs, and the 16-bit one pairs that are four apart.
    const int pair = kOperand == kE4m3 ? lane % 8 : lane % 8 / 2 + lane % 2 * 4;
    // Each eight lanes point at one matrix. In a strip, those of even and of odd rows take turns.
    const int matrix =
        GATED ? (lane / 16 * 2 + row % 2) * 128 + lane / 8 % 2 * kStripSlotBytes : lane / 8 * 128;
    elements_at = held(slot + row / 16 * (kElementBytes / 4) + matrix + pair * 16);
    scales_at = held(slot + kElementBytes + row * kPanelBlocks);
    // This adds zero. A value known to be the same in all lanes would be copied to a register at each use.
    bf16_table_low = held(0x30201000 + (scales_at >> 31));
  }
};

// ---- One panel of one strip, as a lane holds it

struct Panel {
  static constexpr int kWords = kWeight == kE2m1 ? 2 : 4;  // for each block; odd words are the odd row's
  u32 words[kPanelBlocks * kWords];
  u32 scales[2] = {0x7F7F7F7F, 0x7F7F7F7F};  // for each row, a byte for each block
  u32 bf16_table_low;

  DEVICE void load(const Ring& ring, int own, const Reader& reader) {
    const u32 elements_at =
        ring.strip(0) + reader.elements_at + own * (GATED ? kElementBytes / 2 : kStripSlotBytes);
    const u32 scales_at =
        ring.strip(0) + reader.scales_at + own * (GATED ? 32 * kPanelBlocks : kStripSlotBytes);
    bf16_table_low = reader.bf16_table_low;
#pragma unroll
    for (int i = 0; i < kPanelBlocks * kWords; i += 4) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "r"(elements_at + i * 128)
                   : "memory");
    }
    if constexpr (BLOCK_SCALES && GATED) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        asm volatile("ld.shared.u32 %0, [%1];"
                     : "=r"(scales[row])
                     : "r"(scales_at + row * kStripSlotBytes)
                     : "memory");
      }
    } else if constexpr (BLOCK_SCALES) {
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                   : "=r"(scales[0]), "=r"(scales[1])
                   : "r"(scales_at)
                   : "memory");
    }
  }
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
DEVICE void e2m1_to_e5m2(u32 word, u32 scales, int block, Row state, u32 (&halves)[2]) {
  const u32 steps = byte_times_plus(scales, block, 1, state.addend);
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

// ---- 8-bit elements, two at a time

DEVICE u32 fp8_to_raw_bf16(u32 word, int pair) {
  const u32 sign_extended = permute(word, 0, pair ? 0xB3A2 : 0x9180);
  return kWeight == kE4m3 ? sign_extended * 16 & 0x87F087F0 : sign_extended * 32 & 0x8FE08FE0;
}

// ---- Fragments of one block

// One row's eight elements as 16-bit pairs, indexed by the half of the block and then along K.
DEVICE void decode_row(const Panel& panel, int block, int row, Row state, u32 (&pairs)[2][2]) {
  const u32* words = panel.words + block * Panel::kWords + row;
  const u32 scales = panel.scales[row];
  u32 bytes[2] = {words[0], words[kWeight == kE2m1 ? 0 : 2]};
  if constexpr (kWeight == kE2m1 && kOperand == kBf16)
    e2m1_to_raw_bf16(words[0], panel.bf16_table_low, pairs);
  if constexpr (kWeight == kE2m1 && kOperand == kFp16) e2m1_to_e5m2(words[0], scales, block, state, bytes);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32& pair = pairs[i / 2][i % 2];
    if constexpr (kOperand == kFp16) {
      pair = fp8_to_fp16<kWeight == kE4m3 ? kE4m3 : kE5m2>(bytes[i / 2], i % 2);
      // Only a block of zeros can fall below the smallest exponent.
      const int exponent = max(0, int(byte_times_plus(scales, block, 1, state.addend)));
      if constexpr (kWeight != kE2m1) pair = scale_pair(pair, exponent << 10);
    } else {
      if constexpr (kWeight != kE2m1) pair = fp8_to_raw_bf16(bytes[i / 2], i % 2);
      if constexpr (FOLD) {
        pair = scale_pair(pair, byte_times_plus(scales, block, 128, state.addend));
      } else {
        // Scales that span most of bf16: restore the element first. Scale byte 0 is a subnormal.
        constexpr u32 kRootOfRaw = (127 + kRawExponent / 2) << 7;
        pair = scale_pair(scale_pair(pair, kRootOfRaw), kRootOfRaw);
        pair = scale_pair(pair, max(byte_times_plus(scales, block, 128, 0), 0x40u));
      }
    }
  }
}

// Two 16-bit fragments of 16 K each.
DEVICE void decode_block(const Panel& panel, int block, const Row (&rows)[2], u32 (&fragments)[2][4]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    u32 pairs[2][2];
    decode_row(panel, block, row, rows[row], pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) fragments[i / 2][i % 2 * 2 + row] = pairs[i / 2][i % 2];
  }
}

// One 8-bit fragment of 32 K.
DEVICE void decode_block(const Panel& panel, int block, const Row (&rows)[2], u32 (&fragment)[4]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const u32* words = panel.words + block * Panel::kWords + row;
    u32 halves[2] = {words[0], words[kWeight == kE2m1 ? 0 : 2]};
    if constexpr (kWeight == kE2m1) e2m1_to_e5m2(words[0], panel.scales[row], block, rows[row], halves);
    fragment[row] = halves[0];
    fragment[2 + row] = halves[1];
  }
}
