// Exact top-k by radix selection. A cluster takes one row. See docs/indexer.md.
//
// Each round counts one digit of the scores that are still tied, and narrows the range of the k-th best to
// one bin. Every branch around a barrier depends only on the row's length or on the whole cluster's counts.
#include "top_k_short.cuh"
#include "top_k_slice.cuh"

// The blocks that share a row. Their number is a power of two.
struct Team {
  int rank, size;

  // What the block has written to its shared memory can then be read by all of the team.
  DEVICE void sync() const {
    if (size > 1) {
      release_shared_to_cluster();
      cluster_sync();
    } else {
      __syncthreads();
    }
  }

  // Sums the same shared words of the first `blocks` blocks. A lone block asks only for its own.
  template <int kWords>
  DEVICE void add_up(const u32* own, int blocks, u32 (&sums)[kWords]) const {
    if (size == 1) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) sums[i] = own[i];
      return;
    }
    u32 words[kMostBlocks][kWords];
#pragma unroll
    for (int block = 0; block < kMostBlocks; ++block) load_from_block(own, block & (size - 1), words[block]);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      sums[i] = 0;
#pragma unroll
      for (int block = 0; block < kMostBlocks; ++block) sums[i] += block < blocks ? words[block][i] : 0;
    }
  }
};

// Lane 0 has the highest bins, and a lane's last word is its highest. Returns the number of the bin that
// holds the last of the needed scores, and takes those of the higher bins off `range.needed`.
template <int kWords>
DEVICE int find_bin(const u32 (&counts)[kWords], Range& range) {
  u32 own = 0;
#pragma unroll
  for (int i = 0; i < kWords; ++i) own += counts[i];
  u32 higher = running_sum(own) - own, tied;
  const int lane = __ffs(__ballot_sync(kWholeWarp, higher + own >= range.needed)) - 1;
  const int word = last_needed_word(counts, range.needed, higher, tied);
  range.needed -= __shfl_sync(kWholeWarp, higher, lane);
  range.tied = __shfl_sync(kWholeWarp, tied, lane);
  return (31 - lane) * kWords + __shfl_sync(kWholeWarp, word, lane);
}

// Reading every bin of every block would take microseconds. So a block reads the sums of 32 groups of bins,
// and then the bins of one group.
template <int kBits>
DEVICE Range end_round(Shared& shared, const Team& team, int round, const u32* bins, Range range) {
  constexpr int kGroupBins = (1 << kBits) / 32, kWords = kGroupBins / 32;
  __syncthreads();  // the block has counted
#pragma unroll
  for (int first = 0; first < 32; first += kWarps) {
    const int group = first + warp_index();
    u32 own = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) own += bins[group * kGroupBins + 32 * i + own_lane()];
    own = warp_sum(own);
    if (own_lane() == 0) shared.bin_groups[round][group] = own;
  }
  team.sync();  // every block has its bins and their groups

  if (warp_index() == 0) {
    u32 group_count[1], counts[kWords];
    team.add_up(&shared.bin_groups[round][31 - own_lane()], team.size, group_count);
    const int first_bin = find_bin(group_count, range) * kGroupBins;
    team.add_up(bins + first_bin + (31 - own_lane()) * kWords, team.size, counts);
    const int bin = first_bin + find_bin(counts, range);
    range.span >>= kBits;
    range.low += bin * (range.span + 1);
    if (own_lane() == 0) shared.ranges[round] = range;
  }
  __syncthreads();  // the new range is written
  return shared.ranges[round];
}

// Leaves the slice marked against the range that it returns. The first `needed` tied scores then win.
DEVICE Range find_range(Shared& shared, const Team& team, const Slice& slice, u32 k) {
  slice.count_all(shared.bins);
  Range range = end_round<kFirstDigitBits>(shared, team, 0, shared.bins, {0, ~0u, 0, k});
  u32* bins = shared.bins + (1 << kFirstDigitBits);
#pragma unroll 1
  for (int round = 1;; ++round, bins += kLaterBins) {
    const bool is_settled = round == kRounds || range.tied == range.needed;
    slice.narrow(range, round == 1, is_settled ? nullptr : bins, round == 1 ? kLaterDigitBits : 0);
    if (is_settled) return range;
    const u32 tied_before = range.tied;
    range = end_round<kLaterDigitBits>(shared, team, round, bins, range);
    if (range.span == 0 && range.tied == tied_before) return range;  // they are all equal, so the marks stand
  }
}

// Counts the marks of each chunk, and those of the blocks before this one.
DEVICE void count_marks(Shared& shared, const Team& team, int chunks) {
#pragma unroll 1
  for (int chunk = warp_index(); chunk < chunks; chunk += kWarps) {
    Marks& marks = shared.marks()[chunk];
    const u32 counts = warp_sum(__popc(marks.above[own_lane()]) | __popc(marks.tied[own_lane()]) << 16);
    if (own_lane() == 0) {
      atomicAdd(&shared.above_count, marks.above_count = counts & 0xffff);
      atomicAdd(&shared.tied_count, marks.tied_count = counts >> 16);
    }
  }
  team.sync();  // every chunk of the row is counted
  if (team.size == 1) return;
  if (threadIdx.x < 2) {
    u32 before[1];
    team.add_up(threadIdx.x ? &shared.tied_count : &shared.above_count, team.rank, before);
    (threadIdx.x ? shared.tied_before : shared.above_before) = before[0];
  }
  __syncthreads();  // those sums are written
}

