// Which tile and which slice of K a block works on.
#pragma once

#include "shape.cuh"
#include "warp_scan.cuh"

struct Tile {
  int expert;
  int group;  // along the first axis of the activations and the output
  int first_token;
  int tokens;  // how many of the TOKENS belong to the expert
  int first_strip;
  bool starts_halfway;  // through its first strip; with kHasHalfPair, through the pair that it shares

  // With kHasHalfPair, two tiles have their own pairs side by side, and the one that they share follows.
  DEVICE int strip(int slot) const {
    return first_strip + slot + (kHasHalfPair && slot >= 2 && !starts_halfway ? 2 : 0);
  }

  DEVICE int width() const { return kSteps > 1 ? ceil_div<u32>(tokens, WIDTH_STEP) * WIDTH_STEP : TOKENS; }
  // `token < width()`, in a form that costs one test for each step once a loop is unrolled.
  DEVICE bool reaches(int token) const {
    return token < WIDTH_STEP || token / WIDTH_STEP * WIDTH_STEP < tokens;
  }

  // The row of the activations that holds one of its tokens.
  DEVICE int source(const Params& p, int token) const {
    const int row = first_token + min(token, tokens - 1);
    return GATHERED ? p.sources[row] : row;
  }
};

// Clusters are consecutive blocks, in which those that share tokens are neighbours.
DEVICE int multicast_rank() { return blockIdx.x % MULTICAST; }
DEVICE int split_rank() { return blockIdx.x / MULTICAST % SPLIT; }
DEVICE int rank_in_cluster(int split, int multicast) { return split * MULTICAST + multicast; }

struct Slice {
  int index;
  int begin;  // in panels
  int end;

  DEVICE Slice(const Params& p, int k_group)
      : index(split_rank() * K_GROUPS + k_group),
        begin(u32(p.token_panels * index) / kSlices),
        end(u32(p.token_panels * (index + 1)) / kSlices) {}
};

// Strips past the end repeat the last one. Their columns are never stored.
DEVICE u32 weight_strip(const Params& p, const Tile& tile, int strip) {
  const int position = min(tile.strip(strip), p.strips - 1);
  return tile.expert * p.strips + (GATED ? position / 2 + position % 2 * (p.strips / 2) : position);
}

// Where a consumer thread stands in its block. It serves two weight rows of each of its strips, which are
// neighbours. With GATED they are one column's gate and up rows instead, so each product takes half of two
// strips.
struct Place {
  int k_group;
  int row_group;
  int warp;  // within the warpgroup
  int lane;

  DEVICE int first_slot() const { return row_group * STRIPS & -kStripsPerOutput; }
  DEVICE int row_in_strip(int own) const {
    return lane / 4 * 2 +
           (GATED ? (row_group * STRIPS + own) % 2 * 32 + warp / 2 * 16 + warp % 2 : 16 * warp);
  }
  DEVICE int token_in_fragment() const { return lane % 4 * 2; }
  DEVICE int first_column(const Tile& tile, int own) const {
    const bool takes_second_half = kHasHalfPair && row_group == 2 && tile.starts_halfway;
    return tile.strip(first_slot() + own) / kStripsPerOutput * kStripRows +
           takes_second_half * kStripRows / 2;
  }
  DEVICE int column(const Tile& tile, int own) const { return first_column(tile, own) + row_in_strip(own); }
};

struct ExpertRows {
  int begin;
  int end;
  int tiles_so_far;  // token tiles of this expert and all before it
};

DEVICE ExpertRows* expert_table() { return reinterpret_cast<ExpertRows*>(shared + kExpertsAt); }

// Reads past L1, where a read before the previous kernel has ended would leave stale values.
template <class Index>
DEVICE longlong2 load_two(const void* indices, int first, int second) {
  return {__ldcg(static_cast<const Index*>(indices) + first),
          __ldcg(static_cast<const Index*>(indices) + second)};
}

// Rows are clamped, so that no index can lead outside the tensors.
DEVICE ExpertRows rows_of(const Params& p, int expert, int guessed_rows) {
  if (expert >= p.experts) return {};
  const int next = expert + !p.by_counts;
  const longlong2 rows =
      guessed_rows       ? longlong2{i64(expert) * guessed_rows, i64(p.by_counts ? 1 : next) * guessed_rows}
      : p.index_is_int64 ? load_two<i64>(p.row_index, expert, next)
                         : load_two<int>(p.row_index, expert, next);
  const int begin = p.by_counts ? 0 : clamp<i64>(rows.x, 0, p.m);
  return {begin, int(clamp<i64>(rows.y, begin, p.m))};
}

// Called by the whole block. Unless `guessed_rows` is 0, each expert is taken to have that many.
DEVICE void build_expert_table(const Params& p, int guessed_rows) {
  constexpr int kRuns = MAX_EXPERTS / 32;  // of experts
  static_assert(kRuns <= 32, "a lane holds the tiles of each");
  ExpertRows* table = expert_table();
  const int warp = warp_index(), lane = threadIdx.x % 32;
#pragma unroll 1
  for (int run = warp; run < kRuns; run += kThreads / 32) {
    ExpertRows rows = rows_of(p, 32 * run + lane, guessed_rows);
    rows.tiles_so_far = running_sum(ceil_div<u32>(rows.end - rows.begin, TOKENS));
    table[32 * run + lane] = rows;
  }
  if constexpr (kRuns > 1) {
    __syncthreads();  // each run has counted its own tiles
    const int run_tiles = lane < kRuns ? table[32 * lane + 31].tiles_so_far : 0;
    __syncthreads();  // all have read those counts before any changes
#pragma unroll 1
    for (int run = warp; run < kRuns; run += kThreads / 32)
      table[32 * run + lane].tiles_so_far += __reduce_add_sync(kWholeWarp, lane < run ? run_tiles : 0);
  }
  __syncthreads();  // every role reads the table
}

