// The main loops that let the fp8 tensor cores sum SPAN panels before the sum is added in fp32.
//
// The adds and the decode compete for a scheduler, so fewer adds make a tall tile faster. The error grows
// with the span on data of one sign, which only a 16-bit result has room for.
#pragma once

#include "multiply_by_panel.cuh"
#include "wgmma_widths.cuh"

static_assert(kOperand == kE4m3 && !kScalesEachPanel && STRIPS == 1);

template <int kCount>
DEVICE void start_block(const BlockFragments& fragments, u64 tokens, int block, bool adds,
                        float (&partial)[kCount]) {
  wgmma<Fp8Operands>(partial, fragments[0], tokens + token_offset(block, 0), adds);
}

template <int kCount>
DEVICE void add_partial(float (&partial)[kCount], float* sums) {
  pin_registers(partial);
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] += partial[i];
  // Adds that sank behind the next products would need a second set of partial sums.
  pin_registers(reinterpret_cast<float (&)[kCount]>(*sums));
}

// For a tile whose partial sums all fit in registers. Each block is decoded during the one before it.
template <int kWidth>
DEVICE void multiply_whole_spans(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                                 Sums& sums) {
  float partial[kWidth / 2];
  BlockFragments first, later[2];
  Panel panel;
  wait_for_stage(ring);
  panel.load(ring, 0, reader);
  decode_block(panel, 0, rows[0], first);
  do {
    u32 empty;
    pin_registers(partial);
#pragma unroll
    for (int turn = 0; turn < SPAN; ++turn) {
      const u64 tokens = ring.tokens_descriptor();
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block) {
        const bool ends_last_panel = block == 1 && turn > 0;
        if (ends_last_panel || block == 3) wgmma_wait<1>();  // the block that had these registers is done
        if (ends_last_panel) release_stage(empty, at.lane);
        if (block > 0) decode_block(panel, block, rows[0], later[block % 2]);
        wgmma_fence();
        start_block(block > 0 ? later[block % 2] : first, tokens, block, turn + block > 0, partial);
        wgmma_commit();
      }
      empty = ring.empty();
      ring.advance();
      if (--panels > 0) wait_for_stage(ring);  // after the last, this decodes bytes that nothing uses
      panel.load(ring, 0, reader);
      decode_block(panel, 0, rows[0], first);
      if (panels == 0) break;
    }
    wgmma_wait<0>();
    release_stage(empty, at.lane);
    add_partial(partial, sums[0]);
  } while (panels > 0);
}

// A taller tile keeps two panels' fragments, and multiplies each half of its tokens by them in turn.
template <int kWidth>
DEVICE void multiply_spans_by_halves(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                                     Sums& sums) {
  constexpr int kHalf = kWidth / 2, kBlocks = 2 * kPanelBlocks;
  constexpr int kAhead = 2;  // blocks that are decoded during the second half before them
  if (panels % 2) multiply_then_add<Fp8Operands, kWidth>(ring, 1, at, reader, rows, sums);
  if (panels < 2) return;
  float partial[kHalf / 2];
  BlockFragments fragments[kBlocks];
  Panel panel;
  wait_for_stage(ring);
  panel.load(ring, 0, reader);
#pragma unroll
  for (int block = 0; block < kAhead; ++block) decode_block(panel, block, rows[0], fragments[block]);
  for (int left = panels / 2 - 1; left >= 0; --left) {
    const Ring earlier = ring;
    ring.advance();
    const u64 tokens[2] = {earlier.tokens_descriptor(), ring.tokens_descriptor()};
    const u32 empty = ring.empty();

    // The first half
    pin_registers(partial);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      wgmma_fence();
      start_block(fragments[block], tokens[block / kPanelBlocks], block % kPanelBlocks, block > 0, partial);
      const int next = block + kAhead;
      if (next == kPanelBlocks) {
        wait_for_stage(ring);
        panel.load(ring, 0, reader);
      }
      if (next < kBlocks) decode_block(panel, next % kPanelBlocks, rows[0], fragments[next]);
    }
    wgmma_commit();
    ring.advance();
    wgmma_wait<0>();
    add_partial(partial, sums[0]);

    // The second half
    pin_registers(partial);
    wgmma_fence();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const u64 second_tokens = tokens[block / kPanelBlocks] + kHalf * 128 / 16;
      start_block(fragments[block], second_tokens, block % kPanelBlocks, block > 0, partial);
      if (block % kPanelBlocks == kPanelBlocks - 1) wgmma_commit();
    }
    if (left > 0) wait_for_stage(ring);  // after the last, this decodes bytes that nothing uses
    panel.load(ring, 0, reader);
    wgmma_wait<1>();  // the earlier panel is done with its stage and its fragments
    release_stage(earlier.empty(), at.lane);
#pragma unroll
    for (int block = 0; block < kAhead; ++block) {
      decode_block(panel, block, rows[0], fragments[block]);
      keep_here(fragments[block], left < 0);
    }
    wgmma_wait<0>();
    release_stage(empty, at.lane);
    add_partial(partial, sums[0] + kHalf / 2);
  }
}

template <int kWidth>
DEVICE void multiply_in_spans(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                              Sums& sums) {
  if constexpr (SPAN == 2) {
    multiply_spans_by_halves<kWidth>(ring, panels, at, reader, rows, sums);
  } else {
    multiply_whole_spans<kWidth>(ring, panels, at, reader, rows, sums);
  }
}
