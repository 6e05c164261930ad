// The top-k of a row that fits in one block's registers. Its time is all latency, so every warp takes a part
// of every step, and a round has two short steps between its barriers.
//
// A warp holds neighbouring scores, so rank 4j + c of a lane stands for score 128j + 4 * lane + c of those.
#pragma once

#include "top_k_slice.cuh"

// The sum of the counts of the warps below this one. `totals` has a word for each warp, and is used once.
DEVICE u32 sum_of_lower_warps(u32 own_count, u32* totals) {
  const int warp = warp_index();
  const u32 total = warp_sum(own_count);
  if (own_lane() == 0) totals[warp] = total;
  __syncthreads();  // every warp has its total
  return warp_sum(own_lane() < warp ? totals[own_lane()] : 0);
}

// Narrows the range to the bin of the last needed score. Thread 0 has the highest bins.
template <int kBits>
DEVICE Range choose_bin(Shared& shared, int round, const u32* bins, const Range& range) {
  constexpr int kWords = (1 << kBits) / kThreads;
  const int first_bin = (kThreads - 1 - threadIdx.x) * kWords;
  __syncthreads();  // the block has counted
  u32 counts[kWords], own = 0;
#pragma unroll
  for (int i = 0; i < kWords; ++i) own += counts[i] = bins[first_bin + i];
  u32 higher = running_sum(own) - own;
  higher += sum_of_lower_warps(own, shared.bin_groups[round]);
  if (higher < range.needed && range.needed <= higher + own) {
    u32 tied;
    const u32 bin = first_bin + last_needed_word(counts, range.needed, higher, tied),
              span = range.span >> kBits;
    shared.ranges[round] = {range.low + bin * (span + 1), span, tied, range.needed - higher};
  }
  __syncthreads();  // the new range is written
  return shared.ranges[round];
}

template <int kRanks>
DEVICE Range find_short_range(Shared& shared, const u32 (&ranks)[kRanks], bool has_scores, u32 k) {
  if (has_scores) count_first_digits(ranks, shared.bins);
  Range range = choose_bin<kFirstDigitBits>(shared, 0, shared.bins, {0, ~0u, 0, k});
  u32* bins = shared.bins + (1 << kFirstDigitBits);
#pragma unroll 1
  for (int round = 1; round < kRounds && range.tied != range.needed; ++round, bins += kLaterBins) {
    if (has_scores) count_later_digits(ranks, range, round == 1 ? kLaterDigitBits : 0, bins);
    range = choose_bin<kLaterDigitBits>(shared, round, bins, range);
  }
  return range;
}

// For each of a lane's vectors, how many marks of its warp lie before it. Returns the warp's total.
template <int kVectors>
DEVICE int count_earlier_marks(u32 marks, int (&earlier)[kVectors]) {
  int total = 0;
#pragma unroll
  for (int first = 0; first < kVectors; first += 4) {
    u32 own = 0;  // a byte for each of four vectors, so that one scan serves them all
#pragma unroll
    for (int i = 0; i < 4; ++i) own += __popc(marks & 15u << 4 * (first + i)) << 8 * i;
    const u32 before = running_sum(own) - own, totals = warp_sum(own);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      earlier[first + i] = total + (before >> 8 * i & 255);
      total += totals >> 8 * i & 255;
    }
  }
  return total;
}

// Leaves the marks of the row's first `needed` ties.
template <int kVectors>
DEVICE u32 first_ties(Shared& shared, u32 tied, int needed) {
  int earlier[kVectors];
  count_earlier_marks(tied, earlier);
  needed -= sum_of_lower_warps(__popc(tied), shared.warp_ties);
#pragma unroll
  for (int bit = 0; bit < 4 * kVectors; ++bit) {
    if (tied >> bit & 1 && earlier[bit / 4]++ >= needed) tied ^= 1u << bit;
  }
  return tied;
}

template <int kVectors>
DEVICE void top_k_of_short_row(Shared& shared, const float* scores, int length, int k, int* out) {
  const int first = warp_index() * 128 * kVectors;
  u32 ranks[4 * kVectors];
  load_ranks(scores, first, length, ranks);
  const Range range = find_short_range(shared, ranks, first < length, k);

  u32 winners = mask_of(ranks, [&](u32 rank) { return rank >= range.low; });
  if (range.tied != range.needed) {
    const u32 above = mask_of(ranks, [&](u32 rank) { return rank > range.low; });
    winners = above | first_ties<kVectors>(shared, winners & ~above, range.needed);
  }

  // A warp lists its winners in shared memory, so that it stores them side by side.
  u32* list = shared.kept[warp_index()];
  int places[kVectors];
  const int count = count_earlier_marks(winners, places);
#pragma unroll
  for (int bit = 0; bit < 4 * kVectors; ++bit) {
    if (winners >> bit & 1) list[places[bit / 4]++] = first + place_in_chunk(bit);
  }
  out += sum_of_lower_warps(__popc(winners), shared.warp_winners);  // whose barrier also completes the list
#pragma unroll 4
  for (int i = own_lane(); i < count; i += 32) out[i] = list[i];
}
