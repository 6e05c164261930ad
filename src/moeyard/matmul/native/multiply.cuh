// The consumers' main loops: they take panels from the ring, decode them and multiply.
#pragma once

#include "multiply_4_bit_as_fp8.cuh"

// All widths share one set of registers, and so one epilogue.
template <int kWidth>
DEVICE auto& first_sums(float (&sums)[TOKENS / 2]) {
  return reinterpret_cast<float (&)[kWidth / 2]>(sums);
}

// ---- 16-bit operands. While the tensor cores work on a few blocks, the next one is decoded.

using Fragments = BlockFragments[STRIPS];

DEVICE void take_stage(const Ring& ring, const Reader& reader, Panel (&panels)[STRIPS]) {
  wait_for_stage(ring);
#pragma unroll
  for (int own = 0; own < STRIPS; ++own) panels[own].load(ring, own, reader);
}

DEVICE void decode_strips(const Panel (&panels)[STRIPS], int block, const Rows& rows, Fragments& fragments) {
#pragma unroll
  for (int own = 0; own < STRIPS; ++own) decode_block(panels[own], block, rows[own], fragments[own]);
}

template <class Types, int kWidth>
DEVICE void start_products(const Fragments& fragments, u64 tokens, int block, Sums& sums) {
  wgmma_fence();
#pragma unroll
  for (int j = 0; j < kBlockFragments * STRIPS; ++j) {
    const int i = j / STRIPS, own = j % STRIPS;
    wgmma<Types>(first_sums<kWidth>(sums[own]), fragments[own][i], tokens + token_offset(block, i));
  }
  wgmma_commit();
}

template <int kWidth>
DEVICE void finish_products(u32 empty, Place at, Sums& sums) {
  wgmma_wait<0>();
#pragma unroll
  for (int own = 0; own < STRIPS; ++own) pin_registers(first_sums<kWidth>(sums[own]));
  release_stage(empty, at.lane);
}

template <class Types>
DEVICE void multiply_full_16bit(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                                Sums& sums) {
  constexpr int kDepth = STRIPS == 1 && TOKENS <= 32 && BLOCKS_PER_SM == 1 ? 4 : 2;  // blocks in flight
  Fragments fragments[kDepth];
  u32 last_empty = 0;
  for (int i = 0; i < panels; ++i, ring.advance()) {
    Panel panel[STRIPS];
    take_stage(ring, reader, panel);
    const u64 tokens = tokens_of(ring);
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      wgmma_wait<kDepth - 1>();  // the block that had these registers is done
      if (block == kDepth - 1 && i > 0) release_stage(last_empty, at.lane);
      decode_strips(panel, block, rows, fragments[block % kDepth]);
      start_products<Types, TOKENS>(fragments[block % kDepth], tokens, block, sums);
    }
    last_empty = ring.empty();
  }
  finish_products<TOKENS>(last_empty, at, sums);
}

// The same, but no product is in flight when the loop turns. The assembler reserves the fragments of such
// products for the whole kernel, which only one loop can afford. It does so too if two waits follow each
// other.
template <class Types, int kWidth>
DEVICE void multiply_narrow_16bit(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                                  Sums& sums) {
  Fragments first, later[2];
  Panel panel[STRIPS];
  take_stage(ring, reader, panel);
  decode_strips(panel, 0, rows, first);
  for (int left = panels - 1; left >= 0; --left) {
    const u64 tokens = tokens_of(ring);
    const u32 empty = ring.empty();
    start_products<Types, kWidth>(first, tokens, 0, sums);
#pragma unroll
    for (int block = 1; block < kPanelBlocks; ++block) {
      if (block > 1) wgmma_wait<1>();  // all but the last block are done with their registers
      decode_strips(panel, block, rows, later[block % 2]);
      start_products<Types, kWidth>(later[block % 2], tokens, block, sums);
    }
    ring.advance();
    if (left > 0) take_stage(ring, reader, panel);
    decode_strips(panel, 0, rows, first);
    finish_products<kWidth>(empty, at, sums);
  }
}

// Each strip's products end before the next is loaded. For 16-bit weights, that load fills the very registers
// that the products read. Weights in two terms have too many fragments for the loops above.
template <class Types, int kWidth>
DEVICE void multiply_strip_by_strip(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                                    Sums& sums) {
  PanelFragments fragments;
  for (int i = 0; i < panels; ++i, ring.advance()) {
    wait_for_stage(ring);
    const u64 tokens = tokens_of(ring);
#pragma unroll
    for (int own = 0; own < STRIPS; ++own) {
      Panel panel;
      panel.load(ring, own, reader);
      start_panel<Types, false>(panel, rows[own], true, fragments, tokens, first_sums<kWidth>(sums[own]));
      wgmma_wait<0>();
      pin_registers(first_sums<kWidth>(sums[own]));
    }
    release_stage(ring.empty(), at.lane);
  }
}

template <class Types, int kWidth>
DEVICE void multiply_16bit(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                           Sums& sums) {
  if constexpr (kScalesEachPanel) {
    multiply_by_panel<Types, kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (kBitsOf<kWeight> == 16 || WEIGHT_TERMS > 1) {
    multiply_strip_by_strip<Types, kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (kWidth == TOKENS && !SCARCE_REGISTERS) {
    multiply_full_16bit<Types>(ring, panels, at, reader, rows, sums);
  } else {
    multiply_narrow_16bit<Types, kWidth>(ring, panels, at, reader, rows, sums);
  }
}

// An expert's tiles are seldom full, so each takes the narrowest instruction that covers its tokens.
template <int kWidth = WIDTH_STEP>
DEVICE void multiply(Ring& ring, int panels, int tokens, Place at, const Reader& reader, const Rows& rows,
                     Sums& sums) {
  if constexpr (kWidth < TOKENS) {
    // The vote tells the compiler that the warp does not diverge.
    if (__any_sync(~0u, tokens > kWidth))
      return multiply<kWidth + WIDTH_STEP>(ring, panels, tokens, at, reader, rows, sums);
  }
  if constexpr (kOperand == kBf16) {
    multiply_16bit<Bf16, kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (kOperand == kFp16) {
    multiply_16bit<Fp16, kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (MIXES_DECODE && kWidth > 64) {
    multiply_4_bit_as_fp8<kWidth>(ring, panels, at, reader, rows[0], sums[0]);
  } else {
    multiply_by_panel<Fp8Operands, kWidth>(ring, panels, at, reader, rows, sums);
  }
}

// It reads the tile twice, which frees its registers for the main loop.
template <class ReadTile>
DEVICE void consume_tile(const Params& p, ReadTile read_tile, const Slice& slice, Place at,
                         const Reader& reader, Ring& ring) {
  Rows rows;
  barrier_wait(ring.full(), ring.parity);  // the first panel brings the tile and the row tops
#pragma unroll
  for (int i = 0; i < STRIPS * 2; ++i) {
    const u32 address = ring.row_tops(at.first_slot() + (GATED ? i % 2 : i / 2)) + at.row_in_strip(i / 2) +
                        (GATED ? 0 : i % 2);
    int top;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(top) : "r"(address) : "memory");
    rows[i / 2][i % 2].set(top);
  }
  Sums sums = {};
#pragma unroll
  for (int own = 0; own < STRIPS; ++own) pin_registers(sums[own]);
  multiply(ring, slice.end - slice.begin, kSteps > 1 ? read_tile().tokens : TOKENS, at, reader, rows, sums);
  finish_tile(p, read_tile(), at, slice.index, rows, sums);
}
