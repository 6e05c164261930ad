// Joins the sums of the clusters that share a tile in stream-K. See `LastWave`.
//
// Each warp hands its sums, through global memory, to the same warp of the cluster that ends the tile. That
// one adds them in the order of the clusters, so the bits never vary. It waits only for clusters before it,
// which the GPU started first and which send before they wait. So no block needs a later one to be resident.
#pragma once

#include "tiles.cuh"

static_assert(!STREAMED || kSlices == 1);

// The reader clears a flag, so memory holds this value only between a send and its receipt. That spares a
// launch to zero the flags.
constexpr u64 kSumsAreReady = 0xFFA6'C3D1'7F9B'5E27;

DEVICE u32 mailbox_of(u32 block) { return block * kConsumerWarps + threadIdx.x / 32; }
DEVICE float4* sums_in(const Params& p, u32 mailbox) {
  return p.shared_sums + mailbox * (kThreadSums / 4 * 32) + threadIdx.x % 32;
}

DEVICE void send_sums(const Params& p, const float (&sums)[kThreadSums]) {
  const u32 mailbox = mailbox_of(blockIdx.x);
#pragma unroll
  for (int i = 0; i < kThreadSums; i += 4)
    __stcg(sums_in(p, mailbox) + 8 * i, make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]));
  __syncwarp();  // the release covers every lane's stores
  if (threadIdx.x % 32 == 0)
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(p.shared_flags + mailbox), "l"(kSumsAreReady)
                 : "memory");
}

DEVICE void receive_sums(const Params& p, u32 block, float (&sums)[kThreadSums]) {
  const u32 mailbox = mailbox_of(block);
  for (u64 flag = 0; flag != kSumsAreReady;)
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];"
                 : "=l"(flag)
                 : "l"(p.shared_flags + mailbox)
                 : "memory");
  __syncwarp();  // every lane has seen the flag before it is cleared
  if (threadIdx.x % 32 == 0) __stcg(p.shared_flags + mailbox, 0);
#pragma unroll
  for (int i = 0; i < kThreadSums; i += 4) {
    const float4 part = __ldcg(sums_in(p, mailbox) + 8 * i);
    sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
  }
}

// True if `sums` are then those of the whole tile, which this block must store.
DEVICE bool join_shares(const Params& p, const Tile& tile, const Slice& slice, float (&sums)[kThreadSums]) {
  if constexpr (STREAMED) {
    if (slice.end < p.token_panels) {
      send_sums(p, sums);
      return false;
    }
    if (slice.begin > 0) {
#pragma unroll 1
      for (u32 block = tile.first_sharer * MULTICAST + multicast_rank(); block < blockIdx.x;
           block += MULTICAST)
        receive_sums(p, block, sums);
    }
  }
  return true;
}
