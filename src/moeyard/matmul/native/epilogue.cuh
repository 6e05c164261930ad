// From a warpgroup's sums to the output: scales, bias, the sum over slices of K, and three ways to store.
#pragma once

#include "decode.cuh"

// A lane holds, for each 8 tokens: two tokens of its first weight row, then the same two of its second.
using Sums = float[STRIPS][TOKENS / 2];
using Rows = Row[STRIPS][2];

DEVICE float load_bias(const Params& p, i64 index) {
  if (p.bias_type == kFp32) return static_cast<const float*>(p.bias)[index];
  const u16 bits = static_cast<const u16*>(p.bias)[index];
  return p.bias_type == kFp16 ? fp16_to_float(bits) : __uint_as_float(u32(bits) << 16);
}

DEVICE void apply_scales(const Params& p, const Tile& tile, Place at, const Rows& rows, bool add_bias,
                         Sums& sums) {
  const float* token_scales = p.token_scales + tile.group * p.token_scale_group_stride;
  float lane_scales[ceil_div(TOKENS, 32)];  // each lane fetches every 32nd token's, for the whole warp
#pragma unroll
  for (int i = 0; i < (TOKEN_SCALES ? ceil_div(TOKENS, 32) : 0); ++i) {
    const float* scale = token_scales + tile.source(p, 32 * i + at.lane) * p.token_scale_row_stride;
    // A plain load would sink to its use, and then each step would wait for its own.
    asm volatile("ld.global.f32 %0, [%1];" : "=f"(lane_scales[i]) : "l"(scale));
  }
  float factors[STRIPS][2], biases[STRIPS][2];
#pragma unroll
  for (int i = 0; i < STRIPS * 2; ++i) {
    const i64 matrix = GATED ? 2 * tile.expert + i % 2 : tile.expert;
    const i64 channel = matrix * p.n + min(at.column(tile, i / 2) + (GATED ? 0 : i % 2), p.n - 1);
    factors[i / 2][i % 2] =
        rows[i / 2][i % 2].factor() * (kHasChannelScales ? p.weight_scales[channel] : 1.f);
    biases[i / 2][i % 2] = add_bias && p.bias ? load_bias(p, channel) : 0.f;
  }
#pragma unroll
  for (int i = 0; i < TOKENS / 4; ++i) {
    if (!tile.reaches(i * 4)) break;
    const int holder = i / 2 % 4 * 8 + at.token_in_fragment() + i % 2;
    const float token_scale = TOKEN_SCALES ? __shfl_sync(~0u, lane_scales[i / 8], holder) : 1.f;
#pragma unroll
    for (int j = 0; j < STRIPS * 2; ++j) {
      float& sum = sums[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
      const float factor = factors[j / 2][j % 2], bias = biases[j / 2][j % 2];
      sum = TOKEN_SCALES ? fmaf(sum * factor, token_scale, bias) : fmaf(sum, factor, bias);
    }
  }
}

// Comparisons rather than fminf, which would turn a NaN into the limit.
DEVICE float gated(const Params& p, float gate, float up) {
  gate = gate > p.gate_limit ? p.gate_limit : gate;
  up = fabsf(up) > p.gate_limit ? copysignf(p.gate_limit, up) : up;
  return __fdividef(gate, 1.f + __expf(-p.gate_alpha * gate)) * (up + p.up_offset);
}

// Leaves each result in the place of its gate.
template <int kCount>
DEVICE void apply_gate(const Params& p, const Tile& tile, float (&sums)[STRIPS][kCount]) {
#pragma unroll
  for (int own = 0; own < (GATED ? STRIPS : 0); ++own) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (!tile.reaches(i * 4)) break;
      float* gate = sums[own] + i / 2 * 4 + i % 2;
      *gate = gated(p, gate[0], gate[2]);
    }
  }
}

constexpr int kOutBytes = kBytesOf<kOut>;
constexpr Element kHalfOut = kOut == kFp32 ? kFp16 : kOut;  // the 16-bit stores are compiled for fp32 too

// Stores one token's two adjacent columns; with GATED, only the first.
DEVICE void store_columns(u8* out, float even, float odd, bool has_odd) {
  if constexpr (PAIRED_STORES && kOut == kFp32) {
    *reinterpret_cast<float2*>(out) = make_float2(even, odd);
  } else if constexpr (PAIRED_STORES) {
    *reinterpret_cast<u32*>(out) = round_pair<kHalfOut>(even, odd);
  } else if constexpr (kOut == kFp32) {
    *reinterpret_cast<float*>(out) = even;
    if (has_odd) reinterpret_cast<float*>(out)[1] = odd;
  } else {
    *reinterpret_cast<u16*>(out) = round_pair<kHalfOut>(even, odd);
    if (has_odd) reinterpret_cast<u16*>(out)[1] = round_pair<kHalfOut>(even, odd) >> 16;
  }
}

// Stores a lane's part of consecutive fragments, from its `token` on.
template <int kFragments>
DEVICE void store_fragments(const Params& p, const Tile& tile, int token, int column, const float* sums) {
  const int tokens = column < p.n ? tile.tokens - token : 0;
  i64 row = tile.group * p.out_group_stride + (tile.first_token + token) * p.out_row_stride;
  u8* out = p.out + kOutBytes * (row + column);
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
    bool exists = i / 2 * 8 + i % 2 < tokens;
    if constexpr (SCATTERED) {
      const u64 address = exists ? __ldg(p.row_addresses + row) : 0;
      exists = address, out = reinterpret_cast<u8*>(address) + kOutBytes * column;
    }
    const float* pair = sums + i / 2 * 4 + i % 2;
    if (exists) store_columns(out, pair[0], pair[2], !GATED && column + 1 < p.n);
    const i64 step = (i % 2 ? 7 : 1) * p.out_row_stride;
    row += step, out += kOutBytes * step;
  }
}

