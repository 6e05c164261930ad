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
constexpr int kLaterBins = (1 << kLaterDigitBits) + 1;  // the last takes the scores that are not tied
constexpr int kBins = (1 << kFirstDigitBits) + (kRounds - 1) * kLaterBins;
constexpr u32 kAbsent = 0;  // below the rank of -inf, in the first digit already

// Strides count elements. Rows of scores start on 16-byte boundaries.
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
  u32 above_before, tied_before;                // in the blocks before this one
  u32 warp_ties[kWarps], warp_winners[kWarps];  // of a short row

  DEVICE Marks* marks() { return reinterpret_cast<Marks*>(this + 1); }  // one for each chunk
};
static_assert(sizeof(Shared) <= FIXED_BYTES && sizeof(Marks) == CHUNK_BYTES);

DEVICE u32 rank_of(float score) {
  const u32 bits = canonical_bits(score);
  return bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

DEVICE int place_in_chunk(int bit) { return bit / 4 * 128 + 4 * own_lane() + bit % 4; }

DEVICE bool are_many(u32 mask) { return __any_sync(kWholeWarp, __popc(mask) > 6); }

template <int kRanks, class Test>
DEVICE u32 mask_of(const u32 (&ranks)[kRanks], Test passes) {
  u32 mask = 0;
#pragma unroll
  for (int bit = 0; bit < kRanks; ++bit) {
    if (passes(ranks[bit])) mask += 1u << bit;
  }
  return mask;
}

// Past the end it loads the last vector again. Loads under conditions would wait for each other.
template <int kRanks>
DEVICE void load_ranks(const float* scores, int first, int length, u32 (&ranks)[kRanks]) {
  const int last_vector = (length - 1) & ~3;
#pragma unroll
  for (int bit = 0; bit < kRanks; bit += 4) {
    const float4 four =
        *reinterpret_cast<const float4*>(scores + min(first + place_in_chunk(bit), last_vector));
    ranks[bit] = rank_of(four.x), ranks[bit + 1] = rank_of(four.y);
    ranks[bit + 2] = rank_of(four.z), ranks[bit + 3] = rank_of(four.w);
  }
  if (first + 32 * kRanks <= length) return;
  const int beyond = length - first - place_in_chunk(0);
#pragma unroll
  for (int bit = 0; bit < kRanks; ++bit) {
    if (bit / 4 * 128 + bit % 4 >= beyond) ranks[bit] = kAbsent;
  }
}

template <int kRanks>
DEVICE void count_first_digits(const u32 (&ranks)[kRanks], u32* bins) {
#pragma unroll
  for (const u32 rank : ranks) atomicAdd(bins + (rank >> (32 - kFirstDigitBits)), 1);
}

template <int kRanks>
DEVICE void count_later_digits(const u32 (&ranks)[kRanks], const Range& range, int digit_shift, u32* bins) {
#pragma unroll
  for (const u32 rank : ranks) atomicAdd(bins + (min(rank - range.low, range.span + 1) >> digit_shift), 1);
}

// Which of these bins, the last being the highest, holds the last needed score. `higher` counts the scores
// above them all, and is left counting those above that bin. `tied` gets the bin's own count.
template <int kWords>
DEVICE int last_needed_word(const u32 (&counts)[kWords], u32 needed, u32& higher, u32& tied) {
  int word = kWords - 1;
  tied = counts[word];
#pragma unroll
  for (int i = kWords - 2; i >= 0; --i) {
    if (higher + tied < needed) higher += tied, tied = counts[i], word = i;
  }
  return word;
}

class Slice {
 public:
  const int chunks;

  DEVICE Slice(Shared& shared, const float* scores, int length)
      : chunks(ceil_div(length, kChunk)), shared(shared), scores(scores), length(length) {}

  // The first pass: it keeps what fits, and counts the first digits.
  DEVICE void count_all(u32* bins) const {
    for (int chunk = warp_index(); chunk < chunks; chunk += kWarps) {
      u32 ranks[32];
      load_ranks(scores, chunk * kChunk, length, ranks);
#pragma unroll
      for (int bit = 0; bit < 32 && chunk < kWarps; bit += 4) {
        *kept_four(chunk, bit) = {ranks[bit], ranks[bit + 1], ranks[bit + 2], ranks[bit + 3]};
      }
      count_first_digits(ranks, bins);
    }
  }

  // Marks the scores against a new range and, given `bins`, counts the next digit of the tied ones.
  // Only tied scores can change sides, so where they are few no others are read.
  DEVICE void narrow(const Range& range, bool is_first, u32* bins, int digit_shift) const {
    for (int chunk = warp_index(); chunk < chunks; chunk += kWarps) {
      Marks& marks = shared.marks()[chunk];
      u32 above = is_first ? 0 : marks.above[own_lane()], tied = is_first ? ~0u : marks.tied[own_lane()];
      u32 left = tied;  // to take one at a time
      if (are_many(tied)) {
        u32 ranks[32];
        chunk < kWarps ? load_kept(chunk, ranks) : load_ranks(scores, chunk * kChunk, length, ranks);
        above = mask_of(ranks, [&](u32 rank) { return rank > range.low + range.span; });
        tied = mask_of(ranks, [&](u32 rank) { return rank >= range.low; }) & ~above;
        left = bins ? tied : 0;
        if (bins && (chunk >= kWarps || are_many(tied))) {
          count_later_digits(ranks, range, digit_shift, bins);
          left = 0;
        }
      }
      for (; left; left &= left - 1) {
        const u32 bit = left & -left, place = place_in_chunk(__ffs(left) - 1);
        const u32 rank = chunk < kWarps ? shared.kept[chunk][place] : rank_of(scores[chunk * kChunk + place]);
        if (rank > range.low + range.span) above |= bit;
        if (rank - range.low > range.span) {
          tied ^= bit;
        } else if (bins) {
          atomicAdd(bins + ((rank - range.low) >> digit_shift), 1);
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
};
