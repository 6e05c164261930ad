// From a token-major tile's sums to the output. See `token_major.cuh`.
#pragma once

#include "epilogue.cuh"

constexpr int kRunTokens = 64, kWarpTokens = 16, kHalfColumns = kStripRows / 2;
constexpr int kRuns = TOKENS / kRunTokens / ROW_GROUPS;  // of each warpgroup
constexpr int kHalves = kTileColumns / kHalfColumns;
constexpr int kOutColumns = kTileColumns / kStripsPerOutput;
static_assert(!GATED || !kHasHalfStrip);

// Of each 16 columns, a lane holds four neighbours, for two tokens.
constexpr int kHalfSums = 16;
using RunSums = float[kHalves][kHalfSums];

// `column` is the first of the lane's four in the tile, as lane 0 has them, plus 0 to 3.
DEVICE float& sum_at(RunSums& sums, int token, int column) {
  return sums[column / kHalfColumns][column / 16 % 2 * 8 + column % 2 * 4 + token * 2 + column / 2 % 2];
}

// With GATED, a result takes the place of its gate.
DEVICE float& result_at(RunSums& sums, int token, int column) {
  return sum_at(sums, token, column / kStripRows * kStripsPerOutput * kStripRows + column % kStripRows);
}

DEVICE int run_token(Place at, int run) { return (run * ROW_GROUPS + at.row_group) * kRunTokens; }
DEVICE int lane_token(Place at, int run, int token) {
  return run_token(at, run) + at.warp * kWarpTokens + at.lane / 4 + 8 * token;
}

DEVICE int first_out_column(const Tile& tile) {
  return tile.first_strip / kStripsPerOutput * kStripRows + tile.starts_halfway * kHalfColumns;
}

