// The main loop that starts each panel's products from zero, and adds them to the sums in fp32.
//
// The fp8 tensor cores need that, since they keep only about 14 bits of a sum. So do fp32 block scales, of
// the weights or of the tokens, which no operand can hold.
#pragma once

#include "epilogue.cuh"
#include "stages.cuh"
#include "wgmma.cuh"

using PanelFragments = BlockFragments[kPanelBlocks];

// What one strip's products over one panel are multiplied by.
struct PanelScales {
  float rows[2];
  u32 tokens_at;

  DEVICE PanelScales(const Panel& panel, const Ring& ring, Place at)
      : rows{float_of(panel.scales[0][0]), float_of(panel.scales[1][0])},
        tokens_at(ring.token_scales() + 4 * at.token_in_fragment()) {}

  template <int kCount>
  DEVICE void add(const float (&partial)[kCount], int first_token, float* sums) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      float tokens[2] = {1, 1};
      if constexpr (TOKEN_GROUP_SCALES) {
        asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                     : "=f"(tokens[0]), "=f"(tokens[1])
                     : "r"(tokens_at + 4 * (first_token + 2 * i)));
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& sum = sums[first_token / 2 + i + j];
        const float factor = (kScalesBeside ? rows[j / 2] : 1) * tokens[j % 2];
        sum = kScalesEachPanel ? fmaf(partial[i + j], factor, sum) : sum + partial[i + j];
      }
    }
  }
};

// With `decodes`, each block is decoded while the tensor cores work on those before it.
template <class Types, bool kFromZero = true, int kCount>
DEVICE void start_panel(const Panel& panel, const Row (&rows)[2], bool decodes, PanelFragments& fragments,
                        u64 tokens, float (&partial)[kCount]) {
  pin_registers(partial);
#pragma unroll
  for (int block = 0; block < kPanelBlocks; ++block) {
    if (decodes) decode_block(panel, block, rows, fragments[block]);
    if (decodes || block == 0) wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBlockFragments; ++i)
      wgmma<Types>(partial, fragments[block][i], tokens + token_offset(block, i),
                   !kFromZero || block + i > 0);
  }
  wgmma_commit();
}

// There are registers for 128 tokens' partial sums, so a wider tile is multiplied in pieces.
template <int kWidth>
constexpr int kPiecesOf = kWidth > 128 ? 2 : 1;
constexpr int kTokenStep = 128 / 16;  // from a token to the next, as a descriptor counts

// While one warpgroup decodes or adds, another multiplies.
template <class Types, int kWidth>
DEVICE void multiply_then_add(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                              Sums& sums) {
  constexpr int kPieces = kPiecesOf<kWidth>, kPiece = kWidth / kPieces;
  float partial[kPiece / 2];
  PanelFragments fragments;
  for (int i = 0; i < panels; ++i, ring.advance()) {
    wait_for_stage(ring);
    const u64 tokens = tokens_of(ring);
#pragma unroll
    for (int own = 0; own < STRIPS; ++own) {
      Panel panel;
      panel.load(ring, own, reader);
      const PanelScales scales(panel, ring, at);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        start_panel<Types>(panel, rows[own], piece == 0, fragments, tokens + piece * kPiece * kTokenStep,
                           partial);
        wgmma_wait<0>();
        pin_registers(partial);
        if (own == STRIPS - 1 && piece == kPieces - 1) release_stage(ring.empty(), at.lane);
        scales.add(partial, piece * kPiece, sums[own]);
      }
    }
  }
}

// A store that never happens. Without it the assembler moves a decode behind the wait that it should fill.
DEVICE void keep_here(const BlockFragments& fragments, bool never) {
#pragma unroll
  for (int i = 0; i < kBlockFragments; ++i) {
    const u32(&each)[4] = fragments[i];
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p st.volatile.shared.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(
            each[0]),
        "r"(each[1]), "r"(each[2]), "r"(each[3]), "r"(int(never))
        : "memory");
  }
}

// The same, but the next strip is fetched and decoded while the tensor cores work on this one.
template <class Types, int kWidth>
DEVICE void multiply_decoding_ahead(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                                    Sums& sums) {
  constexpr int kPieces = kPiecesOf<kWidth>, kPiece = kWidth / kPieces, kPieceBlocks = kPanelBlocks / kPieces;
  float partial[kPiece / 2];
  PanelFragments fragments[2];
  Panel panel;
  wait_for_stage(ring);
  panel.load(ring, 0, reader);
#pragma unroll
  for (int block = 0; block < kPanelBlocks; ++block) decode_block(panel, block, rows[0], fragments[0][block]);
  while (true) {
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      const int own = turn % STRIPS, next = (own + 1) % STRIPS;
      const u64 tokens = tokens_of(ring);
      const u32 empty = ring.empty();
      const PanelScales scales(panel, ring, at);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        start_panel<Types>(panel, rows[own], false, fragments[turn], tokens + piece * kPiece * kTokenStep,
                           partial);
        if (piece == 0) {
          if (next == 0) {
            ring.advance();
            if (--panels > 0) wait_for_stage(ring);  // after the last, this decodes bytes that nothing uses
          }
          panel.load(ring, next, reader);
        }
#pragma unroll
        for (int block = piece * kPieceBlocks; block < (piece + 1) * kPieceBlocks; ++block) {
          decode_block(panel, block, rows[next], fragments[1 - turn][block]);
          keep_here(fragments[1 - turn][block], panels < 0);
        }
        wgmma_wait<0>();
        pin_registers(partial);
        if (next == 0 && piece == kPieces - 1) release_stage(empty, at.lane);
        scales.add(partial, piece * kPiece, sums[own]);
      }
      if (next == 0 && panels == 0) return;
    }
  }
}

template <class Types, int kWidth>
DEVICE void multiply_by_panel(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                              Sums& sums) {
  // Memory bounds a narrower tile, which should not keep its stage while it waits for the next.
  if constexpr (kWidth > 64 && !SCARCE_REGISTERS) {
    multiply_decoding_ahead<Types, kWidth>(ring, panels, at, reader, rows, sums);
  } else {
    multiply_then_add<Types, kWidth>(ring, panels, at, reader, rows, sums);
  }
}
