// Which keys a token sees, and which tiles a block takes. groups.py says how groups are numbered.
//
// The groups' tiles are laid end to end, and each block takes an equal share. Every block works that out for
// itself from the lengths, so there is no planning launch and no block waits for another.
#pragma once

#include "scores_shape.cuh"

constexpr int kGroupCost = 2;  // in tiles: fetching a group's queries and weights

DEVICE int first_token_of(const Params& p, int request) {
  if (!p.qo_indptr) return request * p.max_queries;
  return clamp<i64>(load_index(p.qo_indptr, p.qo_indptr_is_int64, request), 0, p.tokens);
}

DEVICE Request request_at(const Params& p, int index) {
  const int first = first_token_of(p, index);
  const int end = clamp(first_token_of(p, index + 1), first, first + p.max_queries);
  return {index, first, end,
          int(clamp<i64>(load_index(p.seq_lens, p.seq_lens_is_int64, index), 0, p.capacity))};
}

// The last request that passes a test which later requests fail, or else the first.
template <class Test>
DEVICE Request last_request_that(const Params& p, Test passes) {
  int index = 0;
  for (int beyond = p.batch; beyond - index > 1;) {
    const int middle = (index + beyond) / 2;
    if (passes(middle)) {
      index = middle;
    } else {
      beyond = middle;
    }
  }
  return request_at(p, index);
}

// None, for a token of another request or outside the launch's window.
DEVICE int visible_keys(const Params& p, const Request& request, int token) {
  if (token < max(request.first_token, p.first_token) || token >= min(request.end_token, p.end_token))
    return 0;
  const int seen = clamp(request.context - (p.causal ? request.end_token - 1 - token : 0), 0, p.columns);
  return p.lengths ? clamp<i64>(load_index(p.lengths, p.lengths_is_int64, token), 0, seen) : seen;
}

// All the tiles of the launch's `index`-th group.
DEVICE Task whole_group(const Params& p, int index) {
  if (index >= p.groups) return {};
  const u32 number = p.first_group + index;
  Request request;
  int in_request;
  if (p.qo_indptr) {
    const auto first_number = [&](int each) { return each + u32(first_token_of(p, each)) / kGroupTokens; };
    request = last_request_that(p, [&](int each) { return first_number(each) <= number; });
    in_request = number - first_number(request.index);
    if (in_request < 0) return {};
  } else {
    const u32 each_has = ceil_div<u32>(p.max_queries, kGroupTokens);
    request = request_at(p, number / each_has);
    in_request = number % each_has;
  }
  const int first_token = request.first_token + in_request * kGroupTokens;
  int keys = 0;
#pragma unroll
  for (int i = 0; i < kGroupTokens; ++i) keys = max(keys, visible_keys(p, request, first_token + i));
  return {request, first_token, 0, int(ceil_div<u32>(keys, kTile))};
}

DEVICE int cost_of(const Task& group) { return group.tiles ? kGroupCost + group.tiles : 0; }

// A block's work, as each lane of a warp has it.
struct Share {
  int first_group;
  Task group;   // the lane's own, of the 32 from that one on
  int skipped;  // the cost that lies before the share, from the first group on
  i64 cost;
};

DEVICE bool has_few_groups(const Params& p) { return p.groups <= 32; }

// A warp finds this alone, which starts a small batch sooner.
DEVICE Share share_of_few_groups(const Params& p) {
  const Task group = whole_group(p, own_lane());
  const int total = warp_sum(cost_of(group));
  const int each_takes = ceil_div<u32>(total, gridDim.x), begin = each_takes * blockIdx.x;
  return {0, group, begin, clamp(total - begin, 0, each_takes)};
}

// Returns the cost of this block's share, and if there is one leaves its start in `shared`. All threads call.
DEVICE i64 find_share(const Params& p, Shared& shared) {
  const int each_takes = ceil_div(p.groups, kThreads), first = threadIdx.x * each_takes;
  i64 own = 0;
#pragma unroll 1
  for (int i = 0; i < each_takes; ++i) own += cost_of(whole_group(p, first + i));
  const i64 in_warp = running_sum(own);
  if (own_lane() == 31) shared.warp_costs[threadIdx.x / 32] = in_warp;
  __syncthreads();  // the warps' costs are written

  i64 before = in_warp - own, total = 0;
#pragma unroll
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp < threadIdx.x / 32) before += shared.warp_costs[warp];
    total += shared.warp_costs[warp];
  }
  const i64 share = ceil_div<u64>(total, gridDim.x), begin = share * blockIdx.x;
  if (before <= begin && begin < before + own) {
    Start start = {first, 0};
#pragma unroll 1
    for (; start.group < first + each_takes - 1; ++start.group) {
      const int cost = cost_of(whole_group(p, start.group));
      if (begin < before + cost) break;
      before += cost;
    }
    start.skipped = begin - before;
    shared.start = start;
  }
  __syncthreads();  // the start is written
  return clamp<i64>(total - begin, 0, share);
}

DEVICE Share share_from(const Params& p, const Start& start, i64 cost) {
  if (cost == 0) return {};
  return {start.group, whole_group(p, start.group + own_lane()), start.skipped, cost};
}

// Calls `take` with each task of a share, in all lanes of a warp. The lanes look up 32 groups at a time.
template <class Take>
DEVICE void for_each_task(const Params& p, Share share, Take take) {
  while (share.cost > 0) {
    // Each lane cuts its group to the share.
    const Task& own = share.group;
    const int cost = cost_of(own), tiles_start = running_sum(cost) - own.tiles - share.skipped;
    const int first_tile = max(-tiles_start, 0);
    const int tiles = clamp<i64>(share.cost - tiles_start, 0, own.tiles) - first_tile;
    for (u32 lanes = __ballot_sync(kWholeWarp, tiles > 0); lanes; lanes &= lanes - 1) {
      const auto shared = [&](int value) { return __shfl_sync(kWholeWarp, value, __ffs(lanes) - 1); };
      const Request request = {shared(own.request.index), shared(own.request.first_token),
                               shared(own.request.end_token), shared(own.request.context)};
      take(Task{request, shared(own.first_token), shared(first_tile), shared(tiles)});
    }
    const Start next = {share.first_group + 32, 0};
    const i64 left = share.cost + share.skipped - warp_sum(cost);
    share = share_from(p, next, next.group < p.groups ? clamp<i64>(left, 0, share.cost) : 0);
  }
}

// For the top-k that follows. The consumers do this while they wait for their first keys.
DEVICE void write_visible_keys(const Params& p) {
  for (int row = blockIdx.x + gridDim.x * threadIdx.x; row < p.end_token - p.first_token;
       row += gridDim.x * kConsumerThreads) {
    const int token = p.first_token + row;
    const Request request = last_request_that(p, [&](int each) { return first_token_of(p, each) <= token; });
    p.visible[row] = visible_keys(p, request, token);
  }
}
