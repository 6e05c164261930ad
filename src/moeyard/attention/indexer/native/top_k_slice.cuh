// The part of a row that one block of the top-k holds, and the passes over it.
//
// Scores are compared as ranks: unsigned integers in the same order. A warp takes a chunk of 1024 at a time,
// 16 bytes a lane, so bit 4j + c of a lane's masks stands for score 128j + 4 * lane + c of the chunk.
#pragma once

#include "instructions.cuh"
#include "lanes.cuh"

constexpr int kThreads = THREADS, kWarps = kThreads / 32;
constexpr int kChunk = 1024, kMostBlocks = 8;
constexpr int kRounds = 3, kFirstDigitBits = 12, kLaterDigitBits = 10;
constexpr int kBins = (1 << kFirstDigitBits) + (kRounds - 1) * (1 << kLaterDigitBits);
constexpr u32 kAbsent = 0;  // below the rank of -inf, in the first digit already

// Strides count elements.
struct Params {
  const float* scores;
  i64 scores_stride;
  const void* lengths;
  int* out;
  i64 out_stride;
  int columns;
  int k;
  int blocks;
  int most_alone;
  bool lengths_is_int64;
};

// The ranks from `low` to `low + span` hold the k-th best. `tied` scores have one, and `needed` of them win.
struct Range {
  u32 low, span, tied, needed;
};

// Which of a chunk's scores lie above the range, and which in it.
struct Marks {
  u32 above[32], tied[32];
  u32 above_count, tied_count;
};

struct Shared {
  alignas(16) u32 kept[kWarps][kChunk];  // each warp's first chunk, as ranks; at the end, its winners
  alignas(16) u32 bins[kBins];           // each round has its own, since other blocks may still read them
  u32 bin_groups[kRounds][32];
  Range ranges[kRounds];
  u32 above_count, tied_count;
  u32 above_before, tied_before;  // in the blocks before this one

  DEVICE Marks* marks() { return reinterpret_cast<Marks*>(this + 1); }  // one for each chunk
};
static_assert(sizeof(Shared) <= FIXED_BYTES && sizeof(Marks) == CHUNK_BYTES);

DEVICE u32 rank_of(float score) {
  const u32 bits = canonical_bits(score);
  return bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

DEVICE int place_in_chunk(int bit) { return bit / 4 * 128 + 4 * own_lane() + bit % 4; }

class Slice {
 public:
  const int chunks;

  DEVICE Slice(Shared& shared, const float* scores, int length)
      : chunks(ceil_div(length, kChunk)), shared(shared), scores(scores), length(length) {}

  // The first pass: it keeps what fits, and counts the first digits.
  DEVICE void count_all(u32* bins) const {
    for (int chunk = warp_index(); chunk < chunks; chunk += kWarps) {
      u32 ranks[32];
      load(chunk, ranks);
#pragma unroll
      for (int bit = 0; bit < 32 && chunk < kWarps; bit += 4) {
        *kept_four(chunk, bit) = {ranks[bit], ranks[bit + 1], ranks[bit + 2], ranks[bit + 3]};
      }
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) atomicAdd(bins + (ranks[bit] >> (32 - kFirstDigitBits)), 1);
    }
  }

  // Marks the scores against a new range, and calls `on_tied` with how far into it each tied one lies.
  // After the first time only tied scores can change sides, and where they are few no others are read.
  template <bool kIsFirst, class OnTied>
  DEVICE void narrow(const Range& range, OnTied on_tied) const {
    constexpr int kFew = 8;
    for (int chunk = warp_index(); chunk < chunks; chunk += kWarps) {
      Marks& marks = shared.marks()[chunk];
      u32 above = 0, tied = 0;
      const auto mark = [&](u32 rank, int bit) {
        if (rank > range.low + range.span) above |= 1u << bit;
        if (rank - range.low <= range.span) tied |= 1u << bit, on_tied(rank - range.low);
      };
      if (kIsFirst || __any_sync(kWholeWarp, __popc(marks.tied[own_lane()]) > kFew)) {
        u32 ranks[32];
        chunk < kWarps ? load_kept(chunk, ranks) : load(chunk, ranks);
#pragma unroll
        for (int bit = 0; bit < 32; ++bit) mark(ranks[bit], bit);
      } else {
        above = marks.above[own_lane()];
        for (u32 left = marks.tied[own_lane()]; left; left &= left - 1) {
          const int bit = __ffs(left) - 1, place = place_in_chunk(bit);
          mark(chunk < kWarps ? shared.kept[chunk][place] : rank_of(scores[chunk * kChunk + place]), bit);
        }
      }
      marks.above[own_lane()] = above, marks.tied[own_lane()] = tied;
    }
  }

 private:
  Shared& shared;
  const float* scores;
  int length;

  DEVICE uint4* kept_four(int chunk, int bit) const {
    return reinterpret_cast<uint4*>(&shared.kept[chunk][place_in_chunk(bit)]);
  }

  DEVICE void load_kept(int chunk, u32 (&ranks)[32]) const {
#pragma unroll
    for (int bit = 0; bit < 32; bit += 4) {
      const uint4 four = *kept_four(chunk, bit);
      ranks[bit] = four.x, ranks[bit + 1] = four.y, ranks[bit + 2] = four.z, ranks[bit + 3] = four.w;
    }
  }

  DEVICE void load(int chunk, u32 (&ranks)[32]) const {
    const float* own = scores + chunk * kChunk + 4 * own_lane();
    float values[32];
    if (length >= (chunk + 1) * kChunk && reinterpret_cast<u64>(scores) % 16 == 0) {
#pragma unroll
      for (int bit = 0; bit < 32; bit += 4) {
        const float4 four = *reinterpret_cast<const float4*>(own + bit * 32);
        values[bit] = four.x, values[bit + 1] = four.y, values[bit + 2] = four.z, values[bit + 3] = four.w;
      }
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) ranks[bit] = rank_of(values[bit]);
    } else {
      const int left = length - chunk * kChunk - 4 * own_lane();
      const auto offset = [](int bit) { return bit / 4 * 128 + bit % 4; };
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) values[bit] = offset(bit) < left ? own[offset(bit)] : 0;
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) ranks[bit] = offset(bit) < left ? rank_of(values[bit]) : kAbsent;
    }
  }
};
