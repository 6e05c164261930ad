// CUDA's threads on a CPU: a coroutine for each thread of a block, and blocks in turn.
//
// A thread runs until it must wait. Odd blocks run their threads backwards, so that a missing barrier shows.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)

struct Index {
  unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr int kMostThreads = 1024, kStackBytes = 1 << 16, kWords = 6;

struct Thread {
  ucontext_t context;
  enum { kReady, kAtWarpStep, kAtBarrier, kDone } state;
  int turn;
};
static Thread threads[kMostThreads];
static ucontext_t scheduler;
static unsigned slots[2][kMostThreads][kWords];
static void (*body)();

static void wait(decltype(Thread::state) state) {
  threads[threadIdx.x].state = state;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

// Every lane's words. Two sets of slots take turns, so one wait is enough.
static auto exchange(const void* words, int bytes) {
  auto& all = slots[threads[threadIdx.x].turn ^= 1];
  memcpy(all[threadIdx.x], words, bytes);
  wait(Thread::kAtWarpStep);
  return all + threadIdx.x / 32 * 32;
}

// Runs a warp to its next barrier. False if only some of its lanes take a step that names them all.
static bool run_warp(int first, bool backwards) {
  for (;;) {
    int waiting = 0;
    for (int lane = 0; lane < 32; ++lane) {
      Thread& thread = threads[threadIdx.x = first + (backwards ? 31 - lane : lane)];
      if (thread.state != Thread::kDone) swapcontext(&scheduler, &thread.context);
      waiting += thread.state == Thread::kAtWarpStep;
    }
    if (waiting < 32) return waiting == 0;
  }
}

static bool run_block(char* stacks) {
  const int count = blockDim.x;
  for (int index = 0; index < count; ++index) {
    Thread& thread = threads[index];
    getcontext(&thread.context);
    thread.context.uc_stack = {stacks + index * kStackBytes, 0, kStackBytes};
    makecontext(&thread.context, [] { body(), wait(Thread::kDone); }, 0);
    thread.state = Thread::kReady, thread.turn = 0;
  }
  const bool backwards = (blockIdx.x + blockIdx.y) % 2;
  for (;;) {
    int done = 0;
    for (int first = 0; first < count; first += 32) {
      if (!run_warp(backwards ? count - 32 - first : first, backwards)) return false;
    }
    for (int index = 0; index < count; ++index) done += threads[index].state == Thread::kDone;
    if (done) return done == count;  // or some have left the others at a barrier
  }
}

template <class Params>
bool launch(void (*kernel)(Params), const void* bytes, unsigned x, unsigned y, unsigned count) {
  static void (*held_kernel)(Params);
  static Params params;
  static char* stacks = static_cast<char*>(malloc(kMostThreads * kStackBytes));
  held_kernel = kernel, memcpy(&params, bytes, sizeof params);
  body = [] { held_kernel(params); };
  gridDim = {x, y}, blockDim = {count, 1};
  for (blockIdx.y = 0; blockIdx.y < y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < x; ++blockIdx.x) {
      if (!run_block(stacks)) return false;
    }
  }
  return true;
}

template <class Combine>
unsigned fold(unsigned value, unsigned result, Combine combine) {
  const auto all = exchange(&value, 4);
  for (int lane = 0; lane < 32; ++lane) result = combine(result, all[lane][0], lane);
  return result;
}

}  // namespace shim

inline auto min(auto a, auto b) { return a < b ? a : b; }
inline auto max(auto a, auto b) { return a > b ? a : b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
inline void atomicAdd(int* word, int value) { *word += value; }
inline void __syncthreads() { shim::wait(shim::Thread::kAtBarrier); }
inline void __syncwarp() { shim::wait(shim::Thread::kAtWarpStep); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return __builtin_bit_cast(T, shim::exchange(&value, 4)[lane % 32][0]);
}
inline auto __shfl_xor_sync(unsigned all, auto value, int bits) {
  return __shfl_sync(all, value, threadIdx.x % 32 ^ bits);
}
inline auto __shfl_up_sync(unsigned all, auto value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(all, value, lane < distance ? lane : lane - distance);
}
inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  return shim::fold(value, 0, [](unsigned a, unsigned b, int) { return max(a, b); });
}
inline unsigned __reduce_min_sync(unsigned, unsigned value) {
  return shim::fold(value, ~0u, [](unsigned a, unsigned b, int) { return min(a, b); });
}
inline unsigned __match_any_sync(unsigned, unsigned value) {
  return shim::fold(value, 0, [=](unsigned bits, unsigned other, int lane) {
    return bits | unsigned(other == value) << lane;
  });
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  return shim::fold(vote, 0, [](unsigned bits, unsigned other, int lane) { return bits | other << lane; });
}

// In place of hopper.cuh
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void bulk_prefetch_l2(const void* source, unsigned bytes) {
  if ((reinterpret_cast<unsigned long>(source) | bytes) % 16) abort();
}

// In place of copies.cuh. A copy spoils its target at once, and lands as late as it may.
namespace shim {
struct Copies {
  struct {
    void* to;
    const void* from;
    int batch;
  } queue[256];
  unsigned char started, landed;
  int batches;
};
static Copies copies[kMostThreads];
}  // namespace shim

template <class Layout>
Layout& dynamic_shared() {
  static Layout layout;
  return layout;
}
inline void start_copy(void* to, const void* from) {
  auto& own = shim::copies[threadIdx.x];
  own.queue[own.started++] = {memset(to, 0xff, 16), from, own.batches};
}
inline void end_batch_of_copies() { ++shim::copies[threadIdx.x].batches; }
template <int kPending>
void wait_for_batches() {
  auto& own = shim::copies[threadIdx.x];
  for (; own.landed != own.started && own.queue[own.landed].batch < own.batches - kPending; ++own.landed)
    memcpy(own.queue[own.landed].to, own.queue[own.landed].from, 16);
}

// In place of mma.cuh, with the fragments of m16n8k16 as the PTX manual lays them out
#include "elements.cuh"
#ifdef TYPE
inline void multiply_add(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  const u32 own[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const auto all = shim::exchange(own, sizeof own);
  for (int index = 0; index < 4; ++index) {
    const int row = threadIdx.x % 32 / 4 + index / 2 * 8, column = threadIdx.x % 4 * 2 + index % 2;
    for (int k = 0; k < 16; ++k) {
      const u32 left = all[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2],
                right = all[column * 4 + k % 8 / 2][4 + k / 8];
      sums[index] += elements::half_to_float(left >> k % 2 * 16, TYPE) *
                     elements::half_to_float(right >> k % 2 * 16, TYPE);
    }
  }
}
#endif
