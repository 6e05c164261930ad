// Adds keys to the indexer's cache, with the bits of the torch backend. Half a warp takes one key.
#include "hopper.cuh"
#include "quantize.cuh"

using namespace quant;

constexpr int kWidth = 128, kLanes = kWidth / kPiece;
constexpr Element kKey = Element(KEY);
constexpr float kLeastLargest = 1e-4f;  // LEAST_LARGEST of arguments.py

// Strides count bytes.
struct Params {
  u8* cache;
  i64 page_stride;
  const u8* keys;
  i64 key_stride;
  const void* slots;
  i64 slot_count;
  int tokens;
  int page_size;
  bool slots_is_int64;
  bool power_of_two_scales;
};

DEVICE void load_piece(const u8* key, int piece, float (&values)[kPiece]) {
  struct alignas(16) Words {
    u32 at[kPiece * kBytesOf<kKey> / 4];
  };
  const Words words = reinterpret_cast<const Words*>(key)[piece];
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    values[i] = kKey == kFp32 ? float_of(words.at[i]) : half_to_float(words.at[i / 2] >> i % 2 * 16, kKey);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) index_append(const __grid_constant__ Params p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const i64 own_token = (i64{blockIdx.x} * THREADS + threadIdx.x) / kLanes;
  const i64 token = own_token < p.tokens ? own_token : 0;  // spare lanes stay for the shuffles
  const i64 slot = load_index(p.slots, p.slots_is_int64, token);
  const int piece = threadIdx.x % kLanes;
  float values[kPiece];
  load_piece(p.keys + token * p.key_stride, piece, values);

  u32 largest = larger(largest_magnitude(values), bits_of(kLeastLargest));
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) largest = larger(largest, __shfl_xor_sync(~0u, largest, bit));
  if (token != own_token || slot < 0 || slot >= p.slot_count) return;

  float scale = RowScale(largest).value;
  u64 codes = 0;
  if (largest < kInfinityBits) {
    if (p.power_of_two_scales) scale = float_of((bits_of(scale) + 0x7fffff) & kInfinityBits);
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      codes |= u64{round_pair<kE4m3>(values[i] / scale, values[i + 1] / scale)} << 8 * i;
    }
  }
  u8* page = p.cache + slot / p.page_size * p.page_stride;
  const i64 row = slot % p.page_size;
  u32* words =
      reinterpret_cast<u32*>(page + row * kWidth + piece * kPiece);  // pages may be aligned to only 4
  words[0] = codes, words[1] = codes >> 32;
  if (piece == 0) reinterpret_cast<float*>(page + i64{p.page_size} * kWidth)[row] = scale;
}
