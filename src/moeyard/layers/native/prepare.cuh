// All that lies between MLA's projections and its attention. The blocks have three jobs, which share nothing:
//
//     latents   a warp norms one token's latent, and appends it to the cache
//     RoPE      a thread turns 8 pairs of a query, or of the key, which it appends
//     queries   the product with each head's key projection, as in head_product.cuh
//
// Values are rounded to TYPE before they are appended, so the cache gets the bits that `mla_append` would
// give.
//
// Macros: those of head_product.cuh (COLUMNS is the latent's width), ROPE, INTERLEAVED, CACHE, SCALED_ROWS.
#include "head_product.cuh"
#include "rms.cuh"

constexpr int kLatentVectors = COLUMNS / 8, kOutVectors = (COLUMNS + ROPE) / 8;
constexpr int kThreadsInRope = ROPE ? ROPE / 16 : 1;
// Holds a thread to 128 registers, which leaves room on the SM for the attention kernel to start.
constexpr int kBlocksPerSm = 512 / kThreads;

// The cache's strides count bytes, and the others vectors.
struct PrepareParams {
  const Vector* a;  // the queries
  const WeightVector* weights;
  const float* weight_scales;
  const Vector* latent;
  const Vector* rope;
  const Vector* norm_weight;
  const void* table;
  const void* positions;
  const void* slots;
  const float* kv_scale;  // may be null
  Vector* out;
  u8* kv_latent;
  u8* kv_rope;
  i64 kv_latent_strides[2];
  i64 kv_rope_strides[2];
  i64 token_stride;
  i64 head_stride;
  i64 latent_stride;
  i64 rope_stride;
  i64 slot_count;
  i64 table_rows;
  int tokens;
  int heads;
  int token_step;
  int page_size;
  int kv_scale_stride;
  int table_type;
  int latent_blocks;
  int rope_blocks;
  float eps;
  bool has_final_weights;
  bool positions_is_int64;
  bool slots_is_int64;
};

// ---- Appending

// Where a token goes, and what it is divided by on the way.
struct Destination {
  i64 slot;
  float divisor;

  DEVICE Destination(const PrepareParams& p, i64 token)
      : slot(load_index(p.slots, p.slots_is_int64, token)),
        divisor(p.kv_scale ? p.kv_scale[token * p.kv_scale_stride] : 1.0f) {}

  DEVICE bool is_in_cache(const PrepareParams& p) const { return slot >= 0 && slot < p.slot_count; }

  DEVICE u8* row(const PrepareParams& p, u8* part, const i64 (&strides)[2]) const {
    return part + slot / p.page_size * strides[0] + slot % p.page_size * strides[1];
  }
};

DEVICE Floats divided(Floats part, float by) {
#pragma unroll
  for (float& value : part.values) value /= by;
  return part;
}

template <int kType>
DEVICE void store_eight(u8* row, int index, const Floats& part) {
  if constexpr (kType == kE4m3) {
    u64 codes = 0;
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      codes |= u64{round_pair_to_e4m3_or_nan(part.values[i], part.values[i + 1])} << 8 * i;
    reinterpret_cast<u64*>(row)[index] = codes;
  } else {
    reinterpret_cast<Vector*>(row)[index] = Vector::rounded(part.values, kType);
  }
}

// Of the 128 values that 16 neighbouring lanes hold.
DEVICE float scale_of_group(const Floats& part) {
  float largest = 0;
#pragma unroll
  for (const float value : part.values) largest = fmaxf(largest, fabsf(value));
#pragma unroll
  for (int distance = 1; distance < 16; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }
  return fmaxf(largest * (1.f / 448), 0x1p-126f);
}

// ---- The jobs

DEVICE void append_latent(const PrepareParams& p, i64 token) {
  constexpr int kHeld = ceil_div(kLatentVectors, 32);
  const int lane = threadIdx.x % 32;
  const Destination to(p, token);
  Vector vectors[kHeld] = {}, weights[kHeld] = {};
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    const int index = 32 * held + lane;
    if (index >= kLatentVectors) continue;
    vectors[held] = p.latent[token * p.latent_stride + index];
    weights[held] = p.norm_weight[index];
  }
  float squares = 0;  // added in the order of norm.cuh
