// out = tokens @ weights^T on Hopper, dense or grouped by expert.
//
// The tensor cores compute the transpose. Weights are their register operand, decoded on the way from
// shared memory, and tokens lie along the N axis, which steps by 8. One producer warp for each K group
// keeps a ring of panels full; consumer warpgroups multiply them and store the tile. Large tiles of block fp8
// have other consumers, in `token_major.cuh`.
#include "producer.cuh"
#if TOKEN_MAJOR_COLUMNS
#include "token_major.cuh"
#else
#include "multiply.cuh"
#endif

// ---- Consumers

// Two warpgroups that start together may stay in step, so that both add while the tensor cores idle. That
// costs the tiles of 4-bit weights as fp8 up to 15%.
DEVICE void stagger(const Ring& ring) {
  constexpr u32 kClocks = 450;  // about one piece's products
  if (MIXES_DECODE && kConsumerWarps == 8 && warp_index() >= 4) {
    wait_for_stage(ring);
    for (const u32 start = clock(); u32(clock()) - start < kClocks;) continue;
    __syncwarp();
  }
}

DEVICE void consume(const Params& p, Place at) {
  const Slice slice(p, at.k_group);
  const Reader reader(at);
  Ring ring(at.k_group);
  if constexpr (POSTS_TILES) {
    follow_previous_kernel();
    for_each_posted_tile(p, [&](const TileSlots& slots, bool is_first) {
      if (is_first) stagger(ring);
      consume_tile(p, [&] { return slots.read(p); }, slice, at, reader, ring);
    });
  } else {
    for_each_tile</*kByWarp=*/true>(p, [&](const Tile& tile, bool is_first) {
      if (is_first) follow_previous_kernel(), stagger(ring);
      consume_tile(p, [&] { return tile; }, slice, at, reader, ring);
    });
  }
  wait_for_previous_kernel();                       // even a block without tiles must not end first
  if constexpr (STAGED_STORE) bulk_wait_read<0>();  // shared memory must outlive the stores that read it
}

// ---- The kernel

DEVICE void init_barriers(int lane) {
  for (int stage = lane; stage < kStages; stage += 32) {
    barrier_init(shared_at(kFullAt + 8 * stage),
                 1 + kHasScaleWarp + GATHERED * 32 * kRingWarps);  // each gathering lane arrives too
    barrier_init(shared_at(kEmptyAt + 8 * stage), 4 * ROW_GROUPS * MULTICAST);
  }
  if (SPLIT > 1 && lane == 0) {
    barrier_init(shared_at(kPartialsReadyAt), 1);
    barrier_expect(shared_at(kPartialsReadyAt), owned_fragments() * STRIPS * kSlices * kFragmentBytes);
  }
  fence_barrier_init();
}

// Builds the table of experts. If the previous kernel may yet write their rows, a guess comes first.
template <class Prefetch>
DEVICE void find_experts(const Params& p, Prefetch prefetch) {
#pragma unroll 1  // so that the second pass finds its instructions in the cache
  for (bool is_guess = p.prefetch_panels > 0;; is_guess = false) {
    if (!is_guess && !p.loads_early) follow_previous_kernel();
    build_expert_table(p, is_guess ? p.guessed_rows : 0);
    if (!is_guess) return;
    prefetch();
    __syncthreads();  // the guess has been read
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM) gemm(const __grid_constant__ Params p) {
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int producer = warp - kConsumerWarps;
  const bool is_producer = producer >= 0 && producer < K_GROUPS * kRingWarps;

  // Set-up, which overlaps the previous kernel.
  if (warp == 0) init_barriers(lane);
  if (!GATHERED && producer == 0 && lane == 0) prefetch_tensor_map(p.tokens_map);
  // No barrier is used, from here or from another block, before it exists. The fence that follows
  // their set-up is all the ordering needed.
  if constexpr (kClusterSize > 1) cluster_arrive();
  const auto prefetch = [&] {
    if (is_producer && producer % kRingWarps == 0) prefetch_weights(p, Slice(p, producer / kRingWarps), lane);
  };
  if (!kGrouped && !p.loads_early) prefetch();
  if constexpr (kClusterSize > 1) cluster_wait();
  __syncthreads();
  if constexpr (kGrouped) find_experts(p, prefetch);

  // A role that finds its own tiles has the first before it waits for the previous kernel.
  if (producer >= 0) {
    if constexpr (CONSUMER_REGISTERS > 0) lower_registers<PRODUCER_REGISTERS>();
    if (is_producer && (GATHERED || elect_one()))
      produce(p, producer / kRingWarps, producer % kRingWarps, lane);
    if (kHasScaleWarp && producer / K_GROUPS == 1) produce_scales(p, producer - K_GROUPS, lane);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) raise_registers<CONSUMER_REGISTERS>();
    // As a constant, the K group lets the ring stay in uniform registers.
    const int k_group = K_GROUPS == 1 ? 0 : warp / 4 / ROW_GROUPS;
    consume(p, Place{k_group, warp / 4 - k_group * ROW_GROUPS, warp % 4, lane});
  }
}