DEVICE void finish_values(const Params& p, const Tile& tile, Place at, int run, RunSums& sums) {
  const float* token_scales = p.token_scales + tile.group * p.token_scale_group_stride;
  float factors[2] = {1, 1};
#pragma unroll
  for (int token = 0; token < (TOKEN_SCALES ? 2 : 0); ++token)
    factors[token] = token_scales[tile.source(p, lane_token(at, run, token)) * p.token_scale_row_stride];
  if (TOKEN_SCALES || p.bias) {
#pragma unroll
    for (int i = 0; i < kTileColumns / 4; ++i) {
      const int column = i / 4 * 16 + i % 4, strip = column / kStripRows;
      const int out_column = first_out_column(tile) + strip / kStripsPerOutput * kStripRows +
                             column % kStripRows + at.lane % 4 * 4;
      const i64 matrix = GATED ? 2 * tile.expert + strip % 2 : tile.expert;
      const float bias = p.bias ? load_bias(p, matrix * p.n + min(out_column, p.n - 1)) : 0.f;
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        float& sum = sum_at(sums, token, column);
        sum = fmaf(sum, factors[token], bias);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < (GATED ? kTileStrips / 2 * 32 : 0); ++i) {
    float& gate = sums[i / 32 * 4 + i / kHalfSums % 2][i % kHalfSums];
    gate = gated(p, gate, sums[i / 32 * 4 + i / kHalfSums % 2 + 2][i % kHalfSums]);
  }
}

DEVICE uint2 round_four(RunSums& sums, int token, int column) {
  return {round_pair<kHalfOut>(result_at(sums, token, column), result_at(sums, token, column + 1)),
          round_pair<kHalfOut>(result_at(sums, token, column + 2), result_at(sums, token, column + 3))};
}

DEVICE void store_run_directly(const Params& p, const Tile& tile, Place at, int run, RunSums& sums) {
#pragma unroll
  for (int token = 0; token < 2; ++token) {
    if (lane_token(at, run, token) >= tile.tokens) continue;
    const i64 row =
        tile.group * p.out_group_stride + (tile.first_token + lane_token(at, run, token)) * p.out_row_stride;
    u8* out = SCATTERED ? reinterpret_cast<u8*>(__ldg(p.row_addresses + row)) : p.out + kOutBytes * row;
    if (SCATTERED && !out) continue;
    const int first = first_out_column(tile) + at.lane % 4 * 4, columns = p.n - first;
    out += kOutBytes * first;
    if (kOut != kFp32 && p.has_aligned_fours) {
#pragma unroll
      for (int column = 0; column < kOutColumns; column += 16) {
        if (column < columns)
          *reinterpret_cast<uint2*>(out + kOutBytes * column) = round_four(sums, token, column);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kOutColumns / 8; ++i) {
        const int column = i / 2 * 16 + i % 2 * 2;
        const float even = result_at(sums, token, column), odd = result_at(sums, token, column + 1);
        if (column < columns) store_columns(out + kOutBytes * column, even, odd, column + 1 < columns);
      }
    }
  }
}

constexpr int kBoxColumns = kHasHalfStrip ? kHalfColumns : kStripRows, kBoxRowBytes = 2 * kBoxColumns;

DEVICE u32 staging_of(Place at, int run) {
  return shared_at(kScratchAt + run_token(at, run) * kOutColumns * 2);
}

DEVICE void stage_run(Place at, int run, RunSums& sums) {
  const int row = at.warp * kWarpTokens + at.lane / 4, swizzle = at.lane / 4 * kBoxRowBytes / 128 * 16;
  // Two neighbouring rows would store to the same banks, so odd ones take a box's halves in the other order.
  const bool swaps = !kHasHalfStrip && row % 2;
#pragma unroll
  for (int i = 0; i < kOutColumns / 8; ++i) {
    const int column = i / 2 * 16, token = i % 2;
    const uint2 own = round_four(sums, token, column);
    const uint2 other = round_four(sums, token, kHasHalfStrip ? column : column ^ kHalfColumns);
    const uint2 four = swaps ? other : own;
    const u32 box = staging_of(at, run) + column / kBoxColumns * kRunTokens * kBoxRowBytes;
    const int byte = (column % kBoxColumns * 2 + at.lane % 4 * 8) ^ swizzle ^ swaps * 2 * kHalfColumns;
    const u32 address = box + (8 * token + row) * kBoxRowBytes + byte;
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(four.x), "r"(four.y) : "memory");
  }
}

// A warp waits while the copy engine takes its boxes, so they are few and large, and the warps share them.
DEVICE void store_staged_runs(const Params& p, const Tile& tile, Place at, int runs) {
  constexpr int kRunBoxes = kOutColumns / kBoxColumns;
  for (int box = at.warp; box < runs * kRunBoxes; box += 4) {
    const int run = box / kRunBoxes, column = box % kRunBoxes * kBoxColumns;
    tensor_store(p.out_map, first_out_column(tile) + column, tile.first_token + run_token(at, run),
                 tile.group, staging_of(at, run) + column * kRunTokens * 2);
  }
  bulk_commit();
}

DEVICE void finish_runs(const Params& p, const Tile& tile, Place at, RunSums (&sums)[kRuns]) {
  const int barrier = 1 + at.row_group;
  if constexpr (STAGED_STORE) {
    if (at.lane == 0) bulk_wait_read<0>();
    named_sync(barrier, 128);  // the last tile has left the staging area
  }
  int staged = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int tokens = tile.tokens - run_token(at, run);
    if (tokens <= 0) break;
    finish_values(p, tile, at, run, sums[run]);
    // The copy engine clips at the tensor's edge, but not at an expert's.
    if (STAGED_STORE && (!kGrouped || tokens >= kRunTokens)) {
      stage_run(at, run, sums[run]), ++staged;
    } else {
      store_run_directly(p, tile, at, run, sums[run]);
    }
  }
  if constexpr (STAGED_STORE) {
    fence_async_proxy();
    named_sync(barrier, 128);  // every warp has written its rows
    if (at.lane == 0) store_staged_runs(p, tile, at, staged);
  }
}
