// The key-major value product over a 16-bit cache, whose values the tensor cores read in place, transposed.
//
// Each of the group's four chunks is one product. Lane l of warp w has its columns 16w + l / 4 and that + 8.
#pragma once

#include "key_major_scores.cuh"

DEVICE int group_offset() { return value_group() * 4 * kChunkBytes; }

DEVICE void add_tile(Sums& sums, const Stage& stage) {
  const u64 values = matrix_descriptor(stage.address() + group_offset(), 1024, kChunkBytes);
  const u64 weights = matrix_descriptor(stage.address() + kTailOffset);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4 * kTile / 16; ++i) {
    const int step = i / 4, chunk = i % 4;
    wgmma<TransposeA<Operands>>(sums[chunk], values + (chunk * kChunkBytes + step * 16 * 128) / 16,
                                weights + descriptor_step(step));
  }
  wgmma_commit();
  wgmma_wait<0>();
}

DEVICE void share_largest_sums(const Sums& sums) {
#pragma unroll
  for (int own = 0; own < kOwnRows; ++own) {
    float largest = 0x1p-110f;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(sums[i / 2][accumulator(own, i % 2)]));
    largest = max_over_lanes<4, 32>(largest);
    if (lane_index() < 4) workspace().largest_sums[value_group()][query_row(own)][warp_in_group()] = largest;
  }
}

// What a row's sums are multiplied by. A partial result is fitted to fp16's range, and its scale is stored.
DEVICE float result_factor(int row, const Params& p, const Segment& segment, const Stage& stage) {
  const float factor = workspace().handovers[stage.index()].final_factor[row];
  if (segment.is_whole()) return factor;
  const float4 largest = *reinterpret_cast<const float4*>(workspace().largest_sums[value_group()][row]);
  const float step = fmaxf(fmaxf(largest.x, largest.y), fmaxf(largest.z, largest.w)) * 0x1p-14f;
  if (upper_token() == 0 && row < segment.live_rows(p)) {
    segment.store_partial_scale(p, row, value_group(), step * factor);
  }
  return __fdividef(1, step);
}

// Goes through the group's own part of the last stage, so that each store to global memory is a whole row.
DEVICE void store_result(Sums& sums, const Params& p, const Segment& segment, const Stage& stage) {
  const int barrier = kFirstValueBarrier + value_group();
  if (!segment.is_whole()) share_largest_sums(sums);
  named_sync(barrier, kGroupThreads);  // every warp has read the values, and shared its largest sums
#pragma unroll
  for (int own = 0; own < kOwnRows; ++own) {
    const float factor = result_factor(query_row(own), p, segment, stage);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 2][accumulator(own, i % 2)] *= factor;
  }
#pragma unroll
  for (int chunk = 0; chunk < 4; ++chunk) {
    store_transposed(sums[chunk], p.out_is_fp16 || !segment.is_whole(),
                     stage.address() + group_offset() + chunk * kChunkBytes);
  }
  named_sync(barrier, kGroupThreads);  // the rows are whole
  const u8* staged = stage.data() + group_offset() + lane_index() / 8 * kChunkBytes;
#pragma unroll 4
  for (int first = 0; first < kRows; first += kGroupWarps) {
    const int row = first + warp_in_group();
    const uint4 unit = *reinterpret_cast<const uint4*>(staged + swizzled(row, lane_index() % 8));
    if (row < segment.live_rows(p)) {
      __stcg(reinterpret_cast<uint4*>(segment.result_row(p, row)) + 32 * value_group() + lane_index(), unit);
    }
  }
  fence_async_proxy();  // the copy engine writes here next
}
