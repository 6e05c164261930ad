// Puts a segment's queries in shared memory, in the form that multiplies the cache exactly.
#pragma once

#include "loader.cuh"

// Queries and keys of one type meet as they are. In every other case both are widened to fp16.
constexpr bool kDirectProduct = kQuery == kCache;
static_assert(kDirectProduct ? !kScaled : kByteCache && kQuery != kE4m3);
constexpr Element kHalfQuery = kQuery == kE4m3 ? kFp16 : kQuery;  // fp8 queries are never widened here
// A scaled row's RoPE values are bf16, and an fp16 query is the sum of two bf16 terms.
constexpr int kRopeTerms = kRope == 0 ? 0 : kScaled && kQuery == kFp16 ? 2 : 1;
constexpr int kQueryChunkBytes = kRows * 128;
constexpr int kQueryLatentChunks = kDirectProduct ? kLatentChunks : kLatent / 64;

struct Queries {
  u8 chunks[kQueryLatentChunks + kRopeTerms][kQueryChunkBytes];
  float factor[kRows];  // takes a row's products to logits in base 2

  DEVICE uint4& unit(int row, int index) {
    return *reinterpret_cast<uint4*>(chunks[index / 8] + swizzled(row, index % 8));
  }
};

// Eight lanes share a row, so a warpgroup takes 16 rows in a pass.
struct QuerySource {
  int row, lane;
  bool present;
  const u8 *latent, *rope;
};

// Each lane works out one address, and hands it to the lanes that read there.
struct QuerySources {
  u64 own_part;  // 0 for a row that the request lacks

  DEVICE QuerySources(const Params& p, const Segment& segment) {
    const int row = lane_index() % 16 / 4 * 16 + 4 * warp_in_group() + lane_index() % 4;
    const bool is_rope = lane_index() >= 16;
    const i64 strides[2] = {is_rope ? p.q_rope_strides[0] : p.q_latent_strides[0],
                            is_rope ? p.q_rope_strides[1] : p.q_latent_strides[1]};
    const i64 offset = QueryRow(p, first_row() + row).offset(segment.first_token, strides);
    own_part = row < segment.live_rows(p) ? u64((is_rope ? p.q_rope : p.q_latent) + offset) : 0;
  }

  DEVICE QuerySource of_pass(int pass) const {
    const int thread = thread_in_group(), row = 16 * pass + thread / 8, holder = 4 * pass + thread / 8 % 4;
    const auto part = [&](int lane) {
      return reinterpret_cast<const u8*>(__shfl_sync(kAllLanes, own_part, lane));
    };
    const u8* latent = part(holder);
    return {row, thread % 8, latent != nullptr, latent, part(holder + 16)};
  }
};

