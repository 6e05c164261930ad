// Decodes weights whose block scales are powers of two, or that have one scale for each row.
//
// A block's scale is folded into its elements, relative to a power of two that the whole row shares
// and that the epilogue multiplies back in. The host picks only operands for which packing has proved
// the fold exact.
#pragma once

#include "decoders.cuh"
#include "panel.cuh"

static_assert(Weights::kHasRowScale ||
                  (Weights::kScale == kE8m0 && Weights::kBlock * kPanelBlocks == kPanelK),
              "no decode for these scales");
using WeightDecoder = Decoder<kWeight>;
using Fp8Operands = WeightDecoder::Fp8Operands;

// ---- The power of two that a row shares

constexpr int kRawExponent = WeightDecoder::kRawExponent;

DEVICE int row_exponent(int top) {
  if constexpr (kOperand != kBf16) return top - 127 - WeightDecoder::kHeadroom;
  return FOLD ? max(0, top + kRawExponent - 254) : 0;  // the least that keeps each multiplier finite
}

// What turns a row's scale bytes into the exponents of their multipliers, and its sums into results.
struct Row {
  static constexpr int kOffset = WeightDecoder::kTopSteps;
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

// ---- One block of one row

DEVICE WeightDecoder decoder_for(const Panel& panel, int block, int row, Row state) {
  return {panel.words + block * Panel::kWords + row,
          {panel.scales[row][0], block, state.addend},
          panel.bf16_table_low};
}

// One row's eight elements as 16-bit pairs, indexed by the half of the block and then along K.
DEVICE void decode_row(const Panel& panel, int block, int row, Row state, u32 (&pairs)[2][2]) {
  const WeightDecoder decoder = decoder_for(panel, block, row, state);
  const u32 scales = panel.scales[row][0];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32& pair = pairs[i / 2][i % 2];
    if constexpr (kOperand == kFp16) {
      pair = decoder.fp16(i);
    } else {
      pair = decoder.raw_bf16(i);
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

DEVICE void decode_row(const Panel& panel, int block, int row, Row state, u32 (&words)[2]) {
  const WeightDecoder decoder = decoder_for(panel, block, row, state);
  words[0] = decoder.fp8(0);
  words[1] = decoder.fp8(1);
}
