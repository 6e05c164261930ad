// The key-major products over V4's rows: 7 groups of 64 fp8 values, each with a power of two for a scale, and
// then 64 bf16 values. Every column is both a key's and a value's.
//
// Each token gets a unit, a power of two in which its whole row fits fp16. Both products take rows in that
// unit, so neither stops between groups.
#pragma once

#include "../../decode/native/fp8_values.cuh"
#include "gather.cuh"

// In a token's unit its largest scale is 2^7, since 448 of those still fit fp16.
constexpr int kUnitBelowScale = 7;
constexpr int kLeastScaleByte = 127 - 60;  // keeps the unit's inverse finite

DEVICE float power_of_two(int exponent) { return __uint_as_float(max(exponent + 127, 0) << 23); }

// One of a scorer lane's two tokens. Four lanes share it, and each has 16 of its 16-bit columns.
// Those are kept transposed as an 8 x 8 square: unit j of a row holds columns j, 8 + j and so on. That is the
// order in which a value warp owns them.
struct PlanarToken {
  uint2 scale_bytes;
  int unit_byte;  // the unit, with the scales' bias

  DEVICE u32 scale_byte(int group) const { return __byte_perm(scale_bytes.x, scale_bytes.y, group) & 0xff; }

  // Twice over, as fp16.
  DEVICE u32 relative_scale(int group) const {
    const float scale = power_of_two(int(scale_byte(group)) - unit_byte);
    return round_pair<kFp16>(scale, scale);
  }

  // Chooses the unit, and leaves the relative scales and the converted 16-bit columns for the value warps.
  DEVICE void prepare(const Stage& stage, int half, u32 (&wide)[4][4], TokenScales& scales) {
    const int token = upper_token() + 8 * half, quarter = lane_index() % 4;
    PlanarExtras& extras = planar_extras(stage);
    scale_bytes = reinterpret_cast<const uint2*>(stage.data() + kScalesOffset)[token];
    u32 pairs[2][4], sizes = 0;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint4 unit =
          *reinterpret_cast<const uint4*>(extras.wide_values + swizzled(token, 2 * quarter + side));
      pairs[side][0] = unit.x, pairs[side][1] = unit.y, pairs[side][2] = unit.z, pairs[side][3] = unit.w;
#pragma unroll
      for (u32 pair : pairs[side]) asm("max.u16x2 %0, %0, %1;" : "+r"(sizes) : "r"(pair & 0x7fff7fff));
    }
    // The 16-bit columns count as a group whose scale puts their largest below 256.
    int largest = max(int(max(sizes >> 16, sizes & 0xffff) >> 7) - 7, kLeastScaleByte);
    largest = max(largest, int(max(scale_byte(quarter), scale_byte(min(4 + quarter, kPlanarGroups - 1)))));
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) largest = max(largest, __shfl_xor_sync(kAllLanes, largest, bit));
    __syncwarp();  // the row is read before it is overwritten
    unit_byte = largest - kUnitBelowScale;
    scales.unscale = power_of_two(127 - unit_byte);
    scales.log2_largest = largest == 255 ? kInfinity - kInfinity : unit_byte - 127;  // that byte is NaN

#pragma unroll
    for (int group = 0; group < 8; group += 4)
      extras.relative_scales[group + quarter][token] = relative_scale(group + quarter);
#pragma unroll
    for (int unit = 0; unit < 8; ++unit) {
      const FloatPair low = widen_pair<kBf16>(pairs[0][unit / 2]),
                      high = widen_pair<kBf16>(pairs[1][unit / 2]);
      const u32 pair = round_pair<kFp16>((unit % 2 ? low.y : low.x) * scales.unscale,
                                         (unit % 2 ? high.y : high.x) * scales.unscale);
      reinterpret_cast<u32*>(extras.wide_values + swizzled(token, unit))[quarter] = pair;
      wide[unit / 2][unit % 2 * 2 + half] = pair;
    }
  }
};

