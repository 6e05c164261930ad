// From a warpgroup's sums to the output: scales, bias, the sum over slices of K, and three ways to store.
#pragma once

#include "decode.cuh"
#include "tiles.cuh"

// A lane holds, for each 8 tokens: two tokens of its even weight row, then the same two of the odd row.
using Sums = float[STRIPS][TOKENS / 2];
using Rows = Row[STRIPS][2];

// Where a consumer thread stands in its block.
struct Place {
  int k_group;
  int row_group;
  int warp;  // within the warpgroup
  int lane;

  DEVICE int strip(int own) const { return row_group * STRIPS + own; }
  DEVICE int row_in_strip() const { return 16 * warp + lane / 4 * 2; }
  DEVICE int token_in_fragment() const { return lane % 4 * 2; }
  DEVICE int column(const Tile& tile, int own) const {
    return (tile.first_strip + strip(own)) * kStripRows + row_in_strip();
  }
};

DEVICE float load_bias(const Params& p, i64 index) {
  if (p.bias_type == kFp32) return static_cast<const float*>(p.bias)[index];
  const u16 bits = static_cast<const u16*>(p.bias)[index];
  return p.bias_type == kFp16 ? fp16_to_float(bits) : __uint_as_float(u32(bits) << 16);
}

DEVICE void apply_scales(const Params& p, const Tile& tile, Place at, const Rows& rows, bool add_bias,
                         Sums& sums) {
  float factors[STRIPS][2], biases[STRIPS][2];
#pragma unroll
  for (int i = 0; i < STRIPS * 2; ++i) {
    const i64 channel = i64(tile.expert) * p.n + min(at.column(tile, i / 2) + i % 2, p.n - 1);
    factors[i / 2][i % 2] = rows[i / 2][i % 2].factor() * (BLOCK_SCALES ? 1.f : p.channel_scales[channel]);
    biases[i / 2][i % 2] = add_bias && p.bias ? load_bias(p, channel) : 0.f;
  }
  const float* token_scales =
      p.token_scales + tile.group * p.token_scale_group_stride + tile.first_token * p.token_scale_row_stride;
#pragma unroll
  for (int i = 0; i < TOKENS / 4; ++i) {
    const int token = min(i / 2 * 8 + at.token_in_fragment() + i % 2, tile.tokens - 1);
    const float token_scale = TOKEN_SCALES ? __ldg(token_scales + token * p.token_scale_row_stride) : 1.f;
#pragma unroll
    for (int j = 0; j < STRIPS * 2; ++j) {
      float& sum = sums[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
      const float factor = factors[j / 2][j % 2], bias = biases[j / 2][j % 2];
      sum = TOKEN_SCALES ? fmaf(sum * factor, token_scale, bias) : fmaf(sum, factor, bias);
    }
  }
}

// Stores a lane's part of a fragment: two adjacent columns of two adjacent tokens.
DEVICE void store_fragment(const Params& p, const Tile& tile, int token, int column, const float* sums) {
  constexpr int kBytes = kOut == kFp32 ? 4 : 2;
  u8* out = p.out + kBytes * (tile.group * p.out_group_stride +
                              (tile.first_token + token) * p.out_row_stride + column);
#pragma unroll
  for (int i = 0; i < 2; ++i, out += kBytes * p.out_row_stride) {
    if (token + i >= tile.tokens || column >= p.n) continue;
    const float even = sums[i], odd = sums[2 + i];
    if constexpr (PAIRED_STORES && kOut == kFp32) {
      *reinterpret_cast<float2*>(out) = make_float2(even, odd);
    } else if constexpr (PAIRED_STORES) {
      *reinterpret_cast<u32*>(out) = round_pair<kOut>(even, odd);
    } else if constexpr (kOut == kFp32) {
      reinterpret_cast<float*>(out)[0] = even;
      if (column + 1 < p.n) reinterpret_cast<float*>(out)[1] = odd;
    } else {
      reinterpret_cast<u16*>(out)[0] = round_pair<kOut>(even, odd);
      if (column + 1 < p.n) reinterpret_cast<u16*>(out)[1] = round_pair<kOut>(even, odd) >> 16;
    }
  }
}

DEVICE void store_directly(const Params& p, const Tile& tile, Place at, const Sums& sums) {
#pragma unroll
  for (int own = 0; own < STRIPS; ++own) {
#pragma unroll
    for (int i = 0; i < kWarpFragments; ++i) {
      store_fragment(p, tile, 8 * i + at.token_in_fragment(), at.column(tile, own), &sums[own][4 * i]);
    }
  }
}

// Hands the tile to the copy engine, so that the next tile's products overlap the writes.
DEVICE void store_through_shared(const Params& p, const Tile& tile, Place at, const Sums& sums) {
  const bool issues = at.warp == 0 && at.lane == 0;
  const u32 staging = shared_at(kScratchAt + at.strip(0) * kBoxBytes);
  if (issues) bulk_wait_read<0>();
  named_sync(1 + at.row_group, 128);  // the last tile has left the staging area
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = at.token_in_fragment() + i;
    const u32 swizzled = staging + token * 128 + (at.row_in_strip() * 2 ^ token * 16);
#pragma unroll
    for (int j = 0; j < STRIPS * kWarpFragments; ++j) {
      const float* fragment = &sums[j / kWarpFragments][j % kWarpFragments * 4];
      asm volatile("st.shared.u32 [%0], %1;" ::"r"(swizzled + j * 1024),
                   "r"(round_pair<kOut>(fragment[i], fragment[2 + i]))
                   : "memory");
    }
  }
  fence_async_proxy();
  named_sync(1 + at.row_group, 128);  // all four warps have written their rows
  if (issues) {
#pragma unroll
    for (int own = 0; own < STRIPS; ++own) {
      asm volatile(
          "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&p.out_map),
          "r"((tile.first_strip + at.strip(own)) * kStripRows), "r"(tile.first_token), "r"(tile.group),
          "r"(staging + own * kBoxBytes)
          : "memory");
    }
    bulk_commit();
  }
}

