// A wave copies one piece of a row to several places, reading it once. The body is picked when compiled:
// through the copy engine where there is one (TMA, or TDM on gfx1250), and through registers elsewhere.
//
// `target(i)` gives the i-th place, or null to skip it. All lanes pass the same arguments. Each wave has
// one piece on its way at a time; the many waves of a block are the pipeline.
#pragma once

#include "platform.cuh"

constexpr int kPiece = PIECE_BYTES;

#if BULK && defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900

#include "hopper.cuh"

class Copier {
 public:
  DEVICE Copier() : is_leader(elect_one()) {
    alignas(128) __shared__ u8 buffers[kWaves][kPiece];
    __shared__ u64 barriers[kWaves];
    buffer = shared_address(buffers[wave_id()]);
    barrier = shared_address(&barriers[wave_id()]);
    if (is_leader) {
      barrier_init(barrier, 1);
      fence_async_proxy();
    }
  }

  template <int kTargets, class Target>
  DEVICE void copy(const u8* source, int bytes, Target target) {
    if (is_leader) {
      bulk_wait_read<0>();  // the last piece has left the buffer
      barrier_expect(barrier, bytes);
      bulk_load(buffer, source, bytes, barrier);
      u8* places[kTargets];
#pragma unroll
      for (int i = 0; i < kTargets; ++i) places[i] = target(i);
      barrier_wait(barrier, parity);
#pragma unroll
      for (int i = 0; i < kTargets; ++i) {
        if (places[i]) bulk_store(places[i], buffer, bytes);
      }
      bulk_commit();
    }
    parity ^= 1;
    __syncwarp();
  }

  // Afterwards the copies are ordered like the wave's ordinary stores.
  DEVICE void finish() {
    if (is_leader) asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    __syncwarp();
  }

 private:
  bool is_leader;
  u32 buffer, barrier, parity = 0;
};

#elif BULK && defined(__gfx1250__)

class Copier {
 public:
  DEVICE Copier() {
    alignas(128) __shared__ u8 buffers[kWaves][kPiece];
    buffer = reinterpret_cast<u64>((__attribute__((address_space(3))) u8*)buffers[wave_id()]);
  }

  template <int kTargets, class Target>
  DEVICE void copy(const u8* source, int bytes, Target target) {
    finish();  // the last piece has left the buffer
    __builtin_amdgcn_tensor_load_to_lds_d2(addresses(source), shape(bytes), 0);
    finish();
#pragma unroll
    for (int i = 0; i < kTargets; ++i) {
      if (u8* place = target(i)) __builtin_amdgcn_tensor_store_from_lds_d2(addresses(place), shape(bytes), 0);
    }
  }

  DEVICE void finish() { __builtin_amdgcn_s_wait_tensorcnt(0); }

 private:
  using Addresses = int __attribute__((ext_vector_type(4)));
  using Shape = int __attribute__((ext_vector_type(8)));

  DEVICE static int scalar(u32 value) { return __builtin_amdgcn_readfirstlane(value); }

  // A valid descriptor of type 2, with its LDS and global addresses.
  DEVICE Addresses addresses(const u8* global) const {
    const u64 address = reinterpret_cast<u64>(global);
    return {1, scalar(buffer), scalar(address), scalar(address >> 32 | 2u << 30)};
  }

  // A tensor of two dense rows of 4-byte elements, and one tile that covers it.
  DEVICE static Shape shape(int bytes) {
    const int columns = scalar(bytes / 8);
    return {2 << 16, columns << 16, 2 << 16, columns << 16, 2, columns, 0, 0};
  }

  u32 buffer;
};

#else

class Copier {
 public:
  template <int kTargets, class Target>
  DEVICE void copy(const u8* source, int bytes, Target target) {
    constexpr int kStep = 16 * kWave, kLoads = ceil_div(kPiece, kStep);
    const int first = 16 * lane_id();
    Vector held[kLoads] = {};
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      if (first + j * kStep < bytes) held[j] = load_vector(source + first + j * kStep);
    }
#pragma unroll
    for (int i = 0; i < kTargets; ++i) {
      u8* place = target(i);
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        if (place && first + j * kStep < bytes) store_vector(place + first + j * kStep, held[j]);
      }
    }
  }

  DEVICE void finish() {}
};

#endif

// One piece of a row of `data_bytes`, and with the first piece the row's scales, which need no alignment.
// `place(i, is_scales)` gives the start of the i-th copy of either, or null.
template <int kTargets, class Place>
DEVICE void copy_row_piece(Copier& copier, const u8* data, int data_bytes, const u8* scales, int scale_bytes,
                           int piece, Place place) {
  const int offset = piece * kPiece;
  copier.copy<kTargets>(data + offset, smaller(kPiece, data_bytes - offset), [&](int i) {
    u8* row = place(i, false);
    return row ? row + offset : nullptr;
  });
  if (piece != 0) return;
  for (int byte = lane_id(); byte < scale_bytes; byte += kWave) {
    const u8 scale = scales[byte];
    for (int i = 0; i < kTargets; ++i) {
      if (u8* row = place(i, true)) row[byte] = scale;
    }
  }
}
