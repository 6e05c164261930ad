// Enough of Hopper to run the indexer's kernels on a CPU. It stands in for the headers that hold assembly.
//
// Each thread is a coroutine, and warps run in a random order. Copies land late, and a wgmma reads its
// operands only when it is waited for, so a missing barrier shows as wrong values. A deadlock ends the launch
// with an error.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

#include "elements.cuh"

struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

// As hopper_shim.py packs it, with the innermost axis first. Strides count bytes.
struct alignas(64) TensorMap {
  const u8* address;
  i64 shape[3], strides[3], box[3], swizzle, unused[5];
};

inline struct {
  u32 x;
} threadIdx, blockIdx, gridDim;

namespace shim {

using Work = std::function<void()>;
constexpr int kStackBytes = 32 << 10, kSharedBytes = 228 << 10;

struct Meeting {
  int arrived = 0, round = 0;
};

struct Warp {
  Meeting meeting;
  u64 values[2][32];  // two sets take turns, so one meeting is enough for an exchange
};

struct Block {
  alignas(1024) u8 shared[kSharedBytes];
  Warp warps[32];
  Meeting meeting;
  int live;
};

struct Thread {
  jmp_buf context;
  Block* block;
  int index, block_index, cluster_round = 0;
  const int* awaited = nullptr;  // it sleeps while this holds `stale`
  int stale = 0;
  bool started = false, ended = false;
  std::vector<Work> copies;
  std::deque<std::vector<Work>> products = {{}};  // the last group is still open
};

struct Barrier {
  int phase, pending : 8, arrivals : 8, eighths_of_bytes : 16;
};

inline jmp_buf scheduler;
inline Thread* self;
inline std::vector<Block> blocks;
inline std::vector<Work> in_flight;
inline Meeting cluster;
inline int block_threads;
inline Work kernel;

inline void sleep_while(const int& value, int stale) {
  self->awaited = &value, self->stale = stale;
  if (value == stale && !_setjmp(self->context)) _longjmp(scheduler, 1);
}

inline int arrive(Meeting& meeting, int count) {
  const int round = meeting.round;
  if (++meeting.arrived == count) meeting.arrived = 0, ++meeting.round;
  return round;
}

inline const u64* exchange(u64 value) {
  Warp& warp = self->block->warps[self->index / 32];
  u64* values = warp.values[warp.meeting.round % 2];
  values[self->index % 32] = value;
  sleep_while(warp.meeting.round, arrive(warp.meeting, 32));
  return values;
}

inline u8* at(u32 address) { return self->block->shared + address; }
inline Barrier& barrier_at(u32 address) { return *reinterpret_cast<Barrier*>(at(address)); }
inline u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x70); }

inline void update(Barrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals, barrier.eighths_of_bytes += bytes / 8;
  if (!barrier.pending && !barrier.eighths_of_bytes) barrier.pending = barrier.arrivals, barrier.phase ^= 1;
}

inline void thread_main() {
  kernel();
  self->ended = true;
  if (--self->block->live == 0) memset(self->block->shared, 0xff, kSharedBytes);
  _longjmp(scheduler, 1);
}

inline bool resume(Thread& thread, char* stack) {
  if (thread.ended || (thread.awaited && *thread.awaited == thread.stale)) return false;
  self = &thread, threadIdx.x = thread.index, blockIdx.x = thread.block_index;
  if (_setjmp(scheduler)) return true;
  if (thread.started) _longjmp(thread.context, 1);
  thread.started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stack, 0, kStackBytes};
  makecontext(&start, thread_main, 0);
  return setcontext(&start);
}

inline void land_one() {
  std::swap(in_flight[rand() % in_flight.size()], in_flight.back());
  in_flight.back()();
  in_flight.pop_back();
}

// Whether every thread ended, with nothing in flight and no write past the block's shared memory.
inline bool run_cluster(int first_block, int size, int shared_bytes) {
  static char stacks[8 * 512][kStackBytes];
  std::vector<Thread> threads(size * block_threads);
  blocks.assign(size, {}), cluster = {}, in_flight.clear();
  for (Block& block : blocks) block.live = block_threads, memset(block.shared, 0xff, kSharedBytes);
  for (int i = 0; i < threads.size(); ++i) {
    threads[i].block = &blocks[i / block_threads], threads[i].index = i % block_threads;
    threads[i].block_index = first_block + i / block_threads;
  }
  const int warps = threads.size() / 32;
  for (int idle = 0, warp = 0; idle < warps || !in_flight.empty();) {
    if (!in_flight.empty() && (idle >= warps || rand() % 64 == 0)) land_one(), idle = 0;
    warp = idle ? (warp + 1) % warps : rand() % 8 ? warp : rand() % warps;
    ++idle;
    for (int i = 32 * warp; i < 32 * warp + 32; ++i) {
      if (resume(threads[i], stacks[i])) idle = 0;
    }
    const u8* beyond = threads[32 * warp].block->shared + shared_bytes;
    if (!idle && memcmp(beyond, beyond + 1, 255)) return false;
  }
  for (const Thread& thread : threads) {
    if (!thread.ended || !thread.copies.empty()) return false;
  }
  return true;
}

