// Sparse MLA on Hopper. Block (x, y) takes tile x of the heads, for every gridDim.y-th piece of the tokens'
// lists. Its pipeline is the dense decode kernel's: a loader, a scorer and two value warpgroups.
#if QUERY_MAJOR
#include "query_major_lists.cuh"
#else
#include "key_major_lists.cuh"
#endif

static_assert(kGather && kCluster == 1);

template <int kRegisters>
DEVICE void take_registers() {
  constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
  if constexpr (kRegisters > kAtLaunch) raise_registers<kRegisters>();
  if constexpr (kRegisters < kAtLaunch) lower_registers<kRegisters>();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) sparse_mla(const __grid_constant__ SparseParams s) {
  prefetch_first_piece(s);
  init_pipeline();
  __syncthreads();  // the barriers exist
  announce_first_piece(s);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int role = warp_index() / kGroupWarps;
  if (role == 0) {
    take_registers<kScorerRegisters>();
    if (const int head = first_row() + thread_in_group(); s.sinks && head < s.heads)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(s.sinks + head));
    Stage stage;
    for_each_segment([&](const Segment& segment) { score_list(s, segment, stage); });
  } else if (role <= 2 || !kKeyMajor) {
    take_registers<kValueRegisters>();
    if (role - 1 < kValueGroups) sum_listed_values(s);
  } else if constexpr (kKeyMajor) {
    take_registers<512 - kScorerRegisters - 2 * kValueRegisters>();
    Stage stage;
    for (ListWalk walk(s); !walk.is_done(); stage.advance()) fill(s, walk.take(s), stage);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");  // a thread must outlive its copies
}
