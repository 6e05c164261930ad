// Cuts each request's queries into groups, which the decode kernel and the merge then take for requests.
// Row y of the grid writes list y. The wide list has the full groups. The queries that a request has left
// over go to the narrow list if they fit its groups, and are otherwise one more wide group.
// Row 0 also gives tokens that belong to no request the empty result.
#include "hopper.cuh"
#include "requests.cuh"
#include "warp_math.cuh"
#include "warp_scan.cuh"

constexpr int kThreads = THREADS, kWarps = kThreads / 32;

struct Params {
  QueryGroup* lists[2];
  int* counts[2];
  u32 capacities[2];
  const void* qo_indptr;
  u8* out;
  i64 out_strides[2];
  float* lse;
  u32 wide;    // the queries of a group
  u32 narrow;  // 0 if there is only one list
  int batch;
  int tokens;
  int heads;
  int max_queries;
  int row_units;  // of 16 bytes, in a row of `out`
  bool qo_indptr_is_int64;
};

// Of a request's groups, numbered from its first query on, those that belong to this block's list.
DEVICE Range own_groups(const Params& p, u32 queries) {
  const int wide = queries / p.wide + (queries % p.wide > p.narrow);
  return blockIdx.y == 0 ? Range{0, wide} : Range{wide, queries > wide * p.wide};
}

// The sum over the threads before this one. `total` gets the sum over all.
DEVICE u32 sum_before(u32 own, u32& total) {
  __shared__ u32 warp_totals[kWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 through = running_sum(own, lane);
  __syncthreads();  // the previous totals have been read
  if (lane == 31) warp_totals[warp] = through;
  __syncthreads();  // the totals are written
  const u32 warp_total = lane < kWarps ? warp_totals[lane] : 0;
  total = __reduce_add_sync(kAllLanes, warp_total);
  return through - own + __reduce_add_sync(kAllLanes, lane < warp ? warp_total : 0);
}

// Every block counts all the groups, and they take turns to write those of one request.
DEVICE void list_groups(const Params& p) {
  const u32 capacity = p.capacities[blockIdx.y];  // only a qo_indptr that decreases can ask for more
  u32 listed = 0;
#pragma unroll 1
  for (int first = 0; first < p.batch; first += kThreads) {
    const int request = first + threadIdx.x;
    const Range queries = request < p.batch ? queries_of(p, request) : Range{0, 0};
    const Range groups = own_groups(p, queries.count);
    u32 added;
    const u32 place = listed + sum_before(groups.count, added);
#pragma unroll 1
    for (int i = blockIdx.x; i < groups.count && place + i < capacity; i += gridDim.x) {
      const int earlier = (groups.start + i) * p.wide;
      p.lists[blockIdx.y][place + i] = {request, queries.start + earlier, queries.count - earlier, earlier};
    }
    listed = min(listed + added, capacity);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.counts[blockIdx.y] = listed;
}

// Called by one warp of every block.
DEVICE void clear_tokens(const Params& p, int first_token, int tokens) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int row = blockIdx.x; row < tokens * p.heads; row += gridDim.x) {
    const i64 token = first_token + row / p.heads, head = row % p.heads;
    uint4* units = reinterpret_cast<uint4*>(p.out + token * p.out_strides[0] + head * p.out_strides[1]);
#pragma unroll 1
    for (int unit = lane; unit < p.row_units; unit += 32) units[unit] = {};
    if (lane == 0) p.lse[token * p.heads + head] = -kInfinity;
  }
}

DEVICE void clear_gaps(const Params& p) {
#pragma unroll 1
  for (int first = -1; first < p.batch; first += kThreads) {
    const int request = first + threadIdx.x;
    const Range gap = request < p.batch ? gap_after(p, request) : Range{0, 0};
#pragma unroll 1
    for (u32 lanes = __ballot_sync(kAllLanes, gap.count > 0); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      clear_tokens(p, __shfl_sync(kAllLanes, gap.start, lane), __shfl_sync(kAllLanes, gap.count, lane));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) mla_query_groups(const __grid_constant__ Params p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  list_groups(p);
  if (blockIdx.y == 0) clear_gaps(p);
}
