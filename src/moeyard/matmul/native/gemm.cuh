// out = tokens @ weights^T on Hopper, dense or grouped by expert.
//
// The tensor cores compute the transpose. Weights are their register operand, decoded on the way from
// shared memory, and tokens lie along the N axis, which steps by 8. One producer warp for each K group
// keeps a ring of panels full; consumer warpgroups multiply them and store the tile.
#include "epilogue.cuh"
#include "wgmma.cuh"

// ---- Producer

// Runs before the previous kernel has ended. That kernel may yet write these bytes, so they go to L2 only.
DEVICE void prefetch_weights(const Params& p, const Slice& slice, int lane) {
  Tile tile;
  if (!find_tile(p, blockIdx.x / kClusterSize, tile) || tile.first_token > 0) return;
  const int panels = min(min(slice.end, p.weight_panels) - slice.begin, p.prefetch_panels);
  for (int i = lane; i < panels * kTileStrips; i += 32) {
    const i64 panel =
        weight_strip(p, tile, i % kTileStrips) * p.weight_panels + slice.begin + i / kTileStrips;
    bulk_prefetch_l2(p.weights + panel * kPanelBytes, kPanelBytes);
  }
}

DEVICE void prefetch_lines(const Params& p, const Slice& slice, int thread) {
  Tile tile;
  if (!find_tile(p, blockIdx.x / kClusterSize, tile) || tile.first_token > 0) return;
  const int panels = min(min(slice.end, p.weight_panels) - slice.begin, p.prefetch_panels);
  constexpr int kThreadsPerStrip = 128 / STRIPS;
  const u8* first =
      p.weights +
      (weight_strip(p, tile, thread / kThreadsPerStrip) * p.weight_panels + slice.begin) * kPanelBytes;
  for (int at = thread % kThreadsPerStrip * p.plain_prefetch; at < panels * kPanelBytes;
       at += kThreadsPerStrip * p.plain_prefetch) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(first + at));
  }
}

DEVICE void load_tokens(const Params& p, const Tile& tile, int panel, const Ring& ring) {
  constexpr int kShare = TOKENS / MULTICAST;  // each block fetches its share for all
  const int first = multicast_rank() * kShare;
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    const u32 destination = ring.tokens() + box * kBoxBytes + first * 128;
    const int k = panel * kPanelK + box * (kPanelK / kBoxes), token = tile.first_token + first;
    if constexpr (MULTICAST == 1) {
      tensor_load(destination, p.tokens_map, k, token, tile.group, ring.full());
    } else {
      const u16 blocks = ((1 << MULTICAST) - 1) << rank_in_cluster(split_rank(), 0);
      tensor_load_multicast(destination, p.tokens_map, k, token, tile.group, ring.full(), blocks);
    }
  }
}

// Called by one lane.
DEVICE void produce(const Params& p, int k_group) {
  const Slice slice(p, k_group);
  Ring ring(k_group);
  for_each_tile(p, [&](const Tile& tile) {
    for (int panel = slice.begin; panel < slice.end; ++panel, ring.advance()) {
      const bool with_tops = panel == slice.begin;
      const int weight_panel = panel < p.weight_panels ? panel : panel - p.weight_panels;
      barrier_wait(ring.empty(), ring.parity ^ 1);  // the stage's last readers, in all blocks, are done
      barrier_expect(ring.full(),
                     kTokenStageBytes + kTileStrips * (with_tops ? kStripSlotBytes : kPanelBytes));
#pragma unroll
      for (int strip = 0; strip < kTileStrips; ++strip) {
        const i64 index = weight_strip(p, tile, strip);
        const u8* source = p.weights + (index * p.weight_panels + weight_panel) * kPanelBytes;
        bulk_load(ring.strip(strip), source, kPanelBytes, ring.full(), p.weight_policy);
        if (with_tops)
          bulk_load(ring.strip(strip) + kPanelBytes, p.row_tops + index * kStripRows, kStripRows,
                    ring.full());
      }
      load_tokens(p, tile, panel, ring);
    }
  });
  if constexpr (MULTICAST > 1) {
    // Other blocks still signal our barriers, which must outlive that.
    for (int i = 0; i < STAGES; ++i, ring.advance()) barrier_wait(ring.empty(), ring.parity ^ 1);
  }
}

