// The GEMM's arguments, its compile-time shape and the map of its shared memory.
//
// The macros come from `gemm.py`. A block multiplies ROW_GROUPS x STRIPS strips of 64 weight rows by
// TOKENS rows of activations, or if it is token-major, TOKEN_MAJOR_COLUMNS weight rows. K is cut into slices,
// K_GROUPS to a block and SPLIT blocks to a cluster. MULTICAST blocks that share their tokens also join the
// cluster.
#pragma once

#include "elements.cuh"
#include "hopper.cuh"

using namespace elements;

struct Params {
  TensorMap tokens_map;  // [groups, m, k]; not read with GATHERED
  TensorMap out_map;     // [groups, m, n]; read only with STAGED_STORE
  const u8* tokens;
  const int* sources;  // [m]; with GATHERED, the row of `tokens` that each row of the product takes
  const u8* weights;
  const u8* row_tops;
  const float* weight_scales;  // one for each row, or those beside the panels
  const float* token_scales;
  const void* bias;
  const void* row_index;
  const u64* row_addresses;  // [groups, m]; with SCATTERED they replace `out`, and 0 skips a row
  u8* out;
  i64 out_group_stride;  // strides count elements
  i64 out_row_stride;
  i64 token_stride_bytes;
  i64 token_scale_group_stride;
  i64 token_scale_row_stride;
  i64 token_scale_stride;
  u64 weight_policy;
  float gate_alpha;
  float gate_limit;
  float up_offset;
  int m;
  int n;  // columns of the output; with GATED the weight has twice as many rows
  int token_bytes;
  int experts;
  int strips;
  int weight_panels;
  int token_panels;  // twice weight_panels when the tokens come as two planes
  int prefetch_panels;
  int guessed_rows;  // of each expert, for the prefetch; 0 to read `row_index` early
  int bias_type;
  bool loads_early;  // whether the weights, `row_index` and `sources` are final before the previous kernel
                     // ends
  bool by_counts;
  bool index_is_int64;
  bool has_aligned_fours;  // whether any four columns that start at a multiple of 4 can be one store
};

using Weights = Format<WEIGHT_ELEMENT, WEIGHT_SCALE, WEIGHT_BLOCK>;
constexpr Element kWeight = Weights::kElement;
constexpr Element kOperand = Element(OPERAND_TYPE);  // of the tokens, as the tensor cores see them
constexpr Element kOut = Element(OUT_TYPE);
constexpr bool kHasChannelScales = Weights::kHasRowScale || GLOBAL_SCALE;
constexpr bool kGrouped = MAX_EXPERTS > 0;

constexpr int kStripRows = 64;
constexpr int kPanelK = 128;
constexpr int kPanelBlocks = 4;  // MX blocks of 32
constexpr int kElementBytes = kStripRows * kPanelK * kBitsOf<kWeight> / 8;
constexpr int kPanelBytes = kElementBytes + kStripRows * SCALE_BYTES_IN_PANEL;
// Weights with fp32 block scales have those beside their panels, and lie as the fp8 tensor cores read them.
constexpr bool kScalesBeside = SCALES_BESIDE_PANEL > 0;
constexpr int kBesideBytes = 4 * SCALES_BESIDE_PANEL;
constexpr bool kScalesEachPanel = kScalesBeside || TOKEN_GROUP_SCALES;
constexpr int kTileColumns = TOKEN_MAJOR_COLUMNS ? TOKEN_MAJOR_COLUMNS : ROW_GROUPS * STRIPS * kStripRows;
constexpr bool kHasHalfStrip = kTileColumns % kStripRows > 0;  // then every second tile starts within a strip
// With GATED, strips come in pairs: the gate and the up rows of the same 64 output columns. Three warpgroups
// take one pair and half of another, which they share with the next tile.
constexpr int kStripsPerOutput = GATED ? 2 : 1;
constexpr bool kHasHalfPair = GATED && kTileColumns == 3 * kStripRows;
constexpr int kTileStrips = (kTileColumns + kStripRows - 1) / kStripRows + kHasHalfPair;
static_assert(!GATED || kTileStrips % 2 == 0);
static_assert(!kHasHalfPair || !(TOKEN_MAJOR_COLUMNS || STAGING_AREA || SCALES_BESIDE_PANEL == kStripRows));
constexpr int kSlices = K_GROUPS * SPLIT;
constexpr int kClusterSize = SPLIT * MULTICAST;
constexpr int kConsumerWarps = 4 * ROW_GROUPS * K_GROUPS;
constexpr int kThreads = 32 * (kConsumerWarps + PRODUCER_WARPS);
constexpr bool kHasScaleWarp = TOKEN_GROUP_SCALES && !GATHERED;       // for each K group
constexpr int kRingWarps = GATHERED ? PRODUCER_WARPS / K_GROUPS : 1;  // the other producers of one K group
static_assert(K_GROUPS * (kRingWarps + kHasScaleWarp) <= PRODUCER_WARPS);
static_assert(!GATHERED || (MULTICAST == 1 && kRingWarps % 2 == 0));

