// The indexer's scores, for decode and prefill: one persistent block an SM. See docs/indexer.md.
#include "scores_consumer.cuh"
#include "scores_producer.cuh"

DEVICE void init_barriers(Shared& shared) {
  for (int stage = 0; stage < kStages; ++stage) {
    barrier_init(shared_address(&shared.tile_full[stage]), kTileArrivals);
    barrier_init(shared_address(&shared.tile_free[stage]), 4);  // the warps of one consumer
  }
  for (int slot = 0; slot < 2; ++slot) {
    barrier_init(shared_address(&shared.task_full[slot]), kTaskArrivals);
    barrier_init(shared_address(&shared.task_free[slot]), 4 * kConsumers);
  }
  fence_barrier_init();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) index_scores(const __grid_constant__ Params p) {
  Shared& shared = block_shared<Shared>();
  const int warp = warp_index();
  let_next_kernel_start();
  if (threadIdx.x == 0) init_barriers(shared);
  if (threadIdx.x == 32) {
    prefetch_tensor_map(p.q_map);
    if constexpr (!kCopyBytes) prefetch_tensor_map(p.keys_map), prefetch_tensor_map(p.scales_map);
  }
  __syncthreads();  // the barriers are ready
  wait_for_previous_kernel();
  const i64 cost = has_few_groups(p) ? 0 : find_share(p, shared);

  if (warp >= 4 * kConsumers) {
    if constexpr (kProducts > 1) lower_registers<40>();
    const Share share = has_few_groups(p) ? share_of_few_groups(p) : share_from(p, shared.start, cost);
    produce(p, shared, share, warp - 4 * kConsumers);
  } else {
    if constexpr (kProducts > 1) raise_registers<232>();
    if (p.visible) write_visible_keys(p);
    consume(p, shared, warp / 4);
  }
}
