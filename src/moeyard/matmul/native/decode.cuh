// Turns packed weights into the tensor cores' register operand, exactly.
//
// Each kind of decode has a `Row`, which gives the epilogue a factor for each row, and `decode_row`.
#pragma once

#if FOLDS_SCALES
#include "decode_folded.cuh"
#else
#include "decode_fixed.cuh"
#endif

// A block of 32 K is one 8-bit fragment or two 16-bit ones, for each term that the weights are a sum of.
constexpr int kBlockSteps = kOperand == kE4m3 ? 1 : 2;
constexpr int kBlockFragments = kBlockSteps * WEIGHT_TERMS;
using BlockFragments = u32[kBlockFragments][4];

// An fp16 has eleven significant bits, so it is the sum of two bf16.
DEVICE void split_in_bf16(u32 pair, u32& large, u32& small) {
  const FloatPair values = widen_pair<kFp16>(pair);
  large = round_pair<kBf16>(values.x, values.y);
  const FloatPair rounded = widen_pair<kBf16>(large);
  small = round_pair<kBf16>(values.x - rounded.x, values.y - rounded.y);
}

// The compiler may move these instructions among any others.
DEVICE void decode_block_freely(const Panel& panel, int block, const Row (&rows)[2],
                                BlockFragments& fragments) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if constexpr (kOperand == kE4m3) {
      u32 words[2];
      decode_row(panel, block, row, rows[row], words);
      fragments[0][row] = words[0];
      fragments[0][2 + row] = words[1];
    } else {
      u32 pairs[2][2];
      decode_row(panel, block, row, rows[row], pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i / 2, place = i % 2 * 2 + row;
        if constexpr (WEIGHT_TERMS == 1) {
          fragments[half][place] = pairs[half][i % 2];
        } else {
          split_in_bf16(pairs[half][i % 2], fragments[half][place], fragments[kBlockSteps + half][place]);
        }
      }
    }
  }
}

// A decode must be complete before the fence that precedes its wgmma.
DEVICE void pin_fragments(BlockFragments& fragments) {
#pragma unroll
  for (auto& each : fragments)
    asm volatile("" : "+r"(each[0]), "+r"(each[1]), "+r"(each[2]), "+r"(each[3])::"memory");
}

DEVICE void decode_block(const Panel& panel, int block, const Row (&rows)[2], BlockFragments& fragments) {
  decode_block_freely(panel, block, rows, fragments);
  pin_fragments(fragments);
}

// Where the tokens of a block's fragment start, from those of the panel, as a descriptor counts.
DEVICE int token_offset(int block, int fragment) {
  const int byte = (block * kBlockSteps + fragment % kBlockSteps) * 32;
  return (byte / 128 * kBoxBytes + byte % 128) / 16;
}
