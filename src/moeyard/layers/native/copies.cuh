// Copies into shared memory that a thread starts, and later waits for. They end in batches, oldest first.
#pragma once

#include "hopper.cuh"

template <class Layout>
DEVICE Layout& dynamic_shared() {
  extern __shared__ __align__(16) u8 bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

DEVICE void start_copy(void* to, const void* from) {
  copy_16_bytes(shared_address(to), static_cast<const u8*>(from), true);
}

DEVICE void end_batch_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
DEVICE void wait_for_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
