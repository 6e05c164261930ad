// How ranks signal and wait. The arena's regions lie at the offsets AT_*, and arena.py describes them.
//
// A signal is one 64-bit word: an epoch that only grows, above a small payload. So no signal is ever
// reset, and a replayed graph needs nothing from the host.
#pragma once

#include "platform.cuh"

constexpr int kCapacity = WORLD * MAX_TOKENS;
constexpr int kTerms = EXPANDS ? TOP_K : WORLD;
constexpr int kPayloadBits = 24;
constexpr u64 kDisagreement = 1ull << 32;  // in a failure, above the mask of the ranks to blame

struct State {
  u64 dispatch_epoch;
  u64 combine_epoch;
  u64 uncombined;  // no combine has followed the last dispatch
  u64 finished_shares;
  u64 census;  // see handover.cuh
};

// In host memory, so that the host can read it without waiting for the device.
struct Status {
  u64 failure;
  u64 bad_id;
};

// One of `shares` contiguous parts of some work that is counted in `rows` of `width` items.
struct Share {
  i64 begin, end;
  int width;

  DEVICE Share(int rows, int width, int index, int shares, int grain = 1) : width(width) {
    const i64 items = static_cast<i64>(rows) * width;
    const i64 each = ceil_div<i64>(items, shares * grain) * grain;
    begin = smaller(each * index, items);
    end = smaller(begin + each, items);
  }
  DEVICE int first_row() const { return begin / width; }
  DEVICE int end_row() const { return begin < end ? ceil_div<i64>(end, width) : first_row(); }
  // Of the shares that split a row, one does what must be done once.
  DEVICE bool owns(int row) const { return row < end_row() && static_cast<i64>(row) * width >= begin; }
  // The items within `rows` rows from `row`, counted from the start of that row.
  DEVICE int begin_from(int row) const { return larger<i64>(begin - static_cast<i64>(row) * width, 0); }
  DEVICE int end_from(int row, int rows) const {
    return smaller<i64>(end - static_cast<i64>(row) * width, rows * width);
  }
};

enum Written { kNowhere, kInOwnArena, kAtPeers };  // where a block has stored what it sends

// In place of a Handover, for a wait that only one block makes.
struct Stays {
  DEVICE bool is_in_the_way(u64) const { return false; }
  DEVICE bool leaves() const { return false; }
};

template <class Params>
class Link {
 public:
  // Starts to load the rank's state. Until `sync_with_state`, only the addresses may be used.
  DEVICE explicit Link(const Params& params) : p(params), shared(shared_part()) {
    if (thread_id() == 0) {
      loaded_state = *own<State>(AT_STATE);
      loaded_failure = load_relaxed(own<u64>(AT_FAILURE));
    }
  }

  DEVICE void sync_with_state() const {
    if (thread_id() == 0) {
      shared.state = loaded_state;
      shared.failure = loaded_failure;
      shared.is_in_the_way = false;
    }
    sync_block();  // hands out the state
  }

  template <class T>
  DEVICE T* on(int rank, i64 region) const {
    return reinterpret_cast<T*>(p.peers[rank] + region);
  }
  template <class T>
  DEVICE T* own(i64 region) const {
    return on<T>(p.rank, region);
  }
  DEVICE const State& state_at_launch() const { return shared.state; }
  DEVICE Status* status() const { return reinterpret_cast<Status*>(p.status); }