template <class Params>
bool launch(void (*entry)(Params), const void* bytes, int grid, int threads, int shared_bytes, int size) {
  Params params;
  memcpy(&params, bytes, sizeof(params));
  kernel = [&] { entry(params); }, gridDim.x = grid, block_threads = threads;
  srand(0);
  for (int first = 0; first < grid; first += size) {
    if (!run_cluster(first, size, shared_bytes)) return false;
  }
  return true;
}

}  // namespace shim

// ---- CUDA's own functions

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
  return a > b ? a : b;
}
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline void atomicAdd(u32* address, u32 value) { *address += value; }
inline void __syncwarp() { shim::exchange(0); }

inline void __syncthreads() {
  shim::Meeting& meeting = shim::self->block->meeting;
  shim::sleep_while(meeting.round, shim::arrive(meeting, shim::block_threads));
}

template <class T>
T __shfl_sync(u32, T value, int lane) {
  u64 bits = 0;
  memcpy(&bits, &value, sizeof(T));
  memcpy(&value, shim::exchange(bits) + (lane & 31), sizeof(T));
  return value;
}
template <class T>
T __shfl_xor_sync(u32 mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}
template <class T>
T __shfl_up_sync(u32 mask, T value, u32 step) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 < step ? 0 : step));
}

inline u32 __reduce_add_sync(u32, u32 value) {
  const u64* all = shim::exchange(value);
  u32 sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += all[lane];
  return sum;
}
inline u32 __ballot_sync(u32 mask, bool vote) {
  return __reduce_add_sync(mask, u32(vote) << threadIdx.x % 32);
}
inline bool __any_sync(u32 mask, bool vote) { return __ballot_sync(mask, vote); }

// ---- hopper.cuh

inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shim::at(0); }
inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }
inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // which needs the whole warp
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void prefetch_line(const void*) {}
inline void fence_barrier_init() {}
inline void fence_async_proxy() {}
inline void prefetch_tensor_map(const TensorMap&) {}
template <int>
void raise_registers() {}
template <int>
void lower_registers() {}

inline void barrier_init(u32 barrier, int arrivals) {
  shim::barrier_at(barrier) = {0, arrivals, arrivals, 0};
}
inline void barrier_expect(u32 barrier, int bytes) { shim::update(shim::barrier_at(barrier), 1, bytes); }
inline void barrier_arrive(u32 barrier) { barrier_expect(barrier, 0); }
inline void barrier_wait(u32 barrier, u32 parity) {
  shim::sleep_while(shim::barrier_at(barrier).phase, parity);
}

inline void cluster_arrive() {
  shim::self->cluster_round = shim::arrive(shim::cluster, shim::blocks.size() * shim::block_threads);
}
inline void cluster_wait() { shim::sleep_while(shim::cluster.round, shim::self->cluster_round); }
inline void cluster_sync() { cluster_arrive(), cluster_wait(); }

template <int kBytes>
void copy_later(u32 destination, const void* source, bool present) {
  u8* target = shim::at(destination);
  const bool is_aligned = (destination | reinterpret_cast<u64>(source)) % kBytes == 0;
  memset(target, 0xff, kBytes);
  if (!is_aligned) return;
  shim::self->copies.push_back([=] { present ? memcpy(target, source, kBytes) : memset(target, 0, kBytes); });
}
inline void copy_16_bytes(u32 to, const u8* source, bool present) { copy_later<16>(to, source, present); }

inline void tensor_load(u32 destination, const TensorMap& map, int x, int y, int z, u32 barrier, u64 = 0) {
  u8* shared = shim::at(0);
  const int row_bytes = map.box[0] * map.strides[0], bytes = row_bytes * map.box[1] * map.box[2];
  memset(shared + destination, 0xff, bytes);
  if (destination % (map.swizzle ? 1024 : 128)) return;
  shim::in_flight.push_back([=, &done = shim::barrier_at(barrier)] {
    for (int byte = 0; byte < bytes; ++byte) {
      const i64 row = byte / row_bytes, column = x * map.strides[0] + byte % row_bytes;
      const u64 middle = y + row % map.box[1], outer = z + row / map.box[1];
      const bool is_inside =
          column < map.shape[0] * map.strides[0] && middle < map.shape[1] && outer < map.shape[2];
      shared[map.swizzle ? shim::swizzled(destination + byte) : destination + byte] =
          is_inside ? map.address[outer * map.strides[2] + middle * map.strides[1] + column] : 0;
    }
    shim::update(done, 0, -bytes);
  });
}

