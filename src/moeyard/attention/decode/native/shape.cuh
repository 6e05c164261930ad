// The constants and parameters of one decode kernel.
#pragma once

#include "hopper.cuh"
#include "requests.cuh"
#include "warp_math.cuh"
#include "wgmma.cuh"

constexpr int kLatent = LATENT, kRope = ROPE;
constexpr Element kCache = Element(CACHE), kQuery = Element(QUERY);
constexpr int kRows = ROWS;  // query rows of one block
constexpr int kStages = STAGES;
constexpr int kCluster = CLUSTER;    // blocks with different rows that share each load
constexpr int kPrefetch = PREFETCH;  // tiles sent to L2 before the kernel ahead has ended
constexpr int kInFlight = IN_FLIGHT;
constexpr int kPageSize = PAGE_SIZE;
constexpr bool kGather = GATHER;  // copy token by token, for pages that do not hold whole tiles
constexpr bool kEvenSplit = EVEN_SPLIT;

constexpr bool kScaled = SCALED_ROWS;  // fp8 latents with four fp32 scales, and bf16 RoPE values
constexpr bool kPlainFp8 = kCache == kE4m3 && !kScaled;
constexpr bool kByteCache = kCache == kE4m3;
constexpr bool kKeyMajor = kByteCache || kRows < 64;  // tokens lie on the M axis, rather than query rows
static_assert(kByteCache == BYTE_CACHE && kKeyMajor != QUERY_MAJOR, "decode.py must agree on the kernel");
constexpr int kLatentBytes = kLatent * (kByteCache ? 1 : 2);
constexpr int kRopeBytes = kRope * (kPlainFp8 ? 1 : 2);

template <Element kType>
struct OperandsOf : E4m3 {};
template <>
struct OperandsOf<kBf16> : Bf16 {};
template <>
struct OperandsOf<kFp16> : Fp16 {};
using Operands = OperandsOf<kCache>;

// A stage holds one tile of tokens as chunks of 128 swizzled bytes a token: the latent chunks, then a
// tail chunk. The tail brings the RoPE values and, once they are scored, carries the probabilities.
constexpr int kTile = 64;
constexpr int kChunkBytes = kTile * 128;
constexpr int kLatentChunks = kLatentBytes / 128;
constexpr int kTailOffset = kLatentChunks * kChunkBytes;
constexpr int kScalesOffset = kTailOffset + kChunkBytes;
constexpr int kScalesBytes = kScaled ? kTile * 16 : 0;
constexpr int kStageBytes = kScalesOffset + kScalesBytes;

constexpr int kGroupThreads = 128, kGroupWarps = 4;
// The query-major kernel leaves no registers for a loader warpgroup, so there the first value group loads.
constexpr int kThreads = (kKeyMajor ? 4 : 3) * kGroupThreads;
constexpr int kGroupColumns = 256;  // of the output, for each value warpgroup
constexpr int kValueGroups = kLatent / kGroupColumns;

// Strides count bytes. Scratch memory has one slot for each piece of a split request.
struct Params {
  TensorMap latent_map;
  TensorMap rope_map;
  TensorMap scales_map;
  const u8* q_latent;
  const u8* q_rope;
  const u8* kv_latent;
  const u8* kv_rope;
  i64 q_latent_strides[2];
  i64 q_rope_strides[2];
  i64 kv_latent_strides[2];
  i64 kv_rope_strides[2];
  const void* table;
  const void* table_indptr;
  const void* seq_lens;
  const void* qo_indptr;
  const float* q_scale;
  const float* kv_scale;
  i64 table_stride;
  u8* out;
  i64 out_strides[2];
  float* lse;
  u8* partials;           // fp16 [slots, rows, latent]
  float2* partial_stats;  // [slots, rows, value groups]: lse in base 2, and the scale of the group's columns
  int2* pieces;           // [batch]: the numbers of each request's first and last piece
  u64 cache_policy;
  int table_length;
  int q_scale_stride;
  int kv_scale_stride;
  int batch;
  int tokens;
  int heads;
  u32 head_reciprocal;
  int max_queries;
  int pages;
  int parts;
  int equal_parts;  // how many of them to use if all requests are equal
  int request_cost;
  int most_pieces;  // of one request, without the even split
  int least_span;   // if not 0, a piece's tiles are this times a power of two
  float log2_scale;
  bool causal;
  bool out_is_fp16;
  bool table_is_int64;
  bool table_indptr_is_int64;
  bool seq_lens_is_int64;
  bool qo_indptr_is_int64;
  const QueryGroup* groups;
  const int* group_count;
};

DEVICE int first_row() { return blockIdx.x * kRows; }
DEVICE int warp_in_group() { return thread_index() / 32 % kGroupWarps; }
DEVICE int thread_in_group() { return thread_index() % kGroupThreads; }
DEVICE int value_group() { return thread_index() / kGroupThreads - 1; }  // they follow the scorer

// Where the 16-byte `unit` of `row` lies in a chunk.
DEVICE u32 swizzled(int row, int unit) { return row * 128 + ((unit ^ (row & 7)) << 4); }
