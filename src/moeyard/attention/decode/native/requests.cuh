// Reads requests from index tensors, clamping every value so that bad ones cannot fault.
#pragma once

#include "types.cuh"

// With query groups, the decode kernel and the merge take each group of a list for a request.
#ifndef QUERY_GROUPS
#define QUERY_GROUPS 0
#endif
constexpr bool kQueryGroups = QUERY_GROUPS;

// A run of up to `max_queries` of one request's queries.
struct alignas(16) QueryGroup {
  int request, first_token;
  int remaining;  // queries from the group's first to the request's last, which place the causal mask
  int earlier;    // queries of the request before the group
};

struct Range {
  int start, count;
};

// Entry `index` of a list of running offsets into `total` items.
DEVICE Range range_of(const void* indptr, bool is_int64, int index, int total) {
  const int start = clamp<i64>(load_index(indptr, is_int64, index), 0, total);
  const int end = clamp<i64>(load_index(indptr, is_int64, index + 1), start, total);
  return {start, end - start};
}

// Only the device knows how many groups a list has.
template <class P>
DEVICE int request_count(const P& p) {
  if constexpr (kQueryGroups) return *p.group_count;
  return p.batch;
}

template <class P>
DEVICE Range queries_of(const P& p, int request) {
  if constexpr (kQueryGroups) {
    const QueryGroup group = p.groups[request];
    return {group.first_token, min(group.remaining, p.max_queries)};
  }
  if (!p.qo_indptr) return {request * p.max_queries, p.max_queries};
  const Range tokens = range_of(p.qo_indptr, p.qo_indptr_is_int64, request, p.tokens);
  return {tokens.start, min(tokens.count, p.max_queries)};
}

// The tokens of no request that follow this one. Those that come before all follow request -1.
template <class P>
DEVICE Range gap_after(const P& p, int request) {
  const Range queries = request < 0 ? Range{0, 0} : queries_of(p, request);
  const int first = queries.start + queries.count;
  return {first, (request + 1 < p.batch ? queries_of(p, request + 1).start : p.tokens) - first};
}

// A request's query rows run over its heads first, and then its queries.
struct QueryRow {
  int query, head;

  template <class P>
  DEVICE QueryRow(const P& p, int row) : query(row * p.head_reciprocal >> 20), head(row - query * p.heads) {}

  DEVICE i64 offset(int first_token, const i64 (&strides)[2]) const {
    return (first_token + query) * strides[0] + head * strides[1];
  }
};