// ---- Slices of K. Fragments are dealt out to the blocks of the split, and each slice sends its
// partial sums to their owners. An owner adds them in the order of the slices, so the bits never vary.

DEVICE int owned_fragments() { return (kTileFragments - split_rank() + SPLIT - 1) / SPLIT; }

DEVICE int partial_offset(int owned, int slice, int lane) {
  return kScratchAt + (owned * kSlices + slice) * kFragmentBytes + lane * 16;
}

DEVICE void send_partials(Place at, int slice, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < STRIPS * kWarpFragments; ++i) {
    const int own = i / kWarpFragments;
    const u32 fragment = u32(at.strip(own) * 4 + at.warp) * kWarpFragments + i % kWarpFragments;
    const float* values = &sums[own][i % kWarpFragments * 4];
    const int offset = partial_offset(fragment / SPLIT, slice, at.lane);
    if constexpr (SPLIT == 1) {
      *reinterpret_cast<float4*>(shared + offset) = make_float4(values[0], values[1], values[2], values[3]);
    } else {
      const int owner = rank_in_cluster(fragment % SPLIT, multicast_rank());
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::
              "r"(address_in_block(shared_at(offset), owner)),
          "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
          "r"(address_in_block(shared_at(kPartialsReadyAt), owner))
          : "memory");
    }
  }
}

DEVICE void store_sum_of_partials(const Params& p, const Tile& tile, int lane) {
  // Every slice has delivered. A block cannot exit before this, so none is written to after it has gone.
  if constexpr (SPLIT == 1) {
    named_sync(1, 32 * kConsumerWarps);
  } else {
    barrier_wait(shared_at(kPartialsReadyAt), 0);
  }
#pragma unroll 2
  for (int owned = threadIdx.x / 32; owned < owned_fragments(); owned += kConsumerWarps) {
    float total[4] = {};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float4 part = *reinterpret_cast<const float4*>(shared + partial_offset(owned, slice, lane));
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    const u32 fragment = owned * SPLIT + split_rank();
    const int token = fragment % kWarpFragments * 8 + lane % 4 * 2;
    const int column = tile.first_strip * kStripRows + fragment / kWarpFragments * 16 + lane / 4 * 2;
    store_fragment(p, tile, token, column, total);
  }
}

DEVICE void finish_tile(const Params& p, const Tile& tile, Place at, int slice, const Rows& rows,
                        Sums& sums) {
  apply_scales(p, tile, at, rows, slice == 0, sums);
  if constexpr (kSlices > 1) {
    send_partials(at, slice, sums);
    store_sum_of_partials(p, tile, at.lane);
  } else if (STAGED_STORE && (!kGrouped || tile.tokens == TOKENS)) {
    store_through_shared(p, tile, at, sums);  // it clips at the tensor's edge, but not at an expert's
  } else {
    store_directly(p, tile, at, sums);
  }
}