DEVICE void copy_queries(Queries& queries, const Params& p, const Segment& segment) {
  const QuerySources sources(p, segment);
#pragma unroll
  for (int pass = 0; pass < kRows / 16; ++pass) {
    const QuerySource source = sources.of_pass(pass);
#pragma unroll
    for (int chunk = 0; chunk < kQueryLatentChunks; ++chunk) {
      const int unit = 8 * chunk + source.lane;
      copy_16_bytes(shared_address(&queries.unit(source.row, unit)), source.latent + 16 * unit,
                    source.present);
    }
    if (source.lane < kRopeBytes / 16) {
      copy_16_bytes(shared_address(&queries.unit(source.row, kLatentBytes / 16 + source.lane)),
                    source.rope + 16 * source.lane, source.present);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A lane's share of a row: one 16-byte unit of every chunk.
struct QueryUnits {
  static constexpr int kLatentUnits = kLatent / 64;
  uint4 latent[kLatentUnits], rope;

  DEVICE static int unit() { return lane_index() % 8; }

  DEVICE void load(const QuerySource& source) {
    const auto unit_of = [](const u8* part, int chunk, bool present) {
      return present ? __ldcg(reinterpret_cast<const uint4*>(part) + 8 * chunk + unit()) : uint4{};
    };
#pragma unroll
    for (int chunk = 0; chunk < kLatentUnits; ++chunk)
      latent[chunk] = unit_of(source.latent, chunk, source.present);
    rope = unit_of(source.rope, 0, source.present && unit() < kRope / 8);
  }

  DEVICE static u32 larger_sizes(u32 a, u32 b) {
    if constexpr (kHalfQuery == kBf16) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if constexpr (kHalfQuery == kFp16) asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  DEVICE float largest() const {
    uint4 sizes = rope;
#pragma unroll
    for (const uint4& each : latent) {
      sizes = {larger_sizes(sizes.x, each.x), larger_sizes(sizes.y, each.y), larger_sizes(sizes.z, each.z),
               larger_sizes(sizes.w, each.w)};
    }
    const FloatPair pair =
        widen_pair<kHalfQuery>(larger_sizes(larger_sizes(sizes.x, sizes.y), larger_sizes(sizes.z, sizes.w)));
    return max_over_lanes<1, 8>(fmaxf(fabsf(pair.x), fabsf(pair.y)));
  }

  // With `less`, what is left of the values once those bf16 ones are taken off.
  template <Element kType>
  DEVICE static uint4 times(const uint4& unit, float up, const uint4* less = nullptr) {
    const auto pair = [&](int i) {
      const FloatPair values = widen_pair<kHalfQuery>((&unit.x)[i]);
      if (!less) return round_pair<kType>(values.x * up, values.y * up);
      const FloatPair taken = widen_pair<kBf16>((&less->x)[i]);
      return round_pair<kType>(values.x * up - taken.x, values.y * up - taken.y);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  // A lane loads four neighbouring key bytes where the tensor core expects two pairs that lie 8 apart. To
  // make up for that, the even pairs of 16 query values go first.
  DEVICE static void store_by_pairs(Queries& queries, int row, int chunk, const uint4& pairs) {
    const int even = 8 * chunk + unit() / 2 * 2;
    reinterpret_cast<uint2*>(&queries.unit(row, even))[unit() % 2] = {pairs.x, pairs.z};
    reinterpret_cast<uint2*>(&queries.unit(row, even + 1))[unit() % 2] = {pairs.y, pairs.w};
  }

  // As an 8 x 8 square: unit j gets columns j, 8 + j and so on.
  DEVICE static void store_transposed(Queries& queries, int row, int chunk, const uint4& pairs) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      reinterpret_cast<u16*>(&queries.unit(row, 8 * chunk + i))[unit()] = (&pairs.x)[i / 2] >> i % 2 * 16;
  }

  // A power of two moves the row's largest value to fp16's top binade, where it fits whatever its type.
  template <int kTransposedChunk>
  DEVICE void store(Queries& queries, int row, float scale) const {
    const u32 exponent = max(__float_as_uint(largest()) >> 23, 16u);
    const float up = __uint_as_float((2 * 127 + 15 - exponent) << 23);
    queries.factor[row] = __uint_as_float((exponent - 15) << 23) * scale;
#pragma unroll
    for (int chunk = 0; chunk < kLatentUnits; ++chunk) {
      const uint4 pairs = times<kFp16>(latent[chunk], up);
      chunk == kTransposedChunk ? store_transposed(queries, row, chunk, pairs)
                                : store_by_pairs(queries, row, chunk, pairs);
    }
    if constexpr (kScaled && kRope > 0) {
      const uint4 term = queries.unit(row, 8 * kLatentUnits + unit()) = times<kBf16>(rope, up);
      if (kRopeTerms == 2) queries.unit(row, 8 * kLatentUnits + 8 + unit()) = times<kBf16>(rope, up, &term);
    } else if (unit() < kRope / 8) {
      store_by_pairs(queries, row, kLatentUnits, times<kFp16>(rope, up));
    }
  }
};

// One pass is read while the one before is converted. Planar rows have a chunk that is kept transposed.
template <int kTransposedChunk = -1>
DEVICE void widen_queries(Queries& queries, const Params& p, const Segment& segment, float scale) {
  constexpr int kPasses = kRows / 16;
  const QuerySources sources(p, segment);
  QueryUnits passes[2];
  passes[0].load(sources.of_pass(0));
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (pass + 1 < kPasses) passes[(pass + 1) % 2].load(sources.of_pass(pass + 1));
    passes[pass % 2].store<kTransposedChunk>(queries, 16 * pass + thread_in_group() / 8, scale);
  }
}
