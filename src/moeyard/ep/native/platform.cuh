// All that differs between CUDA and HIP, but for the copy engines. A host that defines HOST_PLATFORM
// supplies the same names itself.
#pragma once

#if defined(__HIP__)
#ifndef __device__
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#endif
#endif

#include "types.cuh"

struct alignas(16) Vector {
  u32 word[4];
};

#if defined(HOST_PLATFORM)
#elif defined(__HIP__)

#define KERNEL extern "C" __global__ __attribute__((amdgpu_flat_work_group_size(THREADS, THREADS))) void
#define GRID_CONSTANT
#if defined(__GFX9__)
constexpr int kWave = 64;
#else
constexpr int kWave = 32;
#endif

DEVICE int thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int block_id() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int wave_id() { return __builtin_amdgcn_readfirstlane(thread_id() / kWave); }
DEVICE u64 wave_votes(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
DEVICE int count_bits(u64 bits) { return __builtin_popcountll(bits); }
DEVICE u32 shuffle_xor(u32 value, int lanes) {
  return __builtin_amdgcn_ds_bpermute(4 * (thread_id() % kWave ^ lanes), value);
}
DEVICE u64 now_ns() { return 10 * __builtin_readsteadycounter(); }  // a 100 MHz clock
DEVICE void prefetch(const void*) {}

DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }
DEVICE void fence_system() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, ""); }

// A workgroup fence need not wait for a wave's stores, so one wave cannot publish those of the others.
DEVICE void finish_stores() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }

#else

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 1) void
#define GRID_CONSTANT __grid_constant__
constexpr int kWave = 32;

DEVICE int thread_id() { return threadIdx.x; }
DEVICE int block_id() { return blockIdx.x; }
DEVICE int wave_id() { return __shfl_sync(~0u, threadIdx.x / kWave, 0); }
DEVICE u64 wave_votes(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE int count_bits(u64 bits) { return __popc(static_cast<u32>(bits)); }
DEVICE u32 shuffle_xor(u32 value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }
DEVICE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE void sync_block() { __syncthreads(); }
DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// One thread's fence after a barrier covers the stores of the whole block.
DEVICE void finish_stores() {}

#endif

// ---- Signals at system scope, atomics within a device, streamed rows and an unfused product

#if defined(HOST_PLATFORM) || defined(__HIP__)

DEVICE u64 load_acquire(const u64* address) { return __atomic_load_n(address, __ATOMIC_ACQUIRE); }
DEVICE u64 load_relaxed(const u64* address) { return __atomic_load_n(address, __ATOMIC_RELAXED); }
DEVICE void store_relaxed(u64* address, u64 value) { __atomic_store_n(address, value, __ATOMIC_RELAXED); }
template <class T>
DEVICE T atomic_add(T* address, T value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
DEVICE void atomic_or(u64* address, u64 value) { __atomic_fetch_or(address, value, __ATOMIC_RELAXED); }
DEVICE int atomic_exchange(int* address, int value) {
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
}

DEVICE Vector load_vector(const u8* address) { return *reinterpret_cast<const Vector*>(address); }
DEVICE void store_vector(u8* address, Vector value) { *reinterpret_cast<Vector*>(address) = value; }

DEVICE float unfused_product(float left, float right) {
#pragma clang fp contract(off)
  return left * right;
}

#else

DEVICE u64 load_acquire(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}
DEVICE u64 load_relaxed(const u64* address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}
DEVICE void store_relaxed(u64* address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
template <class T>
DEVICE T atomic_add(T* address, T value) {
  return atomicAdd(address, value);
}
DEVICE void atomic_or(u64* address, u64 value) { atomicOr(address, value); }
DEVICE int atomic_exchange(int* address, int value) { return atomicExch(address, value); }

DEVICE Vector load_vector(const u8* address) {
  Vector v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(address));
  return v;
}
DEVICE void store_vector(u8* address, Vector v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.word[0]), "r"(v.word[1]),
               "r"(v.word[2]), "r"(v.word[3]));
}

DEVICE float unfused_product(float left, float right) { return __fmul_rn(left, right); }

#endif

constexpr int kWaves = THREADS / kWave;

DEVICE int lane_id() { return thread_id() % kWave; }

template <class T>
DEVICE constexpr T smaller(T left, T right) {
  return left < right ? left : right;
}
template <class T>
DEVICE constexpr T larger(T left, T right) {
  return left < right ? right : left;
}