// Of a cluster, along the weight's rows.
DEVICE u32 count_row_tiles(const Params& p) {
  return kHasHalfStrip ? ceil_div<u32>(p.n, kTileColumns * MULTICAST)
                       : ceil_div<u32>(p.strips, (kTileStrips - kHasHalfPair) * MULTICAST);
}

DEVICE int group_of(const Params& p, int expert) { return kGrouped && p.by_counts ? expert : 0; }

// Tiles are numbered by expert, then by band of token tiles, then by weight rows. Blocks that run
// together therefore share both a few token tiles and a few strips in L2.
template <bool kByWarp>
DEVICE bool find_tile(const Params& p, u32 index, Tile& tile) {
  constexpr u32 kBand = 2048 / TOKENS;
  const u32 row_tiles = count_row_tiles(p);
  ExpertRows rows = {0, p.m, ceil_div(p.m, TOKENS)};
  int expert = 0;
  if constexpr (kGrouped) {
#pragma unroll
    for (int step = MAX_EXPERTS / 2; step > 0; step /= 2) {
      if (expert_table()[expert + step - 1].tiles_so_far * row_tiles <= index) expert += step;
    }
    rows = expert_table()[expert];
  }
  // The vote tells the assembler that the warp does not diverge, so the loops may use uniform registers.
  const bool is_past_last = index >= rows.tiles_so_far * row_tiles;
  if (kByWarp && kGrouped ? __any_sync(kWholeWarp, is_past_last) : is_past_last) return false;

  const u32 token_tiles = ceil_div<u32>(rows.end - rows.begin, TOKENS);
  u32 row_tile = index - (rows.tiles_so_far - token_tiles) * row_tiles, token_tile = 0;
  if (token_tiles > 1) {
    const u32 band_start = row_tile / (kBand * row_tiles) * kBand;
    const u32 in_band = row_tile - band_start * row_tiles;
    const u32 height = min(kBand, token_tiles - band_start);
    row_tile = in_band / height;
    // An expert's tiles differ in width. Turning with each wave deals those out to all the blocks.
    const u32 wave = kGrouped ? (index - in_band % height) / (gridDim.x / kClusterSize) : 0;
    token_tile = band_start + (in_band + wave) % height;
  }
  tile.expert = expert;
  tile.group = group_of(p, expert);
  // A narrow tile decodes as many weights as a wide one, so an expert's tiles share its tokens evenly.
  u32 first = token_tile * TOKENS, width = TOKENS;
  if (kSteps > 1 && token_tiles > 1) {
    const u32 steps = ceil_div<u32>(rows.end - rows.begin, WIDTH_STEP), wider = steps % token_tiles;
    first = (token_tile * (steps / token_tiles) + min(token_tile, wider)) * WIDTH_STEP;
    width = (steps / token_tiles + (token_tile < wider)) * WIDTH_STEP;
  }
  tile.first_token = rows.begin + first;
  tile.tokens = min(int(width), rows.end - tile.first_token);
  const u32 place = row_tile * MULTICAST + multicast_rank();
  tile.first_strip =
      kHasHalfPair ? 2 * (place + place / 2) : place * kTileStrips - (kHasHalfStrip ? (place + 1) / 2 : 0);
  tile.starts_halfway = (kHasHalfStrip || kHasHalfPair) && place % 2;
  return true;
}

// The tiles of a cluster. The few of a short last wave could not keep memory busy. So with up to
// MOST_EVEN_WAVES waves, some clusters idle, and all the waves have the same size.
class Walk {
 public:
  DEVICE explicit Walk(u32 tiles) {
    if (MOST_EVEN_WAVES == 0 || tiles <= clusters() || tiles > MOST_EVEN_WAVES * clusters()) return;
    idle = clusters() - ceil_div(tiles, ceil_div(tiles, clusters()));
    if (first() >= step()) skipped = tiles;
  }

  DEVICE u32 first() const { return blockIdx.x / kClusterSize + skipped; }
  DEVICE u32 step() const { return clusters() - idle; }

 private:
  DEVICE static u32 clusters() { return gridDim.x / kClusterSize; }

  u32 idle = 0;
  u32 skipped = 0;  // all, by a cluster that idles
};

template <bool kByWarp>
DEVICE u32 count_tiles(const Params& p) {
  if constexpr (!kGrouped) return ceil_div(p.m, TOKENS) * count_row_tiles(p);
  const u32 token_tiles = expert_table()[MAX_EXPERTS - 1].tiles_so_far;
  return (kByWarp ? as_uniform(token_tiles) : token_tiles) * count_row_tiles(p);
}

// A block that cuts K takes one tile, so that its scratch memory is never reused.
template <bool kByWarp, class Work>
DEVICE void for_each_tile(const Params& p, Work work) {
  const Walk walk(MOST_EVEN_WAVES ? count_tiles<kByWarp>(p) : 0);
  Tile tile;
  for (u32 index = walk.first(); find_tile<kByWarp>(p, index, tile); index += walk.step()) {
    work(tile, /*is_first=*/index < walk.step());
    if constexpr (kSlices > 1) break;
  }
}
