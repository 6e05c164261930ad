// One panel of one strip, as a lane holds it. A lane serves two weight rows; `layouts.py` gives the order of
// the bytes.
#pragma once

#include "tiles.cuh"

// Keeps a value in a register. The assembler would otherwise compute it again at each use.
DEVICE u32 held(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// What a lane needs to read and decode any panel.
struct Reader {
  u32 elements_at;
  u32 scales_at;
  u32 bf16_table_low;

  DEVICE explicit Reader(Place at) {
    const int lane = at.lane, row = at.row_in_strip(0), slot = at.first_slot() * kStripSlotBytes;
    const int warp_at = slot + row / 16 * (kElementBytes / 4);
    if constexpr (kScalesBeside) {
      // For fp8 tensor cores each eight lanes point at one matrix: 16 K of the first rows, or of the second.
      const int first_row = GATED ? row % 2 * kRowsBytes : 0;
      const int matrix = lane / 8 % 2 * kSecondRowBytes + lane / 16 * 128 + lane % 8 * 16;
      elements_at = held(warp_at + first_row + (kOperand == kE4m3 ? matrix : lane / 4 * 16 + lane % 4 * 2));
      scales_at = held(at.first_slot() * kBesideBytes + (SCALES_BESIDE_PANEL == kStripRows ? 4 * row : 0));
    } else {
      // A lane receives the 16-bit units that two neighbouring lanes point at. Where those are pairs along K,
      // the 8-bit fragment wants adjacent ones, and the 16-bit fragment ones that are four apart.
      constexpr bool kAdjacent = kOperand == kE4m3 || kWeight == kInt4 || kBitsOf<kWeight> == 16;
      const int unit = kAdjacent ? lane % 8 : lane % 8 / 2 + lane % 2 * 4;
      // Each eight lanes point at one matrix. In a strip, those of even and of odd rows take turns.
      const int matrix =
          GATED ? (lane / 16 * 2 + row % 2) * 128 + lane / 8 % 2 * kStripSlotBytes : lane / 8 * 128;
      elements_at = held(warp_at + matrix + unit * 16);
      scales_at = held(slot + kElementBytes + row * SCALE_BYTES_IN_PANEL);
    }
    // This adds zero. A value known to be the same in all lanes would be copied to a register at each use.
    bf16_table_low = held(0x30201000 + (scales_at >> 31));
  }

  // With kScalesBeside: the bytes of eight rows, and from a lane's first row to its second.
  static constexpr int kRowsBytes = 8 * kPanelK, kSecondRowBytes = GATED ? kStripSlotBytes : kRowsBytes;
};

struct Panel {
  // The 16-bit fragment wants other bytes than an `ldmatrix` of the fp8 order gives, so each pair is a load.
  static constexpr bool kByPairs = kScalesBeside && kOperand != kE4m3;
  static constexpr int kWords =
      kByPairs ? 8 : kBitsOf<kWeight> / 2;  // for each block; odd ones are the second row's
  u32 words[kPanelBlocks * kWords];
  u32 scales[2][2] = {{0x7F7F7F7F}, {0x7F7F7F7F}};  // for each row; without any, those of E8M0 that mean 1
  u32 bf16_table_low;

  DEVICE void load(const Ring& ring, int own, const Reader& reader) {
    bf16_table_low = reader.bf16_table_low;
    load_elements(ring.strip(0) + reader.elements_at + own * (GATED ? kElementBytes / 2 : kStripSlotBytes));
    if constexpr (kScalesBeside) {
      constexpr int kRowBytes = SCALES_BESIDE_PANEL == kStripRows ? 4 : 0;
      const u32 first =
          ring.strip_scales(0) + reader.scales_at + own * (GATED ? 32 * kRowBytes : kBesideBytes);
      constexpr int kToSecond = GATED ? kBesideBytes : kRowBytes;
      scales[0][0] = bits_of(load_shared_float(first));
      scales[1][0] = kToSecond ? bits_of(load_shared_float(first + kToSecond)) : scales[0][0];
    } else {
      load_scales(ring.strip(0) + reader.scales_at +
                  own * (GATED ? 32 * SCALE_BYTES_IN_PANEL : kStripSlotBytes));
    }
  }

 private:
  DEVICE void load_elements(u32 address) {
#pragma unroll
    for (int i = 0; i < kPanelBlocks * kWords; i += kByPairs ? 1 : 4) {
      if constexpr (kByPairs) {
        asm volatile("ld.shared.u16 %0, [%1];"
                     : "=r"(words[i])
                     : "r"(address + i % 2 * Reader::kSecondRowBytes + i / 4 * 128 + i / 2 % 2 * 8)
                     : "memory");
      } else if constexpr (kScalesBeside) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                     : "r"(address + i * 64)
                     : "memory");
      } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                     : "r"(address + i * 128)
                     : "memory");
      }
    }
  }

  DEVICE void load_scales(u32 address) {
    if constexpr (SCALE_BYTES_IN_PANEL == 4 && !GATED) {
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                   : "=r"(scales[0][0]), "=r"(scales[1][0])
                   : "r"(address)
                   : "memory");
    }
#pragma unroll
    for (int row = 0; row < 2; ++row, address += GATED ? kStripSlotBytes : SCALE_BYTES_IN_PANEL) {
      u32(&own)[2] = scales[row];
      if constexpr (SCALE_BYTES_IN_PANEL == 8) {
        asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                     : "=r"(own[0]), "=r"(own[1])
                     : "r"(address)
                     : "memory");
      } else if constexpr (SCALE_BYTES_IN_PANEL == 4 && GATED) {
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(own[0]) : "r"(address) : "memory");
      } else if constexpr (SCALE_BYTES_IN_PANEL == 2) {
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(own[0]) : "r"(address) : "memory");
      }
    }
  }
};