#pragma unroll
  for (const Vector& vector : vectors) squares += warp_sum(add_products(0, vector, vector));
  const float inverse = inverse_rms(squares, COLUMNS, p.eps);
  if (!to.is_in_cache(p)) return;

  u8* row = to.row(p, p.kv_latent, p.kv_latent_strides);
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    const int index = 32 * held + lane;
    Floats part = normed(vectors[held], inverse, weights[held]).widened(TYPE);
    if (p.kv_scale) part = divided(part, to.divisor);
    if constexpr (SCALED_ROWS) {
      const float scale = scale_of_group(part);
      if (lane % 16 == 0) reinterpret_cast<float*>(row + COLUMNS)[index / 16] = scale;
      part = divided(part, scale);
    }
    if (index < kLatentVectors) store_eight<CACHE>(row, index, part);
  }
}

// Turns the 8 pairs from `first_pair` on, which two vectors hold. A position outside the table gives NaN.
DEVICE void rotate(Vector (&vectors)[2], const PrepareParams& p, i64 position, int first_pair) {
  const bool is_known = position >= 0 && position < p.table_rows;
  const i64 first = (is_known ? position : 0) * ROPE + first_pair;
  float table[16], turned[2][8];  // cosines, and then sines
  load_floats(table, p.table, p.table_type,
              [&](int index) { return first + index / 8 * (ROPE / 2) + index % 8; });
#pragma unroll
  for (int pair = 0; pair < 8; ++pair) {
    const int i = INTERLEAVED ? 2 * pair : pair, j = INTERLEAVED ? i + 1 : i + 8;
    const float x = vectors[i / 8].get(i % 8, TYPE), y = vectors[j / 8].get(j % 8, TYPE);
    const float cosine = is_known ? table[pair] : float_of(0x7fc00000), sine = table[8 + pair];
    turned[i / 8][i % 8] = fmaf(x, cosine, -(y * sine));
    turned[j / 8][j % 8] = fmaf(y, cosine, x * sine);
  }
  vectors[0] = Vector::rounded(turned[0], TYPE), vectors[1] = Vector::rounded(turned[1], TYPE);
}

// A token has a row for each head, and then the key's.
DEVICE void apply_rope(const PrepareParams& p, u32 thread) {
  const u32 part = thread % kThreadsInRope, row = thread / kThreadsInRope;
  const i64 token = row / (p.heads + 1), head = row % (p.heads + 1);
  if (token >= p.tokens) return;
  const bool is_key = head == p.heads;
  const u32 places[2] = {INTERLEAVED ? 2 * part : part, INTERLEAVED ? 2 * part + 1 : part + kThreadsInRope};
  const Vector* from = is_key ? p.rope + token * p.rope_stride
                              : p.a + token * p.token_stride + head * p.head_stride + kRowVectors;
  const Destination to(p, token);
  Vector vectors[2] = {from[places[0]], from[places[1]]};
  rotate(vectors, p, load_index(p.positions, p.positions_is_int64, token), 8 * part);
#pragma unroll
  for (int held = 0; held < 2; ++held) {
    if (!is_key) {
      p.out[(token * p.heads + head) * kOutVectors + kLatentVectors + places[held]] = vectors[held];
    } else if (to.is_in_cache(p)) {
      Floats values = vectors[held].widened(TYPE);
      if (p.kv_scale) values = divided(values, to.divisor);
      store_eight<SCALED_ROWS ? int(kBf16) : CACHE>(to.row(p, p.kv_rope, p.kv_rope_strides), places[held],
                                                    values);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    mla_prepare(const __grid_constant__ PrepareParams p) {
  let_next_kernel_start();  // so that attention plans, and fetches its first keys, meanwhile
  // The product's blocks come first: if not all fit at once, those that prefetch should.
  const int product_blocks = gridDim.x - p.latent_blocks - p.rope_blocks;
  const int latent_block = blockIdx.x - product_blocks, rope_block = latent_block - p.latent_blocks;
  if (latent_block < 0) {
    const HeadOperands in = HeadOperands::of(p);
    const HeadBlock block(blockIdx.x, p.heads);
    multiply_head(in, block, [&](i64 token, int column, const Vector& result) {
      if (token < p.tokens) p.out[(token * p.heads + block.head) * kOutVectors + column / 8] = result;
    });
  } else if (rope_block < 0) {
    if (latent_block == 0 && threadIdx.x == 0)
      bulk_prefetch_l2(p.norm_weight, kLatentVectors * sizeof(Vector));
    wait_for_previous_kernel();
    const int token = latent_block * kWarps + threadIdx.x / 32;
    if (token < p.tokens) append_latent(p, token);
  } else {
    wait_for_previous_kernel();
    apply_rope(p, static_cast<u32>(rope_block) * kThreads + threadIdx.x);
  }
}