// Reorders a chunk's masks so that bit b of lane l stands for score 32l + b.
DEVICE u32 in_position_order(u32 mask) {
  // Eight lanes hold 8 x 8 nibbles, which three swaps transpose.
#pragma unroll
  for (int step = 1; step < 8; step *= 2) {
    const u32 low = step == 1 ? 0x0f0f0f0f : step == 2 ? 0x00ff00ff : 0x0000ffff;
    const u32 other = __shfl_xor_sync(kWholeWarp, mask, step);
    mask = own_lane() & step ? (mask & ~low) | (other >> 4 * step & low)
                             : (mask & low) | (other & low) << 4 * step;
  }
  return __shfl_sync(kWholeWarp, mask, own_lane() % 4 * 8 + own_lane() / 4);
}

// A warp lists a chunk's winners in shared memory, so that it stores them side by side.
DEVICE void write_winners(Shared& shared, int chunks, int first_position, int needed, int* out) {
  u32* list = shared.kept[warp_index()];
  for (int chunk = warp_index(); chunk < chunks; chunk += kWarps) {
    u32 above_before = 0, tied_before = 0;
#pragma unroll 1
    for (int earlier = own_lane(); earlier < chunk; earlier += 32) {
      above_before += shared.marks()[earlier].above_count, tied_before += shared.marks()[earlier].tied_count;
    }
    above_before = shared.above_before + warp_sum(above_before);
    const int ties_taken = min(int(shared.tied_before + warp_sum(tied_before)), needed);
    const int ties_left = needed - ties_taken;

    const Marks& marks = shared.marks()[chunk];
    u32 winners = in_position_order(marks.above[own_lane()]),
        tied = in_position_order(marks.tied[own_lane()]);
    const u32 own = __popc(winners) | __popc(tied) << 16, before = running_sum(own) - own;
    const int lower_ties = min(int(before >> 16), ties_left);
    if (__popc(tied) <= ties_left - lower_ties) {
      winners |= tied;
    } else {
#pragma unroll 1
      for (int i = lower_ties; i < ties_left; ++i, tied &= tied - 1) winners |= tied & -tied;
    }
    for (int place = (before & 0xffff) + lower_ties; winners; winners &= winners - 1) {
      list[place++] = first_position + chunk * kChunk + 32 * own_lane() + __ffs(winners) - 1;
    }
    __syncwarp();  // the list is written
    const int count = marks.above_count + min(int(marks.tied_count), ties_left);
    int* own_out = out + above_before + ties_taken;
#pragma unroll 2
    for (int i = own_lane(); i < count; i += 32) own_out[i] = list[i];
    __syncwarp();  // and read
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) top_k(const __grid_constant__ Params p) {
  Shared& shared = block_shared<Shared>();
  let_next_kernel_start();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) shared.bins[bin] = 0;
  if (threadIdx.x == 0) shared.above_count = shared.tied_count = shared.above_before = shared.tied_before = 0;
  __syncthreads();  // the counts are zero
  const i64 row = blockIdx.x / p.blocks;
  const int rank = blockIdx.x % p.blocks;
  const float* scores = p.scores + row * p.scores_stride;
  wait_for_previous_kernel();

  // The first scores set out while the length is read.
  if (rank == 0 && threadIdx.x < 256 && 32 * threadIdx.x < p.columns)
    prefetch_line(scores + 32 * threadIdx.x);
  const int length =
      p.lengths ? clamp<i64>(load_index(p.lengths, p.lengths_is_int64, row), 0, p.columns) : p.columns;
  // A short row is quicker in one block, which needs no cluster barrier.
  const Team team = {rank, length <= p.most_alone ? 1 : p.blocks};
  if (team.rank >= team.size) return;
  int* out = p.out + row * p.out_stride;
  if (length <= p.k) {
    for (int i = threadIdx.x; i < p.k; i += kThreads) out[i] = i < length ? i : -1;
    return;
  }
  if (length <= 16 * kThreads) return top_k_of_short_row<4>(shared, scores, length, p.k, out);
  if (length <= 32 * kThreads) return top_k_of_short_row<8>(shared, scores, length, p.k, out);

  const int each_takes = ceil_div(((length - 1) >> (__ffs(team.size) - 1)) + 1, kChunk) * kChunk;
  const int first = team.rank * each_takes;
  const Slice slice(shared, scores + first, clamp(length - first, 0, each_takes));
  const Range range = find_range(shared, team, slice, p.k);
  count_marks(shared, team, slice.chunks);
  if (team.size > 1) cluster_arrive();  // this block has read all that it needs of the others
  write_winners(shared, slice.chunks, first, range.needed, out);
  if (team.size > 1) cluster_wait();  // and they of it, so its shared memory may go
}
