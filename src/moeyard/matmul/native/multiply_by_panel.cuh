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

// A store that never happens. Without it the assembler moves a decode behind the wait that it should fill.
DEVICE void keep_here(const BlockFragments& fragments, bool never) {
#pragma unroll
  for (int i = 0; i < kBlockFragments; ++i) {
    const u32(&each)[4] = fragments[i];
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p st.volatile.shared.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(each[0]),
                 "r"(each[1]), "r"(each[2]), "r"(each[3]), "r"(int(never))
                 : "memory");
  }
}

// With `decodes`, each block is decoded while the tensor cores work on those before it.
template <class Types, bool kFromZero = true, int kCount>
DEVICE void start_panel(const Panel& panel, const Row (&rows)[2], bool decodes, PanelFragments& fragments,
                        u32 tokens_at, Place at, float (&partial)[kCount]) {
  const u64 tokens = matrix_descriptor(tokens_at);
  pin_registers(partial);
#pragma unroll
  for (int block = 0; block < (decodes ? XP_AHEAD : 0); ++block)
    decode_block(panel, block, rows, fragments[block]);
  Turns::take(at);
#pragma unroll
  for (int block = 0; block < kPanelBlocks; ++block) {
    if (decodes && block >= XP_AHEAD) decode_block(panel, block, rows, fragments[block]);
    if ((decodes && block >= XP_AHEAD) || block == 0) wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBlockFragments; ++i)
      wgmma<Types>(partial, fragments[block][i], tokens + token_offset(block, i),
                   !kFromZero || block + i > 0);
  }
  wgmma_commit();
  Turns::pass(at);
}

// While one warpgroup adds, another multiplies.
template <class Types, int kWidth>
DEVICE void multiply_then_add(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                              Sums& sums) {
  constexpr int kPieces = kWidth > 128 ? 2 : 1;  // there are registers for 128 tokens' partial sums
  constexpr int kPiece = kWidth / kPieces;
  float partial[kPiece / 2];
  PanelFragments fragments;
  for (int i = 0; i < panels; ++i, ring.advance()) {
    wait_for_stage(ring);
#pragma unroll
    for (int own = 0; own < STRIPS; ++own) {
      Panel panel;
      panel.load(ring, own, reader);
      const PanelScales scales(panel, ring, at);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        start_panel<Types>(panel, rows[own], piece == 0, fragments, ring.tokens() + piece * kPiece * 128, at,
                           partial);
        wgmma_wait<0>();
        pin_registers(partial);
        if (own == STRIPS - 1 && piece == kPieces - 1) release_stage(ring.empty(), at.lane);
        scales.add(partial, piece * kPiece, sums[own]);
      }
    }
  }
}

// The tokens are cut into pieces, and each piece is added while the next is multiplied. The next panel is
// fetched meanwhile too. No product is in flight when the loop turns: see `multiply_narrow_16bit`.
template <class Types, int kWidth>
DEVICE void multiply_while_adding(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                                  Sums& sums) {
  constexpr int kPieces = kWidth > (TOKENS > 192 ? 128 : 192) ? 4 : 2, kPiece = kWidth / kPieces;
  float partial[2][kPiece / 2] = {};
  PanelFragments fragments;
  Panel panel;
  wait_for_stage(ring);
  panel.load(ring, 0, reader);
  PanelScales scales(panel, ring, at);
  for (int left = panels - 1; left >= 0; --left) {
    const u32 tokens = ring.tokens(), empty = ring.empty();
#pragma unroll
    for (int own = 0; own < STRIPS; ++own) {
      start_panel<Types>(panel, rows[own], true, fragments, tokens, at, partial[0]);
      wgmma_wait<1>();  // which is so already, but the assembler must be told
      pin_registers(partial[1]);
      scales.add(partial[1], kWidth - kPiece, sums[(own + STRIPS - 1) % STRIPS]);  // zeros, the first time
      scales = PanelScales(panel, ring, at);
#pragma unroll
      for (int piece = 1; piece < kPieces; ++piece) {
        pin_registers(sums[own]);
        start_panel<Types>(panel, rows[own], false, fragments, tokens + piece * kPiece * 128, at,
                           partial[piece % 2]);
        wgmma_wait<1>();  // the piece before this one
        pin_registers(partial[(piece - 1) % 2]);
        scales.add(partial[(piece - 1) % 2], (piece - 1) * kPiece, sums[own]);
      }
      pin_registers(sums[own]);
      if (own == STRIPS - 1) {
        ring.advance();
        if (left > 0) wait_for_stage(ring);  // after the last, the load below reads bytes that nothing uses
      }
      panel.load(ring, (own + 1) % STRIPS, reader);
      wgmma_wait<0>();
      pin_registers(partial[1]);
    }
    release_stage(empty, at.lane);
  }
  scales.add(partial[1], kWidth - kPiece, sums[STRIPS - 1]);
}

// The same, but the next strip is fetched and decoded while the tensor cores work on this one.
template <class Types, int kWidth>
DEVICE void multiply_decoding_ahead(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                                    Sums& sums) {
  constexpr int kPieces = kWidth > 128 ? 2 : 1, kPiece = kWidth / kPieces;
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
      const u32 tokens = ring.tokens(), empty = ring.empty();
      const PanelScales scales(panel, ring, at);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        start_panel<Types>(panel, rows[own], false, fragments[turn], tokens + piece * kPiece * 128, at, partial);
        if (piece == 0) {
          if (next == 0) {
            ring.advance();
            if (--panels > 0) wait_for_stage(ring);  // after the last, this decodes bytes that nothing uses
          }
          panel.load(ring, next, reader);
        }
#pragma unroll
        for (int block = 0; block < kPanelBlocks; ++block) {
          if (piece == (kPieces > 1 && block >= XP_AHEAD)) {
            decode_block(panel, block, rows[next], fragments[1 - turn][block]);
            keep_here(fragments[1 - turn][block], panels < 0);
          }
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
  if constexpr (XP_LOOP == 2 && kWidth >= 64) {
    multiply_decoding_ahead<Types, kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (XP_LOOP == 1 && kWidth >= 96) {
    multiply_while_adding<Types, kWidth>(ring, panels, at, reader, rows, sums);
  } else {
    multiply_then_add<Types, kWidth>(ring, panels, at, reader, rows, sums);
  }
}
