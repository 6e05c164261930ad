// Adds tokens to the cache, with the bits of the torch backend. A block takes one token, and each thread
// four values, so a warp holds exactly one scale's group of a scaled row, or two of a planar one.
#include "hopper.cuh"
#include "warp_math.cuh"

constexpr int kLatent = LATENT, kRope = ROPE;
constexpr Element kCache = Element(CACHE);

// Strides count bytes.
struct Params {
  u8* kv_latent;
  u8* kv_rope;
  u8* kv_scales;  // of planar pages
  i64 kv_latent_strides[2];
  i64 kv_rope_strides[2];
  const u8* latent;
  const u8* rope;
  i64 latent_stride;
  i64 rope_stride;
  const void* slots;
  const float* kv_scale;
  i64 slot_count;
  int kv_scale_stride;
  int page_size;
  bool slots_is_int64;
};

template <Element kType>
DEVICE float4 load_four(const u8* row, int index) {
  if constexpr (kType == kFp32) {
    return reinterpret_cast<const float4*>(row)[index];
  } else {
    const uint2 pairs = reinterpret_cast<const uint2*>(row)[index];
    const FloatPair low = widen_pair<kType>(pairs.x), high = widen_pair<kType>(pairs.y);
    return {low.x, low.y, high.x, high.y};
  }
}

template <Element kType>
DEVICE void store_four(u8* row, int index, float4 v) {
  if constexpr (kType == kE4m3) {
    round_four_to_e4m3(v, reinterpret_cast<u32*>(row)[index]);
  } else {
    reinterpret_cast<uint2*>(row)[index] = {round_pair<kType>(v.x, v.y), round_pair<kType>(v.z, v.w)};
  }
}

DEVICE float largest_size(float4 v) {
  return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

DEVICE float scale_for(float largest) { return fmaxf(largest * (1.f / 448), 0x1p-126f); }

DEVICE float4 divided(float4 v, float by) { return {v.x / by, v.y / by, v.z / by, v.w / by}; }

extern "C" __global__ void __launch_bounds__((kLatent + kRope) / 4)
    mla_append(const __grid_constant__ Params p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 token = blockIdx.x, slot = load_index(p.slots, p.slots_is_int64, token);
  const bool is_latent = threadIdx.x < kLatent / 4;
  const int index = threadIdx.x % (kLatent / 4);
  float4 values = is_latent ? load_four<Element(NEW_LATENT)>(p.latent + token * p.latent_stride, index)
                            : load_four<Element(NEW_ROPE)>(p.rope + token * p.rope_stride, index);
  if (p.kv_scale) values = divided(values, p.kv_scale[token * p.kv_scale_stride]);
  if (slot < 0 || slot >= p.slot_count) return;

  const i64 page = slot / p.page_size, offset = slot % p.page_size;
  if constexpr (PLANAR) {  // before the branch, since the last warp has both kinds of values
    const float least = scale_for(max_over_lanes<1, 16>(largest_size(values)));
    const u32 code = is_latent ? min((__float_as_uint(least) + 0x7fffff) >> 23, 254u) : 0;  // rounded up
    if (threadIdx.x % 16 == 0)
      p.kv_scales[page * p.kv_latent_strides[0] + offset * 8 + threadIdx.x / 16] = code;
    if (is_latent) values = divided(values, __uint_as_float(code << 23));
  }
  if (!is_latent) {
    u8* row = p.kv_rope + page * p.kv_rope_strides[0] + offset * p.kv_rope_strides[1];
    return store_four<SCALED_ROWS ? kBf16 : kCache>(row, index, values);
  }
  u8* row = p.kv_latent + page * p.kv_latent_strides[0] + offset * p.kv_latent_strides[1];
  if constexpr (SCALED_ROWS && !PLANAR) {
    const float scale = scale_for(max_over_lanes<1, 32>(largest_size(values)));
    if (lane_index() == 0) reinterpret_cast<float*>(row + kLatent)[index / 32] = scale;
    values = divided(values, scale);
  }
  store_four<kCache>(row, index, values);
}
