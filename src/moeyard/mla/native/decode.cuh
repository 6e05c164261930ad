// MLA decode on Hopper. Block (x, y) takes query-row tile x of part y of the line of all requests' keys.
// Its warpgroups form a pipeline: one turns tiles of keys into probabilities, and two add up the values,
// 256 output columns each. A fourth, if there are registers for it, loads the tiles.
#include "loader.cuh"

#if CACHE <= 1
#include "half_cache.cuh"
#else
#include "fp8_values.cuh"
#endif

constexpr int kRegistersAtLaunch = 65536 / kThreads / 8 * 8;
constexpr int kLoaderRegisters = 512 - kScorerRegisters - 2 * kValueRegisters;

template <int kRegisters>
DEVICE void set_registers() {
  if constexpr (kRegisters > kRegistersAtLaunch) raise_registers<kRegisters>();
  if constexpr (kRegisters < kRegistersAtLaunch) lower_registers<kRegisters>();
}

// Runs while the kernel ahead may still be writing, so what it reads is only a guess at what to prefetch.
DEVICE void prefetch_share(const Params& p) {
  const int ahead = threadIdx.x / kGroupThreads;
  if (find_share(p, pipeline().scan) && ahead < EARLY) {
    Share share = pipeline().scan.share;
    const Segment segment = take_segment(p, share, false);
    if (ahead < segment.tiles) prefetch_tile(p, place_of_keys(p, segment, segment.first_tile + ahead));
  }
  __syncthreads();  // the scan's memory is free again
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) mla_decode(const __grid_constant__ Params p) {
  init_pipeline();
  if (!kGather && threadIdx.x < 1 + (kRope > 0) + kScaled) prefetch_tensor_map((&p.latent_map)[threadIdx.x]);
  // No block signals another's barriers before they exist. A lone block has the syncs of `find_share`.
  if constexpr (kCluster > 1) cluster_sync();
  if constexpr (EARLY && !kGather) prefetch_share(p);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if constexpr (EARLY && !kGather)
    asm volatile("fence.acquire.gpu;" ::: "memory");  // drops the guesses from L1
  if (!find_share(p, pipeline().scan)) return;

  const int role = warp_index() / kGroupWarps;
  if (role == 0) {
    set_registers<kScorerRegisters>();
    Stage stage;
    for_each_segment([&](const Segment& segment) { score_segment(p, segment, stage); });
  } else if (role <= 2 || !kByteCache) {
    set_registers<kValueRegisters>();
    if (role - 1 < kValueGroups) sum_values(p, role - 1);
  } else if constexpr (kByteCache) {
    set_registers<kLoaderRegisters>();
    Loader loader;
    loader.start(p);
    for (Stage stage; !loader.is_done(); stage.advance()) loader.fill(p, stage);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");  // a thread must outlive its copies
  if constexpr (kCluster > 1) cluster_sync();       // a block stays while others may still signal it
}
