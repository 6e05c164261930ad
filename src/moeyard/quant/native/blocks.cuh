// Quantizes to the formats whose block scales are not powers of two: "fp8_group", "fp8_block", "nvfp4" and
// "int4". Such a scale costs divisions, so a thread holds two pieces of the same block and finds it once.
//
// A segment is what a block covers of one row, and neighbouring lanes share it.
//
// Macros: those of pieces.cuh, BLOCK_ROWS (that share a scale), THREADS.
#include "pieces.cuh"

constexpr int kHeld = 2;  // pieces, for each thread
constexpr int kSegmentPieces = Out::kBlock / kPiece;
constexpr int kLanes = kSegmentPieces / kHeld;  // that share a segment
static_assert(BLOCK_ROWS == 1 || THREADS == BLOCK_ROWS * kLanes, "a thread block takes one square block");

struct BlockParams {
  const void* x;
  void* data;
  void* scales;
  float* global_scales;  // one for each row; or for `raise_global_scale`, for each matrix
  i64 row_length;        // in pieces
  i64 byte_strides[4];
  u32 sizes[4];  // of the leading axes, innermost first
  int axes;
  u32 rows;
  u32 height;  // of a matrix
  u32 segments_per_row;
};

struct Segment {
  u32 block;  // the index of its scale
  u32 row, index_in_row;
  bool exists;
};

DEVICE Segment own_segment(const BlockParams& p) {
  const u32 in_thread_block = threadIdx.x / kLanes;
  const u32 block = BLOCK_ROWS == 1 ? blockIdx.x * (THREADS / kLanes) + in_thread_block : blockIdx.x;
  const u32 band = block / p.segments_per_row,
            index = block % p.segments_per_row;  // a band is a row of blocks
  if constexpr (BLOCK_ROWS == 1) {
    return {block, band, index, band < p.rows};
  } else {
    const u32 bands = ceil_div<u32>(p.height, BLOCK_ROWS), row = band % bands * BLOCK_ROWS + in_thread_block;
    return {block, band / bands * p.height + row, index, row < p.height};
  }
}

DEVICE u32 largest_in_block(u32 largest) {
  if constexpr (BLOCK_ROWS == 1) {
#pragma unroll
    for (int lanes = 1; lanes < kLanes; lanes *= 2)
      largest = max(largest, __shfl_xor_sync(~0u, largest, lanes));
    return largest;
  } else {
    __shared__ u32 largest_of_warp[THREADS / 32];
    largest = largest_in_warp(largest);
    if (threadIdx.x % 32 == 0) largest_of_warp[threadIdx.x / 32] = largest;
    __syncthreads();  // every warp has posted its maximum
    return largest_in_warp(largest_of_warp[threadIdx.x % (THREADS / 32)]);
  }
}

template <class F>
DEVICE auto scale_for(const BlockParams& p, const Segment& segment, u32 largest) {
  if constexpr (F::kElement == kInt4) {
    return quant::Int4Scale<F::kScale>(largest);
  } else if constexpr (F::kElement == kE2m1 && F::kScale == kE4m3) {
    return quant::Nvfp4Scale(largest, segment.exists ? p.global_scales[segment.row] : 1);
  } else {
    static_assert(quant::kTakesGroupScale<F>, "this format has no encoder");
    return quant::RowScale(largest);
  }
}

template <class T>
DEVICE void store(void* array, i64 index, T value) {
  static_cast<T*>(array)[index] = value;
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_blocks(const __grid_constant__ BlockParams p) {
  // Find this thread's pieces, while the previous kernel still runs
  const Segment segment = own_segment(p);
  const i64 first = i64{segment.index_in_row} * kSegmentPieces + threadIdx.x % kLanes;
  const Piece* source = row_start(p, segment.row) + first;
  const i64 first_out = segment.row * p.row_length + first;
  const auto is_inside = [&](int held) { return segment.exists && first + held * kLanes < p.row_length; };
  start_after_previous_kernel();

  // Load, with zeros where a partial block ends
  Piece pieces[kHeld] = {};
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    if (is_inside(held)) pieces[held] = source[held * kLanes];
  }

  // Scale
  float values[kHeld][kPiece];
  u32 largest = 0;
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    pieces[held].widen(values[held]);
    largest = max(largest, quant::largest_magnitude(values[held]));
  }
  const auto scale = scale_for<Out>(p, segment, largest_in_block(largest));
  if (segment.exists && threadIdx.x % (kLanes * BLOCK_ROWS) == 0) store(p.scales, segment.block, scale.value);

  // Encode
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    if (is_inside(held)) store(p.data, first_out + held * kLanes, scale.encode(values[held]));
  }
}

// A warp takes a row, and raises the NVFP4 global scale of its matrix to what the row needs. Positive floats
// order as their bits do, and an integer maximum is the same in any order.
extern "C" __global__ void __launch_bounds__(THREADS)
    raise_global_scale(const __grid_constant__ BlockParams p) {
  const u32 row = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  if (row >= p.rows) return;
  const Piece* source = row_start(p, row);
  u32 largest = 0;
#pragma unroll 4
  for (int index = threadIdx.x % 32; index < p.row_length; index += 32) {
    const Piece piece = source[index];
    float values[kPiece];
    piece.widen(values);
#pragma unroll
    for (const float value : values) {
      const u32 size = bits_of(value) & 0x7fffffff;
      if (size < quant::kInfinityBits) largest = max(largest, size);
    }
  }
  const float needed = float_of(largest_in_warp(largest)) / (6 * 448.f);
  if (threadIdx.x % 32 == 0)
    atomicMax(reinterpret_cast<u32*>(p.global_scales) + row / p.height, bits_of(needed));
}
