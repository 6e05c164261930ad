// MLA decode on Hopper. Block (x, y) takes tile x of the query rows, over part y of the batch's keys.
// Its warpgroups form a pipeline: one turns tiles of keys into probabilities, and two add up the values,
// 256 output columns each. A fourth, if there are registers for it, loads the tiles.
#include "loader.cuh"

#if QUERY_MAJOR
#include "query_major.cuh"
#else
#include "key_major.cuh"
#endif

// The smallest kernels need no more than 96 registers a thread. Bounds for a fifth warpgroup hold them to
// that, which leaves room on each SM for the merge, so that neither waits for the other's blocks to leave.
constexpr bool kLight = kQuery == kCache && kRows <= (kByteCache ? 16 : 32);
constexpr int kRegistersAtLaunch = 65536 / kThreads / 8 * 8;
constexpr int kLoaderRegisters = 512 - kScorerRegisters - 2 * kValueRegisters;

template <int kRegisters>
DEVICE void set_registers() {
  if constexpr (!kLight && kRegisters > kRegistersAtLaunch) raise_registers<kRegisters>();
  if constexpr (!kLight && kRegisters < kRegistersAtLaunch) lower_registers<kRegisters>();
}

DEVICE Segment prefetch_first_tiles(const Params& p) {
  Share share = pipeline().scan.share;
  const Segment segment = take_segment(p, share, false);
#pragma unroll 1
  for (int ahead = warp_index() / kGroupWarps; ahead < min(kPrefetch, segment.tiles);
       ahead += kThreads / kGroupThreads) {
    prefetch_tile(p, place_of_keys(p, segment, segment.first_tile + ahead));
  }
  return segment;
}

// With kPrefetch, plans while the kernel ahead is still running. That kernel may yet write the lengths, so
// the plan is a guess: it starts the first tiles on their way to L2, and is kept only if the lengths stay the
// same.
DEVICE bool plan_and_wait(const Params& p) {
  static_assert(!kQueryGroups || kPrefetch == 0, "a list of groups is not safe to read until it is written");
  if constexpr (kPrefetch > 0) {
    const int guess = own_units(p);
    const bool has_share = find_share(p, guess, pipeline().scan);
    const Segment segment = has_share ? prefetch_first_tiles(p) : Segment{};
    const u32 page = place_of_keys(p, segment, segment.first_tile).outer;
    wait_for_previous_kernel();
    let_next_kernel_start();
    fence_acquire();  // drops the guess from L1
    // The page is checked only so that the table comes back to L1 together with the lengths.
    const bool has_moved = place_of_keys(p, segment, segment.first_tile).outer != page;
    // A thread with several requests cannot tell from their sum that none has changed.
    if (!__syncthreads_or(has_moved | (own_units(p) != guess) | (p.batch > kThreads))) return has_share;
  } else {
    wait_for_previous_kernel();
    let_next_kernel_start();
    if constexpr (kQueryGroups) fence_acquire();  // L1 may hold an earlier call's list, at the same address
  }
  return find_share(p, own_units(p), pipeline().scan);
}

extern "C" __global__ void __launch_bounds__(kLight ? kThreads + kGroupThreads : kThreads, 1)
    mla_decode(const __grid_constant__ Params p) {
  init_pipeline();
  if (!kGather && threadIdx.x < 1 + (kRope > 0) + kScaled) prefetch_tensor_map((&p.latent_map)[threadIdx.x]);
  // No block signals another's barriers before they exist. A lone block has the syncs of `find_share`.
  if constexpr (kCluster > 1) cluster_sync();
  if (!plan_and_wait(p)) return;

  const int role = warp_index() / kGroupWarps;
  if (role == 0) {
    set_registers<kScorerRegisters>();
    Stage stage;
    for_each_segment([&](const Segment& segment) { score_segment(p, segment, stage); });
  } else if (role <= 2 || !kKeyMajor) {
    set_registers<kValueRegisters>();
    if (role - 1 < kValueGroups) sum_values(p);
  } else if constexpr (kKeyMajor) {
    set_registers<kLoaderRegisters>();
    Loader loader;
    loader.start(p);
    Stage stage;
    for (; !loader.is_done(); stage.advance()) loader.fill(p, stage);
    wait_for_cluster(stage);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");  // a thread must outlive its copies
}
