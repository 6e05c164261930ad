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
  if constexpr (GATHERED && !WARP_MMA) fence_async_proxy();  // gathered tokens are ordinary writes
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

constexpr char kWarpBf16[] = ".f32.bf16.bf16", kWarpFp16[] = ".f32.f16.f16";

DEVICE void warp_mma(float* d, const u32 (&a)[4], const u32* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col%10.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),
        "C"(kOperand == kBf16 ? kWarpBf16 : kWarpFp16));
}

// 16-bit operands and few tokens. A wgmma holds up its warp for about as long as decoding its operand
// takes, however narrow it is. The warp-level instruction has the same fragments and costs one slot.
template <int kWidth>
DEVICE void multiply_by_warps(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                              Sums<kWidth>& sums) {
  const u32 token = at.lane % 8;
  const u32 swizzled = held(token * 128 + (at.lane / 8 ^ token) * 16);
  for (int i = 0; i < panels; ++i, ring.advance()) {
    wait_for_stage(ring);
    Panel panel[STRIPS];
#pragma unroll
    for (int own = 0; own < STRIPS; ++own) panel[own].load(ring, own, reader);
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      u32 weights[STRIPS][2][4];
#pragma unroll
      for (int own = 0; own < STRIPS; ++own) decode_block(panel[own], block, rows[own], weights[own]);
#pragma unroll
      for (int fragment = 0; fragment < kWidth / 8; ++fragment) {
        u32 tokens[4];
        asm volatile(
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(tokens[0]), "=r"(tokens[1]), "=r"(tokens[2]), "=r"(tokens[3])
            : "r"(ring.tokens() + block / 2 * kBoxBytes + fragment * 1024 + (swizzled ^ block % 2 * 64))
            : "memory");
#pragma unroll
        for (int j = 0; j < 2 * STRIPS; ++j) {
          warp_mma(&sums[j % STRIPS][4 * fragment], weights[j % STRIPS][j / STRIPS], tokens + j / STRIPS * 2);
        }
      }
    }
    __syncwarp();  // every lane has read the stage
    release_stage(ring.empty(), at.lane);
  }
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
  if constexpr (WARP_MMA) {
    multiply_by_warps<kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (kOperand == kBf16) {
    multiply_16bit<Bf16, kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (kOperand == kFp16) {
    multiply_16bit<Fp16, kWidth>(ring, panels, at, reader, rows, sums);
  } else if constexpr (kWeight == kE2m1) {
    multiply_8bit<E5m2ByE4m3, kWidth>(ring, panels, at, reader, rows, sums);
  } else {
    multiply_8bit<E4m3, kWidth>(ring, panels, at, reader, rows, sums);
  }
}