// Tokens arrive in boxes whose rows are 128 bytes, the span of the swizzle.
constexpr int kBoxes = kOperand == kE4m3 ? 1 : 2;
constexpr int kBoxBytes = TOKENS * 128;
// A tile's width is its tokens, rounded up to WIDTH_STEP. It loads, multiplies and stores no more than that.
constexpr int kSteps = TOKENS / WIDTH_STEP;
constexpr int kTokensInCopy = kSteps > 1 ? WIDTH_STEP : TOKENS / MULTICAST;

// A fragment is one warp's sums for 16 weight rows and 8 tokens: a float4 in each lane.
constexpr int kFragmentBytes = 512;
constexpr int kWarpFragments = TOKENS / 8;
constexpr int kStripFragments = ROW_GROUPS * 4 * kWarpFragments;  // of one strip of each warpgroup

// ---- Shared memory. Each K group has a ring of STAGES stages to itself.

constexpr int kStages = K_GROUPS * STAGES;
constexpr int kTokenStageBytes = kBoxes * kBoxBytes;
// A tile's first panel also brings the row tops. Each strip's follow it, unless the tensor cores may read
// the strips as one matrix. Then the stage has all the strips, all their scales, and all their tops.
constexpr int kStripSlotBytes = kPanelBytes + (kScalesBeside ? 0 : kStripRows);
constexpr int kWeightStageBytes =
    kTileStrips * kStripSlotBytes +
    (kScalesBeside ? (kTileStrips * (kBesideBytes + kStripRows) + 127) / 128 * 128 : 0);
// The tokens' group scales come for several panels at once, since those share a sector. So they have a longer
// ring of their own: the producer writes a batch one stage early, and consumers read a slot one stage late.
constexpr int kScaleBatch = 4;
constexpr int kScaleSlots = TOKEN_GROUP_SCALES ? STAGES + kScaleBatch + 1 : 0;
constexpr int kScaleSlotBytes = 4 * TOKENS + 32;  // the padding spreads a batch over the banks
// The producer may be a tile ahead for each stage, and posts one more while an epilogue still reads its own.
constexpr int kTileSlots = POSTS_TILES ? STAGES + 2 : 0;
constexpr int kScratchBytes = kSlices > 1
                                  ? (kStripFragments + SPLIT - 1) / SPLIT * STRIPS * kSlices * kFragmentBytes
                              : STAGING_AREA ? kTileColumns / kStripsPerOutput * TOKENS * 2
                                             : 0;

constexpr int kTokensAt = 0;
constexpr int kScratchAt = kTokensAt + kStages * kTokenStageBytes;
constexpr int kWeightsAt = kScratchAt + kScratchBytes;
constexpr int kTokenScalesAt = kWeightsAt + kStages * kWeightStageBytes;
constexpr int kFullAt = kTokenScalesAt + K_GROUPS * kScaleSlots * kScaleSlotBytes;
constexpr int kEmptyAt = kFullAt + 8 * kStages;
constexpr int kPartialsReadyAt = kEmptyAt + 8 * kStages;
constexpr int kTilesAt = kPartialsReadyAt + 8;
constexpr int kExpertsAt = kTilesAt + 8 * kTileSlots;
static_assert(kExpertsAt + 12 * MAX_EXPERTS == SHARED_BYTES, "config.py must agree on shared memory");

extern __shared__ __align__(1024) u8 shared[];

DEVICE u32 shared_at(int offset) { return shared_address(shared) + offset; }

// The next kernel starts no sooner, so a later launch may rely on all that came before this one.
DEVICE void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

DEVICE float load_shared_float(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

// Where a role stands in its K group's ring. Producer and consumers walk it in step.
struct Ring {
  int first;
  int stage;
  u32 parity = 0;
  int first_scale_slot;
  int scale_slot = 0;

  DEVICE explicit Ring(int k_group)
      : first(k_group * STAGES), stage(first), first_scale_slot(k_group * kScaleSlots) {}
  DEVICE u32 full() const { return shared_at(kFullAt + 8 * stage); }
  DEVICE u32 empty() const { return shared_at(kEmptyAt + 8 * stage); }
  DEVICE u32 tokens() const { return shared_at(kTokensAt + stage * kTokenStageBytes); }
  DEVICE u32 strip(int index) const {
    return shared_at(kWeightsAt + stage * kWeightStageBytes + index * kStripSlotBytes);
  }
  DEVICE u32 strip_scales(int index) const { return strip(kTileStrips) + index * kBesideBytes; }
  DEVICE u32 row_tops(int index) const {
    return kScalesBeside ? strip_scales(kTileStrips) + index * kStripRows : strip(index) + kPanelBytes;
  }
  DEVICE u32 token_scales(int panels_ahead = 0) const {
    const int slot = scale_slot + panels_ahead;
    const int wrapped = panels_ahead > 0 && slot >= kScaleSlots ? slot - kScaleSlots : slot;
    return shared_at(kTokenScalesAt + (first_scale_slot + wrapped) * kScaleSlotBytes);
  }

  DEVICE void advance() {
    if (TOKEN_GROUP_SCALES && ++scale_slot == kScaleSlots) scale_slot = 0;
    if (++stage == first + STAGES) {
      stage = first;
      parity ^= 1;
    }
  }
};