// ---- Consumers

DEVICE void release_stage(u32 empty, int lane) {
  if constexpr (MULTICAST == 1) {
    if (lane == 0) barrier_arrive(empty);
  } else {
    if (lane < MULTICAST) barrier_arrive_in_block(empty, rank_in_cluster(split_rank(), lane));
  }
}

// The decode must be complete before the fence that precedes its wgmma.
DEVICE void pin_fragment(u32 (&fragment)[4]) {
  asm volatile("" : "+r"(fragment[0]), "+r"(fragment[1]), "+r"(fragment[2]), "+r"(fragment[3])::"memory");
}

// 16-bit operands. While the tensor cores work on a few blocks, the next one is decoded.
template <class Types>
DEVICE void multiply_16bit(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                           Sums& sums) {
  constexpr int kDepth = STRIPS == 1 && TOKENS <= 32 && BLOCKS_PER_SM == 1 ? 4 : 2;  // blocks in flight
  u32 fragments[kDepth][STRIPS][2][4];
  u32 last_empty = 0;
  for (int i = 0; i < panels; ++i, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    Panel panel[STRIPS];
#pragma unroll
    for (int own = 0; own < STRIPS; ++own) panel[own].load(ring.strip(at.strip(own)), reader);
    const u64 tokens = matrix_descriptor(ring.tokens());
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      auto& operands = fragments[block % kDepth];
      wgmma_wait<kDepth - 1>();  // the block that had these registers is done
      if (block == kDepth - 1 && i > 0) release_stage(last_empty, at.lane);
#pragma unroll
      for (int own = 0; own < STRIPS; ++own) {
        decode_block(panel[own], block, rows[own], operands[own]);
        pin_fragment(operands[own][0]);
        pin_fragment(operands[own][1]);
      }
      wgmma_fence();
#pragma unroll
      for (int j = 0; j < 2 * STRIPS; ++j) {
        const int half = j / STRIPS, own = j % STRIPS;
        const int offset = block / 2 * kBoxBytes + block % 2 * 64 + half * 32;
        wgmma<Types>(sums[own], operands[own][half], tokens + offset / 16);
      }
      wgmma_commit();
    }
    last_empty = ring.empty();
  }
  wgmma_wait<0>();
#pragma unroll
  for (int own = 0; own < STRIPS; ++own) pin_registers(sums[own]);
  release_stage(last_empty, at.lane);
}