  // The whole block waits for `per_peer` signals from each of the first `peers` ranks, and calls
  // `visit(index, payload)` on each, unless `waiter` has it leave. Returns false if this rank or any other
  // has given up.
  template <class Waiter, class Visit>
  DEVICE bool wait(const u64* signals, int peers, int per_peer, u64 epoch, Waiter&& waiter,
                   Visit visit) const {
    const u64 began = now_ns();
    int index = thread_id();
    u64 verdict;
    while (true) {
      while (index < peers * per_peer) {
        const u64 waited = larger<i64>(now_ns() - began, 0);
        const u64 failure = load_relaxed(own<u64>(AT_FAILURE));
        const u64 signal = load_acquire(signals + index);
        if (static_cast<i64>(signal - (epoch << kPayloadBits)) >= 0) {
          visit(index, static_cast<int>(signal % (1 << kPayloadBits)));
          index += THREADS;
        } else if (failure || waited > p.timeout_ns) {
          atomic_or(&shared.failure, failure ? failure : 1ull << (index / per_peer));
          index += THREADS;
        } else if (waiter.is_in_the_way(waited)) {
          shared.is_in_the_way = true;
          break;
        }
      }
      sync_block();  // every thread's verdict is in, and what one thread acquired is acquired for all
      verdict = shared.failure;
      const bool is_in_the_way = shared.is_in_the_way;
      sync_block();  // the next wait may change the verdict
      if (verdict || !is_in_the_way) break;
      if (thread_id() == 0) shared.is_in_the_way = false;
      if (waiter.leaves()) break;
    }
    // Not in the loop: the compiler would hoist its read of `peers`, which costs every wait 0.5 us.
    if (verdict) give_up(verdict);
    return !verdict;
  }

  // Waits for one signal from every rank, which must all have made the same `kind` of call.
  template <class Waiter>
  DEVICE bool wait_for_all(i64 region, u64 epoch, int kind, Waiter&& waiter) const {
    return wait(own<u64>(region), WORLD, 1, epoch, waiter, [&](int peer, int their_kind) {
      if (their_kind != kind) atomic_or(&shared.failure, kDisagreement | 1ull << peer);
    });
  }

  DEVICE void signal(u64* address, u64 epoch, int payload) const {
    store_relaxed(address, epoch << kPayloadBits | payload);
  }

  // Ends a block's `shares` of a send, of which it has at least one. The block that ends the last of all
  // signals every rank, calls `advance(state)` on one thread, and alone returns true.
  template <class Advance>
  DEVICE bool finish_send(i64 region, u64 epoch, int kind, int shares, Written written,
                          Advance advance) const {
    if (written != kNowhere) finish_stores();
    sync_block();  // the block's stores come before its fence
    if (thread_id() == 0) {
      State* state = own<State>(AT_STATE);
      u64 tally = (shared.failure ? 1ull << 32 : 0) + shares;  // blocks that failed, above shares that ended
      if (p.blocks > 1) {
        // The last block's fence takes what it has seen of this device's memory on to the peers.
        if (written == kInOwnArena) fence_device();
        if (written == kAtPeers) fence_system();
        tally += atomic_add(&state->finished_shares, tally);
      }
      shared.is_last = static_cast<int>(tally) == p.blocks;
      if (shared.is_last) {
        fence_system();  // one fence serves the signals to all the peers
        if (tally >> 32 == 0) {
#pragma unroll
          for (int peer = 0; peer < WORLD; ++peer) signal(on<u64>(peer, region) + p.rank, epoch, kind);
        }
        if (RESETS_COUNTERS) state->finished_shares = 0;
        advance(*state);
      }
    }
    sync_block();  // hands out `is_last`
    return shared.is_last;
  }

 private:
  struct Shared {
    State state;
    u64 failure;
    bool is_in_the_way;
    bool is_last;
  };

  DEVICE static Shared& shared_part() {
    __shared__ Shared part;
    return part;
  }

  // Telling the peers keeps them from waiting in turn, and from blaming this rank.
  DEVICE void give_up(u64 failure) const {
    if (thread_id() < WORLD) {
      u64* theirs = on<u64>(thread_id(), AT_FAILURE);
      if (!load_relaxed(theirs)) store_relaxed(theirs, failure);
    }
    if (thread_id() == 0) store_relaxed(&status()->failure, failure);
  }

  const Params& p;
  Shared& shared;
  State loaded_state = {};
  u64 loaded_failure = 0;
};

// Sets every bit of words `begin` to `end`: -1 as an integer, and NaN in every float format that has one.
DEVICE void fill_ones(void* words, i64 begin, i64 end, int block = 0, int blocks = 1) {
  for (i64 index = begin + block * THREADS + thread_id(); index < end; index += blocks * THREADS) {
    static_cast<int*>(words)[index] = -1;
  }
}
