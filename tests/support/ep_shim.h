// The platform of the dispatch and combine kernels on a CPU: a thread for each lane, and blocks in turn.
#include <pthread.h>
#include <sched.h>
#include <time.h>

#define HOST_PLATFORM
#define __device__
#define __shared__ static
#define GRID_CONSTANT
#define KERNEL static void

constexpr int kWave = WAVE;

namespace shim {

thread_local int thread, block;
pthread_barrier_t block_barrier, wave_barriers[THREADS / kWave];
unsigned slots[2][THREADS];
thread_local int turn;

// Every lane's value. Two sets of slots take turns, so one barrier is enough.
inline const unsigned* exchange(unsigned value) {
  unsigned* all = slots[turn ^= 1];
  all[thread] = value;
  pthread_barrier_wait(&wave_barriers[thread / kWave]);
  return all + thread / kWave * kWave;
}

template <class Params>
void launch(void (*kernel)(Params), const void* bytes, int first, int end) {
  struct Lane {
    void (*kernel)(Params);
    Params params;
    int thread, first, end;
    pthread_t id;
  } lanes[THREADS];
  pthread_barrier_init(&block_barrier, nullptr, THREADS);
  for (auto& barrier : wave_barriers) pthread_barrier_init(&barrier, nullptr, kWave);
  const auto run = [](void* argument) -> void* {
    const Lane& lane = *static_cast<Lane*>(argument);
    for (thread = lane.thread, block = lane.first; block < lane.end; ++block) {
      lane.kernel(lane.params);
      pthread_barrier_wait(&block_barrier);  // the next block takes over the shared memory
    }
    return nullptr;
  };
  for (int index = 0; index < THREADS; ++index) {
    lanes[index] = {kernel, {}, index, first, end};
    __builtin_memcpy(&lanes[index].params, bytes, sizeof(Params));
    pthread_create(&lanes[index].id, nullptr, run, &lanes[index]);
  }
  for (Lane& lane : lanes) pthread_join(lane.id, nullptr);
}

}  // namespace shim

inline int thread_id() { return shim::thread; }
inline int block_id() { return shim::block; }
inline int wave_id() { return shim::thread / kWave; }
inline int count_bits(unsigned long long bits) { return __builtin_popcountll(bits); }
inline unsigned shuffle_xor(unsigned value, int lanes) {
  return shim::exchange(value)[shim::thread % kWave ^ lanes];
}
inline void sync_block() { pthread_barrier_wait(&shim::block_barrier); }
inline void fence_device() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void finish_stores() {}
inline void prefetch(const void*) {}

inline unsigned long long wave_votes(bool vote) {
  const unsigned* votes = shim::exchange(vote);
  unsigned long long bits = 0;
  for (int lane = 0; lane < kWave; ++lane) bits |= static_cast<unsigned long long>(votes[lane]) << lane;
  return bits;
}

// Only a thread that waits reads the clock, so this is where it makes room for the others.
inline unsigned long long now_ns() {
  sched_yield();
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}