// 8-bit operands. Their tensor cores keep only about 14 bits of a sum, so each panel starts from zero
// and is added in fp32. While one warpgroup adds, another multiplies.
template <class Types>
DEVICE void multiply_8bit(Ring& ring, int panels, Place at, const Reader& reader, const Rows& rows,
                          Sums& sums) {
  constexpr int kPieces = TOKENS > 128 ? 2 : 1;  // there are registers for 128 tokens' partial sums
  constexpr int kPieceSums = TOKENS / 2 / kPieces;
  float partial[kPieceSums];
  u32 fragments[kPanelBlocks][4];
  for (int i = 0; i < panels; ++i, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
#pragma unroll
    for (int j = 0; j < STRIPS * kPieces; ++j) {
      const int own = j / kPieces, piece = j % kPieces;
      const u64 tokens = matrix_descriptor(ring.tokens() + piece * (kBoxBytes / kPieces));
      Panel panel;
      if (piece == 0) panel.load(ring.strip(at.strip(own)), reader);
      pin_registers(partial);
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block) {
        if (piece == 0) {
          decode_block(panel, block, rows[own], fragments[block]);
          pin_fragment(fragments[block]);
        }
        if (piece == 0 || block == 0) wgmma_fence();
        wgmma<Types>(partial, fragments[block], tokens + block * 32 / 16, block > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin_registers(partial);
      if (j == STRIPS * kPieces - 1) release_stage(ring.empty(), at.lane);
#pragma unroll
      for (int s = 0; s < kPieceSums; ++s) sums[own][piece * kPieceSums + s] += partial[s];
    }
  }
}

DEVICE void consume(const Params& p, Place at) {
  const Slice slice(p, at.k_group);
  const int panels = slice.end - slice.begin;
  const Reader reader(at.warp, at.lane);
  Ring ring(at.k_group);
  for_each_tile(p, [&](const Tile& tile) {
    Sums sums = {};
    Rows rows;
    barrier_wait(ring.full(), ring.parity);  // the first panel brings the row tops
#pragma unroll
    for (int i = 0; i < STRIPS * 2; ++i) {
      const u32 address = ring.strip(at.strip(i / 2)) + kPanelBytes + at.row_in_strip() + i % 2;
      int top;
      asm volatile("ld.shared.u8 %0, [%1];" : "=r"(top) : "r"(address) : "memory");
      rows[i / 2][i % 2].set(top);
      pin_registers(sums[i / 2]);
    }
    if constexpr (kOperand == kBf16) {
      multiply_16bit<Bf16>(ring, panels, at, reader, rows, sums);
    } else if constexpr (kOperand == kFp16) {
      multiply_16bit<Fp16>(ring, panels, at, reader, rows, sums);
    } else if constexpr (kWeight == kE2m1) {
      multiply_8bit<E5m2ByE4m3>(ring, panels, at, reader, rows, sums);
    } else {
      multiply_8bit<E4m3>(ring, panels, at, reader, rows, sums);
    }
    finish_tile(p, tile, at, slice.index, rows, sums);
  });
  if constexpr (STAGED_STORE) bulk_wait_read<0>();  // shared memory must outlive the stores that read it
}

// ---- The kernel

DEVICE void init_barriers(int lane) {
  for (int stage = lane; stage < kStages; stage += 32) {
    barrier_init(shared_at(kFullAt + 8 * stage), 1);
    barrier_init(shared_at(kEmptyAt + 8 * stage), 4 * ROW_GROUPS * MULTICAST);
  }
  if (SPLIT > 1 && lane == 0) {
    barrier_init(shared_at(kPartialsReadyAt), 1);
    barrier_expect(shared_at(kPartialsReadyAt), owned_fragments() * STRIPS * kSlices * kFragmentBytes);
  }
  fence_barrier_init();
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM) gemm(const __grid_constant__ Params p) {
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int producer = warp - kConsumerWarps;
  const bool is_producer = producer >= 0 && producer < K_GROUPS;

  // Set-up, which overlaps the previous kernel.
  if (p.early_trigger) let_next_kernel_start();
  if (warp == 0) init_barriers(lane);
  if (producer == 0 && lane == 0) prefetch_tensor_map(p.tokens_map);
  // No barrier is used, from here or from another block, before it exists. The fence that follows
  // their set-up is all the ordering needed; a releasing arrival would also flush the SM's writes.
  if constexpr (kClusterSize > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  if (!kGrouped && is_producer && !p.plain_prefetch) prefetch_weights(p, Slice(p, producer), lane);
  if (!kGrouped && producer < 0 && p.plain_prefetch)
    prefetch_lines(p, Slice(p, warp / 4 / ROW_GROUPS), threadIdx.x % (128 * ROW_GROUPS));
  if constexpr (kClusterSize > 1) cluster_wait();
  __syncthreads();

  wait_for_previous_kernel();
  if (!p.early_trigger) let_next_kernel_start();
  if constexpr (kGrouped) build_expert_table(p);

  if (producer >= 0) {
    if constexpr (CONSUMER_REGISTERS > 0) lower_registers<PRODUCER_REGISTERS>();
    if (is_producer && elect_one()) produce(p, producer);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) raise_registers<CONSUMER_REGISTERS>();
    consume(p, Place{warp / 4 / ROW_GROUPS, warp / 4 % ROW_GROUPS, warp % 4, lane});
  }
}