// Gives products in the tokens' units. A run of 32 key bytes is converted while the one before is multiplied.
DEVICE void multiply_planar(float (&products)[kLogits], TokenScales (&scales)[2], const Stage& stage) {
  constexpr int kSteps = kPlanarFp8Bytes / 32, kBatch = kRows == 64 ? 1 : 2;
  const u64 queries = query_descriptor();
  PlanarToken tokens[2];
  u32 wide[4][4], bytes[kSteps][4], keys[2][2 * kBatch][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) tokens[half].prepare(stage, half, wide, scales[half]);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) load_matrices(bytes[i], stage.address() + fragment_offset(i));
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    wgmma<Fp16>(products, wide[i], queries + descriptor_step(2 * kSteps + i, kQueryChunkBytes), i > 0);
  wgmma_commit();
#pragma unroll
  for (int step = 0; step < kSteps; step += kBatch) {
    auto& widened = keys[step / kBatch % 2];
#pragma unroll
    for (int i = step + kBatch; i < min(step + 2 * kBatch, kSteps); ++i) {
      load_matrices(bytes[i], stage.address() + fragment_offset(i));
    }
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      u32(&fragment)[4] = widened[i / 2];
      const int half = i % 2;
      const u32 scale = tokens[half].relative_scale(step / 2);
      e4m3_to_fp16(bytes[step + i / 4][i % 4], fragment[half], fragment[2 + half]);
      fragment[half] = multiply_fp16_pairs(fragment[half], scale);
      fragment[2 + half] = multiply_fp16_pairs(fragment[2 + half], scale);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i)
      wgmma<Fp16>(products, widened[i], queries + descriptor_step(2 * step + i, kQueryChunkBytes));
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  pin_registers(products);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float unit = power_of_two(tokens[half].unit_byte - 127);
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) products[accumulator(own, half)] *= unit;
  }
}

// A predicate that is the same in the whole warp. A branch would keep the products from overlapping.
DEVICE void load_transposed_if(bool wanted, u32 (&m)[4], u32 address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;\n"
      "@p ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(m[0]), "+r"(m[1]), "+r"(m[2]), "+r"(m[3])
      : "r"(address), "r"(u32(wanted))
      : "memory");
}

// Each value warp has one group's columns. The last has the 16-bit ones: it converts unused bytes in step
// with the others, and then replaces them. The dense kernel's `sum_values` prefers this overload to its own,
// since its stage is not const.
DEVICE void add_tile(Sums& sums, Stage& stage) {
  const PlanarExtras& extras = planar_extras(stage);
  const int group = warp_index() - kGroupWarps, column = own_column(), lane = lane_index();
  const u8* chunk = stage.data() + column / 128 * kChunkBytes + column % 16;
  const u32* scales = reinterpret_cast<const u32*>(extras.relative_scales[group]) + lane % 4;
  const u32 wide = shared_address(extras.wide_values) + swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  const u64 weights = matrix_descriptor(stage.address() + kTailOffset);

  u32 buffers[kValueBuffers][2][4];
#pragma unroll
  for (int step = 0; step < kTile / 16; ++step) {
    uint2 bytes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 offset = swizzled(lane % 4 * 2 + i % 2, column % 128 / 16) + (2 * step + i / 2) * 8 * 128;
      bytes[i] = *reinterpret_cast<const uint2*>(chunk + offset);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      auto& values = buffers[side % kValueBuffers];
      wgmma_wait<kValueBuffers - 1>();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 even = bytes[2 * half], odd = bytes[2 * half + 1];
        widen_columns(values, half, side ? even.y : even.x, side ? odd.y : odd.x);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32& pair = values[i / 2][2 * half + i % 2];
          pair = multiply_fp16_pairs(pair, scales[8 * step + 4 * half]);
        }
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        load_transposed_if(group == kPlanarGroups, values[i], (wide ^ (2 * side + i) * 32) + step * 16 * 128);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; ++i) wgmma<Fp16>(sums[2 * side + i], values[i], weights + descriptor_step(step));
      wgmma_commit();
    }
  }
  wgmma_wait<0>();
}