// ---- The indexer's instructions.cuh

template <class T>
T& block_shared() {
  return *reinterpret_cast<T*>(shim::at(0));
}

inline u32 canonical_bits(float value) {
  return value != value ? 0x7fffffff : elements::bits_of(value + 0.f);
}
inline void copy_word(u32 to, const void* source, bool present) { copy_later<4>(to, source, present); }
inline void wait_for_copies() {}
inline void release_shared_to_cluster() {}

template <bool kToBf16>
u32 widen_key_pair(u16 pair) {
  float values[2];
  elements::widen_e4m3_pair(pair, values);
  return elements::round_pair(!kToBf16, values[0], values[1]);
}

inline void arrive_after_copies(u32 barrier) {
  shim::in_flight.push_back([copies = std::move(shim::self->copies), &done = shim::barrier_at(barrier)] {
    for (const shim::Work& copy : copies) copy();
    shim::update(done, 1, 0);
  });
}

template <int kWords>
void load_from_block(const u32* own, u32 rank, u32 (&words)[kWords]) {
  memcpy(words, shim::blocks.at(rank).shared + shared_address(own), sizeof(words));
}

// ---- wgmma.cuh, for operands that are swizzled by 128 bytes. One product takes 32 bytes of each row.

template <elements::Element kType>
struct Operand {
  static constexpr int kBytes = elements::kBytesOf<kType>;

  static float value(const u8* element) {
    static const std::vector<float> values = [] {
      std::vector<float> all(1 << 16);
      for (int bits = 0; bits < 256 && kBytes == 1; ++bits) elements::widen_e4m3_pair(bits, &all[bits]);
      for (int bits = 0; bits < 1 << 16 && kBytes == 2; ++bits)
        all[bits] = elements::half_to_float(bits, kType);
      return all;
    }();
    return values[kBytes == 1 ? *element : *reinterpret_cast<const u16*>(element)];
  }
};
using Bf16 = Operand<elements::kBf16>;
using Fp16 = Operand<elements::kFp16>;
using E4m3 = Operand<elements::kE4m3>;

inline u64 matrix_descriptor(u32 address) { return address >> 4; }
inline void wgmma_fence() {}
inline void wgmma_commit() { shim::self->products.emplace_back(); }
template <class T>
void pin_registers(T&) {}

template <int kPending>
void wgmma_wait() {
  __syncwarp();
  for (auto& groups = shim::self->products; groups.size() > kPending + 1; groups.pop_front()) {
    for (const shim::Work& product : groups.front()) product();
  }
}

namespace shim {

inline const u8* operand_at(u64 descriptor, int row, int byte) {
  return at(swizzled(descriptor * 16 + row * 128 + byte));
}

// `a_at(half, byte)` points into the upper or the lower of this thread's rows.
template <class Types, int kCount, class A>
void multiply_later(float (&d)[kCount], A a_at, u64 b, bool accumulate) {
  self->products.back().push_back([=, &d] {
    for (int i = 0; i < kCount; ++i) {
      const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      float sum = accumulate ? d[i] : 0;
      for (int chunk = 0; chunk < 32; chunk += 16) {
        const u8 *left = a_at(i / 2 % 2, chunk), *right = operand_at(b, column, chunk);
        for (int k = 0; k < 16; k += Types::kBytes) sum += Types::value(left + k) * Types::value(right + k);
      }
      d[i] = sum;
    }
  });
}

}  // namespace shim

template <class Types, int kCount>
void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  const auto a_at = [=](int half, int byte) { return shim::operand_at(a, row + 8 * half, byte); };
  shim::multiply_later<Types>(d, a_at, b, accumulate);
}

// Four lanes hold two rows: registers 0 and 2 the upper one, and 1 and 3 the lower.
template <class Types, int kCount>
void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  u32 rows[2][8];
  for (int i = 0; i < 4; ++i) {
    const u64* quad = shim::exchange(a[i]) + threadIdx.x % 32 / 4 * 4;
    for (int lane = 0; lane < 4; ++lane) rows[i % 2][i / 2 * 4 + lane] = quad[lane];
  }
  const auto a_at = [=](int half, int byte) { return reinterpret_cast<const u8*>(rows[half]) + byte; };
  shim::multiply_later<Types>(d, a_at, b, accumulate);
}
