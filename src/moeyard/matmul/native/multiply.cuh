// The consumers' main loops: they take panels from the ring, decode them and multiply.
#pragma once

#include "epilogue.cuh"
#include "wgmma.cuh"

DEVICE void release_stage(u32 empty, int lane) {
  if constexpr (MULTICAST == 1) {
    if (lane == 0) barrier_arrive(empty);
  } else {
    if (lane < MULTICAST) barrier_arrive_in_block(empty, rank_in_cluster(split_rank(), lane));
  }
}

DEVICE void wait_for_stage(const Ring& ring) {
  barrier_wait(ring.full(), ring.parity);
  if constexpr (GATHERED) fence_async_proxy();  // gathered tokens are ordinary writes
}

// The decode must be complete before the fence that precedes its wgmma.
DEVICE void pin_fragment(u32 (&fragment)[4]) {
  asm volatile("" : "+r"(fragment[0]), "+r"(fragment[1]), "+r"(fragment[2]), "+r"(fragment[3])::"memory");
}

// 16-bit operands. While the tensor cores work on a few blocks, the next one is decoded.
template <class Types, int kWidth>
DEVICE void multiply_16bit(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                           Sums<kWidth>& sums) {
  constexpr int kDepth = STRIPS == 1 && TOKENS <= 32 && BLOCKS_PER_SM == 1 ? 4 : 2;  // blocks in flight
  u32 fragments[kDepth][STRIPS][2][4];
  u32 last_empty = 0;
  for (int i = 0; i < panels; ++i, ring.advance()) {
    wait_for_stage(ring);
    Panel panel[STRIPS];
#pragma unroll
    for (int own = 0; own < STRIPS; ++own) panel[own].load(ring, own, reader);
    const u64 tokens = matrix_descriptor(ring.tokens());
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      auto& operands = fragments[block % kDepth];
      wgmma_wait<kDepth - 1>();  // the block that had these registers is done
      if (block == kDepth - 1 && i > 0) release_stage(last_empty, at.lane);
#pragma unroll
      for (int own = 0; own < STRIPS; ++own) {
        decode_block(panel[own], block, rows[own], operands[own]);
        pin_fragment(operands[own][0]);
        pin_fragment(operands[own][1]);
      }
      wgmma_fence();
#pragma unroll
      for (int j = 0; j < 2 * STRIPS; ++j) {
        const int half = j / STRIPS, own = j % STRIPS;
        const int offset = block / 2 * kBoxBytes + block % 2 * 64 + half * 32;
        wgmma<Types>(sums[own], operands[own][half], tokens + offset / 16);
      }
      wgmma_commit();
    }
    last_empty = ring.empty();
  }
  wgmma_wait<0>();
#pragma unroll
  for (int own = 0; own < STRIPS; ++own) pin_registers(sums[own]);
  release_stage(last_empty, at.lane);
}

// 8-bit operands. Their tensor cores keep only about 14 bits of a sum, so each panel starts from zero
// and is added in fp32. While one warpgroup adds, another multiplies.
template <class Types, int kWidth>
DEVICE void multiply_8bit(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                          Sums<kWidth>& sums) {
  constexpr int kPieces = kWidth > 128 ? 2 : 1;  // there are registers for 128 tokens' partial sums
  constexpr int kPieceSums = kWidth / 2 / kPieces;
  float partial[kPieceSums];
  u32 fragments[kPanelBlocks][4];
  for (int i = 0; i < panels; ++i, ring.advance()) {
    wait_for_stage(ring);
#pragma unroll
    for (int j = 0; j < STRIPS * kPieces; ++j) {
      const int own = j / kPieces, piece = j % kPieces;
      const u64 tokens = matrix_descriptor(ring.tokens() + piece * (kWidth * 128 / kPieces));
      Panel panel;
      if (piece == 0) panel.load(ring, own, reader);
      pin_registers(partial);
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block) {
        if (piece == 0) {
          decode_block(panel, block, rows[own], fragments[block]);
          pin_fragment(fragments[block]);
        }
        if (piece == 0 || block == 0) wgmma_fence();
        wgmma<Types>(partial, fragments[block], tokens + block * 32 / 16, block > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin_registers(partial);
      if (j == STRIPS * kPieces - 1) release_stage(ring.empty(), at.lane);
#pragma unroll
      for (int s = 0; s < kPieceSums; ++s) sums[own][piece * kPieceSums + s] += partial[s];
    }
  }
}

template <int kWidth>
DEVICE void multiply(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                     Sums<kWidth>& sums) {
  if constexpr (kOperand == kBf16) {
    multiply_16bit<Bf16, kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (kOperand == kFp16) {
    multiply_16bit<Fp16, kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (kWeight == kE2m1) {
    multiply_8bit<E5m2ByE4m3, kWidth>(ring, panels, at, reader, rows, sums);
  } else {
    multiply_8bit<E4m3, kWidth>(ring, panels, at, reader, rows, sums);
  }
}