// Stores the tokens from `first` on, which starts a step.
DEVICE void store_directly(const Params& p, const Tile& tile, Place at, int first, const Sums& sums) {
#pragma unroll
  for (int token = 0; token < TOKENS; token += WIDTH_STEP) {
    if (!tile.reaches(token)) break;
    if (token < first) continue;
#pragma unroll
    for (int own = 0; own < STRIPS; ++own) {
      store_fragments<WIDTH_STEP / 8>(p, tile, token + at.token_in_fragment(), at.column(tile, own),
                                      sums[own] + token / 2);
    }
  }
}

// Hands the tile's first `tokens` to the copy engine, so that the next tile's products overlap the writes.
DEVICE void store_through_shared(const Params& p, const Tile& tile, Place at, int tokens, const Sums& sums) {
  constexpr int kTeamThreads = GATED && STRIPS == 1 ? 256 : 128;  // those that fill the same boxes
  const int barrier = 1 + threadIdx.x / kTeamThreads;
  const bool issues = threadIdx.x % kTeamThreads == 0;
  const u32 staging = shared_at(kScratchAt + at.first_slot() / kStripsPerOutput * kBoxBytes);
  if (issues) bulk_wait_read<0>();
  named_sync(barrier, kTeamThreads);  // the last tile has left the staging area
#pragma unroll
  for (int k = 0; k < 2 * STRIPS; ++k) {
    const int own = k / 2, i = k % 2, token = at.token_in_fragment() + i;
    const u32 swizzled =
        staging + own / kStripsPerOutput * kBoxBytes + token * 128 + (at.row_in_strip(own) * 2 ^ token * 16);
#pragma unroll
    for (int j = 0; j < kWarpFragments; ++j) {
      if (kSteps > 1 && j * 8 / WIDTH_STEP * WIDTH_STEP >= tokens) break;
      const float* fragment = &sums[own][4 * j];
      const u32 pair = round_pair<kHalfOut>(fragment[i], fragment[2 + i]);
      if constexpr (GATED) {
        asm volatile("st.shared.u16 [%0], %1;" ::"r"(swizzled + j * 1024), "h"(u16(pair)) : "memory");
      } else {
        asm volatile("st.shared.u32 [%0], %1;" ::"r"(swizzled + j * 1024), "r"(pair) : "memory");
      }
    }
  }
  fence_async_proxy();
  named_sync(barrier, kTeamThreads);  // every warp has written its columns
  if (issues) {
    for (int token = 0; token < tokens; token += WIDTH_STEP) {
#pragma unroll
      for (int own = 0; own < STRIPS; own += kStripsPerOutput) {
        tensor_store(p.out_map, at.first_column(tile, own), tile.first_token + token, tile.group,
                     staging + own * kBoxBytes + token * 128);
      }
    }
    bulk_commit();
  }
}

// ---- Slices of K. Fragments are dealt out to the blocks of the split, and each slice sends its
// partial sums to their owners. An owner adds them in the order of the slices, so the bits never vary.

DEVICE int owned_fragments() { return (kStripFragments - split_rank() + SPLIT - 1) / SPLIT; }

DEVICE int partial_offset(int owned, int own, int slice, int lane) {
  return kScratchAt + ((owned * STRIPS + own) * kSlices + slice) * kFragmentBytes + lane * 16;
}

DEVICE void send_partials(Place at, int slice, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < STRIPS * kWarpFragments; ++i) {
    const int own = i / kWarpFragments;
    const u32 fragment = u32(at.row_group * 4 + at.warp) * kWarpFragments + i % kWarpFragments;
    const float* values = &sums[own][i % kWarpFragments * 4];
    const int offset = partial_offset(fragment / SPLIT, own, slice, at.lane);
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
    float totals[STRIPS][4] = {};
#pragma unroll
    for (int i = 0; i < STRIPS * kSlices; ++i) {
      const float4 part =
          *reinterpret_cast<const float4*>(shared + partial_offset(owned, i / kSlices, i % kSlices, lane));
      float* total = totals[i / kSlices];
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    apply_gate(p, tile, totals);
    const u32 fragment = owned * SPLIT + split_rank(), warp = fragment / kWarpFragments;
    const Place origin = {0, int(warp / 4), int(warp % 4), lane};
    const int token = fragment % kWarpFragments * 8 + origin.token_in_fragment();
#pragma unroll
    for (int own = 0; own < STRIPS; ++own)
      store_fragments<1>(p, tile, token, origin.column(tile, own), totals[own]);
  }
}

DEVICE void finish_tile(const Params& p, const Tile& tile, Place at, int slice, const Rows& rows,
                        Sums& sums) {
  apply_scales(p, tile, at, rows, slice == 0, sums);
  if constexpr (kSlices > 1) {
    send_partials(at, slice, sums);
    store_sum_of_partials(p, tile, at.lane);
  } else {
    apply_gate(p, tile, sums);
    // The copy engine clips at the tensor's edge, but not at an expert's. So it gets only whole steps.
    const int staged = !STAGED_STORE ? 0 : kGrouped ? u32(tile.tokens) / WIDTH_STEP * WIDTH_STEP : TOKENS;
    if (staged > 0) store_through_shared(p, tile, at, staged, sums);
    store_directly(p, tile, at, staged, sums);
  }
}
