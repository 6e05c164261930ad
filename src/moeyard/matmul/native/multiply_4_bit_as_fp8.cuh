// The main loop for tall tiles of 4-bit weights on the fp8 tensor cores.
//
// Its adds and its decode take more issue slots than the products leave free. So it decodes the next panel
// wherever a warp would wait, and the rest between the adds, since those use another pipe.
#pragma once

#include "multiply_by_panel.cuh"

template <int kWidth>
struct DecodePlan {
  // One piece waits for the tensor cores once, but needs registers for a partial sum beside each sum.
  static constexpr int kPieces = TOKENS <= WIDEST_PIECE ? 1 : kPiecesOf<kWidth>, kPiece = kWidth / kPieces;
  // The next panel's blocks, in order. The others are decoded between the last piece's adds.
  static constexpr int kSpare = kWidth > 224;            // during the first piece, into spare registers
  static constexpr int kInPlace = kPieces == 2 ? 2 : 0;  // during the last, as it finishes with theirs
};

// Waits until the products have finished with a block's registers, and decodes the next panel's into them.
template <int kBlock, int kEnd>
DEVICE void decode_in_place(const Panel& panel, const Row (&rows)[2], PanelFragments& fragments, bool never) {
  if constexpr (kBlock < kEnd) {
    wgmma_wait<kEnd - kBlock>();
    decode_block(panel, kBlock, rows, fragments[kBlock]);
    keep_here(fragments[kBlock], never);
    decode_in_place<kBlock + 1, kEnd>(panel, rows, fragments, never);
  }
}

template <int kWidth>
DEVICE void multiply_4_bit_as_fp8(Ring& ring, int panels, Place at, const Reader& reader,
                                  const Row (&rows)[2], float* sums) {
  using Plan = DecodePlan<kWidth>;
  constexpr int kFirstMixed = Plan::kSpare + Plan::kInPlace, kPartials = Plan::kPiece / 2;
  float partial[kPartials];
  PanelFragments fragments;
  BlockFragments spare;  // every second panel has its first block here
  Panel panel;
  wait_for_stage(ring);
  panel.load(ring, 0, reader);
#pragma unroll
  for (int block = 0; block < kPanelBlocks; ++block) decode_block(panel, block, rows, fragments[block]);
  StageOperand<kTokenStageBytes> next_tokens(matrix_descriptor(shared_at(kTokensAt)), ring);
  while (true) {
#pragma unroll
    for (int turn = 0; turn <= Plan::kSpare; ++turn) {
      const u32 empty = ring.empty();
      const u64 tokens = next_tokens.current;
#pragma unroll
      for (int piece = 0; piece < Plan::kPieces; ++piece) {
        const bool is_last = piece == Plan::kPieces - 1;

        // Start the products. One whose registers are wanted early is a group of its own.
        pin_registers(partial);
        wgmma_fence();
#pragma unroll
        for (int block = 0; block < kPanelBlocks; ++block) {
          wgmma<Fp8Operands>(partial, (turn == 1 && block == 0 ? spare : fragments[block])[0],
                             tokens + piece * Plan::kPiece * kTokenStep + token_offset(block, 0), block > 0);
          if (block == kPanelBlocks - 1 || (is_last && block >= Plan::kSpare && block < kFirstMixed))
            wgmma_commit();
        }

        // While they run
        if (piece == 0) {
          ring.advance();
          if (--panels > 0) wait_for_stage(ring);  // after the last, this decodes bytes that nothing uses
          panel.load(ring, 0, reader);
          next_tokens.follow(ring);
          if constexpr (Plan::kSpare) {
            decode_block(panel, 0, rows, turn == 0 ? spare : fragments[0]);
            keep_here(turn == 0 ? spare : fragments[0], panels < 0);
          }
        } else if constexpr (Plan::kSpare) {
          __syncwarp();                 // the assembler moves no load across it
          panel.load(ring, 0, reader);  // again, since there were no registers to keep it in
        }
        if (is_last) decode_in_place<Plan::kSpare, kFirstMixed>(panel, rows, fragments, panels < 0);
        wgmma_wait<0>();
        pin_registers(partial);
        if (is_last) release_stage(empty, at.lane);

        // Add
#pragma unroll
        for (int block = 0; block < kPanelBlocks; ++block) {
          if (is_last && block >= kFirstMixed) decode_block_freely(panel, block, rows, fragments[block]);
#pragma unroll
          for (int i = 0; i < kPartials; ++i) {
            if (i * kPanelBlocks / kPartials == block) sums[piece * kPartials + i] += partial[i];
          }
        }
      }
#pragma unroll
      for (int block = kFirstMixed; block < kPanelBlocks; ++block) pin_fragments(fragments[block]);
      if (panels == 0) return;
    }
    asm volatile("");  // or the compiler joins the two loops, and then unrolls neither
  }
}
