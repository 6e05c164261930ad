// The instructions that the indexer needs beyond hopper.cuh. Its kernels have no other assembly.
#pragma once

#include "hopper.cuh"

template <class T>
DEVICE T& block_shared() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

// Turns -0 into 0, and every NaN into 0x7fffffff.
DEVICE u32 canonical_bits(float value) { return __float_as_uint(__fadd_rn(value, 0.f)); }

// Two E4M3 as two fp16, or two bf16. Both are exact.
template <bool kToBf16>
DEVICE u32 widen_key_pair(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  if constexpr (kToBf16) {
    asm("{ .reg .f16 a, b; .reg .f32 x, y; mov.b32 {a, b}, %0; cvt.f32.f16 x, a; cvt.f32.f16 y, b;\n"
        "prmt.b32 %0, x, y, 0x7632; }"
        : "+r"(halves));
  }
  return halves;
}

// Without `present` it writes zeros and reads nothing.
DEVICE void copy_word(u32 destination, const void* source, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
               "r"(present ? 4 : 0)
               : "memory");
}

// One of the barrier's arrivals, made when this thread's copies so far have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lets the cluster read what this block has written to its shared memory. A cluster barrier must follow.
DEVICE void release_shared_to_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
}

// The same words in the shared memory of another block of the cluster.
template <int kWords>
DEVICE void load_from_block(const u32* own, u32 rank, u32 (&words)[kWords]) {
  const u32 address = address_in_block(shared_address(own), rank);
  if constexpr (kWords == 4) {
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    static_assert(kWords == 1);
    asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(words[0]) : "r"(address) : "memory");
  }
}
